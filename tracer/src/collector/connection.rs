//! The collector's end of one agent, from starting it until it has cleaned up.

use anyhow::Result;
use nettrace_core::protocol::{Report, Request, ToAgent};
use tokio::{
    sync::{Semaphore, mpsc, oneshot},
    task::JoinHandle,
};

use super::transport::{AgentIo, Transport};
use crate::outbox::{Outbox, Writer};

/// Thousands at once would hold up everything else, and swamp the API server.
static STARTING: Semaphore = Semaphore::const_new(256);

pub enum AgentEvent {
    /// What the start is waiting for, to be blamed if the time runs out.
    Waiting(String),
    Report(Report),
    /// Why no more will come.
    Gone(String),
}

/// Where one host's events go.
pub struct EventSender {
    pub host: String,
    pub sender: mpsc::Sender<(String, AgentEvent)>,
}

impl EventSender {
    /// Nobody listens once the trace is over.
    async fn send(&self, events: AgentEvent) {
        let _ = self.sender.send((self.host.clone(), events)).await;
    }

    pub async fn waiting(&self, stage: impl Into<String>) {
        self.send(AgentEvent::Waiting(stage.into())).await;
    }
}

pub struct Connection {
    requests: Option<Outbox<ToAgent>>,
    /// Dropping it calls off a start. Sending on it also gives up an agent that has started.
    abandon: Option<oneshot::Sender<()>>,
    /// Ends when the agent has.
    task: JoinHandle<()>,
}

impl Connection {
    pub fn open(transport: Transport, event_sender: EventSender) -> Self {
        let (requests, writer) = Outbox::open();
        let (abandon, mut abandoned) = oneshot::channel();
        // One in this process would die with it, half cleaned up. It leaves when its input closes.
        let can_be_cut_off = !matches!(transport, Transport::InProcess(_));
        let task = tokio::spawn(async move {
            let started = tokio::select! {
                started = async { let _turn = STARTING.acquire().await; transport.start(&event_sender).await } => started,
                _ = &mut abandoned => return,
            };
            let conversation = async { converse(started?, writer, &event_sender).await };
            let Err(error) = tokio::select! {
                ending = conversation => ending,
                Ok(()) = abandoned, if can_be_cut_off => return,
            };
            event_sender.send(AgentEvent::Gone(format!("{error:#}"))).await;
        });
        Self { requests: Some(requests), abandon: Some(abandon), task }
    }

    pub const fn is_open(&self) -> bool {
        self.requests.is_some()
    }

    /// If the stream is broken, the reading side reports it.
    pub fn send(&self, request: Request) {
        if let Some(requests) = &self.requests {
            requests.send(ToAgent(request));
        }
    }

    /// For an agent that may never notice its input closing.
    pub fn abandon(&mut self) {
        self.requests = None;
        let _ = self.abandon.take().map(|abandon| abandon.send(()));
    }

    pub async fn close(self) {
        // Not every stream can be closed one way only, and we want to hear the agent finish.
        self.send(Request::Leave);
        drop(self.abandon);
        let _ = self.task.await;
    }
}

/// Returns when the agent has closed its output, which it does after cleaning up.
async fn converse(
    stream: AgentIo,
    writer: Writer<ToAgent>,
    event_sender: &EventSender,
) -> Result<std::convert::Infallible> {
    let AgentIo { mut input, output, ending } = stream;
    tokio::spawn(writer.deliver(output));
    while let Some(report) = input.next().await? {
        event_sender.send(AgentEvent::Report(report)).await;
    }
    Err(ending.await.into())
}
