//! Adds up a node's intervals for a collector, and puts their times on its clock.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap, HashSet},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use itertools::Itertools as _;

use super::{
    changes,
    counts::{self, FlowCounts},
};
use crate::model::{
    Boot, FlowCount, FlowEvent, HistoryRequest, Interval, NodeChange, NodeHistory, Period, Tenancy, total,
};

/// These keep an answer well inside a frame.
const MOST_COUNTS: usize = 20_000;
const MOST_TENANCIES: usize = 50_000;
const MOST_CHANGES_IN_AN_AREA: usize = 500;
const MOST_RECORDINGS: usize = 200;
/// Less is the time that the request took.
const SMALLEST_CLOCK_ERROR_MS: u64 = 2000;
/// A change this long before the time asked about may have brought on a failure in it.
pub const LEAD_MS: u64 = 600_000;

pub struct Reading {
    window: Period,
    /// For each boot, its time by the node's clock as that stood last. A step of the clock so corrects the times before it.
    epochs: HashMap<String, u64>,
    history: NodeHistory,
    tenancies: BTreeMap<IpAddr, Vec<Tenancy>>,
    failures: FlowCounts,
    traffic: FlowCounts,
    changes: Vec<NodeChange>,
    /// An interval is in a journal and in a segment if the monitor was killed as it moved it.
    seen: HashSet<(Part, u64)>,
    /// Both parts of an interval say how much was left out.
    counted: HashSet<u64>,
}

/// What is taken of an interval.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Part {
    Events,
    Traffic,
}

impl Reading {
    pub fn new(request: &HistoryRequest, boot: &Boot, uptime_ms: u64) -> Self {
        let error_ms = (boot.epoch_ms + uptime_ms).cast_signed().saturating_sub(request.now_ms.cast_signed());
        let clock_error_ms = if error_ms.unsigned_abs() < SMALLEST_CLOCK_ERROR_MS { 0 } else { error_ms };
        Self {
            window: Period { first_ms: request.since_ms, last_ms: request.until_ms },
            epochs: HashMap::from([(boot.id.clone(), boot.epoch_ms)]),
            history: NodeHistory { clock_error_ms, ..NodeHistory::default() },
            tenancies: BTreeMap::new(),
            failures: FlowCounts::up_to(MOST_COUNTS),
            traffic: FlowCounts::up_to(MOST_COUNTS),
            changes: Vec::new(),
            seen: HashSet::new(),
            counted: HashSet::new(),
        }
    }

    /// When it was, by the collector's clock.
    fn place(&mut self, interval: &Interval) -> Option<(Period, i64)> {
        let epoch_ms = *self.epochs.entry(interval.boot.id.clone()).or_insert(interval.boot.epoch_ms);
        let shift_ms = epoch_ms.cast_signed().saturating_sub(self.history.clock_error_ms);
        Some((Period::spanning(interval.covered.iter().copied())?.shifted(shift_ms), shift_ms))
    }

    /// Give it the newest first. Returns when the interval was.
    pub fn add(&mut self, interval: &Interval, part: Part) -> Option<Period> {
        let (whole, shift_ms) = self.place(interval)?;
        if !self.seen.insert((part, interval.id)) {
            return Some(whole);
        }
        let window = self.window;
        if part == Part::Events {
            let with_lead = Period { first_ms: window.first_ms.saturating_sub(LEAD_MS), ..window };
            let changes = interval
                .changes
                .iter()
                .map(|each| NodeChange { period: each.period.shifted(shift_ms), ..each.clone() });
            self.changes.extend(changes.filter(|each| each.period.is_near(with_lead, 0)));
        }
        if !whole.is_near(window, 0) {
            return Some(whole);
        }
        self.add_tenancies(interval, whole);
        super::refusals::add(&mut self.history.refusals, interval.refusals.iter().cloned());
        self.history.covered.extend(interval.covered.iter().map(|period| period.shifted(shift_ms)));
        self.history.reduced_because =
            self.history.reduced_because.take().or_else(|| interval.reduced_because.clone());
        match part {
            Part::Traffic => self
                .traffic
                .extend(interval.traffic.iter().map(|each| FlowCount { period: Some(whole), ..*each })),
            Part::Events => {
                self.history
                    .arrivals_known
                    .extend(interval.arrivals_known.iter().map(|period| period.shifted(shift_ms)));
                let shifted = |each: &FlowCount| FlowCount {
                    period: each.period.map(|period| period.shifted(shift_ms)),
                    ..*each
                };
                let is_inside =
                    |each: &FlowCount| each.period.is_some_and(|period| period.is_near(window, 0));
                self.failures.extend(interval.failures.iter().map(shifted).filter(is_inside));
            }
        }
        if self.counted.insert(interval.id) {
            self.history.uncounted = total([self.history.uncounted, interval.uncounted]);
        }
        Some(whole)
    }

    fn add_tenancies(&mut self, interval: &Interval, period: Period) {
        for (&address, holder) in &interval.holders {
            let known = self.tenancies.entry(address).or_default();
            match known
                .iter_mut()
                .rfind(|each| each.holder == *holder && each.period.is_near(period, LEAD_MS))
            {
                Some(same) => same.period = same.period.joined(period),
                None => known.push(Tenancy { address, holder: holder.clone(), period }),
            }
        }
    }

    /// It lacks its evidence, for which see [`wanted_recordings`].
    pub fn finish(mut self) -> NodeHistory {
        let mut changes = Vec::new();
        // The latest are kept, since the others are folded.
        for change in self.changes.into_iter().sorted_by_key(|each| Reverse(each.period.first_ms)) {
            changes::add(&mut changes, change, MOST_CHANGES_IN_AN_AREA);
        }
        changes.reverse();
        let tenancies = self.tenancies.into_values().flatten();
        NodeHistory {
            covered: counts::joined(self.history.covered, 0),
            arrivals_known: counts::joined(self.history.arrivals_known, 0),
            tenancies: tenancies.k_largest_by_key(MOST_TENANCIES, |each| each.period.last_ms).collect(),
            failures: self.failures.take(),
            traffic: self.traffic.take(),
            changes,
            ..self.history
        }
    }
}

/// The first one of each client and server comes before any second, and then the larger failures.
pub fn wanted_recordings(history: &NodeHistory) -> Vec<u64> {
    let by_size = history
        .failures
        .iter()
        .filter(|each| each.evidence.is_some())
        .sorted_by_key(|each| Reverse(each.times))
        .collect_vec();
    let firsts = by_size.iter().unique_by(|each| (each.ends, each.event));
    firsts
        .chain(&by_size)
        .filter_map(|each| Some(each.evidence?.recording))
        .unique()
        .take(MOST_RECORDINGS)
        .collect()
}

/// For how long calls to these servers have kept failing, if they still do.
pub fn failing_for(history: &NodeHistory, servers: &[SocketAddr], now_ms: u64) -> Option<Duration> {
    const LONGEST_PAUSE_MS: u64 = 120_000;
    let own = history.failures.iter().filter(|each| {
        each.event != FlowEvent::Unreplied && each.servers().any(|server| servers.contains(&server))
    });
    let last = counts::joined(own.filter_map(|each| each.period), LONGEST_PAUSE_MS).pop()?;
    last.is_near(Period::at(now_ms), LONGEST_PAUSE_MS)
        .then(|| Duration::from_millis(now_ms.saturating_sub(last.first_ms)))
}
