//! `watch`: polls the agents, has new failures diagnosed, and tells what comes of it.

use std::time::Duration;

use anyhow::{Result, ensure};
use itertools::Itertools as _;
use nettrace_core::{
    model::{Followed, Goal, MAX_TARGETS, Scope, Service, Subject},
    names::Name,
    protocol::{Arming, Request},
    recording::{Entry, HostRecord, Mode, Recording},
    target::Target,
    watch::{Attention, POLL_INTERVAL, SampleJoiner, targets},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::{
    LAUNCHED_FOR, Observation,
    connections::{self, LatestSums},
    investigator::Investigator,
    start_agents,
};
use crate::{
    cluster::Api,
    collector::Fleet,
    files::Recorder,
    flags::Flags,
    progress::Progress,
    resolve::target::Draft,
    run::start_agents::{arm, no_agents},
    signals::{Signals, until_interrupted},
};

/// Sampling keeps a poll's headers well within this.
const BUFFER_KIB: u32 = 1024;
const ENDPOINTS_INTERVAL: Duration = Duration::from_secs(1);
/// For kube-proxy to follow a change of endpoints. Until then, old rules are no fault.
const CATCHING_UP: Duration = Duration::from_secs(3);
const COUNTS_INTERVAL: Duration = Duration::from_secs(5);
/// The packets of a failing connection get this long to show a cause, before its socket is all that is told.
const TIME_FOR_PACKETS: Duration = Duration::from_secs(4);
/// Packets may still go to these many endpoints that have been removed.
const FORMER_TARGETS: usize = 256;

/// Is told what a watch finds, as it goes.
pub trait Printer {
    /// False once nothing reads the output any more.
    fn is_read(&self) -> bool;
    fn opening(&mut self, recording: &Recording, is_timed: bool) -> Result<()>;
    fn endpoints(&mut self, seconds: f64, service: Option<&Service>) -> Result<()>;
    /// The new findings, and with `with_counts` how the counts have moved.
    fn findings(&mut self, recording: &Recording, with_counts: bool) -> Result<()>;
}

struct Watcher<'a> {
    fleet: &'a mut Fleet,
    flags: &'a Flags,
    /// With the Service as it is now.
    subject: Subject,
    changes: watch::Receiver<Option<Service>>,
    caught_up: Instant,
    followed: Vec<Followed>,
    sample_joiner: SampleJoiner,
    attention: Attention,
    connections: LatestSums,
    /// Since when connections have failed that are not recorded yet.
    failing_since: Option<Instant>,
    api: Option<Api>,
    investigator: Investigator<'a>,
    printer: &'a mut dyn Printer,
    started: Instant,
    last_poll: Instant,
    next_counts: Instant,
    is_time_up: bool,
}

pub async fn run(
    target: &Target,
    duration: Option<Duration>,
    flags: &Flags,
    recorder: Option<Recorder>,
    printer: &mut dyn Printer,
) -> Result<Recording> {
    let mut fleet = Fleet::new(recorder, flags.lifetime());
    let duration = duration.or(flags.launch.then_some(LAUNCHED_FOR));
    let watched = Box::pin(watch(&mut fleet, target, duration, flags, printer)).await;
    let recording = fleet.dismiss().await;
    watched.map(|()| recording)
}

async fn watch(
    fleet: &mut Fleet,
    target: &Target,
    duration: Option<Duration>,
    flags: &Flags,
    printer: &mut dyn Printer,
) -> Result<()> {
    let signals = Signals::listen()?;
    let mut watcher =
        until_interrupted(Box::pin(Watcher::start(fleet, target, duration, flags, printer))).await?;
    Box::pin(super::run(&mut watcher, signals, duration)).await
}

