//! What is worth knowing but is no fault: what is so by design, and what was not tested.

use itertools::Itertools as _;

use super::{
    Case, Finding, Note, Verdict,
    causes::{cidr_mismatch, wrong_node_address},
    finding::Cause,
};
use crate::{
    journey::sizes::{self, Limit},
    model::{
        Aim, Attachment, DNS_PORT, EndpointState, Goal, Hook, Protocol, Service, ServicePort, SourceKind,
    },
    plan::probes::{self, MAX_ENDPOINTS},
    words::{count, list, quote},
};

pub fn about(case: &Case, verdict: Verdict, findings: &[Finding]) -> Vec<Note> {
    let is_found = |cause| findings.iter().any(|finding| finding.cause == cause);
    // What holds for a whole check or watch is said once, by its digest.
    let is_part = case.recording.part.is_some();
    let mut notes = if is_part { Vec::new() } else { sight(case) };
    notes.extend(super::slowness::note(case));
    if is_part {
        return notes;
    }
    if !is_found(Cause::WrongNodeAddress) {
        notes.extend(wrong_node_address::duplicates(case).into_iter().map(|(address, nodes)| {
            let names = list(nodes.iter().map(|node| &node.name));
            Note::new(
                "wrong-node-address",
                format!(
                    "{names} all registered the address {address}, which breaks logs, exec and port-forward."
                ),
            )
            .next(format!("nettrace node {}", quote(&nodes[nodes.len() - 1].name)))
        }));
    }
    if let Some(service) = case.service() {
        notes.extend(pod_range(case, service).filter(|_| !is_found(Cause::CidrMismatch)));
        notes.extend(outdated_rules(case, service).filter(|_| !is_found(Cause::StaleServiceRules)));
        notes.extend(endpoints(case, service).into_iter().filter(|_| !is_found(Cause::NoEndpoints)));
        notes.extend(
            proxy_url(service)
                .filter(|_| verdict == Verdict::Healthy && case.setup.subject.goal == Goal::Service),
        );
    }
    notes.extend(host_ports(case));
    notes.extend(untested(case, is_found(Cause::Mtu)));
    notes
}

/// What limited the view.
pub fn sight(case: &Case) -> Vec<Note> {
    let (recording, cluster) = (case.recording, case.cluster());
    let mut notes = Vec::new();
    if case.service().is_some_and(|service| service.from_rules) {
        let nodes = list(
            recording
                .known_hosts()
                .map(|(name, _)| name)
                .filter(|name| recording.proxy_rules(name).is_some()),
        );
        notes.push(Note::new(
            "no-api",
            format!(
                "The Service was read from kube-proxy's rules on {nodes}, not from the API: {}.",
                cluster.describe_gaps()
            ),
        ));
    } else if !cluster.gaps.is_empty() {
        notes.push(Note::new(
            "no-api",
            format!("Some names and checks are missing: {}.", cluster.describe_gaps()),
        ));
    }
    notes.extend(reduced(case));
    for (name, host) in recording.hosts.iter() {
        notes.extend(
            host.blind.as_ref().map(|why| Note::new("blind-spot", format!("{name} is a blind spot: {why}."))),
        );
        let mut essential = host.attachments.iter().filter(|each| each.hook == Hook::RuleTrace);
        let gap = essential.find_map(|each| {
            Some(format!(
                "On {name}, the {} for {} is missing: {}.",
                each.hook,
                each.target,
                each.failure.as_ref()?
            ))
        });
        notes.extend(gap.map(|gap| Note::new("hook-unavailable", gap)));
        if host.lost_events > 0 {
            notes.push(Note::new(
                "lost-events",
                format!(
                    "{name} lost {}, so its hops have gaps. A larger --buffer helps.",
                    count(usize::try_from(host.lost_events).unwrap_or(usize::MAX), "event")
                ),
            ));
        }
    }
    if !recording.finished {
        notes.push(Note::new("cut-short", "The recording was cut short, and is read up to the cut."));
    }
    notes
}

fn reduced(case: &Case) -> Vec<Note> {
    let hosts = case.recording.hosts.iter();
    let reasons = hosts.filter_map(|(name, host)| Some((Attachment::why_reduced(&host.attachments)?, name)));
    let note = |(why, names): (&String, Vec<&String>)| {
        Note::new(
            "hook-unavailable",
            format!(
                "The trace on {} is reduced to devices, firewall rules and the node's state: {why}.",
                list(names)
            ),
        )
    };
    reasons.into_group_map().into_iter().sorted().map(note).collect()
}

