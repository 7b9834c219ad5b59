//! Ways to start an agent and get a byte stream to it.

mod bundle;
mod command;
mod shell;
mod stream;

use std::sync::Arc;

use anyhow::Result;
use nettrace_core::{protocol::Station, via::Prefix};

use self::stream::Mismatch;
pub use self::{
    bundle::Bundles,
    shell::{Survey, survey},
    stream::{AgentIo, Ending, last_words},
};
use super::{AgentPod, connection::EventSender};
use crate::agent;

/// ssh's status for its own failures. A second try would only fail as slowly.
const NOT_CONNECTED: i32 = 255;

const NO_PASSWORDS: &str = "It cannot answer a password prompt: ssh needs a key, and sudo NOPASSWD";

pub enum Transport {
    InProcess(Station),
    /// Without a `program`, the node's own nettrace is tried first, and ours is sent if need be.
    Command {
        prefix: Prefix,
        program: Option<String>,
        bundles: Arc<Bundles>,
    },
    Pod {
        pod: Box<AgentPod>,
        bundles: Arc<Bundles>,
    },
}

impl Transport {
    /// Returns once the agent has greeted.
    pub(super) async fn start(self, event_sender: &EventSender) -> Result<AgentIo> {
        if matches!(self, Self::Command { .. }) {
            event_sender.waiting(format!("--via started no agent. {NO_PASSWORDS}")).await;
        }
        match self {
            Self::InProcess(station) => in_process(station).greeted(event_sender).await,
            Self::Command { prefix, program: Some(program), .. } => {
                command::start(&prefix, &[&program, "agent"])?.greeted(event_sender).await
            }
            Self::Command { prefix, program: None, bundles } => {
                installed_or_sent(&prefix, &bundles, event_sender).await
            }
            Self::Pod { pod, bundles } => {
                let (stream, node) = pod.shell(event_sender).await?;
                shell::start_agent(stream, &node, &bundles, event_sender).await
            }
        }
    }
}

fn in_process(station: Station) -> AgentIo {
    let ((our_input, its_output), (its_input, our_output)) =
        (tokio::io::duplex(1 << 20), tokio::io::duplex(1 << 20));
    // Not a pooled thread: the agent may take it into another namespace.
    std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(agent::serve(station, its_input, its_output))
    });
    AgentIo::new(our_input, our_output, async {
        Ending { code: None, account: "its agent stopped".to_owned() }
    })
}

/// `nettrace agent` comes first, since sudo may allow that and no shell.
async fn installed_or_sent(
    prefix: &Prefix,
    bundles: &Bundles,
    event_sender: &EventSender,
) -> Result<AgentIo> {
    let failure = match command::start(prefix, &["nettrace", "agent"])?.greeted(event_sender).await {
        Ok(stream) => return Ok(stream),
        Err(failure) => failure,
    };
    let has_connected = failure.downcast_ref::<Ending>().is_some_and(|end| end.code != Some(NOT_CONNECTED));
    if !has_connected && !failure.is::<Mismatch>() {
        return Err(failure);
    }
    event_sender.waiting(format!("{failure}, and no shell answered")).await;
    let Ok((stream, node)) = shell::survey(command::start(prefix, &["sh"])?).await else {
        return Err(failure);
    };
    shell::start_agent(stream, &node, bundles, event_sender).await
}
