//! A pod's address that something else has too, so that each gets the other's packets.

use std::net::IpAddr;

use itertools::Itertools as _;

use super::DestinationFault;
use crate::{
    case::Case,
    journey::Journey,
    model::{Link, Netns},
};

pub struct Holder<'a> {
    pub node: &'a str,
    pub pod: &'a Netns,
    /// The node's end of its veth.
    pub port: &'a Link,
}

pub fn shared_by_either_end<'a>(case: &'a Case<'a>, journey: &Journey) -> Option<DestinationFault<'a>> {
    let ends = [journey.destination().ip(), journey.hops[0].packet.flow.source.ip()];
    ends.into_iter().find_map(|address| {
        several_holders(case, address)
            .map(|holders| DestinationFault::SharedByPods { address, holders })
            .or_else(|| shared_with_node(case, address))
    })
}

/// Both pods answer ARP there, so a probe that gets through has only been lucky.
pub fn shared_on_one_bridge<'a>(case: &'a Case<'a>) -> impl Iterator<Item = DestinationFault<'a>> {
    case.journeys.iter().map(|journey| journey.destination().ip()).unique().filter_map(|address| {
        let holders = several_holders(case, address)?;
        let are_apart = holders
            .iter()
            .filter_map(|each| Some((each.node, &each.port.bridge_port.as_ref()?.bridge)))
            .all_unique();
        (!are_apart).then_some(DestinationFault::SharedByPods { address, holders })
    })
}

fn several_holders<'a>(case: &'a Case<'a>, address: IpAddr) -> Option<Vec<Holder<'a>>> {
    // Other containers, such as Docker's, have the same addresses on every node.
    case.cluster().pod_with(address)?;
    let holders = case.recording.known_hosts().flat_map(|(node, host)| {
        let pods = host.pods.iter().filter(move |pod| pod.has(address));
        pods.filter_map(move |pod| {
            Some(Holder { node, pod, port: host.port_of(pod.id).filter(|port| port.carrier)? })
        })
    });
    Some(holders.collect_vec()).filter(|holders| holders.len() > 1)
}

fn shared_with_node<'a>(case: &'a Case<'a>, address: IpAddr) -> Option<DestinationFault<'a>> {
    let pod = case.cluster().pod_with(address)?;
    case.recording.host(pod.node.as_ref()?)?.pod_with(address)?;
    case.recording.known_hosts().find_map(|(node, host)| {
        let link = host.netns.link_with(address).filter(|_| case.is_node(node))?;
        Some(DestinationFault::SharedWithNode { address, pod, node, link })
    })
}
