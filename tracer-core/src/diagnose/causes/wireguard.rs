//! The packet went into WireGuard and did not come out. Either the two ends' settings disagree, or
//! something stops the encrypted packets, and with them the datagrams that were sent the same way.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use itertools::Itertools as _;

use super::{Case, Cause, Explanation, Hypothesis};
use crate::{
    journey::Journey,
    model::{Probe, Wireguard},
    plan::tunnels,
    words::quote,
};

/// A node, its device, and the packet's address on its side.
#[derive(Clone, Copy)]
struct End<'a> {
    node: &'a str,
    device: &'a Wireguard,
    address: IpAddr,
}

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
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
    if let Some(hypothesis) =
        far.and_then(|far| disagreement(case, near, far).or_else(|| disagreement(case, far, near)))
    {
        return hypothesis.evidence([case.ending(journey)]).inferred().found();
    }

    let datagrams = tunnels::both_ways(journey);
    let is_one = |probe: &Probe| {
        datagrams
            .iter()
            .any(|planned_probe| Probe { id: planned_probe.id, ..probe.clone() } == *planned_probe)
    };
    let failed = case.journeys.iter().filter(|each| each.has_failed() && is_one(each.probe));
    failed.filter(|each| each.ended_in_wireguard().is_none()).find_map(|datagram| {
        match super::explain(case, datagram)? {
            Explanation::Fault(hypothesis) => {
                let why = format!(
                    "{} is the port of a WireGuard peer, and {}",
                    datagram.probe.to,
                    case.ending(journey)
                );
                hypothesis.evidence([why]).inferred().found()
            }
            Explanation::ByDesign(_) => None,
        }
    })
}

fn knows(own: End, other: End) -> bool {
    own.device.peer_with(&other.device.public_key).is_some()
}

/// What `own` has wrong about `other`.
fn disagreement(case: &Case, own: End, other: End) -> Option<Hypothesis> {
    let (name, key, address) = (&own.device.device, &other.device.public_key, other.address);
    let set = |settings: String| format!("wg set {} {settings}", quote(name));
    let (what, command) = match (own.device.peer_with(key), own.device.peer_for(address)) {
        (None, Some(old)) => {
            let endpoint = old
                .endpoint
                .map_or(String::new(), |endpoint| format!(" endpoint {}", quote(&endpoint.to_string())));
            // Another node's entry must not be replaced.
            let is_in_use = case
                .recording
                .known_hosts()
                .filter_map(|(node, _)| case.recording.host_network(node))
                .flat_map(|network| &network.wireguard)
                .any(|device| device.public_key == old.public_key);
            (
                format!(
                    "{name} knows {} by the public key {}, but its key is {key}.",
                    other.node, old.public_key
                ),
                (!is_in_use).then(|| {
                    set(format!(
                        "peer {} remove peer {}{endpoint} allowed-ips {}",
                        quote(&old.public_key),
                        quote(key),
                        old.allowed.iter().join(",")
                    ))
                }),
            )
        }
        (None, None) => (format!("{name} has no peer for {}, whose public key is {key}.", other.node), None),
        (Some(peer), chosen) if chosen != Some(peer) => {
            let mut ranges = case.cluster().node(other.node).into_iter().flat_map(|node| &node.pod_ranges);
            let range =
                ranges.find(|range| range.contains(&address)).copied().unwrap_or(IpNet::from(address));
            (
                format!(
                    "the allowed IPs of {name}'s peer {} leave out {range}, so it carries nothing to or from there.",
                    other.node
                ),
                Some(set(format!(
                    "peer {} allowed-ips {}",
                    quote(key),
                    peer.allowed.iter().chain([&range]).join(",")
                ))),
            )
        }
        (Some(peer), _) => {
            // Behind NAT, the endpoint is none of the node's addresses and may have any port.
            let is_direct = |endpoint: &SocketAddr| {
                case.recording.owner(endpoint.ip()).is_some_and(|owner| owner.name == other.node)
            };
            let found = peer
                .endpoint
                .filter(|endpoint| is_direct(endpoint) && endpoint.port() != other.device.port)?;
            let expected = SocketAddr::new(found.ip(), other.device.port);
            (
                format!(
                    "{name} sends the traffic for {} to {found}, but that node listens on {expected}.",
                    other.node
                ),
                Some(set(format!("peer {} endpoint {}", quote(key), quote(&expected.to_string())))),
            )
        }
    };
    let by_hand = if command.is_some() { " Or correct it by hand:" } else { "" };
    let hypothesis =
        Hypothesis::on(own.node, Cause::OverlayMisconfigured, format!("the WireGuard device {what}"));
    Some(
        hypothesis
            .advice(format!("Restart the CNI's agent there, which writes the peers.{by_hand}"))
            .run(command),
    )
}
