//! The Service proxy tells pods from other clients by a range, and masquerades the others. With the wrong
//! range it masquerades the wrong ones, and a reply has no way back.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::{pod_ranges, routing::pod_network_node},
    dataplane::{NodeView, Problem},
    journey::{HopKind, Journey, Translation},
    model::{Aim, Leg},
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::CidrMismatch), Endings::ANY, |case, journey| {
    Some(detect(case, journey)?.describe(case, journey).into())
});

struct WrongRange<'a> {
    node: &'a str,
    configured: IpNet,
    client: IpAddr,
    is_pod: bool,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<WrongRange<'a>> {
    let (hop, backend) =
        (journey.dnat().filter(|_| journey.probe.aim == Aim::ClusterIp)?, journey.destination());
    let range = pod_ranges::range_missing(case, hop.node, backend.ip())?;
    let client = hop.packet.flow.source.ip();
    let is_pod = pod_network_node(case, client).is_some();
    let is_masqueraded =
        journey.leg(Leg::Request).any(|each| matches!(each.kind, HopKind::Translate(Translation::Snat, _)));
    let is_misclassified = is_pod == is_masqueraded && is_pod != range.contains(&client);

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
    (is_misclassified && works_directly && got_there && lacks_way_back).then_some(WrongRange {
        node: hop.node,
        configured: range,
        client,
        is_pod,
    })
}

impl WrongRange<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let &Self { node, configured, client, is_pod } = self;
        let (far, backend) = (journey.last_of_request(), journey.destination());
        let actual = pod_ranges::actual_range(case, backend.ip());
        let mistake = if is_pod {
            "masquerades pods as if they were outsiders"
        } else {
            "treats the node as a pod and does not masquerade it"
        };
        let remedy =
            NodeView::of(case.recording, node).remedy(case, &Problem::WrongPodRange { configured, actual });
        let what = format!(
            "{}, but the pods are in {actual}. It {mistake}, and the reply cannot get back.",
            remedy.detail
        );
        Hypothesis::on(node, Cause::CidrMismatch, what)
            .key(configured)
            .evidence([
                format!(
                    "the request from {client} reached {} with the source {}",
                    far.node,
                    far.packet.flow.source.ip()
                ),
                case.describe_end(journey),
            ])
            .evidence([format!("the same client reaches {} directly", case.named(backend))])
            .remedy(case, remedy)
    }
}
