//! A pod's packet leaves the cluster with the pod's own address and gets no reply, and its node gets one.

use std::net::IpAddr;

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::new_rules,
    dataplane::{NodeView, Problem},
    journey::{Ending, Journey, needs::Need},
};

pub const RULE: CauseRule =
    CauseRule::new(Of(Cause::NoMasquerade), Endings::Only(&[Ending::LeftCluster]), |case, journey| {
        let pod = kept_address(journey)?;
        let own = journey.nodes_own(&case.journeys)?;
        own.outcome.is_success().then(|| describe(case, journey, pod).into())
    })
    .needs(&[Need::Networks, Need::FirewallProgram]);

/// The pod's address, if the packet left with it and nothing at all came back.
pub fn kept_address(journey: &Journey) -> Option<IpAddr> {
    let from = journey.end().packet.flow.source.ip();
    let is_silent = journey.is_unanswered_outside()
        && journey.icmp().is_none()
        && journey.outcome == crate::journey::Outcome::Lost;
    journey.recording.owner(from).filter(|owner| owner.is_pod() && is_silent).map(|_| from)
}

pub fn describe(case: &Case, journey: &Journey, pod: IpAddr) -> Hypothesis {
    let (node, to) = (journey.end().node, journey.destination());
    let what = format!(
        "packets for {to} leave with their sender's own address, {pod}{}, and no reply finds its way back. \
         The node itself gets through.",
        case.whose(pod)
    );
    let hypothesis = Hypothesis::on(node, Cause::NoMasquerade, what).key(to.ip()).evidence([
        case.describe_end(journey),
        format!("{node} gets an answer from {to} with its own address"),
    ]);
    let remedy =
        NodeView::of(case.recording, node).remedy(case, &Problem::Unmasqueraded { pod, to: to.ip() });
    if !remedy.advice.is_empty() {
        return hypothesis.remedy(case, remedy);
    }
    let clients =
        if journey.probe.source.is_named_client() { pod.into() } else { case.range_around(node, pod) };
    let command = new_rules::masquerade(case, node, clients, to.ip());
    hypothesis
        .advice(format!(
            "Have the CNI masquerade this egress, and check that its exceptions leave out {}. If pods' \
             addresses are meant to be routed there, give that network a route back to them, and let them \
             through its firewalls.",
            to.ip()
        ))
        .stopgap(case, "This masquerades only that destination:", command)
}
