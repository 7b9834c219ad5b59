//! Repeats: of every path with `--count`, and otherwise of a path that lost a probe, until loss can be told from a block.

use std::{collections::HashSet, net::SocketAddr, time::Duration};

use itertools::Itertools as _;
use tracer_ebpf::identity::Tag;

use super::{controls, facts, open_cases, unused_serials};
use crate::{
    case::rate_limits::Budget,
    diagnose::loss::FLOWS_OF_EACH_FATE,
    journey::{
        self, BEFORE_RESENDING_NS, Journey,
        losses::Place,
        measurement::{Measurement, Repeat},
        needs::Need,
    },
    model::{Probe, ProbeId, Protocol, Query, Source, Style},
    recording::Recording,
};

/// In one run.
pub const MAX_REPEATS: usize = 5000;
/// If none of these gets through, the path is blocked.
const TO_TELL_A_BLOCK: u32 = 10;
const MAX_DOUBTFUL_PATHS: usize = 16;
/// At 5% loss, these show more than 1% all but once in 400 runs.
const TO_MEASURE: u32 = 200;
const MAX_LOSSY_PATHS: usize = 2;
/// Where this many packets were lost on a link and nothing crossed it, that was no chance.
const PROOF_OF_A_BLOCK: usize = 6;
const ON_A_SLOW_PATH: Duration = Duration::from_secs(3);

pub struct PlannedRepeat {
    pub probe: Probe,
    pub original: ProbeId,
    /// As a rule it ends before TCP sends again, so that one probe is one packet.
    pub wait_timeout: Duration,
}

/// Probes that share this are one path's.
const fn key(probe: &Probe) -> (Option<u32>, &Source, SocketAddr, Protocol) {
    (probe.part, &probe.source, probe.to, probe.protocol)
}

/// In rounds, each with at most one repeat of a path.
pub fn next(recording: &Recording) -> Vec<Vec<PlannedRepeat>> {
    let Some(setup) = &recording.setup else { return Vec::new() };
    let parts = recording.open_parts();
    let cases = open_cases(recording, &parts);
    let journeys = cases.iter().copied().map(journey::all).collect_vec();
    let mut planner =
        Planner { recording, budget: Budget::left(recording, &cases), cases: &cases, journeys: &journeys };
    let mut rounds = planner.with_new_ports();
    if rounds.is_empty() {
        rounds = planner.with_same_ports();
    }
    let tag = Tag::new(setup.options.tag);
    let mut serials = unused_serials(recording);
    let numbered = rounds.into_iter().map(|round| {
        let repeats = round.into_iter().zip(&mut serials);
        repeats
            .map(|(repeat, serial)| PlannedRepeat {
                probe: Probe { id: ProbeId(tag.probe(serial)), ..repeat.probe },
                ..repeat
            })
            .collect_vec()
    });
    numbered.take_while(|round| !round.is_empty()).collect()
}

struct Planner<'p, 'a> {
    recording: &'a Recording,
    cases: &'p [&'a Recording],
    /// Of each case.
    journeys: &'p [Vec<Journey<'a>>],
    budget: Budget<'a>,
}

impl Planner<'_, '_> {
    fn with_new_ports(&mut self) -> Vec<Vec<PlannedRepeat>> {
        let recording = self.recording;
        let repeats = recording.probes.values().filter(|record| recording.repeats.is_repeat(record.probe.id));
        let done = repeats.counts_by(|record| key(&record.probe));
        let mut room = MAX_REPEATS.saturating_sub(recording.repeats.originals.len());
        let wanted = self.cases.iter().zip(self.journeys).flat_map(|(case, journeys)| wanted(case, journeys));
        let series = wanted.filter_map(|(journey, times)| {
            let left = (times as usize).saturating_sub(done.get(&key(journey.probe)).copied().unwrap_or(0));
            let left = (0..left).take_while(|_| self.budget.take(self.cases, journey.probe)).count();
            room = room.checked_sub(left).filter(|_| recording.is_live(&journey.probe.source.host))?;
            Some((journey, left))
        });
        let series = series.collect_vec();
        let round = |index: usize| {
            series
                .iter()
                .filter(|(_, left)| index < *left)
                .map(|(journey, _)| repeat_of(recording, journey))
                .collect_vec()
        };
        (0..MAX_REPEATS).map(round).take_while(|round| !round.is_empty()).collect()
    }

