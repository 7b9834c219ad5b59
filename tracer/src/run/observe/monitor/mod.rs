//! `monitor`: one agent in this process, whose counts, changes and evidence go to the store.

mod evidence;
mod memory;
mod metrics_server;

use std::{
    net::SocketAddr,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context as _, Result, bail};
use nettrace_core::{
    history::{
        UNREPLIED_KEPT_MS,
        changes::{self, MOST_IN_AN_AREA},
        counts,
        metrics::Metrics,
        parties::{self, Holders},
        refusals,
    },
    model::{
        Area, Attachment, Changed, Cluster, ConnectionScope, Fact, Goal, Holder, Interval, NodeChange,
        Period, Pod, Poll, Query, Scope, Subject,
    },
    plan::Hooks,
    protocol::{Arming, Request, Station},
    recording::{AgentPods, Entry, Mode},
    target::Target,
};
use tokio::time::Instant;

use self::evidence::Evidence;
use super::{NO_SAMPLES, Observation};
use crate::{
    agent::{self, uptime_ms},
    collector::{Fleet, SILENT, SLOW_START, Transport},
    flags::Flags,
    progress::Progress,
    resolve::this_machine,
    run::start_agents,
    signals::{Signals, until_interrupted},
    store::{self, CLOCK_STEP_MS, Limits, Store},
};

/// With the time between two polls, a monitor that is killed loses less than 5 s.
const INTERVAL_MS: u64 = 4000;
/// After a longer pause between two polls, buffers may have overflowed, and the record has a gap.
const LONGEST_PAUSE_MS: u64 = 15_000;
/// A pod has its address for a while before it has a process.
const NAMING_MS: u64 = 30_000;
/// A node that is short of processors is slow to answer, and is the one to keep watching.
const PATIENCE: Duration = Duration::from_mins(2);
const LEASE: Duration = Duration::from_hours(4);
const RELEASE_INTERVAL_MS: u64 = 60_000;
const BUFFER_KIB: u32 = 128;

pub struct Settings<'a> {
    pub directory: Option<&'a str>,
    pub limits: Limits,
    pub metrics: Option<SocketAddr>,
}

/// Where all that is learnt goes.
struct Outputs {
    store: Store,
    metrics: Arc<Mutex<Metrics>>,
    has_failed: bool,
}

struct Monitor<'a> {
    fleet: &'a mut Fleet,
    node: String,
    outputs: Outputs,
    evidence: Evidence<'a>,
    interval: Interval,
    holders: Holders,
    /// The node's pods are read in each interval until then, if one lacks its name.
    naming_until_ms: u64,
    last_poll_ms: u64,
    closes_at_ms: u64,
    releases_at_ms: u64,
}

/// `on_start` is told the node's name and the directory, once it is observing.
pub async fn run(
    settings: &Settings<'_>,
    flags: &Flags,
    on_start: impl FnOnce(&str, &Path) -> Result<()>,
) -> Result<()> {
    this_machine::require_root()?;
    memory::prepare();
    let directory = agent::history_directory(settings.directory);
    let store = Store::open(&directory, settings.limits, uptime_ms())
        .with_context(|| format!("cannot keep the history in {}", directory.display()))?;
    let metrics = Arc::default();
    if let Some(address) = settings.metrics {
        metrics_server::start(address, Arc::clone(&metrics)).await?;
    }
    let flags =
        &Flags { timeout: Some(PATIENCE), setup_timeout: flags.setup_timeout.max(PATIENCE), ..flags.clone() };
    let mut fleet = Fleet::new(None, LEASE);
    let monitored = async {
        let signals = Signals::listen()?;
        let outputs = Outputs { store, metrics, has_failed: false };
        let mut monitor = until_interrupted(Box::pin(Monitor::start(&mut fleet, outputs, flags))).await?;
        on_start(&monitor.node, &directory)?;
        Box::pin(super::run(&mut monitor, signals, None)).await
    };
    let monitored = monitored.await;
    fleet.dismiss().await;
    monitored
}

