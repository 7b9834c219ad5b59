//! The steps that follow a handshake: TLS, HTTP, a controller's own connections, and the API server's.

use std::sync::LazyLock;

use itertools::Itertools as _;

use super::{ClientRequest, RequestStep, StepKind, StepOutcome};
use crate::{
    diagnose::application::api_server::has_connected,
    explain::Diagnosis,
    journey::real_connections,
    model::{BackendState, Dial, DialEnd, HttpStage, Purpose, Source},
    path::{Fetch, TracePart},
    recording::{Recording, Role},
    words::{count, list},
};

const fn outcome(is_ok: bool) -> StepOutcome {
    if is_ok { StepOutcome::Ok } else { StepOutcome::Failed }
}

pub fn http_steps<'a>(fetch: Option<&Fetch<'a>>, is_tls: bool) -> Vec<RequestStep<'a>> {
    let result = fetch.map(|fetch| fetch.result);
    let step = |kind: StepKind<'a>, stages: &[HttpStage], judge: &dyn Fn(&Fetch) -> (bool, String)| {
        let time = result.and_then(|result| result.time(stages));
        let (outcome, detail) = fetch
            .filter(|_| time.is_some())
            .map(judge)
            .map_or((StepOutcome::NotTried, String::new()), |(is_ok, detail)| (outcome(is_ok), detail));
        RequestStep {
            kind,
            outcome,
            detail,
            probes: fetch.iter().map(|fetch| fetch.journey.probe.id).collect(),
            time,
        }
    };
    let passed = |fetch: &Fetch, stage: HttpStage, detail: Option<String>| match &fetch.result.failure {
        Some((failed, failure)) if *failed == stage => (false, failure.to_string()),
        _ => (true, detail.unwrap_or_default()),
    };
    let has_tunnel = is_tls && fetch.is_some_and(|fetch| fetch.request.is_proxied);
    let tunnel = has_tunnel.then(|| {
        step(StepKind::Proxy, &[HttpStage::Tunnel], &|fetch| {
            passed(fetch, HttpStage::Tunnel, Some(format!("CONNECT {}", fetch.request.url.host_and_port())))
        })
    });
    let tls = is_tls.then(|| {
        step(StepKind::Tls(result), &[HttpStage::Tls], &|fetch| {
            let unchecked = if fetch.request.checks_certificate { "" } else { ", certificate not checked" };
            passed(
                fetch,
                HttpStage::Tls,
                fetch.result.tls_version.as_ref().map(|version| format!("{version}{unchecked}")),
            )
        })
    });
    let http = step(StepKind::Http(result), &[HttpStage::Response, HttpStage::Body], &|fetch| {
        let result = fetch.result;
        let more = result.http_version.as_ref().filter(|_| result.failure.is_none() || result.is_stream());
        (
            fetch.is_ok(),
            format!(
                "{}{}",
                fetch.outcome(),
                more.map_or(String::new(), |version| format!(", {version}, {} bytes", result.bytes))
            ),
        )
    });
    let ends_with_tls =
        fetch.is_some_and(|fetch| matches!(fetch.request.purpose, Purpose::Certificate { .. }));
    tunnel.into_iter().chain(tls).chain((!ends_with_tls).then_some(http)).collect()
}

pub fn controller_step<'a>(diagnosis: &Diagnosis) -> Option<RequestStep<'a>> {
    let recording = diagnosis.case().recording;
    let routing = recording.steps.routing.as_ref()?;
    let parts = diagnosis
        .trace
        .steps
        .iter()
        .filter(|part| matches!(part.case.recording.role(), Some(Role::Backend(_))));
    let calls = parts.clone().flat_map(TracePart::calls).collect_vec();
    let endpoints = || calls.iter().map(|each| each.probe.to).unique();
    let failed = calls.iter().filter(|each| each.has_failed()).map(|each| each.probe.to).unique().count();
    let is_broken = parts
        .clone()
        .filter_map(|part| part.case.recording.part.as_ref())
        .any(|part| diagnosis.findings.iter().any(|finding| finding.parts.contains(&part.index)))
        || routing
            .backends
            .iter()
            .any(|each| matches!(each.state, BackendState::NoService(_) | BackendState::NoPort(_)));
    let route = format!(
        "{} -> {}",
        list(routing.rules.iter().map(|rule| &rule.object)),
        list(routing.backends.iter().map(|each| format!("{}:{}", each.backend.service, each.backend.port)))
    );
    let reached = (!calls.is_empty()).then(|| {
        format!("{} of {} reached", endpoints().count() - failed, count(endpoints().count(), "endpoint"))
    });

    let senders = calls.iter().map(|each| each.hops[0].packet.flow.source.ip()).collect_vec();
    let real = real_connections::all(recording);
    let real = real
        .iter()
        .filter(|each| {
            each.is_from(|client| senders.contains(&client)) && endpoints().any(|to| each.is_to(to))
        })
        .collect_vec();
    let answered = real.iter().filter(|each| each.is_answered).count();
    let own =
        (!real.is_empty()).then(|| format!("its own connections: {answered} of {} answered", real.len()));
    Some(RequestStep {
        kind: StepKind::Proxy,
        outcome: if calls.is_empty() && !is_broken {
            StepOutcome::NotTried
        } else {
            outcome(failed == 0 && !is_broken)
        },
        detail: [route].into_iter().chain(reached).chain(own).join("; "),
        probes: calls.iter().map(|each| each.probe.id).collect(),
        time: None,
    })
}

pub fn dial_request<'a>(recording: &Recording, dial: &Dial) -> ClientRequest<'a> {
    static API_SERVER: LazyLock<Source> =
        LazyLock::new(|| Source::api_server(String::new(), crate::model::NetnsId::default()));
    let is_ok = has_connected(recording, dial);
    let (outcome, detail) = match &dial.end {
        DialEnd::NotMade(why) => (StepOutcome::NotTried, why.as_str()),
        _ if is_ok => (StepOutcome::Ok, "through its proxy subresource"),
        DialEnd::Rejected(why) => (StepOutcome::NotTried, why.as_str()),
        DialEnd::Failed(error) => (StepOutcome::Failed, error.as_str()),
        DialEnd::TimedOut | DialEnd::Answered => (StepOutcome::Failed, "no answer"),
    };
    let step = RequestStep {
        kind: StepKind::Connect(None),
        outcome,
        detail: detail.to_owned(),
        probes: Vec::new(),
        time: None,
    };
    ClientRequest { source: &API_SERVER, to: dial.to.to_string(), steps: vec![step], is_clients: true }
}
