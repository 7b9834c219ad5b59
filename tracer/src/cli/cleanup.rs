//! `cleanup`: removes what killed agents have left, and nothing of a trace that still runs.

use std::process::ExitCode;

use anyhow::Result;
use tokio::time::Instant;

use super::{
    COULD_NOT_TRACE,
    flags::{Flags, Format},
    output, survey, until_interrupted,
};
use crate::{
    collector::{Fleet, SLOW_START},
    protocol::Request,
    report::cleanup,
};

pub async fn run(flags: &Flags) -> Result<ExitCode> {
    let mut fleet = Fleet::new(None, flags.lifetime());
    let swept = until_interrupted(async {
        survey::start(&mut fleet, flags).await?;
        fleet.send_to_all(&Request::Clean)?;
        fleet.await_answers(Instant::now() + flags.setup_timeout, SLOW_START).await
    })
    .await;
    let recording = fleet.dismiss().await;
    swept?;
    output::print(&match flags.output {
        Format::Text => cleanup::text(&recording, output::width()),
        Format::Json | Format::Jsonl => cleanup::json(&recording),
    })?;
    let is_whole = recording.hosts.values().all(|host| host.blind.is_none());
    Ok(if is_whole { ExitCode::SUCCESS } else { ExitCode::from(COULD_NOT_TRACE) })
}