impl<'a> Monitor<'a> {
    async fn start(fleet: &'a mut Fleet, outputs: Outputs, flags: &'a Flags) -> Result<Self> {
        let cluster = Cluster { gaps: vec!["a monitor reads no API".to_owned()], ..Cluster::default() };
        let node = this_machine::local_node(&cluster).context("this machine has no name")?;
        fleet.start(&node, Transport::InProcess(Station::Node));
        fleet.await_answers(Instant::now() + flags.setup_timeout, SLOW_START).await?;
        let subject = Subject { goal: Goal::Everything, service: None, cluster };
        let setup = start_agents::setup(
            subject,
            Vec::new(),
            AgentPods::Unavailable,
            (Mode::Watch, &Target::Everything),
            flags,
        );
        fleet.record(Entry::Setup(Box::new(setup)))?;
        let arming = Arming {
            watch: Some(Scope::AllDrops),
            is_monitor: true,
            rule_trace: false,
            buffer_kib: flags.buffer.unwrap_or(BUFFER_KIB),
            ..start_agents::arming(
                &fleet.recording,
                Hooks { has_datagrams: false, ..Hooks::of(&fleet.recording) },
                flags,
            )
        };
        start_agents::arm(fleet, arming, flags, &Progress::new(flags)).await?.map_or(Ok(()), Err)?;
        fleet.send_to_all(&Request::FollowPackets(false))?;
        fleet.send_to_all(&Request::Observe(ConnectionScope::by_intervals(), uptime_ms()))?;
        let mut monitor = Self {
            fleet,
            evidence: Evidence::new(node.clone(), flags),
            node,
            outputs,
            interval: Interval { boot: store::this_boot(), ..Interval::default() },
            holders: Holders::new(),
            naming_until_ms: uptime_ms() + NAMING_MS,
            last_poll_ms: 0,
            closes_at_ms: 0,
            releases_at_ms: 0,
        };
        monitor.name_pods().await?;
        monitor.last_poll_ms = uptime_ms();
        monitor.close_interval().await.map(|()| monitor)
    }

    async fn name_pods(&mut self) -> Result<()> {
        self.fleet.send_to_all(&Request::Ask(vec![Query::Pods]))?;
        self.fleet.await_answers(Instant::now() + PATIENCE, SILENT).await?;
        let recording = &mut self.fleet.recording;
        let (Some(host), Some(Fact::Pods(pods))) =
            (recording.host(&self.node), recording.fact(&self.node, &Query::Pods))
        else {
            return Ok(());
        };
        self.holders = parties::holders(host, pods, &self.holders);
        self.interval.holders.extend(self.holders.clone());
        let pods = pods.iter().map(|pod| Pod { node: Some(self.node.clone()), ..pod.clone() }).collect();
        if let Some(setup) = &mut recording.setup {
            setup.subject.cluster.pods = pods;
        }
        Ok(())
    }

    /// Returns what is left of the poll once its drops and changes are taken.
    async fn poll(&mut self) -> Result<Poll> {
        let before = self.fleet.recording.hosts[&self.node].host.clone();
        let Some((_, mut poll)) = self.fleet.poll(NO_SAMPLES, Instant::now() + PATIENCE).await?.pop() else {
            bail!(
                "the monitor cannot go on: {}",
                self.fleet.recording.hosts[&self.node].blind.as_deref().unwrap_or("its agent has left")
            );
        };
        let now_ms = uptime_ms();
        let first_ms = std::mem::replace(&mut self.last_poll_ms, now_ms);
        self.interval
            .covered
            .extend((now_ms - first_ms <= LONGEST_PAUSE_MS).then_some(Period { first_ms, last_ms: now_ms }));
        let host = &self.fleet.recording.hosts[&self.node].host;
        if !host.as_ref().zip(before.as_ref()).is_some_and(|(now, before)| Arc::ptr_eq(now, before)) {
            self.naming_until_ms = now_ms + NAMING_MS;
            self.name_pods().await?;
        }
        refusals::add(&mut self.interval.refusals, poll.refusals.drain(..));
        for change in poll.changes.drain(..) {
            if change.what.area() != Area::Routine {
                self.evidence.note_change(now_ms);
            }
            changes::add(&mut self.interval.changes, change, MOST_IN_AN_AREA);
        }
        self.evidence.take_drops(&self.fleet.recording, &poll, &mut self.outputs);
        Ok(poll)
    }

