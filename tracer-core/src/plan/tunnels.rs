//! Datagrams that take the way of a WireGuard tunnel's own packets, once a probe is lost in it.

use itertools::Itertools as _;

use super::{UNSENT, sources};
use crate::{
    journey::Journey,
    model::{Aim, Probe, Protocol, Style},
};

const MAX_PROBES: usize = 16;

pub fn wanted(journeys: &[Journey]) -> Vec<Probe> {
    journeys
        .iter()
        .filter(|journey| journey.has_failed())
        .flat_map(both_ways)
        .unique()
        .take(MAX_PROBES)
        .collect()
}

/// The handshake needs both directions, whichever way the probe went.
pub fn both_ways(journey: &Journey) -> Vec<Probe> {
    let Some(hop) = journey.ended_in_wireguard() else { return Vec::new() };
    let (recording, flow) = (journey.recording, hop.packet.outer());
    let far = recording.owner(flow.destination.ip()).map(|owner| (owner.name, flow.source.ip()));
    let probe = |(node, toward)| {
        let mut devices = recording.host_network(node)?.wireguard.iter();
        Some(Probe {
            id: UNSENT,
            source: sources::node(node, recording.host(node)?, false),
            to: devices.find_map(|device| device.peer_for(toward))?.endpoint?,
            protocol: Protocol::Udp,
            style: Style::Datagram,
            aim: Aim::Tunnel,
            service_port: None,
            replaces: None,
            confirms: None,
            part: None,
        })
    };
    [(hop.node, flow.destination.ip())].into_iter().chain(far).filter_map(probe).collect()
}
