//! Adds up like counts. Where there are too many, it merges those of the client or the server that has most.

use std::{cmp::Reverse, collections::HashMap};

use itertools::Itertools as _;

use crate::model::{Calls, Ends, FlowCount, FlowEvent, Period, total};

/// For one interval.
pub const MOST_TRAFFIC: usize = 4096;
pub const MOST_FAILURES: usize = 256;
/// Failures with more time between them are counted apart.
const PAUSE_MS: u64 = 30_000;

/// Never holds more than a few times as many counts as it is to end with.
pub struct FlowCounts {
    counts: Vec<FlowCount>,
    most: usize,
}

impl FlowCounts {
    pub const fn up_to(most: usize) -> Self {
        Self { counts: Vec::new(), most }
    }

    pub fn take(&mut self) -> Vec<FlowCount> {
        bounded(std::mem::take(&mut self.counts), self.most)
    }
}

impl Extend<FlowCount> for FlowCounts {
    fn extend<T: IntoIterator<Item = FlowCount>>(&mut self, counts: T) {
        for count in counts {
            self.counts.push(count);
            if self.counts.len() >= 2 * self.most {
                self.counts = self.take();
            }
        }
    }
}

pub fn ends_of(calls: &Calls) -> Ends {
    let client = calls.client.map(|client| client.ip()).filter(|client| !client.is_unspecified());
    Ends { client, server: Some(calls.key.server), protocol: calls.key.protocol }
}

/// The connections that worked, and each kind of failure.
pub fn of_calls(calls: &Calls) -> impl Iterator<Item = FlowCount> {
    let ends = ends_of(calls);
    let failures = calls.failures.iter().map(move |(&failure, &times)| FlowCount {
        period: calls.period,
        ..FlowCount::new(ends, FlowEvent::Failed(failure), times)
    });
    let working = calls.connections.saturating_sub(calls.failed());
    failures.chain((working > 0).then_some(FlowCount::new(ends, FlowEvent::Called, working)))
}

/// Their total stays the same.
pub fn bounded(counts: Vec<FlowCount>, most: usize) -> Vec<FlowCount> {
    let mut counts = added_up(counts, PAUSE_MS);
    for kept in [256, 64, 16, 4, 1] {
        // A scan, and then a flood from many addresses.
        for without_end in [without_server, without_client] {
            if counts.len() <= most {
                return counts;
            }
            counts = merged_beyond(kept, counts, without_end);
        }
    }
    if counts.len() > most {
        counts.sort_by_key(weight);
        for count in &mut counts[most / 2..] {
            *count = FlowCount {
                ends: without_client(without_server(count.ends)),
                backend: None,
                evidence: None,
                ..*count
            };
        }
        let rest = counts.split_off(most / 2);
        counts.extend(added_up(rest, u64::MAX));
    }
    counts
}

const fn without_server(ends: Ends) -> Ends {
    Ends { server: None, ..ends }
}

const fn without_client(ends: Ends) -> Ends {
    Ends { client: None, ..ends }
}

/// The most telling sorts first.
fn weight(count: &FlowCount) -> impl Ord + use<> {
    (count.evidence.is_none(), Reverse(count.times))
}

/// Of the counts that differ only in one end, all but so many lose that end.
fn merged_beyond(kept: usize, mut counts: Vec<FlowCount>, without_end: fn(Ends) -> Ends) -> Vec<FlowCount> {
    counts.sort_by_key(weight);
    let mut seen: HashMap<Ends, usize> = HashMap::new();
    for count in &mut counts {
        let merged = without_end(count.ends);
        let alike = seen.entry(merged).or_default();
        *alike += 1;
        if *alike > kept && merged != count.ends {
            *count = FlowCount { ends: merged, backend: None, evidence: None, ..*count };
        }
    }
    added_up(counts, PAUSE_MS)
}

fn added_up(mut counts: Vec<FlowCount>, pause_ms: u64) -> Vec<FlowCount> {
    let key = |count: &FlowCount| (count.ends, count.event, count.backend, count.evidence);
    counts.sort_unstable_by_key(|count| (key(count), count.period.map(|period| period.first_ms)));
    counts.dedup_by(|other, one| {
        let are_near = !one.event.is_failure()
            || one.period.zip(other.period).is_none_or(|(one, other)| one.is_near(other, pause_ms));
        let is_added = key(one) == key(other) && are_near;
        if is_added {
            one.period = Period::spanning(one.period.into_iter().chain(other.period));
            one.times = total([one.times, other.times]);
        }
        is_added
    });
    counts
}

/// Those that touch, or have at most this much time between them, become one.
pub fn joined(periods: impl IntoIterator<Item = Period>, slack_ms: u64) -> Vec<Period> {
    let sorted = periods.into_iter().sorted_by_key(|period| period.first_ms);
    sorted
        .coalesce(
            |one, other| if one.is_near(other, slack_ms) { Ok(one.joined(other)) } else { Err((one, other)) },
        )
        .collect()
}
