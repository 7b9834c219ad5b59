//! Holds each device that a packet needed against what handing it on takes.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools as _;

use crate::{
    case::{
        Case,
        devices::{self, Device},
        routing,
    },
    journey::{HopKind, Journey, rules},
    model::{Leg, Link, LinkRole, Route},
    path::{deciding_state, expected_routes},
    ruleset::Action,
};

#[derive(Clone, Copy)]
pub enum Defect<'a> {
    Down,
    NoCarrier,
    /// It is a pod's port, and this bridge has that pod's subnet.
    OffBridge(&'a Link),
    BlockedPort,
    SkipsArp,
    NoAddress,
    /// The device of this other node has the same MAC.
    SharedMac(&'a str),
    /// It takes less than a full-size packet, and its siblings take this much.
    SmallMtu(u32),
}

/// A device's routes and neighbours go with it, so what the packet meets is a missing route or unanswered ARP.
pub fn defective<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<(Device<'a>, Defect<'a>)> {
    let needed = needed_next(case, journey)?;
    let defects = needed
        .iter()
        .chain(&ends_of_stray_frame(case, journey))
        .filter_map(|&device| Some((device, defect_of(case, journey, device, &needed)?)))
        .collect_vec();
    // The far end of a veth that is down has no carrier, and a bridge blocks it.
    defects.iter().find(|(_, defect)| matches!(defect, Defect::Down)).or(defects.first()).copied()
}

fn defect_of<'a>(
    case: &'a Case<'a>,
    journey: &Journey,
    device: Device<'a>,
    needed: &[Device<'a>],
) -> Option<Defect<'a>> {
    let (node, _, link) = device;
    let to = journey.end().packet.outer().destination.ip();
    let twin = || {
        let is_twin =
            |other: &Link| other.role == LinkRole::Uplink && other.mac.is_some() && other.mac == link.mac;
        needed.iter().find(|&&(other_node, _, other)| other_node != node && is_twin(other))
    };
    match () {
        () if !link.up => Some(Defect::Down),
        () if !link.carrier => (link.role == LinkRole::Uplink).then_some(Defect::NoCarrier),
        () if let Some(bridge) = missing_bridge(case, device) => Some(Defect::OffBridge(bridge)),
        () if let Some(port) = &link.bridge_port => port.is_blocked.then_some(Defect::BlockedPort),
        () if link.switch_port.is_some() => None,
        () if needs_arp(case, device) => Some(Defect::SkipsArp),
        () if lacks_address(case, device, to) => Some(Defect::NoAddress),
        () => twin().map(|&(other_node, ..)| Defect::SharedMac(other_node)),
    }
}

/// The bridge that has the subnet of the pod behind this port, if the port is neither in it nor routed to.
fn missing_bridge<'a>(case: &Case<'a>, (node, netns, port): Device<'a>) -> Option<&'a Link> {
    let pod = case.recording.host(node)?.netns(port.peer?)?;
    let is_routed = case.recording.network(node, netns.id)?.routes.iter().any(|route| {
        route.device.as_ref() == Some(&port.name)
            && pod.addresses().any(|own| route.prefix.contains(&own.addr()))
    });
    let has_its_subnet = |bridge: &&Link| {
        pod.addresses().any(|own| bridge.addresses.iter().any(|subnet| subnet.contains(&own.addr())))
    };
    let is_loose = port.bridge_port.is_none() && port.switch_port.is_none() && !is_routed;
    netns
        .links_as(LinkRole::Bridge)
        .filter(|bridge| is_loose && bridge.switch_port.is_none())
        .find(has_its_subnet)
}

/// Permanent entries do without it, and so do some CNIs' own veths, on every node.
fn needs_arp(case: &Case, device @ (node, netns, link): Device) -> bool {
    let entries = case.recording.network(node, netns.id).into_iter().flat_map(|network| &network.neighbours);
    let is_odd = || deciding_state::siblings(case, device).iter().any(|(.., sibling)| !sibling.skips_arp);
    link.skips_arp
        && !entries.into_iter().any(|entry| entry.permanent && entry.device == link.name)
        && (link.role != LinkRole::PodPort || is_odd())
}

/// A pod needs one, and so does a bridge of pods alone, which is their gateway. Any other device needs an address if its siblings have one.
fn lacks_address(case: &Case, device @ (node, netns, link): Device, to: IpAddr) -> bool {
    let has_one = |link: &Link| link.addresses.iter().any(|own| own.addr().is_ipv6() == to.is_ipv6());
    let is_on_node = case.recording.host(node).is_some_and(|host| host.netns.id == netns.id);
    if !is_on_node {
        // A sandbox with a network stack of its own takes the address off the device, and answers all the same.
        let mut replies = case.journeys.iter().flat_map(|journey| journey.leg(Leg::Reply));
        return netns.addresses().next().is_none()
            && !replies.any(|hop| (hop.node, hop.netns) == (node, netns.id));
    }
    if has_one(link) || link.peer.is_some() {
        return false;
    }
    let ports = netns
        .links
        .iter()
        .filter(|port| port.bridge_port.as_ref().is_some_and(|port| port.bridge == link.name));
    let siblings = deciding_state::siblings(case, device);
    ports.map(|port| port.peer.is_some()).all_equal_value() == Ok(true)
        || siblings.iter().map(|(.., sibling)| has_one(sibling)).all_equal_value() == Ok(true)
}

