//! The routes that nodes and pods take, and the commands that change them.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools as _;

use super::{
    Case,
    proposal::{Edits, Proposal},
};
use crate::{
    journey::{Hop, HopKind, Journey},
    model::{Host, Link, LinkRole, MAIN_TABLE, Netns, Route, RouteKind},
    words::quote,
};

/// The last hop of each stay on a node where the failing packet was routed, in order.
pub fn routed_at<'j, 'a>(journey: &'j Journey<'a>) -> Vec<&'j Hop<'a>> {
    let stays = journey.failing_leg().filter(|hop| journey.is_in_host_netns(hop)).chunk_by(|hop| hop.node);
    let last_of = |(_, stay): (_, itertools::Group<_, _, _>)| {
        Iterator::last(Iterator::filter(stay, |hop: &&Hop| {
            hop.packet.tunnel.is_none() || hop.kind == HopKind::Encap
        }))
    };
    // What Open vSwitch takes in and hands on never meets the node's routes.
    let is_switched = |at: &Hop| {
        journey
            .failing_leg()
            .rfind(|hop| hop.kind == HopKind::Receive && hop.is_beside(at))
            .is_some_and(|hop| journey.enters_switch(hop))
    };
    stays.into_iter().filter_map(last_of).filter(|hop| !is_switched(hop)).collect()
}

/// The node behind which an address of the pod network lies: a pod's, a bridge's or a tunnel's.
pub fn pod_network_node<'a>(case: &Case<'a>, address: IpAddr) -> Option<&'a str> {
    match case.recording.owner(address) {
        Some(owner) if owner.is_pod() => (!case.is_secondary(address)).then_some(owner.name),
        Some(owner) => {
            let link = owner.netns.link_with(address)?;
            let has_pods = owner.netns.links.iter().any(|port| {
                port.peer.is_some() && port.bridge_port.as_ref().is_some_and(|port| port.bridge == link.name)
            });
            // Cilium's own veth is such a port, and OVN's is a port of its switch.
            let is_own_port = link.role == LinkRole::PodPort
                || case.cluster().node(owner.name).is_some_and(|node| {
                    link.switch_port.is_some() && node.pod_ranges.iter().any(|range| range.contains(&address))
                });
            (link.role == LinkRole::Tunnel || has_pods || is_own_port).then_some(owner.name)
        }
        None => case
            .pod_name(address)
            .and(case.node_of(address))
            .filter(|node| case.recording.host(node).is_none()),
    }
}

/// Whether the address lies in the node's pod range, or in the same /24 or /64 as one of its pods.
pub fn is_among_own_pods(case: &Case, node: &str, address: IpAddr) -> bool {
    let mut ranges = case.cluster().node(node).into_iter().flat_map(|node| &node.pod_ranges);
    let mut pods =
        case.recording.host(node).into_iter().flat_map(|host| &host.pods).flat_map(Netns::addresses);
    let block = IpNet::new_assert(address, if address.is_ipv6() { 64 } else { 24 });
    ranges.any(|range| range.contains(&address)) || pods.any(|own| block.contains(&own.addr()))
}

/// The device by which a node reaches one of its own pods: the bridge, or else the pod's port.
pub fn device_to_pod(host: &Host, address: IpAddr) -> Option<&Link> {
    let port = host.port_of(host.pod_with(address)?.id)?;
    port.bridge_port.as_ref().map_or(Some(port), |port| host.netns.link(&port.bridge))
}

pub fn main_routes<'a>(case: &Case<'a>) -> impl Iterator<Item = (&'a str, &'a Route)> {
    let recording = case.recording;
    let networks =
        recording.known_hosts().filter_map(|(name, _)| Some((name, recording.host_network(name)?)));
    networks.flat_map(|(name, network)| {
        network.routes.iter().filter(|route| route.table == MAIN_TABLE).map(move |route| (name, route))
    })
}

/// Any node's route to the address whose gateway is the node that has it. One of the node's own
/// counts too, since another may be overriding it.
pub fn as_other_nodes_do<'a>(
    case: &Case<'a>,
    node: &str,
    owner: &str,
    to: IpAddr,
) -> Option<(IpNet, IpAddr, &'a Route)> {
    let covering = main_routes(case).filter(|(_, route)| !route.is_default() && route.prefix.contains(&to));
    covering.sorted_by_key(|(name, _)| *name != node).find_map(|(_, route)| {
        let gateway = route.gateway.filter(|&gateway| case.node_of(gateway) == Some(owner))?;
        Some((route.prefix, gateway, route))
    })
}

