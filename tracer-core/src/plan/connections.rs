//! Whose connections are observed, what is read about them, and which of them are traced.

use std::net::IpAddr;

use itertools::Itertools as _;

use super::{Round, action::live_hosts};
use crate::{
    case::{
        Case,
        dependencies::{self, Dependency},
    },
    diagnose::connections,
    model::{ConnectionScope, Followed, Goal, Protocol, Query, Source},
    path::Trace,
    protocol::Request,
    recording::{Mode, Recording},
    target::Target,
};

/// The kernel programs recognise six names at once.
pub const MAX_TRACED: usize = 6;
/// Each takes a request to the API.
const MAX_PEERS_AT_ONCE: usize = 64;

/// One client's call, which is to be traced.
pub struct FailingCall {
    /// The dependency's name.
    pub title: String,
    pub target: Target,
    pub source: Source,
}

/// Has each agent observe the command's clients, and the calls to these servers.
pub fn observe(recording: &Recording, servers: &[Followed], now_ms: u64) -> Round {
    let Some(setup) = &recording.setup else { return Vec::new() };
    let watched_pod = match &setup.subject.goal {
        Goal::Pod { pod, ports } if ports.is_empty() => super::sources::pod(recording, pod),
        _ => None,
    };
    let of_host = |host: &String| {
        let clients = setup.sources.iter().chain(&watched_pod).filter(|source| source.host == *host);
        let scope = ConnectionScope {
            clients: clients.map(|source| source.netns).collect(),
            servers: servers.iter().copied().collect(),
            is_everything: setup.mode == Mode::Watch && setup.subject.goal == Goal::Everything,
            is_by_intervals: false,
        };
        (scope != ConnectionScope::default()).then(|| (host.clone(), Request::Observe(scope, now_ms)))
    };
    live_hosts(recording).filter_map(of_host).collect()
}

/// The addresses that the API has not been asked about, those that fail first.
pub fn unnamed_peers(recording: &Recording) -> Vec<IpAddr> {
    let calls = recording.real_connections().flat_map(|(_, sums)| &sums.calls);
    let addresses = calls.sorted_by_key(|calls| calls.failed() == 0).map(|calls| calls.key.server.ip());
    let is_unnamed =
        |address: &IpAddr| !address.is_loopback() && !recording.connections.peers.contains_key(address);
    addresses.filter(is_unnamed).unique().take(MAX_PEERS_AT_ONCE).collect()
}

/// What the diagnosis needs to know of the clients, by host.
pub fn queries(recording: &Recording) -> Vec<(String, Query)> {
    Trace::of(recording).map(|trace| connections::queries(&trace)).unwrap_or_default()
}

pub fn failing_calls(recording: &Recording) -> Vec<FailingCall> {
    let Some(case) = Case::without_journeys(recording) else { return Vec::new() };
    let suspects = dependencies::all(&case).into_iter().filter(|each| each.state().is_suspect());
    suspects
        .filter_map(|each| failing_call(&case, &each))
        .unique_by(|call| call.title.clone())
        .take(MAX_TRACED)
        .collect()
}

fn failing_call(case: &Case, dependency: &Dependency) -> Option<FailingCall> {
    let client = *dependency.troubled_clients().first()?;
    let source = case.setup.sources.iter().find(|source| (source.host.as_str(), source.netns) == client)?;
    let target = dependency.target()?;
    // A datagram reaches the application, which takes the user's consent.
    let may_probe =
        case.setup.options.udp || !matches!(target, Target::Address { protocol: Protocol::Udp, .. });
    may_probe.then(|| FailingCall { title: dependency.to.clone(), target, source: source.clone() })
}
