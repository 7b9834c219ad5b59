//! The hops that a reduced trace cannot see, where what it does see implies them.
//!
//! Such a node has TC programs on its devices and the firewall's trace, and nothing in between or in
//! its pods.

use std::sync::{Arc, LazyLock};

use itertools::Itertools as _;

use super::{BEFORE_RESENDING_NS, Hop, HopKind, Journey, Translation, rules::NamedRule};
use crate::{
    model::{
        DropInfo, Engine, Flow, Hook, Leg, LinkRole, Packet, Point, RuleHit, RuleVerdict, Sighting, SocketEnd,
    },
    recording::{Observation, Recording},
    ruleset::Action,
};

static BY_A_RULE: LazyLock<DropInfo> =
    LazyLock::new(|| DropInfo { reason: Some("NETFILTER_DROP".to_owned()), ..DropInfo::default() });

/// Forgets the copies that a bridge or switch sent to bystanders, whose freeing no hook shows.
pub fn discard_flooded(recording: &Recording, sightings: &mut Vec<(&str, &Sighting)>) {
    let on_reduced =
        sightings.iter().map(|&(name, _)| name).filter(|name| recording.is_reduced(name)).counts();
    sightings.retain(|&(name, each)| {
        let is_stray = || {
            let (host, to) = (recording.host(name)?, each.packet.outer().destination.ip());
            let link = host.netns.link(each.device.as_ref()?)?;
            Some(match (&each.point, link.role) {
                (Point::Transmit, LinkRole::PodPort) => {
                    link.bridge_port.is_some() && !host.netns(link.peer?)?.has(to)
                }
                (Point::Receive, LinkRole::Uplink) => {
                    on_reduced[name] == 1 && recording.owner(to)?.name != name
                }
                _ => false,
            })
        };
        !(on_reduced.contains_key(name) && is_stray() == Some(true))
    });
}

impl<'a> Journey<'a> {
    pub(super) fn add_unseen(&mut self) {
        for index in (0..self.hops.len()).rev() {
            if let Some(arrival) = self.arrival_in_pod(&self.hops[index]) {
                self.hops.insert(index + 1, arrival);
            }
        }
        if let Some(hop) = self.traced_translation() {
            self.add_to_leg(hop);
        }
        let is_dropped = self.last_hits().iter().any(|hit| hit.verdict == Some(RuleVerdict::Drop))
            || self.last_legacy_hit().is_some_and(|hit| {
                matches!(
                    NamedRule::of(self.recording, self.end().node, hit).action(),
                    Some(Action::Drop | Action::Reject)
                )
            });
        if is_dropped {
            self.add_to_leg(Hop {
                kind: HopKind::Drop(&BY_A_RULE),
                seen_by: vec![Hook::RuleTrace],
                ..self.end().clone()
            });
        }
    }

    fn add_to_leg(&mut self, hop: Hop<'a>) {
        self.hops.insert(self.hops.partition_point(|each| each.packet.leg <= hop.packet.leg), hop);
    }

    fn arrival_in_pod(&self, hop: &Hop<'a>) -> Option<Hop<'a>> {
        let host = self
            .recording
            .host(hop.node)
            .filter(|_| hop.kind == HopKind::Transmit && self.recording.is_reduced(hop.node))?;
        let pod = host.netns(self.link(hop).filter(|port| port.carrier)?.peer?)?;
        let to = hop.packet.icmp.map_or(hop.packet.outer().destination.ip(), |icmp| icmp.to);
        let device = Some(pod.link_with(to)?.name.as_str());
        Some(Hop { netns: pod.id, device, kind: HopKind::Receive, seen_by: Vec::new(), ..hop.clone() })
    }

    /// The rules that the packet met after its last hop, if it got no further than a reduced node.
    fn last_hits(&self) -> &'a [RuleHit] {
        if !self.ended_on_reduced_node() {
            return &[];
        }
        let end = self.end();
        self.recording.hits(end.node, end.netns, end.packet.outer())
    }

    pub(super) fn ended_on_reduced_node(&self) -> bool {
        let end = self.end();
        let has_gone_on =
            end.kind == HopKind::Transmit || matches!(self.socket_end(), Some(SocketEnd::Answered { .. }));
        !has_gone_on && self.recording.is_reduced(end.node)
    }

    /// The reduced node where a SYN came in twice and then got through. The first died before
    /// conntrack kept its backend, so the second may have drawn a better one.
    pub fn second_draw(&self) -> Option<&'a str> {
        let dnat =
            self.dnat().filter(|hop| self.outcome.is_success() && self.recording.is_reduced(hop.node))?;
        let requests = self.record.sightings.iter().filter(|(node, each)| {
            node == dnat.node && each.packet.leg == Leg::Request && !each.packet.reset
        });
        let (untranslated, translated): (Vec<&Sighting>, Vec<&Sighting>) =
            requests.map(|(_, each)| each).partition(|each| each.packet.flow.destination == self.probe.to);
        let is_sent_here = self.hops[0].is_beside(dnat);
        let came_ns = untranslated
            .iter()
            .map(|each| each.at_ns)
            .chain(is_sent_here.then_some(self.record.sent_ns))
            .min()?;
        let went_ns = translated.iter().map(|each| each.at_ns).min()?;
        (went_ns.saturating_sub(came_ns) > BEFORE_RESENDING_NS).then_some(dnat.node)
    }

    /// That engine gives no verdicts, so it takes the rule's text to know a drop.
    pub fn last_legacy_hit(&self) -> Option<&'a RuleHit> {
        self.last_hits().iter().rfind(|hit| hit.table.engine == Engine::Legacy)
    }

    /// Later rules met a packet from the same address and port, and for another destination.
    fn traced_translation(&self) -> Option<Hop<'a>> {
        let (end, before) = (self.end(), self.end().packet.flow);
        if !end.is_plain_request() || self.last_hits().is_empty() {
            return None;
        }
        let is_another_probes = |flow: &Flow| {
            let probes = self.recording.probes.values().map(Arc::as_ref);
            probes.chain(self.recording.observations().map(Observation::record)).any(|other| {
                // A later probe may draw the same port, and never come this way.
                let came_here = other.probe.source.host == end.node
                    || other.sightings.iter().any(|(node, _)| node == end.node);
                other.probe.id != self.probe.id
                    && ((came_here && other.from == Some(flow.source))
                        || other.sightings.iter().any(|(_, each)| each.packet.flow == *flow))
            })
        };
        let flows = self
            .recording
            .hosts
            .get(end.node)?
            .hits
            .keys()
            .filter(|(netns, _)| *netns == end.netns)
            .map(|(_, flow)| *flow);
        let was_seen = |flow: &Flow| self.leg(Leg::Request).any(|hop| hop.packet.flow == *flow);
        let after = flows
            .filter(|flow| {
                (flow.protocol, flow.source) == (before.protocol, before.source) && !was_seen(flow)
            })
            .exactly_one()
            .ok()
            .filter(|flow| !is_another_probes(flow))?;
        let (kind, packet) =
            (HopKind::Translate(Translation::Dnat, before), Packet { flow: after, ..end.packet });
        Some(Hop { kind, packet, seen_by: vec![Hook::RuleTrace], ..end.clone() })
    }
}
