//! A probe is sent again if its drop went unreported, or if it has shown that firewall rules must be traced.
//!
//! A retry that meets the same fate takes its original's place. If none does, the original stays, with one retry
//! beside it to show that the fault comes and goes, or depends on the backend.

use std::collections::HashSet;

use itertools::Itertools as _;

use super::{Ending, Hop, HopKind, Journey, Origin, rules};
use crate::model::{Aim, ProbeId};

impl<'a> Journey<'a> {
    /// Whether the rules of the hop's namespace were being traced when this packet was sent.
    pub(crate) fn was_traced_at(&self, hop: &Hop) -> bool {
        let was_asked = self.origin() != Origin::Sent
            || self.record.rules_traced_in.contains(&(hop.node.to_owned(), hop.netns));
        was_asked && rules::are_traced(self.recording, hop.node)
    }

    /// The hops whose rules the diagnosis needs, and the kernel did not report.
    pub(crate) fn untraced_hops(&self) -> Vec<&Hop<'a>> {
        let mut hops = self.hops_that_need_rules();
        hops.retain(|hop| self.is_untraced(hop));
        hops
    }

    pub(crate) fn lacks_rule_trace(&self) -> bool {
        !self.untraced_hops().is_empty()
    }

    pub(crate) fn is_untraced(&self, hop: &Hop) -> bool {
        let flow = if let HopKind::Translate(_, before) = hop.kind { before } else { hop.packet.outer() };
        !self.was_traced_at(hop) && self.recording.hits(hop.node, hop.netns, flow).is_empty()
    }

    fn hops_that_need_rules(&self) -> Vec<&Hop<'a>> {
        if self.origin() != Origin::Sent {
            return Vec::new();
        }
        let forwarded_one_way = self.one_way_stays().into_iter().map(|(hop, _)| hop);
        let rewrite = self.odd_rewrite().filter(|hop| {
            !self.is_padded()
                && (self.has_failed() || !self.is_redirected_to_node(hop))
                && !self.passes_a_switch()
        });
        let in_client = || {
            self.rewrite_in_client().filter(|_| self.has_failed() && self.rewritten_in_connect().is_none())
        };
        let translation = rewrite.or_else(in_client).or_else(|| self.suspect_translation());
        self.firewall_stop().into_iter().chain(translation).chain(forwarded_one_way).collect()
    }

    /// Where a firewall dropped it. On a reduced node, where one may have.
    pub(crate) fn firewall_stop(&self) -> Option<&Hop<'a>> {
        // A policy drops the probe of the way back as a matter of course.
        let setup = self.recording.setup.as_ref();
        let has_policies = setup.is_some_and(|setup| !setup.subject.cluster.policies.is_empty());
        let is_expected = self.probe.aim == Aim::WayBack && has_policies;
        let has_failed =
            self.has_failed() || (self.is_padded() && !self.outcome.is_success() && !is_expected);

        let end = self.end();
        let may_be_dropped = self.ended_on_reduced_node()
            && self.is_in_host_netns(end)
            && end.kind != HopKind::Deliver
            && self.outcome != super::Outcome::NotSent;
        (has_failed && (self.dropped_by_netfilter() || may_be_dropped)).then_some(end)
    }

    /// A translation that may be the fault, and that the Service proxy's rules do not account for.
    fn suspect_translation(&self) -> Option<&Hop<'a>> {
        let hop = self.dnat()?;
        if self.has_failed() && self.may_be_rewritten_in_connect() {
            return Some(hop);
        }
        let has_known_author = self.virtual_server(hop).is_some()
            || self.rewritten_in_connect().is_some()
            || self.passes_a_switch()
            || self.is_service_proxys_alone(hop);
        (!has_known_author && (self.has_failed() || self.is_taken_by_host_port(hop))).then_some(hop)
    }

    pub(crate) fn passes_a_switch(&self) -> bool {
        self.hops.iter().any(|hop| self.enters_switch(hop))
    }

    /// Whether the node has one set of Service rules, and that set makes this translation.
    fn is_service_proxys_alone(&self, hop: &Hop) -> bool {
        let Some(rules) = self.recording.proxy_rules(hop.node) else { return false };
        let mut serving =
            rules.frontends.iter().filter(|each| each.serves(self.probe.protocol, self.probe.to));
        rules.backends.len() <= 1 && serving.any(|each| each.backends.contains(&hop.packet.flow.destination))
    }

    /// Whether a pod got it by its hostPort, though it was not addressed to that pod's node.
    fn is_taken_by_host_port(&self, hop: &Hop) -> bool {
        let called = self.probe.to;
        let setup = self.recording.setup.as_ref();
        let pod = setup.and_then(|setup| setup.subject.cluster.pod_with(hop.packet.flow.destination.ip()));
        let is_for_the_node = called.ip().is_loopback()
            || self.recording.host(hop.node).is_some_and(|host| host.netns.has(called.ip()));
        !is_for_the_node
            && !self.is_padded()
            && pod.is_some_and(|pod| pod.ports.iter().any(|port| port.host_port == Some(called.port())))
    }

    /// Whether it stopped inside a node that reports drops, with none reported.
    ///
    /// The kernel skips a tracing program that would interrupt another, and gives up on ARP in an interrupt.
    pub(crate) fn has_unreported_drop(&self) -> bool {
        self.origin() == Origin::Sent
            && self.has_failed()
            && self.drop().is_none()
            && self.ending() == Ending::Unknown
            && self.recording.saw_everything(self.end().node)
    }

    /// Whether this one was dropped for want of a neighbour, where the other stopped on its way to the same address.
    pub(crate) fn lacked_neighbour_of(&self, other: &Self) -> bool {
        self.ending() == Ending::Neighbour
            && self.end().is_beside(other.end())
            && (self.destination() == other.destination() || self.probe.retried() == Some(other.probe.id))
    }

    /// Whether this retry shows all that its original did.
    fn has_fate_of(&self, original: &Self) -> bool {
        if original.has_unreported_drop() && self.lacked_neighbour_of(original) {
            return true;
        }
        let own = self.hops_that_need_rules();
        let met_same_firewalls = original
            .hops_that_need_rules()
            .iter()
            .all(|hop| own.iter().any(|each| each.is_beside(hop) && each.packet.leg == hop.packet.leg));
        let ended_alike = match (self.firewall_stop(), original.firewall_stop()) {
            (Some(one), Some(other)) => one.is_beside(other),
            _ => self.destination() == original.destination() && self.ending() == original.ending(),
        };
        met_same_firewalls && ended_alike
    }
}

/// Leaves one retry of each probe, and removes the probe if that retry met its fate.
pub(super) fn keep_most_telling(journeys: &mut Vec<Journey>) {
    let retries = journeys.iter().filter_map(|journey| Some((journey.probe.retried()?, journey)));
    let mut hidden: HashSet<ProbeId> = HashSet::new();
    for (original, retries) in retries.into_group_map() {
        let Ok(index) = journeys.binary_search_by_key(&original, |journey| journey.probe.id) else {
            continue;
        };
        let original = &journeys[index];
        let best = retries.iter().min_by_key(|retry| {
            (!retry.has_fate_of(original), retry.destination() != original.destination())
        });
        let Some(best) = best else { continue };
        hidden.extend(retries.iter().map(|retry| retry.probe.id).filter(|&id| id != best.probe.id));
        hidden.extend(best.has_fate_of(original).then_some(original.probe.id));
    }
    journeys.retain(|journey| !hidden.contains(&journey.probe.id));
}
