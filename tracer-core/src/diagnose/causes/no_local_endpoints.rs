//! A `Local` traffic policy, on a node without a pod of the Service. That is its purpose, so it is
//! a fault only on a path that the user asked about.

use super::{Case, Cause, Explanation, Hypothesis};
use crate::{
    diagnose::Note,
    journey::Journey,
    model::{Aim, EndpointState, SourceKind, TrafficPolicy},
    words::list,
};

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let ((service, port), node) = (case.port(journey)?, case.entry_node(journey)?);
    let (field, policy) = match journey.probe.aim {
        Aim::ClusterIp => ("internalTrafficPolicy", service.internal_policy),
        _ => ("externalTrafficPolicy", service.external_policy),
    };
    let answering = || port.serving().filter_map(|endpoint| endpoint.node.as_deref());
    if policy != TrafficPolicy::Local
        || answering().any(|each| each == node)
        || !is_the_policys_doing(case, journey, node)
    {
        return None;
    }
    // Its own clients have nowhere else to go.
    let mut own = port.endpoints.iter().filter(|each| each.node.as_deref() == Some(node));
    let unready =
        own.find(|each| each.state == EndpointState::Unready && journey.probe.aim == Aim::ClusterIp);
    if let Some(endpoint) = unready {
        let what = format!(
            "Service {} has {field}: Local, and its pod there is not ready, so that node's clients get no answer.",
            service.full_name()
        );
        return Hypothesis::on(node, Cause::NoLocalEndpoints, what)
            .evidence([format!("{} is not ready", case.named(endpoint.address)), case.ending(journey)])
            .advice("Mend what keeps that pod from being ready; the network is not at fault.")
            .found();
    }
    let name = service.full_name();
    let answering =
        if answering().next().is_some() { list(answering()) } else { "others than the traced".to_owned() };
    let what = format!(
        "Service {name} has {field}: Local, so only the nodes that run one of its pods answer: {answering}."
    );
    if !journey.probe.source.requested {
        return Some(Explanation::ByDesign(Note::new(
            "no-local-endpoints",
            format!("{what} That is by design."),
        )));
    }
    let cost = if journey.probe.aim == Aim::ClusterIp {
        "traffic then crosses nodes"
    } else {
        "the pods then no longer see their clients' addresses"
    };
    Hypothesis::elsewhere(Cause::NoLocalEndpoints, what)
        .involving([node])
        .evidence([format!("{node} runs none of its pods"), case.ending(journey)])
        .advice(format!("Send clients to those nodes, or run a pod on every node. Or let every node forward, though {cost}:"))
        .run([case.patch(&service.namespace, "service", &service.name, &format!("/spec/{field}"), "Cluster")])
        .found()
}

fn is_the_policys_doing<'a>(case: &Case<'a>, journey: &Journey<'a>, node: &str) -> bool {
    let (source, is_external) = (&journey.probe.source, journey.probe.aim != Aim::ClusterIp);
    if let Some(hop) = journey.dnat() {
        // IPVS then sends to another node's pod without masquerading, and the reply goes astray.
        return is_external && source.kind != SourceKind::Pod && journey.virtual_server(hop).is_some();
    }
    let is_exempt = is_external && source.kind == SourceKind::Node && source.host == node;
    // kube-proxy writes a rule even for a node without a pod.
    let mut all_rules = case.recording.known_hosts().filter_map(|(name, _)| case.recording.proxy_rules(name));
    let lacks_rules = all_rules.any(|rules| !rules.backends.is_empty())
        && case.frontends(node, journey).is_some_and(|own| own.is_empty());
    !is_exempt && !lacks_rules
}
