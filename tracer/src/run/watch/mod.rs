//! `watch`: polls the agents, has new failures diagnosed, and tells what comes of it.

pub mod follow;
mod investigator;

use std::time::Duration;

use anyhow::{Result, ensure};
use itertools::Itertools as _;
use nettrace_core::{
    model::{Followed, Goal, MAX_TARGETS, Scope, Service, Subject},
    names::Name,
    plan::Hooks,
    protocol::{Arming, Request},
    recording::{Entry, Mode, Recording, Setup},
    target::Target,
    watch::{POLL_INTERVAL, SampleJoiner, targets},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};

use self::investigator::Investigator;

use super::start_agents::{self, Started};
use crate::{
    cluster::Api,
    collector::Fleet,
    files::Recorder,
    flags::Flags,
    progress::Progress,
    resolve::target::Draft,
    signals::{Signals, until_interrupted},
};

/// How long launched pods last, if no duration is given.
const LAUNCHED_FOR: Duration = Duration::from_hours(1);
/// Sampling keeps a poll's headers well within this.
const BUFFER_KIB: u32 = 1024;
const ENDPOINTS_INTERVAL: Duration = Duration::from_secs(1);
/// For kube-proxy to follow a change of endpoints. Until then, old rules are no fault.
const CATCHING_UP: Duration = Duration::from_secs(3);
const COUNTS_INTERVAL: Duration = Duration::from_secs(5);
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
    investigator: Investigator<'a>,
    printer: &'a mut dyn Printer,
    started: Instant,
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
    let mut signals = Signals::listen()?;
    let mut watcher =
        until_interrupted(Box::pin(Watcher::start(fleet, target, duration, flags, printer))).await?;
    let end = duration.map(|duration| watcher.started + duration);
    tokio::select! {
        biased;
        () = signals.next() => watcher.fleet.is_interrupted = true,
        result = watcher.run(end) => result?,
    }
    tokio::select! {
        () = signals.next() => {}
        result = watcher.finish() => result?,
    }
    Ok(())
}

/// The arming lacks what to report.
async fn start_agents(
    fleet: &mut Fleet,
    draft: Draft,
    duration: Option<Duration>,
    flags: &Flags,
    progress: &Progress,
) -> Result<(Setup, Option<Api>, Arming)> {
    // Launched pods must last as long as the watch.
    let lasting = &Flags { timeout: duration.filter(|_| flags.launch).or(flags.timeout), ..flags.clone() };
    let Started { setup, api, obstacle, .. } =
        start_agents::start(fleet, draft, Mode::Watch, lasting, progress).await?;
    obstacle.map_or(Ok(()), Err)?;
    let arming = Arming {
        rule_trace: false,
        ..start_agents::arming(
            &fleet.recording,
            Hooks { has_datagrams: false, ..Hooks::of(&fleet.recording) },
            flags,
        )
    };
    Ok((setup, api, arming))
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
        start_agents::arm(fleet, arming, flags, &progress).await?.map_or(Ok(()), Err)?;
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
        let (now, investigator) = (Instant::now(), Investigator::new(api, flags));
        let (followed, sample_joiner) = (Vec::new(), SampleJoiner::default());
        let mut watcher = Self {
            fleet,
            flags,
            subject,
            changes,
            caught_up: now,
            followed,
            sample_joiner,
            investigator,
            printer,
            started: now,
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
        self.fleet.send_to_all(&Request::Follow(self.followed.clone()))
    }

    async fn poll(&mut self) -> Result<()> {
        let polls =
            self.fleet.poll(self.sample_joiner.rates(), Instant::now() + self.flags.timeout()).await?;
        self.sample_joiner.take(&self.fleet.recording, polls);
        Ok(())
    }

    fn seconds(&self) -> f64 {
        self.started.elapsed().as_secs_f64()
    }

    fn record_counts(&mut self, seconds: f64) -> Result<()> {
        let counts = self.sample_joiner.failure_counts.counts(seconds);
        self.fleet.record(Entry::Counts(Box::new(counts)))
    }

    async fn run(&mut self, end: Option<Instant>) -> Result<()> {
        let mut next_counts = self.started + COUNTS_INTERVAL;
        while self.printer.is_read() && start_agents::no_agents(&self.fleet.recording).is_none() {
            let next = Instant::now() + POLL_INTERVAL;
            if let Some(end) = end.filter(|&end| end <= next) {
                sleep_until(end).await;
                break;
            }
            sleep_until(next).await;
            self.poll().await?;
            if self.changes.has_changed().unwrap_or(false) {
                self.subject.service.clone_from(&self.changes.borrow_and_update());
                self.caught_up = Instant::now() + CATCHING_UP;
                self.follow()?;
                self.printer.endpoints(self.seconds(), self.subject.service.as_ref())?;
            }
            let is_caught_up = Instant::now() >= self.caught_up;
            self.sample_joiner.settle(
                &self.fleet.recording,
                self.subject.service.as_ref().filter(|_| is_caught_up),
                false,
            );
            // Endpoints that never stop changing must not put it off for good.
            if is_caught_up || Instant::now() >= next_counts {
                self.investigator
                    .open(self.fleet, &mut self.sample_joiner.failure_counts, &self.subject)
                    .await?;
            }
            let has_findings = self.investigator.advance(self.fleet, false).await?;
            let is_due = Instant::now() >= next_counts;
            if has_findings || is_due {
                self.record_counts(self.seconds())?;
                self.printer.findings(&self.fleet.recording, is_due)?;
            }
            next_counts += if is_due { COUNTS_INTERVAL } else { Duration::ZERO };
        }
        Ok(())
    }

    /// The counts stop with the last poll. What is still undiagnosed then gets a moment's look.
    async fn finish(&mut self) -> Result<()> {
        self.poll().await?;
        let (seconds, is_caught_up) = (self.seconds(), Instant::now() >= self.caught_up);
        self.sample_joiner.settle(
            &self.fleet.recording,
            self.subject.service.as_ref().filter(|_| is_caught_up),
            true,
        );
        for _ in 0..2 {
            self.investigator.open(self.fleet, &mut self.sample_joiner.failure_counts, &self.subject).await?;
            self.investigator.advance(self.fleet, true).await?;
        }
        self.record_counts(seconds)?;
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
