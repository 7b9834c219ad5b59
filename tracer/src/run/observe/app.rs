//! `app`: observes a workload's connections for a while, and then traces each dependency that fails.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use itertools::Itertools as _;
use nettrace_core::{
    model::{ConnectionScope, DnsSetup, Goal, Protocol, Rates, Source},
    plan::{
        Hooks, Task, TraceTask,
        connections::{FailingCall, failing_calls},
    },
    protocol::Request,
    recording::{Counts, Entry, Mode, Recording, Setup},
    target::{Origin, Target},
    words::{count, list, quote},
};
use tokio::time::Instant;

use super::{
    Observation,
    connections::{self, LatestSums},
};
use crate::{
    cluster::Api,
    collector::{Fleet, SILENT},
    files::Recorder,
    flags::Flags,
    progress::Progress,
    resolve::target::Draft,
    run::{
        command_line,
        probe::Runner,
        start_agents::{self, Started, no_agents},
    },
    signals::{Signals, until_interrupted},
};

struct App<'a> {
    fleet: &'a mut Fleet,
    flags: &'a Flags,
    progress: &'a Progress,
    setup: Setup,
    api: Option<Api>,
    connections: LatestSums,
    started: Instant,
    is_time_up: bool,
}

pub async fn run(
    workload: &Origin,
    duration: Duration,
    flags: &Flags,
    recorder: Option<Recorder>,
) -> Result<Recording> {
    let (mut fleet, progress) = (Fleet::new(recorder, flags.lifetime()), Progress::new(flags));
    let flags = &Flags { from: vec![workload.clone()], ..flags.clone() };
    let observing = async {
        let signals = Signals::listen()?;
        let mut app =
            until_interrupted(Box::pin(App::start(&mut fleet, workload, duration, flags, &progress))).await?;
        Box::pin(super::run(&mut app, signals, Some(duration))).await
    };
    let observed = observing.await;
    drop(progress);
    let recording = fleet.dismiss().await;
    observed.map(|()| recording)
}

impl<'a> App<'a> {
    async fn start(
        fleet: &'a mut Fleet,
        workload: &Origin,
        duration: Duration,
        flags: &'a Flags,
        progress: &'a Progress,
    ) -> Result<Self> {
        progress.say("looking up the pods");
        let mut draft = Box::pin(Draft::resolve(&Target::Everything.into(), Mode::App, flags)).await?;
        draft.words = Some(format!("app {}", quote(&workload.to_string())));
        // Launched pods must last through the observation, and through the traces that follow.
        let timeout = flags.launch.then(|| duration + flags.timeout() * 6).or(flags.timeout);
        let lasting = &Flags { timeout, ..flags.clone() };
        let Started { setup, api, obstacle, .. } =
            start_agents::start(fleet, draft, Mode::App, lasting, progress).await?;
        obstacle.map_or(Ok(()), Err)?;
        let is_nodes = |source: &&Source| {
            source.host != source.label()
                && fleet.recording.host(&source.host).is_some_and(|host| host.netns.id == source.netns)
        };
        let sharing = setup.sources.iter().filter(is_nodes).map(Source::label).collect_vec();
        ensure!(
            sharing.is_empty(),
            "{} shares its node's network, so its connections cannot be told from the node's. `nettrace watch` \
             shows every call that fails there",
            list(sharing)
        );
        connections::observe(fleet, &[])?;
        let connections = LatestSums::default();
        let mut app = Self {
            fleet,
            flags,
            progress,
            setup,
            api,
            connections,
            started: Instant::now(),
            is_time_up: false,
        };
        app.poll().await?;
        app.started = Instant::now();
        progress.say(format!(
            "observing {} for {}",
            count(app.setup.sources.len(), "client"),
            humantime::format_duration(duration)
        ));
        progress.keep_turning();
        Ok(app)
    }

    async fn poll(&mut self) -> Result<()> {
        let mut polls = self.fleet.poll(Rates::default(), Instant::now() + self.flags.timeout()).await?;
        self.connections.take(&mut polls);
        Ok(())
    }

