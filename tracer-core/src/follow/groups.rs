//! Counts the journeys that are alike: the same client and server, the same way, and the same end.

use std::{
    collections::HashMap,
    hash::{BuildHasher as _, RandomState},
};

use itertools::Itertools as _;

use super::{Explained, Fate};
use crate::{diagnose::Cause, explain::Verdict, journey::HopKind, watch::observations::ends};

const MAX_GROUPS: usize = 1000;

pub struct Group {
    /// Counted from one, in the order in which they first came.
    pub number: usize,
    pub title: String,
    pub fate: Fate,
    pub node: String,
    pub cause: Option<Cause>,
    pub journeys: u64,
    /// More than the journeys where those are a sample.
    pub packets: u64,
}

#[derive(Default)]
pub struct Groups {
    by_shape: HashMap<u64, Group>,
    hasher: RandomState,
    pub journeys: u64,
    pub packets: u64,
    /// The packets that have no group, once there are too many.
    pub ungrouped: u64,
    /// Those that were dropped or lost for no cause that is known, or that were lost sight of.
    unexplained: u64,
    has_findings: bool,
}

impl Groups {
    /// Returns its group, unless there is no room for another.
    pub fn add(&mut self, explained: &Explained, title: impl FnOnce() -> String) -> Option<&Group> {
        let (packet, journey, cause) =
            (explained.packet, &explained.journey, explained.finding.map(|finding| finding.cause));
        self.journeys += 1;
        self.has_findings |= cause.is_some();
        self.packets += packet.weight;
        self.unexplained += u64::from(explained.is_unexplained());
        let (first, end) = (journey.hops[0].packet, packet.end(journey));
        let way = journey
            .hops
            .iter()
            .filter(|hop| matches!(hop.kind, HopKind::Receive | HopKind::Transmit | HopKind::Drop(_)));
        let way = way
            .map(|hop| (hop.node, hop.netns, hop.device, ends(hop.packet).0.ip(), ends(hop.packet).1))
            .collect_vec();
        let kind = (!first.flow.protocol.has_ports()).then_some(&packet.frame.kind);
        let drop_info = journey.drop().map(|(_, drop_info)| drop_info);
        let shape =
            self.hasher.hash_one((first.flow.protocol, kind, first.leg, way, packet.fate, drop_info, cause));
        let number = self.by_shape.len() + 1;
        if number > MAX_GROUPS && !self.by_shape.contains_key(&shape) {
            self.ungrouped += packet.weight;
            return None;
        }
        let new = || Group {
            number,
            title: title(),
            fate: packet.fate,
            node: end.node.to_owned(),
            cause,
            journeys: 0,
            packets: 0,
        };
        let group = self.by_shape.entry(shape).or_insert_with(new);
        (group.journeys, group.packets) = (group.journeys + 1, group.packets + packet.weight);
        Some(group)
    }

    pub const fn verdict(&self) -> Verdict {
        match self {
            Self { has_findings: true, .. } => Verdict::Broken,
            Self { journeys: 1.., unexplained: 0, .. } => Verdict::Healthy,
            _ => Verdict::Inconclusive,
        }
    }

    /// Those that did not get through first, and then the largest.
    pub fn sorted(&self) -> Vec<&Group> {
        let rank =
            |group: &&Group| (!group.fate.is_failure(), std::cmp::Reverse(group.packets), group.number);
        self.by_shape.values().sorted_by_key(rank).collect()
    }
}
