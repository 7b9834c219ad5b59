//! `svc`, `pod`, `node` and `addr`: from the target to the answer.

use std::process::ExitCode;

use anyhow::{Result, anyhow};
use itertools::Itertools as _;

use super::{
    flags::Flags,
    muster::{self, Muster},
    offer,
    output::{self, LINE_BREAK, Progress},
    subject::Draft,
    until_interrupted,
};
use crate::{
    collector::{self, Fleet},
    diagnose::Diagnosis,
    model::Protocol,
    plan,
    recording::{Entry, Mode, Recording},
    target::Target,
};

pub async fn run(target: &Target, flags: &Flags) -> Result<ExitCode> {
    let (mut fleet, exports) = muster::prepare(flags)?;
    let progress = Progress::new(flags);
    let traced = until_interrupted(Box::pin(trace(&mut fleet, target, flags, &progress))).await;
    drop(progress);
    // Before printing: a pager that is left open must not keep the agents attached.
    let recording = fleet.dismiss().await;
    traced?;
    if flags.dry_run {
        return output::plan(&recording, flags);
    }
    let status = output::answer(&recording, flags, exports)?;
    if until_interrupted(offer::launch(&recording, flags)).await.unwrap_or(false) {
        return Box::pin(run(target, &Flags { launch: true, nodes: Vec::new(), ..flags.clone() })).await;
    }
    Ok(status)
}

async fn trace(fleet: &mut Fleet, target: &Target, flags: &Flags, progress: &Progress) -> Result<()> {
    progress.say("looking up the target");
    let draft = Draft::resolve(target, flags).await?;
    let Muster { setup, api, mut obstacle, time_left } =
        muster::gather(fleet, draft, Mode::Trace, flags, progress).await?;
    if !flags.dry_run && obstacle.is_none() {
        let udp = plan::first_probes(&fleet.recording).iter().any(|probe| probe.protocol == Protocol::Udp);
        obstacle =
            muster::arm(fleet, muster::arming(&setup, &fleet.recording, flags, udp), flags, progress).await?;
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
