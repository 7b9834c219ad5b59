//! `svc`, `pod`, `node`, `addr` and `dns`: from the target to the recording.

use anyhow::{Result, anyhow};
use itertools::Itertools as _;
use nettrace_core::{
    diagnose::Diagnosis,
    model::{DnsSetup, Goal, Protocol},
    plan,
    protocol::Arming,
    recording::{Mode, Recording},
    target::Call,
};
use tokio::time::Instant;

use super::{
    start_agents::{self, Started},
    steps::Steps,
};
use crate::{
    LINE_BREAK,
    collector::{self, Fleet},
    files::Recorder,
    flags::Flags,
    progress::Progress,
    resolve::target::Draft,
    signals::until_interrupted,
};

pub async fn run(call: &Call, flags: &Flags, recorder: Option<Recorder>) -> Result<Recording> {
    let (mut fleet, progress) = (Fleet::new(recorder, flags.lifetime()), Progress::new(flags));
    let traced = until_interrupted(Box::pin(trace(&mut fleet, call, flags, &progress))).await;
    drop(progress);
    let recording = fleet.dismiss().await;
    traced.map(|()| recording)
}

async fn trace(fleet: &mut Fleet, call: &Call, flags: &Flags, progress: &Progress) -> Result<()> {
    progress.say("looking up the target");
    let draft = Draft::resolve(call, Mode::Trace, flags).await?;
    let Started { setup, dns, api, mut obstacle, time_left } =
        start_agents::start(fleet, draft, Mode::Trace, flags, progress).await?;
    let steps = Steps { setup: &setup, api: api.as_ref(), flags, progress };
    let (dns, is_name) =
        (dns.filter(|_| obstacle.is_none()), matches!(setup.subject.goal, Goal::Name { .. }));
    dns.iter().try_for_each(|dns| steps.ask_for_resolvers(fleet, dns))?;
    if flags.dry_run {
        if let Some(dns) = dns.filter(|_| is_name) {
            steps.open_dns(fleet, dns, Instant::now() + time_left).await?;
        }
    } else if obstacle.is_none() {
        let names = dns.iter().flat_map(DnsSetup::all_names).map(|each| each.name.clone()).collect();
        let udp = dns.is_some()
            || plan::first_probes(&fleet.recording).iter().any(|probe| probe.protocol == Protocol::Udp);
        let arming = Arming { names, ..start_agents::arming(&setup, &fleet.recording, flags, udp) };
        obstacle = start_agents::arm(fleet, arming, flags, progress).await?;
        let deadline = Instant::now() + time_left;
        if !is_name {
            collector::watch_pods(fleet, flags.setup_timeout).await?;
            collector::trace(fleet, api.as_ref(), time_left, |step| progress.say(step)).await?;
        }
        if let Some(dns) = dns.filter(|_| obstacle.is_none()) {
            steps.open_dns(fleet, dns, Instant::now() + time_left / 2).await?;
            steps.trace(fleet, deadline).await?;
            steps.open_connect(fleet, Instant::now() + time_left / 2).await?;
            steps.trace(fleet, deadline).await?;
        }
    }
    fleet.finish()?;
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
