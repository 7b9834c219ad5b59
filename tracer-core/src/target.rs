//! Targets and sources, as people type them.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use anyhow::{Context as _, Result, bail, ensure};

use crate::{model::Protocol, names::Name};

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Service(Name, Option<Port>),
    Pod(Name, Option<Port>),
    Node(String),
    Address {
        host: String,
        port: u16,
        protocol: Protocol,
    },
    /// Every Service for a check, and all drops for a watch.
    Everything,
}

/// `8082`, `http` or `53/udp`.
#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub name_or_number: String,
    pub protocol: Option<Protocol>,
}

impl Port {
    pub fn matches(&self, name: &str, number: u16, protocol: Protocol) -> bool {
        (self.name_or_number == name || self.name_or_number.parse() == Ok(number))
            && self.protocol.is_none_or(|own| own == protocol)
    }
}

impl fmt::Display for Port {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.name_or_number)?;
        self.protocol.iter().try_for_each(|protocol| write!(out, "/{}", protocol.keyword()))
    }
}

impl Target {
    pub fn service(text: &str, namespace: Option<&str>) -> Result<Self> {
        let (name, port) = split_port(&without_url(text, &["svc/", "service/", "services/"]))?;
        ensure!(
            name.trim_matches(['[', ']']).parse::<IpAddr>().is_err(),
            "{name} is an address: use `nettrace addr {name}:PORT`"
        );
        // A Service's name has no dots, so this is its DNS name.
        let name = match name.split('.').collect::<Vec<_>>()[..] {
            [name, namespace] | [name, namespace, "svc", ..] => format!("{namespace}/{name}"),
            _ => name,
        };
        Ok(Self::Service(parse_name(&name, namespace)?, port))
    }

    pub fn pod(text: &str, namespace: Option<&str>) -> Result<Self> {
        let (name, port) = split_port(&without_url(text, &["pod/", "pods/"]))?;
        Ok(Self::Pod(parse_name(&name, namespace)?, port))
    }

    pub fn node(text: &str) -> Result<Self> {
        Ok(Self::Node(checked(&without_url(text, &["node/", "nodes/"]))?))
    }

    pub fn address(text: &str) -> Result<Self> {
        let scheme = text.trim().split_once("://").map(|(scheme, _)| scheme.to_lowercase());
        let (host, port) = split_port(&without_url(text, &[]))?;
        let is_bare_ipv6 = host.contains(':') && !host.starts_with('[');
        ensure!(!is_bare_ipv6, "an IPv6 address needs brackets and a port, as in [fd00::1]:443");
        let number = match (&port, scheme.as_deref()) {
            (Some(port), _) => port
                .name_or_number
                .parse()
                .ok()
                .with_context(|| format!("{} is not a port number", port.name_or_number))?,
            (None, Some("http")) => 80,
            (None, Some("https")) => 443,
            (None, _) => bail!("{host} needs a port, as in {host}:443"),
        };
        let protocol =
            port.and_then(|port| port.protocol).or(scheme.and_then(|scheme| Protocol::named(&scheme)));
        let host = host.trim_matches(['[', ']']).to_owned();
        ensure!(!host.is_empty(), "{text} names no host");
        Ok(Self::Address { host, port: number, protocol: protocol.unwrap_or(Protocol::Tcp) })
    }
}

/// As it would be typed after `nettrace`.
impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, name, port) = match self {
            Self::Service(name, port) => ("svc", name, port),
            Self::Pod(name, port) => ("pod", name, port),
            Self::Everything => return Ok(()),
            Self::Node(name) => return write!(out, "node {name}"),
            Self::Address { host, port, protocol } => {
                let address = host
                    .parse()
                    .map_or(format!("{host}:{port}"), |ip| SocketAddr::new(ip, *port).to_string());
                let suffix = if *protocol == Protocol::Udp { "/udp" } else { "" };
                return write!(out, "addr {}", crate::words::quote(&format!("{address}{suffix}")));
            }
        };
        write!(out, "{kind} {name}")?;
        port.iter().try_for_each(|port| write!(out, ":{port}"))
    }
}

/// A value of `--from`.
#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    Node(String),
    Pod(Name),
    Netns(String),
    Here,
}

