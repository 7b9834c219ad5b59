//! A byte stream to a program that has been started somewhere, and how that program ended.

use std::{fmt, pin::Pin};

use anyhow::{Result, bail};
use futures_util::future::BoxFuture;
use nettrace_core::protocol::{self, Greeting, Reader};
use tokio::io::{AsyncRead, AsyncReadExt as _, AsyncWrite, AsyncWriteExt as _};

use crate::collector::connection::EventSender;

/// A login script or Vagrant may print a few lines before the program's own.
const MAX_BANNER_LINES: usize = 200;

pub struct AgentIo {
    pub input: Reader<Pin<Box<dyn AsyncRead + Send>>>,
    pub output: Pin<Box<dyn AsyncWrite + Send>>,
    /// To be awaited once the input has closed. Dropping it stops the program.
    pub ending: BoxFuture<'static, Ending>,
}

#[derive(Debug)]
pub struct Ending {
    pub code: Option<i32>,
    pub account: String,
}

impl fmt::Display for Ending {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.account)
    }
}

impl std::error::Error for Ending {}

/// The version of an agent of another release.
#[derive(Debug)]
pub struct Mismatch(String);

impl fmt::Display for Mismatch {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            out,
            "its nettrace is version {}, which cannot work with this one, {}",
            self.0,
            protocol::RELEASE
        )
    }
}

impl std::error::Error for Mismatch {}

impl AgentIo {
    pub fn new(
        input: impl AsyncRead + Send + 'static,
        output: impl AsyncWrite + Send + 'static,
        ending: impl Future<Output = Ending> + Send + 'static,
    ) -> Self {
        Self { input: Reader::new(Box::pin(input)), output: Box::pin(output), ending: Box::pin(ending) }
    }

    /// Writes `bytes`, and reads up to the first line that `recognise` takes.
    pub async fn exchange<T>(&mut self, bytes: &[u8], recognise: impl Fn(&str) -> Option<T>) -> Result<T> {
        let (input, output) = (&mut self.input, &mut self.output);
        // A write to a program that has ended may fail or never finish. The reading side tells why.
        let write = async {
            let _ = output.write_all(bytes).await;
            let _ = output.flush().await;
            std::future::pending().await
        };
        let read = async {
            for _ in 0..MAX_BANNER_LINES {
                let Some(line) = input.line().await? else { return Ok(None) };
                match recognise(String::from_utf8_lossy(&line).trim()) {
                    None => log::debug!("passed over: {}", protocol::excerpt(&line)),
                    // A terminal also echoes what it is sent, and cuts long lines.
                    Some(_) if line.ends_with(b"\r") => {
                        bail!(
                            "it runs in a terminal, which garbles nettrace's protocol. Leave -t out of --via"
                        )
                    }
                    found => return Ok(found),
                }
            }
            bail!("it printed {MAX_BANNER_LINES} lines that are not part of nettrace's protocol")
        };
        let found: Result<Option<T>> = tokio::select! { found = read => found, never = write => never };
        match found? {
            Some(found) => Ok(found),
            None => Err((&mut self.ending).await.into()),
        }
    }

    pub async fn greeted(self, event_sender: &EventSender) -> Result<Self> {
        self.greeted_after(&[], event_sender).await
    }

    pub async fn greeted_after(mut self, bytes: &[u8], event_sender: &EventSender) -> Result<Self> {
        let greeting: Greeting =
            self.exchange(bytes, |line| serde_json::from_str(&line[line.rfind('{')?..]).ok()).await?;
        if greeting.version != protocol::RELEASE || greeting.protocol != protocol::VERSION {
            bail!(Mismatch(greeting.version));
        }
        event_sender.waiting("it started, and went silent").await;
        Ok(self)
    }
}

/// The last line among the first few kilobytes. The rest is read only so that the writer goes on.
pub async fn last_words(mut errors: impl AsyncRead + Unpin) -> Option<String> {
    let mut text = Vec::new();
    let _ = (&mut errors).take(16 << 10).read_to_end(&mut text).await;
    let _ = tokio::io::copy(&mut errors, &mut tokio::io::sink()).await;
    String::from_utf8_lossy(&text).trim().lines().last().map(str::to_owned)
}
