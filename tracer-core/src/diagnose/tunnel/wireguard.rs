//! A packet went into WireGuard and did not come out. Either the two ends' settings disagree, or something stops the
//! encrypted packets, and with them the datagrams that were sent the same way.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::TunnelFault;
use crate::{
    case::Case,
    diagnose::{Divergence, Key, Likeness},
    journey::Journey,
    model::{Aim, Wireguard, WireguardPeer},
};

/// What one end has wrong about the other.
pub struct WrongPeer<'a> {
    pub own: End<'a>,
    pub other: End<'a>,
    pub mismatch: Mismatch<'a>,
}

/// A node, its device, and the packet's address on its side.
#[derive(Clone, Copy)]
pub struct End<'a> {
    pub node: &'a str,
    pub device: &'a Wireguard,
    pub address: IpAddr,
}

#[derive(Clone, Copy)]
pub enum Mismatch<'a> {
    /// `is_in_use` if that key is another node's, whose entry must not be replaced.
    OldKey {
        old: &'a WireguardPeer,
        is_in_use: bool,
    },
    NoPeer,
    NotAllowed {
        peer: &'a WireguardPeer,
        range: IpNet,
    },
    WrongPort {
        found: SocketAddr,
    },
}

pub fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Divergence<'a>> {
    let hop = journey.ended_in_wireguard()?;
    let flow = hop.packet.outer();
    let near = End::of(case, hop.node, hop.device?, flow.source.ip())?;
    let owner = case.recording.owner(flow.destination.ip());
    let far = owner.and_then(|owner| End::of(case, owner.name, hop.device?, flow.destination.ip()));
    // Where a hub joins them, the two know nothing of each other.
    let far = far.filter(|&far| knows(near, far) || knows(far, near));
    let mut directions = far.into_iter().flat_map(|far| [(near, far), (far, near)]);
    let wrong = directions
        .find_map(|(own, other)| Some(WrongPeer { own, other, mismatch: mismatch(case, own, other)? }));
    wrong
        .map(|wrong| Divergence::Tunnel(TunnelFault::Wireguard(wrong)))
        .or_else(|| blocked_port(case, journey))
}

fn blocked_port<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Divergence<'a>> {
    let endpoints = journey.wireguard_endpoints();
    // Only those of a single trace, and not their repeats.
    let datagrams = case.journeys.iter().filter(|each| {
        let probe = each.probe;
        probe.aim == Aim::Tunnel
            && probe.part.is_none()
            && (probe.replaces.is_none() || probe.retried().is_some())
            && endpoints.contains(&(probe.source.host.as_str(), probe.to))
    });
    datagrams
        .filter(|each| each.has_failed() && each.ended_in_wireguard().is_none())
        .find_map(|datagram| Divergence::of_witness(case, datagram, Likeness::WireguardPort))
}

impl<'a> End<'a> {
    fn of(case: &'a Case<'a>, node: &'a str, name: &str, address: IpAddr) -> Option<Self> {
        let device = case.recording.host_network(node)?.wireguard.iter().find(|each| each.device == name)?;
        Some(Self { node, device, address })
    }
}

fn knows(own: End, other: End) -> bool {
    own.device.peer_with(&other.device.public_key).is_some()
}

fn mismatch<'a>(case: &Case, own: End<'a>, other: End) -> Option<Mismatch<'a>> {
    let address = other.address;
    Some(match (own.device.peer_with(&other.device.public_key), own.device.peer_for(address)) {
        (None, Some(old)) => {
            let is_in_use = case
                .recording
                .known_hosts()
                .filter_map(|(node, _)| case.recording.host_network(node))
                .flat_map(|network| &network.wireguard)
                .any(|device| device.public_key == old.public_key);
            Mismatch::OldKey { old, is_in_use }
        }
        (None, None) => Mismatch::NoPeer,
        (Some(peer), chosen) if chosen != Some(peer) => {
            let mut ranges = case.cluster().node(other.node).into_iter().flat_map(|node| &node.pod_ranges);
            let range =
                ranges.find(|range| range.contains(&address)).copied().unwrap_or(IpNet::from(address));
            Mismatch::NotAllowed { peer, range }
        }
        (Some(peer), _) => {
            // Behind NAT, the endpoint is none of the node's addresses and may have any port.
            let is_direct = |endpoint: &SocketAddr| {
                case.recording.owner(endpoint.ip()).is_some_and(|owner| owner.name == other.node)
            };
            let found = peer
                .endpoint
                .filter(|endpoint| is_direct(endpoint) && endpoint.port() != other.device.port)?;
            Mismatch::WrongPort { found }
        }
    })
}

impl WrongPeer<'_> {
    /// The same for all nodes that have the same wrong value.
    pub fn identity(&self) -> Key {
        let value = match self.mismatch {
            Mismatch::OldKey { old, .. } => Key::of(&old.public_key),
            Mismatch::NoPeer => Key::of(()),
            Mismatch::NotAllowed { range, .. } => Key::of(range),
            Mismatch::WrongPort { found } => Key::of(found),
        };
        Key::of((&self.own.device.device, self.other.node, value))
    }
}
