//! The kernel's counts of errors on a packet's way, and how they grew during the trace.

use std::cmp::Reverse;

use itertools::Itertools as _;

use crate::{
    journey::Journey,
    model::{Fact, NetnsId, Query},
    recording::{Mode, Recording},
};

const MAX_NAMESPACES: usize = 16;
const OF_IPV6: [&str; 3] = ["Icmp6", "Ip6", "Udp6"];

pub struct Growth<'a> {
    pub node: &'a str,
    pub netns: NetnsId,
    pub counter: &'a str,
    pub by: u64,
}

impl Growth<'_> {
    /// Whether it counts packets that arrived damaged.
    pub fn is_corruption(&self) -> bool {
        ["CsumErrors", "InHdrErrors", "rx_frame_errors"].iter().any(|name| self.counter.ends_with(name))
    }
}

/// Those that it passed, and those of the server that it may not have got to.
fn namespaces<'a>(journey: &Journey<'a>) -> Vec<(&'a str, NetnsId)> {
    let recording = journey.recording;
    let server = recording.owner(journey.destination().ip());
    let of_node = server.as_ref().and_then(|owner| Some((owner.name, recording.host(owner.name)?.netns.id)));
    let passed = journey.hops.iter().map(|hop| (hop.node, hop.netns));
    passed.chain(of_node).chain(server.map(|owner| (owner.name, owner.netns.id))).unique().collect()
}

/// For the ways on which something was lost, or on which loss is about to be measured.
pub fn first_readings<'a>(recording: &'a Recording, journeys: &[Journey<'a>]) -> Vec<(&'a str, Query)> {
    let is_measured = recording.repeats.limits.count.is_some();
    let suspect =
        journeys.iter().filter(|each| is_measured || each.has_failed() || each.first_loss().is_some());
    let namespaces = suspect.filter(|_| recording.mode() == Mode::Trace).flat_map(namespaces).unique();
    namespaces
        .take(MAX_NAMESPACES)
        .map(|(node, netns)| (node, Query::Counters { netns, is_first: true }))
        .collect()
}

pub fn last_readings(recording: &Recording) -> impl Iterator<Item = (String, Query)> {
    recording.hosts.iter().flat_map(|(name, host)| {
        host.facts.keys().filter_map(|query| {
            let &Query::Counters { netns, .. } = query else { return None };
            Some((name.clone(), Query::Counters { netns, is_first: false }))
        })
    })
}

/// On this packet's way, the largest first. `recording` is that of the whole trace.
pub fn grown<'a>(recording: &'a Recording, journey: &Journey<'a>) -> Vec<Growth<'a>> {
    let mut grown = Vec::new();
    for (node, netns) in namespaces(journey) {
        let readings =
            [true, false].map(|is_first| recording.fact(node, &Query::Counters { netns, is_first }));
        let [Some(Fact::Counters(first)), Some(Fact::Counters(last))] = readings else { continue };
        grown.extend(last.iter().map(|(counter, count)| Growth {
            node,
            netns,
            counter,
            by: count.saturating_sub(first.get(counter).copied().unwrap_or(0)),
        }));
    }
    let mut flows = journey.hops.iter().flat_map(|hop| [hop.packet.flow, hop.packet.outer()]);
    let uses_ipv6 = flows.any(|flow| flow.destination.is_ipv6());
    grown.retain(|growth| {
        growth.by > 0 && (uses_ipv6 || !OF_IPV6.iter().any(|start| growth.counter.starts_with(start)))
    });
    grown.into_iter().sorted_by_key(|growth| Reverse(growth.by)).collect()
}
