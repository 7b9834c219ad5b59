//! Holds one end of a tunnel against the other, and both against what the CNI has announced.

pub mod vxlan;
pub mod wireguard;

use std::net::IpAddr;

use self::{
    vxlan::{Misconfigured, Mismatch},
    wireguard::WrongPeer,
};
use super::{
    Blame, Cause, Divergence,
    destination::{DestinationFault, nodes},
};
use crate::{
    case::{Case, routing::pod_network_node},
    dataplane::{Announced, Meaning, NodeView},
    journey::{Ending, Hop, Journey},
    model::LinkRole,
    recording::Owner,
};

pub enum TunnelFault<'a> {
    Vxlan(Misconfigured<'a>),
    Wireguard(WrongPeer<'a>),
    /// The node lacks the tunnel device that the others use.
    NoDevice {
        node: &'a str,
        device: &'a str,
    },
    /// The node does not know the peer as a node, and drops its tunnel's packets.
    UnknownPeer {
        node: &'a str,
        peer: &'a str,
    },
    WrongAnnouncement(Announcement<'a>),
}

/// A node's CNI tells the other nodes an address at which they cannot reach it, or from which it does not send.
pub struct Announcement<'a> {
    pub node: &'a str,
    pub cni: &'static str,
    pub announced: Announced,
    /// The address that its tunnel's packets came from.
    pub sends_from: Option<IpAddr>,
}

/// For the hop at which a node routed the packet.
pub fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>, hop: &'a Hop<'a>) -> Option<Divergence<'a>> {
    let misconfigured = vxlan::check(case, journey, hop)?;
    Some(
        ends_elsewhere(case, &misconfigured)
            .map_or(Divergence::Tunnel(TunnelFault::Vxlan(misconfigured)), Divergence::Destination),
    )
}

/// The entry has the address that the far end uses, and some other nodes have that too. If all do, as behind one NAT,
/// the CNI has picked the wrong device.
fn ends_elsewhere<'a>(case: &'a Case<'a>, misconfigured: &Misconfigured<'a>) -> Option<DestinationFault<'a>> {
    let Mismatch::ForwardingEntry { found: Some(address), is_shared: true, .. } = misconfigured.mismatch
    else {
        return None;
    };
    let node = misconfigured.tunnel.receiver;
    let holders = nodes::nodes_with(case, address);
    let is_on_all =
        case.recording.known_hosts().all(|(name, _)| !case.is_node(name) || holders.contains(&name));
    let is_as_announced =
        misconfigured.tunnel.far.vxlan.as_ref()?.local == Some(address) && holders.contains(&node);
    let others = holders.into_iter().filter(|&holder| holder != node).collect();
    (is_as_announced && !is_on_all).then_some(DestinationFault::TunnelEndsElsewhere { address, node, others })
}

/// For a packet that went into a tunnel and did not come out.
pub fn check_devices<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Divergence<'a>> {
    missing_far_end(case, journey).map(Divergence::Tunnel).or_else(|| wireguard::check(case, journey))
}

/// The node that sent the tunnel's packet, if that has got to the node that it was for.
fn sender_of_arrived<'a>(case: &'a Case<'a>, journey: &Journey) -> Option<Owner<'a>> {
    let flow = journey.end().packet.tunnel?.flow;
    case.recording
        .owner(flow.source.ip())
        .filter(|_| case.node_of(flow.destination.ip()) == Some(journey.end().node))
}

fn missing_far_end<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<TunnelFault<'a>> {
    let end = journey.end();
    let tunnel = end.packet.tunnel.filter(|_| journey.ending() != Ending::Netfilter)?;
    let device =
        &sender_of_arrived(case, journey)?.netns.links.iter().find(|link| link.unwraps(&tunnel))?.name;
    let links = &case.recording.host(end.node)?.netns.links;
    let has_any = links.iter().any(|link| link.encapsulation == Some(tunnel.kind) || link.name == *device);
    (!has_any).then_some(TunnelFault::NoDevice { node: end.node, device })
}

