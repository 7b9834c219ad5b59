//! A neighbour entry holds another MAC than the next hop's, so the frames are taken by nobody.

use std::net::IpAddr;

use itertools::Itertools as _;

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::proposal::{Edits, Proposal},
    case::routing,
    journey::{Hop, HopKind, Journey, needs::Need},
    model::{LinkRole, Neighbour},
    words::{list, quote},
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::StaleNeighbour), Endings::ANY, |case, journey| {
    let sent = journey.failing_leg().rev().filter(|hop| hop.kind == HopKind::Transmit);
    Some(
        sent.into_iter()
            .find_map(|hop| detect(case, journey, hop).map(|found| found.describe(case, journey, hop)))?
            .into(),
    )
})
.needs(&[Need::Networks, Need::SendersNetwork]);

struct StaleEntry<'a> {
    entry: &'a Neighbour,
    believed: &'a str,
    actual: &'a str,
    /// The other nodes whose entries say so, where the neighbour has no agent.
    witnesses: Vec<&'a str>,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>, hop: &Hop<'a>) -> Option<StaleEntry<'a>> {
    // A tunnel's entries are the overlay's.
    let link = journey.link(hop).filter(|link| link.role != LinkRole::Tunnel && !was_taken(journey, hop))?;
    // A bridge addresses a frame anew once it has been translated, and sends it straight to a port.
    let is_translated =
        journey.failing_leg().any(|each| each.is_beside(hop) && matches!(each.kind, HopKind::Translate(..)));
    let bridge = link.bridge_port.as_ref().filter(|_| is_translated).map(|port| port.bridge.as_str());
    let (next, device) = routing::next_hop(journey, hop)
        .filter(|&(_, device)| device == link.name || Some(device) == bridge)?;
    let network = case.network(hop)?;
    let entry = network.neighbour(next, device)?;
    let believed = entry.mac.as_deref()?;
    let is_on_lan = journey.is_departure(hop);
    // In a cloud a router may answer ARP for every address.
    let is_routers = network.neighbours.iter().any(|other| other.address != next && other.mac == entry.mac);
    let (actual, witnesses) = match case.recording.owner(next) {
        // `neighbour-unreachable` has that code.
        Some(_) if is_on_lan && entry.permanent => return None,
        Some(owner) if owner.netns.links.iter().any(|own| own.mac == entry.mac) => return None,
        Some(owner) => (owner.netns.link_with(next)?.mac.as_deref()?, Vec::new()),
        None if is_on_lan && entry.permanent => as_other_nodes_have_it(case, hop.node, next)?,
        None => return None,
    };
    let is_some_devices = case.recording.host(hop.node)?.netns.links.iter().any(|own| own.mac == entry.mac);
    let is_proven = entry.permanent
        || !is_routers
            && (!is_on_lan
                || as_other_nodes_have_it(case, hop.node, next).is_some_and(|(mac, _)| mac == actual));
    (believed != actual && is_proven && !is_some_devices).then_some(StaleEntry {
        entry,
        believed,
        actual,
        witnesses,
    })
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
    case: &Case<'a>,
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

impl StaleEntry<'_> {
    fn describe(&self, case: &Case, journey: &Journey, hop: &Hop) -> Hypothesis {
        let Self { entry: Neighbour { address, device, permanent, .. }, believed, actual, witnesses } = self;
        let (kind, place) =
            (if *permanent { "permanent neighbour entry" } else { "neighbour entry" }, case.inside(hop));
        let truth = if witnesses.is_empty() {
            format!("its MAC is {actual}")
        } else {
            format!("on {} it has {actual}", list(witnesses))
        };
        let what = format!(
            "a {kind}{place} gives {address}{} the MAC {believed} on {device}, but {truth}.",
            case.whose(*address)
        );
        let edits = if *permanent { Edits::Device(device.clone()) } else { Edits::Cache };
        Hypothesis::on(hop.node, Cause::StaleNeighbour, what)
            .key((address, device, believed))
            .evidence([case.describe_end(journey)])
            .inferred()
            .advice(if *permanent {
                "Remove the entry, and find what wrote it:"
            } else {
                "Remove the entry, so that the address is looked up again:"
            })
            .run(
                case,
                [Proposal::repair(edits, format!("ip neigh del {address} dev {}", quote(device)))
                    .inside(case, hop.node, hop.netns)],
            )
            .or_by_a_restart(case)
    }
}
