//! Holds the route that a namespace chose against the one that it ought to have.

pub mod other_network;
pub mod per_pod;
pub mod refusal;
pub mod undelivered;

use std::net::IpAddr;

use ipnet::IpNet;

use self::{
    other_network::Overlap,
    per_pod::MissingRule,
    refusal::{Detour, Gap, NoRoute, ReversePath},
    undelivered::Undelivered,
};
use super::{Blame, Cause, Divergence, tunnel};
use crate::{
    case::{
        Case,
        routing::{self, pod_network_node},
    },
    journey::{Hop, Journey, rules::NamedRule},
    model::{Leg, Link, LinkRole, Route, RouteKind, RoutingRule},
    path::expected_routes,
};

pub enum RouteFault<'a> {
    Wrong(WrongRoute<'a>),
    /// The node lacks a route that no other node's routes show how to put back.
    Undelivered(Undelivered<'a>),
    Overlap(Overlap<'a>),
    /// This node has leased a new pod range from the CNI, and its bridge and pods still have the old one.
    OldPodRange {
        node: &'a str,
        bridge: &'a Link,
        used: IpNet,
        leased: &'a Route,
        sender: &'a str,
    },
    MissingPodRule(MissingRule<'a>),
    /// The pod has its routing rule, and the table that it names has lost its routes.
    EmptyTable {
        node: &'a str,
        pod: IpAddr,
        rule: &'a RoutingRule,
        taken: &'a Route,
    },
    /// A pod's default route leads through a second interface, so its packets for the cluster pass its node by.
    SecondInterface {
        hop: &'a Hop<'a>,
        taken: &'a Route,
        primary: &'a Link,
    },
    /// A pod takes the destination for a neighbour, by a prefix that is wider than its siblings'.
    WidePrefix {
        hop: &'a Hop<'a>,
        taken: &'a Route,
        usual: u8,
    },
    /// A pod's route has another pod for its gateway, which does not pass the packet on.
    ThroughAnotherPod {
        hop: &'a Hop<'a>,
        taken: &'a Route,
    },
    /// The reply left at this hop for a node that never saw the request, and whose rule drops it as invalid.
    RepliesThroughThirdNode {
        sender: &'a Hop<'a>,
        rule: NamedRule<'a>,
    },
    Refused(NoRoute<'a>),
    Detour(Detour<'a>),
    ReversePath(ReversePath<'a>),
}

pub struct WrongRoute<'a> {
    pub node: &'a str,
    pub to: IpAddr,
    /// The node that has that address.
    pub owner: &'a str,
    pub taken: &'a Route,
    pub expected: Route,
    pub reason: Reason<'a>,
    pub was_seen: bool,
}

/// Why the expected route was not taken.
pub enum Reason<'a> {
    /// The node has it, and this rule leads to another table first.
    Diverted(&'a RoutingRule),
    /// The node has it, and a narrower one wins.
    Overridden,
    /// Another stands in its place.
    Replaced,
    Missing,
}

pub fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>, hop: &'a Hop<'a>) -> Option<Divergence<'a>> {
    if !journey.is_in_host_netns(hop) {
        return per_pod::second_interface(case, journey, hop)
            .or_else(|| per_pod::wide_prefix(case, journey, hop))
            .or_else(|| per_pod::through_another_pod(case, journey, hop))
            .or_else(|| other_network::sought_on_link(case, journey).map(RouteFault::Overlap))
            .map(Divergence::Route);
    }
    let owner = pod_network_node(case, hop.packet.flow.destination.ip());
    // Some networks route pods through the default gateway. A route that gets the packet there is no fault.
    if owner.is_some_and(|owner| owner != hop.node && passes_later(journey, hop, owner)) {
        return None;
    }
    if let Some(fault) = tunnel::wrong_announcement(case, journey, hop) {
        return Some(Divergence::Tunnel(fault));
    }
    owner.and_then(|owner| undelivered::check(case, journey, hop, owner)).or_else(|| {
        other_network::overlap(case, journey, hop)
            .map(RouteFault::Overlap)
            .or_else(|| other_network::old_pod_range(case, hop))
            .or_else(|| per_pod::missing_rule(case, journey, hop).map(RouteFault::MissingPodRule))
            .or_else(|| per_pod::empty_table(case, journey, hop))
            .or_else(|| compare(case, journey, hop, owner?).map(RouteFault::Wrong))
            .map(Divergence::Route)
    })
}

/// Whether the routes of the namespace where the packet ended have a way for it, and one back.
pub fn check_refusal<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<RouteFault<'a>> {
    if !journey.ended_on_a_host() {
        return None;
    }
    refusal::no_route(case, journey)
        .map(RouteFault::Refused)
        .or_else(|| refusal::detour(case, journey).map(RouteFault::Detour))
        .or_else(|| refusal::reverse_path(case, journey).map(RouteFault::ReversePath))
}

pub fn is_drawn_by_another_network<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> bool {
    routing::routed_at(journey).into_iter().any(|hop| other_network::overlap(case, journey, hop).is_some())
        || other_network::sought_on_link(case, journey).is_some()
}

/// Whether the packet was routed on that node after this hop.
fn passes_later(journey: &Journey, hop: &Hop, node: &str) -> bool {
    let mut later = routing::routed_at(journey).into_iter().skip_while(|each| !std::ptr::eq(*each, hop));
    later.any(|each| each.node == node)
}

fn compare<'a>(
    case: &'a Case<'a>,
    journey: &'a Journey<'a>,
    hop: &'a Hop<'a>,
    owner: &'a str,
) -> Option<WrongRoute<'a>> {
    let node = hop.node;
    let to = hop.packet.flow.destination.ip();
    let network = case.network(hop)?;
    let taken = journey.lookup(hop, false)?.usable()?;
    let expected = expected_routes::to_pod(case, node, to)?;
    let role = taken
        .device
        .as_ref()
        .and_then(|name| case.recording.link(node, hop.netns, name))
        .map(|link| link.role);
    let is_foreign = |gateway: IpAddr| case.node_of(gateway) != Some(owner);
    let leads_elsewhere = match taken.gateway {
        // A transparent proxy has such a route, for the packets that it has marked.
        _ if taken.kind == RouteKind::Local => {
            !case.recording.host(node)?.netns.has(to)
                && network.rule_leading_to(taken).is_none_or(|rule| !rule.conditional)
        }
        _ if taken.has_next_hop_of(&expected) => false,
        _ if role.is_none() => taken.next_hops.iter().filter_map(|next| next.gateway).any(is_foreign),
        _ if owner == node => matches!(role, Some(LinkRole::Uplink | LinkRole::Tunnel)),
        Some(gateway) => is_foreign(gateway),
        None => role != Some(LinkRole::Tunnel),
    };
    // A packet that went into a tunnel did not take a route to the uplink, whatever the tables seem to say.
    if !leads_elsewhere || (role == Some(LinkRole::Uplink) && hop.packet.tunnel.is_some()) {
        return None;
    }
    let is_present = network
        .routes
        .iter()
        .any(|route| route.prefix == expected.prefix && route.has_next_hop_of(&expected));
    let diverting = network.rule_leading_to(taken).filter(|rule| rule.priority > 1);
    let reason = match diverting {
        Some(rule) if is_present && taken.prefix != expected.prefix => Reason::Diverted(rule),
        _ if is_present => Reason::Overridden,
        _ if taken.prefix == expected.prefix => Reason::Replaced,
        _ => Reason::Missing,
    };
    let was_seen = journey.failing_leg().any(|each| {
        each.node == node
            && each.packet.flow == hop.packet.flow
            && journey.is_departure(each)
            && each.packet.tunnel.is_none()
    });
    Some(WrongRoute { node, to, owner, taken, expected, reason, was_seen })
}

