//! Drops by conntrack, a queue's reader or a program.

use itertools::Itertools as _;

use super::{firewall, policy};
use crate::{
    case::{
        Case,
        proposal::{Edits, Opens, Proposal},
        routing::sysctl,
    },
    dataplane::{NodeView, Problem},
    diagnose::filter::{
        FilterFault,
        conntrack::{FullTable, LIMIT, refused_insert},
        program::{AttachPoint, Programs},
    },
    explain::{Words, egress_proxy},
    journey::{Journey, rules::NamedRule},
    model::{AttachedProgram, Fact, Query, Queue},
    words::{list, packets},
};

/// What the smallest node of a cluster usually has.
const USUAL_LIMIT: u64 = 131_072;

pub fn describe(case: &Case, journey: &Journey, fault: &FilterFault) -> Words {
    match fault {
        FilterFault::Rule(rule) => egress_proxy::mention(journey, firewall::named_rule(case, journey, rule)),
        FilterFault::NoBackends { rule, is_local } => no_backends(case, journey, rule, *is_local),
        FilterFault::OnlyThroughNodePorts(rule) => firewall::only_through_node_ports(journey, rule),
        FilterFault::InvalidPacket(rule) => firewall::invalid_packet(journey.end().node, rule),
        FilterFault::BySize(rule) => firewall::by_size(case, journey, rule),
        FilterFault::OneWay(one_way) => firewall::one_way(case, journey, one_way),
        FilterFault::Chain(check) => firewall::chain(case, journey, check),
        FilterFault::Unnamed(unnamed) => firewall::unnamed(case, journey, unnamed),
        FilterFault::Queue { has_reader } => queue(case, journey, *has_reader),
        FilterFault::Policy(fault) => policy::describe(case, journey, fault),
        FilterFault::ConntrackFull(table) => table.describe(case, journey),
        FilterFault::ConntrackClash { is_masqueraded } => clash(case, journey, *is_masqueraded),
        FilterFault::Programs(programs) => attached(case, journey, programs),
        FilterFault::Netkit => netkit(case, journey),
        FilterFault::RefusedInConnect(programs) => {
            let node = NodeView::at_end_of(journey);
            let what = format!(
                "a cgroup program refuses the connection in connect(), before there is a packet: {}.",
                list(*programs)
            );
            Words::on(node.name, what)
                .evidence(node.evidence(journey))
                .remedy(case, node.remedy(case, &Problem::RefusedInConnect))
        }
    }
}

fn no_backends(case: &Case, journey: &Journey, rule: &NamedRule, is_local: bool) -> Words {
    let (hop, place) = (journey.end(), if is_local { " on this node" } else { "" });
    let what =
        format!("kube-proxy turns away {}, since it knows no ready endpoint{place}.", case.traffic_at(hop));
    Words::on(hop.node, what)
        .evidence([rule.to_string()])
        .could_be(format!("The Service has no ready pod{place}."), "A trace that can read the API says why.")
        .could_be("kube-proxy has stopped following the Service.", "That trace finds ready endpoints.")
}

fn queue(case: &Case, journey: &Journey, has_reader: bool) -> Words {
    let hop = journey.end();
    let queues = match case.recording.fact(hop.node, &Query::Queues(hop.netns)) {
        Some(Fact::Queues(queues)) => &queues[..],
        _ => &[],
    };
    let (traffic, place) = (case.traffic_at(hop), case.inside(hop));
    let (what, advice) = if has_reader {
        (
            format!("a program{place} that reads an NFQUEUE drops {traffic}."),
            "Allow this traffic in that program's own rules.",
        )
    } else {
        (
            format!(
                "a firewall rule{place} hands {traffic} to an NFQUEUE that no program reads, or that is \
                 full."
            ),
            "Start the program that should read it, or remove the rule, which `nft list ruleset` or \
             `iptables-save` shows.",
        )
    };
    let reader = |queue: &Queue| {
        format!("{} reads queue {}", queue.reader.as_deref().unwrap_or("an unknown program"), queue.number)
    };
    let readers =
        (!queues.is_empty()).then(|| format!("on {}, {}", hop.node, list(queues.iter().map(reader))));
    Words::on(hop.node, what).evidence(readers).advice(advice)
}

