//! Gathers each sampled packet's sightings from all nodes, and has it classified once no more come.

use std::collections::HashMap;

use super::{
    FailureCounts,
    classifier::{self, Classifier, Sightings},
    failure_counts::Meaning,
    lost_replies::LostReplies,
    sampling_rate::SamplingRate,
};
use crate::{
    model::{Leg, PacketKind, Poll, ProbeId, Rates, Service},
    recording::Recording,
};

/// Without a new sighting. Longer than a full queue holds a packet.
const QUIET_POLLS: u64 = 4;
/// After a drop, only for the other nodes' reports.
const QUIET_POLLS_AFTER_DROP: u64 = 1;
/// A SYN that is sent again is classified after its first answer.
const ANSWER_POLLS: u64 = 16;
/// Identical datagrams share a fingerprint, and may never stop.
const MAX_SIGHTINGS: usize = 200;

struct SampledPacket {
    sightings: Sightings,
    first_poll: u64,
    last_poll: u64,
    /// How many packets it stands for.
    weight: u64,
    is_dropped: bool,
}

#[derive(Default)]
pub struct SampleJoiner {
    pub failure_counts: FailureCounts,
    sampling_rate: SamplingRate,
    lost_replies: LostReplies,
    /// The rates that the agents have now.
    in_force: Option<Rates>,
    open: HashMap<(ProbeId, Leg), SampledPacket>,
    /// Recent SYN-ACKs, with the poll at which each was classified.
    answers: HashMap<ProbeId, (u64, Sightings)>,
    polls: u64,
    /// The last poll around which some node may have missed a packet that another reported.
    disturbed: u64,
    /// The last poll before which only drops were seen.
    rested: Option<u64>,
}

impl SampleJoiner {
    /// For the next poll.
    pub const fn rates(&self) -> Rates {
        self.sampling_rate.rates
    }

    /// Until the rates have found the traffic's level.
    pub const fn is_starting(&self) -> bool {
        self.sampling_rate.is_starting()
    }

    /// Call it when the agents' targets change.
    pub const fn disturb(&mut self) {
        self.disturbed = self.polls + 1;
    }

    /// Call it before each poll that ends a time in which no packet was followed. What was under way has not gone
    /// silent, and has not been lost.
    pub fn note_rest(&mut self) {
        self.disturb();
        self.rested = Some(self.polls + 1);
        self.lost_replies = LostReplies::default();
        self.failure_counts.backends.forget_silences();
    }

    /// Call it between polls, once the rates and targets have been in force for a moment.
    pub const fn trust_from_now(&mut self) {
        self.disturbed = self.polls.saturating_sub(1);
    }

    pub fn take(&mut self, recording: &Recording, polls: Vec<(String, Poll)>) {
        self.polls += 1;
        let sampled_at = self.in_force.replace(self.sampling_rate.rates).unwrap_or(self.sampling_rate.rates);
        let has_gaps = polls.iter().any(|(_, poll)| poll.lost > 0 || poll.skipped != [0; 2]);
        if has_gaps || self.polls == 1 || sampled_at != self.sampling_rate.rates {
            self.disturbed = self.polls;
        }
        if self.rested != Some(self.polls) {
            self.sampling_rate.adjust(&polls, sampled_at);
        }

        for (host, mut poll) in polls {
            for sighting in std::mem::take(&mut poll.sightings) {
                let Some(sample) = sighting.sample else { continue };
                self.failure_counts.dns.learn_server(&sighting);
                self.lost_replies.take(recording, &host, &sighting, self.polls);
                let meaning = classifier::meaning(recording, &host, &sighting);
                let is_dropped = matches!(meaning, Meaning::Failure(_));
                if let Some(tally) = sample.tally {
                    self.failure_counts.explain_tally(&host, tally, meaning);
                }
                // A reset that follows a FIN is harmless, and the FIN may have gone unseen.
                if sample.kind == PacketKind::Reset
                    && self.rested.is_some_and(|rested| self.polls <= rested + QUIET_POLLS)
                {
                    continue;
                }
                let packet =
                    self.open.entry((sighting.probe, sighting.packet.leg)).or_insert(SampledPacket {
                        sightings: Vec::new(),
                        first_poll: self.polls,
                        last_poll: 0,
                        is_dropped,
                        weight: 1 << sampled_at[sample.kind.class()],
                    });
                packet.last_poll = self.polls;
                packet.is_dropped |= is_dropped;
                packet.sightings.push((host.clone(), sighting));
            }
            self.failure_counts.take_counts(&host, &poll);
        }
    }

    /// `service` is `None` while the nodes may still be catching up with its endpoints.
    pub fn settle(&mut self, recording: &Recording, service: Option<&Service>, is_last: bool) {
        let polls = self.polls;
        self.lost_replies.settle(&mut self.failure_counts, polls);
        for (request, packets) in self.failure_counts.backends.settle(polls) {
            Classifier::ignored(recording, &mut self.failure_counts, request, packets);
        }
        let is_quiet = |packet: &SampledPacket| polls >= packet.last_poll + QUIET_POLLS;
        let is_done = |packet: &SampledPacket| {
            is_last
                || is_quiet(packet)
                || packet.sightings.len() > MAX_SIGHTINGS
                || (packet.is_dropped && polls >= packet.last_poll + QUIET_POLLS_AFTER_DROP)
        };
        let done: Vec<_> = self.open.extract_if(|_, packet| is_done(packet)).collect();
        let is_opening = |packet: &SampledPacket| {
            packet.sightings[0].1.sample.is_some_and(|sample| sample.kind == PacketKind::Opening)
        };
        self.answers.retain(|_, (classified, _)| polls < *classified + ANSWER_POLLS);
        for ((id, _), packet) in
            done.iter().filter(|((_, leg), packet)| *leg == Leg::Reply && is_opening(packet))
        {
            self.answers.insert(*id, (polls, packet.sightings.clone()));
        }
        for ((id, _), packet) in done {
            let under_way = self.open.get(&(id, Leg::Reply)).map(|reply| &reply.sightings);
            let answer = self.answers.get(&id).map(|(_, sightings)| sightings).or(under_way);
            let is_settled = is_quiet(&packet) && packet.first_poll > self.disturbed + 1;
            let is_whole = packet.first_poll > self.disturbed + 1 && polls > packet.last_poll;
            let classifier =
                Classifier { recording, service, weight: packet.weight, is_settled, is_whole, answer };
            classifier.classify(&mut self.failure_counts, packet.sightings);
        }
    }
}
