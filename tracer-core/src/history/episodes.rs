//! Joins all nodes' failures into episodes: one cause, and all who met it, from the first failure to the last.

use std::{
    cmp::Reverse,
    collections::HashSet,
    net::{IpAddr, SocketAddr},
};

use itertools::{Either, Itertools as _};

use super::{evidence::Diagnosed, parties::Parties};
use crate::{
    case::dependencies::FEWEST_UNANSWERED,
    diagnose::Cause,
    explain::{Finding, Identity},
    model::{CallFailure, FlowCount, FlowEvent, Period, total},
};

/// Failures of one cause with more time between them are two episodes.
const PAUSE_MS: u64 = 60_000;
/// A client gives up at most this long after the last of its packets was dropped.
const GIVING_UP_MS: u64 = 35_000;
/// For the nodes' clocks, and the time between two polls.
pub(super) const SLACK_MS: u64 = 5000;

/// One node's count of one failure.
#[derive(Clone, Copy)]
pub struct Failure<'a> {
    pub node: &'a str,
    pub count: &'a FlowCount,
    pub period: Period,
}

pub struct Episode<'a> {
    /// That of the failures that show the cause. Clients may give up later.
    pub period: Period,
    /// The first is the one that was diagnosed.
    pub failures: Vec<Failure<'a>>,
    /// `None` without a recording.
    pub(super) diagnosed: Option<Diagnosed>,
}

/// Equal for the failures that belong together, if they are near in time.
#[derive(PartialEq, Eq, Hash)]
enum Likeness<'a> {
    Cause(&'a str, Identity),
    Server(Option<SocketAddr>, FlowEvent),
    /// A client that fails in many ways at once, as a scanner does, gets only some of them recorded.
    DropsOf(&'a str, Option<IpAddr>),
    NoRouteOn(&'a str),
}

impl<'a> Episode<'a> {
    pub fn finding(&self) -> Option<&Finding> {
        if let Some(Diagnosed::Fault(finding, _)) = &self.diagnosed { Some(finding) } else { None }
    }

    /// Where it was diagnosed.
    pub fn node(&self) -> &'a str {
        self.failures[0].node
    }

    pub fn dropped_packets(&self) -> u64 {
        total(self.counts().filter(|count| count.event == FlowEvent::Dropped).map(|count| count.times))
    }

    pub fn failed_connections(&self) -> u64 {
        total(self.counts().filter(|count| count.event != FlowEvent::Dropped).map(|count| count.times))
    }

    pub fn counts(&self) -> impl Iterator<Item = &'a FlowCount> {
        self.failures.iter().map(|failure| failure.count)
    }

    /// One client that gives one request up may have cancelled a long poll.
    fn is_trivial(&self) -> bool {
        let is_given_up = |count: &FlowCount| count.event == FlowEvent::Failed(CallFailure::Unanswered);
        matches!(self.diagnosed, Some(Diagnosed::Harmless))
            || (self.counts().all(is_given_up) && self.failed_connections() < FEWEST_UNANSWERED)
    }

    /// Whether this failure is another end's view of the same calls.
    fn explains(&self, other: &Failure, parties: &Parties) -> bool {
        let is_inside = other.period.first_ms.saturating_add(SLACK_MS) >= self.period.first_ms
            && other.period.last_ms <= self.period.last_ms.saturating_add(GIVING_UP_MS);
        let is_same_call = |own: &FlowCount| {
            // The other's node may have put its own address in the client's place.
            let is_same_client = own.ends.client.is_none_or(|client| {
                Some(client) == other.count.ends.client
                    || parties.is_nodes_own(client, other.node, other.period)
            });
            own.ends.protocol == other.count.ends.protocol
                && own.servers().any(|server| other.count.servers().contains(&server))
                && is_same_client
        };
        is_inside && self.counts().any(is_same_call)
    }
}

