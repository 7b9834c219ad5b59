//! What a check is asked to cover.

use std::net::SocketAddr;

use anyhow::{Context as _, Result, bail, ensure};
use clap::Args;
use nettrace_core::{
    model::{Protocol, Service},
    names::Name,
    plan::check::OutsideHost,
    target::{self, Target},
};

use crate::flags::Flags;

#[derive(Args)]
pub struct Scope {
    /// Only the Services with these labels, as in kubectl
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    pub selector: Option<String>,
    /// Leave out a namespace's Services, or one Service. Repeatable
    #[arg(long, value_name = "NS[/NAME]", value_delimiter = ',', value_parser = exclusion)]
    exclude: Vec<(String, Option<String>)>,
    /// Also probe this outside host, from a pod on each node. Repeatable
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    egress: Vec<String>,
}

fn exclusion(text: &str) -> Result<(String, Option<String>)> {
    let (namespace, name) =
        text.split_once('/').map_or((text, None), |(namespace, name)| (namespace, Some(name)));
    Ok((target::namespace(namespace)?, name.map(target::namespace).transpose()?))
}

impl Scope {
    pub fn excludes(&self, service: &Name) -> bool {
        self.exclude.iter().any(|(namespace, name)| {
            service.namespace.as_ref() == Some(namespace)
                && name.as_ref().is_none_or(|name| *name == service.name)
        })
    }

    /// The exclusions that match nothing, which may be typing errors.
    pub fn unused_exclusions(&self, services: &[Service]) -> Vec<String> {
        let is_unused = |(namespace, name): &&(String, Option<String>)| {
            !services.iter().any(|each| {
                each.namespace == *namespace && name.as_ref().is_none_or(|name| *name == each.name)
            })
        };
        let spelt = |(namespace, name): &(String, Option<String>)| {
            name.as_ref().map_or(namespace.clone(), |name| format!("{namespace}/{name}"))
        };
        self.exclude.iter().filter(is_unused).map(spelt).collect()
    }

    /// Names are resolved on this machine, each to one address, and to an IPv4 one if it has both kinds.
    pub async fn outside_hosts(&self, flags: &Flags) -> Result<Vec<OutsideHost>> {
        let mut hosts = Vec::new();
        for text in &self.egress {
            let target = Target::address(text).with_context(|| format!("--egress {text}"))?;
            let Target::Address { host, port, protocol } = target.clone() else {
                bail!("--egress {text} needs an outside host and a port, as in example.com:443");
            };
            ensure!(
                protocol == Protocol::Tcp || port == 53 || flags.udp,
                "--egress {text} sends a datagram, which needs --udp"
            );
            let lookup =
                tokio::time::timeout(flags.lookup_time(), tokio::net::lookup_host((host.as_str(), port)))
                    .await;
            let address = lookup.ok().and_then(|found| found.ok()?.min_by_key(SocketAddr::is_ipv6));
            let address = address.with_context(|| {
                format!("--egress: this machine cannot resolve {host}. `nettrace dns {host}` finds out why")
            })?;
            let name =
                if host == address.ip().to_string() { address.to_string() } else { format!("{host}:{port}") };
            hosts.push(OutsideHost { target, name, to: (address, protocol) });
        }
        Ok(hosts)
    }
}
