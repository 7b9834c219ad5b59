//! What must be read from the nodes before a failure can be explained.

use std::collections::BTreeSet;

use crate::{
    dataplane::NodeView,
    journey::{Ending, Journey, Origin, Outcome, needs::Need},
    model::{Aim, FilesOf, Query, Symptom},
};

/// What decided the stages of this journey, and what the data planes ask for where it ended.
pub fn needed_for(journey: &Journey) -> BTreeSet<Need> {
    const FOR_ANY_FAILURE: &[Need] =
        &[Need::DroppingRule, Need::EntryDevice, Need::LastDevice, Need::Networks, Need::SendersNetwork];
    let (by_origin, by_ending): (&[Need], &[Need]) = match journey.origin() {
        Origin::Seen(Symptom::Reset) => (&[Need::Networks], &[]),
        Origin::Seen(Symptom::Strayed) => (&[Need::EntryDevice], &[]),
        Origin::Seen(Symptom::Ignored | Symptom::LostIfLarge) => (&[], &[]),
        Origin::Sent | Origin::Seen(_) => (FOR_ANY_FAILURE, needed_at(journey.ending())),
    };
    by_origin.iter().chain(by_ending).copied().chain(NodeView::at_end_of(journey).needs()).collect()
}

const fn needed_at(ending: Ending) -> &'static [Need] {
    match ending {
        Ending::Netfilter => {
            &[Need::DroppingTable, Need::HttpProxies, Need::Listeners, Need::RedirectRules, Need::TwinTable]
        }
        Ending::NoSocket => &[Need::Listeners, Need::RedirectRules],
        Ending::Queue => &[Need::Listeners, Need::Queues],
        Ending::LeftCluster => &[Need::FirewallProgram, Need::HttpProxies],
        Ending::BetweenNodes => &[],
        _ => &[Need::Listeners],
    }
}

/// Whether the nodes' state that bears on a failure has been read. Without it, a symptom would pass for the cause.
pub fn are_read(journey: &Journey) -> bool {
    let recording = journey.recording;
    // A trace that was cut short may lack these too. One that ended without them never asked, as earlier releases did not.
    let is_required = |need: &Need| {
        need.is_required() || (!recording.finished && matches!(need, Need::Daemons | Need::Routes))
    };
    let lacks_settings = |node: &str| {
        NodeView::of(recording, node).setting_kinds().any(|kind| recording.cni.listed(kind).is_none())
    };
    let required = needed_for(journey).into_iter().filter(is_required);
    (recording.finished || !journey.nodes_involved().into_iter().any(lacks_settings))
        && required
            .flat_map(|need| need.queries(journey))
            .all(|(host, query)| !recording.is_live(host) || recording.fact(host, &query).is_some())
}

/// Whether enough is known of a failure to look for its cause.
pub fn is_settled(journey: &Journey) -> bool {
    // Otherwise it may not have got anywhere yet, or have gone on unreported.
    let is_over = journey.socket_end().is_some() || journey.origin() != Origin::Sent;
    let has_ended = journey.drop().is_some() || (is_over && journey.recording.lost_events() == 0);
    has_ended && journey.outcome != Outcome::NotSent && !journey.is_answered_too_late() && are_read(journey)
}

/// For a node's probe of a kubelet: that kubelet's node, and the question of what the caller's hosts file says of it.
pub fn node_name_lookup<'a>(journey: &Journey<'a>) -> Option<(&'a str, Query)> {
    let Aim::Kubelet(node) = &journey.probe.aim else { return None };
    let query =
        Query::Resolver { netns: journey.probe.source.netns, of: FilesOf::Node, names: vec![node.clone()] };
    journey.is_in_host_netns(&journey.hops[0]).then_some((node, query))
}