impl FromStr for Origin {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (kind, name) = text.trim().split_once('/').unwrap_or((text.trim(), ""));
        match kind.to_lowercase().as_str() {
            "here" if name.is_empty() => Ok(Self::Here),
            "node" | "nodes" | "no" => Ok(Self::Node(checked(&name.to_lowercase())?)),
            "pod" | "pods" | "po" => Ok(Self::Pod(parse_name(&name.to_lowercase(), None)?)),
            "netns" if !name.is_empty() && !name.contains('/') => Ok(Self::Netns(name.to_owned())),
            _ => bail!("it must be node/NAME, pod/[NS/]NAME, netns/NAME or here"),
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(name) => write!(out, "node/{name}"),
            Self::Pod(name) => write!(out, "pod/{name}"),
            Self::Netns(name) => write!(out, "netns/{name}"),
            Self::Here => out.write_str("here"),
        }
    }
}

/// In lower case, without a URL's scheme and path, or kubectl's `kind/`.
fn without_url(text: &str, kinds: &[&str]) -> String {
    let text = text.trim().to_lowercase();
    match text.split_once("://") {
        Some((_, rest)) => rest.split(['/', '?', '#']).next().unwrap_or_default().to_owned(),
        None => kinds.iter().find_map(|kind| text.strip_prefix(kind)).unwrap_or(&text).to_owned(),
    }
}

fn split_port(text: &str) -> Result<(String, Option<Port>)> {
    let Some((name, port)) = text.rsplit_once(':').filter(|_| !text.ends_with(']')) else {
        return Ok((text.to_owned(), None));
    };
    let (port, protocol) =
        port.split_once('/').map_or((port, None), |(port, protocol)| (port, Some(protocol)));
    let protocol = protocol.map(|name| {
        Protocol::named(name).with_context(|| format!("{name} cannot be traced, only tcp and udp"))
    });
    if port.chars().all(|c| c.is_ascii_digit()) {
        ensure!(
            port.parse::<u16>().is_ok_and(|number| number != 0),
            "the port in {text} must be a name, or a number from 1 to 65535"
        );
    }
    Ok((name.to_owned(), Some(Port { name_or_number: checked(port)?, protocol: protocol.transpose()? })))
}

fn parse_name(text: &str, flag: Option<&str>) -> Result<Name> {
    let (own, name) = text.split_once('/').map_or((None, text), |(namespace, name)| (Some(namespace), name));
    let flag = flag.map(|namespace| namespace.trim().to_lowercase());
    if let (Some(own), Some(flag)) = (own, &flag) {
        ensure!(own == flag, "the target says namespace {own}, and -n says {flag}");
    }
    Ok(Name { namespace: own.or(flag.as_deref()).map(checked).transpose()?, name: checked(name)? })
}

pub fn namespace(text: &str) -> Result<String> {
    checked(&text.trim().to_lowercase())
}

fn checked(name: &str) -> Result<String> {
    let is_valid = (1..=253).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    ensure!(
        is_valid,
        "{:?} is not a Kubernetes name, which has letters, digits, dashes and dots",
        name.chars().take(60).collect::<String>()
    );
    Ok(name.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_is_the_same_however_it_is_spelt() {
        for text in [
            "ws/jira:8082",
            " WS/Jira:8082\n",
            "svc/ws/jira:8082",
            "jira.ws:8082",
            "http://jira.ws.svc.cluster.local:8082/a?b",
        ] {
            assert_eq!(Target::service(text, None).unwrap().to_string(), "svc ws/jira:8082", "{text}");
        }
        assert_eq!(
            Target::service("service/dns:53/UDP", Some("ks")).unwrap().to_string(),
            "svc ks/dns:53/udp"
        );
    }

    #[test]
    fn addresses_come_with_brackets_schemes_and_protocols() {
        let cases = [
            ("[FD00::1]:443", "addr '[fd00::1]:443'"),
            ("https://db.example/x", "addr db.example:443"),
            ("udp://10.0.0.1:53", "addr 10.0.0.1:53/udp"),
        ];
        for (text, expected) in cases {
            assert_eq!(Target::address(text).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn mistakes_are_named() {
        let cases = [
            (Target::address("10.0.0.1"), "needs a port"),
            (Target::address("fd00::1"), "brackets"),
            (Target::address("10.0.0.1:70000"), "1 to 65535"),
            (Target::address("10.0.0.1:9/sctp"), "only tcp and udp"),
            (Target::service("a/jira", Some("b")), "-n says b"),
            (Target::service("10.96.0.1:443", None), "nettrace addr"),
            (Target::service("jira,metadata.namespace=x", None), "not a Kubernetes name"),
        ];
        for (result, expected) in cases {
            let message = result.unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
