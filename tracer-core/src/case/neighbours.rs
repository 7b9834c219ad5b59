//! Next hops that do not answer, and pods that are not there to.

use std::net::IpAddr;

use super::{
    Case,
    devices::{self, Device},
    routing,
};
use crate::{
    journey::{HopKind, Journey},
    model::{LinkRole, Pod},
};

/// The next hop and device, if the packet was given up waiting for it, or is waiting still.
pub fn failed_to_resolve<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<(IpAddr, &'a str)> {
    let end = journey.end();
    let (next, device) = routing::next_hop(journey, end)?;
    let has_failed = match journey.drop() {
        Some((_, drop_info)) => {
            drop_info.for_want_of_a_neighbour()
                || journey.hops.iter().any(|hop| hop.kind == HopKind::NeighbourFailed)
        }
        None if journey.leaves_host(end) => false,
        None => match case.network(end)?.neighbour(next, device) {
            Some(entry) => entry.mac.is_none(),
            // A kernel with many entries soon forgets those that failed. Its own error remains, unless a rule sent that.
            None => {
                journey.icmp().is_some_and(|icmp| icmp.is_host_unreachable()) && !journey.lacks_rule_trace()
            }
        },
    };
    has_failed.then_some((next, device))
}

/// The devices that ARP or ND for this next hop has to cross.
pub fn devices_between<'a>(
    case: &Case<'a>,
    journey: &Journey<'a>,
    next: IpAddr,
    device: &str,
) -> Vec<Device<'a>> {
    let end = journey.end();
    let asking = case.recording.host(end.node).and_then(|host| {
        let netns = host.netns(end.netns)?;
        let own = (end.node, netns, netns.link(device)?);
        Some(if journey.is_in_host_netns(end) { vec![own] } else { devices::of_pod(end.node, host, netns) })
    });
    asking.into_iter().flatten().chain(devices::answering(case, next)).collect()
}

/// The pod that the request was for, and its node, if the API lists it and that node does not have it.
pub fn vanished_pod<'a>(case: &Case<'a>, journey: &Journey) -> Option<(&'a Pod, &'a str)> {
    let to = journey.destination().ip();
    let pod = case.cluster().pod_with(to).filter(|_| case.recording.owners(to).next().is_none())?;
    let node = pod.node.as_deref().filter(|node| {
        journey.end().is_plain_request() && journey.hops.iter().any(|hop| hop.node == *node)
    })?;
    let host_netns = &case.recording.host(node)?.netns;
    // A sandbox that is a virtual machine, or a pod whose namespace we cannot see, proves nothing.
    let sees_all_pods = host_netns.links_as(LinkRole::PodPort).all(|port| port.peer.is_some())
        && host_netns.links_as(LinkRole::PodPort).next().is_some();
    sees_all_pods.then_some((pod, node))
}
