//! `svc`, `pod`, `node` and `addr`: from the target to the answer.

use anyhow::{Result, anyhow};
use itertools::Itertools as _;
use nettrace_core::{
    diagnose::Diagnosis,
    model::Protocol,
    plan,
    recording::{Entry, Mode, Recording},
    target::Target,
};

use super::start_agents::{self, Started};
use crate::{
    LINE_BREAK,
    collector::{self, Fleet},
    files::Recorder,
    flags::Flags,
    progress::Progress,
    resolve::target::Draft,
    signals::until_interrupted,
};

pub async fn run(target: &Target, flags: &Flags, recorder: Option<Recorder>) -> Result<Recording> {
    let (mut fleet, progress) = (Fleet::new(recorder, flags.lifetime()), Progress::new(flags));
    let traced = until_interrupted(Box::pin(trace(&mut fleet, target, flags, &progress))).await;
    drop(progress);
    let recording = fleet.dismiss().await;
    traced.map(|()| recording)
}

async fn trace(fleet: &mut Fleet, target: &Target, flags: &Flags, progress: &Progress) -> Result<()> {
    progress.say("looking up the target");
    let draft = Draft::resolve(target, flags).await?;
    let Started { setup, api, mut obstacle, time_left } =
        start_agents::start(fleet, draft, Mode::Trace, flags, progress).await?;
    if !flags.dry_run && obstacle.is_none() {
        let udp = plan::first_probes(&fleet.recording).iter().any(|probe| probe.protocol == Protocol::Udp);
        obstacle = start_agents::arm(
            fleet,
            start_agents::arming(&setup, &fleet.recording, flags, udp),
            flags,
            progress,
        )
        .await?;
        collector::watch_pods(fleet, flags.setup_timeout).await?;
        collector::trace(fleet, api.as_ref(), time_left, |step| progress.say(step)).await?;
    }
    fleet.record(Entry::Finished)?;
    obstacle.map_or(Ok(()), |obstacle| unless_the_api_shows_a_fault(&obstacle, &fleet.recording, flags))
}

/// Some faults need neither root nor agents to be seen.
fn unless_the_api_shows_a_fault(
    obstacle: &anyhow::Error,
    recording: &Recording,
    flags: &Flags,
) -> Result<()> {
    let diagnosis = Diagnosis::of(recording)?;
    if !diagnosis.findings.is_empty() && !flags.dry_run {
        return Ok(());
    }
    let notes = diagnosis.notes.iter().filter(|note| note.code == "wrong-node-address");
    Err(anyhow!("{obstacle:#}{}", notes.map(|note| format!("{LINE_BREAK}note: {}", note.summary)).join("")))
}