    /// Repeats that were lost and as many that passed, each from its port again. Chance would give them other fates.
    fn with_same_ports(&mut self) -> Vec<Vec<PlannedRepeat>> {
        let is_done = self.recording.probes.values().any(|record| record.probe.source_port.is_some());
        if is_done
            || !(1..MAX_REPEATS - 2 * FLOWS_OF_EACH_FATE).contains(&self.recording.repeats.originals.len())
        {
            return Vec::new();
        }
        let measurements = self
            .cases
            .iter()
            .zip(self.journeys)
            .map(|(case, journeys)| Measurement::of(case, journeys))
            .collect_vec();
        let flows = measurements.iter().find_map(flows_of_each_fate).into_iter().flatten();
        let rounds = flows.take_while(|repeat| self.budget.take(self.cases, repeat.journey.probe)).map(
            |Repeat { journey, original, .. }| {
                let source_port = journey.record.from.map(|own| own.port());
                let probe = Probe { style: Style::Syn, source_port, ..journey.probe.clone() };
                vec![PlannedRepeat { probe, original: *original, wait_timeout: wait_timeout(journey) }]
            },
        );
        rounds.collect()
    }
}

fn repeat_of(recording: &Recording, journey: &Journey) -> PlannedRepeat {
    // The application sees a connection, so only `--count` repeats one.
    let is_unasked =
        journey.probe.style == Style::Connect && journey.recording.repeats.limits.count.is_none();
    let style = if is_unasked { Style::Syn } else { journey.probe.style };
    let probe = Probe { style, replaces: None, confirms: None, ..journey.probe.clone() };
    let usual = wait_timeout(journey);
    let crossing = controls::longest_crossing(recording, journey).filter(|_| journey.ended_at_once());
    PlannedRepeat {
        probe,
        original: journey.probe.id,
        wait_timeout: crossing.map_or(usual, |time| time.min(usual)),
    }
}

/// By turns. Only where the source port decides the flow on the wire: a Service draws a backend, and a tunnel or a masquerade a port.
fn flows_of_each_fate<'m, 'a>(measurement: &'m Measurement<'a>) -> Option<Vec<&'m Repeat<'a>>> {
    let direct = measurement.repeats.iter().filter(|Repeat { journey, .. }| {
        journey.probe.protocol == Protocol::Tcp
            && journey.record.from.is_some()
            && journey.dnat().is_none()
            && journey.record.from.map(|own| own.port()) == Some(journey.last_source_port())
            && journey.hops.iter().all(|hop| hop.packet.tunnel.is_none())
    });
    // The kernel may have drawn a port twice, and only one socket can have it.
    let by_path = direct
        .unique_by(|each| each.journey.record.from)
        .into_group_map_by(|each| each.original)
        .into_iter()
        .sorted_by_key(|&(original, _)| original);
    by_path.into_iter().find_map(|(_, repeats)| {
        let lost = repeats.iter().filter(|each| {
            each.loss.is_some_and(|loss| matches!(loss.place, Place::Link(_) | Place::Beyond(_)))
        });
        let passed = repeats.iter().filter(|each| each.loss.is_none());
        let pairs = lost
            .zip(passed)
            .take(FLOWS_OF_EACH_FATE)
            .flat_map(|(&lost, &passed)| [lost, passed])
            .collect_vec();
        (pairs.len() == 2 * FLOWS_OF_EACH_FATE).then_some(pairs)
    })
}

fn wait_timeout(journey: &Journey) -> Duration {
    let usual = Duration::from_nanos(BEFORE_RESENDING_NS);
    let is_slow = journey.first_loss().is_none() && journey.round_trip().is_some_and(|time| time > usual / 3);
    if is_slow { ON_A_SLOW_PATH } else { usual }
}

