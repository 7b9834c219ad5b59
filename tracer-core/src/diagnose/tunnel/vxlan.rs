//! The two ends of a VXLAN tunnel disagree: about the MAC, the address, the VNI or the port.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools as _;

use crate::{
    case::{Case, routing::pod_network_node},
    journey::{Hop, HopKind, Journey},
    model::{Host, Link, LinkRole, Network, TunnelPeer},
};

const ANY_MAC: &str = "00:00:00:00:00:00";

/// One sender's way to one other node.
pub struct Tunnel<'a> {
    pub sender: &'a str,
    pub near: &'a Link,
    pub network: &'a Network,
    pub receiver: &'a str,
    pub far_host: &'a Host,
    pub far: &'a Link,
    pub gateway: IpAddr,
}

pub struct Misconfigured<'a> {
    pub tunnel: Tunnel<'a>,
    pub mismatch: Mismatch<'a>,
}

pub enum Mismatch<'a> {
    /// One end has another VNI and port than most nodes.
    Parameters {
        node: &'a str,
        device: &'a str,
        found: (u32, u16),
        expected: (u32, u16),
    },
    /// No node knows the far device's present MAC, so it is the device that has changed.
    MacChanged {
        old: &'a str,
        actual: &'a str,
        known_on: Vec<&'a str>,
    },
    NeighbourEntry {
        believed: Option<&'a str>,
        actual: &'a str,
    },
    ForwardingEntry {
        mac: &'a str,
        found: Option<IpAddr>,
        expected: IpAddr,
        is_shared: bool,
    },
    /// The near device sends from this address, which its node does not have.
    LostSource(IpAddr),
    /// The entry has the right address, with a VNI, a port or an uplink of its own by which nothing gets there.
    EntryOverrides(&'a TunnelPeer),
}

impl Mismatch<'_> {
    /// Whether the CNI's agent would mend it by catching up, as opposed to being configured so.
    pub const fn is_out_of_date(&self) -> bool {
        !matches!(
            self,
            Self::Parameters { .. } | Self::LostSource(_) | Self::ForwardingEntry { is_shared: true, .. }
        )
    }
}

pub fn check<'a>(
    case: &'a Case<'a>,
    journey: &'a Journey<'a>,
    hop: &'a Hop<'a>,
) -> Option<Misconfigured<'a>> {
    let tunnel = tunnel_at(case, journey, hop)?;
    // Once the far node has taken the inner packet as its own, the tunnel has done its part.
    let has_come_out =
        journey.failing_leg().any(|hop| hop.kind == HopKind::Decap && hop.node == tunnel.receiver);
    if has_come_out && !journey.drop().is_some_and(|(_, drop_info)| drop_info.as_meant_for_another_host()) {
        return None;
    }
    let mismatch = parameters(case, &tunnel)
        .or_else(|| lost_source(case, &tunnel))
        .or_else(|| neighbour(case, &tunnel))
        .or_else(|| destination(case, journey, &tunnel))
        .or_else(|| overrides(&tunnel))?;
    Some(Misconfigured { tunnel, mismatch })
}

fn tunnel_at<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>, hop: &'a Hop<'a>) -> Option<Tunnel<'a>> {
    let to = hop.packet.flow.destination.ip();
    let route = journey.lookup(hop, false)?.usable()?;
    let near = case
        .recording
        .link(hop.node, hop.netns, route.device.as_ref()?)
        .filter(|link| link.vxlan.as_ref().is_some_and(|own| !own.external))?;
    let receiver = pod_network_node(case, to).filter(|&receiver| receiver != hop.node)?;
    let far_host = case.recording.host(receiver)?;
    let far = far_host
        .netns
        .link(&near.name)
        .or_else(|| far_host.netns.links.iter().find(|link| link.vxlan.is_some()))?;
    Some(Tunnel {
        sender: hop.node,
        near,
        network: case.network(hop)?,
        receiver,
        far_host,
        far,
        gateway: route.gateway.unwrap_or(to),
    })
}

fn parameters<'a>(case: &Case, tunnel: &Tunnel<'a>) -> Option<Mismatch<'a>> {
    let of = |link: &Link| link.vxlan.as_ref().map(|own| (own.vni, own.port));
    let (near, far) = (of(tunnel.near)?, of(tunnel.far)?);
    let votes = |wanted: &(u32, u16)| {
        case.recording
            .known_hosts()
            .filter(|(_, host)| host.netns.links.iter().any(|link| of(link).as_ref() == Some(wanted)))
            .count()
    };
    let (node, link, found, expected) = if votes(&near) < votes(&far) {
        (tunnel.sender, tunnel.near, near, far)
    } else {
        (tunnel.receiver, tunnel.far, far, near)
    };
    (found != expected).then_some(Mismatch::Parameters { node, device: &link.name, found, expected })
}

