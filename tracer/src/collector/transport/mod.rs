//! Ways to start an agent and get a byte stream to it.

mod bundle;
mod command;
mod shell;
mod stream;

use std::sync::Arc;

use anyhow::Result;

use self::stream::Mismatch;
pub use self::{
    bundle::Bundles,
    shell::{Survey, survey},
    stream::{Ending, Stream, last_words},
};
use super::{AgentPod, connection::Postbox};
use crate::{agent, protocol::Station};

/// ssh's status for its own failures. A second try would only fail as slowly.
const NOT_CONNECTED: i32 = 255;

pub enum Transport {
    InProcess(Station),
    /// Without a `program`, the node's own nettrace is tried first, and ours is sent if need be.
    Command {
        prefix: Vec<String>,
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
    pub(super) async fn start(self, postbox: &Postbox) -> Result<Stream> {
        match self {
            Self::InProcess(station) => in_process(station).greeted(postbox).await,
            Self::Command { prefix, program: Some(program), .. } => {
                command::start(&prefix, &[&program, "agent"])?.greeted(postbox).await
            }
            Self::Command { prefix, program: None, bundles } => {
                installed_or_sent(&prefix, &bundles, postbox).await
            }
            Self::Pod { pod, bundles } => {
                let (stream, node) = pod.shell(postbox).await?;
                shell::start_agent(stream, &node, &bundles, postbox).await
            }
        }
    }
}

fn in_process(station: Station) -> Stream {
    let ((our_input, its_output), (its_input, our_output)) =
        (tokio::io::duplex(1 << 20), tokio::io::duplex(1 << 20));
    // Not a pooled thread: the agent may take it into another namespace.
    std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(agent::serve(station, its_input, its_output))
    });
    Stream::new(our_input, our_output, async {
        Ending { code: None, account: "its agent stopped".to_owned() }
    })
}

/// `nettrace agent` comes first, since sudo may allow that and no shell.
async fn installed_or_sent(prefix: &[String], bundles: &Bundles, postbox: &Postbox) -> Result<Stream> {
    let failure = match command::start(prefix, &["nettrace", "agent"])?.greeted(postbox).await {
        Ok(stream) => return Ok(stream),
        Err(failure) => failure,
    };
    let has_connected = failure.downcast_ref::<Ending>().is_some_and(|end| end.code != Some(NOT_CONNECTED));
    if !has_connected && !failure.is::<Mismatch>() {
        return Err(failure);
    }
    postbox.waiting(format!("{failure}, and no shell answered")).await;
    let Ok((stream, node)) = shell::survey(command::start(prefix, &["sh"])?).await else {
        return Err(failure);
    };
    shell::start_agent(stream, &node, bundles, postbox).await
}
