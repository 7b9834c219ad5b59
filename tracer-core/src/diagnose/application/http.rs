//! The packets get through, and the server answers with an error, answers nothing, or breaks off.

use std::hash::Hash;

use itertools::Itertools as _;

use crate::{
    diagnose::{Certainty, Standing, owners},
    model::{Expected, HttpFailure, HttpStage, Log, SourceKind},
    path::{Fetch, LaterSteps},
};

#[derive(Clone, Copy, Hash)]
pub enum Failure<'a> {
    Status(u16),
    /// A gateway's error, from a controller whose own connections could not be tested.
    BehindUntracedController(u16),
    Hangs(HttpStage),
    BreaksOff(&'a str),
    /// A forward proxy does not open the tunnel.
    NoTunnel(&'a HttpFailure),
    /// It may speak another protocol to its controller, such as gRPC or a mesh's TLS.
    OtherProtocol,
    Unacknowledged,
    /// The body began so late that its silence shows nothing.
    OutOfTime,
    NotSent(&'a str),
}

pub fn check<'a>(steps: &LaterSteps, fetch: &Fetch<'a>) -> Option<Failure<'a>> {
    let result = fetch.result;
    // A controller may rewrite the path, so a backend's lesser error counts only if the client gets it too.
    let is_passed_on = |status: u16| {
        steps.fetches().any(|front| front.is_front() && !front.is_ok() && front.result.status == Some(status))
    };
    let is_served = |each: &Fetch| match each.result.status {
        Some(401 | 403) => each.request.lacks_secrets,
        status => status.is_some_and(|status| status < 400),
    };
    let is_unrouted = |status: u16| {
        status == 404
            && fetch.expected().is_some_and(Expected::is_default)
            && steps.record().routing.is_some()
    };
    Some(match (result.status, &result.failure) {
        (Some(status), _) if is_replica(fetch) => {
            let is_odd = (status == 404 || status >= 500)
                && steps.fetches().any(|other| is_replica(&other) && is_served(&other));
            is_odd.then_some(Failure::Status(status))?
        }
        _ if is_replica(fetch) || may_want_secrets(steps, fetch) => return None,
        (Some(status), _) if fetch.is_front() && is_unrouted(status) && is_served_directly(steps) => {
            Failure::Status(status)
        }
        (Some(status), _) if fetch.is_behind_controller() && is_passed_on(status) => Failure::Status(status),
        _ if fetch.is_ok() => return None,
        (_, Some((_, HttpFailure::NotSent(why)))) => Failure::NotSent(why),
        // Their packets explain these.
        (_, Some((HttpStage::Connect, _))) => return None,
        (_, Some((_, HttpFailure::TimedOut))) if steps.has_seen_drop(fetch.server()) || steps.has_cause => {
            return None;
        }
        (Some(status), _) if !fetch.expected()?.admits(status) => match status {
            502..=504 if fetch.is_front() && steps.lacks_controller() => {
                Failure::BehindUntracedController(status)
            }
            _ => Failure::Status(status),
        },
        (_, Some((_, HttpFailure::TimedOut))) if !result.is_acknowledged => Failure::Unacknowledged,
        (_, Some((HttpStage::Tunnel, failure))) => Failure::NoTunnel(failure),
        (_, Some((HttpStage::Body, HttpFailure::TimedOut)))
            if result.time(&[HttpStage::Body]) < Some(fetch.request.wait / 2) =>
        {
            Failure::OutOfTime
        }
        (_, Some((stage, HttpFailure::TimedOut))) => Failure::Hangs(*stage),
        (None, Some(_)) if fetch.is_behind_controller() => Failure::OtherProtocol,
        (_, Some((_, HttpFailure::Error(error)))) => Failure::BreaksOff(error),
        _ => return None,
    })
}

/// Whether a backend may have answered so only because it got no query and no headers. A 5xx or no answer still
/// counts if the client's request fails too, or if another pod of that Service answers the same request.
fn may_want_secrets(steps: &LaterSteps, fetch: &Fetch) -> bool {
    let is_answered = |each: &Fetch| each.result.status.is_some_and(|status| status < 500);
    let client_fails = steps.fetches().any(|each| each.is_front() && !each.is_ok() && !is_answered(&each));
    let sibling_answers = steps.fetches().any(|each| {
        each.request.lacks_secrets && each.journey.probe.part == fetch.journey.probe.part && each.is_ok()
    });
    let was_read = fetch.result.time(&[HttpStage::Response]).is_some();
    let is_confirmed = !is_answered(fetch) && (client_fails || sibling_answers);
    fetch.request.lacks_secrets && was_read && !is_confirmed
}

/// Whether an Ingress controller has answered it.
pub fn is_controller(steps: &LaterSteps, fetch: &Fetch) -> bool {
    let has_route = fetch.is_front() && steps.record().routing.is_some();
    (has_route || is_replica(fetch)) && fetch.journey.taken_at_source().is_none()
}

/// Whether whoever answered has logged an error for this very request.
pub fn has_logged_reason(steps: &LaterSteps, fetch: &Fetch) -> bool {
    let log = owners::of_request(steps, fetch).and_then(|topic| steps.whole.recording.log(&topic));
    log.is_some_and(Log::explains_our_call)
}

/// Whether it was put to one of the controller's own pods.
pub fn is_replica(fetch: &Fetch) -> bool {
    let mut pods = fetch.case.recording.steps.routing.iter().flat_map(|routing| &routing.controller);
    fetch.journey.probe.source.kind == SourceKind::Pod
        && !fetch.is_front()
        && fetch
            .case
            .cluster()
            .pod_with(fetch.server().ip())
            .is_some_and(|own| pods.any(|(name, _)| *name == own.full_name()))
}

/// Whether each backend that was asked serves the client's very request.
pub fn is_served_directly(steps: &LaterSteps) -> bool {
    let backends = steps.fetches().filter(|each| !each.is_front() && !is_replica(each)).collect_vec();
    !backends.is_empty()
        && backends
            .iter()
            .all(|each| !each.request.lacks_secrets && each.result.status.is_some_and(|status| status < 400))
}

impl Failure<'_> {
    /// A request shows what a server does. Only the server's log can say why.
    pub const fn standing(self, has_logged_reason: bool) -> Standing {
        match self {
            Self::Status(_) | Self::Hangs(_) | Self::BreaksOff(_) | Self::NoTunnel(_) => {
                Standing::Fault(if has_logged_reason { Certainty::Proven } else { Certainty::Located })
            }
            Self::OtherProtocol => Standing::Intended,
            Self::BehindUntracedController(_) | Self::Unacknowledged | Self::OutOfTime | Self::NotSent(_) => {
                Standing::Unclear
            }
        }
    }
}