/// In the order of their starts.
pub(super) fn all<'a>(
    failures: Vec<(Failure<'a>, Option<&Diagnosed>)>,
    parties: &Parties,
) -> Vec<Episode<'a>> {
    let by_rank = failures.into_iter().into_group_map_by(|(failure, diagnosed)| rank(failure, *diagnosed));
    let mut episodes: Vec<Episode> = Vec::new();
    for (_, failures) in by_rank.into_iter().sorted_by_key(|(rank, _)| *rank) {
        episodes.sort_by_key(|episode| Reverse(episode.dropped_packets()));
        let unexplained = add_explained(&mut episodes, failures, parties);
        episodes.extend(grouped(unexplained));
    }
    episodes.retain(|episode| !episode.is_trivial());
    episodes.sort_by_cached_key(|episode| {
        (episode.period.first_ms, episode.node(), episode.failures[0].count.ends)
    });
    episodes
}

/// How much a failure's own evidence says. One yields to an episode of a better rank that explains it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Rank {
    Cause,
    /// What a socket shows of a stall or a silence.
    Symptom,
    Nothing,
}

fn rank(failure: &Failure, diagnosed: Option<&Diagnosed>) -> Rank {
    let Some(Diagnosed::Fault(finding, _)) = diagnosed else { return Rank::Nothing };
    match (failure.count.event, finding.cause) {
        (FlowEvent::Failed(_), Cause::ConnectionStalled | Cause::SilentBackend) => Rank::Symptom,
        _ => Rank::Cause,
    }
}

/// Returns those that no episode explains.
fn add_explained<'a, 'd>(
    episodes: &mut [Episode<'a>],
    failures: Vec<(Failure<'a>, Option<&'d Diagnosed>)>,
    parties: &Parties,
) -> Vec<(Failure<'a>, Option<&'d Diagnosed>)> {
    let servers: HashSet<SocketAddr> =
        episodes.iter().flat_map(Episode::counts).flat_map(FlowCount::servers).collect();
    let (explained, unexplained): (Vec<_>, Vec<_>) =
        failures.into_iter().partition_map(|(failure, diagnosed)| {
            let may_be_explained = failure.count.servers().any(|server| servers.contains(&server));
            let index = episodes
                .iter()
                .take_while(|_| may_be_explained)
                .position(|each| each.explains(&failure, parties));
            index.map_or(Either::Right((failure, diagnosed)), |index| Either::Left((index, failure)))
        });
    for (index, failure) in explained {
        episodes[index].failures.push(failure);
    }
    unexplained
}

fn grouped<'a>(failures: Vec<(Failure<'a>, Option<&Diagnosed>)>) -> Vec<Episode<'a>> {
    let likeness = |(failure, diagnosed): &(Failure<'a>, Option<&Diagnosed>)| match diagnosed {
        Some(Diagnosed::Fault(finding, _)) => Likeness::Cause(failure.node, finding.identity),
        None if failure.count.event == FlowEvent::Unroutable => Likeness::NoRouteOn(failure.node),
        None if failure.count.event == FlowEvent::Dropped => {
            Likeness::DropsOf(failure.node, failure.count.ends.client)
        }
        _ => Likeness::Server(failure.count.ends.server, failure.count.event),
    };
    let mut episodes: Vec<Episode> = Vec::new();
    for alike in failures.into_iter().into_group_map_by(likeness).into_values() {
        let first_new = episodes.len();
        for (failure, diagnosed) in
            alike.into_iter().sorted_by_key(|(failure, _)| (failure.period.first_ms, failure.count.ends))
        {
            match episodes[first_new..]
                .last_mut()
                .filter(|last| last.period.is_near(failure.period, PAUSE_MS))
            {
                Some(last) => {
                    last.period = last.period.joined(failure.period);
                    last.failures.push(failure);
                }
                None => episodes.push(Episode {
                    period: failure.period,
                    failures: vec![failure],
                    diagnosed: diagnosed.cloned(),
                }),
            }
        }
    }
    episodes
}
