//! The sending side of a stream between the collector and an agent.

use itertools::Itertools as _;
use nettrace_core::protocol::frame;
use serde::Serialize;
use tokio::{
    io::{AsyncWrite, AsyncWriteExt as _},
    sync::mpsc,
};

/// Never blocks, and drops messages once the other side is gone.
#[derive(Clone)]
pub struct Outbox<T>(mpsc::UnboundedSender<T>);

pub struct Writer<T>(mpsc::UnboundedReceiver<T>);

impl<T> Outbox<T> {
    pub fn open() -> (Self, Writer<T>) {
        let (sender, queue) = mpsc::unbounded_channel();
        (Self(sender), Writer(queue))
    }

    pub fn send(&self, message: T) {
        let _ = self.0.send(message);
    }
}

impl<T: Serialize> Writer<T> {
    /// Returns once every copy of the outbox is dropped, and all is written.
    pub async fn deliver(mut self, mut output: impl AsyncWrite + Unpin) -> std::io::Result<()> {
        let mut batch = Vec::new();
        while self.0.recv_many(&mut batch, 256).await > 0 {
            let bytes = batch.drain(..).map(|message| frame(&message)).concat();
            output.write_all(&bytes).await?;
            output.flush().await?;
        }
        Ok(())
    }
}
