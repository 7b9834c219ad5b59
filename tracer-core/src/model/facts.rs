//! Questions about a node's state, and their answers.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{
    Daemon, DropCount, FilesOf, Flow, HttpProxy, KubeletDns, Listing, NetnsId, Network, Pod, Protocol,
    ProxiedFrontend, ProxyRules, Queue, Resolver, RouteAnswer, RouteQuery, Service, ServiceSelector,
    SwitchPacket, SwitchVerdict, Table, TrackedFlow, Url, Zone,
};
use crate::words::quote;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Query {
    ProxyRules(ServiceSelector),
    /// As far as the node itself knows them.
    Pods,
    /// One chain, or with `None` the whole table.
    Rules {
        netns: NetnsId,
        table: Table,
        chain: Option<String>,
    },
    Network(NetnsId),
    Listeners(NetnsId),
    Device {
        netns: NetnsId,
        name: String,
    },
    /// The UDP entries of conntrack that lead from or to one of these, and not to a current endpoint.
    Conntrack {
        of: Vec<SocketAddr>,
        current: Vec<SocketAddr>,
    },
    /// To see whether kube-proxy was only a moment behind.
    ProxyRulesAgain(ServiceSelector),
    /// resolv.conf, and the hosts file's entries for these names.
    Resolver {
        netns: NetnsId,
        of: FilesOf,
        names: Vec<String>,
    },
    /// The configuration of the DNS server that listens there.
    DnsServer {
        netns: NetnsId,
        address: SocketAddr,
    },
    KubeletDns,
    /// The names of its firewall tables.
    Tables(NetnsId),
    /// Where conntrack has sent this flow.
    Translation {
        netns: NetnsId,
        flow: Flow,
    },
    /// The forward proxy that a client's variables name for this URL, or with `None` the container runtime's.
    HttpProxy {
        of: Option<(NetnsId, FilesOf)>,
        url: Url,
    },
    /// Who answers ARP for this address. It is the one question that sends a packet.
    Announcers(IpAddr),
    /// The same with one short wait.
    PromptAnnouncers(IpAddr),
    /// Docker's and Podman's.
    Containers,
    /// The processes that have one of [`crate::dataplane::process_names`].
    Daemons,
    Route(RouteQuery),
    Queues(NetnsId),
    /// The backends of these frontends in Cilium's pinned maps.
    CiliumServices(Vec<(Protocol, SocketAddr)>),
    CiliumDrops,
    /// OVN's load balancers for these frontends.
    OvnBalancers(Vec<(Protocol, SocketAddr)>),
    SwitchReplay(SwitchPacket),
    /// The one at the root of this device.
    Qdisc {
        netns: NetnsId,
        device: String,
    },
    RateLimits,
    DataRules(NetnsId),
    /// All of `net.*` for one device, or with `None` all that is no single device's.
    Settings {
        netns: NetnsId,
        device: Option<String>,
    },
    /// How many connections the proxy that listens there has to that server, on which data has lately come.
    ProxyConnections {
        netns: NetnsId,
        proxy: SocketAddr,
        server: SocketAddr,
    },
    /// The kernel's counts of errors and discards. A node's own first reading is from when its agent started.
    Counters {
        netns: NetnsId,
        is_first: bool,
    },
    /// The sockets that are open now, toward these servers or as one of them.
    Connections {
        netns: NetnsId,
        servers: Vec<SocketAddr>,
    },
    History(super::HistoryRequest),
    /// For how long real calls to one of these have been failing, if a monitor knows.
    FailingFor(Vec<SocketAddr>),
}

