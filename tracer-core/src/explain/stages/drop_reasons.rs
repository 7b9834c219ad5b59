//! A drop that no decision accounts for, in the kernel's own terms put plainly.

use crate::{
    case::{
        Case,
        proposal::{Edits, Proposal},
    },
    diagnose::neighbour::entry::entry_used,
    explain::Words,
    journey::{Hop, Journey},
    model::DropInfo,
    words::quote,
};

struct Meaning {
    reasons: &'static [&'static str],
    /// Continues "the kernel drops the packets: …".
    what: &'static str,
    /// Causes, each with its check.
    candidates: &'static [(&'static str, &'static str)],
}

const MEANINGS: &[Meaning] = &[
    Meaning {
        reasons: &["TC_INGRESS", "TC_EGRESS"],
        what: "a traffic-control filter discards them",
        candidates: &[(
            "A filter on that device.",
            "`tc -s filter show dev DEVICE ingress`, and `egress`, count each one's drops.",
        )],
    },
    Meaning {
        reasons: &["NETFILTER_DROP"],
        what: "netfilter discards them, though no IP firewall rule does",
        candidates: &[
            (
                "Conntrack is full, or cannot insert the connection.",
                "`drop` or `insert_failed` grows in `conntrack -S`.",
            ),
            ("IPVS has no backend for them.", "`ipvsadm -Ln` lists none."),
            ("A bridge or netdev rule.", "`nft list ruleset` or `ebtables -L` has one."),
        ],
    },
    Meaning {
        reasons: &["OTHERHOST"],
        what: "their frames are addressed to another MAC",
        candidates: &[(
            "The sender has a wrong neighbour entry.",
            "Its `ip neigh` differs from this device's address.",
        )],
    },
    Meaning {
        reasons: &["IP_RPFILTER"],
        what: "the reverse-path check finds no way back to their source",
        candidates: &[(
            "A route to the source is missing.",
            "`ip route get SOURCE` fails, or names another device.",
        )],
    },
    Meaning {
        reasons: &["IP_LOCAL_SOURCE", "IP_INVALID_SOURCE"],
        what: "their source address is this node's own, or invalid",
        candidates: &[(
            "The sender has this node's address too, or should be masqueraded.",
            "`ip address` there shows which.",
        )],
    },
    Meaning {
        reasons: &["IP_INHDR"],
        what: "their IP header is invalid, or their TTL has run out",
        candidates: &[("A routing loop.", "The path that -v shows passes one node again and again.")],
    },
    Meaning {
        reasons: &["IP_CSUM", "TCP_CSUM", "UDP_CSUM", "SKB_CSUM"],
        what: "their checksum is wrong",
        candidates: &[("Checksum offload on the sender.", "`ethtool -k DEVICE` there shows that it is on.")],
    },
    Meaning {
        reasons: &["PKT_TOO_BIG"],
        what: "they are larger than the next device's MTU",
        candidates: &[("One device on the path has a smaller MTU.", "Compare them with `ip link`.")],
    },
    Meaning {
        reasons: &["SOCKET_RCVBUFF", "PROTO_MEM", "SOCKET_BACKLOG"],
        what: "the server does not read its socket, whose buffer is full",
        candidates: &[(
            "The server hangs, or is overloaded.",
            "Its Recv-Q in `ss -ntuap` does not shrink if it hangs.",
        )],
    },
    Meaning {
        reasons: &["SOCKET_FILTER", "BPF_CGROUP_EGRESS", "SECURITY_HOOK"],
        what: "a socket filter, cgroup program or security module refuses them",
        candidates: &[
            ("A cgroup program, as from IPAddressDeny in a systemd unit.", "`bpftool cgroup tree` lists it."),
            ("A security module.", "The audit log has the denial."),
        ],
    },
    Meaning {
        reasons: &["XFRM_POLICY"],
        what: "an IPsec policy does not let them pass",
        candidates: &[
            ("A policy blocks them.", "`ip xfrm policy` there has one with `action block`."),
            (
                "It wants them encrypted, and the sender's does not.",
                "The same command differs on the two ends.",
            ),
        ],
    },
    Meaning {
        reasons: &["CPU_BACKLOG", "FULL_RING", "NOMEM"],
        what: "it is short of buffers",
        candidates: &[("The node is overloaded.", "`top` shows what keeps its processors busy.")],
    },
    Meaning {
        reasons: &["NO_SOCKET"],
        what: "no socket takes them",
        candidates: &[(
            "The socket has closed, or is bound to another address or device.",
            "`ss -lntup` there lists the sockets.",
        )],
    },
];

pub fn describe(case: &Case, journey: &Journey, drop_info: &DropInfo) -> Words {
    let meaning = MEANINGS.iter().find(|each| drop_info.because(each.reasons));
    let words = dropped(case, journey, meaning.map(|meaning| meaning.what));
    match meaning {
        Some(meaning) => {
            meaning.candidates.iter().fold(words, |words, &(cause, check)| words.could_be(cause, check))
        }
        None => words.could_be(
            "One of the checks in that function of the kernel.",
            "`nstat` there shows which counter grows with each try.",
        ),
    }
}

pub fn stray_frame(case: &Case, journey: &Journey, sent: &Hop, drop_info: &DropInfo) -> Words {
    let mut words = describe(case, journey, drop_info);
    words.what =
        format!("{} sends frames that {} does not take: {}", sent.node, journey.end().node, words.what);
    words.evidence(entry_used(case, journey, sent).and_then(|entry| {
        let kind = if entry.permanent { "a permanent" } else { "its" };
        Some(format!(
            "{} sends to {}, by {kind} neighbour entry for {}",
            sent.node,
            entry.mac.as_ref()?,
            entry.address
        ))
    }))
}

pub fn by_qdisc(case: &Case, journey: &Journey) -> Words {
    let hop = journey.end();
    let which = if journey.is_padded() { "the full-size ones" } else { "them" };
    let words = dropped(case, journey, Some(&format!("the device's queueing discipline discards {which}")))
        .advice("Raise its rate or its limit, or find what fills it.");
    let counts = hop.device.and_then(|device| case.recording.qdisc(hop.node, hop.netns, device));
    let counts = counts.filter(|qdisc| qdisc.drops > 0).map_or(String::new(), |qdisc| {
        format!(", which has dropped {} and holds {}", qdisc.drops, qdisc.waiting)
    });
    let hooks = hop.device.and_then(|device| case.recording.device_hooks(hop.node, hop.netns, device));
    let Some((device, kind)) = hop.device.zip(hooks.and_then(|hooks| hooks.root_qdisc.as_ref())) else {
        return words;
    };
    let removal =
        Proposal::repair(Edits::Qdisc(kind.clone()), format!("tc qdisc del dev {} root", quote(device)));
    words.evidence([format!("the root qdisc of {device} is {kind}{counts}")]).stopgap(
        case,
        "If it is not wanted, remove it, which also removes any shaping that it does:",
        [removal.inside(case, hop.node, hop.netns)],
    )
}

fn dropped(case: &Case, journey: &Journey, meaning: Option<&str>) -> Words {
    let hop = journey.end();
    let device = hop.device.map_or(String::new(), |device| format!(" at {device}"));
    let meaning = meaning.map_or(String::new(), |meaning| format!(": {meaning}"));
    let reason = journey.drop().map_or(String::new(), |(_, drop_info)| format!(" ({drop_info})"));
    Words::on(hop.node, format!("the kernel drops the packets{device}{}{meaning}{reason}.", case.inside(hop)))
}
