//! `svc`, `pod`, `node`, `addr`, `dns`, `ingress` and `request`: from the target to the recording.

use anyhow::{Result, anyhow};
use itertools::Itertools as _;
use nettrace_core::{
    explain::Diagnosis,
    plan::{RequestOptions, Task, TraceTask},
    recording::{Mode, Recording},
    target::Call,
    words::quote,
};

use super::{
    probe::Runner,
    start_agents::{self, Started},
};
use crate::{
    LINE_BREAK, collector::Fleet, files::Recorder, flags::Flags, progress::Progress, resolve::target::Draft,
    signals::until_interrupted,
};

/// `request` is `None` for a trace that stops at the handshake. `answer` runs while the agents leave, on a thread
/// of its own: it need not wait for them, and a pager that stays open does not keep them attached.
pub async fn run<T: Send + 'static>(
    call: &Call,
    request: Option<&RequestOptions>,
    flags: &Flags,
    recorder: Option<Recorder>,
    answer: impl FnOnce(Recording) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (mut fleet, progress) = (Fleet::new(recorder, flags.lifetime()), Progress::new(flags));
    let traced = until_interrupted(Box::pin(trace(&mut fleet, call, request, flags, &progress))).await;
    drop(progress);
    let (recording, leaving) = fleet.into_recording();
    let answering = tokio::task::spawn_blocking(|| traced.and_then(|()| answer(recording)));
    leaving.await;
    answering.await?
}

async fn trace(
    fleet: &mut Fleet,
    call: &Call,
    request: Option<&RequestOptions>,
    flags: &Flags,
    progress: &Progress,
) -> Result<()> {
    progress.say("looking up the target");
    let mut draft = Box::pin(Draft::resolve(call, Mode::Trace, flags)).await?;
    draft.words = call.url.as_ref().map(|typed| {
        format!("{} {}", if request.is_some() { "request" } else { "addr" }, quote(&typed.url.to_string()))
    });
    let Started { dns, api, routes, obstacle, time_left, .. } =
        start_agents::start(fleet, draft, Mode::Trace, flags, progress).await?;
    let task = TraceTask {
        dns,
        routes,
        url: call.url.clone(),
        request: request.cloned(),
        timeout: flags.timeout(),
        is_dry_run: flags.dry_run,
    };
    let mut runner = Runner { fleet, api: api.as_ref(), flags, progress };
    let obstacle = obstacle.or(runner.run(&Task::Trace(Box::new(task)), time_left).await?);
    obstacle.map_or(Ok(()), |obstacle| unless_the_api_shows_a_fault(&obstacle, &fleet.recording, flags))
}

/// For agents that were asked for and did not start. Some faults need none to be seen.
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
