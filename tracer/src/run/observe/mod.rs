//! The loop of every command that observes real traffic: it polls the agents until the time is up or a signal comes.

pub mod app;
mod connections;
pub mod follow;
mod investigator;
pub mod monitor;
pub mod traffic;
pub mod watch;

use std::time::Duration;

use anyhow::Result;
use nettrace_core::{
    model::Rates,
    plan::Hooks,
    protocol::Arming,
    recording::{Mode, Setup},
    watch::POLL_INTERVAL,
};
use tokio::time::{Instant, sleep_until};

use super::start_agents::{self, Started};
use crate::{
    cluster::Api, collector::Fleet, flags::Flags, progress::Progress, resolve::target::Draft,
    signals::Signals,
};

/// How long launched pods last, if no duration is given.
const LAUNCHED_FOR: Duration = Duration::from_hours(1);

const NO_SAMPLES: Rates = [32; _];

trait Observation {
    fn fleet(&mut self) -> &mut Fleet;

    fn is_over(&self) -> bool;

    /// Polls the agents once, and deals with what they report.
    async fn step(&mut self, is_time_up: bool) -> Result<()>;

    /// A second signal cuts it short.
    async fn finish(&mut self) -> Result<()>;
}

/// `signals` have been listened for since before the observation began.
async fn run(
    observation: &mut impl Observation,
    mut signals: Signals,
    duration: Option<Duration>,
) -> Result<()> {
    let end = duration.map(|duration| Instant::now() + duration);
    let polling = async {
        while !observation.is_over() {
            let next = Instant::now() + POLL_INTERVAL;
            sleep_until(end.filter(|&end| end > Instant::now()).map_or(next, |end| end.min(next))).await;
            observation.step(end.is_some_and(|end| end <= Instant::now())).await?;
        }
        anyhow::Ok(())
    };
    tokio::select! {
        biased;
        () = signals.next() => observation.fleet().is_interrupted = true,
        result = polling => result?,
    }
    tokio::select! {
        () = signals.next() => Ok(()),
        result = observation.finish() => result,
    }
}

/// For a watch of packets. The arming lacks what to report.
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
    let hooks = Hooks { has_datagrams: false, ..Hooks::of(&fleet.recording) };
    Ok((setup, api, Arming { rule_trace: false, ..start_agents::arming(&fleet.recording, hooks, flags) }))
}
