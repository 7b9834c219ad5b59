//! One hook's view of one packet.

use std::{fmt, num::NonZeroU32};

use serde::{Deserialize, Serialize};

use super::{DnsFailure, Frame, NetnsId, Packet, ProbeId, Sample, Table};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sighting {
    /// For real traffic, the packet's fingerprint.
    pub probe: ProbeId,
    /// The node's own monotonic clock: it orders sightings on that node only.
    pub at_ns: u64,
    pub netns: NetnsId,
    pub device: Option<String>,
    pub hook: Hook,
    pub point: Point,
    pub packet: Packet,
    #[serde(default)]
    pub capture: Capture,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sample: Option<Sample>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mark: Option<NonZeroU32>,
    /// The index of the device that it last came in by.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ingress: Option<NonZeroU32>,
    /// For real traffic.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dns_failure: Option<Box<DnsFailure>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub frame: Option<Box<Frame>>,
    /// Only with kprobes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stopped_by: Option<Box<KernelCheck>>,
}

/// The part of the kernel that turned a packet away. Its drop reason does not tell these apart.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum KernelCheck {
    /// With the chain that the kernel called, if its name could be read.
    Nftables(Option<(Table, String)>),
    IptablesLegacy {
        hook: u32,
    },
    EbtablesLegacy {
        hook: u32,
    },
    /// Looking the connection up, or making an entry for it.
    Conntrack,
    /// Adding that entry to the table, after NAT.
    ConntrackInsert,
    AcceptQueue,
}

/// The packet as it was, from its outermost IP header on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Capture {
    /// Of the whole packet.
    pub length: u32,
    /// In base64. Only the headers, unless the payload was asked for.
    pub bytes: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Hook {
    Tracepoint,
    Tc,
    Kprobe,
    Cgroup,
    RuleTrace,
    /// No hook of its own, but the drop tracepoint's third argument.
    DropReasons,
}

impl fmt::Display for Hook {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Tracepoint => "tracepoint",
            Self::Tc => "tc",
            Self::Kprobe => "kprobe",
            Self::Cgroup => "cgroup",
            Self::RuleTrace => "rule trace",
            Self::DropReasons => "drop reasons",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Point {
    Receive,
    Transmit,
    Drop(DropInfo),
    Deliver,
    /// About to pass the netfilter hook with this number.
    Netfilter(u32),
    Nat,
    Confirm,
    Forward,
    NoRoute,
    NeighbourWait,
    NeighbourFailed,
    /// A call of a kernel function that the user named.
    Function(String),
}

/// How the kernel accounts for freeing a packet.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DropInfo {
    /// The kernel's name without its `SKB_DROP_REASON_` prefix. `None` where it gives none.
    pub reason: Option<String>,
    pub function: Option<String>,
    /// The number by which Cilium's program has noted its reason in the packet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub program_reason: Option<u8>,
}

impl DropInfo {
    pub fn because(&self, reasons: &[&str]) -> bool {
        self.reason.as_deref().is_some_and(|reason| reasons.contains(&reason))
    }

    /// By the reason, or where the kernel gives none, by the function.
    pub fn is(&self, reasons: &[&str], functions: &[&str]) -> bool {
        match (&self.reason, &self.function) {
            (None, Some(function)) => functions.contains(&function.as_str()),
            _ => self.because(reasons),
        }
    }

    pub fn by_netfilter(&self) -> bool {
        self.is(&["NETFILTER_DROP"], &["nf_hook_slow", "nft_do_chain"])
    }

    /// Without a reason, these functions free packets for other causes too: check for the socket.
    pub fn for_want_of_a_socket(&self) -> bool {
        self.is(&["NO_SOCKET"], &["tcp_v4_rcv", "tcp_v6_rcv", "__udp4_lib_rcv", "__udp6_lib_rcv"])
    }

    /// Only the first packets that waited get the reason. The rest of the queue is purged.
    pub fn for_want_of_a_neighbour(&self) -> bool {
        const FUNCTIONS: [&str; 4] =
            ["arp_error_report", "ndisc_error_report", "__neigh_event_send", "neigh_invalidate"];
        self.because(&["NEIGH_FAILED", "NEIGH_QUEUEFULL"])
            || self.function.as_deref().is_some_and(|function| FUNCTIONS.contains(&function))
    }

    /// The kernel gives no reason when a program that reads an NFQUEUE says to drop, or when there is none.
    pub(crate) fn at_queue(&self) -> bool {
        const FUNCTIONS: [&str; 4] =
            ["nf_reinject", "nfqnl_reinject", "nfqnl_recv_verdict", "nfqnl_recv_verdict_batch"];
        self.for_want_of_a_queue() || self.function.as_deref().is_some_and(|name| FUNCTIONS.contains(&name))
    }

    pub(crate) fn for_want_of_a_queue(&self) -> bool {
        self.function.as_deref() == Some("nf_queue")
    }

    /// It gives none for a program on a netkit device either.
    pub(crate) fn at_netkit(&self) -> bool {
        self.function.as_deref() == Some("netkit_xmit")
    }

    /// Where the kernel gives no reason, it is a qdisc that frees a list of packets.
    pub(crate) fn by_qdisc(&self) -> bool {
        self.is(&[], &["kfree_skb_list"])
            || self
                .reason
                .iter()
                .any(|reason| ["QDISC_", "FQ_", "CAKE_"].iter().any(|start| reason.starts_with(start)))
    }

    pub(crate) fn at_xdp(&self) -> bool {
        self.because(&["XDP"]) || self.function.iter().any(|name| name.contains("xdp"))
    }

    /// Without a reason, check that the device has a program.
    pub fn at_tc_ingress(&self) -> bool {
        self.is(&["TC_INGRESS"], &["__netif_receive_skb_core", "sch_handle_ingress"])
    }

    pub fn at_tc_egress(&self) -> bool {
        self.is(&["TC_EGRESS"], &["__dev_queue_xmit", "sch_handle_egress"])
    }

    pub fn as_meant_for_another_host(&self) -> bool {
        self.is(&["OTHERHOST"], &["ip_rcv_core", "ip6_rcv_core"])
    }
}

impl fmt::Display for DropInfo {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.reason.as_deref().unwrap_or("no reason given"))?;
        self.function.iter().try_for_each(|function| write!(out, " in {function}"))
    }
}

/// Whether one hook could be attached, and if not, why.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    pub hook: Hook,
    /// The tracepoint, function, device or firewall back end.
    pub target: String,
    pub failure: Option<String>,
}

impl Attachment {
    pub const TAKEN: &str = "another trace is already tracing the iptables-legacy rules";
    /// The target of a failure that leaves drops with neither a reason nor a function.
    pub const SYMBOLS: &str = "kallsyms";
    /// The target of a failure that leaves `--functions` with none.
    pub const FUNCTIONS: &str = "--functions";

    pub fn new<T>(hook: Hook, target: impl Into<String>, result: &anyhow::Result<T>) -> Self {
        let failure = result.as_ref().err().map(|error| format!("{error:#}"));
        Self { hook, target: target.into(), failure }
    }

    /// Without tracepoints a node has only its devices' programs and the rule trace.
    pub fn why_reduced(all: &[Self]) -> Option<&String> {
        all.iter().filter(|each| each.hook == Hook::Tracepoint).find_map(|each| each.failure.as_ref())
    }

    /// Only one trace at a time can have the legacy engine's log.
    pub fn awaits_its_turn(&self) -> bool {
        self.failure.as_deref() == Some(Self::TAKEN)
    }
}
