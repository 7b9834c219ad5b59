//! The next round of probes and questions for the parts that are open.
//!
//! Each module lists all that should have been done by now. What the recording shows as done is taken
//! away, and the rest is the next round.

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools as _;
use tracer_ebpf::identity::{FIRST_OUTSIDE_SERIAL, OUTSIDE_SERIALS, Tag};

use super::{
    Round, confirmations, experiments, facts, full_size, names, probes, proxies, rule_traces, tunnels,
    unasked,
};
use crate::{
    case::Case,
    journey::{self, Journey},
    model::{Host, Probe, ProbeId, SourceKind, Style},
    protocol::Request,
    recording::{Mode, Recording, Role, Setup},
};

/// Keeps an agent well below the usual limit of 1,024 open files.
const MAX_PROBES_PER_ROUND: usize = 256;
const MAX_PROBES: usize = 64_000;
/// Each detach waits for a grace period.
const MAX_WATCHED_PODS: usize = 32;

/// A planned probe has this id until it is sent.
pub(super) const UNSENT: ProbeId = ProbeId(0);

/// Facts come before more probes, so that what has been seen gets explained even if time runs out.
pub fn next(recording: &Recording, may_probe: bool) -> Round {
    let Some(setup) = &recording.setup else { return Vec::new() };
    let parts = recording.open_parts();
    let cases =
        open_cases(recording, &parts).into_iter().map(|case| (case, journey::all(case))).collect_vec();
    let queries = cases.iter().flat_map(|(case, journeys)| facts::wanted(case, journeys));
    let questions = unasked(recording, queries.unique().map(|(host, query)| (host.to_owned(), query)));
    if !may_probe {
        return questions;
    }
    let mut round = rule_traces::requests(recording, cases.iter().flat_map(|(_, journeys)| journeys));
    round.extend(questions);
    if !round.is_empty() {
        return round;
    }

    let taken = cases.iter().flat_map(|(_, journeys)| proxies::taken_at_source(journeys));
    let round = proxies::requests(recording, taken.clone());
    if !round.is_empty() {
        return round;
    }

    let repeats = taken.map(proxies::as_proxy_sends);
    let skipped =
        cases.iter().flat_map(|(_, journeys)| journeys).filter(|journey| journey.skipped_node_port());
    let raw = skipped
        .filter(|journey| journey.probe.style == Style::Syn && journey.probe.source.kind != SourceKind::Here)
        .map(|journey| Probe {
            id: UNSENT,
            replaces: Some(journey.probe.id),
            confirms: None,
            style: Style::RawSyn,
            ..journey.probe.clone()
        });
    let probes = cases.iter().flat_map(|(case, journeys)| planned(case, journeys)).chain(repeats).chain(raw);
    [names::next(recording), send(recording, &open_cases(recording, &parts), setup, probes)].concat()
}

/// Its open parts, or a trace that has none.
pub(super) fn open_cases<'a>(recording: &'a Recording, parts: &'a [Recording]) -> Vec<&'a Recording> {
    if recording.mode() == Mode::Trace && parts.is_empty() { vec![recording] } else { parts.iter().collect() }
}

fn planned(case: &Recording, journeys: &[Journey]) -> Vec<Probe> {
    let Some(setup) = case.setup.as_ref().filter(|_| !matches!(case.role(), Some(Role::Http | Role::Seen)))
    else {
        return Vec::new();
    };
    let all = [
        rule_traces::retries(case, journeys),
        probes::wanted(case, setup, journeys),
        tunnels::wanted(journeys),
        full_size::wanted(case, setup, journeys),
        confirmations::wanted(journeys),
        confirmations::of_unreported_drops(journeys),
        Case::without_journeys(case).map(|state| experiments::wanted(&state, journeys)).unwrap_or_default(),
    ];
    in_part(case, all.concat())
}

pub(super) fn in_part(case: &Recording, probes: Vec<Probe>) -> Vec<Probe> {
    let part = case.part.as_ref().map(|part| part.index);
    probes.into_iter().map(|probe| Probe { part, ..probe }).collect()
}