    async fn close_interval(&mut self) -> Result<()> {
        self.closes_at_ms = uptime_ms() + INTERVAL_MS;
        self.fleet.send_to_all(&Request::CloseInterval(uptime_ms()))?;
        let poll = self.poll().await?;
        if uptime_ms() < self.naming_until_ms
            && self.holders.values().any(|holder| *holder == Holder::Unnamed)
        {
            self.name_pods().await?;
        }
        let boot = store::this_boot();
        let next = Interval { boot: boot.clone(), holders: self.holders.clone(), ..Interval::default() };
        let mut interval = std::mem::replace(&mut self.interval, next);
        let stepped_ms = boot.epoch_ms.cast_signed() - interval.boot.epoch_ms.cast_signed();
        if stepped_ms.unsigned_abs() >= CLOCK_STEP_MS {
            interval.changes.push(NodeChange::at(uptime_ms(), Changed::Clock { stepped_ms }, None));
        }
        let last_ms = uptime_ms();
        let speaks_for = Period { first_ms: last_ms.saturating_sub(UNREPLIED_KEPT_MS), last_ms };
        interval.arrivals_known.extend(poll.has_unreplied.then_some(speaks_for));
        let sockets = poll.connections.unwrap_or_default();
        (interval.failures, interval.traffic) =
            poll.counts.into_iter().partition(|count| count.event.is_failure());
        self.evidence.take_sockets(
            &self.fleet.recording,
            &sockets,
            &mut interval.failures,
            &mut self.outputs,
        );
        let (drops, uncounted_drops) = self.evidence.counted_drops();
        interval.failures.extend(drops);
        interval.uncounted = sockets.uncounted + uncounted_drops;
        interval.reduced_because = self.why_reduced().or(sockets.polled_because);
        (interval.boot, interval.covered) = (boot, counts::joined(interval.covered, 0));
        self.outputs.metrics().add_interval(&interval);
        let written = self.outputs.store.append(interval, uptime_ms());
        self.outputs.note_write(written);
        Ok(())
    }

    fn why_reduced(&self) -> Option<String> {
        let record = &self.fleet.recording.hosts[&self.node];
        let without_reasons = record
            .cannot_tell_drops_apart()
            .then_some("the kernel gives no reasons for drops, and hides its functions");
        Attachment::why_reduced(&record.attachments)
            .map(String::as_str)
            .or(without_reasons)
            .map(str::to_owned)
    }
}

impl Observation for Monitor<'_> {
    fn fleet(&mut self) -> &mut Fleet {
        self.fleet
    }

    fn is_over(&self) -> bool {
        false
    }

    async fn step(&mut self, _: bool) -> Result<()> {
        if uptime_ms() >= self.closes_at_ms {
            self.close_interval().await?;
        } else {
            self.poll().await?;
        }
        if uptime_ms() >= self.releases_at_ms {
            self.releases_at_ms = uptime_ms() + RELEASE_INTERVAL_MS;
            memory::release_unused();
        }
        self.evidence.advance(self.fleet, &mut self.outputs, false).await
    }

    async fn finish(&mut self) -> Result<()> {
        self.fleet.send_to_all(&Request::Sweep)?;
        self.close_interval().await?;
        self.evidence.advance(self.fleet, &mut self.outputs, true).await
    }
}

impl Outputs {
    fn metrics(&self) -> MutexGuard<'_, Metrics> {
        self.metrics.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A disk that is full costs that time's record, and is told once.
    fn note_write(&mut self, written: Result<()>) {
        let had_failed = std::mem::replace(&mut self.has_failed, written.is_err());
        match written {
            Ok(()) if had_failed => log::warn!("the history is written again"),
            Ok(()) => {}
            Err(error) => {
                self.metrics().add_write_error();
                if !had_failed {
                    log::warn!("cannot write the history: {error:#}. It has a gap until that is mended");
                }
            }
        }
    }
}