/// A CNI's own rule has dropped a tunnel's packet for its source. Either the sender has announced another address, or
/// the receiver has not heard of this one.
pub fn refused_sender<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<TunnelFault<'a>> {
    let from = journey.end().packet.tunnel?.flow.source.ip();
    let receiver = NodeView::at_end_of(journey);
    if !receiver.meanings(journey).contains(&Meaning::UnknownTunnelSender) {
        return None;
    }
    let node = case.recording.owner(from)?.name;
    // The rule that dropped it shows which CNI the sender has.
    let (cni, announced) = NodeView { name: node, ..receiver }.announced_address(from.is_ipv6())?;
    if announced.address == from {
        return sender_of_arrived(case, journey)
            .map(|_| TunnelFault::UnknownPeer { node: journey.end().node, peer: node });
    }
    Some(TunnelFault::WrongAnnouncement(Announcement { node, cni, announced, sends_from: Some(from) }))
}

/// The node at this hop has sent the packet to the address that its peer announces, and that is not the peer's own alone.
pub fn wrong_announcement<'a>(
    case: &'a Case<'a>,
    journey: &'a Journey<'a>,
    hop: &'a Hop<'a>,
) -> Option<TunnelFault<'a>> {
    let node = pod_network_node(case, hop.packet.flow.destination.ip()).filter(|&node| node != hop.node)?;
    let used = match hop.packet.tunnel {
        Some(tunnel) => tunnel.flow.destination.ip(),
        None => journey.lookup(hop, false)?.usable()?.gateway?,
    };
    let (cni, announced) = NodeView::of(case.recording, node).announced_address(used.is_ipv6())?;
    let is_wrong = match case.recording.host(node)?.netns.link_with(used) {
        None => !announced.may_be_public,
        Some(link) => {
            case.recording.owners(used).count() > 1
                || (link.role != LinkRole::Uplink && !is_registered(case, node, used))
        }
    };
    (announced.address == used && is_wrong && journey.end().node != node)
        .then_some(TunnelFault::WrongAnnouncement(Announcement { node, cni, announced, sends_from: None }))
}

pub fn is_registered(case: &Case, node: &str, address: IpAddr) -> bool {
    case.cluster().node(node).is_some_and(|node| node.addresses.contains(&address))
}

impl<'a> TunnelFault<'a> {
    pub fn blame(&self, case: &Case, journey: &Journey) -> Blame<'a> {
        const CAUSE: Cause = Cause::OverlayMisconfigured;
        match self {
            Self::Vxlan(Misconfigured { tunnel, mismatch }) => {
                let on_sender = Blame::on(tunnel.sender, CAUSE);
                let blame = match *mismatch {
                    Mismatch::Parameters { node, device, found, expected } => {
                        Blame::on(node, CAUSE).key((device, found, expected))
                    }
                    Mismatch::MacChanged { old, actual, .. } => {
                        Blame::on(tunnel.receiver, CAUSE).key((&tunnel.far.name, old, actual))
                    }
                    Mismatch::LostSource(source) => on_sender.key(source),
                    Mismatch::NeighbourEntry { believed, .. } => {
                        on_sender.key((tunnel.gateway, tunnel.receiver, believed))
                    }
                    Mismatch::ForwardingEntry { found, is_shared: true, .. } => on_sender.key(found),
                    Mismatch::ForwardingEntry { .. } | Mismatch::EntryOverrides(_) => {
                        on_sender.key(tunnel.receiver)
                    }
                };
                let blame = blame.observed_if(journey.drop().is_some());
                if mismatch.is_out_of_date() { blame.or_its_agent(case) } else { blame }
            }
            Self::Wireguard(wrong) => {
                Blame::on(wrong.own.node, CAUSE).key(wrong.identity()).or_its_agent(case).inferred()
            }
            Self::NoDevice { node, .. } => Blame::on(node, Cause::CniAgent).key("tunnel"),
            Self::UnknownPeer { node, .. } => Blame::on(node, Cause::CniAgent).key("peer"),
            Self::WrongAnnouncement(Announcement { node, cni, .. }) => {
                Blame::on(node, Cause::WrongNodeAddress).key((cni, node))
            }
        }
    }
}
