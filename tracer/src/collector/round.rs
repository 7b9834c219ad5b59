//! Sends the planner's rounds, one after the other.

use std::time::Duration;

use anyhow::Result;
use nettrace_core::{
    plan::{self, Round, kprobes::SecondRound},
    protocol::Request,
};
use tokio::time::Instant;

use super::{Fleet, SILENT, arming, outcomes::await_outcomes};

pub struct TimeLimits {
    pub probing_ends: Instant,
    pub deadline: Instant,
    /// For what takes an agent no time.
    pub wait_timeout: Duration,
    /// No round of probes starts with less time left.
    pub shortest_round: Duration,
}

/// Until the planner has nothing left to ask, or the time is up.
pub async fn until_done(
    fleet: &mut Fleet,
    limits: &mut TimeLimits,
    progress: &impl Fn(String),
) -> Result<()> {
    while Instant::now() < limits.deadline {
        let may_probe =
            fleet.recording.probes.is_empty() || Instant::now() + limits.shortest_round < limits.probing_ends;
        let requests = plan::rounds::next(&fleet.recording, may_probe);
        if requests.is_empty() {
            break;
        }
        run(fleet, requests, limits, progress).await?;
        // Waiting for another trace is part of the set-up, and takes none of the probes' time.
        let waited =
            arming::take_turns(fleet, limits.deadline - Instant::now() + limits.wait_timeout).await?;
        limits.probing_ends += waited;
        limits.deadline += waited;
        fleet.deadline = Some(limits.deadline);
    }
    Ok(())
}

/// Only if its probes get as long as they had the first time, since one that is cut short says less.
pub async fn again_with_kprobes(
    fleet: &mut Fleet,
    limits: &mut TimeLimits,
    progress: &impl Fn(String),
) -> Result<()> {
    let round = SecondRound::of(&fleet.recording);
    let time = round.time + limits.shortest_round;
    let has_time = || Instant::now() + time < limits.probing_ends;
    if round.nodes.is_empty() || !has_time() {
        return Ok(());
    }
    progress("attaching kprobes".to_owned());
    round.nodes.iter().try_for_each(|node| fleet.send(node, Request::AttachKprobes))?;
    // A node that is slow to attach them has still reported all that it saw.
    while fleet.answers_due() > 0 && Instant::now() < limits.deadline {
        fleet.receive(limits.deadline).await?;
    }
    let probes = round.probes(&fleet.recording);
    if probes.is_empty() || !has_time() {
        return Ok(());
    }
    run(fleet, probes, limits, progress).await?;
    until_done(fleet, limits, progress).await
}

async fn run(fleet: &mut Fleet, round: Round, limits: &TimeLimits, progress: &impl Fn(String)) -> Result<()> {
    let &TimeLimits { probing_ends, deadline, wait_timeout, .. } = limits;
    let probes = fleet.send_round(round)?;
    if probes.is_empty() {
        progress("reading the nodes' state".to_owned());
        return fleet.await_stragglers((deadline - Instant::now()) * 2 / 3, deadline, SILENT).await;
    }
    await_outcomes(fleet, probes, wait_timeout, probing_ends, progress).await?;
    fleet.send_to_all(&Request::Flush)?;
    fleet.await_stragglers(wait_timeout, deadline, SILENT).await
}
