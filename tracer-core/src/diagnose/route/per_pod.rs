//! Routes and routing rules that are one pod's own.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools as _;

use super::RouteFault;
use crate::{
    case::{Case, neighbours, routing},
    journey::{Hop, HopKind, Journey},
    model::{Aim, Leg, LinkRole, MAIN_TABLE, Netns, Route, RouteKind, RoutingRule},
};

/// Where a CNI routes by policy, each pod has routing rules of its own. This pod lacks one that its siblings have.
pub struct MissingRule<'a> {
    pub node: &'a str,
    pub pod: IpAddr,
    /// It is the rule for the pod's own packets, and not for those to it.
    pub is_from: bool,
    pub model: &'a RoutingRule,
    pub taken: Option<&'a Route>,
}

pub fn missing_rule<'a>(
    case: &'a Case<'a>,
    journey: &'a Journey<'a>,
    hop: &'a Hop<'a>,
) -> Option<MissingRule<'a>> {
    let (host, network) = (case.recording.host(hop.node)?, case.network(hop)?);
    let (query, taken) = (journey.route_query(hop, false), journey.lookup(hop, false)?.usable());
    let rule_of = |pod: IpAddr, is_from: bool| {
        let is_its = |rule: &&RoutingRule| (if is_from { rule.from } else { rule.to }) == Some(pod.into());
        network.rules.iter().filter(|rule| rule.action == RouteKind::Unicast).find(is_its)
    };
    let neighbours = |pod: IpAddr| {
        let addresses = host.pods.iter().flat_map(crate::model::Netns::addresses).map(|own| own.addr());
        addresses.filter(move |&other| {
            other != pod && other.is_ipv6() == pod.is_ipv6() && case.pod_name(other).is_some()
        })
    };
    let lacks = |pod: IpAddr, is_from: bool| host.pod_with(pod).is_some() && rule_of(pod, is_from).is_none();
    let (from, to) = (query.from, query.to.ip());
    let is_diverted = taken.is_none_or(|route| route.table != MAIN_TABLE);
    if lacks(to, false) && is_diverted && !journey.arrived() {
        let model = neighbours(to).find_map(|other| rule_of(other, false))?;
        return Some(MissingRule { node: hop.node, pod: to, is_from: false, model, taken });
    }
    let is_lost = journey.end().node == hop.node
        && journey.is_departure(journey.end())
        && journey.end().packet.flow.source.ip() == from;
    let taken_device = taken.filter(|_| lacks(from, true) && is_lost)?.device.as_deref();
    let device_of = |rule: &RoutingRule| network.covering(rule.table, to).next()?.device.as_deref();
    let theirs = neighbours(from).map(|other| rule_of(other, true)).collect_vec();
    // Only the pods on a second card have such a rule, and a pod's own traffic shows which card is its.
    let model = match card_of(case, hop.node, from) {
        Some(card) => theirs.into_iter().flatten().find(|rule| device_of(rule) == Some(card))?,
        None => theirs
            .iter()
            .map(|rule| rule.map(|rule| rule.table))
            .all_equal()
            .then_some(*theirs.first()?)??,
    };
    (device_of(model) != taken_device).then_some(MissingRule {
        node: hop.node,
        pod: from,
        is_from: true,
        model,
        taken,
    })
}

/// The uplink by which packets for this pod came in.
fn card_of<'a>(case: &'a Case<'a>, node: &str, pod: IpAddr) -> Option<&'a str> {
    case.journeys.iter().find_map(|journey| {
        let is_arrival = |hop: &&Hop| {
            (hop.node, hop.kind, hop.packet.outer().destination.ip()) == (node, HopKind::Receive, pod)
                && journey.is_in_host_netns(hop)
                && journey.link(hop).is_some_and(|link| link.role == LinkRole::Uplink)
        };
        journey.hops.iter().find(is_arrival)?.device
    })
}

