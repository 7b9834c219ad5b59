//! What is known of the way behind a proxy in a pod, and what is not.

use itertools::Itertools as _;

use super::{Note, inconclusive};
use crate::{
    case::Case,
    journey::Journey,
    model::Style,
    path::proxies::{Application, application},
    words::list,
};

/// A real request that is answered settles all of these.
pub fn doubts(case: &Case) -> Vec<Note> {
    if case.recording.steps.sends_requests() {
        return Vec::new();
    }
    let unclear = |journey: &Journey, summary: String| {
        let from = crate::words::quote(&journey.probe.source.label());
        let next = format!(
            "nettrace request {} --from {from}",
            crate::words::quote(&format!("http://{}", journey.probe.to))
        );
        Note { probe: Some(journey.probe.id), ..Note::new(inconclusive::CODE, summary).next(next) }
    };
    let handshakes = || {
        case.journeys.iter().filter(|each| {
            matches!(each.probe.style, Style::Syn | Style::Connect) && each.question().is_none()
        })
    };
    let at_source = handshakes().find_map(|journey| {
        let redirect = journey.taken_at_source()?;
        let (who, proxy) = (journey.probe.source.label(), redirect.proxy_in_words(case.recording));
        Some(unclear(
            journey,
            format!(
                "The proxy on {proxy} of {who} answers for every address, and no probe could be sent past \
                 it."
            ),
        ))
    });
    let at_destination = handshakes().find_map(|journey| {
        let (redirect, state) = application(journey)?;
        let (inside, port) = (case.inside(journey.last_of_request()), redirect.called.port());
        let gap = match state {
            Application::OnLoopback => format!(
                "The application listens on port {port} only at loopback, which most meshes do not forward \
                 to."
            ),
            Application::Unknown => format!(
                "No listener of the application was found on port {port}, and the redirect's rule could not \
                 be read."
            ),
            Application::Listens | Application::Absent => return None,
        };
        Some(unclear(journey, format!("A proxy{inside} answered. {gap}")))
    });
    at_source.into_iter().chain(at_destination).collect()
}

pub fn notes(case: &Case) -> Vec<Note> {
    let recording = case.recording;
    let sent =
        case.journeys.iter().filter(|each| each.probe.style != Style::Http && each.question().is_none());
    let sources = sent.map(|each| &each.probe.source).unique();
    let clients = sources
        .filter(|source| recording.steps.as_proxy.contains_key(&(source.host.clone(), source.netns)))
        .collect_vec();
    let servers =
        case.journeys.iter().filter_map(application).filter(|(_, state)| *state == Application::Listens);
    let servers =
        servers.filter_map(|(redirect, _)| case.pod_at(redirect.node, redirect.netns)).collect_vec();
    let limit = if recording.steps.sends_requests() {
        ""
    } else {
        " To test the mesh's own routes, policies and certificates, use `nettrace request URL`."
    };
    let of_clients = (!clients.is_empty()).then(|| {
        let who = list(clients.iter().map(|source| source.label()));
        format!(
            "A proxy takes the connections of {who}, so the probes were sent with that proxy's user and \
             mark, to get past it.{limit}"
        )
    });
    let of_servers = (!servers.is_empty()).then(|| {
        format!(
            "A proxy takes the connections to {}. The application behind it is listening.{limit}",
            list(servers)
        )
    });
    of_clients.into_iter().chain(of_servers).map(|summary| Note::new("mesh", summary)).collect()
}
