//! Counts a node's drops by client and server, and picks the failures that get a recording.
//!
//! A case is one kind of failure. Its later counts refer to the same recording, until the node changes or the case grows old.

use std::{collections::HashMap, hash::Hash, net::IpAddr};

use super::counts::{self, FlowCounts, MOST_FAILURES};
use crate::{
    case::dependencies::FEWEST_UNANSWERED,
    model::{
        CallFailure, Connections, Ends, EvidenceId, FlowCount, FlowEvent, Period, Poll, Sighting, Symptom,
    },
    recording::Recording,
    watch::{
        ReadyFailure, classifier,
        failure_counts::{Failure, Meaning},
        observations,
    },
};

const MAX_CASES: usize = 256;
/// So that a scan leaves room for other clients.
const MAX_CASES_OF_A_CLIENT: usize = 8;
const MAX_PARTS: usize = 16;
/// It doubles each time that the same failure is recorded again.
const FIRST_LIFETIME_MS: u64 = 30_000;
const MOST_DOUBLINGS: u32 = 5;
/// Packets that were dropped before a change are reported for this long after it.
const LATE_REPORTS_MS: u64 = 1500;
/// The agent forgets a tally sooner.
const TALLY_LIFETIME_MS: u64 = 30_000;

pub struct Cases<K>(HashMap<K, Case>);

struct Case {
    evidence: EvidenceId,
    client: Option<IpAddr>,
    until_ms: u64,
    doublings: u32,
}

impl<K> Default for Cases<K> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Eq + Hash> Cases<K> {
    pub fn evidence(&self, key: &K, now_ms: u64) -> Option<EvidenceId> {
        self.0.get(key).filter(|case| now_ms < case.until_ms).map(|case| case.evidence)
    }

    /// Whether it has no recording, and there is room for its case.
    pub fn wants(&self, key: &K, client: Option<IpAddr>, now_ms: u64) -> bool {
        let open = self.0.values().filter(|case| now_ms < case.until_ms);
        self.evidence(key, now_ms).is_none()
            && open.clone().count() < MAX_CASES
            && open.filter(|case| case.client == client).count() < MAX_CASES_OF_A_CLIENT
    }

    pub fn open(&mut self, key: K, client: Option<IpAddr>, evidence: EvidenceId, now_ms: u64) {
        self.0.retain(|_, case| now_ms < case.until_ms + FIRST_LIFETIME_MS);
        let doublings = self.0.get(&key).map_or(0, |earlier| MOST_DOUBLINGS.min(earlier.doublings + 1));
        let until_ms = now_ms + (FIRST_LIFETIME_MS << doublings);
        self.0.insert(key, Case { evidence, client, until_ms, doublings });
    }

    /// After a change, another cause may have taken the first one's place.
    pub fn note_change(&mut self, now_ms: u64) {
        for case in self.0.values_mut() {
            case.until_ms = case.until_ms.min(now_ms + LATE_REPORTS_MS);
        }
    }
}

/// What the latest sample of one of the kernel's tallies was.
struct Stream {
    /// `None` for drops that cost nobody a packet.
    failure: Option<(Failure, Ends)>,
    seen_ms: u64,
}

pub struct Drops {
    pub cases: Cases<Failure>,
    pub counts: FlowCounts,
    pub uncounted: u64,
    streams: HashMap<u32, Stream>,
    /// The number of the next recording, and the packets that are to be its parts.
    next: Option<(u64, Vec<ReadyFailure>)>,
}

impl Default for Drops {
    fn default() -> Self {
        let counts = FlowCounts::up_to(MOST_FAILURES);
        Self { cases: Cases::default(), counts, uncounted: 0, streams: HashMap::new(), next: None }
    }
}

impl Drops {
    /// `new_recording` gives the number for one, or `None` if there is no room for it.
    pub fn take(
        &mut self,
        recording: &Recording,
        node: &str,
        poll: &Poll,
        now_ms: u64,
        mut new_recording: impl FnMut() -> Option<u64>,
    ) {
        for sighting in &poll.sightings {
            let Some(tally) = sighting.sample.and_then(|sample| sample.tally) else { continue };
            let failure = match classifier::meaning(recording, node, sighting) {
                Meaning::Failure(failure) => Some((failure, ends_of(sighting))),
                Meaning::Housekeeping => None,
            };
            if let Some((failure, ends)) = &failure
                && self.cases.wants(failure, ends.client, now_ms)
                && let Some(evidence) = self.add_part(node, sighting, failure, &mut new_recording)
            {
                self.cases.open(failure.clone(), ends.client, evidence, now_ms);
            }
            self.streams.insert(tally, Stream { failure, seen_ms: now_ms });
        }
        for tally in poll.tallies.iter().filter(|tally| tally.unparsed.is_none()) {
            let Some(stream) = self.streams.get(&tally.id) else {
                self.uncounted += tally.added;
                continue;
            };
            self.counts.extend(stream.failure.iter().map(|&(ref failure, ends)| FlowCount {
                period: Some(Period::at(now_ms)),
                evidence: self.cases.evidence(failure, now_ms).filter(|_| !tally.is_of_many),
                ..FlowCount::new(
                    if tally.is_of_many { Ends { client: None, server: None, ..ends } } else { ends },
                    FlowEvent::Dropped,
                    tally.added,
                )
            }));
        }
        self.uncounted += poll.untallied;
        self.streams.retain(|_, stream| now_ms < stream.seen_ms + TALLY_LIFETIME_MS);
    }

    fn add_part(
        &mut self,
        node: &str,
        sighting: &Sighting,
        failure: &Failure,
        new_recording: impl FnOnce() -> Option<u64>,
    ) -> Option<EvidenceId> {
        if self.next.is_none() {
            self.next = Some((new_recording()?, Vec::new()));
        }
        let (number, parts) = self.next.as_mut().filter(|(_, parts)| parts.len() < MAX_PARTS)?;
        let example = observations::of(Symptom::Dropped, vec![(node.to_owned(), sighting.clone())])?;
        parts.push(ReadyFailure { example, packets: 1, clashes: 0, failure: failure.clone() });
        Some(EvidenceId { recording: *number, part: u32::try_from(parts.len()).ok() })
    }

    /// Its number, and its parts, which count from one.
    pub const fn take_next_recording(&mut self) -> Option<(u64, Vec<ReadyFailure>)> {
        self.next.take()
    }
}

const fn ends_of(sighting: &Sighting) -> Ends {
    let (client, server) = observations::ends(sighting.packet);
    Ends::between(client.ip(), server, sighting.packet.flow.protocol)
}

/// One request without an answer shows nothing, and its case would keep a later interval from being recorded.
pub fn may_show_a_cause(count: &FlowCount) -> bool {
    match count.event {
        FlowEvent::Failed(CallFailure::Unanswered) => count.times >= FEWEST_UNANSWERED,
        event => event != FlowEvent::Unreplied,
    }
}

/// The sockets that are behind this count, without their other failures.
pub fn sockets_behind(count: &FlowCount, all: &Connections) -> Connections {
    let mut own = Connections::default();
    if let FlowEvent::Failed(failure) = count.event {
        own.calls.extend(all.calls.iter().filter(|calls| counts::ends_of(calls) == count.ends).cloned());
        for calls in &mut own.calls {
            calls.failures.retain(|&kind, _| kind == failure);
        }
    } else {
        own.backlogs
            .extend(all.backlogs.iter().filter(|each| Some(each.server) == count.ends.server).cloned());
    }
    own
}