impl FullTable {
    fn describe(&self, case: &Case, journey: &Journey) -> Words {
        let (&Self { count, limit, .. }, hop) = (self, journey.end());
        let (node, place) = (hop.node, case.inside(hop));
        let raise = NodeView::of(case.recording, node).remedy(case, &Problem::ConntrackFull).advice;
        let what = format!(
            "the conntrack table{place} is full, so the kernel drops packets that start a connection."
        );
        let entries =
            format!("{node} has {count} entries{place}, and net.netfilter.nf_conntrack_max is {limit}");
        Words::on(node, what)
            .evidence([entries])
            .advice(format!(
                "{raise} Each entry takes about 300 bytes. `conntrack -L` shows who fills the table."
            ))
            .run(case, [sysctl(LIMIT, limit.saturating_mul(2).max(USUAL_LIMIT))])
    }
}

fn clash(case: &Case, journey: &Journey, is_masqueraded: bool) -> Words {
    let hop = journey.end();
    let evidence = match case.recording.part.as_ref().filter(|_| !refused_insert(case, journey)) {
        Some(part) => format!(
            "insert_failed on {} grew by {} while {} were dropped in this way",
            hop.node,
            part.clashes,
            packets(part.packets, false)
        ),
        None => format!("conntrack on {} refused to add the connection", hop.node),
    };
    let what = format!(
        "new connections to {} clash in conntrack: their addresses and ports are taken, so their first packet is dropped. \
         The client stalls until it sends again, after 1 s for TCP and 5 s for DNS.",
        case.named(hop.packet.flow.destination)
    );
    Words::on(hop.node, what).evidence([evidence]).advice(if is_masqueraded {
        "Source NAT finds no free port, or picks one that another connection takes at the same moment. Give the SNAT or \
         MASQUERADE rule the whole port range and --random-fully, or more addresses, and make the clients reuse their \
         connections."
    } else {
        "Two packets from one port started a connection at the same moment, as a resolver's A and AAAA queries do. Set \
         `options single-request-reopen` in the pods' dnsConfig, or run NodeLocal DNSCache."
    })
}

fn attached(case: &Case, journey: &Journey, found: &Programs) -> Words {
    let AttachPoint { node, netns, device, is_xdp, egress } = found.at;
    let direction = if egress { "egress" } else { "ingress" };
    let kind = if is_xdp { "an XDP" } else { "a TC" };
    let place = found.pod(case).map_or(String::new(), |pod| format!(" ({pod})"));
    let view = NodeView::of(case.recording, node);
    let removal = removal(&found.programs, device).map(|command| command.inside(case, node, netns));
    Words::on(
        node,
        format!(
            "{kind} program on the {direction} of {device}{place} drops the packets: {}.",
            list(&found.programs)
        ),
    )
    .evidence(view.evidence(journey))
    .advice(view.remedy(case, &Problem::ProgramDrop(&found.programs)).advice)
    .stopgap(case, "If it is a leftover, remove it:", removal)
}

/// The command that takes a hook's only program off.
pub fn removal(programs: &[&AttachedProgram], device: &str) -> Option<Proposal> {
    let program = *programs.iter().exactly_one().ok()?;
    let opens = Opens::new(format!("whatever {} stops at {device}", program.name), "any sender");
    Some(Proposal::opening(Edits::Program(program.clone()), program.removal(device)?, opens))
}

fn netkit(case: &Case, journey: &Journey) -> Words {
    let hop = journey.end();
    let node = NodeView::at_end_of(journey);
    let advice =
        Some(node.remedy(case, &Problem::ProgramDrop(&[])).advice).filter(|advice| !advice.is_empty());
    Words::on(
        hop.node,
        format!("the program of a pod's netkit device drops {}{}.", case.traffic_at(hop), case.inside(hop)),
    )
    .evidence(node.evidence(journey))
    .advice(advice.unwrap_or_else(|| "Ask the CNI that made that device for its reason.".to_owned()))
}
