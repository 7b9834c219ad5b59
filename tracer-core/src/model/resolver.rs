//! How clients and servers are set up to resolve names, and which names a trace has them resolve.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::{Protocol, RecordType, Service, Source};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Libc {
    /// Or any resolver that walks the search list as glibc does, such as Go's.
    #[default]
    Glibc,
    Musl,
}

/// A resolv.conf, and what goes with it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Resolver {
    pub nameservers: Vec<IpAddr>,
    pub search: Vec<String>,
    pub ndots: u32,
    pub libc: Libc,
    #[serde(default)]
    pub options: Vec<ResolverOption>,
    /// Only the hosts file's entries for the names that are traced.
    #[serde(default)]
    pub hosts: Vec<(String, IpAddr)>,
    /// The numbers of the lines that look like settings, and that the library ignores.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ignored_lines: Vec<u32>,
    /// The file names no nameserver, so the library asks 127.0.0.1.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lacks_nameserver: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ResolverOption {
    Edns0,
    NoAaaa,
    NoTldQuery,
    UseVc,
}

/// Whose resolver files to read in a namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FilesOf {
    Node,
    /// Those of any container there.
    Container,
    /// Those of the pod with this UID, where pods share the namespace.
    Pod(String),
    /// Those that `ip netns exec` would put in place for the namespace of this name.
    Netns(String),
    Process(u32),
    /// Those of the Docker or Podman container of this name.
    Named(String),
    /// The agent's own.
    Own,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum DnsPolicy {
    #[default]
    ClusterFirst,
    ClusterFirstWithHostNet,
    Default,
    None,
}

/// What a pod's spec says about its resolver.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PodDns {
    pub policy: DnsPolicy,
    pub host_network: bool,
    pub nameservers: Vec<IpAddr>,
    pub search: Vec<String>,
    /// As resolv.conf spells them.
    pub options: Vec<String>,
    #[serde(skip)]
    pub aliases: Vec<(String, IpAddr)>,
    #[serde(skip)]
    pub uid: String,
}

impl PodDns {
    /// Whether the kubelet points it at the cluster's DNS.
    pub const fn uses_cluster_dns(&self) -> bool {
        match self.policy {
            DnsPolicy::ClusterFirst => !self.host_network,
            DnsPolicy::ClusterFirstWithHostNet => true,
            DnsPolicy::Default | DnsPolicy::None => false,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KubeletDns {
    pub cluster_dns: Vec<IpAddr>,
    pub domain: Option<String>,
    /// The file or flag that sets them.
    pub origin: String,
}

/// One zone of a DNS server's configuration.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Zone {
    /// Empty for the root.
    pub name: String,
    pub port: u16,
    /// The domains that it answers for from the Kubernetes API.
    pub cluster_domains: Vec<String>,
    pub forwards: Vec<Forward>,
    /// It may answer any name by itself, as from a hosts file.
    pub has_own_records: bool,
    /// Part of its configuration could not be read.
    pub is_partial: bool,
    /// Those that can take a name away from the plugin that should answer it.
    #[serde(default)]
    pub plugins: Vec<Plugin>,
}

/// A line of a Corefile, as words, with those lines of its block that say which queries it takes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plugin {
    pub words: Vec<String>,
    pub options: Vec<Vec<String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Forward {
    pub domain: String,
    pub except: Vec<String>,
    pub to: Vec<Upstream>,
    /// Each query goes to any of them, and not to the first that is up.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_spread: bool,
    /// The file that lists them, if one does.
    pub file: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Upstream {
    pub address: SocketAddr,
    pub transport: Transport,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Udp,
    Tcp,
    /// Only its TCP handshake is tested.
    Tls,
}

impl Transport {
    pub const fn protocol(self) -> Protocol {
        if matches!(self, Self::Udp) { Protocol::Udp } else { Protocol::Tcp }
    }
}

/// A name as an application would hand it to its resolver.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostName {
    /// With a last dot if it is not to be searched for.
    pub name: String,
    /// `None` for its addresses: A and AAAA.
    pub record: Option<RecordType>,
}

impl HostName {
    /// Whether it has the shape of a name in the cluster: `db.prod.svc`, and so on.
    pub fn has_svc_label(&self) -> bool {
        self.name.split('.').skip(2).any(|label| label == "svc")
    }

    /// `db` may mean that Service in any namespace, and `db.prod` or `db.prod.svc…` in the wrong one. `db.example.com` does not.
    pub fn may_mean(&self, service: &Service) -> bool {
        let labels: Vec<&str> = self.name.trim_end_matches('.').split('.').collect();
        labels.contains(&service.name.as_str())
            && (labels.len() <= 2 || self.has_svc_label() || labels[1] == service.namespace)
    }

    /// Whether only the cluster's DNS can be meant to know it.
    pub fn is_internal(&self, namesakes: &[Service]) -> bool {
        let is_its_name = |service: &Service| {
            [service.name.clone(), format!("{}.{}", service.name, service.namespace)].contains(&self.name)
        };
        namesakes.iter().any(is_its_name)
            || self.name.trim_end_matches('.').rsplit('.').next() == Some("svc")
            || self.name.contains(".svc.cluster.local")
            || (self.has_svc_label() && !namesakes.is_empty())
    }
}

/// A source, with its resolver.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DnsClient {
    pub source: Source,
    pub resolver: Resolver,
    /// Why its files could not be read, if the resolver is derived from its spec.
    pub assumed: Option<String>,
    pub pod: Option<PodDns>,
}

/// The DNS step of a trace: who resolves what.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DnsSetup {
    pub names: Vec<HostName>,
    /// Asked only to test the upstream. No answer about it is a fault by itself.
    pub outside_name: Option<HostName>,
    pub clients: Vec<DnsClient>,
    /// Sources that have no resolver that can be read or derived, each with the reason.
    pub unknown: Vec<(Source, String)>,
    pub domain: String,
    /// The cluster's DNS first, then the others that have the address of a nameserver or an upstream.
    pub services: Vec<Service>,
    pub has_cluster_dns: bool,
    /// Those that a name may be meant for.
    pub namesakes: Vec<Service>,
}

impl DnsClient {
    /// A node that asks as a pod would.
    pub const fn is_stand_in(&self) -> bool {
        self.assumed.is_some() && self.pod.is_none()
    }
}

impl DnsSetup {
    pub fn cluster_dns(&self) -> Option<&Service> {
        self.services.first().filter(|_| self.has_cluster_dns)
    }

    pub fn all_names(&self) -> impl Iterator<Item = &HostName> {
        self.names.iter().chain(&self.outside_name)
    }
}
