//! A `Local` traffic policy, on a node without a pod of the Service. That is its purpose, so it is
//! a fault only on a path that the user asked about.

use itertools::Itertools as _;

use super::{Case, Cause, CauseRule, Endings, Explanation, Hypothesis, Note, Of};
use crate::{
    case::proposal::{Opens, Proposal},
    dataplane::NodeView,
    journey::Journey,
    model::{Aim, Endpoint, EndpointState, Service, SourceKind, TrafficPolicy},
    words::list,
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::NoLocalEndpoints), Endings::ANY, |case, journey| {
    Some(detect(case, journey)?.describe(case, journey))
});

struct NoLocalPod<'a> {
    service: &'a Service,
    node: &'a str,
    /// The one of the Service's that says `Local`.
    field: &'static str,
    answering: Vec<&'a str>,
    /// The node's own endpoint, if its clients have no other.
    unready: Option<&'a Endpoint>,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<NoLocalPod<'a>> {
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
    let mut own = port.endpoints.iter().filter(|each| each.node.as_deref() == Some(node));
    let unready =
        own.find(|each| each.state == EndpointState::Unready && journey.probe.aim == Aim::ClusterIp);
    Some(NoLocalPod { service, node, field, answering: answering().unique().collect(), unready })
}

fn is_the_policys_doing<'a>(case: &Case<'a>, journey: &Journey<'a>, node: &str) -> bool {
    let (source, is_external) = (&journey.probe.source, journey.probe.aim != Aim::ClusterIp);
    if let Some(hop) = journey.dnat() {
        // IPVS then sends to another node's pod without masquerading, and the reply goes astray.
        return is_external && source.kind != SourceKind::Pod && journey.virtual_server(hop).is_some();
    }
    let is_exempt = is_external && source.kind == SourceKind::Node && source.host == node;
    // A Service proxy writes a rule even for a node without a pod.
    let mut nodes = case.recording.known_hosts().map(|(name, _)| NodeView::of(case.recording, name));
    let lacks_rules = nodes.any(|each| each.frontends().is_some())
        && case.frontends(node, journey).is_some_and(|own| own.is_empty());
    !is_exempt && !lacks_rules
}

impl NoLocalPod<'_> {
    fn opening_to_cluster(&self, case: &Case) -> Proposal {
        let (service, field) = (self.service, format!("/spec/{}", self.field));
        case.replacement(&service.namespace, "service", &service.name, &field, "Cluster")
            .opening(Opens::new(format!("Service {}", service.full_name()), "its clients on every node"))
    }

    fn describe(&self, case: &Case, journey: &Journey) -> Explanation {
        let &Self { service, node, field, .. } = self;
        let name = service.full_name();
        if let Some(endpoint) = self.unready {
            let what = format!(
                "Service {name} has {field}: Local, and its pod there is not ready, so that node's clients \
                 get no answer."
            );
            return Hypothesis::on(node, Cause::NoLocalEndpoints, what)
                .key(("unready", &name))
                .of_server(&name)
                .evidence([
                    format!("{} is not ready", case.named(endpoint.address)),
                    case.describe_end(journey),
                ])
                .advice("Fix what keeps that pod from being ready; the network is not at fault.")
                .into();
        }
        if let Some(endpoint) = service
            .endpoints()
            .find(|each| each.node.is_none())
            .filter(|_| self.answering.is_empty() && !service.from_rules)
        {
            let what = format!(
                "Service {name} has {field}: Local, and its endpoints have no nodeName, so no node finds a \
                 local endpoint."
            );
            return Hypothesis::elsewhere(Cause::NoLocalEndpoints, what)
                .key(("no node", &name))
                .evidence([format!(
                    "the EndpointSlice lists {} without a node",
                    case.named(endpoint.address)
                )])
                .advice(
                    "Have whatever writes the EndpointSlice fill in nodeName. Or let every node forward, \
                     though the pods then no longer see their clients' addresses:",
                )
                .run(case, [self.opening_to_cluster(case)])
                .into();
        }
        let source = &journey.probe.source;
        if journey.probe.aim == Aim::External
            && source.kind == SourceKind::Pod
            && source.host == node
            && journey.dropped_by_netfilter()
        {
            let what = format!(
                "the Service proxy treats its pods as outside clients, and drops their calls to {} since \
                 Service {name} has {field}: Local. Pods are meant to be exempt.",
                journey.probe.to
            );
            return Hypothesis::on(node, Cause::NoLocalEndpoints, what)
                .key(("pods", &name))
                .evidence([case.describe_end(journey)])
                .advice(
                    "Tell kube-proxy how to know its pods: clusterCIDR, or a detectLocalMode that fits the \
                     CNI. Until then, have pods call the Service by its name.",
                )
                .into();
        }
        let key = (&name, field, &self.answering);
        let answering = if self.answering.is_empty() {
            "none of the traced nodes".to_owned()
        } else {
            list(&self.answering)
        };
        let what = format!(
            "Service {name} has {field}: Local, so only the nodes that run one of its pods answer: \
             {answering}."
        );
        // A load balancer checks each node, and calls only those that answer.
        let is_balanced = matches!(journey.probe.aim, Aim::NodePort(_))
            && !service.balancer_ips.is_empty()
            && case.setup.subject.goal == crate::model::Goal::Service;
        if !source.requested || is_balanced {
            let note = Note::new("no-local-endpoints", format!("{what} That is by design."));
            return Explanation::by_design(Cause::NoLocalEndpoints, key, note);
        }
        let cost = if journey.probe.aim == Aim::ClusterIp {
            "traffic then crosses nodes"
        } else {
            "the pods then no longer see their clients' addresses"
        };
        Hypothesis::elsewhere(Cause::NoLocalEndpoints, what)
            .key(key)
            .involving([node])
            .evidence([format!("{node} runs none of its pods"), case.describe_end(journey)])
            .advice(format!(
                "Send clients to those nodes, or run a pod on every node. Or let every node forward, though \
                 {cost}:"
            ))
            .run(case, [self.opening_to_cluster(case)])
            .into()
    }
}
