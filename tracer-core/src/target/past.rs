//! What `history` is asked about. A pod or a workload need not exist any more.

use anyhow::{Result, bail};

use super::{Origin, Target, Workload, parse_name, typed::Typed};
use crate::{model::Focus, names::Name};

#[derive(Clone, Debug, PartialEq)]
pub enum PastTarget {
    Known(Focus),
    /// Only the API has its addresses.
    Service(Name),
}

impl PastTarget {
    /// `words` are a target, or a kind and a name. A name alone is a Service's.
    pub fn read(words: &[&str], namespace: Option<&str>) -> Result<Self> {
        let text = match words {
            [] => return Ok(Self::Known(Focus::Everything)),
            [kind, address] if ["addr", "address"].contains(kind) => (*address).to_owned(),
            words => words.join("/"),
        };
        let typed = Typed::read(&text, &[])?;
        if let Some(address) = typed.address() {
            let port = typed.port.and_then(|port| port.name_or_number.parse().ok()).or(typed.web_port);
            return Ok(Self::Known(Focus::Address { address, port }));
        }
        let origin = text
            .parse::<Origin>()
            .ok()
            .filter(|origin| !matches!(origin, Origin::Workload(Workload::Service, _)));
        match &origin {
            Some(Origin::Node(name)) => Ok(Self::Known(Focus::Node(name.clone()))),
            Some(whole @ (Origin::Pod(name) | Origin::Workload(_, name))) => {
                let Name { namespace, name } = parse_name(&name.to_string(), namespace)?;
                Ok(Self::Known(Focus::Pods { title: whole.to_string(), namespace, name }))
            }
            _ => match Target::service(&text, namespace) {
                Ok(Target::Service(name, None)) if !name.name.contains('.') => Ok(Self::Service(name)),
                Ok(Target::Service(name, Some(_))) if !name.name.contains('.') => {
                    bail!(
                        "history takes all of a Service's ports: `history svc/{name}`. For one, give its ADDRESS:PORT"
                    )
                }
                _ => bail!(
                    "history takes svc/, deploy/, sts/, ds/, job/ or pod/, then [NS/]NAME; node/NAME; or an IP address. A monitor keeps no host names"
                ),
            },
        }
    }
}
