//! The packet went into WireGuard and did not come out. Either the two ends' settings disagree, or
//! something stops the encrypted packets, and with them the datagrams that were sent the same way.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use itertools::Itertools as _;

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::proposal::{Edits, Proposal},
    journey::{Journey, needs::Need},
    model::{Aim, Wireguard, WireguardPeer},
    words::quote,
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::OverlayMisconfigured), Endings::ANY, |case, journey| {
    Some(detect(case, journey)?.describe(case, journey).into())
})
.needs(&[Need::Networks]);

/// A node, its device, and the packet's address on its side.
#[derive(Clone, Copy)]
struct End<'a> {
    node: &'a str,
    device: &'a Wireguard,
    address: IpAddr,
}

enum TunnelFault<'a> {
    /// What the first end has wrong about the second.
    Settings(End<'a>, End<'a>, Mismatch<'a>),
    /// A datagram for a peer's port failed, and has this cause.
    Blocked { port: SocketAddr, cause: Box<Hypothesis> },
}

#[derive(Clone, Copy)]
enum Mismatch<'a> {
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

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<TunnelFault<'a>> {
    let hop = journey.ended_in_wireguard()?;
    let flow = hop.packet.outer();
    let end = |node: &'a str, address| {
        let device = case
            .recording
            .host_network(node)?
            .wireguard
            .iter()
            .find(|each| Some(each.device.as_str()) == hop.device)?;
        Some(End { node, device, address })
    };
    let near = end(hop.node, flow.source.ip())?;
    let far =
        case.recording.owner(flow.destination.ip()).and_then(|owner| end(owner.name, flow.destination.ip()));
    // Where a hub joins them, the two know nothing of each other.
    let far = far.filter(|far| knows(near, *far) || knows(*far, near));
    let wrong = |own, other| Some(TunnelFault::Settings(own, other, mismatch(case, own, other)?));
    far.and_then(|far| wrong(near, far).or_else(|| wrong(far, near))).or_else(|| blocked(case, journey))
}

fn blocked<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<TunnelFault<'a>> {
    let endpoints = journey.wireguard_endpoints();
    let took_its_way = |each: &Journey| {
        let probe = each.probe;
        // Only those of a single trace, and not their repeats.
        probe.aim == Aim::Tunnel
            && probe.part.is_none()
            && (probe.replaces.is_none() || probe.retried().is_some())
            && endpoints.contains(&(probe.source.host.as_str(), probe.to))
    };
    let failed = case.journeys.iter().filter(|each| each.has_failed() && took_its_way(each));
    failed.filter(|each| each.ended_in_wireguard().is_none()).find_map(|datagram| {
        Some(TunnelFault::Blocked {
            port: datagram.probe.to,
            cause: super::explain(case, datagram)?.fault()?,
        })
    })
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

impl TunnelFault<'_> {
    fn describe(self, case: &Case, journey: &Journey) -> Hypothesis {
        let end = case.describe_end(journey);
        match self {
            Self::Settings(own, other, mismatch) => {
                mismatch.describe(case, own, other).or_by_its_agent(case).evidence([end])
            }
            Self::Blocked { port, cause } => {
                cause.evidence([format!("{port} is the port of a WireGuard peer, and {end}")])
            }
        }
        .inferred()
    }
}

impl Mismatch<'_> {
    fn describe(self, case: &Case, own: End, other: End) -> Hypothesis {
        let (name, key, peer_node) = (&own.device.device, &other.device.public_key, other.node);
        let set = |settings: String| {
            Proposal::repair(Edits::Device(name.clone()), format!("wg set {} {settings}", quote(name)))
        };
        let (what, command) = match self {
            Self::OldKey { old, is_in_use } => {
                let endpoint = old
                    .endpoint
                    .map_or(String::new(), |endpoint| format!(" endpoint {}", quote(&endpoint.to_string())));
                let replacement = format!(
                    "peer {} remove peer {}{endpoint} allowed-ips {}",
                    quote(&old.public_key),
                    quote(key),
                    old.allowed.iter().join(",")
                );
                (
                    format!(
                        "{name} knows {peer_node} by the public key {}, but its key is {key}.",
                        old.public_key
                    ),
                    (!is_in_use).then(|| set(replacement)),
                )
            }
            Self::NoPeer => (format!("{name} has no peer for {peer_node}, whose public key is {key}."), None),
            Self::NotAllowed { peer, range } => (
                format!(
                    "the allowed IPs of {name}'s peer {peer_node} leave out {range}, so it carries nothing \
                     to or from there."
                ),
                Some(set(format!(
                    "peer {} allowed-ips {}",
                    quote(key),
                    peer.allowed.iter().chain([&range]).join(",")
                ))),
            ),
            Self::WrongPort { found } => {
                let expected = SocketAddr::new(found.ip(), other.device.port);
                (
                    format!(
                        "{name} sends the traffic for {peer_node} to {found}, but that node listens on \
                         {expected}."
                    ),
                    Some(set(format!("peer {} endpoint {}", quote(key), quote(&expected.to_string())))),
                )
            }
        };
        let wrong_value = match self {
            Self::OldKey { old, .. } => (Some(&old.public_key), None, None),
            Self::NoPeer => (None, None, None),
            Self::NotAllowed { range, .. } => (None, Some(range), None),
            Self::WrongPort { found } => (None, None, Some(found)),
        };

        Hypothesis::on(own.node, Cause::OverlayMisconfigured, format!("the WireGuard device {what}"))
            .key((name, peer_node, wrong_value))
            .advice("Restart the CNI's agent there, which writes the peers.")
            .stopgap(case, "Or correct it by hand:", command)
    }
}
