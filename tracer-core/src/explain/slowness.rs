//! Names the step that takes most of the time, where one does so again and again.

use std::time::Duration;

use itertools::Itertools as _;

use super::Note;
use crate::{
    case::Case,
    journey::{
        Hop, HopKind, Journey,
        measurement::Measurement,
        timing::{Lapse, NOTICEABLE, Step},
    },
    model::{Leg, Protocol},
    path::TracePart,
    plan::repeats::MAX_REPEATS,
    words::{count, list, time},
};

pub fn note(case: &Case) -> Option<Note> {
    let journeys = case.journeys.iter().filter(|journey| !journey.is_padded()).collect_vec();
    let (journey, summary) = slowest(case, &journeys, NOTICEABLE)?;
    Some(Note { probe: Some(journey.probe.id), ..Note::new("slow-hop", summary) })
}

/// What the repeats show, where that is no fault. `is_slow` if a finding names the slow hop already.
pub fn of_repeats(part: &TracePart, is_slow: bool) -> Vec<Note> {
    let TracePart { case, measurement } = part;
    let journeys = measurement.repeats.iter().map(|each| &each.journey).collect_vec();
    let slow = slowest(case, &journeys, NOTICEABLE).filter(|_| !is_slow);
    let slow = slow.map(|(_, summary)| Note::new("slow-hop", summary));
    slow.into_iter().chain(listen_queues(case, measurement)).chain(left_out(case, measurement)).collect()
}

/// The kernel answers a handshake by itself, so the wait for `accept()` is in no round trip.
fn listen_queues(case: &Case, measurement: &Measurement) -> Option<Note> {
    let served = measurement.repeats.iter().map(|each| &each.journey).filter(|each| each.arrived());
    let waiting = served.unique_by(|journey| journey.destination()).filter_map(|journey| {
        let (hop, to) = (journey.last_of_request(), journey.destination());
        let listeners = case
            .recording
            .listeners(hop.node, hop.netns)?
            .iter()
            .filter(|each| each.takes(Protocol::Tcp, to));
        let longest = listeners.max_by_key(|each| each.queued).filter(|each| each.queued > 0)?;
        Some(format!(
            "{} at {}, which has room for {}",
            count(longest.queued as usize, "connection"),
            case.named(to),
            longest.queue_limit
        ))
    });
    let waiting = waiting.collect_vec();
    (!waiting.is_empty()).then(|| {
        Note::new(
            "slow-hop",
            format!(
                "Real clients also wait in a listen queue until the application accepts them: {}.",
                list(waiting)
            ),
        )
    })
}

/// A sentence about the step that takes `at_least` this long, and a journey that shows it.
pub fn slowest<'j, 'a>(
    case: &Case,
    journeys: &[&'j Journey<'a>],
    at_least: Duration,
) -> Option<(&'j Journey<'a>, String)> {
    // The wait for a retransmission is no hop's.
    let answered = journeys
        .iter()
        .copied()
        .filter(|journey| journey.outcome.is_success() && journey.first_loss().is_none());
    let is_slow = |journey: &Journey, step: &Step| {
        step.lapse.duration() >= at_least.max(journey.round_trip().unwrap_or_default() / 2)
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
        let is_typical = alike.len() > 1 || journeys.len() == 1;
        (is_typical && is_slow(journey, step)).then_some((alike.len(), *journey, step))
    });
    let (probes, journey, step) =
        slow.max_by_key(|(probes, journey, step)| (*probes, step.lapse.duration(), journey.probe.id))?;
    let summary = format!(
        "The slow hop is {}: {} (the median of {}).",
        place(case, journey, step),
        time(step.lapse.duration()),
        count(probes, "probe")
    );
    Some((journey, summary))
}

fn place<'a>(case: &Case, journey: &Journey<'a>, step: &Step<'_, 'a>) -> String {
    let (Step { from, to, lapse }, queues) = (step, journey.queues(step));
    let qdisc = |hop: &Hop| case.recording.qdisc(hop.node, hop.netns, hop.device?);
    // netem delays a packet even when it is the only one.
    let holding = queues.iter().filter_map(|hop| {
        let qdisc = qdisc(hop).filter(|qdisc| qdisc.waiting > 0 || qdisc.kind == "netem")?;
        let (device, waiting) = (hop.device?, count(qdisc.waiting as usize, "packet"));
        Some(format!(
            "the queue of {device}{} on {}, whose qdisc {} holds {waiting}",
            case.inside(hop),
            hop.node,
            qdisc.kind
        ))
    });
    let holding = holding.collect_vec();
    let at = |hop: &Hop| format!("{}{}", hop.device.unwrap_or("the socket"), case.inside(hop));
    match (lapse, from.kind) {
        _ if !holding.is_empty() => holding.join(", or "),
        (Lapse::ThereAndBack(_), _) if queues.iter().all(|hop| qdisc(hop).is_some()) => {
            format!(
                "the way from {} to {} and back, past their own queues, which are empty",
                from.node, to.node
            )
        }
        (Lapse::ThereAndBack(_), _) => {
            format!("the way from {} to {} and back, with the queues of their uplinks", from.node, to.node)
        }
        _ if journey.leaves_host(from) => {
            format!("beyond {} of {}, where there is no agent", at(from), from.node)
        }
        _ if from.packet.leg == Leg::Request && to.packet.leg == Leg::Reply => {
            format!("the answer of {}", case.named(from.packet.flow.destination))
        }
        (_, HopKind::Transmit) => format!("the queue of {} on {}", at(from), from.node),
        _ => format!("on {}, between {} and {}", from.node, at(from), at(to)),
    }
}

/// Paths that work, and got fewer repeats than `--count` asks for.
fn left_out(case: &Case, measurement: &Measurement) -> Option<Note> {
    let wanted = case.recording.repeats.limits.count? as usize;
    let key =
        |journey: &Journey| (journey.probe.source.short_label(), journey.probe.to, journey.probe.protocol);
    let sent = measurement.repeats.iter().counts_by(|each| key(&each.journey));
    let working = case
        .journeys
        .iter()
        .filter(|each| each.outcome.is_success() && !each.is_padded() && !each.probe.aim.is_auxiliary());
    let short = working.map(key).filter(|path| sent.get(path).is_none_or(|&sent| sent < wanted));
    let short = short.map(|(from, to, _)| format!("{from} -> {to}")).collect_vec();
    let summary = format!(
        "Fewer than {wanted} repeats were measured of {}. A run sends at most {MAX_REPEATS}, within \
         --timeout, and none from `here`. --from narrows it.",
        list(&short)
    );
    (!short.is_empty()).then(|| Note::new("not-measured", summary))
}
