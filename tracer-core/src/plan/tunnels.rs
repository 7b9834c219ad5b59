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
    let probe = |(node, to)| {
        Some(Probe {
            id: UNSENT,
            source: sources::node(node, journey.recording.host(node)?, false),
            to,
            protocol: Protocol::Udp,
            style: Style::Datagram,
            aim: Aim::Tunnel,
            service_port: None,
            replaces: None,
            confirms: None,
            part: None,
        })
    };
    journey.wireguard_endpoints().into_iter().filter_map(probe).collect()
}
