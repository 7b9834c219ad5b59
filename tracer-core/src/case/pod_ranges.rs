//! The range that the pods are in, and the one that a node takes them to be in.

use std::net::IpAddr;

use ipnet::IpNet;

use super::Case;

/// The Service proxy's pod range, if this pod is outside it. A node's own slice of the range is not meant
/// to hold other nodes' pods.
pub fn range_missing(case: &Case, node: &str, pod: IpAddr) -> Option<IpNet> {
    let range = *case
        .recording
        .proxy_rules(node)?
        .pod_ranges
        .iter()
        .find(|range| range.addr().is_ipv6() == pod.is_ipv6())?;
    let is_own_slice = case.cluster().node(node).is_some_and(|node| node.pod_ranges.contains(&range));
    let is_pod =
        case.pod_name(pod).is_some() || case.recording.owner(pod).is_some_and(|owner| owner.is_pod());
    (is_pod && !is_own_slice && !range.contains(&pod)).then_some(range)
}

/// The narrowest range that holds every pod we know of, and at least this one's /24 or /64.
pub fn actual_range(case: &Case, pod: IpAddr) -> IpNet {
    let pods = case
        .cluster()
        .pods
        .iter()
        .filter(|each| !each.host_network)
        .flat_map(|each| each.addresses.iter().copied());
    let pods: Vec<IpAddr> = pods.filter(|each| each.is_ipv6() == pod.is_ipv6()).collect();
    let (narrowest, widest) = if pod.is_ipv6() { (64, 32) } else { (24, 12) };
    let ranges =
        || (widest..=narrowest).rev().filter_map(|length| Some(IpNet::new(pod, length).ok()?.trunc()));
    ranges()
        .find(|range| pods.iter().all(|each| range.contains(each)))
        .or(ranges().next())
        .unwrap_or(pod.into())
}
