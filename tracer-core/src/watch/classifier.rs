//! What became of one sampled packet.

use std::net::{Ipv4Addr, SocketAddr};

use itertools::Itertools as _;

use super::{
    FailureCounts,
    backends::backend_of,
    failure_counts::{Failure, FailureSite, Meaning},
    housekeeping,
    observations::{self, ends},
};
use crate::{
    journey::{Hop, HopKind, Journey},
    model::{Goal, Hook, Leg, PacketKind, Point, Protocol, Service, Sighting, Symptom},
    recording::Recording,
};

/// No link's MTU is as small.
pub const ALWAYS_FITS: u32 = 1000;

pub type Sightings = Vec<(String, Sighting)>;

pub struct Classifier<'a> {
    pub recording: &'a Recording,
    pub service: Option<&'a Service>,
    pub weight: u64,
    /// Every node has reported all that it saw of the packet so far.
    pub is_whole: bool,
    /// And has had time enough to see the rest.
    pub is_settled: bool,
    /// For a SYN, the sightings of its SYN-ACK.
    pub answer: Option<&'a Sightings>,
}

pub fn failure(symptom: Symptom, host: &str, sighting: &Sighting) -> Failure {
    let drop_info = if let Point::Drop(drop_info) = &sighting.point { Some(drop_info.clone()) } else { None };
    Failure {
        place: FailureSite { symptom, host: host.to_owned(), netns: sighting.netns, drop_info, toward: None },
        device: sighting.device.clone(),
        leg: sighting.packet.leg,
        client: None,
        server: (sighting.packet.flow.protocol, ends(sighting.packet).1),
    }
}

/// Of a drop.
pub fn meaning(recording: &Recording, host: &str, sighting: &Sighting) -> Meaning {
    match (&sighting.point, sighting.sample) {
        (Point::Drop(drop_info), Some(sample))
            if !housekeeping::covers(recording, host, sighting, drop_info, sample.kind) =>
        {
            Meaning::Failure(failure(Symptom::Dropped, host, sighting))
        }
        _ => Meaning::Housekeeping,
    }
}

/// Two packets can share a fingerprint, and then one hook has seen two flows.
pub fn is_one_packet(sightings: &[(String, Sighting)]) -> bool {
    let by_hook = sightings.iter().into_group_map_by(|(host, each)| {
        (
            host,
            each.netns,
            &each.device,
            each.hook,
            &each.point,
            each.packet.ttl,
            each.packet.tunnel.is_some(),
        )
    });
    by_hook.values().all(|alike| alike.iter().map(|(_, each)| each.packet.flow).all_equal())
}

