//! Why a working DNS has no record for a client's name.

use super::upstream;
use crate::{
    dns::{lookup::Try, survey::Resolution},
    model::{DnsClient, Goal, Service, SourceKind},
    path::DnsStep,
};

pub enum Unknown<'a> {
    /// Nobody asked about this client, and the name is meant for others.
    NotForIt,
    /// Only a node was asked, and its pods may have a DNS that could not be found.
    PodsUntested,
    /// Such a Service has a record for each ready pod, and none of its own.
    EmptyHeadless(&'a Service),
    DanglingAlias(&'a str),
    /// The name exists, without a record of that type.
    NoRecords(&'a str),
    /// Services that the client may mean, and does not reach by that name.
    Elsewhere(&'a [Service]),
    /// The user named this Service as an object, and the client would need a longer name for it.
    NeedsNamespace(&'a Service),
    Nowhere,
}

pub fn check<'a>(step: &DnsStep<'a>, resolution: &'a Resolution) -> Option<Unknown<'a>> {
    let (survey, source, tries) = (step.survey, &resolution.client.source, &resolution.lookup.tries);
    let setup = survey.servers.setup;
    // A replica that denies a Service is at fault itself.
    let denies_service =
        resolution.name.record.is_none() && tries.iter().any(|each| survey.is_service_name(&each.name));
    let is_disputed = survey.checks.iter().any(|check| upstream::dispute(check).is_some());
    if is_disputed || !resolution.is_unknown || resolution.is_upstream_test || denies_service {
        return None;
    }
    let mut of_pods = survey
        .resolutions
        .iter()
        .filter(|other| other.name == resolution.name && other.client.source.kind == SourceKind::Pod);
    let may_be_for_pods = source.kind != SourceKind::Pod && of_pods.any(|other| !other.is_unknown);
    if !source.requested && (may_be_for_pods || step.resolves_elsewhere(resolution)) {
        return Some(Unknown::NotForIt);
    }
    let has_pods = step.whole.recording.host(&source.host).is_some_and(|host| !host.pods.is_empty());
    let is_for_pods = |client: &DnsClient| client.source.kind == SourceKind::Pod || client.is_stand_in();
    if !source.requested && has_pods && !setup.clients.iter().any(is_for_pods) {
        return Some(Unknown::PodsUntested);
    }
    let is_tried = |service: &&Service| tries.iter().any(|each| each.name == service.dns_name(&setup.domain));
    let headless = setup
        .namesakes
        .iter()
        .filter(is_tried)
        .find(|service| service.kind == "Headless" && service.lacks_endpoints());
    let existing = tries
        .iter()
        .find(|each| each.failure().is_none() && !each.is_nxdomain() && !survey.has_foreign_domain(each));
    Some(match (headless, tries.iter().find_map(Try::alias), existing) {
        (Some(service), ..) => Unknown::EmptyHeadless(service),
        (_, Some(alias), _) => Unknown::DanglingAlias(alias),
        (.., Some(attempt)) if resolution.name.record.is_some() || setup.namesakes.is_empty() => {
            Unknown::NoRecords(&attempt.name)
        }
        _ if !setup.namesakes.is_empty() && !setup.namesakes.iter().any(|each| is_tried(&each)) => {
            let is_traced = |each: &&Service| {
                step.whole.setup.subject.goal == Goal::Service
                    && step.whole.service().is_some_and(|traced| traced.full_name() == each.full_name())
            };
            let traced =
                setup.namesakes.iter().find(is_traced).filter(|traced| traced.name == resolution.name.name);
            traced.map_or(Unknown::Elsewhere(&setup.namesakes), Unknown::NeedsNamespace)
        }
        _ => Unknown::Nowhere,
    })
}
