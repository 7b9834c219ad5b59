//! From ordered sightings to hops: what was seen, and what must have happened in between.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    num::NonZeroU32,
};

use super::order::Visit;
use crate::{
    model::{DropInfo, Flow, Hook, Leg, NetnsId, Packet, Point, Sighting, SocketEnd},
    recording::ProbeRecord,
};

#[derive(Clone, Debug)]
pub struct Hop<'a> {
    pub node: &'a str,
    pub netns: NetnsId,
    pub device: Option<&'a str>,
    pub at_ns: u64,
    pub kind: HopKind<'a>,
    /// As it is after this hop.
    pub packet: Packet,
    /// Empty for a hop that the socket reported, or that follows from the ones around it.
    pub seen_by: Vec<Hook>,
    /// The one that shows it, or the packet right after it.
    pub sighting: Option<&'a Sighting>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HopKind<'a> {
    Send,
    Receive,
    Transmit,
    /// A bridge knew no port for the frame and tried them all, in vain.
    Flood,
    /// With the flow as it was before.
    Translate(Translation, Flow),
    Encap,
    Decap,
    Deliver,
    Drop(&'a DropInfo),
    Netfilter(u32),
    Confirm,
    Forward,
    NoRoute,
    NeighbourWait,
    NeighbourFailed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Translation {
    Dnat,
    Snat,
    UndoDnat,
    UndoSnat,
}

pub fn netfilter_hook(number: u32) -> &'static str {
    ["prerouting", "input", "forward", "output", "postrouting"].get(number as usize).unwrap_or(&"ingress")
}

impl Hop<'_> {
    pub fn is_beside(&self, other: &Hop) -> bool {
        self.node == other.node && self.netns == other.netns
    }

    /// The packet's firewall mark, unless it is zero.
    pub fn mark(&self) -> Option<NonZeroU32> {
        self.sighting?.mark
    }

    /// Whether a device other than loopback received the packet here.
    pub fn is_entrance(&self) -> bool {
        self.kind == HopKind::Receive && self.device != Some("lo")
    }

    pub fn is_plain_request(&self) -> bool {
        self.packet.leg == Leg::Request && self.packet.tunnel.is_none()
    }
}

/// Nothing saw it being sent, and it has only one leg.
pub fn of_real_packet<'a>(
    record: &'a ProbeRecord,
    [request, reply, _]: &[Vec<Visit<'a>>; 3],
) -> Vec<Hop<'a>> {
    let mut hops = Vec::new();
    request.iter().chain(reply).for_each(|visit| extend(&mut hops, visit, false));
    if hops.is_empty() { vec![send(record, request)] } else { hops }
}

