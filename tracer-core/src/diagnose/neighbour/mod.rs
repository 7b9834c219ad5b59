//! Holds the MAC that a frame was sent to against the next hop's own, or finds why none was learnt.

pub mod entry;
pub mod unanswered;

use std::net::IpAddr;

use self::{
    entry::StaleEntry,
    unanswered::{FullTable, Holder},
};
use super::{Blame, Cause, Divergence, destination::balancer};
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
    },
    /// While its old MAC is cached, or where pods are routed, no ARP fails for a pod that is gone.
    VanishedPod {
        pod: &'a Pod,
        node: &'a str,
    },
}

/// `hop` is one at which the packet was sent, or the one at which it ended.
pub fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>, hop: &'a Hop<'a>) -> Option<Divergence<'a>> {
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
            Self::NoAnswer { next, holder, .. } => Blame::on(journey.end().node, Cause::NeighbourUnreachable)
                .key(next)
                .observed_if(journey.drop().is_some())
                .proven_if(holder.is_proven()),
            Self::VanishedPod { node, .. } => {
                Blame::on(node, Cause::NeighbourUnreachable).key(journey.destination().ip()).inferred()
            }
        }
    }
}
