//! A rule that is not the Service proxy's translated an address that is not its own, as a hostPort's does when it matches any destination.

use itertools::Itertools as _;

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Mechanism};
use crate::{
    dataplane::NodeView,
    journey::{
        Hop, Journey,
        rules::{self, NamedRule},
    },
    model::{Aim, Pod},
};

pub const RULE: CauseRule = CauseRule::new(Mechanism::Diverted, Endings::ANY, |case, journey| {
    Some(detect(case, journey)?.describe(case, journey).into())
});

/// The other pod answers in the destination's place.
pub const ANSWERED: CauseRule = CauseRule::of_the_whole(Mechanism::Diverted, |case| {
    let answered =
        case.journeys.iter().filter(|journey| journey.outcome.is_success() && !journey.is_padded());
    let found = answered.filter_map(|journey| {
        Some(
            detect(case, journey)
                .filter(|found| found.claimant.is_some())?
                .describe(case, journey)
                .explaining(journey),
        )
    });
    found.collect_vec()
});

struct Diversion<'j, 'a> {
    hop: &'j Hop<'a>,
    rule: NamedRule<'a>,
    /// The pod that it leads to, if that has the port as a hostPort.
    claimant: Option<&'a Pod>,
}

fn detect<'j, 'a>(case: &Case<'a>, journey: &'j Journey<'a>) -> Option<Diversion<'j, 'a>> {
    let (hop, called) = (journey.dnat()?, journey.probe.to);
    let (backend, node) = (hop.packet.flow.destination, &case.recording.host(hop.node)?.netns);
    let claimant = case
        .cluster()
        .pod_with(backend.ip())
        .filter(|pod| pod.ports.iter().any(|port| port.host_port == Some(called.port())));
    let is_meant_for_another = match journey.probe.aim {
        Aim::ClusterIp => case.port(journey).is_some_and(|(service, port)| {
            !service.from_rules
                && !port.endpoints.iter().any(|each| each.address == backend)
                && NodeView::of(case.recording, hop.node).sends_to(backend) == Some(false)
                && !rules::rule_behind(case.recording, hop).is_some_and(|rule| {
                    rule.hit.chain.starts_with("KUBE-") || rule.hit.table.name == "kube-proxy"
                })
        }),
        Aim::Endpoint => case.cluster().pod_with(called.ip()).is_some() && backend.ip() != called.ip(),
        Aim::Address => {
            claimant.is_some()
                && !node.has(called.ip())
                && !called.ip().is_loopback()
                && case.node_of(called.ip()) != Some(hop.node)
                && journey.hops[0].node == hop.node
        }
        _ => false,
    };
    // A proxy on the node takes such packets on purpose.
    let is_redirect = backend.ip().is_loopback() || node.has(backend.ip());
    Some(Diversion { hop, rule: rules::rule_behind(case.recording, hop)?, claimant })
        .filter(|_| is_meant_for_another && !is_redirect)
}

impl Diversion<'_, '_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let (called, backend) = (case.named(journey.probe.to), case.named(self.hop.packet.flow.destination));
        let what = format!("a rule that is not the Service proxy's sends packets for {called} to {backend}.");
        let advice = match self.claimant {
            Some(pod) => format!(
                "That is the rule for the hostPort of pod {}, and it should match only the node's own \
                 addresses. Upgrade the CNI's portmap plugin and recreate the pod, or give the hostPort a \
                 hostIP.",
                pod.full_name()
            ),
            None => "Remove that rule, or make it leave the cluster's addresses alone, in whatever writes \
                     it."
            .to_owned(),
        };
        Hypothesis::on(self.hop.node, Cause::Misrouted, what)
            .key(self.rule.identity())
            .evidence([self.rule.to_string()])
            .advice(advice)
    }
}
