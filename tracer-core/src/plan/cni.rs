//! What to read from the API about the CNI, once probes have failed.

use itertools::Itertools as _;

use crate::{
    dataplane::{Meaning, NodeView},
    diagnose::Conclusions,
    dns::exchange::Reply,
    journey::{self, Journey},
    model::ObjectKind,
    path::Trace,
    recording::Recording,
};

const MAX_NODES: usize = 16;
const MAX_PODS: usize = 16;

#[derive(Default)]
pub struct Wanted {
    pub kinds: Vec<&'static ObjectKind>,
    /// Whether a policy may have dropped something.
    pub has_policy_drop: bool,
    /// Both ends of such calls, by namespace and name. A fix names them by their workloads' selectors.
    pub pods: Vec<(String, String)>,
}

pub fn objects(cases: &[&Recording]) -> Wanted {
    let (mut kinds, mut has_policy_drop, mut pods) = (Vec::new(), false, Vec::new());
    let journeys = cases.iter().flat_map(|case| journey::all(case)).collect_vec();
    let refused = journeys.iter().filter(|each| each.dns_reply().is_some_and(Reply::is_error));
    for (recording, node) in
        refused.filter_map(|each| Some((each.recording, each.answered_on_the_way()?.node)))
    {
        kinds.extend(NodeView::of(recording, node).policy_kinds());
    }
    for journey in journeys.iter().filter(|each| each.has_failed()) {
        let end = NodeView::at_end_of(journey);
        if end
            .meanings(journey)
            .iter()
            .any(|each| matches!(each, Meaning::Policy | Meaning::PossiblyPolicy | Meaning::Filter))
        {
            has_policy_drop = true;
            kinds.extend(end.policy_kinds());
            let ends = [journey.hops[0].packet.flow.source.ip(), journey.destination().ip()];
            let cluster = journey.recording.setup.iter().map(|setup| &setup.subject.cluster);
            pods.extend(cluster.cartesian_product(ends).filter_map(|(cluster, end)| cluster.pod_with(end)));
        }
        for node in journey.nodes_involved() {
            kinds.extend(NodeView::of(journey.recording, node).setting_kinds());
        }
    }
    let pods = pods.into_iter().map(|pod| (pod.namespace.clone(), pod.name.clone())).unique().take(MAX_PODS);
    Wanted { kinds: kinds.into_iter().unique().collect(), has_policy_drop, pods: pods.collect() }
}

/// The nodes whose agents' pods bear on a finding.
pub fn nodes(cases: &[&Recording]) -> Vec<String> {
    let failing = cases.iter().filter(|case| journey::all(case).iter().any(Journey::has_failed));
    let traces = failing.filter_map(|case| Trace::of(case).ok()).collect_vec();
    let conclusions = traces.iter().map(Conclusions::of).collect_vec();
    let blames = conclusions.iter().flat_map(Conclusions::iter).map(|each| &each.blame);
    let blamed = blames
        .filter(|blame| blame.is_fault() && blame.cause.involves_an_agent())
        .flat_map(|blame| blame.node.iter().chain(&blame.involved).map(|&node| node.to_owned()));
    blamed.unique().take(MAX_NODES).collect()
}
