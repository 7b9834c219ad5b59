//! A neighbour entry holds another MAC than the next hop's, so its frames are taken by nobody, or by the wrong one.

use std::net::IpAddr;

use itertools::Itertools as _;

use crate::{
    case::{Case, routing},
    journey::{Hop, HopKind, Journey},
    model::{LinkRole, Neighbour},
};

pub struct StaleEntry<'a> {
    pub hop: &'a Hop<'a>,
    pub entry: &'a Neighbour,
    pub believed: &'a str,
    pub actual: &'a str,
    /// The other nodes whose entries say so, where the neighbour has no agent.
    pub witnesses: Vec<&'a str>,
    /// It is a permanent entry for another traced host.
    pub is_pinned_node: bool,
}

pub fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>, hop: &'a Hop<'a>) -> Option<StaleEntry<'a>> {
    let entry = entry_used(case, journey, hop)?;
    let believed = entry.mac.as_deref()?;
    let next = entry.address;
    let is_on_lan = journey.is_departure(hop);
    let owner = case.recording.owner(next);
    let is_pinned_node = is_on_lan && entry.permanent && owner.is_some();
    let (actual, witnesses) = match &owner {
        Some(owner) if owner.netns.links.iter().any(|own| own.mac == entry.mac) => return None,
        Some(owner) => (owner.netns.link_with(next)?.mac.as_deref()?, Vec::new()),
        None if is_on_lan && entry.permanent => as_other_nodes_have_it(case, hop.node, next)?,
        None => return None,
    };
    let has_arrived = if is_pinned_node {
        case.node_of(next) == Some(journey.end().node) && !ended_as_meant_for_another(journey)
    } else {
        was_taken(journey, hop)
    };
    // In a cloud a router may answer ARP for every address.
    let is_routers =
        case.network(hop)?.neighbours.iter().any(|other| other.address != next && other.mac == entry.mac);
    let others_agree = || as_other_nodes_have_it(case, hop.node, next).is_some_and(|(mac, _)| mac == actual);
    let is_proven = entry.permanent || (!is_routers && (!is_on_lan || others_agree()));
    let is_own_device = case.recording.host(hop.node)?.netns.links.iter().any(|own| own.mac == entry.mac);
    (believed != actual && is_proven && !is_own_device && !has_arrived).then_some(StaleEntry {
        hop,
        entry,
        believed,
        actual,
        witnesses,
        is_pinned_node,
    })
}

/// The entry that gave the frame its address at this hop. A tunnel's entries are the tunnel's concern.
fn entry_used<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>, hop: &'a Hop<'a>) -> Option<&'a Neighbour> {
    let link =
        journey.link(hop).filter(|link| hop.kind == HopKind::Transmit && link.role != LinkRole::Tunnel)?;
    // A bridge addresses a frame anew once it has been translated, and sends it straight to a port.
    let is_translated =
        journey.failing_leg().any(|each| each.is_beside(hop) && matches!(each.kind, HopKind::Translate(..)));
    let bridge = link.bridge_port.as_ref().filter(|_| is_translated).map(|port| port.bridge.as_str());
    let (next, device) = routing::next_hop(journey, hop)
        .filter(|&(_, device)| device == link.name || Some(device) == bridge)?;
    case.network(hop)?.neighbour(next, device)
}

fn ended_as_meant_for_another(journey: &Journey) -> bool {
    journey.drop().is_some_and(|(_, drop_info)| drop_info.as_meant_for_another_host())
}

/// Whether anything after this hop routed the packet, or dropped it for a reason of its own.
fn was_taken(journey: &Journey, hop: &Hop) -> bool {
    let mut later = journey.failing_leg().skip_while(|each| !std::ptr::eq(*each, hop));
    later.any(|each| match each.kind {
        HopKind::Drop(drop_info) => !drop_info.as_meant_for_another_host(),
        HopKind::Deliver | HopKind::Decap | HopKind::Encap => true,
        _ => each.packet.ttl < hop.packet.ttl,
    })
}

fn as_other_nodes_have_it<'a>(
    case: &'a Case<'a>,
    node: &str,
    address: IpAddr,
) -> Option<(&'a str, Vec<&'a str>)> {
    let others = case.recording.known_hosts().filter(|(name, _)| *name != node);
    let entries = others.filter_map(|(name, _)| {
        let entry =
            case.recording.host_network(name)?.neighbours.iter().find(|entry| entry.address == address)?;
        Some((entry.mac.as_deref()?, name))
    });
    entries.into_group_map().into_iter().exactly_one().ok()
}
