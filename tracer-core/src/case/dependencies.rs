//! Real connections and lookups, grouped by what their clients call.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use itertools::Itertools as _;

use super::Case;
use crate::{
    model::{
        CallFailure, CallKey, Calls, LookupFailure, Lookups, NetnsId, Peer, Period, Protocol, TransferLimit,
        total,
    },
    target::Target,
};

/// A dependency fails if more than one of so many calls does.
const TOLERATED: u64 = 100;
/// One client may have cancelled a long poll.
pub const FEWEST_UNANSWERED: u64 = 2;

/// A node, and the namespace on it that calls.
pub type Client<'a> = (&'a str, NetnsId);

/// A name and a port, as one user calls them. Or a name that cannot be looked up.
#[derive(Clone)]
pub struct Dependency<'a> {
    pub to: String,
    /// Each with its host.
    pub calls: Vec<(&'a str, &'a Calls)>,
    pub lookups: Vec<(&'a str, &'a Lookups)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Working,
    /// Its connections are open, and have moved nothing.
    Idle,
    /// Datagrams go there, and the kernel cannot tell whether they arrive.
    Unconfirmed,
    /// A request is unanswered, and nothing else has been answered.
    Waiting,
    Failing(CallFailure),
    Unresolved(LookupFailure),
}

impl State {
    pub const fn is_failure(self) -> bool {
        matches!(self, Self::Failing(_) | Self::Unresolved(_))
    }

    /// Whether it fails, or may.
    pub const fn is_suspect(self) -> bool {
        self.is_failure() || matches!(self, Self::Waiting)
    }
}

/// Those that fail first, and then the busiest.
pub fn all<'a>(case: &Case<'a>) -> Vec<Dependency<'a>> {
    let sums = case.recording.real_connections();
    let calls = sums.clone().flat_map(|(host, sums)| sums.calls.iter().map(move |calls| (host, calls)));
    let lookups =
        sums.flat_map(|(host, sums)| sums.lookups.iter().map(move |each| (host, each))).collect_vec();
    let mut by_name: BTreeMap<(String, Option<u32>), Dependency> = BTreeMap::new();
    let empty = |to: &str| Dependency { to: to.to_owned(), calls: Vec::new(), lookups: Vec::new() };
    for (host, calls) in
        calls.filter(|(_, calls)| calls.connections > 0 || calls.failed() > 0 || calls.ports.is_some())
    {
        let to = name_of(case, &lookups, host, calls);
        by_name
            .entry((to.clone(), Some(calls.key.uid)))
            .or_insert_with(|| empty(&to))
            .calls
            .push((host, calls));
    }
    for (host, each) in lookups {
        by_name
            .entry((each.name.clone(), None))
            .or_insert_with(|| empty(&each.name))
            .lookups
            .push((host, each));
    }
    let shown = by_name.into_values().filter(|each| !each.calls.is_empty() || each.state().is_failure());
    shown.sorted_by_cached_key(|each| (!each.state().is_suspect(), Reverse(each.attempts()))).collect()
}

/// The names that resolve, and to whose addresses no connection was seen.
pub fn uncalled_names<'a>(case: &Case<'a>) -> Vec<&'a str> {
    let sums = case.recording.real_connections();
    let called: HashSet<IpAddr> =
        sums.clone().flat_map(|(_, sums)| &sums.calls).map(|calls| calls.key.server.ip()).collect();
    let resolved = sums.flat_map(|(_, sums)| &sums.lookups).filter(|each| !each.addresses.is_empty());
    let uncalled = resolved.filter(|each| each.addresses.iter().all(|address| !called.contains(address)));
    uncalled.map(|each| each.name.as_str()).sorted().dedup().collect()
}

/// The name that the client looked up, or else the API's for that address.
fn name_of(case: &Case, lookups: &[(&str, &Lookups)], host: &str, calls: &Calls) -> String {
    let server = calls.key.server;
    let leading_there = lookups.iter().filter(|(_, each)| each.addresses.contains(&server.ip()));
    let looked_up = leading_there.min_by_key(|(own, each)| (*own, each.netns) != (host, calls.key.netns));
    let of_api = || match case.recording.connections.peers.get(&server.ip()) {
        Some(Peer::Service { namespace, name }) => Some(format!("{name}.{namespace}")),
        Some(Peer::Pod { name }) => Some(format!("pod {name}")),
        Some(Peer::VacantClusterIp | Peer::Other) | None => {
            case.pod_name(server.ip()).map(|name| format!("pod {name}"))
        }
    };
    let name = looked_up.map(|(_, each)| each.name.clone()).or_else(of_api);
    let suffix = if calls.key.protocol == Protocol::Udp { "/udp" } else { "" };
    name.map_or(server.to_string(), |name| format!("{name}:{}", server.port())) + suffix
}

