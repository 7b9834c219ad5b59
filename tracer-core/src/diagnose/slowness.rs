//! Names the step that takes most of the time, where one does so again and again.

use std::time::Duration;

use itertools::Itertools as _;

use super::{Case, Note};
use crate::{
    journey::{
        HopKind, Journey,
        timing::{Lapse, Step},
    },
    model::Leg,
    words::{count, time},
};

/// A busy scheduler alone causes less.
const NOTICEABLE: Duration = Duration::from_millis(10);

pub fn note(case: &Case) -> Option<Note> {
    let answered =
        case.journeys.iter().filter(|journey| journey.outcome.is_success() && !journey.is_padded());
    let is_slow = |journey: &Journey, step: &Step| {
        step.lapse.duration() >= NOTICEABLE.max(journey.round_trip().unwrap_or_default() / 2)
    };
    let steps = answered.flat_map(|journey| journey.steps().map(move |step| (journey, step))).collect_vec();
    if !steps.iter().any(|(journey, step)| is_slow(journey, step)) {
        return None;
    }
    let by_place = steps.iter().into_group_map_by(|(_, Step { from, to, .. })| {
        (from.node, from.netns, from.device, to.node, to.netns, to.device, from.packet.leg)
    });
    let slow = by_place.into_values().filter_map(|mut alike| {
        alike.sort_by_key(|(journey, step)| (step.lapse.duration(), journey.probe.id));
        let (journey, step) = alike[(alike.len() - 1) / 2];
        // One probe may just have been unlucky, unless it is all that was sent.
        let is_typical =
            alike.len() > 1 || case.journeys.iter().filter(|each| !each.is_padded()).count() == 1;
        (is_typical && is_slow(journey, step)).then_some((alike.len(), *journey, step))
    });
    let (probes, journey, step) =
        slow.max_by_key(|(probes, journey, step)| (*probes, step.lapse.duration(), journey.probe.id))?;
    let summary = format!(
        "The slow hop is {}: {} in the median of {}.",
        place(case, journey, step),
        time(step.lapse.duration()),
        count(probes, "probe")
    );
    Some(Note { probe: Some(journey.probe.id), ..Note::new("slow-hop", summary) })
}

fn place(case: &Case, journey: &Journey, Step { from, to, lapse }: &Step) -> String {
    let at =
        |hop: &crate::journey::Hop| format!("{}{}", hop.device.unwrap_or("the socket"), case.inside(hop));
    match (lapse, from.kind) {
        (Lapse::ThereAndBack(_), _) => {
            format!("the way from {} to {} and back, with the queues of their uplinks", from.node, to.node)
        }
        _ if journey.leaves_host(from) => {
            format!("beyond {} of {}, where no agent watches", at(from), from.node)
        }
        _ if from.packet.leg == Leg::Request && to.packet.leg == Leg::Reply => {
            format!("the answer of {}", case.named(from.packet.flow.destination))
        }
        (_, HopKind::Transmit) => format!("the queue of {} on {}", at(from), from.node),
        _ => format!("on {}, between {} and {}", from.node, at(from), at(to)),
    }
}
