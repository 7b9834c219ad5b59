//! The connections that others opened while a trace followed some addresses.

use std::net::SocketAddr;

use itertools::Itertools as _;

use crate::{
    model::{Leg, PacketKind, Sighting},
    recording::Recording,
};

pub struct RealConnection<'a> {
    /// Those of its SYN, with the host that saw each.
    pub sightings: Vec<&'a (String, Sighting)>,
    pub is_answered: bool,
}

/// A SYN and its answer have one fingerprint.
pub fn all(recording: &Recording) -> Vec<RealConnection<'_>> {
    let is_opening = |(_, each): &&(String, Sighting)| {
        each.sample.is_some_and(|sample| sample.kind == PacketKind::Opening)
    };
    let packets = recording.steps.traffic.iter().filter(is_opening).into_group_map_by(|(_, each)| each.probe);
    let connections = packets.into_iter().sorted_by_key(|(id, _)| *id).map(|(_, all)| {
        let (sightings, answers): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|(_, each)| each.packet.leg == Leg::Request);
        RealConnection { sightings, is_answered: !answers.is_empty() }
    });
    connections.filter(|each| !each.sightings.is_empty()).collect()
}

impl RealConnection<'_> {
    pub fn is_to(&self, server: SocketAddr) -> bool {
        self.sightings.iter().any(|(_, each)| each.packet.flow.destination == server)
    }

    pub fn is_from(&self, is_client: impl Fn(std::net::IpAddr) -> bool) -> bool {
        self.sightings.iter().any(|(_, each)| is_client(each.packet.flow.source.ip()))
    }
}
