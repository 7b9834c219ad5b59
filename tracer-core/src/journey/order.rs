//! Puts one leg's sightings in the order in which they happened.

use std::{cmp::Reverse, hash::Hash};

use itertools::Itertools as _;

use super::{
    copies::{self, Flood},
    unseen,
};
use crate::{
    model::{Leg, LinkRole, Point, Sighting, Style},
    recording::{ProbeRecord, Recording},
};

/// One stay of a packet on one host. It may come back to a host, as through a NodePort.
pub struct Visit<'a> {
    pub host: &'a str,
    /// It came over the wire, as opposed to being made here.
    pub arrived: bool,
    pub sightings: Vec<&'a Sighting>,
    pub flood: Option<Flood<'a>>,
}

pub fn visits<'a>(recording: &'a Recording, record: &'a ProbeRecord, leg: Leg) -> Vec<Visit<'a>> {
    let source = &record.probe.source;
    let closed_ns = record.closed.as_ref().map_or(u64::MAX, |(_, at_ns)| *at_ns);
    let is_relevant = |(host, sighting): &&(String, Sighting)| match leg {
        _ if sighting.packet.leg != leg => false,
        // The reset with which we close.
        Leg::Request => !sighting.packet.reset,
        // Once we have closed the socket, it is our doing that nothing takes the reply.
        Leg::Reply | Leg::Error => {
            !(*host == source.host && sighting.netns == source.netns && sighting.at_ns > closed_ns)
        }
    };
    let mut sightings = (record.sightings.iter().filter(is_relevant))
        .map(|(host, sighting)| (host.as_str(), sighting))
        .sorted_by_key(|(host, sighting)| (*host, sighting.at_ns))
        .collect_vec();
    sightings = sightings
        .chunk_by(|one, other| one.0 == other.0)
        .flat_map(without_futile_tries)
        .copied()
        .unique_by(|&(host, each)| (host, step(each)))
        .collect();
    let all = matches!(record.probe.style, Style::Observed(_)).then(|| sightings.clone());
    unseen::discard_flooded(recording, &mut sightings);
    let flood = copies::discard_flooded(recording, &mut sightings);
    // Only bystanders saw this real packet, so their copy is all that there is to show.
    if let Some(all) = all.filter(|_| sightings.is_empty()) {
        sightings = all;
    }
    let mut visits = chain(split(recording, sightings));
    if let Some(last) = visits.last_mut() {
        last.flood = flood.filter(|flood| flood.host == last.host);
    }
    visits
}

/// What a retransmission repeats, perhaps from another tunnel port.
pub fn step(each: &Sighting) -> impl Eq + Hash {
    let tunnel = each.packet.tunnel.map(|tunnel| tunnel.flow.destination);
    (each.netns, &each.device, each.hook, &each.point, each.packet.flow, each.packet.ttl, tunnel)
}

/// A later try that meets the same drop may take a step that the first did not, which would seem to follow the drop.
fn without_futile_tries<'s, 'a>(on_one_host: &'s [(&'a str, &'a Sighting)]) -> &'s [(&'a str, &'a Sighting)] {
    let is_fatal = |each: &Sighting| matches!(&each.point, Point::Drop(drop_info) if !copies::never_fatal(drop_info) && !drop_info.as_meant_for_another_host());
    let last = on_one_host.last().filter(|(_, last)| is_fatal(last));
    let first = last.and_then(|(_, last)| on_one_host.iter().position(|(_, each)| step(each) == step(last)));
    first.map_or(on_one_host, |first| &on_one_host[..=first])
}

fn split<'a>(recording: &Recording, sightings: Vec<(&'a str, &'a Sighting)>) -> Vec<Visit<'a>> {
    let mut visits: Vec<Visit> = Vec::new();
    let mut has_left = false;
    for (host, sighting) in sightings {
        let link = recording
            .host(host)
            .filter(|host| host.netns.id == sighting.netns)
            .and_then(|host| host.netns.link(sighting.device.as_ref()?));
        let at_edge = link.is_some_and(|link| matches!(link.role, LinkRole::Uplink | LinkRole::Tunnel));
        let arrived = at_edge && sighting.point == Point::Receive;
        match visits.last_mut() {
            Some(visit) if visit.host == host && !(arrived && has_left) => visit.sightings.push(sighting),
            _ => {
                visits.push(Visit { host, arrived, sightings: vec![sighting], flood: None });
                has_left = false;
            }
        }
        has_left |= at_edge && sighting.point == Point::Transmit;
    }
    visits
}

/// Each router lowers the TTL. Between visits that tie, the packet that left one starts the next.
fn chain(mut visits: Vec<Visit<'_>>) -> Vec<Visit<'_>> {
    let mut ordered: Vec<Visit> = Vec::new();
    loop {
        let left = ordered.last().and_then(|visit| visit.sightings.last()).map(|last| last.packet.flow);
        let next = visits.iter().position_min_by_key(|visit| {
            let first = visit.sightings[0];
            (visit.arrived, Reverse(first.packet.ttl), left != Some(first.packet.flow))
        });
        let Some(next) = next else { return ordered };
        ordered.push(visits.remove(next));
    }
}
