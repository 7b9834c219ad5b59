//! What a monitor keeps of a node. History files hold these types as they are serialised here.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{CallFailure, Cluster, Period, Policy, Protocol, Route, RoutingRule, Service, Table};

/// Some seconds or minutes on one node. Its times are in milliseconds since the node's boot, so no clock moves them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Interval {
    /// The number of the journal that it was first written to.
    pub id: u64,
    pub boot: Boot,
    /// When the monitor was observing.
    pub covered: Vec<Period>,
    /// When each handshake that arrived and got no reply was counted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub arrivals_known: Vec<Period>,
    /// Why it saw no drops, or only polled the sockets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reduced_because: Option<String>,
    /// Routes and routing rules that stood, and that refuse a call before it has a packet.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub refusals: BTreeSet<String>,
    pub holders: BTreeMap<IpAddr, Holder>,
    pub failures: Vec<FlowCount>,
    pub traffic: Vec<FlowCount>,
    pub changes: Vec<NodeChange>,
    /// Connections and drops that no buffer or table had room for.
    pub uncounted: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Boot {
    pub id: String,
    /// The Unix time of the boot, by the node's clock as it stood then.
    pub epoch_ms: u64,
}

/// Who has one of a node's addresses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Holder {
    Node,
    /// As `namespace/name`.
    Pod(String),
    /// A network namespace that the kubelet does not name.
    Unnamed,
}

/// An end is `None` where the counts of many have been added up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Ends {
    pub client: Option<IpAddr>,
    pub server: Option<SocketAddr>,
    pub protocol: Protocol,
}

/// How often one thing happened between a client and a server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FlowCount {
    pub ends: Ends,
    pub event: FlowEvent,
    pub times: u64,
    /// Where the node has sent such a connection, if not to the server's own address.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backend: Option<SocketAddr>,
    /// In a file, only failures have one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub period: Option<Period>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evidence: Option<EvidenceId>,
}

impl Ends {
    pub const fn between(client: IpAddr, server: SocketAddr, protocol: Protocol) -> Self {
        Self { client: Some(client), server: Some(server), protocol }
    }
}

impl FlowCount {
    pub const fn new(ends: Ends, event: FlowEvent, times: u64) -> Self {
        Self { ends, event, times, backend: None, period: None, evidence: None }
    }