/// Where a reply left for the node on which it ended, if its request had not passed that node in this form.
pub fn sender_of_stray_reply<'a>(case: &Case, journey: &'a Journey<'a>) -> Option<&'a Hop<'a>> {
    let end = journey.end();
    let has_seen_request = journey
        .leg(Leg::Request)
        .any(|hop| hop.node == end.node && hop.packet.flow.source == end.packet.flow.destination);
    if end.packet.leg != Leg::Reply || has_seen_request || !case.recording.saw_everything(end.node) {
        return None;
    }
    journey.leg(Leg::Reply).rfind(|hop| hop.node != end.node && journey.is_departure(hop))
}

impl<'a> RouteFault<'a> {
    pub fn blame(&self, case: &Case, journey: &'a Journey<'a>) -> Blame<'a> {
        let end = journey.end();
        match self {
            Self::Wrong(WrongRoute { node, taken, reason, was_seen, .. }) => {
                let blame = Blame::on(node, Cause::Misrouted).observed_if(*was_seen);
                match reason {
                    Reason::Diverted(rule) => blame.key(("rule", rule.priority)),
                    Reason::Overridden | Reason::Replaced => blame.key(taken.identity()),
                    Reason::Missing => blame.key("missing").or_its_agent(case),
                }
            }
            Self::Undelivered(undelivered) => undelivered.blame(),
            Self::Overlap(Overlap { node, to, foreign, .. }) => {
                Blame::on(node, Cause::CidrOverlap).key((foreign.prefix, foreign.is_default().then_some(to)))
            }
            Self::OldPodRange { node, used, .. } => Blame::on(node, Cause::CidrMismatch).key(used).inferred(),
            Self::MissingPodRule(rule) => {
                Blame::on(rule.node, Cause::Misrouted).key((rule.pod, rule.is_from)).inferred()
            }
            Self::EmptyTable { node, rule, .. } => {
                Blame::on(node, Cause::Misrouted).key(("empty table", rule.table)).inferred()
            }
            Self::SecondInterface { hop, .. } => {
                Blame::on(hop.node, Cause::Misrouted).key(("second interface", hop.netns))
            }
            Self::WidePrefix { hop, taken, .. } | Self::ThroughAnotherPod { hop, taken } => {
                Blame::on(hop.node, Cause::Misrouted).key((hop.netns, taken.prefix))
            }
            Self::RepliesThroughThirdNode { sender, .. } => {
                Blame::on(sender.node, Cause::AsymmetricRoute).key(end.node)
            }
            Self::Refused(NoRoute { gap, is_for_reply, .. }) => {
                let blame = Blame::on(end.node, Cause::NoRoute).observed_if(!is_for_reply);
                match gap {
                    Gap::RefusingRule(rule) => blame.key(("rule", rule.priority)),
                    Gap::RefusingRoute(route, _) => blame.key(route.identity()),
                    Gap::Missing(_) => blame.key("missing").or_its_agent(case),
                    Gap::TableUnused(_)
                    | Gap::NoAddressInPod
                    | Gap::NoDefaultInPod
                    | Gap::NoDefault { .. } => blame.key(std::mem::discriminant(gap)),
                }
            }
            Self::Detour(Detour { taken, is_overlap: true, .. }) => {
                Blame::on(end.node, Cause::CidrOverlap).key(taken.prefix)
            }
            Self::Detour(Detour { taken, .. }) => Blame::on(end.node, Cause::Misrouted)
                .key((case.pod_at(end.node, end.netns), taken.identity())),
            Self::ReversePath(path) => Blame::on(path.node, Cause::RpFilter)
                .key((path.arrival, path.departure))
                .observed_if(path.was_seen),
        }
    }
}
