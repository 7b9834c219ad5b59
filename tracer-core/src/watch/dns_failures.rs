//! Counts the answers that tell a client of a failure, by name and code.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    net::IpAddr,
};

use itertools::Itertools as _;

use crate::{
    model::{DnsFailure, Sighting},
    recording::Count,
};

/// For NXDOMAIN, and as many again for errors, so that search lists leave room for those.
const MAX_NAMES: usize = 256;
const MAX_SERVERS: usize = 4096;
/// Stands for the names past the limit.
pub const OTHER_NAMES: &str = "(other names)";

#[derive(Default)]
pub struct DnsFailures {
    counts: HashMap<DnsFailure, Count>,
    servers: HashSet<IpAddr>,
}

impl DnsFailures {
    /// Call it as sightings come in, so that a server is known before its upstream's answer is judged.
    pub fn learn_server(&mut self, sighting: &Sighting) {
        if sighting.dns_failure.is_some() && self.servers.len() < MAX_SERVERS {
            self.servers.insert(sighting.packet.flow.source.ip());
        }
    }

    /// An upstream's answer to a server is left out, or one failure would count twice.
    pub fn add(&mut self, sightings: &[(String, Sighting)], weight: u64) {
        // Before a masquerade is undone, its address is the node's.
        let is_for_server = sightings.iter().any(|(_, each)| {
            let flow = each.packet.flow;
            self.servers.contains(&flow.destination.ip()) && flow.source.ip() != flow.destination.ip()
        });
        let failure = sightings.iter().find_map(|(_, each)| each.dns_failure.as_deref());
        let Some(failure) = failure.filter(|_| !is_for_server) else { return };
        let alike =
            || self.counts.keys().filter(|each| each.code.is_error() == failure.code.is_error()).count();
        let has_room = self.counts.contains_key(failure) || alike() < MAX_NAMES;
        let name = if has_room { &failure.name } else { OTHER_NAMES };
        let count = self.counts.entry(DnsFailure { name: name.to_owned(), code: failure.code }).or_default();
        count.packets += weight;
        count.is_estimate |= weight > 1;
    }

    /// Without NXDOMAIN.
    pub fn errors(&self) -> u64 {
        self.counts
            .iter()
            .filter(|(failure, _)| failure.code.is_error())
            .map(|(_, count)| count.packets)
            .sum()
    }

    pub fn sorted(&self) -> Vec<(DnsFailure, Count)> {
        let all = self.counts.iter().map(|(failure, count)| (failure.clone(), *count));
        all.sorted_by_key(|(each, count)| {
            (!each.code.is_error(), Reverse(count.packets), each.name.clone(), each.code)
        })
        .collect()
    }
}
