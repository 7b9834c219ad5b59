//! Follows the connections that others open for us, a proxy or the API server, and has their drops diagnosed.

use std::{collections::HashSet, net::SocketAddr, time::Duration};

use anyhow::Result;
use itertools::Itertools as _;
use nettrace_core::{
    journey::{Journey, rules},
    model::{Followed, Goal, NetnsId, Source, Stream, Subject},
    plan::{calls, rule_traces},
    protocol::Request,
    recording::{Call, Entry, Observation, Recording, Role, StepEntry},
    watch::{drops_in_a_trace, observations},
};
use tokio::time::Instant;

use super::steps::Steps;
use crate::collector::{self, Fleet, SILENT};

const LOOK_INTERVAL: Duration = Duration::from_millis(100);

/// Returns once the agents have taken the targets up.
pub async fn follow(fleet: &mut Fleet, targets: Vec<Followed>, deadline: Instant) -> Result<()> {
    fleet.send_to_all(&Request::Follow(targets))?;
    flush(fleet, deadline).await
}

pub async fn flush(fleet: &mut Fleet, deadline: Instant) -> Result<()> {
    fleet.send_to_all(&Request::Flush)?;
    fleet.await_answers(deadline, SILENT).await
}

/// Takes the agents' reports until `is_done`. Where a firewall drops a real packet, it has the rules traced for the next.
pub async fn receive(
    fleet: &mut Fleet,
    deadline: Instant,
    is_wanted: impl Fn(&Recording, SocketAddr) -> bool,
    is_done: impl Fn(&Recording) -> bool,
) -> Result<()> {
    let traces_rules = fleet.recording.setup.as_ref().is_some_and(|setup| setup.options.rule_trace);
    let (mut traced, mut next_look) =
        (HashSet::<(String, (NetnsId, Stream))>::new(), Instant::now() + LOOK_INTERVAL);
    while !is_done(&fleet.recording) && Instant::now() < deadline {
        fleet.receive(deadline.min(Instant::now() + LOOK_INTERVAL / 10)).await?;
        if !traces_rules || Instant::now() < next_look {
            continue;
        }
        next_look = Instant::now() + LOOK_INTERVAL;
        if traced.is_empty() {
            let requests = fleet.recording.steps.requests.keys().copied();
            fleet.send_round(rule_traces::where_dropped(&fleet.recording, requests))?;
        }
        let recording = &fleet.recording;
        let drops = drops_in_a_trace::of(recording, |client| is_wanted(recording, client));
        let journeys = drops
            .iter()
            .map(|drop| Journey::seen(recording, drop))
            .filter(Journey::dropped_by_netfilter)
            .collect_vec();
        let unnamed =
            journeys.iter().map(Journey::end).filter(|hop| rules::prime_suspect(recording, hop).is_none());
        let new = unnamed
            .map(|hop| (hop.node.to_owned(), (hop.netns, Stream::of(&hop.packet))))
            .filter(|each| traced.insert(each.clone()));
        for node in new.map(|(node, _)| node).unique().collect_vec() {
            let streams = traced.iter().filter(|(own, _)| *own == node).map(|(_, stream)| *stream).collect();
            fleet.send(&node, Request::TraceStreams(streams))?;
        }
    }
    Ok(())
}

impl Steps<'_> {
    /// Each drop becomes a part. `client` stands for their sender, where its address does not tell.
    pub async fn diagnose_drops(
        &self,
        fleet: &mut Fleet,
        drops: Vec<Observation>,
        client: Option<&Source>,
        deadline: Instant,
    ) -> Result<()> {
        let recording = &fleet.recording;
        let subjects = recording.cases().filter_map(|case| Some(&case.setup.as_ref()?.subject)).collect_vec();
        let mut cluster = self.setup.subject.cluster.clone();
        cluster.add_pods(subjects.iter().flat_map(|subject| subject.cluster.pods.iter().cloned()));

        let (mut parts, mut entries) = (Vec::new(), Vec::new());
        for drop in &drops {
            let (Call { to, protocol, .. }, servers) =
                (drop.call(), observations::servers(&Journey::seen(recording, drop)));
            let mut services = subjects.iter().filter_map(|Subject { service, .. }| service.as_ref());
            let service = services
                .find(|service| observations::port_of(service, &cluster, protocol, &servers).is_some());
            let goal = (Goal::Address { to, protocol }, service.cloned());
            let part = calls::part(recording, (self.setup, &cluster), parts.len(), goal, Vec::new());
            let seen = observations::identified(drop, part.index, recording, &cluster, service);
            let mut call = seen.call();
            call.client = client.map_or(call.client.clone(), |own| Source {
                kind: own.kind,
                name: own.name.clone(),
                ..call.client
            });
            let seen = Observation::new(Some(part.index), seen.symptom(), call, seen.sightings().to_vec());
            entries.extend([
                Entry::Step(Box::new(StepEntry::Role(part.index, Role::Seen))),
                Entry::Observation(Box::new(seen)),
            ]);
            parts.push(part);
        }
        if !parts.is_empty() {
            [Entry::Open(parts)].into_iter().chain(entries).try_for_each(|entry| fleet.record(entry))?;
            collector::read_facts(fleet, deadline).await?;
            fleet.record(Entry::Seal)?;
        }
        Ok(())
    }
}
