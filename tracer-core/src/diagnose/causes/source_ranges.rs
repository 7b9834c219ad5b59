//! A load balancer's address turns away a client that its Service does not list.

use super::{Blame, Case, Cause, Explanation};
use crate::{diagnose::Note, journey::Journey, words::list};

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let (service, client) = (case.service()?, journey.end().packet.flow.source.ip());
    let is_shut_out = !service.source_ranges.is_empty()
        && !service.source_ranges.iter().any(|range| range.contains(&client));
    if !(is_shut_out
        && service.balancer_ips.contains(&journey.destination().ip())
        && journey.dropped_by_netfilter())
    {
        return None;
    }
    let what = format!(
        "Service {} admits only {} to its load balancer's address, through loadBalancerSourceRanges.",
        service.full_name(),
        list(&service.source_ranges)
    );
    if !journey.probe.source.requested {
        return Some(Explanation::ByDesign(Note::new("source-ranges", format!("{what} That is by design."))));
    }
    let ranges: Vec<ipnet::IpNet> = service.source_ranges.iter().copied().chain([client.into()]).collect();
    Blame::elsewhere(Cause::Firewall, what)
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