/// Each with how many repeats it should have in all.
fn wanted<'j, 'a>(case: &'a Recording, journeys: &'j [Journey<'a>]) -> Vec<(&'j Journey<'a>, u32)> {
    let candidates = || journeys.iter().filter(|journey| journey.can_be_repeated());
    let lossy = candidates().filter_map(|journey| Some((journey, journey.first_loss()?.place)));
    let lossy =
        lossy.filter(|(journey, place)| place.is_on_the_way() && may_be_chance(journey, *place, journeys));
    let lossy = lossy.unique_by(|(journey, _)| key(journey.probe)).take(MAX_DOUBTFUL_PATHS).collect_vec();
    if lossy.is_empty() && case.repeats.limits.count.is_none() {
        return Vec::new();
    }
    let measurement = Measurement::of(case, journeys);
    let open: HashSet<_> = measurement.repeats.iter().flat_map(|each| each.journey.paths()).collect();
    let (open, doubtful): (Vec<_>, Vec<_>) = lossy
        .into_iter()
        .partition(|(journey, _)| journey.outcome.is_success() || open.contains(&journey.path()));
    let measured = if let Some(count) = case.repeats.limits.count {
        let passed = candidates().filter(|journey| journey.outcome.is_success());
        let direct_first = passed.sorted_by_key(|journey| journey.probe.aim.is_frontend());
        let all = open.into_iter().map(|(journey, _)| journey).chain(direct_first);
        all.map(|journey| (journey, count)).collect_vec()
    } else {
        let one_each = open.into_iter().unique_by(|(_, place)| *place).take(MAX_LOSSY_PATHS);
        // An application would have to read every datagram.
        let times = |journey: &Journey| {
            if journey.probe.style == Style::Datagram { TO_TELL_A_BLOCK } else { TO_MEASURE }
        };
        one_each.map(|(journey, _)| (journey, times(journey))).collect()
    };
    let doubtful = doubtful.into_iter().map(|(journey, _)| (journey, TO_TELL_A_BLOCK));
    doubtful.chain(measured).unique_by(|(journey, _)| key(journey.probe)).collect()
}

fn may_be_chance<'a>(journey: &Journey<'a>, place: Place<'a>, all: &[Journey<'a>]) -> bool {
    let mut passed = all.iter().filter(|each| each.outcome.is_success() && each.can_be_repeated());
    match place {
        _ if journey.outcome.is_success() => true,
        // An ICMP error or a reset is no chance.
        _ if journey.icmp().is_some() || journey.outcome == journey::Outcome::Refused => false,
        Place::Link(link) => {
            let is_alike = |each: &&Journey| {
                each.probe.protocol == Protocol::Tcp
                    && each.first_loss().is_some_and(|loss| loss.place == place)
            };
            let packets = |each: &Journey| if each.ended_at_once() { 1 } else { 2 };
            passed.any(|each| each.links(None).contains(&link))
                || all.iter().filter(is_alike).map(packets).sum::<usize>() < PROOF_OF_A_BLOCK
        }
        Place::Beyond(node) => passed
            .any(|each| each.destination() == journey.destination() && each.last_of_request().node == node),
        _ => true,
    }
}

/// What would explain the losses and delays that the repeats met.
pub fn queries(recording: &Recording) -> Vec<(String, Query)> {
    let of_case = |case: &Recording| {
        let repeats = Measurement::of(case, &journey::all(case)).repeats;
        let (lost, passed): (Vec<_>, Vec<_>) = repeats.into_iter().partition(|each| each.loss.is_some());
        let traced_first = lost.into_iter().sorted_by_key(|each| each.journey.lacks_rule_trace());
        let samples =
            traced_first.unique_by(|each| each.loss.map(|loss| loss.place)).map(|each| each.journey);
        let queries = facts::wanted(case, &samples.collect_vec());
        let queues = passed.iter().flat_map(|each| facts::queues(&each.journey));
        let served =
            passed.iter().map(|each| &each.journey).filter(|each| each.probe.protocol == Protocol::Tcp);
        let listeners = served.flat_map(|journey| Need::Listeners.queries(journey));
        queries
            .into_iter()
            .chain(queues)
            .chain(listeners)
            .unique()
            .map(|(host, query)| (host.to_owned(), query))
            .collect_vec()
    };
    open_cases(recording, &recording.open_parts()).into_iter().flat_map(of_case).collect()
}
