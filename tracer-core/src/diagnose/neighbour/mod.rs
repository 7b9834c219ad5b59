//! Holds the MAC that a frame was sent to against the next hop's own, or finds why none was learnt.

pub mod entry;
pub mod unanswered;

use std::net::IpAddr;

use self::{
    entry::StaleEntry,
    unanswered::{FullTable, Holder},
};
use super::{Blame, Cause, Divergence, destination::balancer, suspects::Suspect};
use crate::{
    case::Case,
    journey::{Hop, Journey},
    model::Pod,
};

pub enum NeighbourFault<'a> {
    Stale(StaleEntry<'a>),
    TableFull(FullTable<'a>),
    NoAnswer {
        next: IpAddr,
        device: &'a str,
        holder: Holder<'a>,
        suspects: Vec<Suspect<'a>>,
    },
    /// This rule drops all ARP on the way.
    ArpDropped(Suspect<'a>),
    /// A machine with this MAC has answered at an address of this traced host.
    Impostor {
        address: IpAddr,
        mac: &'a str,
        owner: &'a str,
    },
    /// While its old MAC is cached, or where pods are routed, no ARP fails for a pod that is gone.
    VanishedPod {
        pod: &'a Pod,
        node: &'a str,
    },
}

/// `hop` is one at which the packet was sent, or the one at which it ended.
pub fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>, hop: &'a Hop<'a>) -> Option<Divergence<'a>> {
    if let Some(impostor) = entry::impostor(case, journey, hop) {
        return Some(Divergence::Neighbour(impostor));
    }
    if let Some(stale) = entry::check(case, journey, hop) {
        return Some(Divergence::Neighbour(NeighbourFault::Stale(stale)));
    }
    if !std::ptr::eq(hop, journey.end()) {
        return None;
    }
    unanswered::full_table(case, journey)
        .map(|table| Divergence::Neighbour(NeighbourFault::TableFull(table)))
        .or_else(|| balancer::unanswered(case, journey).map(Divergence::Destination))
        .or_else(|| unanswered::check(case, journey))
}

impl<'a> NeighbourFault<'a> {
    pub fn blame(&self, journey: &'a Journey<'a>) -> Blame<'a> {
        match self {
            Self::Stale(StaleEntry { hop, entry, believed, is_pinned_node, .. }) => {
                let cause = if *is_pinned_node { Cause::NeighbourUnreachable } else { Cause::StaleNeighbour };
                Blame::on(hop.node, cause).key((entry.address, &entry.device, believed)).inferred()
            }
            Self::TableFull(FullTable { node, table, was_seen }) => {
                Blame::on(node, Cause::NeighbourTableFull).key(table.ipv6).observed_if(*was_seen)
            }
            Self::NoAnswer { next, holder, .. } => {
                let asker = journey.end().node;
                let blame = match holder.other_node(asker) {
                    // Either end may be at fault, or the network between them.
                    Some(node) => Blame::elsewhere(Cause::NeighbourUnreachable).involving([asker, node]),
                    None => Blame::on(asker, Cause::NeighbourUnreachable),
                };
                blame.key(next).observed_if(journey.drop().is_some()).proven_if(holder.is_proven())
            }
            Self::ArpDropped(rule) => Blame::on(rule.node, Cause::Firewall).key(rule.identity()).inferred(),
            Self::Impostor { address, owner, .. } => {
                Blame::elsewhere(Cause::DuplicateAddress).key(address).involving([*owner])
            }
            Self::VanishedPod { node, .. } => {
                Blame::on(node, Cause::NeighbourUnreachable).key(journey.destination().ip()).inferred()
            }
        }
    }
}
