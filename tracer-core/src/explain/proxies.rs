//! What was tested behind a proxy in a pod.

use itertools::Itertools as _;

use super::Note;
use crate::{
    case::Case,
    model::Style,
    path::proxies::{Application, application},
    words::list,
};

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
