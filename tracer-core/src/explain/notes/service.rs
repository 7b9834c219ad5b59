//! What is worth knowing about a Service, its endpoints and its rules.

use itertools::Itertools as _;

use crate::{
    case::{Case, pod_ranges},
    dataplane::{DEFAULT_PROXY, backends_of},
    explain::{Note, Verdict},
    model::{Aim, DNS_PORT, EndpointState, MAX_ENDPOINTS, Protocol, Service, ServicePort, SourceKind},
    words::list,
};

pub fn pod_range(case: &Case, service: &Service) -> Option<Note> {
    let pairs = case
        .recording
        .known_hosts()
        .map(|(name, _)| name)
        .cartesian_product(service.endpoints().map(|each| each.address.ip()).take(64).collect_vec());
    let (pod, range) =
        pairs.into_iter().find_map(|(node, pod)| Some((pod, pod_ranges::range_missing(case, node, pod)?)))?;
    let pods = pod_ranges::actual_range(case, pod);
    Some(Note::new(
        "cidr-mismatch",
        format!(
            "{}'s pod range is {range}, but the pods are in {pods}. It masquerades their Service traffic as \
             if it came from outside.",
            DEFAULT_PROXY.name()
        ),
    ))
}

/// Rules that differ from the API, where nothing failed by it.
pub fn outdated_rules(case: &Case, service: &Service) -> Option<Note> {
    let nodes =
        case.setup.sources.iter().filter(|source| source.kind == SourceKind::Node && !service.from_rules);
    let outdated = nodes.filter(|_| case.recording.changes.is_empty()).filter(|source| {
        itertools::iproduct!(&service.ports, &service.cluster_ips).any(|(port, &ip)| {
            backends_of(case.recording, source, port, (ip, port.port).into())
                .iter()
                .any(|&backend| !port.may_use(backend))
        })
    });
    let names = outdated.map(|source| &source.name).collect_vec();
    let summary = format!(
        "The rules on {} use an endpoint that the API no longer lists. If that lasts, {} there is stuck.",
        list(&names),
        DEFAULT_PROXY.name()
    );
    (!names.is_empty()).then(|| Note::new("stale-service-rules", summary))
}

pub fn endpoints(service: &Service) -> Vec<Note> {
    let mut notes = Vec::new();
    let of_state = |state| {
        service
            .endpoints()
            .filter(move |each| each.state == state)
            .map(|each| each.pod.clone().unwrap_or(each.address.ip().to_string()))
    };
    if of_state(EndpointState::Unready).next().is_some() {
        notes.push(Note::new(
            "unready-endpoints",
            format!("Not ready, and so given no traffic: {}.", list(of_state(EndpointState::Unready))),
        ));
    }
    if service.ports.iter().flat_map(ServicePort::serving).any(|each| each.state == EndpointState::Draining) {
        notes.push(Note::new(
            "terminating-endpoints",
            format!(
                "No endpoint is ready. Traffic goes to terminating endpoints until they are gone: {}.",
                list(of_state(EndpointState::Draining))
            ),
        ));
    }
    if let Some(host) = service.external_name.as_ref().filter(|_| service.kind == "ExternalName") {
        notes.push(Note::new(
            "external-name",
            format!(
                "The Service is a DNS alias for {host}. That name was resolved on this machine, not by \
                 cluster DNS."
            ),
        ));
    }
    if service.sticky {
        notes.push(Note::new(
            "session-affinity",
            "Session affinity ties each source to one endpoint, so the others were probed only directly.",
        ));
    }
    notes
}

/// A dual-stack pod is one endpoint, so only the port's first IP version is counted. Beside a cause, it is
/// worth a note only if some endpoints were left out.
pub fn coverage(case: &Case, port: &ServicePort, verdict: Verdict) -> Option<Note> {
    let ipv6 = port.serving().next()?.address.is_ipv6();
    let total = port.serving().filter(|each| each.address.is_ipv6() == ipv6).count();
    let own = || {
        case.journeys
            .iter()
            .filter(|each| each.probe.service_port == Some(port.index) && each.probe.to.is_ipv6() == ipv6)
    };
    let direct =
        own().filter(|each| each.probe.aim == Aim::Endpoint).map(|each| each.probe.to).unique().count();
    let chosen = own().filter_map(|each| Some(each.dnat()?.packet.flow.destination));
    let chosen = chosen.filter(|&backend| port.may_use(backend)).unique().count();
    let limit = if total > MAX_ENDPOINTS { ", which is the limit" } else { "" };
    let summary = format!(
        "Port {port} has {total} endpoints: {direct} probed directly{limit}, and {chosen} chosen by the \
         Service for at least one probe."
    );
    (total > 1 && own().next().is_some() && (verdict != Verdict::Broken || direct < total))
        .then(|| Note::new("coverage", summary))
}

/// The API server's proxy URL reports "no endpoints" for a sound Service whose ports all have names.
pub fn proxy_url(service: &Service) -> Option<Note> {
    let named = service
        .ports
        .iter()
        .find(|port| port.protocol == Protocol::Tcp)
        .filter(|_| service.ports.iter().all(|port| !port.name.is_empty()))?;
    let (name, port) = (&service.name, &named.name);
    let mut summary = format!(
        "If the API server's proxy URL for it says 503 \"no endpoints available\", the URL lacks a port's \
         name, as in .../services/{name}:{port}/proxy."
    );
    if let Some(address) =
        service.cluster_ips.first().filter(|_| service.ports.iter().any(|port| port.port == DNS_PORT))
    {
        summary = format!(
            "{summary} That proxy speaks only HTTP, so it cannot test DNS. Use `dig @{address} \
             kubernetes.default.svc.cluster.local` on a node."
        );
    }
    Some(Note::new("proxy-url", summary))
}
