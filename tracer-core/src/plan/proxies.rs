//! An answer from a proxy in a pod proves nothing, so the way behind it is tested.
//!
//! A client's probes are sent again as its proxy sends its own, which the redirect lets pass, and into the mesh's tunnel if it has one.
//! At the server, the application's own listener is looked for.

use std::net::SocketAddr;

use itertools::Itertools as _;

use super::{Round, UNSENT};
use crate::{
    journey::{Journey, redirects},
    model::{Aim, MeshTunnel, Probe, Protocol, Query, SourceKind},
    path::proxies,
    protocol::Request,
    recording::Recording,
};

/// Each one's sockets are listed.
const MAX_PROXIES: usize = 64;

/// The probes that are to be sent again.
pub fn taken_at_source<'j, 'a>(journeys: &'j [Journey<'a>]) -> impl Iterator<Item = &'j Journey<'a>> + Clone {
    journeys.iter().filter(|journey| {
        let probe = journey.probe;
        journey.is_handshake()
            && probe.replaces.is_none()
            && probe.source.kind != SourceKind::Here
            && journey.taken_at_source().is_some()
    })
}

/// The probe that takes the place of one that the client's proxy took.
pub fn as_proxy_sends(journey: &Journey) -> Probe {
    let again =
        Probe { id: UNSENT, replaces: Some(journey.probe.id), confirms: None, ..journey.probe.clone() };
    match tunnel(journey) {
        Some((server, tunnel)) => {
            let to = SocketAddr::new(server.ip(), tunnel.port());
            Probe { to, aim: Aim::Mesh { called: again.to, server }, ..again }
        }
        None => again,
    }
}

/// With the server, if that is in the client's mesh. Such a proxy picks a Service's endpoint by itself.
fn tunnel(journey: &Journey) -> Option<(SocketAddr, MeshTunnel)> {
    let (probe, subject) = (journey.probe, &journey.recording.setup.as_ref()?.subject);
    let tunnel = subject.cluster.pod_named(&probe.source.name)?.tunnel?;
    let is_member = |server: &SocketAddr| {
        server.is_ipv6() == probe.to.is_ipv6()
            && subject.cluster.pod_with(server.ip()).is_some_and(|pod| pod.tunnel == Some(tunnel))
    };
    let server = match probe.aim {
        Aim::ClusterIp => subject
            .service
            .as_ref()?
            .port(probe.service_port)?
            .serving()
            .map(|each| each.address)
            .find(is_member),
        Aim::Endpoint | Aim::Address => Some(probe.to).filter(is_member),
        _ => None,
    };
    server.map(|server| (server, tunnel))
}

pub fn requests<'j, 'a: 'j>(recording: &Recording, taken: impl Iterator<Item = &'j Journey<'a>>) -> Round {
    let redirects = taken.filter_map(Journey::taken_at_source).unique_by(|each| (each.node, each.netns));
    let new = redirects.filter(|each| {
        recording.is_live(each.node)
            && !recording.steps.as_proxy.contains_key(&(each.node.to_owned(), each.netns))
    });
    new.map(|each| (each.node.to_owned(), Request::SendAsProxy(each.netns, each.proxy))).collect()
}

/// Most pods have no firewall, and are asked nothing more.
pub fn queries<'a>(recording: &'a Recording, journeys: &[Journey<'a>]) -> Vec<(&'a str, Query)> {
    // A mesh may let the node's own packets pass, for the kubelet's sake.
    let arrivals =
        journeys.iter().filter_map(|journey| Some((journey.pod_arrival()?, journey.probe.source.kind)));
    let arrivals = arrivals.unique_by(|(hop, kind)| (hop.node, hop.packet.flow.destination, *kind));
    let at_servers = arrivals.flat_map(|(hop, _)| {
        let (node, netns, flow) = (hop.node, hop.netns, hop.packet.flow);
        let mut queries = vec![Query::Tables(netns)];
        if redirects::tables(recording, node, netns).next().is_some() {
            queries.extend([Query::Translation { netns, flow }, Query::Listeners(netns)]);
        }
        let listeners = recording.listeners(node, netns);
        if listeners.is_some_and(|all| !all.iter().any(|each| each.takes(Protocol::Tcp, flow.destination))) {
            queries.extend(redirects::queries(recording, node, netns));
        }
        queries.into_iter().map(move |query| (node, query))
    });
    let at_clients =
        recording.steps.as_proxy.keys().map(|(node, netns)| (node.as_str(), Query::Listeners(*netns)));
    let skipped = journeys.iter().flat_map(proxies::skipped).unique().take(MAX_PROXIES);
    at_servers
        .chain(at_clients)
        .chain(skipped.map(|proxy| (proxy.node, proxies::connections_query(&proxy))))
        .collect()
}
