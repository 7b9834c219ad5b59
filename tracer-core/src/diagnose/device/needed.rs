//! The devices between where a packet ended and where it would next have been seen.

use ipnet::IpNet;

use crate::{
    case::{
        Case,
        devices::{self, Device},
        routing,
    },
    journey::Journey,
    model::{Link, LinkRole, Netns, Route},
    path::expected_routes,
};

pub fn next<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Vec<Device<'a>>> {
    let end = journey.end();
    let node = end.node;
    let host = case.recording.host(node)?;
    if !journey.is_in_host_netns(end) {
        let own = devices::of_pod(node, host, host.netns(end.netns)?);
        let theirs = routing::next_hop(journey, end).map(|(next, _)| devices::answering(case, next));
        return Some([own, theirs.unwrap_or_default()].concat());
    }
    let wire_to = end.packet.outer().destination.ip();
    let in_host_netns = |link| (node, &host.netns, link);
    let bridge = journey.link(end).and_then(|link| host.netns.link(&link.bridge_port.as_ref()?.bridge));
    let mut devices: Vec<Device> = bridge.into_iter().map(in_host_netns).collect();
    if let Some(tunnel) = end.packet.tunnel.filter(|_| host.netns.has(wire_to)) {
        devices.extend(host.netns.links.iter().filter(|link| link.unwraps(&tunnel)).map(in_host_netns));
    } else if let Some(hop) = journey.ended_in_wireguard() {
        let far = case.recording.owner(end.packet.flow.destination.ip())?;
        devices.push((far.name, &far.host.netns, far.host.netns.link(hop.device?)?));
    } else if let Some(pod) = host.pod_with(wire_to) {
        devices.extend(devices::of_pod(node, host, pod));
    } else {
        devices.extend(toward_another_host(case, journey, &host.netns));
    }
    Some(devices)
}

/// The tunnel, the uplink on whose network the next hop is, and the device there that has its address.
fn toward_another_host<'a>(
    case: &'a Case<'a>,
    journey: &'a Journey<'a>,
    netns: &'a Netns,
) -> Vec<Device<'a>> {
    let end = journey.end();
    let node = end.node;
    let to = end.packet.flow.destination.ip();
    let wire_to = end.packet.outer().destination.ip();
    let expected = expected_routes::to_pod(case, node, to).filter(|_| end.packet.tunnel.is_none());
    let taken = routing::route_taken(journey, end);
    let mut links = Vec::from_iter(expected.as_ref().and_then(|route| netns.link(route.device.as_ref()?)));

    // With a tunnel down on every node, no route is left to show that it is the way.
    if expected.is_none()
        && taken.is_none_or(Route::is_default)
        && end.packet.tunnel.is_none()
        && routing::pod_network_node(case, to).is_some_and(|owner| owner != node)
    {
        let is_for_pods = |link: &&Link| {
            link.addresses.iter().any(|own| routing::is_among_own_pods(case, node, own.addr()))
        };
        links.extend(netns.links_as(LinkRole::Tunnel).filter(is_for_pods));
    }

    let next = routing::next_hop(journey, end)
        .map(|(next, _)| next)
        .or(expected.as_ref().and_then(|route| route.gateway))
        .unwrap_or(wire_to);
    // A subnet draws the packet only where no closer route would, and no route to a pod should.
    let would_draw = |own: &IpNet| {
        own.contains(&wire_to)
            && expected.is_none()
            && taken.is_none_or(|route| route.prefix.prefix_len() < own.prefix_len())
    };
    let is_toward = |link: &Link| {
        let is_taken = taken.is_none_or(|route| route.device.as_ref() == Some(&link.name));
        link.addresses.iter().any(|own| (is_taken && own.contains(&next)) || would_draw(own))
    };
    let uplinks = || netns.links_as(LinkRole::Uplink).filter(|link| !link.addresses.is_empty());
    let are_all_down = uplinks().all(|link| !link.carrier);
    links.extend(uplinks().filter(|link| are_all_down || is_toward(link)));
    links.into_iter().map(|link| (node, netns, link)).chain(devices::answering(case, next)).collect()
}
