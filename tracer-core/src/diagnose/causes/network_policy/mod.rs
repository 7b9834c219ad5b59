//! A policy engine dropped the packet. That is by design only if a policy that was read explains it. Shutting a client
//! out is what policies are for, so it is a fault only where the user asked about that client, or the policy is a mistake.

mod admission;
mod kubernetes;
mod other_kinds;

use super::{Case, Cause, CauseRule, Endings, Explanation, Hypothesis, Note, Of, cni_agent};
use crate::{
    dataplane::{Decision, Enforced, Job, Meaning, NodeView},
    diagnose::proves_health,
    journey::{Ending, Hop, Journey, needs::Need, rules::NamedRule},
    model::{Pod, SourceKind},
    policy::{Isolation, tiers::Ruling},
    words::list,
};

pub const RULE: CauseRule = CauseRule::new(
    Of(Cause::NetworkPolicy),
    Endings::Only(&[Ending::Netfilter, Ending::Program, Ending::Queue, Ending::Switch]),
    explain,
)
.needs(&[Need::DroppingRule, Need::Networks]);

fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let node = NodeView::at_end_of(journey);
    let meanings = node.meanings(journey);
    let is_policy = meanings.contains(&Meaning::Policy);
    let may_be_policy =
        is_policy || meanings.iter().any(|each| matches!(each, Meaning::PossiblyPolicy | Meaning::Filter));
    let explanation = if meanings.contains(&Meaning::PodNotProgrammed) {
        let what = "has not set up a pod, whose packets are dropped. No policy does this.";
        cni_agent::blame(case, &node, Job::Policies, what).key("pod not programmed").into()
    } else if !journey.probe.protocol.has_ports() {
        let what = format!(
            "The policy rules on {} drop {}. A NetworkPolicy that isolates a pod can admit only TCP, UDP \
             and SCTP.",
            node.name,
            case.traffic_at(journey.end())
        );
        return is_policy.then(|| by_design("no ports", what));
    } else {
        let decision = node.decision(case, journey)?;
        match &decision.ruling {
            // A policy that nothing enforces does not explain some other rule's drop.
            Ruling::NotAdmitted(isolation)
                if may_be_policy || is_per_pod(case, journey, &node, isolation) =>
            {
                kubernetes::describe(case, journey, isolation, decision.question.connection)
            }
            Ruling::Denied(denial) if may_be_policy => {
                other_kinds::describe(case, journey, &decision, denial)
            }
            Ruling::Allowed if is_policy => out_of_date(case, journey, &node).into(),
            Ruling::Unknown(why) if is_policy => unexplained(case, journey, &node, &decision, why),
            Ruling::Unknown(_)
                if meanings == [Meaning::PossiblyPolicy] && is_likely_policy(case, journey, &node) =>
            {
                Explanation::Undecided
            }
            _ => return None,
        }
    };
    let Explanation::Fault(hypothesis) = explanation else { return Some(explanation) };
    let seen = match &node.rule {
        Some(rule) => format!("{} dropped {}: {rule}", node.name, journey.end().packet.flow),
        None => case.describe_end(journey),
    };
    Some(hypothesis.involving([node.name]).evidence([seen]).evidence(node.evidence(journey)).into())
}

/// Why a drop that a policy may have asked for has no cause, as a clause.
pub fn unread<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<String> {
    let Ruling::Unknown(why) = NodeView::at_end_of(journey).decision(case, journey)?.ruling else {
        return None;
    };
    (RULE.applies_to(journey.origin(), journey.ending())
        && matches!(explain(case, journey)?, Explanation::Undecided))
    .then_some(why)
}

/// Its data plane has policies of its own, or with no API at all, a sampled pod's probe was stopped.
fn is_likely_policy(case: &Case, journey: &Journey, node: &NodeView) -> bool {
    let source = &journey.probe.source;
    node.policy_kinds().next().is_some()
        || (case.service().is_some_and(|service| service.from_rules)
            && source.kind == SourceKind::Pod
            && !source.requested)
}