/// The range that is routed to a pod's node as one, or else the pod's address alone.
pub fn block_of(case: &Case, pod: IpAddr) -> IpNet {
    let Some(node) = case.node_of(pod) else { return pod.into() };
    let own = case.range_around(node, pod);
    if own != pod.into() {
        return own;
    }
    as_other_nodes_do(case, node, node, pod).map_or(own, |(prefix, ..)| prefix)
}

/// Whether this is a node's pod range, or a block of pods that some node routes to their node.
pub fn is_block(case: &Case, prefix: IpNet) -> bool {
    let cluster = case.cluster();
    let pods = cluster.pods.iter().filter(|pod| !pod.host_network).flat_map(|pod| &pod.addresses);
    cluster.nodes.iter().any(|node| node.pod_ranges.contains(&prefix))
        || pods.filter(|pod| prefix.contains(*pod)).take(1).any(|&pod| block_of(case, pod) == prefix)
}

pub fn route_command(verb: &str, route: &Route) -> Proposal {
    let family = if route.prefix.addr().is_ipv6() { " -6" } else { "" };
    Proposal::repair(Edits::Route(route.clone()), format!("ip{family} route {verb} {route}"))
}

/// Adds a route. A tunnel that went down lost its neighbours along with its routes.
pub fn restore(case: &Case, node: &str, route: &Route) -> Vec<Proposal> {
    let neighbour = || {
        let (gateway, device) = (route.gateway?, route.device.as_ref()?);
        let far_end =
            case.recording.owner(gateway)?.netns.link_with(gateway).filter(|link| link.vxlan.is_some())?;
        let known = case.recording.host_network(node)?.neighbour(gateway, device);
        known
            .is_none_or(|entry| entry.mac.is_none())
            .then(|| neighbour_command(gateway, far_end.mac.as_deref().unwrap_or_default(), device))
    };
    [route_command("replace", route)].into_iter().chain(neighbour()).collect()
}

pub fn neighbour_command(address: IpAddr, mac: &str, device: &str) -> Proposal {
    let run = format!("ip neigh replace {address} lladdr {} dev {} nud permanent", quote(mac), quote(device));
    Proposal::on_device(device, run)
}

/// The device on which a node last took the packet in. A bridge's port hands over to the bridge.
pub fn arrival_device<'a>(journey: &Journey<'a>, at: &Hop) -> Option<&'a str> {
    // Of real traffic, only the drop may have been seen.
    let as_its_buffer_says = || {
        let index = at.sighting.filter(|_| journey.hops.len() == 1)?.ingress?.get();
        journey.recording.host(at.node)?.netns(at.netns)?.links.iter().find(|link| link.index == index)
    };
    let received = journey.failing_leg().rfind(|hop| hop.kind == HopKind::Receive && hop.is_beside(at));
    let link = received.map_or_else(as_its_buffer_says, |hop| journey.link(hop))?;
    Some(link.bridge_port.as_ref().map_or(&link.name, |port| &port.bridge))
}

/// The route by which a namespace would send the packet on.
pub fn route_taken<'a>(journey: &Journey<'a>, hop: &Hop) -> Option<&'a Route> {
    journey.lookup(hop, true)?.usable().filter(|route| route.kind == RouteKind::Unicast)
}

/// The next hop that a namespace would choose for the packet, and the device.
pub fn next_hop<'a>(journey: &Journey<'a>, hop: &Hop) -> Option<(IpAddr, &'a str)> {
    let route = route_taken(journey, hop)?;
    Some((route.gateway.unwrap_or(hop.packet.outer().destination.ip()), route.device.as_deref()?))
}

pub fn sysctl(path: &str, value: u64) -> Proposal {
    // sysctl takes either separator, and only slashes work where a device's name has dots.
    let name = if path.contains('.') { path.to_owned() } else { path.replace('/', ".") };
    Proposal::setting(format!("sysctl -w {}", quote(&format!("{name}={value}"))))
}
