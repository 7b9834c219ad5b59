//! Targets and sources, as people type them.

mod host_name;
mod log_line;
mod past;
mod pasted;
mod proxy;
mod schemes;
#[cfg(test)]
mod tests;
mod typed;
mod url;

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use anyhow::{Result, bail, ensure};

use self::typed::{Typed, without_kind};
pub use self::{
    host_name::Call,
    log_line::{LoggedCall, LoggedKind, MAX_MESSAGE_BYTES},
    past::PastTarget,
    pasted::Pasted,
    proxy::ProxySetting,
    url::TypedUrl,
};
use crate::{
    model::{HostName, IngressKind, Protocol},
    names::Name,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    Service(Name, Option<Port>),
    /// Whichever Service has this address, if one has.
    ServiceAt(IpAddr, Option<Port>),
    Pod(Name, Option<Port>),
    Node(String),
    Address {
        host: String,
        port: u16,
        protocol: Protocol,
    },
    Dns(HostName),
    /// Of either kind, unless one was named.
    Ingress(Option<IngressKind>, Name),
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

/// What kubectl takes for each kind, our own word first.
const SERVICE: [&str; 3] = ["svc", "service", "services"];
const POD: [&str; 3] = ["pod", "pods", "po"];
const NODE: [&str; 3] = ["node", "nodes", "no"];
const INGRESS: [&str; 4] = ["ingress", "ingresses", "ing", "ingress.networking.k8s.io"];
const HTTP_ROUTE: [&str; 3] = ["httproute", "httproutes", "httproute.gateway.networking.k8s.io"];

impl Target {
    /// The command that a target implies by its shape alone, such as `svc` for `svc/jira`.
    pub fn command_for(text: &str) -> Option<&'static str> {
        // No command's name fails to be read, and `addr` says what is wrong.
        let Ok(typed) = Typed::read(text, &[]) else { return Some("addr") };
        if text
            .parse()
            .is_ok_and(|origin| matches!(origin, Origin::Workload(kind, _) if kind != Workload::Service))
        {
            return Some("app");
        }
        let named = [SERVICE, POD, NODE].into_iter().find(|kind| without_kind(&typed.name, kind).is_some());
        let is_address = typed.port.is_some() || typed.scheme.is_some() || typed.name.contains(['.', ':']);
        // `ingress/NAME` is a Service in the namespace `ingress`, which many clusters have.
        let is_route = typed.scheme.is_none()
            && [&INGRESS[2..], &HTTP_ROUTE].iter().any(|kind| without_kind(&typed.name, kind).is_some());
        named
            .map(|kind| kind[0])
            .or(is_route.then_some("ingress"))
            .or((typed.name.contains('/') || typed.is_proxy_url).then_some("svc"))
            .or(is_address.then_some("addr"))
    }

    pub fn service(text: &str, namespace: Option<&str>) -> Result<Self> {
        let typed = Typed::read(text, &SERVICE)?;
        if let Some(address) = typed.address() {
            return Ok(Self::ServiceAt(address, typed.port));
        }
        // A Service's name has no dots, so this is its DNS name.
        let name = match typed.name.split('.').collect::<Vec<&str>>()[..] {
            [name, namespace] => format!("{namespace}/{name}"),
            _ => typed.cluster_name().unwrap_or(typed.name),
        };
        Ok(Self::Service(parse_name(&name, namespace)?, typed.port))
    }

    pub fn pod(text: &str, namespace: Option<&str>) -> Result<Self> {
        let typed = Typed::read(text, &POD)?;
        ensure!(typed.address().is_none(), "{} is an address: use `nettrace addr`", typed.name);
        Ok(Self::Pod(parse_name(&typed.name, namespace)?, typed.port))
    }

    pub fn node(text: &str) -> Result<Self> {
        Ok(Self::Node(checked(&Typed::read(text, &NODE)?.name)?))
    }

    pub fn ingress(text: &str, namespace: Option<&str>) -> Result<Self> {
        ensure!(!text.contains("://"), "that is a URL: use `nettrace URL`, which finds its Ingress");
        let text = Pasted::read(text)?.place.to_lowercase();
        let (kind, name) = match (without_kind(&text, &INGRESS), without_kind(&text, &HTTP_ROUTE)) {
            (Some(name), _) => (Some(IngressKind::Ingress), name),
            (_, Some(name)) => (Some(IngressKind::HttpRoute), name),
            _ => (None, text.as_str()),
        };
        Ok(Self::Ingress(kind, parse_name(name, namespace)?))
    }

    pub fn address(text: &str) -> Result<Self> {
        let typed = Typed::read(text, &[])?;
        // Cluster DNS may be what is broken, and a node does not use it.
        if typed.cluster_name().is_some()
            && [".svc", ".svc.cluster.local"].iter().any(|end| typed.name.ends_with(end))
        {
            return Self::service(text, None);
        }
        Self::at_port(typed)
    }

    fn at_port(typed: Typed) -> Result<Self> {
        let host = typed.address().map_or(typed.host_name(), |address| address.to_string());
        ensure!(
            host_name::is_host_name(&host) || typed.address().is_some(),
            "that is not a host name, or an address such as 10.0.0.1 or [fd00::1]"
        );
        let parts: Vec<&str> = typed.name.split('.').collect();
        let is_numeric = parts.iter().all(|part| part.bytes().all(|byte| byte.is_ascii_digit()));
        ensure!(
            !is_numeric || !parts.iter().any(|part| part.len() > 1 && part.starts_with('0')),
            "{host} has leading zeros, which some programs read as octal and others as decimal. Leave them out"
        );
        let number = typed.port.as_ref().map_or(typed.web_port, |port| port.name_or_number.parse().ok());
        let port = match (number, &typed.port, typed.address()) {
            (Some(number), ..) => number,
            (None, None, _) if typed.scheme.is_some() => {
                bail!(
                    "nettrace knows no default port for that scheme. Add the port that the client calls on {host}"
                )
            }
            (.., Some(address)) => return Ok(Self::ServiceAt(address, typed.port)),
            (None, Some(_), None) => {
                bail!(
                    "what follows the colon is not a port number. For a Service's named port, use `nettrace svc`"
                )
            }
            (None, None, None) => {
                bail!("{0} needs a port, as in {0}:443. For a Service, use `nettrace svc`", typed.name)
            }
        };
        let protocol = typed
            .port
            .and_then(|port| port.protocol)
            .or(typed.scheme.and_then(|scheme| Protocol::named(&scheme)));
        Ok(Self::Address { host, port, protocol: protocol.unwrap_or(Protocol::Tcp) })
    }
}

