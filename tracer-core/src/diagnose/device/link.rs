//! Holds each device that a packet needed against what handing it on takes.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools as _;

use super::needed;
use crate::{
    case::{Case, devices::Device, routing},
    journey::{Ending, Hop, HopKind, Journey, rules},
    model::{Leg, Link, LinkRole},
    path::deciding_state,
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
    /// This address of the node has a narrower prefix than the other nodes', which is given too.
    NarrowPrefix(IpNet, u8),
    /// The device of this other node has the same MAC.
    SharedMac(&'a str),
    /// It takes less than a full-size packet, and its siblings take this much.
    SmallMtu(u32),
}

/// A device's routes and neighbours go with it, so what the packet meets is a missing route or unanswered ARP.
pub fn defective<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<(Device<'a>, Defect<'a>)> {
    let needed = needed::next(case, journey)?;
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

/// Where a frame was sent, if the next device took it to be for another host.
pub fn sender_of_stray_frame<'a>(journey: &'a Journey<'a>) -> Option<&'a Hop<'a>> {
    let (end, _) = journey.drop().filter(|(_, drop_info)| drop_info.as_meant_for_another_host())?;
    journey.failing_leg().rfind(|hop| hop.kind == HopKind::Transmit).filter(|hop| !hop.is_beside(end))
}

fn ends_of_stray_frame<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Vec<Device<'a>> {
    let ends = sender_of_stray_frame(journey).into_iter().flat_map(|sent| [sent, journey.end()]);
    let devices = ends.filter_map(|hop| {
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
    needed::next(case, journey)?.into_iter().filter(|(.., link)| explains_limit(link)).find_map(|device| {
        let siblings = deciding_state::siblings(case, device).into_iter();
        let usual = siblings.map(|(.., sibling)| sibling.mtu).all_equal_value().ok()?;
        (usual > device.2.mtu).then_some((device, Defect::SmallMtu(usual)))
    })
}

/// The uplink of a node on the packet's way that has lost the node's address, or its subnet.
///
/// What the packet meets then is a missing route, a silent neighbour, or a masquerade that has no address to give it.
pub fn misaddressed_uplink<'a>(
    case: &'a Case<'a>,
    journey: &'a Journey<'a>,
) -> Option<(Device<'a>, Defect<'a>)> {
    let end = journey.end();
    let is_filtered =
        rules::rule_behind(case.recording, end).is_some_and(|rule| rule.action() != Some(Action::Snat));
    if is_filtered || matches!(journey.ending(), Ending::NoSocket | Ending::Program | Ending::Queue) {
        return None;
    }
    let next = routing::next_hop(journey, end).map(|(next, _)| next);
    let ahead = next.into_iter().chain([end.packet.outer().destination.ip()]);
    let registered =
        ahead.flat_map(|address| case.cluster().nodes_with(address)).map(|node| node.name.as_str());
    journey.nodes_involved().into_iter().chain(registered).find_map(|node| {
        let netns = &case.recording.host(node)?.netns;
        let uplinks = netns.links_as(LinkRole::Uplink).map(|link| (node, netns, link));
        uplinks.into_iter().find_map(|uplink| {
            let lacks_route = node == end.node && journey.ending() == Ending::NoRoute;
            let narrow = narrow_prefix(case, uplink).filter(|_| lacks_route);
            Some((uplink, has_lost_nodes_address(case, uplink).then_some(Defect::NoAddress).or(narrow)?))
        })
    })
}

fn narrow_prefix<'a>(case: &Case, uplink @ (node, netns, link): Device) -> Option<Defect<'a>> {
    let network = case.recording.network(node, netns.id)?;
    let siblings = deciding_state::siblings(case, uplink);
    let theirs = siblings.iter().flat_map(|(.., sibling)| &sibling.addresses);
    theirs.filter(|other| network.lookup(None, other.addr()).usable().is_none()).find_map(|other| {
        let own =
            link.addresses.iter().find(|own| other.contains(&own.addr()) && !own.contains(&other.addr()))?;
        Some(Defect::NarrowPrefix(*own, other.prefix_len()))
    })
}

fn has_lost_nodes_address(case: &Case, uplink @ (node, netns, link): Device) -> bool {
    if !link.carrier || !link.addresses.is_empty() || link.bridge_port.is_some() || link.switch_port.is_some()
    {
        return false;
    }
    let siblings = deciding_state::siblings(case, uplink);
    let subnets = siblings.iter().flat_map(|(.., sibling)| &sibling.addresses).collect_vec();
    let is_the_only_one = netns.links_as(LinkRole::Uplink).filter(|each| each.up).count() == 1;
    match case.cluster().node(node) {
        Some(listed) => listed
            .addresses
            .iter()
            .filter(|&&address| !netns.has(address))
            .any(|address| is_the_only_one || subnets.iter().any(|subnet| subnet.contains(address))),
        None => is_the_only_one && !subnets.is_empty(),
    }
}
