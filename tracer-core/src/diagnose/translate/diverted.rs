//! Addresses that something other than the Service proxy has changed.

use super::TranslationFault;
use crate::{
    case::{Case, neighbours},
    dataplane::{DEFAULT_PROXY, NodeView},
    diagnose::suspects::{self, Suspect},
    journey::{
        Ending, Hop, HopKind, Journey, Origin, Translation,
        rules::{self, NamedRule},
    },
    model::{Aim, Goal, Leg, Pod, Protocol},
    ruleset::Rewrite,
};

pub struct Diversion<'a> {
    pub hop: &'a Hop<'a>,
    pub author: Author<'a>,
    /// The pod that it leads to, if that has the port as a hostPort.
    pub claimant: Option<&'a Pod>,
}

pub enum Author<'a> {
    Rule(NamedRule<'a>),
    /// The trace named no NAT rule. These set an address or a port without NAT.
    Unnamed(Vec<Suspect<'a>>),
}

pub fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Diversion<'a>> {
    let hop = unexpected_rewrite(case, journey)?;
    let author = if let Some(rule) = rules::rule_behind(case.recording, hop) {
        Author::Rule(rule)
    } else {
        let setters = suspects::rewriting(case, hop, Rewrite::Address);
        // A switch has addresses of its own. With hops missing, two packets may look like one that was changed.
        let is_pods_address = journey.odd_rewrite().is_some()
            && matches!(hop.kind, HopKind::Translate(Translation::Dnat, _))
            && !journey.passes_a_switch()
            && case.recording.lost_events() == 0;
        (is_pods_address || !setters.is_empty()).then_some(Author::Unnamed(setters))?
    };
    Some(Diversion { hop, author, claimant: claimant(case, journey, hop) })
}

/// The hop at which a node gave the request an address that the API does not ask for.
pub fn unexpected_rewrite<'j, 'a>(case: &Case<'a>, journey: &'j Journey<'a>) -> Option<&'j Hop<'a>> {
    if let Some(hop) = journey.odd_rewrite() {
        // A proxy on the node takes such packets on purpose, if it runs.
        return (!journey.is_redirected_to_node(hop) || leads_nowhere(case, journey)).then_some(hop);
    }
    if let Some(hop) =
        journey.rewrite_in_client().filter(|hop| rules::rule_behind(case.recording, hop).is_some())
    {
        return case
            .port(journey)
            .is_some_and(|(_, port)| !port.may_use(hop.packet.flow.destination))
            .then_some(hop);
    }
    let hop = journey.dnat()?;
    let backend = hop.packet.flow.destination;
    let rule = rules::rule_behind(case.recording, hop);
    if rule.as_ref().is_some_and(|rule| DEFAULT_PROXY.owns(rule.hit)) {
        return None;
    }
    let is_meant_for_another = match case.port(journey) {
        Some((service, port)) if journey.probe.aim.is_frontend() => {
            !service.from_rules
                && !service.has_address(backend.ip())
                && !port.endpoints.iter().any(|each| each.address == backend)
                && NodeView::of(case.recording, hop.node).sends_to(backend) == Some(false)
                && (!journey.is_redirected_to_node(hop) || leads_nowhere(case, journey))
        }
        _ => {
            let called = journey.probe.to.ip();
            let is_for_another_host = journey.probe.aim == Aim::Address
                && !case.recording.host(hop.node)?.netns.has(called)
                && !called.is_loopback()
                && case.node_of(called) != Some(hop.node)
                && journey.hops[0].node == hop.node;
            is_for_another_host
                && (claimant(case, journey, hop).is_some()
                    || (rule.is_some() && leads_nowhere(case, journey)))
        }
    };
    is_meant_for_another.then_some(hop)
}

/// Whether nothing is at the address that the request was given.
pub fn leads_nowhere(case: &Case, journey: &Journey) -> bool {
    let is_silent = neighbours::failed_to_resolve(case, journey)
        .is_some_and(|(next, _)| next == journey.destination().ip());
    journey.end().is_plain_request() && (journey.ending() == Ending::NoSocket || is_silent)
}

fn claimant<'a>(case: &Case<'a>, journey: &Journey, hop: &Hop) -> Option<&'a Pod> {
    let pod = case.cluster().pod_with(hop.packet.flow.destination.ip())?;
    pod.ports.iter().any(|port| port.host_port == Some(journey.probe.to.port())).then_some(pod)
}

/// A node that translated the request let the reply pass as it was, and has rules that keep packets from conntrack.
pub fn reply_left_translated<'a>(case: &Case<'a>, journey: &'a Journey<'a>) -> Option<TranslationFault<'a>> {
    let hop = journey.reply_left_translated()?;
    let exemptions = suspects::rewriting(case, hop, Rewrite::Tracking);
    (!exemptions.is_empty()).then_some(TranslationFault::UntrackedReply(hop, exemptions))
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
