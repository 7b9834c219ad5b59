//! A `Local` traffic policy, on a node without a pod of the Service.

use itertools::Itertools as _;

use crate::{
    case::Case,
    dataplane::NodeView,
    diagnose::{Blame, Cause},
    journey::Journey,
    model::{Aim, Endpoint, EndpointState, Goal, Probe, Service, SourceKind, TrafficPolicy},
};

pub struct NoLocalPod<'a> {
    pub service: &'a Service,
    pub node: &'a str,
    /// The field of the Service that says `Local`.
    pub field: &'static str,
    /// The nodes that have a pod.
    pub answering: Vec<&'a str>,
    pub reason: Reason<'a>,
}

/// To serve only some nodes is the policy's purpose, so it takes one of the first four to make that a fault.
pub enum Reason<'a> {
    /// The node has a pod, and its clients have no other.
    OwnPodUnready(&'a Endpoint),
    EndpointWithoutNode(&'a Endpoint),
    /// Pods are meant to be exempt, and the Service proxy does not know its own.
    PodTakenForOutsider,
    AskedAbout,
    Intended,
}

pub fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<NoLocalPod<'a>> {
    let (service, port) = case.port(journey)?;
    let node = case.entry_node(journey)?;
    let (field, policy) = match journey.probe.aim {
        Aim::ClusterIp => ("internalTrafficPolicy", service.internal_policy),
        _ => ("externalTrafficPolicy", service.external_policy),
    };
    if policy != TrafficPolicy::Local {
        return None;
    }
    let answering = port.serving().filter_map(|endpoint| endpoint.node.as_deref()).unique().collect_vec();
    if answering.contains(&node) || !is_the_policys_doing(case, journey, node) {
        return None;
    }
    let Probe { aim, source, .. } = journey.probe;
    let unready = port
        .endpoints
        .iter()
        .find(|each| each.node.as_deref() == Some(node) && each.state == EndpointState::Unready);
    let unplaced = service.endpoints().find(|each| each.node.is_none());
    // A load balancer checks each node, and calls only those that answer.
    let is_balanced = matches!(aim, Aim::NodePort(_))
        && !service.balancer_ips.is_empty()
        && case.setup.subject.goal == Goal::Service;
    let is_own_pod = source.kind == SourceKind::Pod && source.host == node;
    let reason = match (unready, unplaced) {
        (Some(endpoint), _) if *aim == Aim::ClusterIp => Reason::OwnPodUnready(endpoint),
        (_, Some(endpoint)) if answering.is_empty() && !service.from_rules => {
            Reason::EndpointWithoutNode(endpoint)
        }
        _ if *aim == Aim::External && is_own_pod && journey.dropped_by_netfilter() => {
            Reason::PodTakenForOutsider
        }
        _ if source.requested && !is_balanced => Reason::AskedAbout,
        _ => Reason::Intended,
    };
    Some(NoLocalPod { service, node, field, answering, reason })
}

fn is_the_policys_doing<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>, node: &str) -> bool {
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

impl<'a> NoLocalPod<'a> {
    pub fn blame(&self) -> Blame<'a> {
        const CAUSE: Cause = Cause::NoLocalEndpoints;
        let name = self.service.full_name();
        let policy = (&name, self.field, &self.answering);
        match self.reason {
            Reason::OwnPodUnready(_) => Blame::on(self.node, CAUSE).key(("unready", &name)).of_server(&name),
            Reason::EndpointWithoutNode(_) => Blame::elsewhere(CAUSE).key(("no node", &name)),
            Reason::PodTakenForOutsider => Blame::on(self.node, CAUSE).key(("pods", &name)),
            Reason::AskedAbout => Blame::elsewhere(CAUSE).key(policy).involving([self.node]),
            Reason::Intended => Blame::intended(CAUSE).key(policy),
        }
    }
}
