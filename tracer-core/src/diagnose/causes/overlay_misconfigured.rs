//! The two ends of a VXLAN tunnel disagree: about the MAC, the address, the VNI or the port.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools as _;

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::proposal::{Edits, Proposal},
    case::routing::{self, neighbour_command},
    dataplane::{NodeView, Problem},
    journey::{HopKind, Journey, needs::Need},
    model::{Host, Link, LinkRole, Network},
    words::{list, quote},
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::OverlayMisconfigured), Endings::ANY, |case, journey| {
    Some(detect(case, journey)?.describe(case, journey).into())
})
.needs(&[Need::Networks]);

const ANY_MAC: &str = "00:00:00:00:00:00";

/// One sender's way to one other node.
struct Tunnel<'a> {
    sender: &'a str,
    near: &'a Link,
    network: &'a Network,
    receiver: &'a str,
    far_host: &'a Host,
    far: &'a Link,
    gateway: IpAddr,
}

struct Misconfigured<'a> {
    tunnel: Tunnel<'a>,
    mismatch: Mismatch<'a>,
}

enum Mismatch<'a> {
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
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Misconfigured<'a>> {
    let tunnel = routing::routed_at(journey).into_iter().find_map(|hop| {
        let (flow, network) = (hop.packet.flow, case.network(hop)?);
        let route = journey.lookup(hop, false)?.usable()?;
        let near = case
            .recording
            .link(hop.node, hop.netns, route.device.as_ref()?)
            .filter(|link| link.vxlan.as_ref().is_some_and(|own| !own.external))?;
        let receiver = routing::pod_network_node(case, flow.destination.ip())
            .filter(|&receiver| receiver != hop.node)?;
        let far_host = case.recording.host(receiver)?;
        let far = far_host
            .netns
            .link(&near.name)
            .or_else(|| far_host.netns.links.iter().find(|link| link.vxlan.is_some()))?;
        Some(Tunnel {
            sender: hop.node,
            near,
            network,
            receiver,
            far_host,
            far,
            gateway: route.gateway.unwrap_or(flow.destination.ip()),
        })
    })?;
    // Once the far node has taken the inner packet as its own, the tunnel has done its part.
    let mut inside = journey
        .failing_leg()
        .skip_while(|hop| hop.kind != HopKind::Decap || hop.node != tunnel.receiver)
        .peekable();
    let is_foreign = journey.drop().is_some_and(|(_, drop_info)| drop_info.as_meant_for_another_host());
    if inside.peek().is_some() && !is_foreign {
        return None;
    }
    let mismatch = parameters(case, &tunnel)
        .or_else(|| neighbour(case, &tunnel))
        .or_else(|| destination(case, journey, &tunnel))?;
    Some(Misconfigured { tunnel, mismatch })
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

