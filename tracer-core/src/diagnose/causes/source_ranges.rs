//! A load balancer's address turns away a client that its Service does not list.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Case, Cause, CauseRule, Endings, Explanation, Hypothesis, Mechanism, Note};
use crate::{
    case::proposal::Opens,
    dataplane::{Meaning, NodeView},
    journey::{Journey, needs::Need},
    model::Service,
    words::list,
};

pub const RULE: CauseRule = CauseRule::new(Mechanism::SourceRanges, Endings::NETFILTER, |case, journey| {
    Some(detect(case, journey)?.describe(case, journey))
})
.needs(&[Need::DroppingRule]);

struct Unlisted<'a> {
    service: &'a Service,
    client: IpAddr,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Unlisted<'a>> {
    let (service, client) = (case.service()?, journey.end().packet.flow.source.ip());
    let ranges = || service.source_ranges.iter().filter(|range| range.addr().is_ipv6() == client.is_ipv6());
    let is_unlisted = ranges().next().is_some() && !ranges().any(|range| range.contains(&client));
    let is_at_the_balancer = service.balancer_ips.contains(&journey.destination().ip());
    if NodeView::at_end_of(journey).meanings(journey).contains(&Meaning::NodeOutsideSourceRanges) {
        let registered =
            case.cluster().node(journey.end().node).and_then(|node| node.addresses.first().copied());
        return Some(Unlisted { service, client: registered.unwrap_or(client) });
    }
    (is_unlisted && is_at_the_balancer).then_some(Unlisted { service, client })
}

impl Unlisted<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Explanation {
        let &Self { service, client } = self;
        let key = (service.full_name(), &service.source_ranges);
        let what = format!(
            "Service {} admits only {} to its load balancer's address, through loadBalancerSourceRanges.",
            service.full_name(),
            list(&service.source_ranges)
        );
        if !journey.probe.source.requested {
            let note = Note::new("source-ranges", format!("{what} That is by design."));
            return Explanation::by_design(Cause::Firewall, key, note);
        }
        let ranges: Vec<IpNet> = service.source_ranges.iter().copied().chain([client.into()]).collect();
        Hypothesis::elsewhere(Cause::Firewall, what)
            .key(key)
            .evidence([case.describe_end(journey)])
            .advice(format!("If {client} should get in, add it. "))
            .run(
                case,
                [case
                    .replacement(
                        &service.namespace,
                        "service",
                        &service.name,
                        "/spec/loadBalancerSourceRanges",
                        ranges,
                    )
                    .opening(Opens::new(
                        format!("the load balancer of Service {}", service.full_name()),
                        format!("{client}{}", case.whose(client)),
                    ))],
            )
            .into()
    }
}