/// As it would be typed after `nettrace`.
impl fmt::Display for Target {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, name, port) = match self {
            Self::Service(name, port) => ("svc", name.to_string(), port),
            Self::ServiceAt(IpAddr::V6(address), port) => ("svc", format!("[{address}]"), port),
            Self::ServiceAt(address, port) => ("svc", address.to_string(), port),
            Self::Pod(name, port) => ("pod", name.to_string(), port),
            Self::Everything => return Ok(()),
            Self::Dns(name) => return write!(out, "dns {name}"),
            Self::Node(name) => return write!(out, "node {name}"),
            Self::Ingress(None, name) => return write!(out, "ingress {name}"),
            Self::Ingress(Some(kind), name) => return write!(out, "ingress {}/{name}", kind.resource()),
            Self::Address { host, port, protocol } => {
                let address = host
                    .parse()
                    .map_or(format!("{host}:{port}"), |ip| SocketAddr::new(ip, *port).to_string());
                let suffix = if *protocol == Protocol::Udp { "/udp" } else { "" };
                return write!(out, "addr {}", crate::words::quote(&format!("{address}{suffix}")));
            }
        };
        // Or a namespace called "services" would read as the kind.
        let is_ambiguous = without_kind(&name, if kind == "svc" { &SERVICE } else { &POD }).is_some();
        write!(out, "{kind} {}{name}", if is_ambiguous { format!("{kind}/") } else { String::new() })?;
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
    Workload(Workload, Name),
    ApiServer,
    Container(String),
    Process(u32),
}