    /// The address that was called, and the one that it was translated to.
    pub fn servers(&self) -> impl Iterator<Item = SocketAddr> + use<> {
        self.ends.server.into_iter().chain(self.backend)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FlowEvent {
    /// A connection as its client has it, or a flow of datagrams.
    Called,
    /// A connection as its server has it.
    Accepted,
    Failed(CallFailure),
    /// A connection that its server left in the accept queue.
    Unaccepted,
    /// A packet.
    Dropped,
    /// A call of the node itself that had no route. Only a counter shows it, so it has neither end.
    Unroutable,
    /// A handshake that the node has passed to one of its own addresses, without a reply so far. It shows only where
    /// another node's failing calls got to.
    Unreplied,
}

impl FlowEvent {
    pub fn word(self) -> String {
        match self {
            Self::Failed(failure) => crate::words::code(&failure),
            other => crate::words::code(&other),
        }
    }

    pub const fn is_failure(self) -> bool {
        !matches!(self, Self::Called | Self::Accepted)
    }
}

/// One part of a recording that the monitor made when the failure began.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct EvidenceId {
    pub recording: u64,
    /// `None` for a recording of sockets, which has no parts.
    pub part: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeChange {
    pub period: Period,
    /// More than one where like changes have been folded together.
    pub times: u64,
    pub what: Changed,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by: Option<Actor>,
}

impl NodeChange {
    pub const fn at(time_ms: u64, what: Changed, by: Option<Actor>) -> Self {
        Self { period: Period::at(time_ms), times: 1, what, by }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Changed {
    Rule {
        table: Table,
        chain: String,
        text: String,
        is_added: bool,
    },
    ChainPolicy {
        table: Table,
        chain: String,
        policy: String,
    },
    /// A set, or rules that were not read in time. With an empty name, any part of the table.
    InTable {
        table: Table,
        name: String,
    },
    Route {
        route: Route,
        is_added: bool,
    },
    RoutingRule {
        rule: RoutingRule,
        is_added: bool,
    },
    Address {
        device: String,
        address: IpNet,
        is_added: bool,
    },
    Link {
        device: String,
        change: LinkChange,
    },
    /// By its path below `/proc/sys`.
    Setting {
        name: String,
        from: u64,
        to: u64,
    },
    /// The rules of this program, which rewrites them all the time.
    RulesOf(String),
    /// Pods' ports, and the routes to them.
    PodWiring,
    Clock {
        stepped_ms: i64,
    },
    /// More changes there than could be told apart.
    Many(Area),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LinkChange {
    Added,
    Removed,
    Up,
    Down,
    CarrierGained,
    CarrierLost,
    Mtu { from: u32, to: u32 },
    JoinedBridge,
    LeftBridge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Area {
    Firewall,
    Routing,
    Devices,
    Settings,
    /// What kube-proxy and the CNI do as Services and pods come and go.
    Routine,
}

impl Changed {
    pub fn may_refuse_calls(&self) -> bool {
        match self {
            Self::Route { route, is_added: true } => route.kind.refusal().is_some(),
            Self::Route { route, is_added: false } => route.is_default(),
            Self::RoutingRule { rule, is_added } => *is_added && rule.action.refusal().is_some(),
            _ => false,
        }
    }

    pub const fn area(&self) -> Area {
        match self {
            Self::Rule { .. } | Self::ChainPolicy { .. } | Self::InTable { .. } => Area::Firewall,
            Self::Route { .. } | Self::RoutingRule { .. } => Area::Routing,
            Self::Address { .. } | Self::Link { .. } => Area::Devices,
            Self::Setting { .. } | Self::Clock { .. } => Area::Settings,
            Self::RulesOf(_) | Self::PodWiring => Area::Routine,
            Self::Many(area) => *area,
        }
    }
}

/// The process that made a change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Actor {
    pub pid: u32,
    pub name: String,
    /// What started it, other than a shell. Unknown if it had already ended.
    pub started_by: Option<String>,
}

/// What an agent is to read of its node's history. The times are Unix milliseconds by the collector's clock.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct HistoryRequest {
    /// `None` for the usual one.
    pub directory: Option<String>,
    pub now_ms: u64,
    pub since_ms: u64,
    pub until_ms: u64,
    pub wanted: Wanted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Wanted {
    /// With their evidence, the changes, and the last hour's traffic.
    Failures,
    /// The failures alone.
    Counts,
    Traffic,
}

/// A node's intervals, added up. Its times are Unix milliseconds by the collector's clock.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeHistory {
    pub covered: Vec<Period>,
    #[serde(default)]
    pub arrivals_known: Vec<Period>,
    pub reduced_because: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub refusals: BTreeSet<String>,
    pub tenancies: Vec<Tenancy>,
    pub failures: Vec<FlowCount>,
    pub traffic: Vec<FlowCount>,
    pub changes: Vec<NodeChange>,
    pub uncounted: u64,
    /// Gzipped recordings in base64, each with its number.
    pub evidence: Vec<(u64, String)>,
    /// How far the node's clock is ahead of the collector's.
    pub clock_error_ms: i64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tenancy {
    pub address: IpAddr,
    pub holder: Holder,
    pub period: Period,
}

/// What `history` or `policy` was asked, and what the API had to add.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HistoryQuestion {
    pub window: Period,
    pub focus: Focus,
    /// Each Service's addresses, with its name as `name.namespace`.
    pub services: BTreeMap<IpAddr, String>,
    pub cluster_changes: Vec<ClusterChange>,
    /// What could not be read from the API, as clauses.
    pub unread: Vec<String>,
    /// The flags that reached the nodes, each after a space.
    pub reach: String,
    /// Only `policy` has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proposal: Option<PolicyProposal>,
}

/// Policies that have not been applied, and the cluster as it is without them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PolicyProposal {
    pub policies: Vec<Policy>,
    /// The file's policies of other kinds, each by its kind and name.
    pub other_kinds: Vec<String>,
    pub cluster: Cluster,
    pub services: Vec<Service>,
    /// The kinds of policy, other than NetworkPolicy, that the cluster has or may have.
    pub other_kinds_in_force: Vec<String>,
}

/// Whose failures are asked about.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Focus {
    Everything,
    Node(String),
    /// The calls from and to the pod of this name, or to the pods of the workload.
    Pods {
        title: String,
        namespace: Option<String>,
        name: String,
    },
    Address {
        address: IpAddr,
        port: Option<u16>,
    },
    /// The calls to its own addresses, to its endpoints' as they are now, and to the pods of these workloads.
    Service {
        namespace: String,
        name: String,
        addresses: Vec<IpAddr>,
        workloads: Vec<String>,
    },
}

/// An Event, or the last write to an object's spec.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterChange {
    pub time_ms: u64,
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
    /// `None` for a write.
    pub event: Option<String>,
    pub by: Option<String>,
}
