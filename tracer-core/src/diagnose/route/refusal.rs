//! Routing tables that have no way for a packet, a way to nowhere, or none back by the device that it came in on.

use std::net::IpAddr;

use itertools::Itertools as _;

use crate::{
    case::{Case, neighbours, routing::arrival_device},
    journey::{HopKind, Journey},
    model::{Aim, Leg, Link, LinkRole, Lookup, MAIN_TABLE, NetnsId, Route, RouteKind, RoutingRule},
    path::expected_routes,
};

/// Often no packet is ever made.
pub struct NoRoute<'a> {
    pub to: IpAddr,
    /// It is the server that has no way back, and so makes no reply.
    pub is_for_reply: bool,
    pub gap: Gap<'a>,
}

pub enum Gap<'a> {
    RefusingRule(&'a RoutingRule),
    /// With the route that it may have replaced.
    RefusingRoute(&'a Route, Option<Route>),
    Missing(Route),
    /// The main table has this route for it, and no routing rule leads there.
    TableUnused(&'a Route),
    /// The pod has addresses, and none of this IP version.
    NoAddressInPod,
    NoDefaultInPod,
    NoDefault {
        uplink: Option<&'a Link>,
    },
}

/// The lookup that came next where a packet ended.
struct NextLookup<'a> {
    lookup: Lookup<'a>,
    to: IpAddr,
    /// The packet has arrived, and no reply was seen.
    is_for_reply: bool,
}

fn next_lookup<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<NextLookup<'a>> {
    let end = journey.end();
    let flow = end.packet.outer();
    Some(if journey.arrived() && journey.leg(Leg::Reply).next().is_none() {
        let to = flow.source.ip();
        NextLookup {
            lookup: case.network(end)?.lookup(Some(flow.destination.ip()), to),
            to,
            is_for_reply: true,
        }
    } else {
        NextLookup { lookup: journey.lookup(end, true)?, to: flow.destination.ip(), is_for_reply: false }
    })
}

/// A route has taken a packet off its usual way, to a next hop that does not answer.
pub struct Detour<'a> {
    pub to: IpAddr,
    pub taken: &'a Route,
    pub usual: &'a Route,
    /// The one that leads to the table of `taken`, unless that is the main one.
    pub rule: Option<&'a RoutingRule>,
    /// `taken` is the subnet of a bridge on the node, and the destination is another network's.
    pub is_overlap: bool,
}

/// A pod's usual way is by its default route or its own subnet. A node's to another node is by their common subnet,
/// and to the outside as the other nodes go.
pub fn detour<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Detour<'a>> {
    let end = journey.end();
    let network = case.network(end)?;
    let NextLookup { lookup, to, is_for_reply } = next_lookup(case, journey)?;
    let taken = lookup.usable()?;
    let is_unanswered = if is_for_reply {
        network.neighbour(taken.gateway.unwrap_or(to), taken.device.as_ref()?)?.mac.is_none()
    } else {
        let is_dead = journey.is_known(to) && journey.link(end).is_some_and(|link| !link.carrier);
        is_dead || neighbours::failed_to_resolve(case, journey).is_some()
    };
    let netns = case.recording.host(end.node)?.netns(end.netns)?;
    let is_subnet =
        |route: &Route| route.gateway.is_none() && netns.addresses().any(|own| own.trunc() == route.prefix);
    let own_way = network.covering(MAIN_TABLE, to).find(|route| route.is_default() || is_subnet(route));
    let mut is_overlap = false;
    let usual = if !journey.is_in_host_netns(end) {
        own_way.filter(|usual| {
            usual.device == taken.device && (journey.is_known(to) || journey.probe.aim == Aim::ClusterIp)
        })
    } else if journey.is_known(to) {
        own_way.filter(|usual| is_subnet(usual) && case.cluster().nodes_with(to).next().is_some())
    } else if is_subnet(taken) {
        is_overlap = true;
        network
            .covering(MAIN_TABLE, to)
            .find(|route| route.is_default())
            .filter(|_| is_named_host_on_bridge(case, journey, taken))
    } else {
        expected_routes::of_other_nodes(case, end.node, to)
    }?;
    let rule = network.rule_leading_to(taken);
    (is_unanswered && !taken.has_next_hop_of(usual)).then_some(Detour { to, taken, usual, rule, is_overlap })
}