impl<'a> Dependency<'a> {
    pub fn state(&self) -> State {
        let is_failing = self.failed().saturating_mul(TOLERATED) > self.attempts();
        if let Some(failure) = self.lookups.iter().find_map(|(_, each)| each.failure).filter(|_| is_failing) {
            return State::Unresolved(failure);
        }
        if self.calls.iter().any(|(_, calls)| calls.ports.is_some()) {
            return State::Failing(CallFailure::NoPort);
        }
        let has = |count: fn(&Calls) -> u64| self.sum(count) > 0;
        match self.commonest_failure() {
            Some((CallFailure::Unanswered, count)) if count < FEWEST_UNANSWERED => {
                if has(|calls| calls.working) { State::Working } else { State::Waiting }
            }
            Some((failure, _)) if is_failing => State::Failing(failure),
            _ if has(|calls| calls.working) => State::Working,
            _ if has(|calls| calls.waiting) => State::Waiting,
            _ if self.calls.iter().any(|(_, calls)| calls.key.protocol == Protocol::Udp) => {
                State::Unconfirmed
            }
            _ => State::Idle,
        }
    }

    /// Its connections, or its lookups.
    pub fn attempts(&self) -> u64 {
        total(self.lookups.iter().map(|(_, each)| each.count).chain([self.sum(|calls| calls.connections)]))
    }

    pub fn failed(&self) -> u64 {
        let of_lookups = self.lookups.iter().map(|(_, each)| each.failed);
        total(self.failing_calls().map(|(_, calls)| calls.failed()).chain(of_lookups))
    }

    pub fn sum(&self, count: fn(&Calls) -> u64) -> u64 {
        total(self.calls.iter().map(|(_, calls)| count(calls)))
    }

    /// A client that cannot connect by one IP version, and does by the other, has what it wanted.
    fn failing_calls(&self) -> impl Iterator<Item = (&'a str, &'a Calls)> {
        let has_fallen_back = |calls: &Calls| {
            let is_ipv6 = calls.key.server.is_ipv6();
            calls.failures.keys().all(|failure| failure.is_before_handshake())
                && self.calls.iter().any(|(_, other)| {
                    other.key.netns == calls.key.netns
                        && other.key.server.is_ipv6() != is_ipv6
                        && other.working > 0
                })
        };
        self.calls.iter().copied().filter(move |(_, calls)| calls.failed() > 0 && !has_fallen_back(calls))
    }

    fn commonest_failure(&self) -> Option<(CallFailure, u64)> {
        let all =
            self.failing_calls().flat_map(|(_, calls)| &calls.failures).map(|(&kind, &count)| (kind, count));
        let sums = all.into_grouping_map().fold(0_u64, |sum, _, count| sum.saturating_add(count));
        sums.into_iter().max_by_key(|&(kind, count)| (count, kind))
    }

    /// The client and the address that fare worst.
    pub fn worst_calls(&self) -> Option<(&'a str, &'a Calls)> {
        let waiting = || self.calls.iter().copied().max_by_key(|(_, calls)| calls.waiting);
        self.failing_calls().max_by_key(|(_, calls)| calls.failed()).or_else(waiting)
    }

    /// Those that fail or wait, the worst first.
    pub fn troubled_clients(&self) -> Vec<Client<'a>> {
        let callers = self.worst_calls().into_iter().chain(self.failing_calls());
        let askers = self.lookups.iter().filter(|(_, each)| each.failed > 0);
        let askers = askers.map(|&(host, each)| (host, each.netns));
        callers.map(|(host, calls)| (host, calls.key.netns)).chain(askers).unique().collect()
    }

    /// What to trace: the address that fares worst, or the name. `None` for a name that nobody could type.
    pub fn target(&self) -> Option<Target> {
        let Some((_, calls)) = self.worst_calls() else { return Target::dns(&self.to).ok() };
        let CallKey { server, protocol, .. } = calls.key;
        Some(Target::Address { host: server.ip().to_string(), port: server.port(), protocol })
    }

    pub fn servers(&self) -> impl Iterator<Item = SocketAddr> {
        self.calls.iter().map(|(_, calls)| calls.key.server)
    }

    pub fn processes(&self) -> Vec<&'a str> {
        self.calls
            .iter()
            .flat_map(|(_, calls)| &calls.processes)
            .map(String::as_str)
            .sorted()
            .dedup()
            .collect()
    }

    /// Of its failures.
    pub fn period(&self) -> Option<Period> {
        let of_lookups = self.lookups.iter().filter_map(|(_, each)| each.period);
        Period::spanning(self.failing_calls().filter_map(|(_, calls)| calls.period).chain(of_lookups))
    }

    /// Whether any answer has come since its calls began to fail.
    pub fn still_answers(&self) -> bool {
        let last_answer = self.calls.iter().filter_map(|(_, calls)| calls.last_answer_ms).max();
        last_answer.zip(self.period()).is_some_and(|(answered, failing)| answered > failing.first_ms)
    }

    /// The share of its segments that were sent again. `None` if it has sent none.
    #[expect(clippy::cast_precision_loss, reason = "a percentage")]
    pub fn retransmit_share(&self) -> Option<f64> {
        let segments = Some(self.sum(|calls| calls.segments)).filter(|&segments| segments > 0)?;
        Some((self.sum(|calls| calls.retransmits) as f64 / segments as f64).min(1.0))
    }

    /// That of its busiest address.
    pub fn round_trip(&self) -> Option<Duration> {
        let measured =
            self.calls.iter().filter_map(|(_, calls)| Some((calls.connections, calls.round_trip?)));
        measured.max().map(|(_, time)| time)
    }

    pub fn limit(&self) -> Option<TransferLimit> {
        self.calls.iter().find_map(|(_, calls)| calls.limit)
    }
}