fn pod_range(case: &Case, service: &Service) -> Option<Note> {
    let pairs = case
        .recording
        .known_hosts()
        .map(|(name, _)| name)
        .cartesian_product(service.endpoints().map(|each| each.address.ip()).take(64).collect_vec());
    let (pod, range) = pairs
        .into_iter()
        .find_map(|(node, pod)| Some((pod, cidr_mismatch::range_missing(case, node, pod)?)))?;
    let pods = cidr_mismatch::actual_range(case, pod);
    Some(Note::new(
        "cidr-mismatch",
        format!(
            "kube-proxy's pod range is {range}, but the pods are in {pods}. It masquerades their Service traffic as if it came from outside."
        ),
    ))
}

/// Rules that differ from the API, where nothing failed by it.
fn outdated_rules(case: &Case, service: &Service) -> Option<Note> {
    let nodes =
        case.setup.sources.iter().filter(|source| source.kind == SourceKind::Node && !service.from_rules);
    let outdated = nodes.filter(|_| case.recording.changes.is_empty()).filter(|source| {
        itertools::iproduct!(&service.ports, &service.cluster_ips).any(|(port, &ip)| {
            probes::backends_of(case.recording, source, port, (ip, port.port).into())
                .iter()
                .any(|&backend| !port.may_use(backend))
        })
    });
    let names = outdated.map(|source| &source.name).collect_vec();
    let summary = format!(
        "The rules on {} use an endpoint that the API no longer lists. If that lasts, kube-proxy there is stuck.",
        list(&names)
    );
    (!names.is_empty()).then(|| Note::new("stale-service-rules", summary))
}

fn endpoints(case: &Case, service: &Service) -> Vec<Note> {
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
                "No endpoint is ready. Traffic goes to terminating ones while they last: {}.",
                list(of_state(EndpointState::Draining))
            ),
        ));
    }
    if let Some(host) = service.external_name.as_ref().filter(|_| service.kind == "ExternalName") {
        notes.push(Note::new("external-name", format!("The Service is a DNS alias for {host}. That name was resolved on this machine, not by cluster DNS.")));
    }
    if service.sticky {
        notes.push(Note::new(
            "session-affinity",
            "Session affinity ties each source to one endpoint, so the others were probed only directly.",
        ));
    }
    notes.extend(service.ports.iter().filter_map(|port| coverage(case, port)));
    notes
}

/// A dual-stack pod is one endpoint, so only the port's first IP version is counted.
fn coverage(case: &Case, port: &ServicePort) -> Option<Note> {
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
        "Port {port} has {total} endpoints: {direct} probed directly{limit}, and {chosen} chosen by the Service for some probe."
    );
    (total > 1 && own().next().is_some()).then(|| Note::new("coverage", summary))
}

/// The API server's proxy URL reports "no endpoints" for a sound Service whose ports all have names.
fn proxy_url(service: &Service) -> Option<Note> {
    let named = service
        .ports
        .iter()
        .find(|port| port.protocol == Protocol::Tcp)
        .filter(|_| service.ports.iter().all(|port| !port.name.is_empty()))?;
    let (name, port) = (&service.name, &named.name);
    let mut summary = format!(
        "If the API server's proxy URL for it says 503 \"no endpoints available\", the URL lacks a port's name, as in .../services/{name}:{port}/proxy."
    );
    if let Some(address) =
        service.cluster_ips.first().filter(|_| service.ports.iter().any(|port| port.port == DNS_PORT))
    {
        summary = format!(
            "{summary} That proxy speaks only HTTP, so it cannot test DNS. Use `dig @{address} kubernetes.default.svc.cluster.local` on a node."
        );
    }
    Some(Note::new("proxy-url", summary))
}

fn host_ports(case: &Case) -> Option<Note> {
    let pods = match &case.setup.subject.goal {
        Goal::Pod { pod, .. } => vec![&**pod],
        _ => case
            .service()?
            .endpoints()
            .filter_map(|endpoint| case.cluster().pod_with(endpoint.address.ip()))
            .collect(),
    };
    let (ports, nodes): (Vec<u16>, Vec<&String>) = pods
        .iter()
        .flat_map(|pod| pod.ports.iter().filter_map(|port| Some((port.host_port?, pod.node.as_ref()?))))
        .unzip();
    let summary = format!(
        "hostPort {} exists only where the pod runs, on {}. Other nodes refuse it by design.",
        list(&ports),
        list(nodes)
    );
    (!ports.is_empty()).then(|| Note::new("host-port", summary))
}

