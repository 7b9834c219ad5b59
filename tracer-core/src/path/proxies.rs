//! What stands behind a proxy in a pod.

use itertools::Itertools as _;

use super::Trace;
use crate::{
    journey::{Journey, redirects::Redirect},
    model::{ProbeId, Protocol, Purpose},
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
pub fn application<'a>(journey: &'a Journey<'a>) -> Option<(Redirect<'a>, Application)> {
    let (recording, redirect) = (journey.recording, journey.taken_at_destination()?);
    let Some(listeners) = recording.listeners(redirect.node, redirect.netns) else {
        return Some((redirect, Application::Unknown));
    };
    let mut on_port = listeners
        .iter()
        .filter(|each| each.protocol == Protocol::Tcp && each.address.port() == redirect.called.port());
    let state = match redirect.rule(recording) {
        _ if listeners.iter().any(|each| each.takes(Protocol::Tcp, redirect.called)) => Application::Listens,
        Some((_, false)) => return None,
        _ if on_port.any(|each| each.address.ip().is_loopback()) => Application::OnLoopback,
        Some((_, true)) => Application::Absent,
        None => Application::Unknown,
    };
    Some((redirect, state))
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
        .filter(|each| answered.contains(&(&each.probe.source, each.probe.to)) && each.is_egress())
        .map(|each| each.probe.id)
        .collect()
}