impl<'a> Watcher<'a> {
    async fn start(
        fleet: &'a mut Fleet,
        target: &Target,
        duration: Option<Duration>,
        flags: &'a Flags,
        printer: &'a mut dyn Printer,
    ) -> Result<Self> {
        let progress = Progress::new(flags);
        progress.say("looking up the target");
        let mut draft = Box::pin(Draft::resolve(&target.clone().into(), Mode::Watch, flags)).await?;
        if let (Goal::Pod { pod, ports }, Target::Pod(_, None)) = (&mut draft.subject.goal, target) {
            // A host-network pod's address is its node's, so only its ports are its own.
            ports.retain(|_| pod.host_network);
            ensure!(
                !pod.host_network || !ports.is_empty(),
                "pod {} shares its node's address: name a port, as NAME:PORT",
                pod.full_name()
            );
        }
        let (setup, api, arming) = Box::pin(start_agents(fleet, draft, duration, flags, &progress)).await?;
        let scope = if *target == Target::Everything { Scope::AllDrops } else { Scope::Targets };
        let buffer_kib = flags.buffer.unwrap_or(if flags.payload { arming.buffer_kib } else { BUFFER_KIB });
        let arming = Arming { watch: Some(scope), buffer_kib, ..arming };
        let subject = setup.subject;
        if let Some(query) = subject
            .service
            .as_ref()
            .and_then(|service| targets::outdated_flows(&fleet.recording, &subject, service))
        {
            fleet.send_to_all(&Request::Ask(vec![query]))?;
        }
        arm(fleet, arming, flags, &progress).await?.map_or(Ok(()), Err)?;
        for _ in 0..2 {
            fleet.ask(targets::queries(&fleet.recording, &subject))?;
            fleet.await_answers(Instant::now() + flags.timeout(), crate::collector::SILENT).await?;
        }

        let (sender, changes) = watch::channel(subject.service.clone());
        if let (Some(api), Some(service)) =
            (api.clone(), subject.service.clone().filter(|service| !service.from_rules))
        {
            tokio::spawn(follow_service(api, service, sender));
        }
        let now = Instant::now();
        let mut watcher = Self {
            fleet,
            flags,
            subject,
            changes,
            caught_up: now,
            followed: Vec::new(),
            sample_joiner: SampleJoiner::default(),
            attention: Attention::default(),
            connections: LatestSums::default(),
            failing_since: None,
            investigator: Investigator::new(api.clone(), flags),
            api,
            printer,
            started: now,
            last_poll: now,
            next_counts: now,
            is_time_up: false,
        };
        watcher.follow()?;
        while watcher.sample_joiner.is_starting() {
            watcher.poll().await?;
            sleep(POLL_INTERVAL / 8).await;
        }
        // This one brings the rates into force.
        watcher.poll().await?;
        watcher.sample_joiner.trust_from_now();
        // What was read for the start must not pass for the state at the first failure.
        watcher.fleet.record(Entry::Seal)?;
        drop(progress);
        watcher.started = Instant::now();
        watcher.next_counts = watcher.started + COUNTS_INTERVAL;
        watcher.printer.opening(&watcher.fleet.recording, duration.is_some())?;
        Ok(watcher)
    }

    fn follow(&mut self) -> Result<()> {
        let current = targets::of(&self.fleet.recording, &self.subject);
        self.sample_joiner.failure_counts.counts.unfollowed = current.len().saturating_sub(MAX_TARGETS);
        let room = (current.len() + FORMER_TARGETS).min(MAX_TARGETS);
        self.followed =
            current.into_iter().chain(self.followed.iter().copied()).unique().take(room).collect();
        self.sample_joiner.disturb();
        connections::observe(self.fleet, &self.followed)?;
        self.fleet.send_to_all(&Request::Follow(self.followed.clone()))
    }

    async fn poll(&mut self) -> Result<()> {
        let deadline = Instant::now() + self.flags.timeout();
        let mut polls = self.fleet.poll(self.sample_joiner.rates(), deadline).await?;
        let interval = std::mem::replace(&mut self.last_poll, Instant::now()).elapsed();
        if !self.attention.follows_packets() {
            self.sample_joiner.note_rest();
            self.sample_joiner.failure_counts.counts.resting_seconds += interval.as_secs_f64();
        }
        self.connections.take(&mut polls);
        self.sample_joiner.failure_counts.next_poll(self.fleet.now_ms());
        self.sample_joiner.take(&self.fleet.recording, polls);
        Ok(())
    }

    /// A reduced node counts no drops, and so gives no sign of when to look.
    fn rest_or_wake(&mut self) -> Result<()> {
        if self.fleet.recording.hosts.values().any(HostRecord::is_reduced) {
            return Ok(());
        }
        // Without a target, no packet is followed between nodes.
        let resent =
            if self.subject.goal == Goal::Everything { 0 } else { self.connections.retransmissions() };
        let failures = self.sample_joiner.failure_counts.failures() + self.connections.failures() + resent;
        let change = self.attention.after_poll(failures);
        change.map_or(Ok(()), |is_wanted| self.fleet.send_to_all(&Request::FollowPackets(is_wanted)))
    }

