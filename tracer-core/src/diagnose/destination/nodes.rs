//! A node's addresses: those that it has registered, and those that it holds for a server that has died.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools as _;

use super::DestinationFault;
use crate::{
    case::Case,
    journey::{Ending, Journey},
    model::{Aim, DNS_PORT, Goal, LinkRole, Node},
};

/// Several nodes have registered one address. Connections to it succeed, at the wrong machine.
pub struct SharedAddress<'a> {
    pub address: IpAddr,
    /// The one in question first.
    pub nodes: Vec<&'a Node>,
    /// A probe for that node that arrived at another.
    pub strayed: Option<&'a Journey<'a>>,
}

pub fn of_target<'a>(case: &'a Case<'a>) -> Option<SharedAddress<'a>> {
    match &case.setup.subject.goal {
        Goal::Node(name) => shared(case, name),
        Goal::Pod { pod, .. } => shared(case, pod.node.as_ref()?),
        Goal::Service | Goal::Ingress(_) | Goal::Name { .. } | Goal::Address { .. } | Goal::Everything => {
            None
        }
    }
}

pub fn of_kubelet<'a>(case: &'a Case<'a>, journey: &Journey) -> Option<DestinationFault<'a>> {
    let Aim::Kubelet(name) = &journey.probe.aim else { return None };
    if let Some(shared) = shared(case, name) {
        return Some(DestinationFault::SharedByNodes(shared));
    }
    let node = case.cluster().node(name)?;
    let address = journey.probe.to.ip();
    // An address that a cloud translates is on no device either, but then the packet would arrive.
    let host = case.recording.host(name).filter(|host| !host.netns.has(address))?;
    let has_arrived =
        journey.hops.iter().any(|hop| hop.node == name && hop.node != journey.probe.source.host);
    (!has_arrived && journey.ending() != Ending::Netfilter).then_some(DestinationFault::OnNoDevice {
        address,
        node,
        host,
    })
}

/// Each address that more than one node has registered, with those nodes.
pub fn duplicates<'a>(case: &'a Case<'a>) -> Vec<(IpAddr, Vec<&'a Node>)> {
    let by_address = case
        .cluster()
        .nodes
        .iter()
        .filter_map(|node| Some((*node.addresses.first()?, node)))
        .into_group_map();
    by_address
        .into_iter()
        .filter(|(_, nodes)| nodes.len() > 1)
        .sorted_by_key(|(address, _)| *address)
        .collect()
}

fn shared<'a>(case: &'a Case<'a>, name: &str) -> Option<SharedAddress<'a>> {
    let (address, mut nodes) =
        duplicates(case).into_iter().find(|(_, nodes)| nodes.iter().any(|each| each.name == name))?;
    nodes.sort_by_key(|each| each.name != name);
    let strayed = case.journeys.iter().find(|journey| {
        matches!(&journey.probe.aim, Aim::Kubelet(called) if called == name)
            && journey.arrived()
            && journey.last_of_request().node != name
    });
    Some(SharedAddress { address, nodes, strayed })
}

/// The cache's rules keep its queries from being translated, so the node itself refuses them.
pub fn dead_dns_cache<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<DestinationFault<'a>> {
    let hop = journey.last_of_request();
    let to = journey.destination();
    if to.port() != DNS_PORT || journey.ending() != Ending::NoSocket || !journey.is_in_host_netns(hop) {
        return None;
    }
    let device = case.recording.host(hop.node)?.netns.link_with(to.ip())?;
    let listeners = case.recording.listeners(hop.node, hop.netns)?;
    // A cache's device has no network, only the addresses that it stands in for.
    let stands_in = !matches!(device.role, LinkRole::Uplink | LinkRole::Tunnel)
        && device.addresses.iter().all(|own| own.prefix_len() == own.max_prefix_len());
    (stands_in && !listeners.iter().any(|each| each.takes(journey.probe.protocol, to)))
        .then_some(DestinationFault::DeadDnsCache { address: to.ip(), node: hop.node, device })
}

/// The packet never left its node, which has the endpoint's address too. Of those that have it, one alone answers.
pub fn shared_endpoint<'a>(
    case: &'a Case<'a>,
    journeys: &'a [Journey<'a>],
    journey: &Journey,
) -> Option<DestinationFault<'a>> {
    let to = journey.destination();
    let (_, port) = case.port(journey).filter(|_| journey.ending() == Ending::NoSocket)?;
    let nodes = nodes_with(case, to.ip());

    if nodes.len() < 2 || !port.may_use(to) || to.ip().is_loopback() || !nodes.contains(&journey.end().node) {
        return None;
    }
    let answered = journeys
        .iter()
        .filter(|each| each.destination() == to && each.outcome.is_success() && each.arrived());
    let server = answered.map(|each| each.last_of_request().node).all_equal_value().ok()?;
    (server != journey.end().node).then_some(DestinationFault::OnSeveralNodes { to, nodes, server })
}

/// The traced nodes that have this address in their own namespaces.
pub fn nodes_with<'a>(case: &Case<'a>, address: IpAddr) -> Vec<&'a str> {
    case.recording
        .owners(address)
        .filter(|owner| !owner.is_pod() && case.is_node(owner.name))
        .map(|owner| owner.name)
        .collect()
}

/// A node's other addresses of the same IP version that are its alone: those on its uplinks, and those that its Node lists.
pub fn own_addresses<'a>(
    case: &'a Case<'a>,
    node: &'a str,
    used: IpAddr,
) -> impl Iterator<Item = IpAddr> + use<'a> {
    let uplinks =
        case.recording.host(node).into_iter().flat_map(|host| host.netns.links_as(LinkRole::Uplink));
    let listed = case
        .cluster()
        .node(node)
        .into_iter()
        .flat_map(|node| node.addresses.iter().chain(&node.other_addresses))
        .copied();
    listed.chain(uplinks.flat_map(|link| &link.addresses).map(IpNet::addr)).unique().filter(move |&own| {
        own != used
            && own.is_ipv6() == used.is_ipv6()
            && case.recording.owners(own).all(|owner| owner.name == node)
    })
}
