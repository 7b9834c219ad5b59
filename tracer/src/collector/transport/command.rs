//! Runs a program on a node through a command prefix, such as ssh.

use std::{process::Stdio, time::Duration};

use anyhow::{Context as _, Result};
use itertools::Itertools as _;
use nettrace_core::{secret::Secret, via::Prefix};
use tokio::{process::Command, time::timeout};

use super::{AgentIo, Ending, last_words};

use crate::signals::Running;

/// For a program that has closed its output, to exit.
const EXIT_TIME: Duration = Duration::from_secs(1);

pub fn start(prefix: &Prefix, program: &[&str]) -> Result<AgentIo> {
    let words = prefix.words.iter().map(Secret::expose).chain(program.iter().copied()).collect_vec();
    // With a prefix that stays on this machine, this spares copying the binary.
    let beside_us = std::env::current_exe()?.parent().map(ToOwned::to_owned);
    let path = std::env::var_os("PATH").unwrap_or_default();
    let mut command = Command::new(words[0]);
    command
        .args(&words[1..])
        .env("PATH", std::env::join_paths(std::env::split_paths(&path).chain(beside_us))?);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let line = format!("{} {}", prefix.shown, program.join(" "));
    let name = line.split(' ').next().unwrap_or_default();
    let mut child = Running(command.spawn().with_context(|| format!("cannot run {name}"))?);

    let pipes = child.0.stdout.take().zip(child.0.stdin.take()).zip(child.0.stderr.take());
    let ((input, output), errors) = pipes.context("the command has no pipes")?;
    let said = tokio::spawn(last_words(errors));
    Ok(AgentIo::new(input, output, async move {
        let mut child = child;
        let status = timeout(EXIT_TIME, child.0.wait()).await.ok().and_then(Result::ok);
        let said = timeout(EXIT_TIME / 10, said).await.ok().and_then(Result::ok).flatten();
        let hint = if said.iter().any(|said| said.to_lowercase().contains("password")) {
            format!(". {}", super::NO_PASSWORDS)
        } else {
            String::new()
        };
        let details = status.map(|status| status.to_string()).into_iter().chain(said).join(": ");
        Ending {
            code: status.and_then(|status| status.code()),
            account: format!("`{line}` ended ({details}){hint}"),
        }
    }))
}
