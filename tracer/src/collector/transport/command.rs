//! Runs a program on a node through a command prefix, such as ssh.

use std::{process::Stdio, time::Duration};

use anyhow::{Context as _, Result};
use itertools::Itertools as _;
use nettrace_core::via::without_secrets;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{
    process::{Child, Command},
    time::timeout,
};

use super::{AgentIo, Ending, last_words};

/// For a program that has closed its output, to exit.
const EXIT_TIME: Duration = Duration::from_secs(1);

/// SIGTERM and not SIGKILL, so that an agent on this machine cleans up.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.id().map(|pid| kill(Pid::from_raw(pid.cast_signed()), Signal::SIGTERM));
    }
}

pub fn start(prefix: &[String], program: &[&str]) -> Result<AgentIo> {
    let words = prefix.iter().map(String::as_str).chain(program.iter().copied()).collect_vec();
    // With a prefix that stays on this machine, this spares copying the binary.
    let beside_us = std::env::current_exe()?.parent().map(ToOwned::to_owned);
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut command = Command::new(words[0]);
    command
        .args(&words[1..])
        .env("PATH", std::env::join_paths(std::env::split_paths(&path).chain(beside_us))?);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = Running(command.spawn().with_context(|| format!("cannot run {}", words[0]))?);

    let pipes = child.0.stdout.take().zip(child.0.stdin.take()).zip(child.0.stderr.take());
    let ((input, output), errors) = pipes.context("the command has no pipes")?;
    let (said, line) = (tokio::spawn(last_words(errors)), without_secrets(&words).join(" "));
    Ok(AgentIo::new(input, output, async move {
        let mut child = child;
        let status = timeout(EXIT_TIME, child.0.wait()).await.ok().and_then(Result::ok);
        let said = timeout(EXIT_TIME / 10, said).await.ok().and_then(Result::ok).flatten();
        let details = status.map(|status| status.to_string()).into_iter().chain(said).join(": ");
        Ending {
            code: status.and_then(|status| status.code()),
            account: format!("`{line}` ended ({details})"),
        }
    }))
}
