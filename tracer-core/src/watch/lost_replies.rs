//! Large replies that are lost outside the cluster never get to a node. The clients' selective
//! acknowledgements tell of them: what came after has arrived, and the gap is never filled.

use std::{collections::HashMap, net::SocketAddr};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use etherparse::{LaxSlicedPacket, TcpOptionElement, TransportSlice};

use super::{
    FailureCounts,
    failure_counts::{Failure, FailureSite},
    observations,
};
use crate::{
    model::{Leg, LinkRole, Point, Protocol, Sighting, Symptom},
    recording::Recording,
};

/// A gap, or a segment, of at least this size is a full one.
const LARGE: u32 = 1200;
/// One connection's server may have died. Ordinary loss is repaired well within these polls.
const FEWEST_CONNECTIONS: usize = 2;
const POLLS: u64 = 4;
const MAX_SERVERS: usize = 256;
const MAX_GAPS: usize = 16;

struct Gap {
    /// The sequence number that the client waits for.
    start: u32,
    poll: u64,
    host: String,
    acknowledgement: Sighting,
}

/// By server: the gaps since its last large segment.
#[derive(Default)]
pub struct LostReplies(HashMap<SocketAddr, Vec<Gap>>);

/// Its sequence number, its acknowledgement, and the distance from that to the nearest block that has arrived.
fn read(sighting: &Sighting) -> Option<(u32, u32, Option<u32>)> {
    let bytes = BASE64_STANDARD.decode(&sighting.capture.bytes).ok()?;
    let TransportSlice::Tcp(tcp) = LaxSlicedPacket::from_ip(&bytes).ok()?.transport? else { return None };
    let acknowledged = tcp.acknowledgment_number();
    let gap = tcp.options_iterator().flatten().find_map(|option| {
        let TcpOptionElement::SelectiveAcknowledgement(first, rest) = option else { return None };
        let distances = [first]
            .into_iter()
            .chain(rest.into_iter().flatten())
            .map(|(left, _)| left.wrapping_sub(acknowledged));
        // A block below the acknowledgement reports a duplicate.
        distances.filter(|distance| distance.cast_signed() > 0).min()
    });
    Some((tcp.sequence_number(), acknowledged, gap))
}

impl LostReplies {
    pub fn take(&mut self, recording: &Recording, host: &str, sighting: &Sighting, poll: u64) {
        let (packet, server) = (sighting.packet, observations::ends(sighting.packet).1);
        let netns = recording.host(host).map(|host| &host.netns).filter(|netns| netns.id == sighting.netns);
        let link = netns.zip(sighting.device.as_ref()).and_then(|(netns, name)| netns.link(name));
        let is_at_edge = packet.tunnel.is_none() && link.is_some_and(|link| link.role == LinkRole::Uplink);
        if !is_at_edge
            || packet.flow.protocol != Protocol::Tcp
            || (packet.leg == Leg::Reply && !self.0.contains_key(&server))
        {
            return;
        }
        match (packet.leg, &sighting.point, read(sighting)) {
            (Leg::Reply, Point::Receive, Some((sequence, ..))) => {
                let is_filled = self.0[&server].iter().any(|gap| gap.start == sequence);
                if is_filled || sighting.capture.length >= LARGE {
                    self.0.remove(&server);
                }
            }
            (Leg::Request, Point::Transmit, Some((_, start, Some(LARGE..))))
                if self.0.len() < MAX_SERVERS && recording.owners(server.ip()).next().is_none() =>
            {
                let gaps = self.0.entry(server).or_default();
                if gaps.len() < MAX_GAPS && !gaps.iter().any(|gap| gap.start == start) {
                    gaps.push(Gap { start, poll, host: host.to_owned(), acknowledgement: sighting.clone() });
                }
            }
            _ => {}
        }
    }

    /// Counts each lasting gap as one packet.
    pub fn settle(&mut self, counts: &mut FailureCounts, poll: u64) {
        let is_lasting =
            |gaps: &[Gap]| gaps.iter().filter(|gap| poll >= gap.poll + POLLS).count() >= FEWEST_CONNECTIONS;
        for (server, gaps) in self.0.extract_if(|_, gaps| is_lasting(gaps)) {
            for Gap { host, acknowledgement, .. } in gaps {
                let (symptom, netns) = (Symptom::LostIfLarge, acknowledgement.netns);
                let place = FailureSite { symptom, host: host.clone(), netns, drop_info: None, toward: None };
                let failure = Failure {
                    client: None,
                    place,
                    device: None,
                    leg: Leg::Request,
                    server: (Protocol::Tcp, server),
                };
                counts.add(&failure, 1, 1);
                if let Some(example) = observations::of(symptom, vec![(host, acknowledgement)]) {
                    counts.offer(&failure, example);
                }
            }
        }
    }
}
