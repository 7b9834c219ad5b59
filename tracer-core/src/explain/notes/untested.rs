//! The paths, ports and sizes that a trace did not cover.

use itertools::Itertools as _;

use crate::{
    case::{Case, rate_limits},
    diagnose::{Cause, WayPart},
    explain::{Finding, Note, Untested},
    journey::sizes::{self, Limit},
    model::{Aim, DnsClient, Goal, Service, Source, SourceKind},
    recording::Setup,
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

/// Each with the words that name it in a list.
type Omissions = Vec<(WayPart, String)>;

/// One note for all of it, so that a healthy answer stays short.
pub fn note(case: &Case, findings: &[Finding]) -> Option<Note> {
    let is_about_name = matches!(case.setup.subject.goal, Goal::Name { .. });
    let mut omissions = of_clients(case);
    if let Some(service) = case.service().filter(|_| case.setup.subject.goal == Goal::Service) {
        omissions.extend(of_service(case, service, findings));
    }
    omissions.extend(of_paths(case).into_iter().map(|what| (WayPart::Path, what)));
    if !is_about_name && !findings.iter().any(|finding| finding.cause == Cause::Mtu) {
        omissions.extend(of_sizes(case).map(|what| (WayPart::FullSize, what.to_owned())));
    }
    if omissions.is_empty() || (!is_about_name && case.journeys.is_empty()) {
        return None;
    }
    let summary = format!("Not tested: {}.", omissions.iter().map(|(_, what)| what).join("; "));
    let untested = omissions.into_iter().map(|(part, what)| Untested {
        part,
        why: format!("Not tested: {what}."),
        required: false,
    });
    Some(Note { untested: untested.collect(), ..Note::new("not-tested", summary) })
}

fn of_clients(case: &Case) -> Omissions {
    let Setup { subject, sources, .. } = case.setup;
    let mut omissions = Vec::new();
    let kubelet_probes =
        case.journeys.iter().map(|each| each.probe).filter(|probe| matches!(probe.aim, Aim::Kubelet(_)));
    let from_control_plane = kubelet_probes
        .map(|probe| subject.cluster.node(&probe.source.name).is_some_and(|node| node.control_plane));
    if from_control_plane.max() == Some(false) {
        omissions.push(
            "the API server's own path to the kubelet, since no probe started on a control-plane node"
                .to_owned(),
        );
    }
    let nodes = subject.cluster.nodes.iter().map(|node| &node.name);
    let untraced = nodes.filter(|name| !case.recording.hosts.contains_key(*name)).collect_vec();
    if !untraced.is_empty() && !matches!(subject.goal, Goal::Node(_)) {
        let flags = if case.setup.reach().is_some() { "--nodes" } else { "--launch or --via" };
        omissions.push(format!("traffic that starts on {} ({flags})", list(untraced)));
    }
    if matches!(subject.goal, Goal::Name { .. })
        && !case.has_no_kubernetes()
        && !case.recording.dns.setup.iter().flat_map(|dns| &dns.clients).any(DnsClient::is_stand_in)
        && are_default_nodes(sources)
    {
        omissions.push("lookups from pods (--from pod/NAME)".to_owned());
    }
    omissions.into_iter().map(|what| (WayPart::Client, what)).collect()
}

fn are_default_nodes(sources: &[Source]) -> bool {
    sources.iter().all(|source| source.kind == SourceKind::Node && !source.requested)
}

fn of_paths(case: &Case) -> Vec<String> {
    let mut omissions = Vec::new();
    if matches!(&case.setup.subject.goal, Goal::Pod { ports, .. } if ports.is_empty()) {
        omissions.push("the pod itself, which declares no port (name one, as NAME:PORT)".to_owned());
    }
    if case.recording.is_large() && case.service().is_some() {
        omissions.push(format!(
            "every pair of the {} nodes, since each tried its ClusterIP and one NodePort, and only a sample \
             and those that failed tried everything",
            case.recording.hosts.len()
        ));
    }
    omissions.extend(rate_limits::reached(case.recording).map(|(node, limit)| {
        format!(
            "most paths, because more probes would use up a rate limit of the firewall on {node} ({})",
            limit.rule
        )
    }));
    omissions.extend(untested_udp_ports(case).iter().map(|port| format!("UDP port {port} (--udp)")));
    omissions
}

fn of_sizes(case: &Case) -> Option<&'static str> {
    if !case.setup.options.full_size {
        return Some("full-size packets");
    }
    let is_unclear = sizes::paths(&case.journeys)
        .iter()
        .any(|path| matches!(path.limit(), Limit::Below(_) | Limit::Unclear));
    is_unclear.then_some("full-size packets on some paths, where padded probes are lost whatever their size")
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
    (!servers.is_empty() && !case.recording.steps.sends_requests())
        .then(|| Note::new("one-way", summary).leaving_untested(WayPart::FullSize, false))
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
    calls()
        .all(|each| each.probe.source.host == host)
        .then(|| Note::new("local-probe", summary).leaving_untested(WayPart::Client, false).next(next))
}

fn of_service(case: &Case, service: &Service, findings: &[Finding]) -> Omissions {
    let sources = &case.setup.sources;
    let node_port = service.ports.iter().find_map(|port| port.node_port);
    let mut omissions = Vec::new();
    let is_exposed = service.outer_ips().next().is_some() || node_port.is_some();
    if is_exposed && findings.is_empty() && !sources.iter().any(Source::is_outside) {
        omissions.push((WayPart::Client, "the path from outside the cluster (--from here)".to_owned()));
    }
    if let Some(port) = node_port
        && sources.iter().any(|source| source.kind == SourceKind::Node)
        && !case.journeys.iter().any(|each| matches!(each.probe.aim, Aim::NodePort(_)))
    {
        omissions.push((
            WayPart::Path,
            format!("the node ports, because no node's address is known (nettrace addr IP:{port})"),
        ));
    }
    let mut later_parts = case.recording.sealed.iter().filter_map(|part| part.setup.as_ref());
    if !later_parts.any(|setup| matches!(setup.subject.goal, Goal::Address { .. })) {
        let balancers = service.proxying_balancers.iter();
        omissions.extend(
            balancers.map(|name| (WayPart::Proxy, format!("the load balancer {name} (--from here)"))),
        );
    }
    let unsupported = service.unsupported_ports.iter();
    omissions.extend(
        unsupported.map(|port| (WayPart::Path, format!("port {port}, as only TCP and UDP can be traced"))),
    );
    if !service.cluster_ips.is_empty() && are_default_nodes(sources) {
        omissions.push((WayPart::Client, "traffic from pods (--from pod/NAME)".to_owned()));
    }
    omissions
}
