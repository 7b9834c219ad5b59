//! Routes that are right for a range other than the one in which the pods are.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools as _;

use super::RouteFault;
use crate::{
    case::{Case, routing},
    journey::{Hop, HopKind, Journey},
    model::{Leg, LinkRole, MAIN_TABLE, Netns, Route, RouteKind},
};

/// The pod range and another network claim the same addresses, and the wrong one's route has won.
pub struct Overlap<'a> {
    pub node: &'a str,
    pub to: IpAddr,
    pub pods: &'a Route,
    pub foreign: &'a Route,
    pub foreign_device: &'a str,
    /// The packet was for a pod and took the foreign route, and not the other way round.
    pub is_for_pods: bool,
    /// The packet never got to the node's routes.
    pub is_in_pod: bool,
}

/// For a packet that never left its pod, which takes the destination for a neighbour.
pub fn sought_on_link<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Overlap<'a>> {
    let end = journey.end();
    let flow = end.packet.flow;
    let route = case.network(end)?.lookup(Some(flow.source.ip()), flow.destination.ip()).usable()?;
    let has_stayed = !journey.is_in_host_netns(end) && journey.hops.iter().all(|hop| hop.is_beside(end));
    (has_stayed && route.gateway.is_none() && !route.is_default()).then(|| overlap(case, journey, end))?
}

pub fn overlap<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>, hop: &'a Hop<'a>) -> Option<Overlap<'a>> {
    let node = hop.node;
    let to = hop.packet.flow.destination.ip();
    let netns = &case.recording.host(node)?.netns;
    let covering = case.recording.host_network(node)?.covering(MAIN_TABLE, to).collect_vec();
    let is_pods = |route: &Route| leads_to_pods(case, netns, route);
    let device = |route: &Route| netns.link(route.device.as_ref()?);

    let is_in_pod = !journey.is_in_host_netns(hop);
    let taken = if is_in_pod {
        // The pod goes by the bridge's range, whatever narrower route the node has.
        covering.iter().find(|route| route.gateway.is_none() && is_pods(route))?
    } else {
        journey.lookup(hop, false)?.usable()?
    };
    // A route for one address or for all is a wrong route, and no network.
    if taken.kind != RouteKind::Unicast || taken.prefix == to.into() || taken.is_default() {
        return None;
    }
    let mut others =
        covering.iter().copied().filter(|route| *route != taken && route.kind == RouteKind::Unicast);

    // A listed pod whose network is gone is in the pod range all the same.
    let is_for_pods = routing::pod_network_node(case, to).is_some() || case.cluster().pod_with(to).is_some();
    let (pods, foreign) = if is_for_pods {
        // So is one through a gateway on the nodes' own network.
        let is_own_network =
            device(taken)?.addresses.iter().any(|own| case.cluster().nodes_with(own.addr()).count() == 1);
        let is_foreign = !is_pods(taken) && (taken.gateway.is_none() || !is_own_network);
        (others.find(|route| is_foreign && is_pods(route))?, taken)
    } else {
        let foreign = others.find(|route| {
            !is_pods(route) && device(route).is_some_and(|link| link.role != LinkRole::PodPort)
        })?;
        let is_in_use = !foreign.is_default() || is_outsider(case, journey, to);
        (is_pods(taken) && case.pod_name(to).is_none() && is_in_use).then_some((taken, foreign))?
    };
    Some(Overlap { node, to, pods, foreign, foreign_device: &device(foreign)?.name, is_for_pods, is_in_pod })
}

/// Whether it leads to another node, or to a bridge that has pods.
fn leads_to_pods(case: &Case, netns: &Netns, route: &Route) -> bool {
    let gateway = route.gateway.and_then(|gateway| case.recording.owner(gateway));
    let mut bridges =
        netns.links.iter().filter(|port| port.peer.is_some()).filter_map(|port| port.bridge_port.as_ref());
    !route.is_default()
        && (gateway.is_some_and(|owner| case.is_node(owner.name))
            || bridges.any(|port| route.device.as_ref() == Some(&port.bridge)))
}

/// Whether we know that this address is in use outside the pod network.
fn is_outsider(case: &Case, journey: &Journey, address: IpAddr) -> bool {
    let came_from_outside = journey.leg(Leg::Request).any(|hop| {
        let is_uplink = journey.is_in_host_netns(hop)
            && journey.link(hop).is_some_and(|link| link.role == LinkRole::Uplink);
        hop.kind == HopKind::Receive
            && is_uplink
            && hop.packet.tunnel.is_none()
            && hop.packet.flow.source.ip() == address
    });
    // As a node's bridge and tunnel are.
    let is_in_its_pod_range = |node: &str| {
        case.cluster()
            .node(node)
            .is_some_and(|node| node.pod_ranges.iter().any(|range| range.contains(&address)))
    };
    came_from_outside
        || case.recording.owner(address).is_some_and(|owner| !is_in_its_pod_range(owner.name))
        || case.cluster().nodes_with(address).next().is_some()
}

/// The range that the other nodes route to a node is named after its tunnel's address.
pub fn old_pod_range<'a>(case: &'a Case<'a>, hop: &'a Hop<'a>) -> Option<RouteFault<'a>> {
    let to = hop.packet.flow.destination.ip();
    let owner = case.recording.owner(to).filter(|owner| owner.is_pod() && owner.name != hop.node)?;
    let bridge = routing::device_to_pod(owner.host, to).filter(|link| link.role == LinkRole::Bridge)?;
    let used = bridge.addresses.iter().find(|own| own.contains(&to))?.trunc();
    let routes = &case.network(hop)?.routes;
    if routes.iter().any(|route| route.prefix == used) {
        return None;
    }
    let tunnel_addresses =
        owner.host.netns.links_as(LinkRole::Tunnel).flat_map(|link| &link.addresses).map(IpNet::addr);
    let leased = tunnel_addresses
        .filter(|own| own.is_ipv6() == to.is_ipv6() && !used.contains(own))
        .find_map(|own| {
            routes.iter().find(|route| {
                route.gateway == Some(own) && route.prefix.contains(&own) && !route.prefix.contains(&to)
            })
        })?;
    Some(RouteFault::OldPodRange { node: owner.name, bridge, used, leased, sender: hop.node })
}
