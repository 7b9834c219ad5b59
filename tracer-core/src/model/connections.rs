//! What a node's real sockets and lookups have met, summed up for each client and destination.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use ipnet::IpNet;
use itertools::Itertools as _;
use serde::{Deserialize, Serialize};

use super::{Followed, NetnsId, Process, Protocol, Rcode};

/// Whose connections an agent observes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ConnectionScope {
    /// All that these namespaces call and look up.
    pub clients: Vec<NetnsId>,
    /// All calls to these, from any namespace, and their accept queues.
    pub servers: BTreeSet<Followed>,
    /// Every call that does not stay on loopback.
    pub is_everything: bool,
    /// Both ends of each are counted until [`Request::CloseInterval`](crate::protocol::Request), at the least cost.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_by_intervals: bool,
}

impl ConnectionScope {
    pub fn by_intervals() -> Self {
        Self { is_everything: true, is_by_intervals: true, ..Self::default() }
    }

    pub fn has_server(&self, server: SocketAddr) -> bool {
        (self.is_everything && !server.ip().is_loopback())
            || self.servers.contains(&Followed::Port(Protocol::Tcp, server))
            || self.servers.contains(&Followed::Address(server.ip()))
    }

    pub fn has_call(&self, client: NetnsId, server: SocketAddr) -> bool {
        self.clients.contains(&client) || self.has_server(server)
    }
}

/// From the first time that something happened to the last, in Unix milliseconds by the collector's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Period {
    pub first_ms: u64,
    pub last_ms: u64,
}

impl Period {
    pub const fn at(time_ms: u64) -> Self {
        Self { first_ms: time_ms, last_ms: time_ms }
    }

    /// Whether they overlap, or have at most this much time between them.
    pub const fn is_near(self, other: Self, slack_ms: u64) -> bool {
        self.first_ms <= other.last_ms.saturating_add(slack_ms)
            && other.first_ms <= self.last_ms.saturating_add(slack_ms)
    }

    /// From the start of the earlier to the end of the later.
    pub fn joined(self, other: Self) -> Self {
        Self { first_ms: self.first_ms.min(other.first_ms), last_ms: self.last_ms.max(other.last_ms) }
    }

    pub const fn shifted(self, by_ms: i64) -> Self {
        Self {
            first_ms: self.first_ms.saturating_add_signed(by_ms),
            last_ms: self.last_ms.saturating_add_signed(by_ms),
        }
    }

    /// Makes it reach up to this time.
    pub fn extend(period: &mut Option<Self>, now_ms: u64) {
        period.get_or_insert(Self::at(now_ms)).last_ms = now_ms;
    }

    pub fn spanning(all: impl IntoIterator<Item = Self>) -> Option<Self> {
        all.into_iter().reduce(Self::joined)
    }

    pub const fn length(self) -> Duration {
        Duration::from_millis(self.last_ms.saturating_sub(self.first_ms))
    }
}

/// One node's, since its observer began.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Connections {
    pub calls: Vec<Calls>,
    pub lookups: Vec<Lookups>,
    pub backlogs: Vec<Backlog>,
    /// How often a client has had no IPv4 route. The kernel does not say to where.
    pub unroutable: u64,
    /// Connections that no buffer or table had room for.
    pub uncounted: u64,
    /// Why sockets are only polled, so that those that open and end in between go unseen.
    pub polled_because: Option<String>,
}

impl Connections {
    pub fn failed(&self) -> u64 {
        let of_lookups = self.lookups.iter().map(|each| each.failed);
        total(self.calls.iter().map(Calls::failed).chain(of_lookups))
    }
}

/// A sum that cannot overflow, whatever a recording holds.
pub fn total(counts: impl IntoIterator<Item = u64>) -> u64 {
    counts.into_iter().fold(0, u64::saturating_add)
}

/// A sidecar runs as a user of its own, so its calls are apart from its application's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CallKey {
    pub netns: NetnsId,
    pub protocol: Protocol,
    pub server: SocketAddr,
    pub uid: u32,
}