pub fn untested_udp_ports(case: &Case) -> Vec<u16> {
    let ports = match &case.setup.subject.goal {
        Goal::Pod { ports, .. } => ports.iter().map(|port| (port.protocol, port.port)).collect_vec(),
        _ => case
            .service()
            .iter()
            .flat_map(|service| &service.ports)
            .map(|port| (port.protocol, port.port))
            .collect(),
    };
    ports
        .into_iter()
        .filter(|&(protocol, port)| probes::style(case.setup, protocol, port).is_none())
        .map(|(_, port)| port)
        .collect()
}

/// One note for all of it, so that a healthy answer stays short.
fn untested(case: &Case, has_mtu_fault: bool) -> Option<Note> {
    let (setup, cluster) = (case.setup, case.cluster());
    let mut gaps = Vec::new();
    let untraced = cluster
        .nodes
        .iter()
        .map(|node| &node.name)
        .filter(|name| !case.recording.hosts.contains_key(*name))
        .collect_vec();
    let kubelet_sources = case
        .journeys
        .iter()
        .filter(|each| matches!(each.probe.aim, Aim::Kubelet(_)))
        .map(|each| &each.probe.source)
        .collect_vec();
    if !kubelet_sources.is_empty()
        && !kubelet_sources
            .iter()
            .any(|source| cluster.node(&source.name).is_some_and(|node| node.control_plane))
    {
        gaps.push(
            "the API server's own path to the kubelet, since no probe started on a control-plane node"
                .to_owned(),
        );
    }
    if !untraced.is_empty() && !matches!(setup.subject.goal, Goal::Node(_)) {
        gaps.push(format!(
            "traffic that starts on {} ({})",
            list(untraced),
            if setup.reach().is_some() { "--nodes" } else { "--launch or --via" }
        ));
    }
    if let Goal::Pod { ports, .. } = &setup.subject.goal
        && ports.is_empty()
    {
        gaps.push("the pod itself, which declares no port (name one, as NAME:PORT)".to_owned());
    }
    if let Some(service) = case.service().filter(|_| setup.subject.goal == Goal::Service) {
        let is_exposed =
            service.outer_ips().next().is_some() || service.ports.iter().any(|port| port.node_port.is_some());
        if is_exposed && !setup.sources.iter().any(probes::is_outside) {
            gaps.push("the path from outside the cluster (--from here)".to_owned());
        }
        let has_node_port_probe = case.journeys.iter().any(|each| matches!(each.probe.aim, Aim::NodePort(_)));
        let is_from_node = setup.sources.iter().any(|source| source.kind == SourceKind::Node);
        if let Some(port) = service
            .ports
            .iter()
            .find_map(|port| port.node_port)
            .filter(|_| is_from_node && !has_node_port_probe)
        {
            gaps.push(format!("the node ports, for want of a node's address (nettrace addr IP:{port})"));
        }
        gaps.extend(
            service.proxying_balancers.iter().map(|name| format!("the load balancer {name} (nettrace addr)")),
        );
        gaps.extend(
            service
                .unsupported_ports
                .iter()
                .map(|port| format!("port {port}, as only TCP and UDP can be traced")),
        );
        if !service.cluster_ips.is_empty()
            && setup.sources.iter().all(|source| source.kind == SourceKind::Node && !source.requested)
        {
            gaps.push("traffic from pods (--from pod/NAME)".to_owned());
        }
    }
    if crate::plan::is_large(case.recording) && case.service().is_some() {
        gaps.push(format!(
            "every pair of the {} nodes, since each tried its ClusterIP and one NodePort, and only a sample and those that failed tried everything",
            case.recording.hosts.len()
        ));
    }
    gaps.extend(untested_udp_ports(case).iter().map(|port| format!("UDP port {port} (--udp)")));
    let paths = sizes::paths(&case.journeys);
    if !has_mtu_fault
        && (!setup.options.full_size
            || paths.iter().any(|path| matches!(path.limit(), Limit::Below(_) | Limit::Unclear)))
    {
        gaps.push(
            if paths.is_empty() {
                "full-size packets"
            } else {
                "full-size packets on some paths, where padded SYNs are lost whatever their size"
            }
            .to_owned(),
        );
    }
    (!gaps.is_empty() && !case.journeys.is_empty())
        .then(|| Note::new("not-tested", format!("Not tested: {}.", gaps.join("; "))))
}
