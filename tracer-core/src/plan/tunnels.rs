//! Probes that take the way of the nodes' own traffic: WireGuard's, once a probe is lost in it, and BGP's, once a
//! pod's packet has left by the default route.

use std::net::SocketAddr;

use itertools::Itertools as _;

use super::{UNSENT, sources};
use crate::{
    dataplane::NodeView,
    journey::Journey,
    model::{Aim, BGP_PORT, MAIN_TABLE, Probe, Protocol, Style},
};

const MAX_PROBES: usize = 16;

pub fn wanted(journeys: &[Journey]) -> Vec<Probe> {
    journeys
        .iter()
        .filter(|journey| journey.has_failed())
        .flat_map(|journey| [both_ways(journey), to_bgp_peers(journey).unwrap_or_default()].concat())
        .unique()
        .take(MAX_PROBES)
        .collect()
}

/// The handshake needs both directions, whichever way the probe went.
pub fn both_ways(journey: &Journey) -> Vec<Probe> {
    journey
        .wireguard_endpoints()
        .into_iter()
        .filter_map(|(node, to)| probe(journey, node, to, Protocol::Udp))
        .collect()
}

fn to_bgp_peers(journey: &Journey) -> Option<Vec<Probe>> {
    let (end, recording) = (journey.end(), journey.recording);
    let to = end.packet.flow.destination.ip();
    let peer =
        recording.owner(to).filter(|owner| owner.name != end.node && journey.probe.aim != Aim::Tunnel)?.name;
    let has_route =
        recording.host_network(end.node)?.covering(MAIN_TABLE, to).any(|route| !route.is_default());
    let views = [end.node, peer].map(|name| NodeView::of(recording, name));
    let address = |view: &NodeView| {
        let registered = || {
            let node = recording.setup.as_ref()?.subject.cluster.node(view.name)?;
            node.addresses.iter().copied().find(|own| own.is_ipv6() == to.is_ipv6())
        };
        view.announced_address(to.is_ipv6()).map(|(_, announced)| announced.address).or_else(registered)
    };
    let pairs = [(end.node, &views[1]), (peer, &views[0])].into_iter();
    let probes = pairs
        .filter_map(|(from, view)| probe(journey, from, (address(view)?, BGP_PORT).into(), Protocol::Tcp));
    (!has_route && views.iter().any(NodeView::speaks_bgp)).then(|| probes.collect())
}

fn probe(journey: &Journey, node: &str, to: SocketAddr, protocol: Protocol) -> Option<Probe> {
    Some(Probe {
        id: UNSENT,
        source: sources::node(node, journey.recording.host(node)?, false),
        to,
        protocol,
        style: if protocol == Protocol::Tcp { Style::Syn } else { Style::Datagram },
        aim: Aim::Tunnel,
        service_port: None,
        replaces: None,
        confirms: None,
        source_port: None,
        part: None,
    })
}