/// The connections from one client to one address.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Calls {
    pub key: CallKey,
    /// That of the last connection that failed, or else of any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client: Option<SocketAddr>,
    pub processes: BTreeSet<String>,
    /// With those that were only tried, and those that were open from before.
    pub connections: u64,
    /// Those that were made or moved data in that time, and did not fail.
    pub working: u64,
    /// Those whose request is unanswered now.
    pub waiting: u64,
    pub failures: BTreeMap<CallFailure, u64>,
    /// Of the failures.
    pub period: Option<Period>,
    pub last_answer_ms: Option<u64>,
    /// With data, over the whole lives of the connections.
    pub segments: u64,
    pub retransmits: u64,
    pub round_trip: Option<Duration>,
    /// The shortest silence that came before a stall.
    pub idle_before_stall: Option<Duration>,
    pub limit: Option<TransferLimit>,
    pub source_change: Option<SourceChange>,
    /// Only if `connect()` has no port left for this server.
    pub ports: Option<PortUse>,
}

impl Calls {
    pub const fn new(key: CallKey) -> Self {
        Self {
            key,
            client: None,
            processes: BTreeSet::new(),
            connections: 0,
            working: 0,
            waiting: 0,
            failures: BTreeMap::new(),
            period: None,
            last_answer_ms: None,
            segments: 0,
            retransmits: 0,
            round_trip: None,
            idle_before_stall: None,
            limit: None,
            source_change: None,
            ports: None,
        }
    }

    pub fn failed(&self) -> u64 {
        total(self.failures.values().copied())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CallFailure {
    /// `connect()` found no free source port.
    NoPort,
    Refused,
    Unreachable,
    /// The handshake never completed.
    TimedOut,
    /// Data was sent again and again, and never acknowledged.
    Stalled,
    /// It was reset while its request was unanswered.
    Reset,
    /// The server closed it, and had answered nothing.
    Closed,
    /// The request arrived, and the client gave up waiting.
    Unanswered,
}

impl CallFailure {
    pub const fn is_before_handshake(self) -> bool {
        matches!(self, Self::NoPort | Self::Refused | Self::Unreachable | Self::TimedOut)
    }
}

/// What holds a transfer back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum TransferLimit {
    /// With its size in bytes.
    ClientWindow(u32),
    ServerWindow,
    SendBuffer,
    Network,
}

/// The node translated an open connection's source to one address, and no longer does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceChange {
    pub before: IpAddr,
    /// `None` if conntrack has no entry for it any more, and the node has lost the address.
    pub after: Option<IpAddr>,
}

/// A namespace's source ports, and what holds them toward one server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortUse {
    pub first: u16,
    pub last: u16,
    pub open: u32,
    pub time_wait: u32,
}

/// One client's lookups of one name, as the application spells it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lookups {
    pub netns: NetnsId,
    pub name: String,
    pub addresses: BTreeSet<IpAddr>,
    pub count: u64,
    pub failed: u64,
    pub failure: Option<LookupFailure>,
    /// Of the failures.
    pub period: Option<Period>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LookupFailure {
    /// It does not exist, with any domain of the search list or with none.
    Unknown,
    Error(Rcode),
    Unanswered,
}

/// Connections that the kernel has completed, and that their server has long left unaccepted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Backlog {
    pub netns: NetnsId,
    pub server: SocketAddr,
    pub waiting: u32,
    pub longest_wait: Duration,
    pub holder: Option<ServerProcess>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServerProcess {
    pub process: Process,
    /// By a signal or a debugger.
    pub is_stopped: bool,
    pub open_files: u64,
    pub file_limit: u64,
    pub hard_file_limit: u64,
}

/// What the API says of an address that was called.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Peer {
    Service {
        namespace: String,
        name: String,
    },
    Pod {
        name: String,
    },
    /// No Service has it, and it lies among the Services' addresses.
    VacantClusterIp,
    /// No Service and no pod has it.
    Other,
}

impl Peer {
    /// For an address that no Service and no pod has. The Services' range is at least the smallest that holds all of
    /// their addresses. If that is wider than Kubernetes allows, there are several ranges, and it says nothing.
    pub fn of_unused(address: IpAddr, cluster_ips: impl Iterator<Item = IpAddr>) -> Self {
        let shortest = if address.is_ipv6() { 108 } else { 12 };
        let alike = cluster_ips.filter(|own| own.is_ipv6() == address.is_ipv6()).minmax().into_option();
        let range = alike.and_then(|(lowest, highest)| {
            std::iter::successors(Some(IpNet::from(lowest)), IpNet::supernet)
                .find(|range| range.contains(&highest))
        });
        let is_vacant = range.is_some_and(|range| range.prefix_len() >= shortest && range.contains(&address));
        if is_vacant { Self::VacantClusterIp } else { Self::Other }
    }
}
