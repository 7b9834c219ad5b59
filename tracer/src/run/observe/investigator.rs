//! Has new failures diagnosed: names their pods and Services, reads the nodes, and traces the rules for a while.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use itertools::Itertools as _;
use nettrace_core::{
    journey::{self, Journey, rules},
    model::{Cluster, Goal, Leg, NetnsId, Protocol, Query, Service, ServiceSelector, Stream, Subject},
    names::Name,
    plan::owners,
    protocol::Request,
    quoting::Mask,
    recording::{Call, Entry, Mode, Observation, Part, Recording},
    target::Target,
    watch::{FailureCounts, POLL_INTERVAL, ReadyFailure, observations},
};
use tokio::time::Instant;

use crate::{
    cluster::Api,
    collector::{self, Fleet, SILENT},
    flags::Flags,
    run::command_line,
};

/// Covers TCP's first two retransmissions of a SYN.
const RULE_TRACE_TIME: Duration = Duration::from_millis(3200);
const LAST_RULE_TRACE_TIME: Duration = Duration::from_millis(1200);
const SERVICES_KEPT_FOR: Duration = Duration::from_secs(10);

pub struct Investigator<'a> {
    api: Option<Api>,
    flags: &'a Flags,
    /// For a watch whose target is no Service, with the time when they were listed.
    services: Option<(Instant, Vec<Service>)>,
    /// When the open parts were opened, and the nodes that trace rules for them.
    open: Option<(Instant, Vec<String>)>,
    parts: u32,
}

impl<'a> Investigator<'a> {
    pub const fn new(api: Option<Api>, flags: &'a Flags) -> Self {
        Self { api, flags, services: None, open: None, parts: 0 }
    }

    async fn ask(&self, fleet: &mut Fleet, query: Query) -> Result<()> {
        fleet.send_to_all(&Request::Ask(vec![query]))?;
        fleet.await_answers(Instant::now() + self.flags.timeout(), SILENT).await
    }

    pub const fn is_idle(&self) -> bool {
        self.open.is_none()
    }

    /// Starts a diagnosis for each new kind of failure. Does nothing while one is running.
    pub async fn open(
        &mut self,
        fleet: &mut Fleet,
        counts: &mut FailureCounts,
        subject: &Subject,
    ) -> Result<()> {
        let failures = if self.open.is_none() { counts.ready() } else { Vec::new() };
        for (part, failure) in (self.parts + 1..).zip(&failures) {
            counts.mark_recorded(failure, part);
        }
        self.open_parts(fleet, &failures, subject).await
    }

    /// Makes each the next part. Call it only while none is open.
    pub async fn open_parts(
        &mut self,
        fleet: &mut Fleet,
        failures: &[ReadyFailure],
        subject: &Subject,
    ) -> Result<()> {
        if failures.is_empty() {
            return Ok(());
        }
        let servers = failures
            .iter()
            .map(|failure| observations::servers(&Journey::seen(&fleet.recording, &failure.example)))
            .collect_vec();
        let mut known = subject.cluster.clone();
        if let Some(api) = &self.api {
            let ends = failures
                .iter()
                .flat_map(|failure| failure.example.sightings())
                .map(|(_, each)| each.packet.flow);
            let addresses = ends.flat_map(|flow| [flow.source.ip(), flow.destination.ip()]).unique();
            let (pods, ()) = tokio::join!(
                join_all(addresses.map(|address| api.pods_at(address))),
                api.add_surroundings(&mut known, None, &[])
            );
            known.pods.splice(..0, pods.into_iter().flatten().flatten());
            if subject.service.is_none()
                && self.services.as_ref().is_none_or(|(at, _)| at.elapsed() > SERVICES_KEPT_FOR)
            {
                self.services = Some((Instant::now(), api.services(None, None).await.unwrap_or_default()));
            }
        }
        let datagrams = failures.iter().zip(&servers).filter(|(failure, _)| {
            failure.example.call().protocol == Protocol::Udp
                && failure.example.sightings()[0].1.packet.leg == Leg::Request
        });
        let of = datagrams.filter_map(|(_, servers)| servers.last().copied()).unique().collect_vec();
        let services =
            subject.service.iter().chain(self.services.iter().flat_map(|(_, all)| all)).collect_vec();
        if !of.is_empty() && !services.is_empty() {
            let current = services
                .iter()
                .flat_map(|service| &service.ports)
                .flat_map(|port| port.serving().map(|each| each.address));
            let current = current.filter(|address| of.contains(address)).collect_vec();
            // Reading a large table is no small thing, and a current endpoint needs no entry to explain it.
            if of.iter().any(|address| !current.contains(address)) {
                self.ask(fleet, Query::Conntrack { of, current }).await?;
            }
        }

        let (mut parts, mut examples) = (Vec::new(), Vec::new());
        for (failure, mut servers) in failures.iter().zip(servers) {
            let (recording, protocol) = (&fleet.recording, failure.example.call().protocol);
            let called = recording
                .tracked_flows()
                .filter(|(_, flow)| servers.contains(&flow.backend))
                .map(|(_, flow)| flow.frontend);
            servers.extend(called.collect_vec());
            let serving = || observations::service_of(services.iter().copied(), &known, protocol, &servers);
            let service = subject.service.as_ref().or_else(serving);
            let mut cluster = known.clone();
            if let (Some(api), Some(service)) =
                (&self.api, service.filter(|service| service.lacks_endpoints()))
            {
                // Read afresh, since the pods may be why it has none now.
                cluster.pods.retain(|pod| pod.namespace != service.namespace);
                api.add_surroundings(&mut cluster, Some(service), &[]).await;
            }
            self.parts += 1;
            let example = observations::identified(&failure.example, self.parts, recording, &known, service);
            parts.push(Part {
                index: self.parts,
                command: command_line::nettrace(Mode::Trace, &target(&example, service), self.flags),
                subject: narrowed(&cluster, service, &example),
                sources: Vec::new(),
                is_thorough: false,
                packets: failure.packets,
                clashes: failure.clashes,
                excerpt: None,
            });

            examples.push(Entry::Observation(Box::new(example)));
        }
        let identities = parts
            .iter()
            .filter_map(|part| part.subject.service.as_ref())
            .map(Service::identity)
            .unique()
            .collect_vec();
        std::iter::once(Entry::Open(parts)).chain(examples).try_for_each(|entry| fleet.record(entry))?;

        let streams = if self.flags.no_rule_trace { Vec::new() } else { unnamed_drops(&fleet.recording) };
        let by_node = streams.into_iter().into_group_map();
        self.open = Some((Instant::now(), by_node.keys().cloned().collect()));
        by_node
            .into_iter()
            .try_for_each(|(node, streams)| fleet.send(&node, Request::TraceStreams(streams)))?;
        if !identities.is_empty() {
            self.ask(fleet, Query::ProxyRules(ServiceSelector::Many(identities))).await?;
        }
        Ok(())
    }

