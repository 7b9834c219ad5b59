//! Runs a trace: starts the agents, sends each round that the planner asks for, and records it all.

mod arming;
pub mod cni;
mod connection;
mod fleet;
mod outcomes;
mod pods;
mod recheck;
mod repeats;
mod round;
mod transport;

use std::time::Duration;

use anyhow::Result;
use nettrace_core::{
    plan::{self, owners::Question},
    quoting::Mask,
    recording::Entry,
};
use tokio::time::Instant;

pub use self::{
    arming::{arm, watch_pods},
    fleet::Fleet,
    pods::{AgentPod, Launch, PodKind, Standing, spec},
    transport::{Bundles, Transport, last_words},
};
use crate::{
    cluster::{Api, Interview},
    flags::Flags,
};

pub const SLOW_START: &str = "its agent was not ready within --setup-timeout";
pub const SILENT: &str = "its agent did not answer in time (see --timeout)";

/// Reads what the planner wants to know of the nodes, and sends no probe.
pub async fn read_facts(fleet: &mut Fleet, deadline: Instant) -> Result<()> {
    loop {
        let mut requests = plan::rounds::next(&fleet.recording, false);
        // Ctrl-C ends some agents, and the recording does not call those blind.
        requests.retain(|(host, _)| fleet.reaches(host));
        if requests.is_empty() || Instant::now() >= deadline {
            return Ok(());
        }
        requests.into_iter().try_for_each(|(host, request)| fleet.send(&host, request))?;
        fleet.await_answers(deadline, SILENT).await?;
    }
}

/// Records what may be quoted of their answers.
pub async fn ask_owners(
    fleet: &mut Fleet,
    api: &Api,
    questions: Vec<Question>,
    mask: &Mask,
    flags: &Flags,
) -> Result<()> {
    let interview = Interview { api, mask, logs: flags.logs, elapsed: fleet.age() };
    let readings = Box::pin(interview.ask(questions)).await;
    if readings.is_empty() { Ok(()) } else { fleet.record(Entry::Statements(readings)) }
}

/// Traces until the planner has nothing left to ask, or the time is up.
pub async fn trace(
    fleet: &mut Fleet,
    api: Option<&Api>,
    timeout: Duration,
    progress: impl Fn(String),
) -> Result<()> {
    let start = Instant::now();
    let deadline = *fleet.deadline.insert(start + timeout);
    // The last quarter is kept for reading the facts that explain what the probes met.
    let probing_ends = deadline - timeout / 4;
    let wait_timeout = (timeout / 4).max(Duration::from_secs(1));
    let mut limits = round::TimeLimits { probing_ends, deadline, wait_timeout, shortest_round: timeout / 20 };
    round::until_done(fleet, &mut limits, &progress).await?;
    if fleet.may_add_kprobes {
        round::again_with_kprobes(fleet, &mut limits, &progress).await?;
    }
    let round::TimeLimits { probing_ends, deadline, .. } = limits;
    repeats::run(fleet, (probing_ends, deadline), wait_timeout, &progress).await?;
    recheck::proxy_rules(fleet, start, deadline).await?;
    let Some(api) = api else { return Ok(()) };
    recheck::targets(fleet, &api.until(deadline.min(Instant::now() + wait_timeout))).await?;
    cni::read(fleet, &api.until(Instant::now() + wait_timeout)).await
}
