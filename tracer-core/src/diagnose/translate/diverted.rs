//! Addresses that something other than the Service proxy has changed.

use super::TranslationFault;
use crate::{
    case::Case,
    dataplane::{DEFAULT_PROXY, NodeView},
    journey::{
        Hop, Journey, Origin,
        rules::{self, NamedRule},
    },
    model::{Aim, Goal, Leg, Pod, Protocol},
};

pub struct Diversion<'a> {
    pub hop: &'a Hop<'a>,
    pub rule: NamedRule<'a>,
    /// The pod that it leads to, if that has the port as a hostPort.
    pub claimant: Option<&'a Pod>,
}

pub fn by_another_rule<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Diversion<'a>> {
    let (hop, called) = (journey.dnat()?, journey.probe.to);
    let (backend, node) = (hop.packet.flow.destination, &case.recording.host(hop.node)?.netns);
    let claimant = case
        .cluster()
        .pod_with(backend.ip())
        .filter(|pod| pod.ports.iter().any(|port| port.host_port == Some(called.port())));
    let is_meant_for_another = match journey.probe.aim {
        Aim::ClusterIp => case.port(journey).is_some_and(|(service, port)| {
            !service.from_rules
                && !port.endpoints.iter().any(|each| each.address == backend)
                && NodeView::of(case.recording, hop.node).sends_to(backend) == Some(false)
                && !rules::rule_behind(case.recording, hop).is_some_and(|rule| DEFAULT_PROXY.owns(rule.hit))
        }),
        Aim::Endpoint => case.cluster().pod_with(called.ip()).is_some() && backend.ip() != called.ip(),
        Aim::Address => {
            claimant.is_some()
                && !node.has(called.ip())
                && !called.ip().is_loopback()
                && case.node_of(called.ip()) != Some(hop.node)
                && journey.hops[0].node == hop.node
        }
        _ => false,
    };
    // A proxy on the node takes such packets on purpose.
    let is_redirect = backend.ip().is_loopback() || node.has(backend.ip());
    Some(Diversion { hop, rule: rules::rule_behind(case.recording, hop)?, claimant })
        .filter(|_| is_meant_for_another && !is_redirect)
}

pub fn stale_host_port<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<TranslationFault<'a>> {
    let hop = journey.dnat()?;
    let called = journey.probe.to;
    let is_published = |port: &crate::model::PodPort| {
        (port.protocol, port.host_port) == (journey.probe.protocol, Some(called.port()))
    };
    let pod = match (&journey.probe.aim, &case.setup.subject.goal) {
        (Aim::HostPort, Goal::Pod { pod, .. }) => &**pod,
        (Aim::Address, _) if case.cluster().nodes_with(called.ip()).any(|node| node.name == hop.node) => {
            let mut pods = case.cluster().pods.iter();
            pods.find(|pod| pod.node.as_deref() == Some(hop.node) && pod.ports.iter().any(is_published))?
        }
        _ => return None,
    };
    let is_stale = !pod.host_network && !pod.addresses.contains(&hop.packet.flow.destination.ip());
    is_stale.then_some(TranslationFault::StaleHostPort { hop, pod })
}

/// A UDP server that is bound to every address answers from that of the device by which its reply leaves.
pub fn reply_source<'a>(case: &Case, journey: &'a Journey<'a>) -> Option<TranslationFault<'a>> {
    let reply = journey.leg(Leg::Reply).next().filter(|_| journey.origin() == Origin::Sent)?;
    let called = journey.destination();
    let from = reply.packet.flow.source;
    let is_same_server = journey.probe.protocol == Protocol::Udp
        && journey.arrived()
        && reply.is_beside(journey.last_of_request())
        && from.port() == called.port()
        && case.recording.host(reply.node)?.netns(reply.netns)?.has(from.ip());
    let is_expected = from == called || (journey.dnat().is_some() && from == journey.probe.to);
    (is_same_server && !is_expected).then_some(TranslationFault::OtherReplySource { node: reply.node, from })
}
