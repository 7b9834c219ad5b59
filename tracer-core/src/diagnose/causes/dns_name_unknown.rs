//! DNS works, and has no record under any name that the client tries.

use itertools::Itertools as _;

use super::{Cause, CauseRule, Hypothesis, Note, Of};
use crate::{
    diagnose::{
        dns_step::{Conclusion, ConclusionKind, DnsStep},
        inconclusive,
    },
    dns::{lookup::Try, survey::Resolution},
    model::{DnsClient, Goal, Service, SourceKind},
    words::list,
};

pub const RULE: CauseRule = CauseRule::of_names(Of(Cause::DnsNameUnknown), |step| {
    let conclude = |resolution: &Resolution| {
        let kind = detect(step, resolution)?.describe(step, resolution);
        Some(Conclusion::new(kind, resolution.lookup.exchanges()))
    };
    step.survey.resolutions.iter().filter_map(conclude).collect()
});

enum Unknown<'r> {
    /// Nobody asked about this client, and the name is meant for others.
    NotForIt,
    /// Only a node was asked, and its pods may have a DNS that could not be found.
    PodsUntested,
    /// Such a Service has a record for each ready pod, and none of its own.
    EmptyHeadless(&'r Service),
    DanglingAlias(&'r str),
    /// The name exists, without a record of that type.
    NoRecords(&'r str),
    /// Services that the client may mean, and does not reach by that name.
    Elsewhere(&'r [Service]),
    /// The user named this Service as an object, and the client would need a longer name for it.
    NeedsNamespace(&'r Service),
    Nowhere,
}

fn detect<'r>(step: &DnsStep<'_, 'r>, resolution: &'r Resolution) -> Option<Unknown<'r>> {
    let (survey, source, tries) = (step.survey, &resolution.client.source, &resolution.lookup.tries);
    let setup = survey.servers.setup;
    // A replica that denies a Service is at fault itself.
    let denies_service =
        resolution.name.record.is_none() && tries.iter().any(|each| survey.is_service_name(&each.name));
    let is_disputed = survey.checks.iter().any(|check| super::dns_upstreams_differ::detect(check).is_some());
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

fn begins_with_a_pod(step: &DnsStep, name: &str) -> bool {
    name.split_once('.').is_some_and(|(host, _)| step.whole.cluster().pods.iter().any(|pod| pod.name == host))
}

impl Unknown<'_> {
    fn describe(&self, step: &DnsStep, resolution: &Resolution) -> ConclusionKind {
        let (name, source, setup) =
            (&resolution.name.name, &resolution.client.source, step.survey.servers.setup);
        let wanted = resolution.name.record.map_or("address".to_owned(), |record| format!("{record} record"));
        let (why, advice) = match *self {
            Self::NotForIt => {
                let who = if source.kind == SourceKind::Pod {
                    "Pods in some namespaces"
                } else {
                    "The nodes themselves"
                };
                return ConclusionKind::NoFault(Note::new(
                    "dns-name-unknown",
                    format!("{who} do not know the name {name}. --from tests one client."),
                ));
            }
            Self::NeedsNamespace(service) => {
                let summary = format!(
                    "The bare name {name} works only in the namespace {namespace}. {} has to call it \
                     {name}.{namespace}.",
                    source.short_label(),
                    namespace = service.namespace
                );
                return ConclusionKind::NoFault(Note::new("dns-name-unknown", summary));
            }
            Self::PodsUntested => {
                let summary = format!(
                    "The nodes themselves do not know the name {name}. Pods may know it, but there was no \
                     pod to test from."
                );
                let next = format!("{} --from pod/NAMESPACE/NAME", step.whole.setup.command);
                return ConclusionKind::Unclear(Note::new(inconclusive::CODE, summary).next(next));
            }
            Self::EmptyHeadless(service) => (
                format!(
                    " Service {} is headless, and has no ready pod to give an address for.",
                    service.full_name()
                ),
                format!(
                    "Get one of its pods ready; `nettrace svc {}` says why none is. If they must find each \
                     other before that, set publishNotReadyAddresses.",
                    service.full_name()
                ),
            ),
            Self::DanglingAlias(alias) => (
                format!(" It is an alias for {alias}, which has no {wanted}."),
                format!(
                    "Correct the alias, which for an ExternalName Service is its externalName, or create \
                     the record for {alias}."
                ),
            ),
            Self::NoRecords(existing) => (
                format!(" {existing} exists, and has no {wanted}."),
                "Create that record, or correct the name.".to_owned(),
            ),
            Self::Elsewhere(services)
                if source.kind == SourceKind::Pod || resolution.client.is_stand_in() =>
            {
                (
                    format!(" A Service of that name is {}.", list(services.iter().map(Service::full_name))),
                    format!(
                        "Have the client call {}. A Service's bare name works only in its own namespace, \
                         and its full name ends in .svc.{}.",
                        services.iter().map(|each| format!("{}.{}", each.name, each.namespace)).join(" or "),
                        setup.domain
                    ),
                )
            }
            Self::Elsewhere(services) => (
                format!(
                    " A Service of that name is {}, and only pods use the cluster's DNS.",
                    list(services.iter().map(Service::full_name))
                ),
                format!(
                    "Call it from a pod as {}, or from here by its address.",
                    services[0].dns_name(&setup.domain)
                ),
            ),
            Self::Nowhere if begins_with_a_pod(step, name) => (
                " It begins with a pod's name.".to_owned(),
                "A pod has a name only under the headless Service that its subdomain names, which a \
                 StatefulSet takes from its serviceName, and only while it is ready. Check that the three \
                 agree."
                    .to_owned(),
            ),
            Self::Nowhere => (
                String::new(),
                "Correct the name, or create its record or Service. If a private DNS server has it, forward \
                 that zone to that server."
                    .to_owned(),
            ),
        };
        let what =
            format!("DNS works, but has no {wanted} for {name} under any name that the client tries.{why}");
        Hypothesis::elsewhere(Cause::DnsNameUnknown, what)
            .key(name)
            .evidence(evidence(step, resolution))
            .advice(advice)
            .into()
    }
}

/// What the client tried, and what another client gets.
fn evidence(step: &DnsStep, resolution: &Resolution) -> Vec<String> {
    let source = &resolution.client.source;
    let tried = resolution.lookup.tries.iter().map(|each| {
        let answer = each.failure().map_or_else(
            || if each.is_nxdomain() { "NXDOMAIN" } else { "no records" }.to_owned(),
            |reply| reply.to_string(),
        );
        format!("{} ({answer})", each.name)
    });
    let asked = format!(
        "{} asked {} for {}",
        source.label(),
        list(&resolution.client.resolver.nameservers),
        tried.format(", ")
    );
    let others = step
        .survey
        .resolutions
        .iter()
        .filter(|other| other.name == resolution.name && other.lookup.is_resolved());
    let others = others
        .take(1)
        .map(|other| format!("{} gets {} for it", other.client.source.label(), list(&other.lookup.records)));
    [asked].into_iter().chain(others).collect()
}