fn is_per_pod(case: &Case, journey: &Journey, node: &NodeView, isolation: &Isolation) -> bool {
    let is_unnamed = journey.ending() == Ending::Netfilter;
    node.rule.as_ref().map_or(is_unnamed, |rule| is_reached_per_pod(case, journey.end(), rule, isolation.pod))
}

/// Whether a rule that names the pod's address or port led to the chain that dropped it.
fn is_reached_per_pod(case: &Case, hop: &Hop, rule: &NamedRule, pod: &Pod) -> bool {
    let host = case.recording.host(hop.node);
    let port = host.and_then(|host| host.port_of(host.pod_with(*pod.addresses.first()?)?.id));
    let hits = case.recording.hits(hop.node, hop.netns, hop.packet.flow).iter();
    let hits = hits.filter(|hit| hit.table == rule.hit.table && hit.chain != rule.hit.chain);
    hits.filter_map(|hit| NamedRule::of(case.recording, hop.node, hit).terms()).any(|terms| {
        let names_address = terms.ranges().any(|range| pod.addresses.iter().any(|&own| range == own.into()));
        terms.action().is_none() && (names_address || port.is_some_and(|port| terms.has(&port.name)))
    })
}

/// The NetworkPolicies that the node's rules name, and the API does not have.
fn deleted(case: &Case, journey: &Journey, node: &NodeView) -> Vec<String> {
    let cluster = case.cluster();
    let is_listed = cluster.context.is_some() && !cluster.lacks("networkpolicies");
    let gone = |each: Enforced| {
        let namespace = each.network_policy_in.filter(|_| is_listed)?;
        let mut known = cluster.policies.iter().chain(case.recording.cni.policies.iter().flatten());
        (!known.any(|own| (&own.namespace, &own.name) == (&namespace, &each.name)))
            .then(|| format!("{namespace}/{}", each.name))
    };
    node.enforced(journey).into_iter().filter_map(gone).collect()
}

fn out_of_date(case: &Case, journey: &Journey, node: &NodeView) -> Hypothesis {
    let (gone, traffic) = (deleted(case, journey, node), case.traffic_at(journey.end()));
    let what = if gone.is_empty() {
        format!("is out of date: its policy rules drop {traffic}, and no policy in the API does.")
    } else {
        format!(
            "is out of date: it still enforces NetworkPolicy {}, which has been deleted, and drops \
             {traffic}.",
            list(gone)
        )
    };
    cni_agent::blame(case, node, Job::Policies, &what).key("policies")
}

/// Nothing that was read explains it, and something was not read.
fn unexplained(
    case: &Case,
    journey: &Journey,
    node: &NodeView,
    decision: &Decision,
    why: &str,
) -> Explanation {
    let denying = node.enforced(journey).into_iter().find(|each| each.has_denied).map(|each| each.name);
    if denying.is_none() && !deleted(case, journey, node).is_empty() {
        return out_of_date(case, journey, node).into();
    }
    let is_shut_out = denying.is_some() && (decision.overrides || is_closed_to_all(case));
    if !(is_shut_out || decision.is_for_host || journey.probe.source.requested) {
        return Explanation::Undecided;
    }
    let subject = denying
        .as_ref()
        .map_or("The CNI's policy rules drop".to_owned(), |name| format!("The CNI's policy {name} drops"));
    let what = format!(
        "{subject} {}. The policy could not be checked, because {why}.",
        case.traffic_at(journey.end())
    );
    Hypothesis::elsewhere(Cause::NetworkPolicy, what)
        .key(denying)
        .advice(
            "Admit this client in the policy that selects the pod. `kubectl api-resources | grep -i polic` \
             lists the kinds. If no policy says so, restart the CNI's agent on that node.",
        )
        .inferred()
        .into()
}

/// No probe got through, but those that policies always allow.
fn is_closed_to_all(case: &Case) -> bool {
    case.setup.mode != crate::recording::Mode::Watch
        && case.journeys.iter().all(|each| each.probe.aim != crate::model::Aim::Pair)
        && !case.journeys.iter().any(|each| proves_health(each, true))
}

fn by_design(key: impl std::hash::Hash, summary: String) -> Explanation {
    Explanation::by_design(Cause::NetworkPolicy, key, Note::new("network-policy", summary))
}
