//! What lies behind a handshake, and was not shown to work.

use super::GapKind;
use crate::{
    case::Case,
    journey::{Journey, redirects::Redirect},
    model::{BackendState, Expected, Purpose},
    path::{Fetch, LaterSteps, Trace, fetches, proxies},
};

/// What the real connections' answers leave open.
pub fn of_answers<'a>(steps: &LaterSteps<'a>) -> Option<GapKind<'a>> {
    let is_unanswered =
        steps.record().sends_requests() && !steps.fetches().any(|fetch| fetch.is_front() && fetch.is_ok());
    let unchecked = || steps.certificate_checks().find(|(fetch, _)| fetch.result.failure.is_some());
    let refused = steps.fetches().find_map(|fetch| refused_behind_route(steps, fetch));
    refused
        .or(is_unanswered.then_some(GapKind::NoRequestAnswered))
        .or_else(|| unchecked().map(|(fetch, _)| GapKind::CertificateUnchecked(fetch)))
}

/// A 4xx behind a controller proves nothing, unless the user expects it.
fn refused_behind_route<'a>(steps: &LaterSteps<'a>, fetch: Fetch<'a>) -> Option<GapKind<'a>> {
    let routing = steps.record().routing.as_ref().filter(|_| fetch.is_front())?;
    let status = fetch
        .result
        .status
        .filter(|status| (400..500).contains(status) && fetch.expected().is_some_and(Expected::is_default))?;
    let alike =
        steps.fetches().filter(|each| !each.is_front() && each.result.status == Some(status)).collect();
    Some(GapKind::RefusedBehindRoute { fetch, routing, status, alike })
}

pub fn left_out<'a>(steps: &LaterSteps<'a>) -> Vec<GapKind<'a>> {
    let record = steps.record();
    let proxy =
        record.call.as_ref().filter(|_| !record.sends_requests()).and_then(|call| call.proxy.as_ref());
    let mut kinds = Vec::from_iter(proxy.map(GapKind::BeyondForwardProxy));
    if let Some(routing) = &record.routing {
        kinds.extend(steps.lacks_controller().then_some(GapKind::ControllerUntraced(routing)));
        kinds.extend(routing.backends.iter().filter_map(|backend| match &backend.state {
            BackendState::Untested(why) => Some(GapKind::BackendUntested(backend, why)),
            _ => None,
        }));
    }
    kinds.extend(record.untested.iter().map(|why| GapKind::LeftOut(why)));
    kinds
}

/// The first proxy in a pod that neither a request, a greeting nor its own real connections show to work.
pub fn skipped_proxy<'a>(trace: &Trace, case: &'a Case<'a>) -> Option<GapKind<'a>> {
    if case.recording.steps.sends_requests() {
        return None;
    }
    let mut skipped =
        case.journeys.iter().flat_map(|journey| proxies::skipped(journey).map(move |proxy| (journey, proxy)));
    let (journey, proxy) = skipped.find(|(journey, proxy)| {
        !proxies::has_real_connections(case.recording, proxy) && !was_greeted(trace, journey, proxy)
    })?;
    Some(GapKind::ProxySkipped(journey, proxy))
}

/// Whether the server's first bytes came through that proxy.
fn was_greeted(trace: &Trace, journey: &Journey, proxy: &Redirect) -> bool {
    fetches(&trace.steps).any(|fetch| {
        fetch.request.purpose == Purpose::Greeting { server: proxy.called, is_direct: false }
            && fetch.result.bytes > 0
            && (!proxy.is_outbound || fetch.journey.probe.source == journey.probe.source)
    })
}
