//! What tells why an outside address does not answer: the same call from the pod's node, and a rising TTL.

use itertools::Itertools as _;

use super::{UNSENT, sources};
use crate::{
    journey::{Journey, Outcome},
    model::{Aim, Probe, Style},
    recording::{Mode, Setup},
};

const MAX_COMPARISONS: usize = 16;
const MAX_TRACEROUTES: usize = 3;
const MAX_TTL: u8 = 12;

pub fn wanted(setup: &Setup, journeys: &[Journey]) -> Vec<Probe> {
    let failed = journeys.iter().filter(|journey| {
        setup.mode != Mode::Watch
            && journey.has_failed()
            && journey.is_unanswered_outside()
            && journey.question().is_none()
    });
    let failed = failed.unique_by(|journey| (journey.end().node, journey.destination())).collect_vec();
    let from_node = |journey: &Journey, aim: Aim, style: Style| {
        let (node, to) = (journey.end().node, journey.destination());
        let source = if journey.is_in_host_netns(&journey.hops[0]) && journey.hops[0].node == node {
            journey.probe.source.clone()
        } else {
            sources::node(node, journey.recording.host(node)?, false)
        };
        Some(Probe {
            id: UNSENT,
            source,
            to,
            aim,
            style,
            replaces: None,
            confirms: None,
            ..journey.probe.clone()
        })
    };
    let uncompared = failed.iter().filter(|journey| journey.nodes_own(journeys).is_none());
    let comparisons = uncompared.take(MAX_COMPARISONS).filter_map(|journey| {
        let style = if journey.probe.style == Style::Connect { Style::Syn } else { journey.probe.style };
        from_node(journey, Aim::Comparison, style)
    });
    let silent = failed.iter().filter(|journey| {
        journey.outcome == Outcome::Lost
            && journey.icmp().is_none()
            && journey.probe.style != Style::Datagram
            && !journey.nodes_own(journeys).is_some_and(|own| own.outcome.is_success())
    });
    let traceroutes = silent.take(MAX_TRACEROUTES).flat_map(|journey| {
        (1..=MAX_TTL).filter_map(|ttl| from_node(journey, Aim::Traceroute, Style::Ttl(ttl)))
    });
    comparisons.chain(traceroutes).collect()
}
