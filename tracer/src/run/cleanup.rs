//! `cleanup`: removes what killed agents have left, and nothing of a trace that still runs.

use anyhow::Result;
use nettrace_core::{protocol::Request, recording::Recording};
use tokio::time::Instant;

use super::survey;
use crate::{
    collector::{Fleet, SLOW_START},
    flags::Flags,
    signals::until_interrupted,
};

pub async fn run(flags: &Flags) -> Result<Recording> {
    let mut fleet = Fleet::new(None, flags.lifetime());
    let swept = until_interrupted(async {
        survey::start(&mut fleet, flags).await?;
        fleet.send_to_all(&Request::Clean)?;
        fleet.await_answers(Instant::now() + flags.setup_timeout, SLOW_START).await
    })
    .await;
    let recording = fleet.dismiss().await;
    swept.map(|()| recording)
}
