//! An experiment under `--connect`: a connection that passes a pod's proxy and one that does not, each of which sends
//! nothing and waits for the server's first bytes.

use std::net::SocketAddr;

use itertools::Itertools as _;

use super::Planner;
use crate::{
    journey::{self, Journey},
    model::{Aim, HttpRequest, Probe, Purpose, SourceKind, Style, Url},
    path::proxies,
    plan::{Action, UNSENT, sources},
};

const MAX_CALLS: usize = 8;

impl Planner<'_> {
    pub(super) fn await_greetings(&self) -> Vec<Action> {
        if !self.setup.options.connect || self.task.request.is_some() || self.has_cause() {
            return Vec::new();
        }
        let journeys = self.recording.cases().flat_map(journey::all).collect_vec();
        let proxied =
            journeys.iter().filter_map(|journey| Some((journey, proxies::skipped(journey).next()?.called)));
        // A mesh may well turn away a source that is not in it.
        let likeliest_clients_first = proxied.sorted_by_key(|(journey, _)| {
            let source = &journey.probe.source;
            (
                !source.requested,
                proxies::of_client(journey).is_none(),
                source.kind != SourceKind::Pod,
                journey.probe.aim.is_frontend(),
            )
        });
        let calls = likeliest_clients_first
            .unique_by(|&(journey, server)| {
                (server, Some(&journey.probe.source).filter(|source| source.requested))
            })
            .take(MAX_CALLS);
        self.fetch_in_one_part(calls.flat_map(|(journey, server)| self.greetings(journey, server)).collect())
    }

    /// The direct one starts in the server's own namespace, and so needs an agent there.
    fn greetings(&self, journey: &Journey, server: SocketAddr) -> Vec<(Probe, HttpRequest)> {
        let probe = Probe {
            id: UNSENT,
            style: Style::Http,
            service_port: None,
            aim: Aim::Comparison,
            replaces: None,
            confirms: None,
            ..journey.probe.as_called()
        };
        let request = |is_direct: bool| {
            let url = Url {
                is_tls: false,
                host: server.ip().to_string(),
                port: server.port(),
                path: String::new(),
            };
            HttpRequest::bare(url, Purpose::Greeting { server, is_direct }, self.wait_timeout())
        };
        let direct = self.recording.owner(server.ip()).map(|owner| {
            let source = sources::pod_source(owner.name, owner.netns, server.ip().to_string());
            (Probe { source, to: server, ..probe.clone() }, request(true))
        });
        direct.into_iter().chain([(probe, request(false))]).collect()
    }
}