    async fn trace_all(&mut self, calls: Vec<FailingCall>) -> Result<()> {
        let targets = calls.iter().map(|call| call.target.clone().into()).collect_vec();
        let drafts = try_join_all(
            targets.iter().map(|target| Box::pin(Draft::resolve(target, Mode::Trace, self.flags))),
        )
        .await?;
        let names = drafts.iter().flat_map(|draft| &draft.dns).flat_map(DnsSetup::all_names);
        let names = names.map(|each| each.name.clone()).collect_vec();
        let has_udp = drafts
            .iter()
            .any(|draft| matches!(draft.subject.goal, Goal::Address { protocol: Protocol::Udp, .. }));
        let hooks = Hooks::of(&self.fleet.recording).with_datagrams_if(!names.is_empty() || has_udp);
        let arming = start_agents::arming(&self.fleet.recording, Hooks { names, ..hooks }, self.flags);
        start_agents::arm(self.fleet, arming, self.flags, self.progress).await?;
        for (call, draft) in calls.into_iter().zip(drafts) {
            Box::pin(self.trace(call, draft)).await?;
        }
        Ok(())
    }

    async fn trace(&mut self, call: FailingCall, mut draft: Draft) -> Result<()> {
        let timeout = self.flags.timeout();
        self.fleet.send_to_all(&Request::Ask(draft.questions()))?;
        draft.subject.cluster.add_pods(self.setup.subject.cluster.pods.iter().cloned());
        if let Some(api) = &self.api {
            draft.add_surroundings(&api.until(Instant::now() + self.flags.lookup_time()), &[]).await;
        }
        self.fleet.await_answers(Instant::now() + timeout, SILENT).await?;
        let (subject, dns) = draft.complete(&self.fleet.recording)?;
        let flags = &Flags { from: Vec::from_iter(call.source.label().parse().ok()), ..self.flags.clone() };
        let setup = Setup {
            subject,
            sources: vec![call.source],
            command: command_line::nettrace(Mode::Trace, &call.target, flags),
            mode: Mode::Trace,
            workload: None,
            ..self.setup.clone()
        };
        self.fleet.record(Entry::BeginTrace { title: call.title, setup: Box::new(setup) })?;
        let task = Task::Dependency(Box::new(TraceTask { dns, timeout, ..TraceTask::default() }));
        let mut runner = Runner { fleet: self.fleet, api: self.api.as_ref(), flags, progress: self.progress };
        runner.run(&task, timeout).await?;
        // The next trace reads the nodes afresh.
        [Entry::EndTrace, Entry::Seal].into_iter().try_for_each(|entry| self.fleet.record(entry))
    }
}

impl Observation for App<'_> {
    fn fleet(&mut self) -> &mut Fleet {
        self.fleet
    }

    fn is_over(&self) -> bool {
        self.is_time_up || no_agents(&self.fleet.recording).is_some()
    }

    async fn step(&mut self, is_time_up: bool) -> Result<()> {
        self.is_time_up = is_time_up;
        if is_time_up { Ok(()) } else { self.poll().await }
    }

    async fn finish(&mut self) -> Result<()> {
        self.fleet.send_to_all(&Request::Sweep)?;
        self.poll().await?;
        let counts = Counts { seconds: self.started.elapsed().as_secs_f64(), ..Counts::default() };
        self.fleet.record(Entry::Counts(Box::new(counts)))?;
        self.fleet.send_to_all(&Request::Observe(ConnectionScope::default(), self.fleet.now_ms()))?;
        self.connections.record(self.fleet, self.api.as_ref(), self.flags).await?;
        let calls = failing_calls(&self.fleet.recording);
        if !calls.is_empty() && !self.fleet.is_interrupted {
            self.trace_all(calls).await?;
        }
        connections::read_clients(self.fleet, self.flags).await?;
        self.fleet.finish()
    }
}