    fn take_new_endpoints(&mut self) -> Result<()> {
        if !self.changes.has_changed().unwrap_or(false) {
            return Ok(());
        }
        self.subject.service.clone_from(&self.changes.borrow_and_update());
        self.caught_up = Instant::now() + CATCHING_UP;
        self.follow()?;
        self.printer.endpoints(self.seconds(), self.subject.service.as_ref())
    }

    fn settle(&mut self, is_last: bool) {
        let service = self.subject.service.as_ref().filter(|_| Instant::now() >= self.caught_up);
        self.sample_joiner.settle(&self.fleet.recording, service, is_last);
    }

    /// Returns whether a diagnosis has been completed.
    async fn diagnose_packets(&mut self) -> Result<bool> {
        // Endpoints that never stop changing must not put it off for good.
        let is_caught_up = Instant::now() >= self.caught_up.min(self.next_counts);
        if is_caught_up && !self.attention.is_waking() && self.investigator.is_idle() {
            self.investigator.open(self.fleet, &mut self.sample_joiner.failure_counts, &self.subject).await?;
            if self.investigator.is_idle() {
                self.sample_joiner.failure_counts.look_again();
            }
        }
        self.investigator.advance(self.fleet, false).await
    }

    /// Returns whether it has recorded any. They may outweigh a diagnosis of packets, and so go with one that is new.
    async fn record_failed_connections(&mut self, has_diagnosis: bool) -> Result<bool> {
        if self.connections.has_news() {
            self.failing_since.get_or_insert_with(Instant::now);
        }
        let is_idle = self.investigator.is_idle();
        if self
            .failing_since
            .take_if(|since| has_diagnosis || (is_idle && since.elapsed() >= TIME_FOR_PACKETS))
            .is_none()
        {
            return Ok(false);
        }
        self.connections.record(self.fleet, self.api.as_ref(), self.flags).await.map(|()| true)
    }

    fn seconds(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    fn record_counts(&mut self, seconds: f64) -> Result<()> {
        let counts = self.sample_joiner.failure_counts.counts(seconds);
        self.fleet.record(Entry::Counts(Box::new(counts)))
    }
}

impl Observation for Watcher<'_> {
    fn fleet(&mut self) -> &mut Fleet {
        self.fleet
    }

    fn is_over(&self) -> bool {
        self.is_time_up || !self.printer.is_read() || no_agents(&self.fleet.recording).is_some()
    }

    async fn step(&mut self, is_time_up: bool) -> Result<()> {
        self.is_time_up = is_time_up;
        if is_time_up {
            return Ok(());
        }
        self.poll().await?;
        self.take_new_endpoints()?;
        self.settle(false);
        self.rest_or_wake()?;
        let has_diagnosis = self.diagnose_packets().await?;
        let has_news = self.record_failed_connections(has_diagnosis).await? || has_diagnosis;
        let is_due = Instant::now() >= self.next_counts;
        if has_news || is_due {
            self.record_counts(self.seconds())?;
            self.printer.findings(&self.fleet.recording, is_due)?;
        }
        self.next_counts += if is_due { COUNTS_INTERVAL } else { Duration::ZERO };
        Ok(())
    }

    /// The counts stop with the last poll. What is still undiagnosed then gets a moment's look.
    async fn finish(&mut self) -> Result<()> {
        self.fleet.send_to_all(&Request::Sweep)?;
        self.poll().await?;
        let seconds = self.seconds();
        self.settle(true);
        self.sample_joiner.failure_counts.stop_looking_again();
        for _ in 0..2 {
            self.investigator.open(self.fleet, &mut self.sample_joiner.failure_counts, &self.subject).await?;
            self.investigator.advance(self.fleet, true).await?;
        }
        self.record_counts(seconds)?;
        self.connections.record(self.fleet, self.api.as_ref(), self.flags).await?;
        connections::read_clients(self.fleet, self.flags).await?;
        self.fleet.finish()
    }
}

/// An API that fails in between changes nothing.
async fn follow_service(api: Api, first: Service, changes: watch::Sender<Option<Service>>) {
    let name = Name::of(&first);
    while first.kind != "ExternalName" && !changes.is_closed() {
        sleep(ENDPOINTS_INTERVAL).await;
        if let Ok(mut service) = api.service(&name).await {
            service.ports.retain(|port| {
                first.ports.iter().any(|own| (own.protocol, own.port) == (port.protocol, port.port))
            });
            changes.send_if_modified(|known| known.replace(service.clone()).as_ref() != Some(&service));
        }
    }
}
