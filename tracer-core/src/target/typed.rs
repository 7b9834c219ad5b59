//! Takes apart what is left of a target once its secrets are set aside.

use std::net::IpAddr;

use anyhow::{Context as _, Result, ensure};

use super::{Pasted, Port, SERVICE, checked, schemes};
use crate::model::Protocol;

/// A target's parts in lower case, without a URL's user and path, or kubectl's `kind/`. The name is not yet
/// known to be valid, so no error may quote it.
pub struct Typed {
    pub scheme: Option<String>,
    pub name: String,
    pub port: Option<Port>,
    /// That of an HTTP or HTTPS URL without one. Other schemes' defaults are in `port`.
    pub web_port: Option<u16>,
    /// It had a last dot, which keeps a resolver from searching.
    is_absolute: bool,
    /// It names a Service as kubectl or the API server's proxy does, and not as a client would.
    pub is_object: bool,
    /// It is a Service's URL at the API server's proxy.
    pub is_proxy_url: bool,
}

impl Typed {
    pub fn read(text: &str, kind: &[&str]) -> Result<Self> {
        Self::of(&Pasted::read(text)?, kind)
    }

    pub fn of(pasted: &Pasted, kind: &[&str]) -> Result<Self> {
        let place = pasted.place.to_ascii_lowercase();
        let proxied = proxied_service(&format!("{place}{}", pasted.path.to_ascii_lowercase()));
        let is_proxy_url = proxied.is_some();
        let object = proxied.as_deref().filter(|_| kind == SERVICE).or(without_kind(&place, kind));
        let (mut name, mut port) = split_port(object.unwrap_or(&place).trim_end_matches('/'))?;
        if !name.is_ascii() && (kind.is_empty() || pasted.scheme.is_some()) {
            name =
                idna::domain_to_ascii(&name).ok().context("that is not a valid international host name")?;
        }
        let is_web = pasted.scheme.as_deref().is_some_and(schemes::is_web);
        if let Some(number) = pasted.default_port.filter(|_| !is_web) {
            port.get_or_insert(Port { name_or_number: number.to_string(), protocol: None });
        }
        Ok(Self {
            scheme: pasted.scheme.clone(),
            name: name.trim_end_matches('.').to_owned(),
            port,
            web_port: pasted.default_port.filter(|_| is_web),
            is_absolute: name.ends_with('.'),
            is_object: object.is_some(),
            is_proxy_url,
        })
    }

    pub fn host_name(&self) -> String {
        format!("{}{}", self.name, if self.is_absolute { "." } else { "" })
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.name.trim_matches(['[', ']']).parse().ok()
    }

    /// `namespace/name`, from the full DNS name of a Service or of one of its pods.
    pub fn cluster_name(&self) -> Option<String> {
        match self.name.split('.').collect::<Vec<&str>>()[..] {
            [name, namespace, "svc", ..] | [_, name, namespace, "svc", ..] => {
                Some(format!("{namespace}/{name}"))
            }
            _ => None,
        }
    }
}

pub fn without_kind<'a>(text: &'a str, kind: &[&str]) -> Option<&'a str> {
    text.split_once('/').filter(|(word, _)| kind.contains(word)).map(|(_, rest)| rest)
}

/// From the API server's `/api/v1/namespaces/NS/services/[SCHEME:]NAME[:PORT]/proxy`.
fn proxied_service(url: &str) -> Option<String> {
    let (namespace, rest) = url.split_once("/api/v1/namespaces/")?.1.split_once("/services/")?;
    let service = rest.split('/').next()?;
    let service = if service.matches(':').count() == 2 { service.split_once(':')?.1 } else { service };
    Some(format!("{namespace}/{}", service.trim_end_matches(':')))
}

fn split_port(text: &str) -> Result<(String, Option<Port>)> {
    let Some((name, port)) =
        text.rsplit_once(':').filter(|_| !text.ends_with(']') && text.parse::<IpAddr>().is_err())
    else {
        return Ok((text.to_owned(), None));
    };
    let (port, protocol) =
        port.split_once('/').map_or((port, None), |(port, protocol)| (port, Some(protocol)));
    let protocol = protocol.map(|name| {
        Protocol::named(name).context(
            "only tcp and udp can follow the port, as in :53/udp. A URL begins with its scheme, such as http://",
)
    });
    if port.chars().all(|c| c.is_ascii_digit()) {
        ensure!(
            port.parse::<u16>().is_ok_and(|number| number != 0),
            "the port must be a name, or a number from 1 to 65535"
        );
    }
    Ok((
        name.to_owned(),
        Some(Port {
            name_or_number: checked(port).ok().context("the port must be a name or a number")?,
            protocol: protocol.transpose()?,
        }),
    ))
}
