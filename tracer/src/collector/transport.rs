//! Ways to start an agent and get a byte stream to it.

use std::{net::IpAddr, process::Stdio, str::FromStr, time::Duration};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use itertools::Itertools as _;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt as _, AsyncWrite},
    process::{Child, Command},
    sync::{mpsc, oneshot},
    task::JoinHandle,
    time::timeout,
};

use crate::{
    agent::{self, Station},
    protocol::{self, Greeting, Reader, Report, Request},
};

/// A host's report, or why no more will come.
pub type News = (String, Result<Report, String>);

/// For a program that has closed its output or been told to stop, to exit.
const EXIT_TIME: Duration = Duration::from_secs(1);

pub enum Transport {
    InProcess(Station),
    Command(Vec<String>),
}

/// A command prefix. It is split into words before anything is filled in, and no shell runs here.
#[derive(Clone, Debug)]
pub struct Via {
    pub text: String,
    words: Vec<String>,
}

impl FromStr for Via {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let words = shlex::split(text).context("a quote is not closed")?;
        ensure!(
            text.contains("{node}") || text.contains("{ip}"),
            "it must hold {{node}} or {{ip}}, as in 'ssh {{node}} sudo'"
        );
        Ok(Self { text: text.to_owned(), words })
    }
}

impl Via {
    pub fn to(&self, node: &str, address: Option<IpAddr>, program: &str) -> Result<Transport> {
        // ssh hands its arguments to a shell at the far end.
        let is_plain =
            node.chars().all(|c| c.is_ascii_alphanumeric() || "-._:@".contains(c)) && !node.starts_with('-');
        ensure!(is_plain, "{node:?} is not a name that can be put in a command");
        let address = address.map_or(node.to_owned(), |address| address.to_string());
        let words = self.words.iter().map(|word| word.replace("{node}", node).replace("{ip}", &address));
        Ok(Transport::Command(words.chain([program.to_owned(), "agent".to_owned()]).collect()))
    }
}

pub struct Connection {
    requests: Option<mpsc::UnboundedSender<Request>>,
    abandoned: Option<oneshot::Sender<()>>,
    /// Ends when the agent has.
    task: JoinHandle<()>,
}

impl Connection {
    pub const fn is_open(&self) -> bool {
        self.requests.is_some()
    }

    /// If the stream is broken, the reading side reports it.
    pub fn send(&self, request: Request) {
        let _ = self.requests.as_ref().map(|requests| requests.send(request));
    }

    /// For an agent that may never notice its input closing.
    pub fn abandon(&mut self) {
        self.requests = None;
        let _ = self.abandoned.take().map(|abandoned| abandoned.send(()));
    }

    pub async fn close(mut self) {
        self.requests = None;
        let _ = self.task.await;
    }
}

impl Transport {
    pub(super) fn connect(&self, host: &str, postbox: mpsc::Sender<News>) -> Result<Connection> {
        let (requests, queue) = mpsc::unbounded_channel();
        let (abandon, abandoned) = oneshot::channel();
        let line = Line { host: host.to_owned(), postbox };
        let task = match self {
            Self::InProcess(station) => tokio::spawn(line.in_process(station.clone(), queue)),
            Self::Command(words) => {
                tokio::spawn(line.through(spawn(words)?, words.join(" "), queue, abandoned))
            }
        };
        Ok(Connection { requests: Some(requests), abandoned: Some(abandon), task })
    }
}

fn spawn(words: &[String]) -> Result<Child> {
    // With a prefix that stays on this machine, `nettrace` need not be installed.
    let beside_us = std::env::current_exe()?.parent().map(ToOwned::to_owned);
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut command = Command::new(&words[0]);
    command
        .args(&words[1..])
        .env("PATH", std::env::join_paths(std::env::split_paths(&path).chain(beside_us))?);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.spawn().with_context(|| format!("cannot run {}", words[0]))
}

struct Line {
    host: String,
    postbox: mpsc::Sender<News>,
}

