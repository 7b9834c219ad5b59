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
        self.require_facts(queries)?;
        self.require_facts(connections::queries(&trace)).map(|()| Vec::new())
    }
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
