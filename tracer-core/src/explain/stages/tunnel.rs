//! Tunnels whose ends disagree, or that the CNI has announced wrongly.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use itertools::Itertools as _;

use super::of_agent;
use crate::{
    case::{Case, proposal::Proposal, routing::neighbour_command},
    dataplane::{Announced, Job, NodeView, Problem},
    diagnose::tunnel::{
        Announcement, TunnelFault, is_registered,
        vxlan::{Misconfigured, Mismatch, Tunnel},
        wireguard::{self, End, WrongPeer},
    },
    explain::Words,
    journey::Journey,
    model::TunnelPeer,
    words::{list, quote},
};

pub fn describe(case: &Case, journey: &Journey, fault: &TunnelFault) -> Words {
    let agent_has =
        |node: &str, what: String| of_agent(case, &NodeView::of(case.recording, node), Job::Routes, &what);
    match *fault {
        TunnelFault::Vxlan(ref misconfigured) => misconfigured.describe(case),
        TunnelFault::Wireguard(WrongPeer { own, other, mismatch }) => {
            mismatch.describe(case, own, other).or_by_its_agent(case)
        }
        TunnelFault::NoDevice { node, device } => agent_has(
            node,
            format!(
                "has not made the tunnel device {device}, which the other nodes use for the pods' traffic."
            ),
        ),
        TunnelFault::UnknownPeer { node, peer } => agent_has(
            node,
            format!("is out of date: it does not know {peer} as a node, and drops its tunnel's packets."),
        ),
        TunnelFault::WrongAnnouncement(ref announcement) => announcement.describe(case, journey),
    }
}

impl Announcement<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Words {
        let &Self { node, cni, announced: Announced { address, setting, .. }, sends_from } = self;
        let own: Vec<IpNet> =
            case.recording.host(node).into_iter().flat_map(|host| host.netns.addresses()).collect();
        let is_right = |each: &&IpNet| {
            let is_its_alone =
                case.recording.owners(each.addr()).count() == 1 && each.addr().is_ipv6() == address.is_ipv6();
            is_its_alone
                && sends_from.map_or(is_registered(case, node, each.addr()), |from| from == each.addr())
        };
        let right = own.iter().find(is_right).copied();
        let effect = match sends_from {
            Some(from) => format!("Its tunnel's packets come from {from}, so the others drop them"),
            None => "The others send its pods' traffic there, and it does not arrive".to_owned(),
        };
        let view = NodeView { name: node, ..NodeView::at_end_of(journey) };
        Words::on(node, format!("{cni} has taken {address} for the node's address. {effect}."))
            .evidence([format!(
                "the Node's annotation {setting} says {address}, and {node} has {}",
                list(own)
            )])
            .remedy(case, view.remedy(case, &Problem::WrongAnnouncedAddress(right)))
    }
}

const RESTART: &str = "Restart the CNI's agent there, which writes these entries. Or correct it by hand:";

impl Misconfigured<'_> {
    fn describe(&self, case: &Case) -> Words {
        let Tunnel { sender, receiver, gateway, near, .. } = self.tunnel;
        let words = match self.mismatch {
            Mismatch::Parameters { node, device, found, expected } => {
                let [has, should] =
                    [found, expected].map(|(vni, port)| format!("VNI {vni} and UDP port {port}"));
                let what = format!("the tunnel device {device} has {has}, where other nodes have {should}.");
                Words::on(node, what).advice(
                    "Give the CNI's agent there the same configuration as the others, delete the device \
                         and restart the agent.",
                )
            }
            Mismatch::LostSource(source) => {
                Words::on(sender, format!("the tunnel device {} sends from {source}, which the node does not have.", near.name))
                    .advice("Delete the device and restart the CNI's agent there, which makes it anew with the node's present address.")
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
                Words::on(sender, what)
                    .advice(RESTART)
                    .run(case, [neighbour_command(gateway, actual, &near.name)])
            }
            Mismatch::ForwardingEntry { mac, found, expected, is_shared } => {
                self.forwarding_entry(case, mac, found, expected, is_shared)
            }
            Mismatch::EntryOverrides(TunnelPeer { device, mac, destination, vni, port, via }) => {
                let own = [
                    vni.map(|vni| format!("VNI {vni}")),
                    port.map(|port| format!("UDP port {port}")),
                    via.as_ref().map(|name| format!("the uplink {name}")),
                ];
                let own = list(own.iter().flatten());
                Words::on(sender, format!("the forwarding entry of {device} for {receiver} has {own}, by which nothing gets there."))
                    .advice(RESTART)
                    .run(case, [entry_command(device, mac, *destination)])
            }
        };
        if self.mismatch.is_out_of_date() { words.or_by_its_agent(case) } else { words }
    }

    fn mac_changed(&self, case: &Case, old: &str, actual: &str, known_on: &[&str]) -> Words {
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
        Words::on(receiver, what)
            .evidence([format!("the neighbour entry for {gateway} is {old} on {}", list(known_on))])
            .advice(
                "Restart the CNI's agent there, so that it announces the new MAC, and keep udev from \
                 changing it (MACAddressPolicy=none). Or set the old one again:",
            )
            .run(
                case,
                [Proposal::on_device(
                    device,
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
    ) -> Words {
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
        let words = Words::on(sender, what)
            .evidence(
                found
                    .map(|found| format!("{sender} has the entry `{mac} dev {} dst {found}`", quote(device))),
            )
            .advice(advice);
        let command = [entry_command(device, mac, expected)];
        if is_shared { words.stopgap(case, "Until then:", command) } else { words.run(case, command) }
    }
}

fn entry_command(device: &str, mac: &str, destination: IpAddr) -> Proposal {
    let run =
        format!("bridge fdb replace {} dev {} dst {destination} self permanent", quote(mac), quote(device));
    Proposal::on_device(device, run)
}

impl wireguard::Mismatch<'_> {
    fn describe(self, case: &Case, own: End, other: End) -> Words {
        let (name, key, peer_node) = (&own.device.device, &other.device.public_key, other.node);
        let set = |settings: String| Proposal::on_device(name, format!("wg set {} {settings}", quote(name)));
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
        Words::on(own.node, format!("the WireGuard device {what}"))
            .advice("Restart the CNI's agent there, which writes the peers.")
            .stopgap(case, "Or correct it by hand:", command)
    }
}