fn lost_source<'a>(case: &Case, tunnel: &Tunnel) -> Option<Mismatch<'a>> {
    let source = tunnel.near.vxlan.as_ref()?.local.filter(|source| !source.is_unspecified())?;
    (!case.recording.host(tunnel.sender)?.netns.has(source)).then_some(Mismatch::LostSource(source))
}

fn neighbour<'a>(case: &'a Case<'a>, tunnel: &Tunnel<'a>) -> Option<Mismatch<'a>> {
    let Tunnel { receiver, gateway, .. } = *tunnel;
    let (device, actual) = (&tunnel.near.name, tunnel.far.mac.as_ref()?);
    let believed = tunnel.network.neighbour(gateway, device).and_then(|entry| entry.mac.as_ref());
    let can_flood =
        tunnel.network.tunnel_peers.iter().any(|peer| peer.device == *device && peer.mac == ANY_MAC);
    if believed == Some(actual) || (believed.is_none() && can_flood) {
        return None;
    }
    let networks = case
        .recording
        .known_hosts()
        .filter(|(name, _)| *name != receiver)
        .filter_map(|(name, _)| Some((name, case.recording.host_network(name)?)));
    let beliefs = networks
        .filter_map(|(name, network)| Some((name, network.neighbour(gateway, device)?.mac.as_ref()?)))
        .collect_vec();
    if let Some(old) = believed.filter(|old| beliefs.iter().all(|(_, mac)| mac == old)) {
        // The fix needs the far end's own entries.
        case.recording.host_network(receiver)?;
        return Some(Mismatch::MacChanged {
            old,
            actual,
            known_on: beliefs.iter().map(|&(name, _)| name).collect(),
        });
    }
    Some(Mismatch::NeighbourEntry { believed: believed.map(String::as_str), actual })
}

fn destination<'a>(case: &Case, journey: &Journey, tunnel: &Tunnel<'a>) -> Option<Mismatch<'a>> {
    let receiver = tunnel.receiver;
    let (device, mac) = (&tunnel.near.name, tunnel.far.mac.as_ref()?);
    let entry =
        |mac: &str| tunnel.network.tunnel_peers.iter().find(|peer| peer.device == *device && peer.mac == mac);
    let found = entry(mac).map(|peer| peer.destination);
    let is_its_own =
        |address: IpAddr| case.recording.owner(address).is_some_and(|owner| owner.name == receiver);
    let node = case.cluster().node(receiver);
    // Behind NAT, the right address is on none of the node's devices.
    let is_public = |address: IpAddr| {
        case.recording.owners(address).next().is_none()
            && node.is_some_and(|node| node.other_addresses.contains(&address))
    };
    let arrived = journey
        .failing_leg()
        .any(|hop| hop.node == receiver && hop.packet.tunnel.is_some() && hop.kind == HopKind::Receive);
    if arrived || found.map_or(entry(ANY_MAC).is_some(), |found| is_its_own(found) || is_public(found)) {
        return None;
    }
    let uplinks =
        tunnel.far_host.netns.links_as(LinkRole::Uplink).flat_map(|link| &link.addresses).map(IpNet::addr);
    let preferred = tunnel
        .far
        .vxlan
        .as_ref()?
        .local
        .into_iter()
        .chain(node.into_iter().flat_map(|node| node.addresses.iter().copied()));
    let expected = preferred.chain(uplinks).find(|&address| {
        is_its_own(address) && found.is_none_or(|found| found.is_ipv6() == address.is_ipv6())
    })?;

    let is_shared = found.is_some_and(|found| case.recording.owners(found).count() > 1);
    Some(Mismatch::ForwardingEntry { mac, found, expected, is_shared })
}

fn overrides<'a>(tunnel: &Tunnel<'a>) -> Option<Mismatch<'a>> {
    let far = tunnel.far.vxlan.as_ref()?;
    let mut entries = tunnel.network.tunnel_peers.iter();
    let entry =
        entries.find(|peer| peer.device == tunnel.near.name && Some(&peer.mac) == tunnel.far.mac.as_ref())?;
    let route = tunnel.network.lookup(None, entry.destination).usable()?;
    let differs = entry.vni.is_some_and(|vni| vni != far.vni)
        || entry.port.is_some_and(|port| port != far.port)
        || (entry.via.is_some() && entry.via != route.device);
    differs.then_some(Mismatch::EntryOverrides(entry))
}
