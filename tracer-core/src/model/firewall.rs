//! Firewall rules: which ones a packet met, and what they say.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Flow, NetnsId, Protocol};

/// The kernel has two rule engines, and runs both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    Nft,
    Legacy,
}

/// The tool that a table is managed with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Backend {
    IptablesNft,
    IptablesLegacy,
    Nftables,
    /// It holds Services, and no firewall rules.
    Ipvs,
}

impl fmt::Display for Backend {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::IptablesNft => "iptables-nft",
            Self::IptablesLegacy => "iptables-legacy",
            Self::Nftables => "nftables",
            Self::Ipvs => "IPVS",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Table {
    pub engine: Engine,
    /// As `nft` spells it: `ip`, `ip6`, `inet`, `bridge`.
    pub family: String,
    pub name: String,
}

impl Table {
    pub fn is_named_as_iptables(&self) -> bool {
        matches!(self.family.as_str(), "ip" | "ip6")
            && matches!(self.name.as_str(), "filter" | "nat" | "mangle" | "raw" | "security")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Position {
    Handle(u64),
    /// Counted from one within the chain.
    Number(usize),
    Policy,
}

/// The kernel's word that a packet matched a rule or fell to a policy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RuleHit {
    pub netns: NetnsId,
    /// The outermost flow, as the rule saw it.
    pub flow: Flow,
    pub table: Table,
    pub chain: String,
    pub position: Position,
    /// The legacy engine calls any rule without conditions a policy. Its number tells which it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub number: Option<usize>,
    /// The legacy engine gives no verdict: its rule's text tells.
    pub verdict: Option<RuleVerdict>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RuleVerdict {
    /// A translation counts as one.
    Accept,
    /// So does a reject.
    Drop,
    /// A jump, a return or a queue.
    Other,
}

/// A table, or one chain of it, as its own tool prints it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    pub backend: Backend,
    /// The program that printed it, which is also the one that can change it.
    pub program: String,
    pub chains: Vec<Chain>,
}

impl Listing {
    pub fn chain(&self, name: &str) -> Option<&Chain> {
        self.chains.iter().find(|chain| chain.name == name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Chain {
    pub name: String,
    /// Only a chain that the kernel calls directly has one.
    pub policy: Option<String>,
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    pub handle: Option<u64>,
    /// Without the table and chain.
    pub text: String,
}

/// Which of kube-proxy's rules to read.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ServiceSelector {
    /// In any namespace.
    Name(String),
    Address(SocketAddr),
    Known(ServiceIdentity),
    Many(Vec<ServiceIdentity>),
}

/// A Service's name, with the addresses that tell it in IPVS, which keeps no names.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ServiceIdentity {
    pub namespace: String,
    pub name: String,
    pub addresses: Vec<IpAddr>,
    pub node_ports: Vec<u16>,
}

/// What kube-proxy has told one node about the selected Services.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProxyRules {
    /// Empty where kube-proxy has written nothing at all.
    pub backends: Vec<Backend>,
    pub frontends: Vec<ProxiedFrontend>,
    /// Traffic to a ClusterIP from outside these is masqueraded.
    pub pod_ranges: Vec<IpNet>,
    /// Every `namespace/name`, or in IPVS every address, but only if the selector matched none.
    pub other_services: Vec<String>,
    /// The rules that translate to the frontends' backends. Left out where many Services are selected.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dnat_rules: Vec<DnatRule>,
}

/// The rule that sends a frontend's packets to some of its backends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DnatRule {
    pub protocol: Protocol,
    /// The [`ProxiedFrontend::address`].
    pub frontend: SocketAddr,
    pub to: Vec<SocketAddr>,
    pub rule: PrintedRule,
}

/// A rule as an answer shows it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PrintedRule {
    pub backend: Backend,
    /// The family is part of a native table's name.
    pub table: String,
    pub chain: String,
    pub text: String,
}

impl fmt::Display for PrintedRule {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}, table {}, chain {}: {}", self.backend, self.table, self.chain, self.text)
    }
}

impl DnatRule {
    pub fn is_for(&self, frontend: &ProxiedFrontend) -> bool {
        (self.protocol, self.frontend) == (frontend.protocol, frontend.address)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FrontendKind {
    ClusterIp,
    NodePort,
    External,
}

/// One address and port that a node translates, or rejects for want of endpoints.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProxiedFrontend {
    pub namespace: String,
    pub name: String,
    pub port_name: String,
    pub kind: FrontendKind,
    pub protocol: Protocol,
    /// Unspecified for a NodePort, which is open on the node's own addresses.
    pub address: SocketAddr,
    pub backends: Vec<SocketAddr>,
    /// A `Local` traffic policy applies, so nodes differ on purpose.
    pub local_only: bool,
    pub sticky: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ipvs: Option<VirtualServer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VirtualServer {
    pub protocol: Protocol,
    pub address: SocketAddr,
    pub scheduler: String,
    pub persistent: bool,
    pub real_servers: Vec<RealServer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RealServer {
    pub address: SocketAddr,
    /// Zero for one that is kept only until its connections end.
    pub weight: u32,
    /// Those that have ended are remembered for two minutes, and count.
    pub connections: u32,
    /// Though its weight is zero, a client that uses a remembered port again is sent to it.
    pub gets_reused_ports: bool,
}

impl VirtualServer {
    /// Where a new connection can end up.
    pub fn backends(&self) -> impl Iterator<Item = SocketAddr> {
        self.real_servers
            .iter()
            .filter(|each| each.weight > 0 || each.gets_reused_ports)
            .map(|each| each.address)
    }

    pub fn real_server(&self, address: SocketAddr) -> Option<&RealServer> {
        self.real_servers.iter().find(|each| each.address == address)
    }
}

impl ProxiedFrontend {
    pub fn serves(&self, protocol: Protocol, to: SocketAddr) -> bool {
        let own: IpAddr = self.address.ip();
        self.protocol == protocol
            && self.address.port() == to.port()
            && (own == to.ip() || (own.is_unspecified() && own.is_ipv6() == to.is_ipv6()))
    }
}

/// A rule that stops packets by something that a handshake does not have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DataRule {
    pub table: Table,
    pub chain: String,
    pub text: String,
    pub scope: RuleScope,
    /// It sees only the packets of its namespace's own sockets.
    pub is_for_own_traffic: bool,
}

/// How much such a rule stops, of what has its addresses and ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RuleScope {
    AllData,
    /// It goes by what is sent, or by how much.
    SomeContent,
    /// It has a further condition, such as a device, or an earlier rule may let the packets pass.
    SomeConnections,
}

/// A firewall's limit on new connections, which probes count against.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RateLimit {
    pub rule: String,
    /// The chain and the text of the rule that turns the excess away.
    pub refusal: (String, String),
    /// How many pass in one burst.
    pub allowed: u32,
    pub is_per_source: bool,
    /// It sees only what is addressed to the node itself.
    pub is_for_input: bool,
    pub protocol: Option<Protocol>,
    /// Ranges. Empty for any port.
    pub ports: Vec<(u16, u16)>,
}
