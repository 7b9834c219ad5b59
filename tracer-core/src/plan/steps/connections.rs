//! Reads the real sockets at both ends of the calls, which can fail where a probe passes.

use std::net::SocketAddr;

use itertools::Itertools as _;

use super::{Planned, Planner};
use crate::{
    diagnose::connections,
    journey::Journey,
    model::{Aim, NetnsId, Protocol, Query},
    path::Trace,
};

/// Each reading walks the kernel's whole table of sockets.
const MAX_NAMESPACES: usize = 16;

impl Planner<'_> {
    pub(super) fn read_connections(&self) -> Planned {
        let Ok(trace) = Trace::of(self.recording) else { return Ok(Vec::new()) };
        let journeys = trace.parts().flat_map(|part| &part.case.journeys).filter(|journey| is_call(journey));
        let by_namespace = journeys.flat_map(ends).unique().into_group_map().into_iter().sorted();
        let queries = by_namespace.take(MAX_NAMESPACES).map(|((host, netns), servers)| {
            (host.to_owned(), Query::Connections { netns, servers: servers.into_iter().sorted().collect() })
        });
        self.require_facts(queries.chain(onset(&trace)))?;
        self.require_facts(connections::queries(&trace)).map(|()| Vec::new())
    }
}

/// Asks each monitor on a failed call's way for how long real calls have failed there.
fn onset(trace: &Trace) -> Vec<(String, Query)> {
    let recording = trace.whole.case.recording;
    let failed =
        trace.whole.case.journeys.iter().filter(|journey| journey.has_failed() && !journey.is_padded());
    let failed = failed.filter(|journey| journey.probe.aim != Aim::Comparison).collect_vec();
    let servers = failed
        .iter()
        .flat_map(|journey| [journey.probe.to, journey.destination()])
        .sorted()
        .dedup()
        .collect_vec();
    let nodes = failed.iter().flat_map(|journey| journey.nodes_involved()).unique();
    let monitored = nodes.filter(|node| recording.host(node).is_some_and(|host| host.has_history));
    monitored.map(|node| (node.to_owned(), Query::FailingFor(servers.clone()))).collect()
}

/// As opposed to a probe that only serves to explain or to measure another.
fn is_call(journey: &Journey) -> bool {
    let probe = journey.probe;
    probe.protocol == Protocol::Tcp
        && !journey.is_padded()
        && (probe.aim.is_frontend() || matches!(probe.aim, Aim::Endpoint | Aim::Address | Aim::HostPort))
}

/// The named client's namespace with what it calls, and the server's with its own address.
fn ends<'a>(journey: &Journey<'a>) -> impl Iterator<Item = ((&'a str, NetnsId), SocketAddr)> + use<'a> {
    let source = &journey.probe.source;
    let client = source.is_named_client().then_some(((source.host.as_str(), source.netns), journey.probe.to));
    let last = journey.last_of_request();
    let server = journey.arrived().then(|| ((last.node, last.netns), journey.destination()));
    client.into_iter().chain(server)
}
