//! The steps that follow a handshake: an Ingress's route, real requests, and the API server's own calls.

use std::net::SocketAddr;

use super::TracePart;
use crate::{
    case::Case,
    journey::Journey,
    model::{ApiCaller, BackendState, Expected, HttpRequest, HttpResult, ProbeId, Purpose, Routing},
    recording::{Role, StepRecord},
};

#[derive(Clone, Copy)]
pub struct LaterSteps<'a> {
    pub whole: &'a Case<'a>,
    pub parts: &'a [TracePart<'a>],
    /// The packets have shown a fault already.
    pub has_cause: bool,
}

/// One real request.
#[derive(Clone, Copy)]
pub struct Fetch<'a> {
    pub case: &'a Case<'a>,
    pub journey: &'a Journey<'a>,
    pub request: &'a HttpRequest,
    pub result: &'a HttpResult,
}

pub fn fetches<'a>(parts: &'a [TracePart<'a>]) -> impl Iterator<Item = Fetch<'a>> + Clone {
    let cases = parts.iter().map(|part| &part.case).filter(|case| case.recording.role() == Some(&Role::Http));
    cases.flat_map(|case| {
        case.journeys.iter().filter_map(move |journey| {
            let (steps, id) = (&case.recording.steps, &journey.probe.id);
            Some(Fetch { case, journey, request: steps.requests.get(id)?, result: steps.results.get(id)? })
        })
    })
}

impl<'a> LaterSteps<'a> {
    pub fn record(&self) -> &'a StepRecord {
        &self.whole.recording.steps
    }

    /// The client's requests and those to its backends, without their repeats.
    pub fn fetches(&self) -> impl Iterator<Item = Fetch<'a>> + Clone + use<'a> {
        fetches(self.parts).filter(|each| matches!(each.request.purpose, Purpose::Front | Purpose::Backend))
    }

    /// Each with the webhook or `APIService` that it was made for.
    pub fn certificate_checks(&self) -> impl Iterator<Item = (Fetch<'a>, &'a ApiCaller)> + use<'a> {
        let plane = self.record().control_plane.as_ref();
        fetches(self.parts).filter_map(move |fetch| {
            let Purpose::Certificate { caller } = fetch.request.purpose else { return None };
            Some((fetch, plane?.callers.get(caller)?))
        })
    }

    /// With the segment size of each.
    pub fn repeats(&self, id: ProbeId) -> Vec<(Option<u32>, Fetch<'a>)> {
        let own = fetches(self.parts).filter_map(|each| match each.request.purpose {
            Purpose::Repeat { of, mss } if of == id => Some((mss, each)),
            _ => None,
        });
        own.collect()
    }

    /// Whether a real packet for or from this server was seen to be dropped.
    pub fn has_seen_drop(&self, server: SocketAddr) -> bool {
        let seen = self.parts.iter().filter(|part| part.case.recording.role() == Some(&Role::Seen));
        let mut hops = seen.flat_map(|part| &part.case.journeys).flat_map(|journey| &journey.hops);
        hops.any(|hop| [hop.packet.flow.source, hop.packet.flow.destination].contains(&server))
    }

    /// A route matches, and no pod of its controller is on a traced node.
    pub fn lacks_controller(&self) -> bool {
        self.record().routing.as_ref().is_some_and(|routing| {
            !routing.controller.iter().any(|(_, node)| self.whole.recording.is_live(node))
        })
    }

    /// Every real request has been served, and none was drawn from several backends. That outweighs our reading of a route.
    fn is_served_anyway(&self, routing: &Routing) -> bool {
        let mut fronts = self.fetches().filter(Fetch::is_front).peekable();
        routing.backends.len() <= 1
            && fronts.peek().is_some()
            && fronts.all(|each| each.result.status.is_some_and(|status| (200..300).contains(&status)))
    }

    pub fn has_broken_route(&self) -> bool {
        self.record().routing.as_ref().filter(|routing| !self.is_served_anyway(routing)).is_some_and(
            |routing| {
                let is_missing = |state: &BackendState| {
                    matches!(state, BackendState::NoService(_) | BackendState::NoPort(_))
                };
                routing.backends.iter().any(|each| is_missing(&each.state))
                    || routing.rules.iter().all(|rule| rule.refusal.is_some())
            },
        )
    }
}

impl<'a> Fetch<'a> {
    pub fn is_front(&self) -> bool {
        self.request.purpose == Purpose::Front
    }

    /// The controller may speak otherwise to it than we do, and may rewrite the path.
    pub fn is_behind_controller(&self) -> bool {
        !self.is_front() && self.case.recording.steps.routing.is_some()
    }

    pub fn expected(&self) -> Option<&'a Expected> {
        self.case.recording.steps.call.as_ref()?.expected.as_ref()
    }

    pub fn is_ok(&self) -> bool {
        let is_admitted = |status: u16| {
            self.expected().is_some_and(|expected| expected.admits(status))
                || ((self.is_behind_controller() || self.request.lacks_secrets) && status < 500)
        };
        self.result.status.is_some_and(is_admitted)
            && (self.result.failure.is_none() || self.result.is_stream())
    }

    /// After any Service's translation, and before any proxy's in a pod.
    pub fn server(&self) -> SocketAddr {
        self.journey.seen_redirect().map_or(self.journey.destination(), |redirect| redirect.called)
    }

    /// "pod jira-0 (10.0.0.5:80)", or the address.
    pub fn server_in_words(&self) -> String {
        let server = self.server();
        match self.case.pod_name(server.ip()) {
            Some(pod) => format!("pod {pod} ({server})"),
            None => self.case.named(server),
        }
    }

    pub fn node(&self) -> Option<&'a str> {
        self.case.node_of(self.server().ip())
    }

    /// "503", or what went wrong.
    pub fn outcome(&self) -> String {
        let result = self.result;
        match (result.status, &result.failure) {
            (Some(status), Some((_, failure))) if !result.is_stream() => {
                format!("{status}, and after {} bytes: {failure}", result.bytes)
            }
            (Some(status), _) => status.to_string(),
            (None, failure) => failure.as_ref().map_or(String::new(), |(_, failure)| failure.to_string()),
        }
    }

    /// One line of evidence.
    pub fn describe(&self) -> String {
        format!(
            "{} asked {}: {}",
            self.journey.probe.source.label(),
            self.case.named(self.server()),
            self.outcome()
        )
    }
}