/// What would be sent before anything is known.
pub fn first_probes(recording: &Recording) -> Vec<Probe> {
    let first = |case: &Recording| planned(case, &[]);
    let mut probes = match recording.mode() {
        Mode::Trace if !recording.has_open_parts() => first(recording),
        _ => recording.each_open_part().flat_map(|part| first(&part)).collect(),
    };
    probes.extend(names::unsent(recording).into_iter().map(|(probe, _)| probe));
    probes.retain(|probe| recording.is_live(&probe.source.host));
    probes.sort_by(|one, other| one.source.host.cmp(&other.source.host));
    probes
}

/// Without tracepoints, a pod's packets are seen only by TC programs on its port.
pub fn pods_to_watch(recording: &Recording) -> Round {
    let reduced = recording.known_hosts().filter(|(name, _)| recording.is_reduced(name)).collect_vec();
    let planned = if reduced.is_empty() { Vec::new() } else { first_probes(recording) };
    let request = |(name, host): (&str, &Host)| {
        let own = planned.iter().filter(|planned_probe| planned_probe.source.host == name);
        let sources = own.filter_map(|planned_probe| host.netns(planned_probe.source.netns));
        let targets = planned.iter().filter_map(|planned_probe| host.pod_with(planned_probe.to.ip()));
        let pods = sources.chain(targets).map(|pod| pod.id).filter(|&id| id != host.netns.id);
        (name.to_owned(), Request::WatchPods(pods.unique().take(MAX_WATCHED_PODS).collect()))
    };
    reduced.into_iter().map(request).collect()
}

/// Whether a probe may have gone unsent for want of a serial number.
pub fn is_exhausted(recording: &Recording) -> bool {
    let outside = recording.probes_sent().filter(|probe| is_marked_by_mss(probe)).count();
    outside >= OUTSIDE_SERIALS.into() || recording.probes_sent().count() - outside >= MAX_PROBES
}

/// An outside client's real request keeps its own segment size, and so goes unmarked.
fn is_marked_by_mss(probe: &Probe) -> bool {
    probe.source.kind == SourceKind::Here && probe.style != Style::Http
}

/// For all probes but those that are marked by their segment size.
pub(super) fn unused_serials(recording: &Recording) -> impl Iterator<Item = u16> + use<> {
    let used = recording.probes_sent().filter(|probe| !is_marked_by_mss(probe)).count();
    (1..=u16::MAX).take(MAX_PROBES).skip(recording.earlier_probes() + used)
}

pub(super) fn send(
    recording: &Recording,
    cases: &[&Recording],
    setup: &Setup,
    planned: impl Iterator<Item = Probe>,
) -> Round {
    let mut planned = planned.peekable();
    if planned.peek().is_none() {
        return Vec::new();
    }
    let mut done: HashMap<Probe, usize> = recording
        .probes
        .values()
        .filter(|record| !recording.repeats.is_repeat(record.probe.id))
        .map(|record| Probe { id: UNSENT, ..record.probe.clone() })
        .counts();

    let outside = recording.probes_sent().filter(|probe| is_marked_by_mss(probe)).count();
    let mut serials = unused_serials(recording);
    let mut outside_serials = (FIRST_OUTSIDE_SERIAL..FIRST_OUTSIDE_SERIAL + OUTSIDE_SERIALS).skip(outside);

    let mut budget = crate::case::rate_limits::Budget::left(recording, cases);
    let mut retried = HashSet::new();
    let mut by_host: BTreeMap<String, Vec<Probe>> = BTreeMap::new();
    for planned_probe in planned.filter(|planned_probe| recording.is_live(&planned_probe.source.host)) {
        // A rate limit that has dropped a probe is used up already, and only a retry can name it.
        let is_first_retry = planned_probe.retried().is_some_and(|original| retried.insert(original));
        if let Some(count) = done.get_mut(&planned_probe).filter(|count| **count > 0) {
            *count -= 1;
        } else if by_host.get(&planned_probe.source.host).map_or(0, Vec::len) < MAX_PROBES_PER_ROUND
            && (is_first_retry || budget.take(cases, &planned_probe))
            && let Some(serial) =
                if is_marked_by_mss(&planned_probe) { outside_serials.next() } else { serials.next() }
        {
            let id = ProbeId(Tag::new(setup.options.tag).probe(serial));
            by_host.entry(planned_probe.source.host.clone()).or_default().push(Probe { id, ..planned_probe });
        }
    }
    by_host.into_iter().map(|(host, probes)| (host, Request::Probe(probes))).collect()
}
