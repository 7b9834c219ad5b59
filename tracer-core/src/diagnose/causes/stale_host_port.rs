//! A hostPort is translated by a rule that an earlier pod left behind.

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    dataplane::{NodeView, Problem},
    journey::{Journey, rules},
    model::{Aim, Goal},
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::StaleServiceRules), Endings::ANY, |case, journey| {
    Some(explain(case, journey)?.into())
});

fn explain(case: &Case, journey: &Journey) -> Option<Hypothesis> {
    let (hop, called) = (journey.dnat()?, journey.probe.to);
    let backend = hop.packet.flow.destination;
    let pod = match (&journey.probe.aim, &case.setup.subject.goal) {
        (Aim::HostPort, Goal::Pod { pod, .. }) => &**pod,
        (Aim::Address, _) => case.cluster().pods.iter().find(|pod| {
            pod.node.as_deref() == Some(hop.node)
                && case.cluster().nodes_with(called.ip()).any(|node| node.name == hop.node)
                && pod.ports.iter().any(|port| {
                    (port.protocol, port.host_port) == (journey.probe.protocol, Some(called.port()))
                })
        })?,
        _ => return None,
    };
    if pod.host_network || pod.addresses.contains(&backend.ip()) {
        return None;
    }
    let what = format!(
        "a rule sends hostPort {} to {}, and not to pod {}, which has that port.",
        called.port(),
        case.named(backend),
        pod.name
    );
    let hypothesis = Hypothesis::on(hop.node, Cause::StaleServiceRules, what)
        .key(("host port", backend))
        .evidence(case.translation(journey).into_iter().chain([case.describe_end(journey)]))
        .advice("Remove the rule that translates it, through whatever added it.");
    let rule = rules::rule_behind(case.recording, hop);
    let view = NodeView { rule, ..NodeView::of(case.recording, hop.node) };
    let remedy = view.rule.as_ref().map(|rule| view.remedy(case, &Problem::StaleHostPort(rule)));
    Some(
        remedy
            .into_iter()
            .filter(|remedy| !remedy.advice.is_empty())
            .fold(hypothesis, |hypothesis, remedy| hypothesis.remedy(case, remedy)),
    )
}