pub fn of_probe<'a>(record: &'a ProbeRecord, [request, reply, error]: &[Vec<Visit<'a>>; 3]) -> Vec<Hop<'a>> {
    let mut hops = vec![send(record, request)];
    for visit in request {
        let follows_send = hops.len() == 1 && !visit.arrived && visit.host == record.probe.source.host;
        extend(&mut hops, visit, follows_send);
    }

    let first_reply = reply.first().and_then(|visit| Some((visit, visit.sightings.first()?)));
    let answer = first_reply.filter(|(visit, _)| !visit.arrived).map(|(visit, first)| (visit.host, *first));
    if let (Some(last), Some((host, proof))) = (hops.last(), answer.or_else(|| found_no_socket(record))) {
        hops.extend(unseen_arrival(last, host, proof));
    }
    // A SYN-ACK from the last hop proves that the SYN was delivered, though no tracepoint shows it.
    if let (Some(last), Some((visit, first))) = (hops.last(), first_reply)
        && !visit.arrived
        && !first.packet.reset
        && (last.node, last.netns) == (visit.host, first.netns)
        && last.kind != HopKind::Deliver
    {
        hops.push(Hop { kind: HopKind::Deliver, seen_by: Vec::new(), ..last.clone() });
    }
    for visit in reply {
        extend(&mut hops, visit, false);
    }

    if let (Some(last), Some((SocketEnd::Answered { .. }, at_ns))) = (hops.last(), &record.closed)
        && (last.packet.leg != Leg::Reply || last.kind != HopKind::Deliver)
    {
        let sent = hops[0].packet;
        let flow = Flow { source: sent.flow.destination, destination: sent.flow.source, ..sent.flow };
        let packet = Packet { leg: Leg::Reply, flow, ..sent };
        hops.push(Hop { kind: HopKind::Deliver, at_ns: *at_ns, packet, device: None, ..hops[0].clone() });
    }
    for visit in error {
        extend(&mut hops, visit, false);
    }
    hops
}

fn found_no_socket(record: &ProbeRecord) -> Option<(&str, &Sighting)> {
    record.sightings.iter().map(|(host, each)| (host.as_str(), each)).find(|(_, each)| {
        let is_request = each.packet.leg == Leg::Request && !each.packet.reset;
        is_request && matches!(&each.point, Point::Drop(drop_info) if drop_info.for_want_of_a_socket())
    })
}

/// A TC program can put a packet straight into a pod, past the tracepoint. `proof` is what came of it there.
fn unseen_arrival<'a>(last: &Hop<'a>, host: &str, proof: &'a Sighting) -> Vec<Hop<'a>> {
    let is_in_other_netns = host == last.node && proof.netns != last.netns && proof.packet.tunnel.is_none();
    if !is_in_other_netns || last.kind != HopKind::Receive || !last.is_plain_request() {
        return Vec::new();
    }
    let mut flow = proof.packet.flow;
    if proof.packet.leg == Leg::Reply {
        std::mem::swap(&mut flow.source, &mut flow.destination);
    }
    let arrival = Hop {
        netns: proof.netns,
        device: proof.device.as_deref(),
        packet: Packet { flow, ..last.packet },
        seen_by: Vec::new(),
        sighting: None,
        ..last.clone()
    };
    let mut hops = changes(last, &arrival, &mut Vec::new());
    hops.push(arrival);
    hops
}

fn send<'a>(record: &'a ProbeRecord, request: &[Visit<'a>]) -> Hop<'a> {
    let probe = &record.probe;
    let here = request.first().filter(|visit| visit.host == probe.source.host);
    let first = here.and_then(|visit| visit.sightings.iter().find(|each| each.netns == probe.source.netns));
    let nowhere = SocketAddr::new(
        if probe.to.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() },
        0,
    );
    let source = record.from.or(first.map(|first| first.packet.flow.source)).unwrap_or(nowhere);
    let flow = Flow { protocol: probe.protocol, source, destination: probe.to };
    Hop {
        node: &probe.source.host,
        netns: probe.source.netns,
        device: None,
        at_ns: record.sent_ns,
        kind: HopKind::Send,
        packet: Packet {
            leg: Leg::Request,
            flow,
            ttl: first.map_or(0, |first| first.packet.ttl),
            reset: false,
            tunnel: None,
            icmp: None,
        },
        seen_by: Vec::new(),
        sighting: None,
    }
}

/// What changed on the wire, or on a node that was not watching, is not counted as a hop on this host.
fn extend<'a>(hops: &mut Vec<Hop<'a>>, visit: &Visit<'a>, mut continues: bool) {
    let mut translator = Vec::new();
    for &sighting in &visit.sightings {
        let mut hop = Hop {
            node: visit.host,
            netns: sighting.netns,
            device: sighting.device.as_deref(),
            at_ns: sighting.at_ns,
            kind: HopKind::Receive,
            packet: sighting.packet,
            sighting: Some(sighting),
            seen_by: Vec::new(),
        };
        if let Some(previous) = hops.last().filter(|_| continues).cloned() {
            hops.extend(changes(&previous, &hop, &mut translator));
        }
        let Some(kind) = kind(sighting) else {
            // It fires before the change, which the next sighting shows.
            translator = vec![sighting.hook];
            continue;
        };
        hop.kind = kind;
        match hops.last_mut() {
            Some(last)
                if continues
                    && last.is_beside(&hop)
                    && (last.kind, last.device, last.packet) == (kind, hop.device, hop.packet) =>
            {
                last.seen_by.push(sighting.hook);
            }
            _ => hops.push(Hop { seen_by: vec![sighting.hook], ..hop }),
        }
        continues = true;
    }
    if let (Some(flood), Some(previous)) = (visit.flood, hops.last().cloned()) {
        let Sighting { netns, at_ns, packet, hook, .. } = *flood.sighting;
        let hop = Hop {
            node: visit.host,
            netns,
            device: Some(flood.bridge),
            at_ns,
            kind: HopKind::Flood,
            sighting: Some(flood.sighting),
            packet,
            seen_by: Vec::new(),
        };
        hops.extend(changes(&previous, &hop, &mut translator));
        hops.push(Hop { seen_by: vec![hook], ..hop });
    }
}

fn kind(sighting: &Sighting) -> Option<HopKind<'_>> {
    Some(match &sighting.point {
        Point::Nat | Point::Function(_) => return None,
        Point::Receive => HopKind::Receive,
        Point::Transmit => HopKind::Transmit,
        Point::Drop(drop_info) => HopKind::Drop(drop_info),
        Point::Deliver => HopKind::Deliver,
        Point::Netfilter(hook) => HopKind::Netfilter(*hook),
        Point::Confirm => HopKind::Confirm,
        Point::Forward => HopKind::Forward,
        Point::NoRoute => HopKind::NoRoute,
        Point::NeighbourWait => HopKind::NeighbourWait,
        Point::NeighbourFailed => HopKind::NeighbourFailed,
    })
}

/// In the kernel's order: out of the tunnel, destination, source, into the tunnel.
fn changes<'a>(previous: &Hop<'a>, next: &Hop<'a>, translator: &mut Vec<Hook>) -> Vec<Hop<'a>> {
    let (before, after) = (previous.packet, next.packet);
    let mut packet = Packet { tunnel: None, ..before };
    let mut hops = Vec::new();
    if before.tunnel.is_some() && after.tunnel.is_none() {
        hops.push(Hop { kind: HopKind::Decap, packet, ..next.clone() });
    }
    let (of_destination, of_source) = match after.leg {
        Leg::Request => (Translation::Dnat, Translation::Snat),
        Leg::Reply | Leg::Error => (Translation::UndoSnat, Translation::UndoDnat),
    };
    let is_handed_on = previous.kind == HopKind::Receive && previous.node == next.node;
    let halfway = Flow { destination: after.flow.destination, ..before.flow };
    for (translation, flow) in [(of_destination, halfway), (of_source, after.flow)] {
        if flow != packet.flow && after.leg != Leg::Error {
            let kind = HopKind::Translate(translation, packet.flow);
            packet.flow = flow;
            hops.push(Hop {
                kind,
                packet,
                // A program that hands a packet to a pod translates it first.
                netns: if is_handed_on { previous.netns } else { next.netns },
                device: previous.device,
                seen_by: std::mem::take(translator),
                ..next.clone()
            });
        }
    }
    if before.tunnel.is_none() && after.tunnel.is_some() {
        hops.push(Hop { kind: HopKind::Encap, device: previous.device, ..next.clone() });
    }
    hops
}
