//! Runs each command that needs agents, and prints its answer. A pager that stays open never keeps them attached.

use std::{process::ExitCode, time::Duration};

use anyhow::{Result, ensure};
use nettrace_core::{
    plan::RequestOptions,
    recording::Recording,
    report::{cleanup, doctor},
    target::{Call, Origin, Target},
};

use super::{COULD_NOT_TRACE, follow_printer::FollowPrinter, offer, output, watch_printer::WatchPrinter};
use crate::{
    files::{Exports, Recorder},
    flags::{Flags, Format},
    run::{
        self,
        check::Scope,
        observe::{self, follow::Following},
    },
    signals::until_interrupted,
};

/// They are opened first, so that a bad path costs no trace.
pub fn open_files(flags: &Flags) -> Result<(Option<Recorder>, Exports)> {
    let recorder = flags.record.as_deref().map(Recorder::open).transpose()?;
    Ok((recorder, flags.exports(flags.record.as_deref())?))
}

pub async fn trace(call: &Call, request: Option<&RequestOptions>, flags: &Flags) -> Result<ExitCode> {
    let (recorder, exports) = open_files(flags)?;
    let own_flags = flags.clone();
    let answer = move |recording: Recording| {
        let flags = &own_flags;
        let status = if flags.dry_run {
            output::plan(&recording, flags)
        } else {
            output::answer(&recording, flags, exports)
        };
        Ok((status?, recording))
    };
    let (status, recording) = run::trace::run(call, request, flags, recorder, answer).await?;
    if flags.dry_run {
        return Ok(status);
    }
    if until_interrupted(offer::launch(&recording, flags)).await.unwrap_or(false) {
        return Box::pin(trace(call, request, &Flags { launch: true, nodes: Vec::new(), ..flags.clone() }))
            .await;
    }
    Ok(status)
}

pub async fn check(scope: &Scope, flags: &Flags) -> Result<ExitCode> {
    let (recorder, exports) = open_files(flags)?;
    let recording = run::check::run(scope, flags, recorder).await?;
    if flags.dry_run { output::plan(&recording, flags) } else { output::answer(&recording, flags, exports) }
}

pub async fn watch(target: &Target, duration: Option<Duration>, flags: &Flags) -> Result<ExitCode> {
    ensure!(
        flags.from.is_empty() && !(flags.connect || flags.udp || flags.dry_run),
        "watch sends nothing, so --from, --connect, --udp and --dry-run do not apply"
    );
    ensure!(
        *target != Target::Everything || flags.namespace.is_none(),
        "-n needs a target to look for, as in `watch svc NAME`"
    );
    let (recorder, exports) = open_files(flags)?;
    let mut printer = WatchPrinter::new(flags);
    let recording = observe::watch::run(target, duration, flags, recorder, &mut printer).await?;
    printer.conclude(&recording, exports)
}

pub async fn app(workload: &Origin, duration: Duration, flags: &Flags) -> Result<ExitCode> {
    ensure!(
        flags.from.is_empty() && !flags.dry_run,
        "app traces from the workload's own pods, so --from and --dry-run do not apply"
    );
    let (recorder, exports) = open_files(flags)?;
    output::answer(&observe::app::run(workload, duration, flags, recorder).await?, flags, exports)
}

pub async fn follow(following: &Following, flags: &Flags) -> Result<ExitCode> {
    let mut printer = FollowPrinter::new(&following.text, flags)?;
    // Here it counts packets, not probes.
    let ended =
        observe::follow::run(following, &Flags { count: None, ..flags.clone() }, &mut printer).await?;
    printer.conclude(&ended)
}

pub async fn doctor(flags: &Flags) -> Result<ExitCode> {
    let checkup = run::doctor::run(flags).await?;
    output::print(&match flags.output {
        Format::Text => doctor::text(&checkup, output::width()),
        _ => doctor::json(&checkup),
    })?;
    Ok(status(checkup.can_trace()))
}

pub async fn cleanup(flags: &Flags) -> Result<ExitCode> {
    let recording = run::cleanup::run(flags).await?;
    output::print(&match flags.output {
        Format::Text => cleanup::text(&recording, output::width()),
        _ => cleanup::json(&recording),
    })?;
    Ok(status(recording.hosts.values().all(|host| host.blind.is_none())))
}

fn status(is_success: bool) -> ExitCode {
    if is_success { ExitCode::SUCCESS } else { ExitCode::from(COULD_NOT_TRACE) }
}
