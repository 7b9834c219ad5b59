//! The devices that decided a step which the trace could not explain, and their siblings.
//!
//! Their state is read whole, so that a setting shows though nobody has thought of it.

use itertools::Itertools as _;

use crate::{
    case::{Case, devices::Device, neighbours, routing::arrival_device},
    journey::{Ending, HopKind, Journey, rules},
    model::{Query, Table},
};

/// Enough to tell the odd one from the usual.
const MAX_SIBLINGS: usize = 2;
/// The settings under this name are those that a new device is given.
pub const NEW_DEVICE: &str = "default";
/// Firewall tables of these families see ARP, and no rule trace follows that.
const BELOW_IP: [&str; 3] = ["arp", "bridge", "netdev"];

/// Those that unanswered ARP had to cross, or else the one at which the kernel gave the packet up.
pub fn devices<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Vec<Device<'a>> {
    if let Some((next, device)) = neighbours::failed_to_resolve(case, journey) {
        return neighbours::devices_between(case, journey, next, device);
    }
    let end = journey.end();
    let netns = case.recording.host(end.node).and_then(|host| host.netns(end.netns));
    let is_unexplained = match journey.ending() {
        Ending::Kernel | Ending::Unknown => true,
        // A hook that runs before the rule trace marks the packet shows in no trace.
        Ending::Netfilter => {
            journey.was_traced_at(end) && rules::prime_suspect(case.recording, end).is_none()
        }
        _ => false,
    };
    let Some(netns) = netns.filter(|_| is_unexplained) else {
        return Vec::new();
    };
    let host =
        case.recording.host(end.node).filter(|_| matches!(end.kind, HopKind::Transmit | HopKind::Flood));
    let next_port = host.and_then(|host| host.port_of(host.pod_with(end.packet.flow.destination.ip())?.id));
    // Where no packet was made, the namespace is known by a device that has an address.
    let first = netns.links.iter().find(|link| {
        journey.error_without_packet().is_some() && netns.addresses().any(|own| link.addresses.contains(&own))
    });
    let names = end
        .device
        .or(first.map(|link| link.name.as_str()))
        .into_iter()
        .chain(arrival_device(journey, end))
        .chain(next_port.map(|port| port.name.as_str()))
        .unique();
    names.filter_map(|name| Some((end.node, netns, netns.link(name)?))).collect()
}

/// Devices with the same job: in other pods, toward other pods, or on other nodes.
pub fn siblings<'a>(case: &Case<'a>, (node, netns, link): Device<'a>) -> Vec<Device<'a>> {
    let Some(host) = case.recording.host(node) else { return Vec::new() };
    let own_first = || case.recording.known_hosts().sorted_by_key(|&(name, _)| name != node);
    let all = if netns.id != host.netns.id {
        let pods = own_first().flat_map(|(name, host)| host.pods.iter().map(move |pod| (name, pod)));
        let others = pods.filter(|&(name, pod)| (name, pod.id) != (node, netns.id));
        others
            .filter_map(|(name, pod)| Some((name, pod, pod.link(&link.name)?)))
            .take(MAX_SIBLINGS)
            .collect_vec()
    } else if link.peer.is_some() {
        let links = own_first()
            .flat_map(|(name, host)| host.netns.links.iter().map(move |port| (name, &host.netns, port)));
        let is_other_port =
            |&(name, _, port): &Device| port.peer.is_some() && (name, &port.name) != (node, &link.name);
        links.filter(is_other_port).take(MAX_SIBLINGS).collect()
    } else {
        let nodes = case.recording.known_hosts().filter(|&(name, _)| name != node && case.is_node(name));
        nodes.filter_map(|(name, other)| Some((name, &other.netns, other.netns.link(&link.name)?))).collect()
    };
    all.into_iter().take(MAX_SIBLINGS).collect()
}

/// The device's own settings, and its namespace's.
fn settings_queries((_, netns, link): Device) -> [Query; 2] {
    [Some(link.name.clone()), None].map(|device| Query::Settings { netns: netns.id, device })
}

pub fn tables_below_ip<'a>(
    case: &Case<'a>,
    (node, netns, _): Device,
) -> impl Iterator<Item = &'a Table> + use<'a> {
    case.recording.tables(node, netns.id).iter().filter(|table| BELOW_IP.contains(&table.family.as_str()))
}

/// With the host to ask.
pub fn queries<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Vec<(&'a str, Query)> {
    let mut queries = Vec::new();
    for device @ (node, netns, link) in devices(case, journey) {
        for each in siblings(case, device).into_iter().chain([device]) {
            queries.extend(settings_queries(each).map(|query| (each.0, query)));
        }
        let queue = Query::Qdisc { netns: netns.id, device: link.name.clone() };
        let defaults = Query::Settings { netns: netns.id, device: Some(NEW_DEVICE.to_owned()) };
        queries.extend([queue, Query::Tables(netns.id)].map(|query| (node, query)));
        queries.extend((journey.ending() == Ending::Neighbour).then_some((node, defaults)));
        let tables = tables_below_ip(case, device).cloned();
        queries.extend(tables.map(|table| (node, Query::Rules { netns: netns.id, table, chain: None })));
    }
    queries
}
