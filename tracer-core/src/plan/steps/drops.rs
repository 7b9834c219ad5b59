//! The real packets that were dropped while a proxy or the API server opened connections for us.

use std::net::SocketAddr;

use itertools::Itertools as _;

use super::Planner;
use crate::{
    journey::{Journey, rules},
    model::{DialEnd, Goal, Leg, NetnsId, SourceKind, Stream},
    plan::{Action, calls},
    recording::{Call, Entry, Observation, Recording, Role, StepEntry},
    watch::{drops_in_a_trace, observations},
};

/// Whose connections are followed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    /// Those that our requests pass, and the requests' own connections.
    Proxies,
    ApiServer,
}

impl Caller {
    fn may_be(self, recording: &Recording, client: SocketAddr) -> bool {
        let steps = &recording.steps;
        match self {
            Self::Proxies => {
                is_own_request(recording, client)
                    || drops_in_a_trace::proxies(recording).contains(&client.ip())
            }
            // Behind a tunnel or NAT its packets have another address. Then any client's count, while none has its own.
            Self::ApiServer => {
                let own = steps.control_plane.as_ref().map_or(&[][..], |plane| &plane.addresses);
                own.contains(&client.ip())
                    || !steps.traffic.iter().any(|(_, each)| own.contains(&each.packet.flow.source.ip()))
            }
        }
    }

    fn has_failed(self, recording: &Recording) -> bool {
        let steps = &recording.steps;
        match self {
            Self::Proxies => steps.results.values().any(|result| {
                (result.failure.is_some() && !result.is_stream())
                    || result.status.is_some_and(|status| status >= 500)
            }),
            Self::ApiServer => {
                steps.dials.iter().any(|dial| matches!(dial.end, DialEnd::Failed(_) | DialEnd::TimedOut))
            }
        }
    }

    /// None unless one of its calls has failed.
    pub(super) fn drops(self, recording: &Recording) -> Vec<Observation> {
        let has_failed = self.has_failed(recording);
        drops_in_a_trace::of(recording, |client| has_failed && self.may_be(recording, client))
    }

    /// By node: the streams that a firewall has dropped by a rule that is not known yet.
    pub fn unnamed_drops(self, recording: &Recording) -> Vec<(String, (NetnsId, Stream))> {
        let drops = drops_in_a_trace::of(recording, |client| self.may_be(recording, client));
        let journeys =
            drops.iter().map(|drop| Journey::seen(recording, drop)).filter(Journey::dropped_by_netfilter);
        let unnamed = journeys.filter(|journey| rules::prime_suspect(recording, journey.end()).is_none());
        unnamed
            .map(|journey| {
                (journey.end().node.to_owned(), (journey.end().netns, Stream::of(&journey.end().packet)))
            })
            .collect()
    }
}

/// A node may have given the request another address.
fn is_own_request(recording: &Recording, client: SocketAddr) -> bool {
    let mut own =
        recording.probe_records().filter(|record| recording.steps.requests.contains_key(&record.probe.id));
    own.any(|record| {
        let mut packets = record.sightings.iter().map(|(_, each)| each.packet);
        record.from == Some(client)
            || packets.any(|packet| packet.leg == Leg::Request && packet.flow.source == client)
    })
}

impl Planner<'_> {
    /// Each drop becomes a part.
    pub(super) fn diagnose_drops(&self, caller: Caller) -> Vec<Action> {
        let recording = self.recording;
        let drops = caller.drops(recording);
        if drops.is_empty() {
            return Vec::new();
        }
        let subjects = recording.cases().filter_map(|case| Some(&case.setup.as_ref()?.subject)).collect_vec();
        let mut cluster = self.setup.subject.cluster.clone();
        cluster.add_pods(subjects.iter().flat_map(|subject| subject.cluster.pods.iter().cloned()));

        let mut parts = Vec::new();
        let mut contents = Vec::new();
        for drop in &drops {
            let Call { to, protocol, .. } = drop.call();
            let servers = observations::servers(&Journey::seen(recording, drop));
            let services = subjects.iter().filter_map(|subject| subject.service.as_ref());
            let service = observations::service_of(services, &cluster, protocol, &servers);
            let goal = (Goal::Address { to, protocol }, service.cloned());
            let part = calls::part(recording, (self.setup, &cluster), parts.len(), goal, Vec::new());

            let seen = observations::identified(drop, part.index, recording, &cluster, service);
            let mut call = seen.call();
            if caller == Caller::ApiServer {
                call.client.kind = SourceKind::ApiServer;
                call.client.name.clear();
            }
            let seen = Observation::new(Some(part.index), seen.symptom(), call, seen.sightings().to_vec());
            contents.push(Action::note(StepEntry::Role(part.index, Role::Seen)));
            contents.push(Action::Record(Entry::Observation(Box::new(seen))));
            parts.push(part);
        }
        [Action::Record(Entry::Open(parts))]
            .into_iter()
            .chain(contents)
            .chain(self.explain_and_seal())
            .collect()
    }
}
