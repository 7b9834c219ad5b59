//! Any other drop, in the kernel's own terms put plainly.

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::proposal::{Edits, Proposal},
    case::{devices::Device, neighbours},
    journey::{Ending, HopKind, Journey, needs::Need},
    model::DropInfo,
    words::quote,
};

pub const RULE: CauseRule = CauseRule::new(
    Of(Cause::KernelDrop),
    Endings::Only(&[
        Ending::Kernel,
        Ending::Neighbour,
        Ending::Netfilter,
        Ending::NoRoute,
        Ending::NoSocket,
        Ending::Program,
        Ending::Switch,
    ]),
    |case, journey| Some(detect(case, journey)?.describe(case, journey).into()),
)
.needs(&[Need::LastDevice]);

/// A queue that discards everything discards the answers to ARP too.
pub const OF_NEIGHBOUR_DISCOVERY: CauseRule =
    CauseRule::unproven(super::Mechanism::Qdisc, Endings::ON_A_HOST, |case, journey| {
        let devices = neighbours::failed_to_resolve(case, journey)
            .map(|(next, device)| neighbours::devices_between(case, journey, next, device));
        let suggest = |(node, netns, link): Device| {
            let what =
                format!("the queueing discipline of {} discards packets, and ARP with them.", link.name);
            Hypothesis::on(node, Cause::KernelDrop, what)
                .key(key(Some(&link.name), case.pod_at(node, netns.id), None))
                .inferred()
        };
        devices.into_iter().flatten().map(suggest).collect()
    })
    .needs(&[Need::Networks]);

/// A queue's drops are one fault, whatever their reasons, so they have none here.
fn key(device: Option<&str>, pod: Option<String>, reason: Option<&DropInfo>) -> impl std::hash::Hash {
    (device, pod, reason)
}

const LOAD: &str = "The node is overloaded. See what keeps its processors busy.";

/// The kernel's other reasons, what they mean, and where to look.
const REASONS: &[(&[&str], &str, &str)] = &[
    (
        &["TC_INGRESS", "TC_EGRESS"],
        "a traffic-control filter discards them",
        "List the filters with `tc filter show dev DEVICE ingress`, and with `egress`.",
    ),
    (
        &["NETFILTER_DROP"],
        "netfilter discards them, though no IP firewall rule does",
        "Look for a full conntrack table or failed inserts (`conntrack -S`), IPVS without a backend \
         (`ipvsadm -Ln`), and bridge or netdev rules (`nft list ruleset`, `ebtables -L`).",
    ),
    (
        &["OTHERHOST"],
        "their frames are addressed to another MAC",
        "Compare the sender's `ip neigh` with this device's address.",
    ),
    (
        &["IP_RPFILTER"],
        "the reverse-path check finds no way back to their source",
        "Add a route to the source.",
    ),
    (
        &["IP_LOCAL_SOURCE", "IP_INVALID_SOURCE"],
        "their source address is this node's own, or invalid",
        "Find out why the sender uses that address; it may need masquerading.",
    ),
    (
        &["IP_INHDR"],
        "their IP header is invalid, or their TTL has run out",
        "Look for a routing loop in the path shown by -v.",
    ),
    (
        &["IP_CSUM", "TCP_CSUM", "UDP_CSUM", "SKB_CSUM"],
        "their checksum is wrong",
        "Turn off checksum offload on the sender with `ethtool -K DEVICE tx off`.",
    ),
    (
        &["PKT_TOO_BIG"],
        "they are larger than the next device's MTU",
        "Compare the MTUs along the path with `ip link`.",
    ),
    (
        &["SOCKET_RCVBUFF", "PROTO_MEM", "SOCKET_BACKLOG"],
        "the server does not read its socket, whose buffer is full",
        "Restart the server or add replicas.",
    ),
    (
        &["SOCKET_FILTER", "BPF_CGROUP_EGRESS", "SECURITY_HOOK"],
        "a socket filter, cgroup program or security module refuses them",
        "Look at `bpftool cgroup tree` and at IPAddressDeny in systemd units.",
    ),
    (
        &["XFRM_POLICY"],
        "an IPsec policy demands that they be encrypted",
        "Compare `ip xfrm policy` on both ends.",
    ),
    (&["CPU_BACKLOG", "FULL_RING", "NOMEM"], "it is short of buffers", LOAD),
    (&["NO_SOCKET"], "no socket takes them", "List the sockets there with `ss -lntup`."),
];

struct KernelDrop<'a> {
    drop_info: &'a DropInfo,
    is_by_qdisc: bool,
    root_qdisc: Option<&'a str>,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<KernelDrop<'a>> {
    let (hop, drop_info) = journey.drop()?;
    // Without a reason this may be a copy's end, and the packet's own unseen.
    if drop_info.reason.is_none() && !case.recording.saw_everything(hop.node) {
        return None;
    }
    let was_on_its_way_out =
        journey.failing_leg().nth_back(1).is_some_and(|hop| hop.kind == HopKind::Transmit);
    let is_by_qdisc = drop_info.by_qdisc() && (drop_info.reason.is_some() || was_on_its_way_out);
    let hooks = hop.device.and_then(|device| case.recording.device_hooks(hop.node, hop.netns, device));
    Some(KernelDrop {
        drop_info,
        is_by_qdisc,
        root_qdisc: hooks.and_then(|hooks| hooks.root_qdisc.as_deref()),
    })
}

impl KernelDrop<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let (&Self { drop_info, is_by_qdisc, root_qdisc }, hop) = (self, journey.end());
        let (meaning, advice) = match REASONS.iter().find(|(reasons, ..)| drop_info.because(reasons)) {
            _ if is_by_qdisc => (
                ": the device's queueing discipline discards them".to_owned(),
                "Look at the queue's limits and counters with `tc -s qdisc`.",
            ),
            Some(&(_, meaning, advice)) => (format!(": {meaning}"), advice),
            None => (
                String::new(),
                "nettrace has no rule for this drop. Look up that reason and function in the kernel's \
                 source to see which check failed.",
            ),
        };
        let place = format!(
            "{}{}",
            hop.device.map_or(String::new(), |device| format!(" at {device}")),
            case.inside(hop)
        );
        let hypothesis = Hypothesis::on(
            hop.node,
            Cause::KernelDrop,
            format!("the kernel drops the packets{place}{meaning} ({drop_info})."),
        )
        .key(key(hop.device, case.pod_at(hop.node, hop.netns), Some(drop_info).filter(|_| !is_by_qdisc)))
        .evidence([case.describe_end(journey)])
        // That no rule did it follows only from the silence of the rule trace.
        .observed_if(!drop_info.by_netfilter());
        match hop.device.zip(root_qdisc).filter(|_| is_by_qdisc) {
            Some((device, kind)) => {
                hypothesis.evidence([format!("the root qdisc of {device} is {kind}")]).advice(advice).stopgap(
                    case,
                    "If it is not wanted, remove it, which also removes any shaping that it does:",
                    [Proposal::repair(
                        Edits::Qdisc(kind.to_owned()),
                        format!("tc qdisc del dev {} root", quote(device)),
                    )
                    .inside(case, hop.node, hop.netns)],
                )
            }
            None => hypothesis.advice(advice),
        }
    }
}
