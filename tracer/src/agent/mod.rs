//! The half that runs on each node. It attaches, probes and looks things up on request, and decides
//! nothing.
//!
//! Whatever it adds to the node is held by a value that removes it when dropped, so the session's
//! end, an error and a signal all clean up the same way. Netlink acts in the calling thread's
//! network namespace, so a session stays on one thread, which is in the node's.

mod armed;
mod cgroups;
mod changes;
mod clients;
mod connections;
pub mod containers;
mod facts;
mod firewall;
mod inventory;
mod kernel;
mod leftovers;
mod links;
mod netlink;
mod netns;
mod node_files;
pub mod privileges;
mod prober;
mod process_files;
mod session;
mod socket_options;
mod watch;

use std::time::Duration;

use anyhow::{Context as _, Result};
use nettrace_core::protocol::{self, Greeting, Reader, Report, Station};
use nix::time::{ClockId, clock_gettime};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::timeout,
};

pub use self::{facts::history::directory as history_directory, inventory::boot_id, netns::Namespace};

/// A connection that is lost takes no more bytes, and gives no error.
const LAST_WORDS_TIME: Duration = Duration::from_secs(3);

type Outbox = crate::outbox::Outbox<Report>;

/// Serves one collector until its input closes. It may move the calling thread to another namespace.
pub async fn serve(
    station: Station,
    input: impl AsyncRead + Unpin,
    mut output: impl AsyncWrite + Unpin,
) -> Result<()> {
    let greeting = Greeting { protocol: protocol::VERSION, version: protocol::RELEASE.to_owned() };
    tokio::io::AsyncWriteExt::write_all(&mut output, &protocol::frame(&greeting)).await?;

    let (outbox, writer) = Outbox::open();
    let session = async move {
        if let Err(error) = session::run(station, Reader::new(input), &outbox).await {
            outbox.send(Report::Failed(format!("{error:#}")));
        }
    };
    let mut delivery = std::pin::pin!(writer.deliver(output));
    let delivered = tokio::select! {
        () = session => timeout(LAST_WORDS_TIME, &mut delivery).await.unwrap_or(Ok(())),
        broken = &mut delivery => broken,
    };
    delivered.context("the collector stopped listening")
}

/// `CLOCK_MONOTONIC`, which the kernel programs use too.
fn now_ns() -> u64 {
    read_clock(ClockId::CLOCK_MONOTONIC).as_nanos().try_into().unwrap_or(u64::MAX)
}

/// It never steps, and goes on while the node sleeps.
pub fn uptime_ms() -> u64 {
    read_clock(ClockId::CLOCK_BOOTTIME).as_millis().try_into().unwrap_or(u64::MAX)
}

fn read_clock(clock: ClockId) -> Duration {
    clock_gettime(clock).expect("Linux has this clock").into()
}