fn neighbour<'a>(case: &Case<'a>, tunnel: &Tunnel<'a>) -> Option<Mismatch<'a>> {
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

const RESTART: &str = "Restart the CNI's agent there, which writes these entries. Or correct it by hand:";

impl Misconfigured<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let Tunnel { sender, receiver, gateway, near, .. } = self.tunnel;
        let hypothesis = match self.mismatch {
            Mismatch::Parameters { node, device, found, expected } => {
                let [has, should] =
                    [found, expected].map(|(vni, port)| format!("VNI {vni} and UDP port {port}"));
                let what = format!("the tunnel device {device} has {has}, where other nodes have {should}.");
                Hypothesis::on(node, Cause::OverlayMisconfigured, what)
                    .key(("parameters", device, found, expected))
                    .advice(
                        "Give the CNI's agent there the same configuration as the others, delete the device \
                         and restart the agent.",
                    )
            }
            Mismatch::MacChanged { old, actual, ref known_on } => {
                self.mac_changed(case, old, actual, known_on)
            }
            Mismatch::NeighbourEntry { believed, actual } => {
                let found = believed.map_or("is missing".to_owned(), |mac| format!("has the MAC {mac}"));
                let what = format!(
                    "the tunnel's neighbour entry for {gateway} ({receiver}) {found}, and should have \
                     {actual}."
                );
                Hypothesis::on(sender, Cause::OverlayMisconfigured, what)
                    .key(("neighbour", gateway, receiver, believed))
                    .advice(RESTART)
                    .run(case, [neighbour_command(gateway, actual, &near.name)])
            }
            Mismatch::ForwardingEntry { mac, found, expected, is_shared } => {
                self.forwarding_entry(case, mac, found, expected, is_shared)
            }
        };
        let is_only_behind = !matches!(
            self.mismatch,
            Mismatch::Parameters { .. } | Mismatch::ForwardingEntry { is_shared: true, .. }
        );
        let hypothesis = if is_only_behind { hypothesis.or_by_its_agent(case) } else { hypothesis };
        hypothesis.evidence([case.describe_end(journey)]).observed_if(journey.drop().is_some())
    }

    fn mac_changed(&self, case: &Case, old: &str, actual: &str, known_on: &[&str]) -> Hypothesis {
        let Tunnel { receiver, gateway, far, .. } = self.tunnel;
        let device = &far.name;
        // A change of address flushes the device's own neighbours.
        let entries =
            case.recording.host_network(receiver).into_iter().flat_map(|network| &network.neighbours);
        let own_entries = entries.filter(|entry| entry.permanent && entry.device == *device);
        let what = format!(
            "the tunnel device {device} has the MAC {actual}, but other nodes send to {old}, so it ignores \
             their packets."
        );
        Hypothesis::on(receiver, Cause::OverlayMisconfigured, what)
            .key(("mac", device, old, actual))
            .evidence([format!("the neighbour entry for {gateway} is {old} on {}", list(known_on))])
            .advice(
                "Restart the CNI's agent there, so that it announces the new MAC, and keep udev from \
                 changing it (MACAddressPolicy=none). Or set the old one again:",
            )
            .run(
                case,
                [Proposal::repair(
                    Edits::Device(device.clone()),
                    format!("ip link set dev {} address {}", quote(device), quote(old)),
                )],
            )
            .run(
                case,
                own_entries
                    .filter_map(|entry| Some(neighbour_command(entry.address, entry.mac.as_ref()?, device))),
            )
    }

    fn forwarding_entry(
        &self,
        case: &Case,
        mac: &str,
        found: Option<IpAddr>,
        expected: IpAddr,
        is_shared: bool,
    ) -> Hypothesis {
        let Tunnel { sender, receiver, near, .. } = self.tunnel;
        let device = &near.name;
        let what = match found {
            None => {
                format!(
                    "{device} has no forwarding entry for {receiver} ({mac}). It should point at {expected}."
                )
            }
            Some(found) if is_shared => format!(
                "{device} sends the traffic for {receiver} to {found}, an address that several nodes have, \
                 as behind Vagrant's NAT. It should go to {expected}."
            ),
            Some(found) => format!(
                "{device} sends the traffic for {receiver} to {found}, which is not that node's address. It \
                 should go to {expected}."
            ),
        };
        let advice = if is_shared {
            NodeView::of(case.recording, sender).remedy(case, &Problem::SharedTunnelAddress).advice
        } else {
            RESTART.to_owned()
        };
        let hypothesis = Hypothesis::on(sender, Cause::OverlayMisconfigured, what)
            .key(("destination", found.filter(|_| is_shared).ok_or(receiver)))
            .evidence(
                found
                    .map(|found| format!("{sender} has the entry `{mac} dev {} dst {found}`", quote(device))),
            )
            .advice(advice);
        let run =
            format!("bridge fdb replace {} dev {} dst {expected} self permanent", quote(mac), quote(device));
        let command = [Proposal::repair(Edits::Device(device.clone()), run)];
        if is_shared {
            hypothesis.stopgap(case, "Until then:", command)
        } else {
            hypothesis.run(case, command)
        }
    }
}
