//! The paths, ports and sizes that a trace did not cover.

use itertools::Itertools as _;

use crate::{
    case::Case,
    diagnose::Cause,
    explain::{Finding, Note},
    journey::sizes::{self, Limit},
    model::{Aim, DnsClient, Goal, Service, Source, SourceKind},
    words::list,
};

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
        .filter(|&(protocol, port)| case.setup.probe_style(protocol, port).is_none())
        .map(|(_, port)| port)
        .collect()
}

/// One note for all of it, so that a healthy answer stays short.
pub fn note(case: &Case, findings: &[Finding]) -> Option<Note> {
    let has_mtu_fault = findings.iter().any(|finding| finding.cause == Cause::Mtu);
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
    gaps.extend(
        case.service()
            .filter(|_| setup.subject.goal == Goal::Service)
            .into_iter()
            .flat_map(|service| of_service(case, service, findings)),
    );
    if case.recording.is_large() && case.service().is_some() {
        gaps.push(format!(
            "every pair of the {} nodes, since each tried its ClusterIP and one NodePort, and only a sample \
             and those that failed tried everything",
            case.recording.hosts.len()
        ));
    }
    let is_about_name = matches!(setup.subject.goal, Goal::Name { .. });
    if is_about_name
        && !case.has_no_kubernetes()
        && !case.recording.dns.setup.iter().flat_map(|dns| &dns.clients).any(DnsClient::is_stand_in)
        && setup.sources.iter().all(|source| source.kind == SourceKind::Node && !source.requested)
    {
        gaps.push("lookups from pods (--from pod/NAME)".to_owned());
    }
    gaps.extend(crate::case::rate_limits::reached(case.recording).map(|(node, limit)| {
        format!(
            "most paths, because more probes would use up a rate limit of the firewall on {node} ({})",
            limit.rule
        )
    }));
    gaps.extend(untested_udp_ports(case).iter().map(|port| format!("UDP port {port} (--udp)")));
    let paths = sizes::paths(&case.journeys);
    if !(has_mtu_fault || is_about_name)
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
    (!gaps.is_empty() && (is_about_name || !case.journeys.is_empty()))
        .then(|| Note::new("not-tested", format!("Not tested: {}.", gaps.join("; "))))
}

/// The way back is tested at full size only from a server that has an agent.
pub fn large_replies(case: &Case) -> Option<Note> {
    let one_way =
        case.journeys.iter().filter(|each| each.is_padded() && each.outcome.is_success() && each.is_egress());
    let servers = one_way.map(|each| each.probe.to).collect_vec();
    let summary = format!(
        "Full-size packets were tested one way only, toward {}. To test large replies, use `nettrace \
         request URL` or `nettrace watch`.",
        list(&servers)
    );
    (!servers.is_empty() && !case.recording.steps.sends_requests()).then(|| Note::new("one-way", summary))
}

/// A host's own call to a port that it publishes takes OUTPUT, and an outside client's takes FORWARD.
pub fn forwarded_clients(case: &Case) -> Option<Note> {
    let Goal::Address { to, .. } = case.setup.subject.goal else { return None };
    let calls = || case.journeys.iter().filter(|each| each.probe.to == to && each.probe.aim == Aim::Address);
    let host = calls()
        .filter(|each| {
            each.outcome.is_success() && each.arrived() && !each.is_in_host_netns(each.last_of_request())
        })
        .find_map(|each| Some(each.dnat()?.node))?;
    let summary = format!(
        "{host} translates this port to one of its containers. A probe from {host} itself skips the FORWARD \
         chain, and with it DOCKER-USER, so other machines may still be turned away."
    );
    let next = format!("sudo nettrace watch addr {}", crate::words::quote(&to.to_string()));
    calls().all(|each| each.probe.source.host == host).then(|| Note::new("local-probe", summary).next(next))
}

fn of_service(case: &Case, service: &Service, findings: &[Finding]) -> Vec<String> {
    let (setup, mut gaps) = (case.setup, Vec::new());
    let is_exposed =
        service.outer_ips().next().is_some() || service.ports.iter().any(|port| port.node_port.is_some());
    if is_exposed && findings.is_empty() && !setup.sources.iter().any(Source::is_outside) {
        gaps.push("the path from outside the cluster (--from here)".to_owned());
    }
    let has_node_port_probe = case.journeys.iter().any(|each| matches!(each.probe.aim, Aim::NodePort(_)));
    let is_from_node = setup.sources.iter().any(|source| source.kind == SourceKind::Node);
    if let Some(port) =
        service.ports.iter().find_map(|port| port.node_port).filter(|_| is_from_node && !has_node_port_probe)
    {
        gaps.push(format!("the node ports, because no node's address is known (nettrace addr IP:{port})"));
    }
    gaps.extend(
        service
            .proxying_balancers
            .iter()
            .filter(|_| {
                case.recording.sealed.iter().all(|part| {
                    part.setup
                        .as_ref()
                        .is_none_or(|setup| !matches!(setup.subject.goal, Goal::Address { .. }))
                })
            })
            .map(|name| format!("the load balancer {name} (--from here)")),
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
    gaps
}