impl Line {
    async fn in_process(self, station: Station, queue: mpsc::UnboundedReceiver<Request>) {
        let ((our_input, its_output), (its_input, our_output)) =
            (tokio::io::duplex(1 << 20), tokio::io::duplex(1 << 20));
        // Not a pooled thread: the agent may take it into another namespace.
        std::thread::spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(agent::serve(station, its_input, its_output))
        });
        let reason = self.converse(our_input, our_output, queue).await;
        self.tell(Err(reason.map_or_else(|error| format!("{error:#}"), |()| "its agent stopped".to_owned())))
            .await;
    }

    async fn through(
        self,
        mut child: Child,
        command: String,
        queue: mpsc::UnboundedReceiver<Request>,
        abandoned: oneshot::Receiver<()>,
    ) {
        let (Some(input), Some(output), Some(errors)) =
            (child.stdout.take(), child.stdin.take(), child.stderr.take())
        else {
            return;
        };
        let last_words = tokio::spawn(last_words(errors));
        let ending = tokio::select! {
            ending = self.converse(input, output, queue) => ending,
            Ok(()) = abandoned => Err(anyhow!("given up")),
        };
        if let Err(error) = &ending {
            self.tell(Err(format!("{error:#}"))).await;
        }
        if ending.is_err() || timeout(EXIT_TIME, child.wait()).await.is_err() {
            let _ = child.id().map(|pid| kill(Pid::from_raw(pid.cast_signed()), Signal::SIGTERM));
        }
        let status = timeout(EXIT_TIME, child.wait()).await.ok().and_then(Result::ok);
        let said = timeout(EXIT_TIME / 10, last_words)
            .await
            .ok()
            .and_then(Result::ok)
            .filter(|said| !said.is_empty());
        let details = status.map(|status| status.to_string()).into_iter().chain(said).join(": ");
        self.tell(Err(format!("`{command}` ended ({details})"))).await;
    }

    /// Returns when the agent has closed its output, which it does after cleaning up.
    async fn converse(
        &self,
        input: impl AsyncRead + Unpin,
        output: impl AsyncWrite + Unpin + Send + 'static,
        queue: mpsc::UnboundedReceiver<Request>,
    ) -> Result<()> {
        tokio::spawn(protocol::write_all(queue, output));
        let mut input = Reader::new(input);
        match input.next::<Greeting>().await? {
            None => return Ok(()),
            Some(Greeting { protocol: protocol::VERSION, .. }) => {}
            Some(Greeting { version, .. }) => {
                bail!(
                    "its nettrace is version {version}, which cannot work with this one, {}",
                    env!("CARGO_PKG_VERSION")
                );
            }
        }
        while let Some(report) = input.next().await? {
            self.tell(Ok(report)).await;
        }
        Ok(())
    }

    /// Nobody listens once the trace is over.
    async fn tell(&self, news: Result<Report, String>) {
        let _ = self.postbox.send((self.host.clone(), news)).await;
    }
}

/// The last line among the first few kilobytes. The rest is read only so that the writer goes on.
async fn last_words(mut errors: impl AsyncRead + Unpin) -> String {
    let mut text = Vec::new();
    let _ = (&mut errors).take(16 << 10).read_to_end(&mut text).await;
    let _ = tokio::io::copy(&mut errors, &mut tokio::io::sink()).await;
    String::from_utf8_lossy(&text).trim().lines().last().unwrap_or_default().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_fills_one_word_and_cannot_add_another() {
        let via: Via = "vagrant ssh {node} -- -o 'HostName {ip}' sudo".parse().unwrap();
        let Ok(Transport::Command(words)) = via.to("n1", "10.0.0.1".parse().ok(), "nettrace") else {
            panic!("no command")
        };
        assert_eq!(
            words,
            ["vagrant", "ssh", "n1", "--", "-o", "HostName 10.0.0.1", "sudo", "nettrace", "agent"]
        );
        for name in ["n1;reboot", "-oProxyCommand=x", "a b", "$(id)"] {
            assert!(via.to(name, None, "nettrace").is_err(), "{name}");
        }
    }
}
