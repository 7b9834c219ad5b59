//! A neighbour entry holds another MAC than the next hop's, so its frames are taken by nobody, or by the wrong one.

use std::net::IpAddr;

use itertools::Itertools as _;

use crate::{
    case::{Case, routing},
    journey::{Hop, HopKind, Journey, Outcome},
    model::{Link, LinkRole, Neighbour},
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
        // A routed pod's gateway is on no device, and its node's port answers for it.
        None if let Some(port) = routed_port(case, hop) => (port.mac.as_deref()?, Vec::new()),
        None if is_on_lan && entry.permanent => as_other_nodes_have_it(case, hop.node, next)?,
        None => return None,
    };
    let has_arrived = if is_pinned_node {
        case.node_of(next) == Some(journey.end().node) && !ended_as_meant_for_another(journey)
    } else {
        was_taken(journey, hop) && !entered_another_pod(case, journey, hop, next)
    };
    let others_agree = || as_other_nodes_have_it(case, hop.node, next).is_some_and(|(mac, _)| mac == actual);
    let is_proven = entry.permanent || (!is_routers(case, hop, entry) && (!is_on_lan || others_agree()));
    let is_own_device =
        case.recording.host(hop.node)?.netns(hop.netns)?.links.iter().any(|own| own.mac == entry.mac);
    (believed != actual && is_proven && !is_own_device && !has_arrived).then_some(StaleEntry {
        hop,
        entry,
        believed,
        actual,
        witnesses,
        is_pinned_node,
    })
}

/// The frame was sent to a MAC that no traced host has, and something answered for the host that never got it.
pub fn impostor<'a>(
    case: &'a Case<'a>,
    journey: &'a Journey<'a>,
    hop: &'a Hop<'a>,
) -> Option<super::NeighbourFault<'a>> {
    let entry =
        entry_used(case, journey, hop).filter(|entry| journey.is_departure(hop) && !entry.permanent)?;
    let address = entry.address;
    let mac = entry
        .mac
        .as_deref()
        .filter(|mac| case.host_with_mac(mac).is_none() && !is_routers(case, hop, entry))?;
    let owner = case.recording.owner(address).filter(|owner| case.recording.saw_everything(owner.name))?.name;
    let was_answered_in_its_name = |each: &Journey| {
        let last = each.last_of_request();
        let is_answered = each.icmp().map_or(each.outcome == Outcome::Refused, |icmp| icmp.from == address);
        is_answered
            && last.is_beside(hop)
            && each.is_departure(last)
            && last.packet.outer().destination.ip() == address
    };
    let has_arrived =
        journey.failing_leg().skip_while(|each| !std::ptr::eq(*each, hop)).any(|each| each.node == owner);
    (!has_arrived && case.journeys.iter().any(was_answered_in_its_name))
        .then_some(super::NeighbourFault::Impostor { address, mac, owner })
}

fn routed_port<'a>(case: &Case<'a>, in_pod: &Hop) -> Option<&'a Link> {
    let port = case.recording.host(in_pod.node)?.port_of(in_pod.netns)?;
    (port.bridge_port.is_none() && port.switch_port.is_none()).then_some(port)
}

/// In a cloud a router may answer ARP for every address.
fn is_routers(case: &Case, hop: &Hop, entry: &Neighbour) -> bool {
    let mut entries = case.network(hop).into_iter().flat_map(|network| &network.neighbours);
    entries.any(|other| other.address != entry.address && other.mac == entry.mac)
}

/// The entry that gave the frame its address at this hop. A tunnel's entries are the tunnel's concern.
pub fn entry_used<'a>(
    case: &'a Case<'a>,
    journey: &'a Journey<'a>,
    hop: &'a Hop<'a>,
) -> Option<&'a Neighbour> {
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

/// Whether the next namespace that the packet entered is a pod, and not the one that has the next hop's address.
fn entered_another_pod(case: &Case, journey: &Journey, hop: &Hop, next: IpAddr) -> bool {
    let entered =
        journey.failing_leg().skip_while(|each| !std::ptr::eq(*each, hop)).find(|each| !each.is_beside(hop));
    entered.is_some_and(|entered| {
        !journey.is_in_host_netns(entered)
            && case.recording.owner(next).is_some_and(|owner| !owner.is(entered.node, entered.netns))
    })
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
