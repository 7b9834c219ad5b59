//! When and where firewall rules are traced.
//!
//! A rule trace adds a table, and a ruleset that is saved with that table cannot be restored. So a node or a pod
//! gets one only after a probe has shown that its rules matter. That probe is then sent again.

use itertools::Itertools as _;

use super::{Round, UNSENT};
use crate::{
    journey::{Hop, Journey, rules},
    model::{Aim, Probe, ProbeId, SourceKind, Style},
    protocol::Request,
    recording::Recording,
};

/// How many retries a probe has had in all after each round, until one meets its fate. A rule may drop only
/// some packets, and a Service may draw another backend.
const RETRIES: [usize; 3] = [1, 4, 16];

/// The rule traces that these journeys need, and that do not run yet.
pub(super) fn requests<'j, 'a: 'j>(
    recording: &Recording,
    journeys: impl Iterator<Item = &'j Journey<'a>>,
) -> Round {
    start_at(recording, journeys.filter(|journey| can_be_retried(journey)).flat_map(Journey::untraced_hops))
}

/// For probes that are still out: the rule traces where a firewall has dropped one. The packets that follow, such
/// as the next repeats, then name the rule.
pub fn where_dropped(recording: &Recording, probes: impl IntoIterator<Item = ProbeId>) -> Round {
    where_stopped(recording, probes, Journey::dropped_by_netfilter)
}

/// The same for probes that have stopped moving. A reduced node sees no drop without a rule trace, and TCP's
/// retransmission comes sooner than a retry would.
pub fn where_stalled(recording: &Recording, probes: impl IntoIterator<Item = ProbeId>) -> Round {
    where_stopped(recording, probes, |journey| {
        journey.record.from.is_some() && journey.probe.aim != Aim::Control
    })
}

fn where_stopped<'a>(
    recording: &'a Recording,
    probes: impl IntoIterator<Item = ProbeId>,
    has_stopped: impl Fn(&Journey<'a>) -> bool,
) -> Round {
    let records = probes.into_iter().filter_map(|id| recording.probes.get(&id));
    let journeys = records.map(|record| Journey::of(recording, record)).filter(has_stopped).collect_vec();
    start_at(recording, journeys.iter().filter_map(Journey::firewall_stop))
}

fn start_at<'j, 'a: 'j>(recording: &Recording, hops: impl Iterator<Item = &'j Hop<'a>>) -> Round {
    if !recording.setup.as_ref().is_some_and(|setup| setup.options.rule_trace) {
        return Vec::new();
    }
    // An outside client's agent attaches nothing.
    let can_trace = |node: &str| recording.is_live(node) && !recording.hosts[node].attachments.is_empty();
    hops.map(|hop| (hop.node.to_owned(), hop.netns))
        .unique()
        .filter(|place| can_trace(&place.0) && !recording.rules_traced_in.contains(place))
        .map(|(node, netns)| (node, Request::TraceRules(netns)))
        .collect()
}

/// A real request is not ours to send again.
pub(super) fn can_be_retried(journey: &Journey) -> bool {
    journey.probe.style != Style::Http && journey.recording.is_live(&journey.probe.source.host)
}

/// Whether a rule trace that it needs has started since it was sent.
pub(super) fn needs_retry(journey: &Journey) -> bool {
    let recording = journey.recording;
    let is_traced_now = |hop: &&Hop| {
        rules::are_traced(recording, hop.node)
            && recording.rules_traced_in.contains(&(hop.node.to_owned(), hop.netns))
    };
    can_be_retried(journey) && journey.untraced_hops().iter().any(is_traced_now)
}

pub(super) fn retries(case: &Recording, journeys: &[Journey]) -> Vec<Probe> {
    let sent = case.probes.values().filter_map(|record| record.probe.retried()).counts();
    let mut planned = Vec::new();
    for journey in journeys.iter().filter(|journey| needs_retry(journey)) {
        let id = journey.probe.id;
        let so_far = sent.get(&id).copied().unwrap_or(0);
        let total = RETRIES.into_iter().find(|&total| total > so_far && total <= most_retries(journey));
        planned.extend(std::iter::repeat_n(retry_of(journey), total.unwrap_or(0)));
    }
    planned
}

pub(super) fn retry_of(journey: &Journey) -> Probe {
    let original = Some(journey.probe.id);
    Probe { id: UNSENT, replaces: original, confirms: original, ..journey.probe.clone() }
}

/// Only a translated probe has a backend to draw. An application sees connections and datagrams, and an outside
/// client has few serial numbers.
fn most_retries(journey: &Journey) -> usize {
    let [once, few, many] = RETRIES;
    if journey.probe.source.kind == SourceKind::Here || !journey.ended_at_once() {
        once
    } else if journey.dnat().is_some() && !matches!(journey.probe.style, Style::Connect | Style::Datagram) {
        many
    } else {
        few
    }
}
