//! The agents of one trace. One that fails becomes a blind spot, and the rest go on.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout_at},
};

use super::transport::{Connection, News, Transport};
use crate::{
    model::ProbeId,
    protocol::{Report, Request},
    recording::{Entry, Recording, Writer},
    words::printable,
};

/// Detaching kprobes takes the kernel a while on a slow machine.
const CLEAN_UP_TIME: Duration = Duration::from_secs(20);

pub struct Fleet {
    pub recording: Recording,
    file: Option<Writer>,
    agents: BTreeMap<String, Agent>,
    news: mpsc::Receiver<News>,
    postbox: mpsc::Sender<News>,
}

struct Agent {
    connection: Connection,
    answers_due: usize,
}

impl Fleet {
    pub fn new(file: Option<Writer>) -> Self {
        let (postbox, news) = mpsc::channel(4096);
        Self { recording: Recording::default(), file, agents: BTreeMap::new(), news, postbox }
    }

    pub fn record(&mut self, entry: Entry) -> Result<()> {
        self.file.as_mut().map_or(Ok(()), |file| file.write(&entry))?;
        self.recording.apply(entry);
        Ok(())
    }

    /// Its hello is the first answer that is due.
    pub fn start(&mut self, host: &str, transport: &Transport) -> Result<()> {
        match transport.connect(host, self.postbox.clone()) {
            Ok(connection) => drop(self.agents.insert(host.to_owned(), Agent { connection, answers_due: 1 })),
            Err(error) => self.lose(host, format!("{error:#}"))?,
        }
        Ok(())
    }

    pub fn send(&mut self, host: &str, request: Request) -> Result<()> {
        let Some(agent) = self.agents.get_mut(host).filter(|agent| agent.connection.is_open()) else {
            return Ok(());
        };
        agent.answers_due += usize::from(request.is_answered());
        agent.connection.send(request.clone());
        self.record(Entry::Request { host: host.to_owned(), request })
    }

    pub fn send_to_all(&mut self, request: &Request) -> Result<()> {
        self.agents
            .keys()
            .cloned()
            .collect::<Vec<_>>()
            .iter()
            .try_for_each(|host| self.send(host, request.clone()))
    }

    /// Agents that still owe an answer at the deadline are given up, for this reason.
    pub async fn await_answers(&mut self, deadline: Instant, reason: &str) -> Result<()> {
        loop {
            let late: Vec<String> = self
                .agents
                .iter()
                .filter(|(_, agent)| agent.answers_due > 0)
                .map(|(host, _)| host.clone())
                .collect();
            if late.is_empty() {
                return Ok(());
            }
            if Instant::now() >= deadline {
                return late.iter().try_for_each(|host| self.lose(host, reason.to_owned()));
            }
            self.receive(deadline).await?;
        }
    }

    /// Waits for news and takes all that is there. Returns the probes that it was about.
    pub async fn receive(&mut self, deadline: Instant) -> Result<BTreeSet<ProbeId>> {
        let (mut batch, mut probes) = (Vec::new(), BTreeSet::new());
        let _ = timeout_at(deadline, self.news.recv_many(&mut batch, 4096)).await;
        for (host, news) in batch {
            let Some(agent) = self.agents.get_mut(&host).filter(|agent| agent.connection.is_open()) else {
                continue;
            };
            match news {
                Err(reason) | Ok(Report::Failed(reason)) => self.lose(&host, reason)?,
                Ok(Report::Log(line)) => log::debug!("{host}: kernel: {}", printable(&line)),
                Ok(report) => {
                    match &report {
                        Report::Sent { probe, .. } | Report::Closed { probe, .. } => probes.extend([*probe]),
                        Report::Seen(sighting) => probes.extend([sighting.probe]),
                        _ => agent.answers_due = agent.answers_due.saturating_sub(report.is_answer().into()),
                    }
                    self.record(Entry::Report { host, report })?;
                }
            }
        }
        Ok(probes)
    }

    fn lose(&mut self, host: &str, reason: String) -> Result<()> {
        if let Some(agent) = self.agents.get_mut(host) {
            agent.answers_due = 0;
            agent.connection.abandon();
        }
        self.record(Entry::Blind { host: host.to_owned(), reason })
    }

    /// Closes every agent's input, and waits until they have cleaned up.
    pub async fn dismiss(self) -> Recording {
        drop(self.news);
        let deadline = Instant::now() + CLEAN_UP_TIME;
        let farewells = self.agents.into_iter().map(|(host, agent)| async move {
            if timeout_at(deadline, agent.connection.close()).await.is_err() {
                log::warn!("the agent on {host} has not exited yet");
            }
        });
        futures_util::future::join_all(farewells).await;
        self.recording
    }
}