/// What has pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workload {
    Deployment,
    StatefulSet,
    DaemonSet,
    Job,
    Service,
}

impl Workload {
    const ALL: [Self; 5] = [Self::Deployment, Self::StatefulSet, Self::DaemonSet, Self::Job, Self::Service];

    /// What kubectl takes for it, our own word first.
    const fn words(self) -> &'static [&'static str] {
        match self {
            Self::Deployment => {
                &["deploy", "deployment", "deployments", "deployment.apps", "deployments.apps"]
            }
            Self::StatefulSet => {
                &["sts", "statefulset", "statefulsets", "statefulset.apps", "statefulsets.apps"]
            }
            Self::DaemonSet => &["ds", "daemonset", "daemonsets", "daemonset.apps", "daemonsets.apps"],
            Self::Job => &["job", "jobs", "job.batch", "jobs.batch"],
            Self::Service => &SERVICE,
        }
    }
}

impl FromStr for Origin {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (kind, name) = text.trim().split_once('/').unwrap_or((text.trim(), ""));
        match kind.to_lowercase().as_str() {
            "here" if name.is_empty() => Ok(Self::Here),
            "apiserver" | "api-server" | "kube-apiserver" if name.is_empty() => Ok(Self::ApiServer),
            "container" => {
                // `docker inspect` prints a name with a slash before it.
                let name = name.trim_start_matches('/');
                let is_valid = name.starts_with(|c: char| c.is_ascii_alphanumeric())
                    && name.len() <= 253
                    && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c));
                ensure!(
                    is_valid,
                    "a container's name or id has letters, digits, underscores, dots and dashes"
                );
                Ok(Self::Container(name.to_owned()))
            }
            "pid" => match name.parse() {
                Ok(pid @ 1..) => Ok(Self::Process(pid)),
                _ => bail!("pid/ takes a process's number, as in pid/1234"),
            },
            kind if NODE.contains(&kind) => Ok(Self::Node(checked(&name.to_lowercase())?)),
            kind if POD.contains(&kind) => Ok(Self::Pod(parse_name(&name.to_lowercase(), None)?)),
            "netns" if !name.is_empty() && !name.contains('/') => Ok(Self::Netns(name.to_owned())),
            kind if let Some(workload) =
                Workload::ALL.into_iter().find(|each| each.words().contains(&kind)) =>
            {
                Ok(Self::Workload(workload, parse_name(&name.to_lowercase(), None)?))
            }
            _ => bail!(
                "it must be node/NAME, pod/[NS/]NAME, netns/NAME, container/NAME, pid/N, apiserver or here, \
                 or a workload: deploy/, sts/, ds/, job/ or svc/, then [NS/]NAME"
            ),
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
            Self::ApiServer => out.write_str("apiserver"),
            Self::Container(name) => write!(out, "container/{name}"),
            Self::Process(pid) => write!(out, "pid/{pid}"),
            Self::Workload(workload, name) => write!(out, "{}/{name}", workload.words()[0]),
        }
    }
}

fn parse_name(text: &str, flag: Option<&str>) -> Result<Name> {
    let (own, name) = text.split_once('/').map_or((None, text), |(namespace, name)| (Some(namespace), name));
    let (own, name) = (own.map(checked).transpose()?, checked(name)?);
    let flag = flag.map(namespace).transpose()?;
    if let (Some(own), Some(flag)) = (&own, &flag) {
        ensure!(own == flag, "the target says namespace {own}, and -n says {flag}");
    }
    Ok(Name { namespace: own.or(flag), name })
}

pub fn namespace(text: &str) -> Result<String> {
    checked(&text.trim().to_lowercase())
}

fn checked(name: &str) -> Result<String> {
    let is_valid = (1..=253).contains(&name.len())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    ensure!(is_valid, "that is not a Kubernetes name, which has letters, digits, dashes and dots");
    Ok(name.to_owned())
}
