//! Tells a packet that is lost between two nodes from one that is late, without waiting for TCP to send it again.
//!
//! A control follows it from the same device to the same node, and calls a closed port there. If that is answered and
//! the packet is still missing, the link is not slow. A control is part of no diagnosis.

use std::{net::SocketAddr, time::Duration};

use itertools::Itertools as _;

use super::{Round, UNSENT, check::pairs, rounds, sources, stalls::journeys};
use crate::{
    journey::Journey,
    model::{Aim, Leg, Probe, ProbeId, Protocol, Style},
    recording::{ProbeRecord, Recording},
};

/// As many as TCP would have lost by the end of the usual wait.
const FEWEST_LOST: usize = 2;
/// A network may queue some kinds of packet longer than others, and a long way has more queues.
const ROUND_TRIPS: u32 = 20;
/// For a busy node to take a packet off its queue.
const LEEWAY: Duration = Duration::from_millis(30);

/// Packets that share this are alike to a firewall between the nodes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Crossing<'a> {
    sender: &'a str,
    device: &'a str,
    receiver: &'a str,
    protocol: Protocol,
    port: u16,
}

impl<'a> Crossing<'a> {
    /// The one that it has begun and not finished.
    fn of(journey: &Journey<'a>) -> Option<Self> {
        let (end, recording) = (journey.end(), journey.recording);
        let flow = end.packet.outer();
        let receiver = recording.owner(flow.destination.ip())?.name;
        let is_reply = end.packet.leg == Leg::Reply && end.packet.tunnel.is_none();
        let port = if is_reply { flow.source.port() } else { flow.destination.port() };
        // A resolver goes by how long it has waited.
        let is_missing = journey.is_departure(end)
            && journey.has_failed()
            && journey.can_be_repeated()
            && journey.question().is_none()
            && receiver != end.node
            && !recording.is_reduced(receiver)
            && recording.is_live(receiver);
        is_missing.then_some(Self {
            sender: end.node,
            device: end.device?,
            receiver,
            protocol: flow.protocol,
            port,
        })
    }

    fn controls(self, recording: &'a Recording) -> impl Iterator<Item = &'a ProbeRecord> {
        recording.probes.values().map(AsRef::as_ref).filter(move |record: &&ProbeRecord| {
            record.probe.aim == Aim::Control
                && record.probe.source.host == self.sender
                && recording.host(self.receiver).is_some_and(|host| host.netns.has(record.probe.to.ip()))
        })
    }
}

/// Whether a packet with its addresses and its kind has got to the receiver. The link then loses only some.
fn has_twin_arrived(journey: &Journey, crossing: Crossing) -> bool {
    let own = journey.end().packet.outer();
    let sightings = journey.recording.probes.values().flat_map(|record| &record.sightings);
    let arrived =
        sightings.filter(|(node, _)| node == crossing.receiver).map(|(_, each)| each.packet.outer());
    arrived.into_iter().any(|flow| {
        (flow.source.ip(), flow.destination.ip(), flow.protocol)
            == (own.source.ip(), own.destination.ip(), own.protocol)
            && [flow.source.port(), flow.destination.port()].contains(&crossing.port)
    })
}

/// One for each link that these probes have not crossed.
pub(super) fn requests(recording: &Recording, stalled: &[ProbeId]) -> Round {
    let Some(setup) = &recording.setup else { return Vec::new() };
    let crossings = journeys(recording, stalled).filter_map(|each| Some((Crossing::of(&each)?, each)));
    let links = crossings.unique_by(|(crossing, _)| (crossing.sender, crossing.receiver));
    let control = |(crossing, journey): (Crossing, Journey)| {
        let used = journey.end().packet.outer().destination.ip();
        let listed =
            setup.subject.cluster.node(crossing.receiver).into_iter().flat_map(|node| &node.addresses);
        let receiver = &recording.host(crossing.receiver)?.netns;
        let address = [used].into_iter().chain(listed.copied()).find(|&own| receiver.has(own))?;
        Some(Probe {
            id: UNSENT,
            source: sources::node(crossing.sender, recording.host(crossing.sender)?, false),
            to: SocketAddr::new(address, pairs::PORT),
            protocol: Protocol::Tcp,
            style: Style::Syn,
            aim: Aim::Control,
            service_port: None,
            replaces: None,
            confirms: Some(journey.probe.id),
            source_port: None,
            part: journey.probe.part,
        })
    };
    rounds::send(recording, &[], setup, links.filter_map(control))
}

/// How long a packet like this one can take, if a control that left after it has been answered.
pub(super) fn longest_crossing(recording: &Recording, journey: &Journey) -> Option<Duration> {
    let crossing = Crossing::of(journey)?;
    let round_trip = crossing.controls(recording).find_map(|record| {
        let control = Journey::of(recording, record);
        let left = control.leg(Leg::Request).find(|hop| control.is_departure(hop))?;
        let has_followed = left.device == Some(crossing.device) && left.at_ns > journey.end().at_ns;
        control.round_trip().filter(|_| has_followed && control.last_of_request().node == crossing.receiver)
    })?;
    Some(round_trip * ROUND_TRIPS + LEEWAY)
}

/// Those of the open probes that controls have overtaken, each with how much longer it is worth waiting for.
pub fn overtaken(recording: &Recording, open: &[ProbeId]) -> Vec<(ProbeId, Duration)> {
    let missing =
        journeys(recording, open).filter_map(|each| Some((Crossing::of(&each)?, each))).into_group_map();
    let blocked = missing
        .into_iter()
        .filter(|(crossing, alike)| alike.len() >= FEWEST_LOST && !has_twin_arrived(&alike[0], *crossing));
    let probes = blocked.flat_map(|(_, alike)| alike);
    probes.filter_map(|each| Some((each.probe.id, longest_crossing(recording, &each)?))).collect()
}
