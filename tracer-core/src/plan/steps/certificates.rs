//! The TLS handshake that the API server makes with a webhook or an aggregated API: by the Service's name, and with
//! the authorities of the object that registers it. No request follows.

use itertools::Itertools as _;

use super::Planner;
use crate::{
    model::{
        Aim, ApiCaller, Endpoint, HttpRequest, Probe, Protocol, Purpose, Service, Source, SourceKind, Style,
        Url,
    },
    plan::{Action, UNSENT, sources},
};

const MAX_HANDSHAKES: usize = 16;

impl Planner<'_> {
    pub(super) fn check_certificates(&self) -> Vec<Action> {
        let (Some(plane), Some(service)) = (&self.recording.steps.control_plane, &self.setup.subject.service)
        else {
            return Vec::new();
        };
        if self.has_cause() {
            return Vec::new();
        }
        // One object often registers many webhooks at one server.
        let callers = plane.callers.iter().enumerate().filter(|(_, caller)| !caller.skips_verification);
        let callers = callers.unique_by(|(_, caller)| (caller.port, &caller.authorities));
        let handshakes = callers.flat_map(|(index, caller)| self.handshakes(service, index, caller));
        self.fetch_in_one_part(handshakes.take(MAX_HANDSHAKES).collect())
    }

    /// One with each pod, since each may have loaded another certificate.
    fn handshakes(&self, service: &Service, index: usize, caller: &ApiCaller) -> Vec<(Probe, HttpRequest)> {
        let host = format!("{}.{}.svc", service.name, service.namespace);
        let url = Url { is_tls: true, host, port: caller.port, path: String::new() };
        let mut request = HttpRequest::bare(url, Purpose::Certificate { caller: index }, self.wait_timeout());
        request.private.authorities.clone_from(&caller.authorities);

        let ports =
            service.ports.iter().filter(|port| (port.protocol, port.port) == (Protocol::Tcp, caller.port));
        let endpoints = ports.flat_map(|port| port.serving().map(move |endpoint| (port, endpoint)));
        let handshakes = endpoints.filter_map(|(port, endpoint)| {
            let probe = Probe {
                id: UNSENT,
                source: self.nearest_source(endpoint)?,
                to: endpoint.address,
                protocol: Protocol::Tcp,
                style: Style::Http,
                aim: Aim::Endpoint,
                service_port: Some(port.index),
                replaces: None,
                confirms: None,
                part: None,
                source_port: None,
            };
            Some((probe, request.clone()))
        });
        handshakes.collect()
    }

    /// The API server's own machine, or else the pod's node, which no policy keeps out, or else any node.
    fn nearest_source(&self, endpoint: &Endpoint) -> Option<Source> {
        let api_server = self.setup.sources.iter().find(|source| source.kind == SourceKind::ApiServer);
        api_server.cloned().or_else(|| {
            let nodes = self.recording.known_hosts().filter(|(name, _)| self.recording.is_live(name));
            let (name, host) = nodes.min_by_key(|(name, _)| endpoint.node.as_deref() != Some(name))?;
            Some(sources::node(name, host, false))
        })
    }
}