    /// Seals the open parts once their rules are named or the time is up, and says whether it did.
    /// With `is_last` it waits for that.
    pub async fn advance(&mut self, fleet: &mut Fleet, is_last: bool) -> Result<bool> {
        let Some((opened, tracing)) = self.open.clone() else { return Ok(false) };
        let wait_timeout = if is_last { LAST_RULE_TRACE_TIME } else { RULE_TRACE_TIME };
        loop {
            collector::read_facts(fleet, Instant::now() + self.flags.timeout()).await?;
            let is_over = tracing.is_empty() || fleet.is_interrupted || opened.elapsed() >= wait_timeout;
            if is_over || unnamed_drops(&fleet.recording).is_empty() {
                break;
            } else if !is_last {
                return Ok(false);
            }
            fleet.receive(Instant::now() + POLL_INTERVAL).await?;
        }
        fleet.await_answers(Instant::now() + self.flags.timeout(), SILENT).await?;
        if let Some(api) = self.api.as_ref().filter(|_| !fleet.is_interrupted) {
            let api = api.until(Instant::now() + self.flags.timeout() / 4);
            collector::cni::read(fleet, &api).await?;
            let questions = owners::questions(&fleet.recording);
            collector::ask_owners(fleet, &api, questions, &Mask::default(), self.flags).await?;
        }
        fleet.record(Entry::Seal)?;
        self.open = None;
        tracing.iter().try_for_each(|node| fleet.send(node, Request::TraceStreams(Vec::new())))?;
        Ok(true)
    }
}

/// By node.
fn unnamed_drops(recording: &Recording) -> Vec<(String, (NetnsId, Stream))> {
    let journeys = journey::all(recording);
    let drops = journeys.iter().filter(|journey| journey.dropped_by_netfilter()).map(Journey::end);
    let unnamed = drops.filter(|hop| rules::rule_behind(recording, hop).is_none());
    unnamed.map(|hop| (hop.node.to_owned(), (hop.netns, Stream::of(&hop.packet)))).unique().collect()
}

fn target(example: &Observation, service: Option<&Service>) -> Target {
    const SSH: u16 = 22;
    let Call { to, protocol, .. } = example.call();
    match service {
        Some(service) => Target::Service(Name::of(service), None),
        // What has no ports cannot be probed, but the way to that host can.
        None if !protocol.has_ports() => {
            Target::Address { host: to.ip().to_string(), port: SSH, protocol: Protocol::Tcp }
        }
        None => Target::Address { host: to.ip().to_string(), port: to.port(), protocol },
    }
}

fn narrowed(cluster: &Cluster, service: Option<&Service>, example: &Observation) -> Subject {
    const NAMED_ENDPOINTS: usize = 16;
    let Call { to, protocol, .. } = example.call();
    let ends = example
        .sightings()
        .iter()
        .flat_map(|(_, each)| [each.packet.flow.source.ip(), each.packet.flow.destination.ip()]);
    let endpoints =
        service.into_iter().flat_map(Service::endpoints).map(|each| each.address.ip()).take(NAMED_ENDPOINTS);
    let named = ends.chain(endpoints).unique().filter_map(|address| cluster.pod_with(address));
    // Why a Service has no endpoints is in the pods that it does not select.
    let lacking = service.filter(|service| service.lacks_endpoints());
    let nearby =
        cluster.pods.iter().filter(|pod| lacking.is_some_and(|service| service.namespace == pod.namespace));
    let pods = named.chain(nearby).unique_by(|pod| pod.full_name()).cloned().collect();
    Subject {
        goal: if service.is_some() { Goal::Service } else { Goal::Address { to, protocol } },
        service: service.cloned(),
        cluster: cluster.narrowed(pods, example.sightings().iter().map(|(host, _)| host.as_str())),
    }
}