impl Classifier<'_> {
    pub fn classify(&self, counts: &mut FailureCounts, mut sightings: Sightings) {
        sightings.sort_by(|(one_host, one), (other_host, other)| {
            (one_host, one.at_ns).cmp(&(other_host, other.at_ns))
        });
        let Some(kind) = sightings.first().and_then(|(_, first)| Some(first.sample?.kind)) else { return };
        let drop = sightings.iter().find_map(|(host, each)| match meaning(self.recording, host, each) {
            Meaning::Failure(failure) => Some((failure, each.clone())),
            Meaning::Housekeeping => None,
        });
        let is_sampled = sightings.iter().any(|(_, each)| !matches!(each.point, Point::Drop(_)));
        if is_sampled && drop.is_none() {
            counts.dns.add(&sightings, self.weight);
        }
        // With no target, only DNS errors are sampled, and they show nothing that works.
        let has_target =
            self.recording.setup.as_ref().is_none_or(|setup| setup.subject.goal != Goal::Everything);
        let is_sampled = is_sampled && has_target;
        if is_sampled {
            counts.counts.followed += 1;
            counts.counts.packets += self.weight;
        }
        if is_sampled {
            self.count_for_backend(counts, &sightings, kind);
        }
        if let Some((failure, drop)) = drop {
            return self.dropped(counts, &failure, &drop, sightings);
        }
        if !is_sampled || !is_one_packet(&sightings) || housekeeping::is_probe(&sightings[0].1, kind) {
            return;
        }
        if kind == PacketKind::Reset && sightings[0].1.packet.leg == Leg::Request {
            counts.counts.resets_by_clients += self.weight;
            return;
        }
        let Some(observation) = observations::of(Symptom::Lost, sightings) else { return };
        let journey = Journey::seen(self.recording, &observation);
        if kind == PacketKind::Reset {
            return self.reset(counts, &journey);
        }
        let is_reply = journey.hops[0].packet.leg == Leg::Reply;
        if self.has_strayed(&journey, kind) {
            self.count_at(counts, Symptom::Strayed, journey.end(), observation.sightings().to_vec());
        } else if self.loss(counts, &journey, kind).is_none() {
            match kind {
                PacketKind::Opening if !is_reply && self.is_settled => self.opening(counts, &journey),
                // Only what follows shows that a handshake has worked.
                PacketKind::Opening => {}
                _ => counts.counts.arrived += u64::from(is_reply || journey.arrived()),
            }
        }
    }

    fn count_for_backend(&self, counts: &mut FailureCounts, sightings: &Sightings, kind: PacketKind) {
        let service =
            self.service.or(self.recording.setup.as_ref().and_then(|setup| setup.subject.service.as_ref()));
        let Some(service) = service else { return };
        let is_counted = |(host, each): &&(String, Sighting)| {
            !matches!(each.point, Point::Drop(_))
                || matches!(meaning(self.recording, host, each), Meaning::Failure(_))
        };
        let Some(observation) =
            observations::of(Symptom::Lost, sightings.iter().filter(is_counted).cloned().collect())
        else {
            return;
        };
        let journey = Journey::seen(self.recording, &observation);
        if service.endpoints().any(|each| each.address == backend_of(&journey)) {
            counts.backends.add(&journey, kind, self.weight);
        }
    }

    /// For a backend that has taken these many requests, and answered none.
    pub fn ignored(recording: &Recording, counts: &mut FailureCounts, request: Sightings, packets: u64) {
        let Some(example) = observations::of(Symptom::Ignored, request) else { return };
        let journey = Journey::seen(recording, &example);
        if let Some(failure) =
            journey.end().sighting.map(|last| failure(Symptom::Ignored, journey.end().node, last))
        {
            counts.add(&failure, packets, packets);
            counts.offer(&failure, example.clone());
        }
    }

    fn opening(&self, counts: &mut FailureCounts, journey: &Journey) {
        let first = &journey.hops[0];
        let at_the_client = self.answer.into_iter().flatten().filter(|(host, each)| {
            host == first.node
                && each.netns == first.netns
                && !journey.is_in_host_netns(first)
                && first.kind == HopKind::Transmit
        });
        let last = at_the_client.max_by_key(|(_, each)| each.at_ns);
        let is_from_another_address =
            last.is_some_and(|(_, each)| each.packet.flow.source != first.packet.flow.destination);
        if self.answer.is_none() || is_from_another_address {
            let sightings = journey.record.sightings.iter().chain(self.answer.into_iter().flatten());
            self.count_at(counts, Symptom::Unanswered, journey.end(), sightings.cloned().collect());
        }
    }

    fn count_at(&self, counts: &mut FailureCounts, symptom: Symptom, hop: &Hop, sightings: Sightings) {
        if let Some(sighting) = hop.sighting {
            let mut failure = failure(symptom, hop.node, sighting);
            (failure.device, failure.place.drop_info) = (None, None);
            self.count(counts, &failure, sightings);
        }
    }

    fn count(&self, counts: &mut FailureCounts, failure: &Failure, sightings: Sightings) {
        counts.add(failure, self.weight, 1);
        if let Some(example) = observations::of(failure.place.symptom, sightings) {
            counts.offer(failure, example);
        }
    }

    /// The kernel has counted it. A later attempt with the same fingerprint may have got further, and is cut off.
    fn dropped(
        &self,
        counts: &mut FailureCounts,
        failure: &Failure,
        drop: &Sighting,
        mut sightings: Sightings,
    ) {
        if !counts.wants_example(failure) {
            return;
        }
        let node = &failure.place.host;
        sightings.retain(|(host, each)| {
            if host == node { each.at_ns <= drop.at_ns } else { each.packet.ttl >= drop.packet.ttl }
        });
        let ends_there = |example: &_| Journey::seen(self.recording, example).drop().is_some();
        let whole = (self.is_whole && is_one_packet(&sightings))
            .then(|| observations::of(Symptom::Dropped, sightings));
        let alone = || observations::of(Symptom::Dropped, vec![(node.clone(), drop.clone())]);
        whole
            .flatten()
            .filter(ends_there)
            .or_else(alone)
            .into_iter()
            .for_each(|example| counts.offer(failure, example));
    }

    /// One that a node makes in a pod's name is a firewall's, and the drop that it answers tells more.
    fn reset(&self, counts: &mut FailureCounts, journey: &Journey) {
        let first = &journey.hops[0];
        let is_own = self
            .recording
            .owner(first.packet.flow.source.ip())
            .is_some_and(|owner| owner.netns.id == first.netns);
        // That a reset was not sent by its server shows only if that node has reported all.
        if is_own || (first.kind == HopKind::Receive && self.is_settled) {
            self.count_at(counts, Symptom::Reset, first, journey.record.sightings.clone());
        }
    }

    fn has_strayed(&self, journey: &Journey, kind: PacketKind) -> bool {
        let (end, to) = (journey.end(), journey.destination());
        let Some(service) = self.service.filter(|_| end.packet.leg == Leg::Request && self.is_whole) else {
            return false;
        };
        let ports = || service.ports.iter().filter(|port| port.protocol == end.packet.flow.protocol);
        if service.cluster_ips.contains(&to.ip()) {
            return journey.is_departure(end);
        }
        let is_frontend = service.outer_ips().any(|&own| own == to.ip())
            || ports().any(|port| port.node_port == Some(to.port()));
        // A connection that is open may rightly stay with a pod that is on its way out.
        let is_choice = kind == PacketKind::Datagram || (kind == PacketKind::Opening && !journey.arrived());
        is_choice && !is_frontend && !ports().any(|port| port.may_use(to))
    }

    /// Attempts are counted, since one that was sent again and arrived has the same fingerprint.
    pub fn loss(&self, counts: &mut FailureCounts, journey: &Journey, kind: PacketKind) -> Option<Failure> {
        let (recording, sightings) = (self.recording, &journey.record.sightings);
        for hop in journey.hops.iter().filter(|hop| self.is_settled && journey.is_departure(hop)) {
            let (Some(owner), Some(left)) =
                (recording.owner(hop.packet.outer().destination.ip()), hop.sighting)
            else {
                continue;
            };
            if owner.name == hop.node
                || ![owner.name, hop.node].iter().all(|name| recording.saw_everything(name))
            {
                continue;
            }
            let departures = sightings.iter().filter(|(host, each)| {
                host == hop.node
                    && each.netns == left.netns
                    && (each.hook, &each.point, &each.device, each.packet.ttl)
                        == (Hook::Tracepoint, &Point::Transmit, &left.device, left.packet.ttl)
            });
            let arrivals = sightings.iter().filter(|(host, each)| {
                host == owner.name && each.point == Point::Receive && each.packet.ttl <= left.packet.ttl
            });
            let arrived = arrivals
                .clone()
                .counts_by(|(_, each)| (each.netns, &each.device, each.hook, each.packet.ttl))
                .into_values()
                .max()
                .unwrap_or(0);
            if kind == PacketKind::Datagram
                && arrivals.clone().any(|(_, each)| each.capture.length > left.capture.length)
            {
                counts.merging.insert(owner.name.to_owned());
            }
            let size =
                journey.link(hop).map_or(left.capture.length, |link| link.mtu.min(left.capture.length));
            let way = counts.ways.entry((hop.node.to_owned(), owner.name.to_owned())).or_default();
            way.packets += self.weight;
            // The receiver may merge data into the segment before it. Only its being sent again shows that it did not.
            if departures.count() <= arrived.max(usize::from(kind == PacketKind::Data)) {
                way.largest_arrived = way.largest_arrived.max(if arrived > 0 { size } else { 0 });
                continue;
            }
            let symptom = if size > way.largest_arrived.max(ALWAYS_FITS) {
                Symptom::LostIfLarge
            } else {
                Symptom::Lost
            };
            let mut failure = failure(symptom, hop.node, left);
            failure.place.toward = Some(owner.name.to_owned());
            let (protocol, server): (Protocol, SocketAddr) = failure.server;
            // What lies between nodes goes by the port, and a tunnel hides even that.
            failure.server = (
                protocol,
                (Ipv4Addr::UNSPECIFIED, if hop.packet.tunnel.is_some() { 0 } else { server.port() }).into(),
            );
            let until_then = sightings.iter().filter(|(host, each)| {
                each.packet.ttl >= left.packet.ttl
                    && (host != owner.name || each.packet.ttl > left.packet.ttl)
            });
            self.count(counts, &failure, until_then.cloned().collect());
            return Some(failure);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::{Fixture, WEB, packet::PacketWalk};

    fn is_lost(walk: impl FnOnce(PacketWalk) -> PacketWalk) -> bool {
        let mut fixture = Fixture::new();
        let sightings = walk(fixture.probe("client", WEB)).into_sightings();
        let recording = &fixture.recording;
        let observation = observations::of(Symptom::Lost, sightings).expect("it was seen");
        let classifier = Classifier {
            recording,
            service: None,
            weight: 1,
            is_whole: true,
            is_settled: true,
            answer: None,
        };
        let journey = Journey::seen(recording, &observation);
        classifier.loss(&mut FailureCounts::default(), &journey, PacketKind::Datagram).is_some()
    }

    #[test]
    fn a_pods_device_with_the_uplinks_name_is_no_second_attempt() {
        assert!(!is_lost(|walk| walk.leaves("eth0").enters("a", "veth0").crosses_to_b()));
        assert!(is_lost(|walk| walk.leaves("eth0").enters("a", "veth0").leaves("eth0")));
    }
}
