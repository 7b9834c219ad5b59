//! A `Local` traffic policy, on a node without a pod of the Service. That is its purpose, so it is
//! a fault only on a path that the user asked about.

use super::{Blame, Case, Cause, Explanation};
use crate::{
    diagnose::Note,
    journey::Journey,
    model::{Aim, TrafficPolicy},
    words::list,
};

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let ((service, port), node) = (case.port(journey)?, case.entry_node(journey)?);
    let (field, policy) = match journey.probe.aim {
        Aim::ClusterIp => ("internalTrafficPolicy", service.internal_policy),
        _ => ("externalTrafficPolicy", service.external_policy),
    };
    let answering = || port.serving().filter_map(|endpoint| endpoint.node.as_deref());
    if policy != TrafficPolicy::Local || journey.dnat().is_some() || answering().any(|each| each == node) {
        return None;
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
    Blame::elsewhere(Cause::NoLocalEndpoints, what)
        .involving([node])
        .evidence([format!("{node} runs none of its pods"), case.ending(journey)])
        .advice(format!("Send clients to those nodes, or run a pod on every node. Or let every node forward, though {cost}:"))
        .run([case.patch(&service.namespace, "service", &service.name, &format!("/spec/{field}"), "Cluster")])
        .found()
}
