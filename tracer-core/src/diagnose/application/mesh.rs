//! A request fails in a mesh whose packets all get through, and one of its proxies has logged why.

use std::net::SocketAddr;

use itertools::Itertools as _;

use crate::{
    model::{Log, Topic},
    path::{self, Fetch, LaterSteps},
};

const MAX_SERVERS: usize = 3;

/// One that a request has passed, or may have.
pub struct Proxy<'a> {
    pub node: &'a str,
    pub topic: Topic,
    /// `None` for the client's.
    pub server: Option<SocketAddr>,
}

/// The servers' come first, since the client's only repeats what those have told it.
pub fn proxies<'a>(steps: &LaterSteps<'a>, fetch: &Fetch<'a>) -> Vec<Proxy<'a>> {
    let (source, cluster) = (&fetch.journey.probe.source, fetch.case.cluster());
    let cases = steps.parts.iter().map(|part| &part.case).chain([steps.whole]);
    let handshakes = cases.flat_map(|case| &case.journeys).filter(|each| {
        let probe = each.probe.as_called();
        (&probe.source, probe.to) == (source, fetch.journey.probe.to)
    });
    let inbound = handshakes.flat_map(path::proxies::skipped).filter(|each| !each.is_outbound);
    let of_servers = inbound.unique_by(|each| each.called).filter_map(|each| {
        let topic = Topic::proxy_of(cluster.pod_with(each.called.ip())?)?;
        Some(Proxy { node: each.node, topic, server: Some(each.called) })
    });
    let of_client = fetch.journey.taken_at_source().and_then(|redirect| {
        let topic = Topic::proxy_of(cluster.pod_named(&source.name)?)?;
        Some(Proxy { node: redirect.node, topic, server: None })
    });
    of_servers.take(MAX_SERVERS).chain(of_client).collect()
}

/// The words by which each of them would log this request. A server's proxy knows another port of the client's.
pub fn clues(steps: &LaterSteps, fetch: &Fetch) -> Vec<String> {
    let Some(client) = fetch.journey.record.from else { return Vec::new() };
    let clue =
        |proxy: Proxy| proxy.server.map_or(client.to_string(), |server| format!("{} {server}", client.ip()));
    proxies(steps, fetch).into_iter().map(clue).collect()
}

pub fn check<'a>(steps: &LaterSteps<'a>, fetch: &Fetch<'a>) -> Option<Proxy<'a>> {
    let has_logged =
        |proxy: &Proxy| steps.whole.recording.log(&proxy.topic).is_some_and(Log::explains_our_call);
    proxies(steps, fetch).into_iter().find(has_logged)
}
