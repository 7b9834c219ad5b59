//! Counts each backend's traffic, and finds one that takes requests and answers none while others do.

use std::{
    collections::{BTreeMap, HashSet},
    net::SocketAddr,
};

use super::{classifier::Sightings, observations, untranslated::Untranslated};
use crate::{
    journey::Journey,
    model::{Leg, PacketKind, Protocol},
    recording::BackendCount,
};

const MAX_BACKENDS: usize = 1024;
/// One client may be waiting for a long poll.
const FEWEST_CLIENTS: usize = 3;
const SILENT_POLLS: u64 = 12;
/// In a sample, fewer may have had answers that were not picked.
const FEWEST_SAMPLED: usize = 16;

/// The requests that a backend has taken since it last sent data.
struct Silence {
    first_poll: u64,
    clients: HashSet<SocketAddr>,
    is_sampled: bool,
    packets: u64,
    /// Of the first, until it is handed on.
    example: Option<Sightings>,
}

#[derive(Default)]
struct Backend {
    count: BackendCount,
    silence: Option<Silence>,
    last_answer: u64,
    untranslated: Untranslated,
}

#[derive(Default)]
pub struct Backends {
    all: BTreeMap<SocketAddr, Backend>,
    poll: u64,
}

/// The server's own address: a request's last, and a reply's first.
pub fn backend_of(journey: &Journey) -> SocketAddr {
    let first = journey.hops[0].packet;
    observations::ends(if first.leg == Leg::Reply { first } else { journey.end().packet }).1
}

impl Backends {
    pub fn add(&mut self, journey: &Journey, kind: PacketKind, weight: u64) {
        let (address, first) = (backend_of(journey), journey.hops[0].packet);
        if self.all.len() >= MAX_BACKENDS && !self.all.contains_key(&address) {
            return;
        }
        let Backend { count, silence, last_answer, untranslated } = self.all.entry(address).or_default();
        untranslated.add(journey, kind, address);
        count.is_estimate |= weight > 1;
        match (kind, first.leg) {
            _ if journey.drop().is_some() => count.dropped += weight,
            (PacketKind::Opening, Leg::Reply) => count.connections += weight,
            (PacketKind::Data | PacketKind::Datagram, Leg::Reply) => {
                count.packets_out += weight;
                (*silence, *last_answer) = (None, self.poll);
            }
            (PacketKind::Data | PacketKind::Datagram, _) => {
                count.packets_in += weight;
                // An answer may be classified a poll before its request.
                if first.flow.protocol == Protocol::Tcp
                    && journey.arrived()
                    && (count.packets_out == 0 || self.poll > *last_answer + 1)
                {
                    let silence = silence.get_or_insert_with(|| Silence {
                        first_poll: self.poll,
                        clients: HashSet::new(),
                        is_sampled: false,
                        packets: 0,
                        example: Some(journey.record.sightings.clone()),
                    });
                    silence
                        .clients
                        .extend((silence.clients.len() < FEWEST_SAMPLED).then_some(first.flow.source));
                    (silence.is_sampled, silence.packets) =
                        (silence.is_sampled || weight > 1, silence.packets + weight);
                }
            }
            _ => {}
        }
    }

    /// Each backend that has stayed silent while another on its port has answered, once: with a request, and how many there were.
    pub fn settle(&mut self, poll: u64) -> Vec<(Sightings, u64)> {
        self.poll = poll;
        let answers: Vec<(u16, u64)> =
            self.all.iter().map(|(address, each)| (address.port(), each.last_answer)).collect();
        let silent = self.all.iter_mut().filter_map(|(address, backend)| {
            let silence = backend.silence.as_mut().filter(|silence| silence.is_lasting(poll))?;
            answers
                .iter()
                .find(|&&(port, answered)| port == address.port() && answered > silence.first_poll)?;
            Some((silence.example.take()?, silence.packets))
        });
        silent.collect()
    }

    pub fn forget_silences(&mut self) {
        self.all.values_mut().for_each(|backend| backend.silence = None);
    }

    pub fn counts(&self) -> Vec<(SocketAddr, BackendCount)> {
        let count = |each: &Backend| BackendCount {
            is_silent: each.silence.as_ref().is_some_and(|silence| silence.is_lasting(self.poll)),
            untranslated: each.untranslated.connections(),
            ..each.count
        };
        self.all.iter().map(|(&address, each)| (address, count(each))).collect()
    }
}

impl Silence {
    fn is_lasting(&self, poll: u64) -> bool {
        poll >= self.first_poll + SILENT_POLLS
            && self.clients.len() >= if self.is_sampled { FEWEST_SAMPLED } else { FEWEST_CLIENTS }
    }
}
