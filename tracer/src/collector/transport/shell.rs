//! Turns a shell on a node into an agent, sending it the binary if it has none.
//!
//! Commands go in on standard input, since ssh would split arguments again and `docker exec` would
//! not. A shell may read ahead, so nothing is sent until what came before has been answered.

use anyhow::Result;
use nettrace_core::protocol::RELEASE;

use super::{AgentIo, Bundles};
use crate::collector::connection::EventSender;

const SURVEY: &str = "echo \"nettrace-node $(uname -m) $(nettrace --version 2>/dev/null)\"\n";
const UNPACK: &str = include_str!("unpack.sh");

/// What a shell says of its node.
pub struct Survey {
    machine: String,
    /// The version of the nettrace in its `PATH`.
    installed: Option<String>,
}

pub async fn survey(mut stream: AgentIo) -> Result<(AgentIo, Survey)> {
    let read = |line: &str| {
        let mut words = line.split_once("nettrace-node ")?.1.split_whitespace().map(str::to_owned);
        Some(Survey { machine: words.next()?, installed: words.next_back() })
    };
    let survey = stream.exchange(SURVEY.as_bytes(), read).await?;
    Ok((stream, survey))
}

pub async fn start_agent(
    mut stream: AgentIo,
    node: &Survey,
    bundles: &Bundles,
    event_sender: &EventSender,
) -> Result<AgentIo> {
    if node.installed.as_deref() == Some(RELEASE) {
        // Not `exec`: a container runtime kills the process that it started when the stream breaks.
        return stream.greeted_after(b"nettrace agent; exit\n", event_sender).await;
    }
    let bundle = bundles.for_machine(&node.machine).await?;
    if let Some(version) = &node.installed {
        log::warn!(
            "{} has nettrace {version} and this is {RELEASE}, so it is sent this one",
            event_sender.host
        );
    }
    event_sender
        .waiting(format!("the {} MiB binary was still on its way", bundle.archive.len().div_ceil(1 << 20)))
        .await;
    let script = format!("{UNPACK}run_agent {} {}\n", bundle.archive.len(), bundle.command);
    stream.exchange(script.as_bytes(), |line| line.ends_with("nettrace-ready").then_some(())).await?;
    stream.greeted_after(&bundle.archive, event_sender).await
}
