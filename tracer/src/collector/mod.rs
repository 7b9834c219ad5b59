//! Runs a trace: starts the agents, sends each round that the planner asks for, and records it all.

mod connection;
mod fleet;
mod pods;
mod round;
mod transport;

use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

pub use self::{
    fleet::Fleet,
    pods::{AgentPod, Launch, Place, Standing, spec},
    transport::{Bundles, Transport},
};
use crate::{plan, protocol::Request};

/// Gives reduced nodes TC programs on the ports of the pods that the first probes touch.
pub async fn watch_pods(fleet: &mut Fleet, timeout: Duration) -> Result<()> {
    for (host, request) in plan::pods_to_watch(&fleet.recording) {
        fleet.send(&host, request)?;
    }
    fleet.await_answers(Instant::now() + timeout, "its agent was not ready within --setup-timeout").await
}

/// Reads what the planner wants to know of the nodes, and sends no probe.
pub async fn read_facts(fleet: &mut Fleet, deadline: Instant) -> Result<()> {
    loop {
        let requests = plan::next(&fleet.recording, false);
        if requests.is_empty() || fleet.is_interrupted || Instant::now() >= deadline {
            return Ok(());
        }
        requests.into_iter().try_for_each(|(host, request)| fleet.send(&host, request))?;
        fleet.await_answers(deadline, "its agent did not answer within --timeout").await?;
    }
}

/// Traces until the planner has nothing left to ask, or the time is up.
pub async fn trace(fleet: &mut Fleet, timeout: Duration, progress: impl Fn(String)) -> Result<()> {
    let deadline = Instant::now() + timeout;
    // The last quarter is kept for reading the facts that explain what the probes met.
    let probing_ends = deadline - timeout / 4;
    loop {
        let may_probe = fleet.recording.probes.is_empty() || Instant::now() + timeout / 20 < probing_ends;
        let requests = plan::next(&fleet.recording, may_probe);
        if requests.is_empty() || Instant::now() >= deadline {
            return Ok(());
        }
        let mut probes = Vec::new();
        for (host, request) in requests {
            if let Request::Probe(sent) = &request {
                probes.extend(sent.iter().map(|probe| probe.id));
            }
            fleet.send(&host, request)?;
        }
        if probes.is_empty() {
            progress("reading the nodes' state".to_owned());
        } else {
            round::await_fates(fleet, probes, probing_ends, &progress).await?;
            fleet.send_to_all(&Request::Flush)?;
        }
        fleet.await_answers(deadline, "its agent did not answer within --timeout").await?;
    }
}
