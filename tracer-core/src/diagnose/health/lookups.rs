//! What keeps the lookups from showing that a name works.

use std::collections::HashSet;

use crate::{
    case::Case,
    dns::{
        exchange::Reply,
        lookup::LookupOutcome,
        survey::{CONTROL_NAME, Resolution, Survey},
    },
    journey::Journey,
    model::{CLUSTER_DNS_NAME, Goal, ProbeId, Rcode, Service, Source, SourceKind},
    path::{Trace, TracePart},
};

pub enum LookupGap<'a> {
    Unfinished(&'a Resolution<'a>),
    /// The client got this reply for that name, and no server gave it when it was asked directly.
    FailedOnce {
        resolution: &'a Resolution<'a>,
        name: &'a str,
        reply: Reply<'a>,
    },
    /// The client found no record, though a server has one.
    Missed(&'a Resolution<'a>),
    /// The client's name leads somewhere else than to the Service that was traced.
    MeansAnother(&'a Resolution<'a>, &'a Service),
    UnknownResolver(&'a Source, &'a str),
    /// Policies keep every pod that was tried from resolving it.
    NoClientResolves,
    NoAddressToCall,
    /// A server gave this error for a probe's own name.
    ErrorForProbe(&'a Journey<'a>, Reply<'a>),
}

/// `excused` are the queries whose failure is by design or is no fault.
pub fn of_step<'a>(trace: &'a Trace<'a>, excused: &HashSet<ProbeId>) -> Option<LookupGap<'a>> {
    let whole = &trace.whole.case;
    let is_to_be_called = matches!(whole.setup.subject.goal, Goal::Name { port: Some(_), .. });
    let has_no_address = is_to_be_called && trace.steps.iter().all(TracePart::is_dns_step);
    let of_survey = trace.survey.as_deref().and_then(|survey| of_survey(whole, survey, excused));
    of_survey.or(has_no_address.then_some(LookupGap::NoAddressToCall))
}

fn of_survey<'a>(
    whole: &Case<'a>,
    survey: &'a Survey<'a>,
    excused: &HashSet<ProbeId>,
) -> Option<LookupGap<'a>> {
    let asked = || survey.resolutions.iter().filter(|each| !each.is_upstream_test);
    if let Some(gap) =
        asked().filter(|each| !is_excused(each, excused)).find_map(|each| unexplained(survey, each))
    {
        return Some(gap);
    }
    if let Some(service) = whole.service() {
        return asked()
            .find(|each| means_another(each, service))
            .map(|each| LookupGap::MeansAnother(each, service));
    }
    let setup = survey.servers.setup;
    if let Some((source, why)) =
        setup.unknown.iter().find(|(source, _)| source.requested || setup.clients.is_empty())
    {
        return Some(LookupGap::UnknownResolver(source, why));
    }
    let has_pods = asked().any(|each| each.client.source.kind == SourceKind::Pod);
    let mut clients = asked().filter(|each| {
        !has_pods || each.client.source.kind == SourceKind::Pod || each.client.source.requested
    });
    (!clients.any(|each| each.lookup.is_resolved())).then_some(LookupGap::NoClientResolves)
}

fn is_excused(resolution: &Resolution, excused: &HashSet<ProbeId>) -> bool {
    let mut failed = resolution
        .lookup
        .exchanges()
        .filter(|each| each.reply.has_failed() || resolution.is_unknown)
        .peekable();
    failed.peek().is_some() && failed.all(|each| each.probe.is_some_and(|id| excused.contains(&id)))
}

fn unexplained<'a>(survey: &Survey, resolution: &'a Resolution<'a>) -> Option<LookupGap<'a>> {
    let lookup = &resolution.lookup;
    let mut tries =
        lookup.tries.iter().filter(|attempt| !lookup.is_resolved() || !survey.has_foreign_domain(attempt));
    match (lookup.outcome, tries.find_map(|attempt| Some((&attempt.name, attempt.failure()?)))) {
        (LookupOutcome::Unfinished, _) => Some(LookupGap::Unfinished(resolution)),
        (_, Some((name, reply))) => Some(LookupGap::FailedOnce { resolution, name, reply }),
        (LookupOutcome::Resolved, None) => None,
        (_, None) => Some(LookupGap::Missed(resolution)),
    }
}

fn means_another(resolution: &Resolution, service: &Service) -> bool {
    let is_its_own = |address| {
        service.has_address(address) || service.endpoints().any(|each| each.address.ip() == address)
    };
    resolution.lookup.is_resolved()
        && resolution.name.name != CONTROL_NAME
        && service.external_name.is_none()
        && !service.ports.is_empty()
        && !resolution.lookup.addresses().any(is_its_own)
}

/// A probe's own name does not exist, so a sound server says NXDOMAIN. One for other zones may refuse it.
pub fn error_for_probe<'a>(case: &'a Case<'a>) -> Option<LookupGap<'a>> {
    let dns = &case.recording.dns;
    let is_asked_by_name =
        dns.setup.as_ref().is_some_and(|setup| setup.outside_name.is_some() && !setup.clients.is_empty());
    if is_asked_by_name || matches!(case.setup.subject.goal, Goal::Name { port: None, .. }) {
        return None;
    }
    let is_clusters = case.service().is_some_and(|service| service.name == CLUSTER_DNS_NAME);
    case.journeys.iter().filter(|each| !dns.questions.contains_key(&each.probe.id)).find_map(|journey| {
        let reply = journey.dns_reply().filter(|_| journey.answered_on_the_way().is_none())?;
        let is_odd = reply.is_error() && (is_clusters || reply.code() != Some(Rcode::REFUSED));
        is_odd.then_some(LookupGap::ErrorForProbe(journey, reply))
    })
}
