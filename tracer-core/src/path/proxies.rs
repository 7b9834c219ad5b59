//! What stands behind a proxy in a pod.

use itertools::Itertools as _;

use super::Trace;
use crate::{
    journey::{Journey, redirects::Redirect},
    model::{Aim, Fact, ProbeId, Protocol, Purpose, Query},
    recording::Recording,
};

/// Behind a proxy that takes its port.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Application {
    Listens,
    /// Some meshes forward to loopback, and most do not.
    OnLoopback,
    Absent,
    Unknown,
}

/// `None` unless a proxy took the connection. A redirect of one port alone may lead to the application itself.
pub fn application<'a>(journey: &Journey<'a>) -> Option<(Redirect<'a>, Application)> {
    // A check's pair is about the way between nodes, and no application is meant to have its port.
    let redirect = journey.taken_at_destination().filter(|_| journey.probe.aim != Aim::Pair)?;
    let recording = journey.recording;
    let Some(listeners) = recording.listeners(redirect.node, redirect.netns) else {
        return Some((redirect, Application::Unknown));
    };
    let mut on_port = listeners
        .iter()
        .filter(|each| each.protocol == Protocol::Tcp && each.address.port() == redirect.called.port());
    let is_tunnel = matches!(journey.probe.aim, Aim::Mesh { .. });
    let takes_every_port = is_tunnel.then_some(true).or_else(|| Some(redirect.rule(recording)?.1));
    let state = match takes_every_port {
        _ if listeners.iter().any(|each| each.takes(Protocol::Tcp, redirect.called)) => Application::Listens,
        Some(false) => return None,
        _ if on_port.any(|each| each.address.ip().is_loopback()) => Application::OnLoopback,
        Some(true) => Application::Absent,
        None => Application::Unknown,
    };
    Some((redirect, state))
}

/// The client's own, if this handshake was sent past it.
pub fn of_client<'a>(journey: &Journey<'a>) -> Option<Redirect<'a>> {
    let source = &journey.probe.source;
    let &proxy = journey.recording.steps.as_proxy.get(&(source.host.clone(), source.netns))?;
    let called = journey.taken_at_destination().map_or(journey.destination(), |redirect| redirect.called);
    journey.taken_at_source().is_none().then_some(Redirect {
        node: &source.host,
        netns: source.netns,
        called,
        proxy,
        is_outbound: true,
    })
}

/// The proxies that a real client's call passes, and that this answered handshake did not. The server's comes first.
///
/// A pod that nettrace chose as a source need not be a client, so its proxy does not count.
pub fn skipped<'a>(journey: &Journey<'a>) -> impl Iterator<Item = Redirect<'a>> + use<'a> {
    let is_answered =
        journey.is_handshake() && journey.outcome.is_success() && !journey.probe.aim.is_auxiliary();
    let proxies = is_answered.then(|| {
        let of_server = application(journey).filter(|&(_, state)| state == Application::Listens);
        [
            of_server.map(|(redirect, _)| redirect),
            of_client(journey).filter(|_| journey.probe.source.requested),
        ]
    });
    proxies.into_iter().flatten().flatten()
}

pub const fn connections_query(redirect: &Redirect) -> Query {
    Query::ProxyConnections { netns: redirect.netns, proxy: redirect.proxy, server: redirect.called }
}

/// Whether the server has lately sent data on one of the proxy's own connections.
pub fn has_real_connections(recording: &Recording, redirect: &Redirect) -> bool {
    matches!(recording.fact(redirect.node, &connections_query(redirect)), Some(Fact::ProxyConnections(1..)))
}

/// The probes that took the direct way, where the client's proxy took another.
///
/// A mesh may send a call through a gateway of its own. If the real request got its answer, the direct way is not
/// the client's.
pub fn bypassed_probes(trace: &Trace) -> Vec<ProbeId> {
    let steps = &trace.whole.case.recording.steps;
    let journeys = trace.parts().flat_map(|part| &part.case.journeys);
    let is_answered = |id: &ProbeId| {
        steps.requests.get(id).is_some_and(|request| request.purpose == Purpose::Front)
            && steps.results.get(id).is_some_and(|result| result.status.is_some_and(|status| status < 500))
    };
    let answered = journeys
        .clone()
        .filter(|each| is_answered(&each.probe.id) && each.taken_at_source().is_some())
        .map(|each| (&each.probe.source, each.probe.to))
        .collect_vec();
    journeys
        .filter(|each| {
            let has_gateway = each.is_egress() || matches!(each.probe.aim, Aim::Mesh { .. });
            has_gateway && answered.contains(&(&each.probe.source, each.probe.as_called().to))
        })
        .map(|each| each.probe.id)
        .collect()
}
