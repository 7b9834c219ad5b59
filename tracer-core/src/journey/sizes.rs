//! What the padded probes on each path say about the sizes that it carries.

use itertools::Itertools as _;

use super::{HopKind, Journey, Outcome};
use crate::model::{Leg, NetnsId, Point, SocketEnd, SocketError, Style};

/// All padded probes from one source to one address.
pub struct SizedPath<'j, 'a> {
    /// The first one sent, which has the size that a connection would use.
    pub full: &'j Journey<'a>,
    pub probes: Vec<&'j Journey<'a>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// The full size gets through, or the sender is told to send less, which it does.
    None,
    /// `passes` gets through, and everything from `vanishes` up is lost without a word.
    Between { passes: u32, vanishes: u32 },
    /// It is lost, and no smaller size has got through yet.
    Below(u32),
    /// The losses do not go by size.
    Unclear,
}

pub fn paths<'j, 'a>(journeys: &'j [Journey<'a>]) -> Vec<SizedPath<'j, 'a>> {
    let padded = || journeys.iter().filter(|journey| journey.is_padded());
    let key = |journey: &Journey<'a>| (&journey.probe.source, journey.probe.to);
    let path = |full| SizedPath { full, probes: padded().filter(|each| key(each) == key(full)).collect() };
    padded().unique_by(|journey| key(journey)).map(path).collect()
}

impl SizedPath<'_, '_> {
    pub fn limit(&self) -> Limit {
        if self.full.outcome == Outcome::Ok || self.probes.iter().any(|probe| probe.was_told_too_big()) {
            return Limit::None;
        }
        let (passed, lost): (Vec<&&Journey>, Vec<&&Journey>) =
            self.probes.iter().partition(|probe| probe.outcome == Outcome::Ok);
        let has_other_cause = |probe: &&&Journey| {
            probe.dropped_by_netfilter() || !matches!(probe.outcome, Outcome::Lost | Outcome::Dropped)
        };
        match (passed.iter().map(|probe| probe.size()).max(), lost.iter().map(|probe| probe.size()).min()) {
            _ if lost.iter().any(has_other_cause) || self.full.recording.lost_events() > 0 => Limit::Unclear,
            (None, Some(vanishes)) => Limit::Below(vanishes),
            (Some(passes), Some(vanishes)) if passes < vanishes => Limit::Between { passes, vanishes },
            _ => Limit::Unclear,
        }
    }
}

impl Journey<'_> {
    pub const fn size(&self) -> u32 {
        if let Style::Padded(size) = self.probe.style { size } else { 0 }
    }

    /// Its own socket has refused it.
    pub(crate) fn is_too_long_to_send(&self) -> bool {
        self.is_padded() && self.socket_end().and_then(SocketEnd::error) == Some(SocketError::TooLong)
    }

    /// Whether it is for an address of the namespace that sent it, as a node's call to its own NodePort is.
    pub(crate) fn calls_own_address(&self) -> bool {
        let source = &self.probe.source;
        let netns = self.recording.host(&source.host).and_then(|host| host.netns(source.netns));
        netns.is_some_and(|netns| netns.has(self.probe.to.ip()))
    }

    /// The host and the namespace whose firewall dropped the error that says that it is too big.
    pub(crate) fn too_big_filtered_at(&self) -> Option<(&str, NetnsId)> {
        self.record.sightings.iter().find_map(|(host, sighting)| {
            let is_filtered = matches!(&sighting.point, Point::Drop(drop_info) if drop_info.by_netfilter());
            (is_filtered && sighting.packet.icmp?.is_too_big()).then_some((host.as_str(), sighting.netns))
        })
    }

    /// Whether path MTU discovery works here: the error got all the way back to the sender.
    pub fn was_told_too_big(&self) -> bool {
        self.too_big_filtered_at().is_none()
            && self.leg(Leg::Error).any(|hop| {
                hop.kind == HopKind::Receive
                    && hop.is_beside(&self.hops[0])
                    && hop.packet.icmp.is_some_and(|icmp| icmp.is_too_big())
            })
    }
}