/// The devices that sent and got a frame, if the second took it to be for another host.
fn ends_of_stray_frame<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Vec<Device<'a>> {
    let Some((end, _)) = journey.drop().filter(|(_, drop_info)| drop_info.as_meant_for_another_host()) else {
        return Vec::new();
    };
    let sent = journey.failing_leg().rfind(|hop| hop.kind == HopKind::Transmit && !hop.is_beside(end));
    let devices = sent.into_iter().chain([end]).filter_map(|hop| {
        Some((hop.node, case.recording.host(hop.node)?.netns(hop.netns)?, journey.link(hop)?))
    });
    devices.collect()
}

/// For a full-size probe on a path that carries at most `passes` bytes.
pub fn too_narrow<'a>(
    case: &'a Case<'a>,
    journey: &'a Journey<'a>,
    passes: u32,
) -> Option<(Device<'a>, Defect<'a>)> {
    /// A device lets a VLAN tag's worth more through.
    const TOLERANCE: u32 = 4;
    /// Of any tunnel's headers.
    const MAX_OVERHEAD: u32 = 100;
    let overhead = if journey.end().packet.tunnel.is_some() { MAX_OVERHEAD } else { 0 };
    let explains_limit = |link: &Link| {
        (passes.saturating_sub(TOLERANCE)..=passes.saturating_add(overhead)).contains(&link.mtu)
    };
    needed_next(case, journey)?.into_iter().filter(|(.., link)| explains_limit(link)).find_map(|device| {
        let siblings = deciding_state::siblings(case, device).into_iter();
        let usual = siblings.map(|(.., sibling)| sibling.mtu).all_equal_value().ok()?;
        (usual > device.2.mtu).then_some((device, Defect::SmallMtu(usual)))
    })
}

/// The devices between where the packet ended and where it would next have been seen.
fn needed_next<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Vec<Device<'a>>> {
    let end = journey.end();
    let (node, host) = (end.node, case.recording.host(end.node)?);
    let (to, wire_to) = (end.packet.flow.destination.ip(), end.packet.outer().destination.ip());
    let in_host_netns = |link| (node, &host.netns, link);
    // A node that has no address sends from none.
    if end.packet.flow.source.ip().is_unspecified()
        && journey.is_in_host_netns(&journey.hops[0])
        && let Some(uplink) = bare_uplinks(case, journey.hops[0].node).next()
    {
        return Some(vec![uplink]);
    }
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
    } else if let Some(pod) = host.pod_with(wire_to) {
        devices.extend(devices::of_pod(node, host, pod));
    } else {
        let expected = expected_routes::to_pod(case, node, to).filter(|_| end.packet.tunnel.is_none());
        devices.extend(
            expected.as_ref().and_then(|route| host.netns.link(route.device.as_ref()?)).map(in_host_netns),
        );
        // With a tunnel down on every node, no route is left to show that it is the way.
        let taken = routing::route_taken(journey, end);
        if expected.is_none()
            && taken.is_none_or(Route::is_default)
            && end.packet.tunnel.is_none()
            && routing::pod_network_node(case, to).is_some_and(|owner| owner != node)
        {
            let is_for_pods = |link: &&Link| {
                link.addresses.iter().any(|own| routing::is_among_own_pods(case, node, own.addr()))
            };
            devices.extend(host.netns.links_as(LinkRole::Tunnel).filter(is_for_pods).map(in_host_netns));
        }
        // The uplink on whose network the next hop is, and the device there that has its address.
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
        let is_toward = |link: &&Link| {
            let is_taken = taken.is_none_or(|route| route.device.as_ref() == Some(&link.name));
            link.addresses.iter().any(|own| (is_taken && own.contains(&next)) || would_draw(own))
        };
        let uplinks = || host.netns.links_as(LinkRole::Uplink).filter(|link| !link.addresses.is_empty());
        let are_all_down = uplinks().all(|link| !link.carrier);
        devices.extend(uplinks().filter(|link| are_all_down || is_toward(link)).map(in_host_netns));
        if uplinks().next().is_none() {
            devices.extend(bare_uplinks(case, node));
        } else if !uplinks().any(|own| is_toward(&own)) {
            devices.extend(bare_uplinks(case, node).filter(|&device| belongs_beside(case, device, next)));
        }
        devices.extend(devices::answering(case, next));
        if case.recording.owner(next).is_none() {
            let registered =
                case.cluster().nodes_with(next).flat_map(|owner| bare_uplinks(case, &owner.name));
            devices.extend(registered.filter(|&device| belongs_beside(case, device, next)));
        }
    }
    Some(devices)
}

/// The uplink that has lost its address, if the packet was dropped by a rule that was to masquerade it.
pub fn leaves_masquerade_no_address<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Device<'a>> {
    let end = journey.end();
    rules::rule_behind(case.recording, end).filter(|rule| rule.action() == Some(Action::Snat))?;
    bare_uplinks(case, end.node).find(|&device| lacks_address(case, device, journey.destination().ip()))
}

/// A traced node's uplinks that have no address.
fn bare_uplinks<'a>(case: &'a Case<'a>, node: &'a str) -> impl Iterator<Item = Device<'a>> {
    case.recording.host(node).into_iter().flat_map(move |host| {
        let bare = host.netns.links_as(LinkRole::Uplink).filter(|link| link.addresses.is_empty());
        bare.map(move |link| (node, &host.netns, link))
    })
}

/// Whether the device's siblings are on the network of this address.
fn belongs_beside(case: &Case, device: Device, address: IpAddr) -> bool {
    let siblings = deciding_state::siblings(case, device);
    siblings.iter().any(|(.., sibling)| sibling.addresses.iter().any(|own| own.contains(&address)))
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
