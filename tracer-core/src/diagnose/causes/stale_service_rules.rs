//! A node's kube-proxy has stopped following the Service. The packet dies elsewhere, but the fault
//! is on the node that translated it.

use std::net::SocketAddr;

use super::{Case, Cause, Explanation, Hypothesis};
use crate::{
    diagnose::routing::sysctl,
    journey::Journey,
    model::{Aim, RealServer, Service, ServicePort, TrafficPolicy},
    words::{count, list, quote},
};

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let (service, port) = case.port(journey)?;
    let in_connect = journey.rewritten_in_connect();
    let translation = in_connect.map(|(hop, _)| hop).or(journey.dnat());
    let (node, backend) = match (&journey.probe.aim, translation) {
        (aim, Some(hop)) if aim.is_frontend() => (hop.node, hop.packet.flow.destination),
        (Aim::Unlisted, _) => (journey.probe.source.host.as_str(), journey.probe.to),
        // Without the API, every node's backends are probed from every node.
        // And a real packet may first be seen after its translation.
        (Aim::Endpoint, _) if service.from_rules || journey.probe.symptom().is_some() => (
            case.recording
                .known_hosts()
                .map(|(name, _)| name)
                .find(|name| uses(case, name, journey.probe.to) == Some(true))?,
            journey.probe.to,
        ),
        _ => return refused_as_empty(case, journey, service, port),
    };
    // Someone else's DNAT rule is not kube-proxy's fault.
    if uses(case, node, backend) == Some(false) && in_connect.is_none() {
        return None;
    }
    let current = if service.from_rules {
        better_informed(case, port, backend)?
    } else {
        // Only a Local policy sends to a terminating pod while others are ready.
        let is_local = [service.internal_policy, service.external_policy].contains(&TrafficPolicy::Local);
        let is_current =
            port.serving().any(|each| each.address == backend) || (is_local && port.may_use(backend));
        (!is_current).then(|| listed(case, port))?
    };
    let stale = |what: &str| {
        let name = service.full_name();
        Hypothesis::on(
            node,
            Cause::StaleServiceRules,
            format!("{what} {name} to {backend}, which is no longer its endpoint."),
        )
    };
    let is_anothers = in_connect.is_some()
        || (uses(case, node, backend).is_none() && !case.recording.host(node)?.other_data_paths().is_empty());
    let hypothesis = if is_anothers {
        let handler = list(case.recording.host(node)?.other_data_paths());
        stale(&format!("{handler} still sends"))
            .key("another data path")
            .advice("The CNI's agent there has stopped following the Service. Read its log, and restart it.")
    } else if let Some(real) = kept_for_reused_ports(case, node, backend) {
        stale("a client that uses a source port again makes IPVS send")
            .key("reused ports")
            .evidence([format!("IPVS keeps the real server {backend} with weight {} for {}, and net.ipv4.vs.conn_reuse_mode is 0", real.weight, count(real.connections as usize, "connection"))])
            .advice("Make IPVS choose again for each new connection. Before Linux 5.9 that delays such a connection by a second, and kube-proxy sets the old value when it starts, so upgrade those kernels.")
            .run(["conn_reuse_mode", "expire_nodest_conn"].map(|name| sysctl(&format!("net/ipv4/vs/{name}"), 1)))
    } else {
        restart(case, node, stale("kube-proxy's rules are out of date: they still send"))
    };
    hypothesis
        .evidence(case.translation(journey))
        .evidence([current, case.ending(journey)])
        .observed_if(translation.is_some() && !service.from_rules)
        .found()
}

/// Whether a node's kube-proxy sends to this address. `None` if that cannot be read.
fn uses(case: &Case, node: &str, backend: SocketAddr) -> Option<bool> {
    let rules = case.recording.proxy_rules(node).filter(|rules| !rules.backends.is_empty())?;
    Some(rules.frontends.iter().any(|frontend| frontend.backends.contains(&backend)))
}

fn kept_for_reused_ports<'a>(case: &Case<'a>, node: &str, backend: SocketAddr) -> Option<&'a RealServer> {
    let servers =
        case.recording.proxy_rules(node)?.frontends.iter().filter_map(|frontend| frontend.ipvs.as_ref());
    servers.filter_map(|server| server.real_server(backend)).find(|real| real.gets_reused_ports)
}

fn listed(case: &Case, port: &ServicePort) -> String {
    format!("the API lists {}", list(port.serving().map(|endpoint| case.named(endpoint.address))))
}

/// With no API to ask: a node that has dropped this backend, and whose own probes get through.
fn better_informed(case: &Case, port: &ServicePort, backend: SocketAddr) -> Option<String> {
    // Under a Local policy and under topology hints, nodes differ on purpose.
    let is_alive = case.recording.owner(backend.ip()).is_some_and(|owner| owner.is_pod())
        || case.journeys.iter().any(|each| each.destination() == backend && each.outcome.is_success());
    if is_alive || case.service()?.internal_policy == TrafficPolicy::Local {
        return None;
    }
    case.journeys
        .iter()
        .filter(|each| each.outcome.is_success() && each.probe.service_port == Some(port.index))
        .find_map(|each| {
            let hop = each.dnat().filter(|hop| uses(case, hop.node, backend) == Some(false))?;
            Some(format!(
                "{} sends it to {} instead, and gets an answer",
                hop.node, hop.packet.flow.destination
            ))
        })
}

/// The node still believes that the Service has no endpoints.
fn refused_as_empty<'a>(
    case: &Case<'a>,
    journey: &Journey<'a>,
    service: &Service,
    port: &ServicePort,
) -> Option<Explanation> {
    let node =
        case.entry_node(journey).filter(|_| journey.dnat().is_none() && journey.dropped_by_netfilter())?;
    let frontends = case.frontends(node, journey)?;
    let overlooks_its_pod = !service.from_rules
        && frontends.iter().any(|frontend| frontend.local_only && frontend.backends.is_empty())
        && port.serving().any(|endpoint| endpoint.node.as_deref() == Some(node));
    if overlooks_its_pod {
        let what = format!(
            "kube-proxy's rules are out of date: they drop connections to {} as having no pod on this node. If a restart does not help, see that kube-proxy's --hostname-override is {node}.",
            service.full_name()
        );
        return restart(case, node, Hypothesis::on(node, Cause::StaleServiceRules, what))
            .evidence([listed(case, port), case.ending(journey)])
            .found();
    }
    if frontends.is_empty() || frontends.iter().any(|frontend| !frontend.backends.is_empty()) {
        return None;
    }
    let what = format!(
        "kube-proxy's rules are out of date: they refuse connections to {} as having no endpoints.",
        service.full_name()
    );
    let current =
        if service.from_rules { "other nodes have endpoints for it".to_owned() } else { listed(case, port) };
    restart(case, node, Hypothesis::on(node, Cause::StaleServiceRules, what))
        .evidence([current, case.ending(journey)])
        .found()
}

fn restart(case: &Case, node: &str, hypothesis: Hypothesis) -> Hypothesis {
    hypothesis
        .key("")
        .advice(
            "kube-proxy there hangs, or cannot reach the API server; its log says which. If the API server has moved, correct \
             the server address in kube-proxy's kubeconfig first. Then restart it:",
        )
        .run_on(None, [restart_command(case, node)])
}

pub fn restart_command(case: &Case, node: &str) -> String {
    case.kubectl(
        "kube-system",
        &format!(
            "delete pod -l k8s-app=kube-proxy --field-selector {}",
            quote(&format!("spec.nodeName={node}"))
        ),
    )
}
