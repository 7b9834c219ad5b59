//! What stopped a packet on purpose: a firewall, a policy, a program, or conntrack.

pub mod conntrack;
pub mod firewall;
pub mod later_packets;
pub mod policy;
pub mod program;

use self::{
    conntrack::FullTable, firewall::Unnamed, later_packets::OneWay, policy::PolicyFault, program::Programs,
};
use super::{
    Blame, Cause, Divergence,
    socket::{self, SocketFault},
    translate, tunnel,
};
use crate::{
    case::Case,
    journey::{
        Ending, Journey,
        rules::{self, NamedRule},
    },
    model::KernelCheck,
};

pub enum FilterFault<'a> {
    Rule(NamedRule<'a>),
    /// The Service proxy's rule for a Service to which it knows no endpoint, where the Service itself is not known.
    NoBackends {
        rule: NamedRule<'a>,
        is_local: bool,
    },
    /// The rule admits the named pod, and not the node's address that the pod has through a NodePort.
    OnlyThroughNodePorts(NamedRule<'a>),
    /// The rule dropped a real packet that conntrack calls invalid, as most firewalls do.
    InvalidPacket(NamedRule<'a>),
    /// The rule drops packets by their length, so connections open and then stall.
    BySize(NamedRule<'a>),
    OneWay(OneWay<'a>),
    /// No rule was traced, and kprobes saw which firewall it was.
    Chain(&'a KernelCheck),
    Unnamed(Unnamed<'a>),
    /// A rule handed it to an NFQUEUE.
    Queue {
        has_reader: bool,
    },
    Policy(PolicyFault<'a>),
    ConntrackFull(FullTable),
    /// Two new connections claimed one tuple, and this was the later one.
    ConntrackClash {
        is_masqueraded: bool,
    },
    Programs(Programs<'a>),
    /// The program that is part of a netkit device.
    Netkit,
    /// These cgroup programs can refuse a connection before there is a packet.
    RefusedInConnect(&'a [String]),
}

/// A data plane may know what a drop means. Otherwise the kernel's own account of it stands.
pub fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Divergence<'a>> {
    if let Some(fault) = tunnel::refused_sender(case, journey) {
        return Some(Divergence::Tunnel(fault));
    }
    let fault = match journey.ending() {
        Ending::Netfilter => return in_netfilter(case, journey),
        Ending::Program | Ending::Queue | Ending::Switch
            if let Some(by_policy) = policy::check(case, journey) =>
        {
            return Some(by_policy);
        }
        Ending::Queue => FilterFault::Queue { has_reader: !journey.drop()?.1.for_want_of_a_queue() },
        _ => program::check(case, journey)?,
    };
    Some(Divergence::Filter(fault))
}

fn in_netfilter<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Divergence<'a>> {
    if let Some(redirect) = socket::tproxy_without_socket(case, journey) {
        return Some(Divergence::Socket(SocketFault::NoProxy(redirect)));
    }
    translate::check_invalid_reply(case, journey)
        .or_else(|| conntrack::check(case, journey).map(Divergence::Filter))
        .or_else(|| policy::check(case, journey))
        .or_else(|| firewall::check(case, journey))
}

/// For a connection that opens: a rule may stop the packets that follow its SYN.
pub fn check_later_packets<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<FilterFault<'a>> {
    later_packets::by_size(case, journey)
        .map(FilterFault::BySize)
        .or_else(|| later_packets::one_way(case, journey).map(FilterFault::OneWay))
}

impl<'a> FilterFault<'a> {
    pub fn blame(&self, case: &'a Case<'a>, journey: &'a Journey<'a>) -> Blame<'a> {
        let end = journey.end();
        let firewall = Blame::on(end.node, Cause::Firewall);
        let program = Blame::on(end.node, Cause::BpfDrop);
        match self {
            Self::Rule(rule) | Self::BySize(rule) => firewall.key(rule.identity()),
            Self::NoBackends { is_local, .. } => {
                let cause = if *is_local { Cause::NoLocalEndpoints } else { Cause::NoEndpoints };
                Blame::on(end.node, cause).key(journey.destination()).located()
            }
            Self::OnlyThroughNodePorts(rule) => Blame::intended(Cause::Firewall).key(rule.identity()),
            Self::InvalidPacket(rule) => Blame::intended(Cause::Firewall).key((end.node, rule.identity())),
            Self::OneWay(OneWay { hop, sender: Some(sender), .. }) => {
                Blame::on(sender.node, Cause::AsymmetricRoute).key(hop.node).inferred()
            }
            Self::OneWay(OneWay { hop, hit, sender: None }) => Blame::on(hop.node, Cause::Firewall)
                .key(NamedRule::of(case.recording, hop.node, hit).identity())
                .inferred(),
            Self::Chain(check) => firewall.key(check).located(),
            Self::Unnamed(_) => firewall.key("unnamed").inferred().located(),
            Self::Queue { has_reader } => firewall.key(("queue", has_reader)),
            Self::Policy(fault) => fault.blame(journey),
            Self::ConntrackFull(table) => Blame::on(end.node, Cause::ConntrackFull)
                .key(case.pod_at(end.node, end.netns))
                .observed_if(table.was_seen),
            Self::ConntrackClash { is_masqueraded } => {
                Blame::on(end.node, Cause::ConntrackClash).key(is_masqueraded).observed_if(
                    conntrack::refused_insert(case, journey) || rules::are_traced(case.recording, end.node),
                )
            }
            Self::Programs(programs) => Blame::on(programs.at.node, Cause::BpfDrop)
                .key(programs.identity(case))
                .observed_if(journey.drop().is_some()),
            Self::Netkit => program.key("netkit"),
            Self::RefusedInConnect(programs) => program.key(("connect", programs)).inferred(),
        }
    }
}