impl Query {
    /// `None` for no Services.
    pub fn rules_of<'s>(services: impl IntoIterator<Item = &'s Service>) -> Option<Self> {
        let identities: Vec<_> = services.into_iter().map(Service::identity).collect();
        (!identities.is_empty()).then_some(Self::ProxyRules(ServiceSelector::Many(identities)))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fact {
    ProxyRules(ProxyRules),
    Pods(Vec<Pod>),
    Rules(Arc<Listing>),
    Network(Network),
    Listeners(Vec<Listener>),
    Device(DeviceHooks),
    Conntrack(Vec<TrackedFlow>),
    Resolver(Resolver),
    DnsServer(Vec<Zone>),
    KubeletDns(KubeletDns),
    Tables(Vec<Table>),
    Translation(SocketAddr),
    HttpProxy(Option<HttpProxy>),
    /// Their MACs.
    Announcers(Vec<String>),
    Containers(Vec<(String, NetnsId)>),
    Daemons(Vec<Daemon>),
    Route(RouteAnswer),
    Queues(Vec<Queue>),
    Balancers(Vec<ProxiedFrontend>),
    Drops(Vec<DropCount>),
    /// `None` if the replay ends in no drop.
    SwitchVerdict(Option<Box<SwitchVerdict>>),
    Qdisc(Qdisc),
    RateLimits(Vec<super::RateLimit>),
    DataRules(Vec<super::DataRule>),
    /// By path below `/proc/sys`.
    Settings(std::collections::BTreeMap<String, String>),
    ProxyConnections(usize),
    /// Those that are not zero, by the names that `nstat` and `ip -s link` give them.
    Counters(std::collections::BTreeMap<String, u64>),
    Connections(Box<super::Connections>),
    History(Arc<super::NodeHistory>),
    FailingFor(Option<std::time::Duration>),
    /// Why the question could not be answered.
    Unknown(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listener {
    pub protocol: Protocol,
    pub address: SocketAddr,
    /// An IPv6 wildcard socket that takes IPv4 too.
    pub dual_stack: bool,
    /// For TCP: connections that wait for `accept()`, and how many may.
    pub queued: u32,
    pub queue_limit: u32,
    pub process: Option<Process>,
}

impl Listener {
    pub fn takes(&self, protocol: Protocol, to: SocketAddr) -> bool {
        self.protocol == protocol && self.address.port() == to.port() && self.covers(to)
    }

    /// Whether it is bound to this address, whatever the port.
    pub fn covers(&self, to: SocketAddr) -> bool {
        let own = self.address.ip().to_canonical();
        own == to.ip() || (own.is_unspecified() && (own.is_ipv6() == to.is_ipv6() || self.dual_stack))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub name: String,
}

/// What may stop a packet at one device.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeviceHooks {
    pub root_qdisc: Option<String>,
    pub programs: Vec<AttachedProgram>,
    /// TC filters that are no BPF programs, on ingress and on egress.
    #[serde(default)]
    pub has_other_filters: [bool; 2],
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttachedProgram {
    pub id: Option<u32>,
    pub name: String,
    pub egress: bool,
    pub attachment: ProgramAttachment,
}

impl DeviceHooks {
    /// The programs at one hook. Nothing if other filters are there too: the kernel does not say which kind dropped.
    pub(crate) fn sole_filters(&self, is_xdp: bool, egress: bool) -> Vec<&AttachedProgram> {
        let are_alone = is_xdp || !self.has_other_filters[usize::from(egress)];
        let is_there = |each: &&AttachedProgram| {
            each.egress == egress && (each.attachment == ProgramAttachment::Xdp) == is_xdp
        };
        self.programs.iter().filter(|each| are_alone && is_there(each)).collect()
    }
}

impl AttachedProgram {
    /// The command that takes it off. A tcx program is held by its loader's link, and has none.
    pub(crate) fn removal(&self, device: &str) -> Option<String> {
        let (device, direction) = (quote(device), if self.egress { "egress" } else { "ingress" });
        match self.attachment {
            ProgramAttachment::Filter { priority, handle } => {
                Some(format!("tc filter del dev {device} {direction} pref {priority} handle {handle} bpf"))
            }
            ProgramAttachment::Xdp => Some(format!(
                "sh -c {}",
                quote(&format!("ip link set dev {device} xdpgeneric off; ip link set dev {device} xdp off"))
            )),
            ProgramAttachment::Tcx => None,
        }
    }
}

impl fmt::Display for AttachedProgram {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.name)?;
        self.id.iter().try_for_each(|id| write!(out, " (id {id})"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProgramAttachment {
    Filter { priority: u16, handle: u32 },
    Tcx,
    Xdp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Qdisc {
    pub kind: String,
    /// Packets that wait in it now.
    pub waiting: u32,
    /// Since it was set up.
    #[serde(default)]
    pub drops: u32,
}
