//! kube-proxy tells pods from other clients by a range, and masquerades the others. With the wrong
//! range it masquerades the wrong ones, and a reply has no way back.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Case, Cause, Explanation, Hypothesis};
use crate::{
    diagnose::routing::pod_network_node,
    journey::{HopKind, Journey, Translation},
    model::{Aim, Leg},
};

/// kube-proxy's pod range, if this pod is outside it. A node's own slice of the range is not meant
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

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let (hop, backend) =
        (journey.dnat().filter(|_| journey.probe.aim == Aim::ClusterIp)?, journey.destination());
    let range = range_missing(case, hop.node, backend.ip())?;
    let client = hop.packet.flow.source.ip();
    let is_pod = pod_network_node(case, client).is_some();
    let is_masqueraded =
        journey.leg(Leg::Request).any(|each| matches!(each.kind, HopKind::Translate(Translation::Snat, _)));
    let is_misjudged = is_pod == is_masqueraded && is_pod != range.contains(&client);

    // The same client reaches the same pod directly, and the request got as far as the pod's node.
    let works_directly = case.journeys.iter().any(|each| {
        each.probe.source == journey.probe.source
            && each.probe.to == backend
            && !each.is_padded()
            && each.outcome.is_success()
    });
    let far = journey.last_of_request();
    let got_there = Some(far.node) == case.node_of(backend.ip()) && far.node != hop.node;
    let lacks_way_back = journey.end().packet.leg == Leg::Reply
        || case.recording.owners(far.packet.flow.source.ip()).count() > 1;
    if !(is_misjudged && works_directly && got_there && lacks_way_back) {
        return None;
    }

    let pods = actual_range(case, backend.ip());
    let mistake = if is_pod {
        "masquerades pods as if they were outsiders"
    } else {
        "takes the node for a pod and does not masquerade it"
    };
    let what = format!(
        "kube-proxy's clusterCIDR is {range}, but the pods are in {pods}. It {mistake}, and the reply cannot get back."
    );
    Hypothesis::on(hop.node, Cause::CidrMismatch, what)
        .key(range.to_string())
        .evidence([format!("the request from {client} reached {} with the source {}", far.node, far.packet.flow.source.ip()), case.ending(journey)])
        .evidence([format!("the same client reaches {} directly", case.named(backend))])
        .advice(format!(
            "Set clusterCIDR to the range that the CNI hands out, which holds at least {pods}, with `{}`. Then restart kube-proxy on every node.",
            case.kubectl("kube-system", "edit configmap kube-proxy")
        ))
        .found()
}
