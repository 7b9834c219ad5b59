//! The agents of one trace. One that fails becomes a blind spot, and the rest go on.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use itertools::Itertools as _;
use nettrace_core::{
    model::{Poll, ProbeId, Query, Rates},
    plan::{self, Round},
    protocol::{RELEASE, Report, Request},
    recording::{Entry, Recording, Run, StepEntry},
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{
    sync::mpsc,
    time::{Instant, timeout_at},
};

use super::{
    Launch, Transport,
    connection::{AgentEvent, Connection, EventSender},
};
use crate::{files::Recorder, signals};

/// Detaching kprobes takes the kernel a while on a slow machine.
const CLEAN_UP_TIME: Duration = Duration::from_secs(20);
const SHORTEST_CLEAN_UP_TIME: Duration = Duration::from_secs(1);
/// Between two answers. A round of probes makes a few thousand.
const MAX_REPORTS: usize = 500_000;

pub struct Fleet {
    pub recording: Recording,
    /// Its pods are removed after the agents have left.
    pub launch: Option<Arc<Launch>>,
    /// The user has stopped it. Agents get the same signal, and their leaving is no blind spot.
    pub is_interrupted: bool,
    /// When `--timeout` runs out, once probing has begun.
    pub deadline: Option<Instant>,
    /// The agents have no kprobes, and may be asked for them.
    pub may_add_kprobes: bool,
    /// How much longer it may wait for another trace to stop reading a node's legacy rules.
    pub time_for_turns: Duration,
    started: (SystemTime, Instant),
    lease: Duration,
    polls: Vec<(String, Poll)>,
    file: Option<Recorder>,
    /// Only while a monitor takes evidence.
    kept: Option<Vec<Entry>>,
    agents: BTreeMap<String, Agent>,
    events: mpsc::Receiver<(String, AgentEvent)>,
    event_sender: mpsc::Sender<(String, AgentEvent)>,
}

struct Agent {
    connection: Connection,
    answers_due: usize,
    /// Since its last answer.
    reports: usize,
    /// What its start is waiting for.
    stage: Option<String>,
}

impl Fleet {
    /// Agents that hear nothing for as long as `lease` leave by themselves.
    pub fn new(file: Option<Recorder>, lease: Duration) -> Self {
        // Each agent takes a few descriptors, and the usual limit is 1,024.
        let _ = getrlimit(Resource::RLIMIT_NOFILE)
            .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
        signals::note_suspensions();
        let (event_sender, events) = mpsc::channel(4096);
        Self {
            recording: Recording::default(),
            launch: None,
            is_interrupted: false,
            deadline: None,
            may_add_kprobes: false,
            time_for_turns: Duration::ZERO,
            started: (SystemTime::now(), Instant::now()),
            lease,
            polls: Vec::new(),
            file,
            kept: None,
            agents: BTreeMap::new(),
            events,
            event_sender,
        }
    }

    pub fn record(&mut self, entry: Entry) -> Result<()> {
        for entry in self.recording.abridged(entry) {
            self.file.as_mut().map_or(Ok(()), |file| file.add(&entry))?;
            self.kept.iter_mut().for_each(|kept| kept.push(entry.clone()));
            self.recording.apply(entry);
        }
        Ok(())
    }

    /// Forgets all but the setup and the agents, and keeps every entry from then on.
    pub fn begin_anew(&mut self) -> Result<()> {
        let opening = std::mem::take(&mut self.recording).opening();
        self.kept = Some(Vec::new());
        opening.into_iter().try_for_each(|entry| self.record(entry))
    }

    pub fn take_entries(&mut self) -> Vec<Entry> {
        self.kept.take().unwrap_or_default()
    }

    pub fn record_step(&mut self, entry: StepEntry) -> Result<()> {
        self.record(Entry::Step(Box::new(entry)))
    }

    /// For how long the command has run.
    pub fn age(&self) -> Duration {
        self.started.1.elapsed()
    }

    /// In Unix milliseconds, by a clock that never steps.
    pub fn now_ms(&self) -> u64 {
        let now = (self.started.0 + self.age()).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        now.as_millis().try_into().unwrap_or(u64::MAX)
    }

    /// Ends a recording that was not cut short.
    pub fn finish(&mut self) -> Result<()> {
        let (started, seconds) = (
            humantime::format_rfc3339_seconds(self.started.0).to_string(),
            // More digits would not read back the same from JSON.
            (self.started.1.elapsed().as_secs_f64() * 1000.0).round() / 1000.0,
        );
        self.record(Entry::Ran(Run { version: RELEASE.to_owned(), started, seconds }))?;
        self.record(Entry::Finished)
    }

    /// Its hello is the first answer that is due.
    pub fn start(&mut self, host: &str, transport: Transport) {
        let connection = Connection::open(
            transport,
            EventSender { host: host.to_owned(), sender: self.event_sender.clone() },
        );
        connection.send(Request::Lease(self.lease.as_secs()));
        self.agents.insert(host.to_owned(), Agent { connection, answers_due: 1, reports: 0, stage: None });
    }

    pub fn reaches(&self, host: &str) -> bool {
        self.agents.get(host).is_some_and(|agent| agent.connection.is_open())
    }

    pub fn send(&mut self, host: &str, request: Request) -> Result<()> {
        let Some(agent) = self.agents.get_mut(host).filter(|agent| agent.connection.is_open()) else {
            return Ok(());
        };
        agent.answers_due += usize::from(request.is_answered());
        agent.connection.send(request.clone());
        if matches!(
            request,
            Request::Poll(_) | Request::Recall(_) | Request::FollowPackets(_) | Request::CloseInterval(_)
        ) {
            return Ok(());
        }
        self.record(Entry::Request { host: host.to_owned(), request })
    }

    pub fn send_to_all(&mut self, request: &Request) -> Result<()> {
        self.agents.keys().cloned().collect_vec().iter().try_for_each(|host| self.send(host, request.clone()))
    }

    /// Sends each host those of its queries that it has not been asked yet.
    pub fn ask(&mut self, queries: impl IntoIterator<Item = (String, Query)>) -> Result<()> {
        self.send_round(plan::unasked(&self.recording, queries)).map(drop)
    }

    /// Sends a round, and returns the probes in it.
    pub fn send_round(&mut self, round: Round) -> Result<Vec<ProbeId>> {
        let probes = round.iter().flat_map(|(_, request)| request.probes()).map(|probe| probe.id).collect();
        round.into_iter().try_for_each(|(host, request)| self.send(&host, request)).map(|()| probes)
    }

    /// Real traffic stays out of the recording, which would grow without end.
    pub async fn poll(&mut self, rates: Rates, deadline: Instant) -> Result<Vec<(String, Poll)>> {
        self.send_to_all(&Request::Poll(rates))?;
        self.await_answers(deadline, "its agent stopped answering").await?;
        Ok(std::mem::take(&mut self.polls))
    }

    pub fn answers_due(&self) -> usize {
        self.agents.values().map(|agent| agent.answers_due).sum()
    }

    /// Agents that still owe an answer at the deadline are given up, for this reason.
    pub async fn await_answers(&mut self, deadline: Instant, reason: &str) -> Result<()> {
        self.await_stragglers(deadline.saturating_duration_since(Instant::now()), deadline, reason).await
    }

    /// The same, and sooner once no answer has come for as long as `wait_timeout`, so that the others have time left.
    pub async fn await_stragglers(
        &mut self,
        wait_timeout: Duration,
        deadline: Instant,
        reason: &str,
    ) -> Result<()> {
        let wait_timeout = if self.agents.len() > 1 { wait_timeout } else { deadline - Instant::now() };
        let (mut due, mut give_up_at) = (self.answers_due(), deadline.min(Instant::now() + wait_timeout));
        while due > 0 && Instant::now() < give_up_at {
            self.receive(give_up_at).await?;
            if std::mem::replace(&mut due, self.answers_due()) > due {
                give_up_at = deadline.min(Instant::now() + wait_timeout);
            }
        }
        let late = self.agents.iter().filter(|(_, agent)| agent.answers_due > 0);
        let late = late.map(|(host, agent)| (host.clone(), agent.stage.clone())).collect_vec();
        late.into_iter().try_for_each(|(host, stage)| {
            self.lose(&host, stage.map_or(reason.to_owned(), |stage| format!("{reason}: {stage}")))
        })
    }

    /// Waits for events and takes all that is there. Returns the probes that they were about.
    pub async fn receive(&mut self, deadline: Instant) -> Result<BTreeSet<ProbeId>> {
        let (mut batch, mut probes) = (Vec::new(), BTreeSet::new());
        let _ = timeout_at(deadline, self.events.recv_many(&mut batch, 4096)).await;
        for (host, events) in batch {
            let Some(agent) = self.agents.get_mut(&host).filter(|agent| agent.connection.is_open()) else {
                continue;
            };
            match events {
                AgentEvent::Waiting(stage) => agent.stage = Some(stage),
                AgentEvent::Gone(reason) | AgentEvent::Report(Report::Failed(reason)) => {
                    self.lose(&host, reason)?;
                }
                AgentEvent::Report(report) => {
                    if let Some(offence) = agent.count(&report) {
                        self.lose(&host, offence)?;
                    } else {
                        probes.extend(report.probe());
                        self.take(host, report)?;
                    }
                }
            }
        }
        self.file.iter_mut().for_each(Recorder::flush);
        Ok(probes)
    }

    fn take(&mut self, host: String, report: Report) -> Result<()> {
        match report {
            Report::Log(line) => log::debug!("{host}: kernel: {line}"),
            Report::Polled(mut poll) => {
                if let Some(changed) = poll.host.take() {
                    self.record(Entry::Report { host: host.clone(), report: Report::Hello(changed) })?;
                }
                self.polls.push((host, *poll));
            }
            report => self.record(Entry::Report { host, report })?,
        }
        Ok(())
    }

    /// Gives up an agent, and forgets what it has said.
    pub fn refuse(&mut self, host: String, reason: String) -> Result<()> {
        self.lose(&host, reason)?;
        self.record(Entry::Refused(host))
    }

    pub fn lose(&mut self, host: &str, mut reason: String) -> Result<()> {
        if let Some(agent) = self.agents.get_mut(host) {
            agent.answers_due = 0;
            agent.connection.abandon();
        }
        if self.is_interrupted {
            return Ok(());
        }
        if signals::was_suspended() {
            reason.push_str(
                ", after nettrace was suspended, as by Ctrl-Z. Agents and time limits do not wait, so run \
                 it again",
            );
        }
        self.record(Entry::Blind { host: host.to_owned(), reason })
    }

    /// Tells every agent to leave, and waits until they have cleaned up.
    pub async fn dismiss(self) -> Recording {
        let (recording, leaving) = self.into_recording();
        leaving.await;
        recording
    }

    /// With what dismisses the agents, which must be awaited.
    pub fn into_recording(self) -> (Recording, impl Future<Output = ()>) {
        drop(self.events);
        let now = Instant::now();
        let left = self.deadline.map_or(CLEAN_UP_TIME, |deadline| deadline - now);
        let deadline = now + left.clamp(SHORTEST_CLEAN_UP_TIME, CLEAN_UP_TIME);
        let exits = self.agents.into_iter().map(move |(host, agent)| async move {
            if timeout_at(deadline, agent.connection.close()).await.is_err() {
                log::warn!("the agent on {host} has not exited yet");
            }
        });
        let launch = self.launch;
        let leaving = async move {
            futures_util::future::join_all(exits).await;
            if let Some(launch) = launch {
                launch.remove().await;
            }
        };
        (self.recording, leaving)
    }
}

impl Agent {
    /// Returns why the agent cannot be trusted any more, if this report shows that.
    fn count(&mut self, report: &Report) -> Option<String> {
        self.stage = None;
        self.reports += 1;
        if report.is_answer() {
            let Some(due) = self.answers_due.checked_sub(1) else {
                return Some("its agent answered what it was not asked".to_owned());
            };
            (self.answers_due, self.reports) = (due, 0);
        }
        (self.reports > MAX_REPORTS)
            .then(|| format!("its agent sent more than {MAX_REPORTS} reports at once"))
    }
}