/// For a pod's packet to an outside address, on the pod's own node.
pub fn empty_table<'a>(
    case: &'a Case<'a>,
    journey: &'a Journey<'a>,
    hop: &'a Hop<'a>,
) -> Option<RouteFault<'a>> {
    let first = journey
        .failing_leg()
        .next()
        .filter(|first| first.node == hop.node && !journey.is_in_host_netns(first))?;
    let pod = first.packet.flow.source.ip();
    let to = first.packet.flow.destination.ip();
    let network = case.network(hop).filter(|_| !journey.arrived() && !journey.is_known(to))?;
    let rule = network.rules.iter().find(|rule| {
        rule.from == Some(pod.into()) && rule.action == RouteKind::Unicast && rule.covers(Some(pod), to)
    })?;
    let sent = journey.failing_leg().rfind(|each| {
        each.is_beside(hop) && each.kind == HopKind::Transmit && each.packet.flow.source.ip() == pod
    })?;
    let taken = routing::route_taken(journey, sent)?;
    let is_empty = network.routes.iter().all(|route| route.table != rule.table);
    is_empty.then_some(RouteFault::EmptyTable { node: hop.node, pod, rule, taken })
}

/// `hop` is in the pod that sent the packet.
pub fn second_interface<'a>(
    case: &'a Case<'a>,
    journey: &'a Journey<'a>,
    hop: &'a Hop<'a>,
) -> Option<RouteFault<'a>> {
    let netns = case.recording.host(hop.node)?.netns(hop.netns)?;
    let flow = hop.packet.flow;
    let primary = netns
        .links
        .iter()
        .find(|link| link.addresses.iter().any(|own| case.cluster().pod_with(own.addr()).is_some()))?;
    // A VPN overrides the default route with two halves.
    let taken = routing::route_taken(journey, hop).filter(|route| {
        route.prefix.prefix_len() <= 1 && route.device.as_ref().is_some_and(|device| *device != primary.name)
    })?;
    let is_for_primary = match hop.packet.leg {
        Leg::Request => {
            journey.probe.aim == Aim::ClusterIp || case.cluster().pod_with(flow.destination.ip()).is_some()
        }
        _ => netns.link_with(flow.source.ip()) == Some(primary),
    };
    is_for_primary.then_some(RouteFault::SecondInterface { hop, taken, primary })
}

/// `hop` is in the pod that sent the packet.
pub fn wide_prefix<'a>(
    case: &'a Case<'a>,
    journey: &'a Journey<'a>,
    hop: &'a Hop<'a>,
) -> Option<RouteFault<'a>> {
    let from = hop.packet.flow.source.ip();
    let to = hop.packet.flow.destination.ip();
    let taken =
        routing::route_taken(journey, hop).filter(|route| route.gateway.is_none() && !route.is_default())?;
    let siblings = case
        .recording
        .host(hop.node)?
        .pods
        .iter()
        .filter(|pod| pod.id != hop.netns)
        .flat_map(Netns::addresses);
    let siblings =
        siblings.filter(|own| own.addr().is_ipv6() == to.is_ipv6() && case.pod_name(own.addr()).is_some());
    let usual = siblings.map(|own| own.prefix_len()).all_equal_value().ok()?;
    let is_wider = taken.prefix.contains(&from)
        && !IpNet::new(from, usual).ok()?.contains(&to)
        && !case.is_secondary(from);
    (is_wider && neighbours::failed_to_resolve(case, journey).is_some_and(|(next, _)| next == to))
        .then_some(RouteFault::WidePrefix { hop, taken, usual })
}

/// The pod at this hop has sent a packet for the cluster to another pod, where it ended.
pub fn through_another_pod<'a>(
    case: &'a Case<'a>,
    journey: &'a Journey<'a>,
    hop: &'a Hop<'a>,
) -> Option<RouteFault<'a>> {
    let end = journey.end();
    let taken = routing::route_taken(journey, hop)?;
    let gateway = taken.gateway.filter(|&gateway| case.cluster().pod_with(gateway).is_some())?;
    let has_ended_there =
        case.recording.owner(gateway)?.is(end.node, end.netns) && journey.ended_in_transit();
    let is_for_cluster =
        journey.is_known(hop.packet.flow.destination.ip()) || journey.probe.aim == Aim::ClusterIp;
    (has_ended_there && is_for_cluster).then_some(RouteFault::ThroughAnotherPod { hop, taken })
}
