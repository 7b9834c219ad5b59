//! A name that a working DNS has no record for.

use itertools::Itertools as _;

use crate::{
    diagnose::resolve::unknown_name::Unknown,
    dns::survey::Resolution,
    explain::Words,
    model::{Pod, Service, SourceKind},
    path::DnsStep,
    words::list,
};

impl Unknown<'_> {
    pub(super) fn describe(&self, step: &DnsStep, resolution: &Resolution) -> Words {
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
                return Words::note(
                    "dns-name-unknown",
                    format!("{who} do not know the name {name}. --from tests one client."),
                );
            }
            Self::NeedsNamespace(service) => {
                let summary = format!(
                    "The bare name {name} works only in the namespace {namespace}. {} has to call it \
                     {name}.{namespace}.",
                    source.short_label(),
                    namespace = service.namespace
                );
                return Words::note("dns-name-unknown", summary);
            }
            Self::PodsUntested => {
                let summary = format!(
                    "The nodes themselves do not know the name {name}. Pods may know it, but there was no \
                     pod to test from."
                );
                let next = format!("{} --from pod/NAMESPACE/NAME", step.whole.setup.command);
                return Words::new(summary).next(next);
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
            Self::Elsewhere(_) | Self::Nowhere if let Some(pod) = pod_named_in(step, name) => {
                (" It begins with a pod's name.".to_owned(), why_pod_is_unnamed(pod, name, &setup.namesakes))
            }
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
            Self::Nowhere => (
                String::new(),
                "Correct the name, or create its record or Service. If a private DNS server has it, forward \
                 that zone to that server."
                    .to_owned(),
            ),
        };
        let what =
            format!("DNS works, but has no {wanted} for {name} under any name that the client tries.{why}");
        Words::new(what).evidence(evidence(step, resolution)).advice(advice)
    }
}

fn pod_named_in<'a>(step: &DnsStep<'a>, name: &str) -> Option<&'a Pod> {
    let (host, _) = name.split_once('.')?;
    step.whole.cluster().pods.iter().find(|pod| pod.name == host)
}

/// A pod has a name only under the headless Service that its subdomain names, and only while it is ready.
fn why_pod_is_unnamed(pod: &Pod, name: &str, namesakes: &[Service]) -> String {
    let called = name.split('.').nth(1).unwrap_or_default();
    let service =
        namesakes.iter().find(|service| service.name == called && service.namespace == pod.namespace);
    match (&pod.subdomain, &pod.unready) {
        (None, _) => format!(
            "Pod {} has a name only if its subdomain is {called}. A StatefulSet takes that from its serviceName.",
            pod.name
        ),
        (Some(own), _) if own != called => format!(
            "The subdomain of pod {} is {own}, and not {called}. Correct the name, or its StatefulSet's serviceName.",
            pod.name
        ),
        (_, Some(why)) => {
            format!(
                "Pod {} has no name until it is ready ({why}), unless its Service sets publishNotReadyAddresses.",
                pod.name
            )
        }
        _ if service.is_some_and(|service| service.kind != "Headless") => {
            format!("Make Service {called} headless.")
        }
        _ => format!(
            "Its subdomain is right, and it is ready. A headless Service named {called} must select it."
        ),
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
