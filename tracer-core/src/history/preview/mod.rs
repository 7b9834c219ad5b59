//! The answer of `policy`: which of the connections that were seen the proposed policies would cut.

mod evaluator;
#[cfg(test)]
mod tests;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    time::Duration,
};

use itertools::Itertools as _;

use self::evaluator::Evaluator;
use crate::{
    diagnose::{Verdict, WayPart},
    explain::Note,
    model::{FlowEvent, Period, PolicyProposal, Protocol},
    policy::Direction,
    recording::Recording,
    words::{count, length, list},
};

/// A record that ends earlier is of a monitor that has stopped.
const STALE_AFTER: Duration = Duration::from_mins(5);

pub struct Preview<'a> {
    pub recording: &'a Recording,
    pub proposal: &'a PolicyProposal,
    /// The certain ones first, and then by their counts.
    pub cuts: Vec<Cut>,
    /// How many calls of the selected pods would go on.
    pub kept: usize,
    /// The shortest of any node.
    pub record_length: Duration,
    pub verdict: Verdict,
    pub doubts: Vec<Note>,
    pub notes: Vec<Note>,
}

/// All of a workload's pods go by one name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SeenCall {
    pub client: String,
    pub server: String,
    pub port: u16,
    pub protocol: Protocol,
}

pub struct Cut {
    pub call: SeenCall,
    pub denial: Denial,
    pub connections: u64,
    pub period: Period,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Denial {
    pub direction: Direction,
    /// Those that would isolate the pod, none of which admits the call.
    pub policies: Vec<String>,
    /// Why it may go on all the same, as a clause.
    pub doubt: Option<&'static str>,
}

/// The counts of one call.
struct Sightings<'a> {
    denial: Option<Denial>,
    /// Several nodes count the same connection, and one node may count both of its ends.
    times: HashMap<(&'a str, FlowEvent), u64>,
    period: Period,
}

impl<'a> Preview<'a> {
    pub fn of(recording: &'a Recording, proposal: &'a PolicyProposal) -> Self {
        let evaluator = Evaluator::new(recording, proposal);
        let mut calls: BTreeMap<SeenCall, Sightings> = BTreeMap::new();
        let mut unplaced = 0;
        for (node, history) in recording.histories() {
            for (count, period) in history.traffic.iter().filter_map(|count| Some((count, count.period?))) {
                let Some(outcomes) = evaluator.outcomes(count, period) else {
                    unplaced += count.times;
                    continue;
                };
                for (call, denial) in outcomes {
                    let known = calls.entry(call).or_insert(Sightings {
                        denial: None,
                        times: HashMap::new(),
                        period,
                    });
                    known.denial =
                        known.denial.take().into_iter().chain(denial).min_by_key(|each| each.doubt.is_some());
                    *known.times.entry((node, count.event)).or_default() += count.times;
                    known.period = known.period.joined(period);
                }
            }
        }
        let kept = calls.values().filter(|each| each.denial.is_none()).count();
        let cuts = calls.into_iter().filter_map(|(call, Sightings { denial, times, period })| {
            let of_end = |end: FlowEvent| {
                times.iter().filter(|((_, event), _)| *event == end).map(|(_, times)| times).sum()
            };
            let connections = u64::max(of_end(FlowEvent::Called), of_end(FlowEvent::Accepted));
            Some(Cut { call, denial: denial?, connections, period })
        });
        let lengths =
            recording.histories().map(|(_, history)| history.covered.iter().map(|each| each.length()).sum());
        let mut preview = Self {
            recording,
            proposal,
            cuts: cuts.sorted_by_key(|cut| (cut.denial.doubt.is_some(), Reverse(cut.connections))).collect(),
            kept,
            record_length: lengths.min().unwrap_or_default(),
            verdict: Verdict::Inconclusive,
            doubts: Vec::new(),
            notes: Vec::new(),
        };
        preview.doubts = preview.find_doubts(unplaced);
        preview.notes = preview.find_notes();
        preview.verdict = Verdict::of(
            preview.cuts.iter().any(|cut| cut.denial.doubt.is_none()),
            !preview.doubts.is_empty(),
        );
        preview
    }

    fn find_doubts(&self, unplaced: u64) -> Vec<Note> {
        let mut doubts = Vec::new();
        if !self.proposal.other_kinds.is_empty() {
            doubts.push(format!(
                "Not evaluated, since only NetworkPolicies are: {}.",
                list(&self.proposal.other_kinds)
            ));
        }
        let unsure = self.cuts.iter().filter_map(|cut| cut.denial.doubt).counts();
        doubts.extend(
            unsure
                .into_iter()
                .sorted()
                .map(|(why, calls)| format!("{} may be cut: {why}.", count(calls, "call"))),
        );
        let unread =
            self.recording.hosts.keys().filter_map(|node| Some((self.recording.why_no_history(node)?, node)));
        let unread = unread.into_group_map().into_iter().sorted();
        doubts.extend(unread.map(|(why, nodes)| format!("Nothing is known of {}: {why}.", list(nodes))));
        let now_ms = self.recording.question.as_ref().map_or(0, |question| question.window.last_ms);
        doubts.extend(self.recording.histories().filter_map(|(node, history)| {
            let age = Duration::from_millis(now_ms.saturating_sub(history.covered.last()?.last_ms));
            (age > STALE_AFTER).then(|| format!("The record of {node} ended {} ago.", length(age)))
        }));
        let reduced = self.recording.histories().filter(|(_, history)| history.reduced_because.is_some());
        doubts.extend(reduced.map(|(node, _)| {
            format!("On {node}, sockets were only polled, so short connections went unseen.")
        }));
        let uncounted =
            unplaced + self.recording.histories().map(|(_, history)| history.uncounted).sum::<u64>();
        if uncounted > 0 {
            doubts.push(format!(
                "{} came too fast, or had too many clients or servers, to be told apart.",
                count(uncounted, "connection")
            ));
        }
        if doubts.is_empty() && self.cuts.is_empty() && self.kept == 0 {
            doubts.push("No connection was seen from or to a pod that these policies select.".to_owned());
        }
        doubts.into_iter().map(|why| Note::new("inconclusive", why)).collect()
    }

    fn find_notes(&self) -> Vec<Note> {
        let has_datagrams = self
            .recording
            .histories()
            .flat_map(|(_, history)| &history.traffic)
            .any(|count| count.ends.protocol == Protocol::Udp);
        let unseen = if has_datagrams { "SCTP" } else { "SCTP, or for UDP, of which conntrack had no flow" };
        let mut notes = vec![Note::not_tested(
            WayPart::Client,
            format!(
                "The record covers {}. A call that was not made in that time is not in it, and nothing speaks for {unseen}.",
                length(self.record_length)
            ),
        )];
        let kinds = &self.proposal.other_kinds_in_force;
        notes.extend((!kinds.is_empty()).then(|| {
            Note::new(
                "other-policies",
                format!("Policies of these kinds were not evaluated: {}.", list(kinds)),
            )
        }));
        notes
    }
}

impl SeenCall {
    /// `deploy/shop/db:5432`, `[fd00::1]:53/udp`.
    pub fn destination(&self) -> String {
        let server = self.server.parse().map_or(format!("{}:{}", self.server, self.port), |address| {
            SocketAddr::new(address, self.port).to_string()
        });
        format!("{server}{}", if self.protocol == Protocol::Udp { "/udp" } else { "" })
    }
}
