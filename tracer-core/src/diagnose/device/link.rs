//! A device that is down, or that sends wrong checksums.

use ipnet::IpNet;

use crate::{
    case::{
        Case,
        devices::{self, Device},
        routing,
    },
    journey::{HopKind, Journey},
    model::{Link, LinkRole},
    path::expected_routes,
};

/// A device's routes and neighbours go down with it, so what the packet meets is a missing route or unanswered ARP.
pub fn down<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Device<'a>> {
    let needed = needed_next(case, journey)?;
    let without_carrier = || needed.iter().find(|(.., link)| link.role == LinkRole::Uplink && !link.carrier);
    needed.iter().find(|(.., link)| !link.up).or_else(without_carrier).copied()
}

/// The devices between where the packet ended and where it would next have been seen.
fn needed_next<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Vec<Device<'a>>> {
    let end = journey.end();
    let (node, host) = (end.node, case.recording.host(end.node)?);
    let (to, wire_to) = (end.packet.flow.destination.ip(), end.packet.outer().destination.ip());
    let in_host_netns = |link| (node, &host.netns, link);
    if !journey.is_in_host_netns(end) {
        let own = devices::of_pod(node, host, host.netns(end.netns)?);
        let theirs = routing::next_hop(journey, end).map(|(next, _)| devices::answering(case, next));
        return Some([own, theirs.unwrap_or_default()].concat());
    }
    let bridge = journey.link(end).and_then(|link| host.netns.link(&link.bridge_port.as_ref()?.bridge));
    let mut devices: Vec<Device> = bridge.into_iter().map(in_host_netns).collect();
    if let Some(tunnel) = end.packet.tunnel.filter(|_| host.netns.has(wire_to)) {
        devices.extend(host.netns.links.iter().filter(|link| link.unwraps(&tunnel)).map(in_host_netns));
    } else if let Some(hop) = journey.ended_in_wireguard() {
        let far = case.recording.owner(to)?;
        devices.push((far.name, &far.host.netns, far.host.netns.link(hop.device?)?));
    } else if let Some(pod) = host.pod_with(to) {
        devices.extend(devices::of_pod(node, host, pod));
    } else {
        let expected = expected_routes::to_pod(case, node, to).filter(|_| end.packet.tunnel.is_none());
        devices.extend(
            expected.as_ref().and_then(|route| host.netns.link(route.device.as_ref()?)).map(in_host_netns),
        );
        // The uplink on whose network the next hop is, and the device there that has its address.
        let next = routing::next_hop(journey, end)
            .map(|(next, _)| next)
            .or(expected.as_ref().and_then(|route| route.gateway))
            .unwrap_or(wire_to);
        let taken = routing::route_taken(journey, end);
        // A subnet draws the packet only where no closer route would, and no route to a pod should.
        let would_draw = |own: &IpNet| {
            own.contains(&wire_to)
                && expected.is_none()
                && taken.is_none_or(|route| route.prefix.prefix_len() < own.prefix_len())
        };
        let is_toward = |link: &&Link| {
            let is_taken = taken.is_none_or(|route| route.device.as_ref() == Some(&link.name));
            link.addresses.iter().any(|own| (is_taken && own.contains(&next)) || would_draw(own))
        };
        let uplinks = || host.netns.links_as(LinkRole::Uplink).filter(|link| !link.addresses.is_empty());
        let are_all_down = uplinks().all(|link| !link.carrier);
        devices.extend(uplinks().filter(|link| are_all_down || is_toward(link)).map(in_host_netns));
        devices.extend(devices::answering(case, next));
    }
    Some(devices)
}

/// The functions that check a checksum.
const CHECKERS: [&str; 6] = [
    "__udp4_lib_rcv",
    "__udp6_lib_rcv",
    "udp_queue_rcv_one_skb",
    "udpv6_queue_rcv_one_skb",
    "tcp_v4_rcv",
    "tcp_v6_rcv",
];

pub struct BadChecksum<'a> {
    pub sender: &'a str,
    pub device: &'a str,
    pub was_seen: bool,
}

pub fn bad_checksum<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<BadChecksum<'a>> {
    let (hop, drop_info) = journey.drop()?;
    let was_seen = drop_info.because(&["UDP_CSUM", "TCP_CSUM", "SKB_CSUM"]);
    // Without a reason: where the checksum is checked, in a namespace that has counted wrong ones.
    let is_likely = drop_info.is(&[], &CHECKERS) && case.network(hop)?.checksum_errors > 0;
    if !was_seen && !is_likely {
        return None;
    }
    let departure =
        journey.failing_leg().rfind(|each| journey.is_departure(each) && each.node != hop.node)?;
    let encap =
        journey.failing_leg().rfind(|each| each.kind == HopKind::Encap && each.node == departure.node);
    Some(BadChecksum { sender: departure.node, device: encap.unwrap_or(departure).device?, was_seen })
}
