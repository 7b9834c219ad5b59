//! A load balancer's address turns away a client that its Service does not list.

use super::{Case, Cause, Explanation, Hypothesis};
use crate::{
    diagnose::Note,
    journey::{Journey, rules},
    words::list,
};

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let (service, client) = (case.service()?, journey.end().packet.flow.source.ip());
    let ranges = || service.source_ranges.iter().filter(|range| range.addr().is_ipv6() == client.is_ipv6());
    let is_shut_out = ranges().next().is_some() && !ranges().any(|range| range.contains(&client));
    // In IPVS mode a node's own packets are turned away after their translation.
    let rule = rules::rule_behind(case.recording, journey.end());
    let is_after_ipvs = rule.is_some_and(|rule| rule.hit.chain == "KUBE-IPVS-OUT-FILTER");
    let is_at_the_balancer = service.balancer_ips.contains(&journey.destination().ip());
    if !(journey.dropped_by_netfilter() && (is_after_ipvs || (is_shut_out && is_at_the_balancer))) {
        return None;
    }
    let node = case.cluster().node(journey.end().node).filter(|_| is_after_ipvs);
    let client = node.and_then(|node| node.addresses.first().copied()).unwrap_or(client);
    let what = format!(
        "Service {} admits only {} to its load balancer's address, through loadBalancerSourceRanges.",
        service.full_name(),
        list(&service.source_ranges)
    );
    if !journey.probe.source.requested {
        return Some(Explanation::ByDesign(Note::new("source-ranges", format!("{what} That is by design."))));
    }
    let ranges: Vec<ipnet::IpNet> = service.source_ranges.iter().copied().chain([client.into()]).collect();
    Hypothesis::elsewhere(Cause::Firewall, what)
        .evidence([case.ending(journey)])
        .advice(format!("If {client} should get in, add it. This exposes the Service to that address:"))
        .run([case.patch(
            &service.namespace,
            "service",
            &service.name,
            "/spec/loadBalancerSourceRanges",
            ranges,
        )])
        .found()
}