/// Whether DNS gave the address, and the route leads to a bridge that has no way out of the node.
fn is_named_host_on_bridge(case: &Case, journey: &Journey, taken: &Route) -> bool {
    let Some(host) = case.recording.host(journey.end().node) else { return false };
    let Some(bridge) =
        host.netns.links_as(LinkRole::Bridge).find(|link| Some(&link.name) == taken.device.as_ref())
    else {
        return false;
    };
    let is_named =
        case.recording.dns.setup.is_some() && journey.question().is_none() && journey.dnat().is_none();
    // Without the list of nodes, it may be the address of a pod that is gone.
    let knows_pods = !case.cluster().nodes.is_empty() || case.has_no_kubernetes();
    is_named && knows_pods && bridge.switch_port.is_none() && host.netns.has_only_pods_on(bridge)
}

pub fn no_route<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<NoRoute<'a>> {
    let end = journey.end();
    let node = end.node;
    let network = case.network(end)?;
    let NextLookup { lookup, to, is_for_reply } = next_lookup(case, journey)?;
    if end.kind == HopKind::Transmit || lookup.usable().is_some() {
        return None;
    }
    // A CNI may keep a blackhole for a node's whole range, under the routes of the pods that exist.
    // It is meant for packets to a pod that is gone.
    if matches!(lookup, Lookup::Route(_)) && neighbours::vanished_pod(case, journey).is_some() {
        return None;
    }
    let expected = expected_routes::to_pod(case, node, to).filter(|_| journey.is_in_host_netns(end));
    let is_missing = |route: &Route| {
        !network.routes.iter().any(|own| own.prefix == route.prefix && own.kind == route.kind)
    };
    let gap = match (lookup, expected.filter(is_missing)) {
        (Lookup::RefusedByRule(rule), _) => Gap::RefusingRule(rule),
        (Lookup::Route(route), Some(expected))
            if route.prefix.prefix_len() < expected.prefix.prefix_len() =>
        {
            Gap::Missing(expected)
        }
        (Lookup::Nothing, _) if let Some(route) = network.covering(MAIN_TABLE, to).next() => match route.kind
        {
            RouteKind::Throw => Gap::RefusingRoute(route, None),
            _ => Gap::TableUnused(route),
        },
        (Lookup::Nothing, Some(expected)) => Gap::Missing(expected),
        (Lookup::Route(route), expected) => Gap::RefusingRoute(route, expected),
        (Lookup::Nothing, None) if !journey.is_in_host_netns(end) => {
            let pod = case.recording.host(node)?.netns(end.netns)?;
            let versions = pod.addresses().map(|own| own.addr().is_ipv6()).all_equal_value();
            if versions == Ok(to.is_ipv4()) { Gap::NoAddressInPod } else { Gap::NoDefaultInPod }
        }
        (Lookup::Nothing, None) => Gap::NoDefault {
            uplink: case.recording.host(node)?.netns.links_as(LinkRole::Uplink).find(|link| link.carrier),
        },
    };
    Some(NoRoute { to, is_for_reply, gap })
}

/// The strict reverse-path check drops what comes in on another device than the node would answer by. That goes for ARP
/// requests too, so the sender may see only a neighbour that does not answer.
pub struct ReversePath<'a> {
    pub node: &'a str,
    pub netns: NetnsId,
    pub from: IpAddr,
    pub arrival: &'a str,
    pub departure: &'a str,
    pub back: &'a Route,
    /// The setting for that device, and for all.
    pub values: (u64, u64),
    pub was_seen: bool,
}

const STRICT: u64 = 1;

pub fn reverse_path<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<ReversePath<'a>> {
    let (end, flow) = (journey.end(), journey.end().packet.outer());
    let was_seen =
        journey.drop().is_some_and(|(_, drop_info)| drop_info.is(&["IP_RPFILTER"], &["ip_rcv_finish_core"]));
    let (node, netns, arrival, from, to) = if was_seen {
        (end.node, end.netns, arrival_device(journey, end)?, flow.source.ip(), flow.destination.ip())
    } else {
        let (next, device) = neighbours::failed_to_resolve(case, journey)?;
        let asker = case
            .recording
            .link(end.node, end.netns, device)?
            .addresses
            .iter()
            .find(|own| own.contains(&next))?
            .addr();
        let owner = case.recording.owner(next)?;
        (owner.name, owner.netns.id, owner.netns.link_with(next)?.name.as_str(), asker, next)
    };
    let network = case.recording.network(node, netns).filter(|_| from.is_ipv4())?;
    // The kernel goes by the higher of the two.
    let (own, general) = (network.setting(&rp_filter(arrival))?, network.setting(&rp_filter("all"))?);
    let back = network.lookup(Some(to), from).usable()?;
    let departure = back.device.as_ref().filter(|device| *device != arrival && own.max(general) == STRICT)?;
    Some(ReversePath { node, netns, from, arrival, departure, back, values: (own, general), was_seen })
}

pub fn rp_filter(device: &str) -> String {
    format!("net/ipv4/conf/{device}/rp_filter")
}
