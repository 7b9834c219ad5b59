//! A `nettrace monitor` on each node of a lab, and the commands that read what they keep.

use std::{
    path::PathBuf,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::{
    answer::{Answer, Run, contains},
    lab::{Lab, NODES},
    system::{Daemon, eventually, patience},
};

/// After this long, a monitor has written what it saw.
const WRITING_SECONDS: f64 = 5.0;

pub struct Monitors {
    /// It has a directory for each node.
    root: PathBuf,
    running: [Option<Daemon>; 3],
    /// When all of them were observing.
    since: Instant,
}

/// An answer of `history` or `policy`, with the fields that only they have.
pub struct Past {
    pub answer: Answer,
    pub fields: Value,
}

impl Monitors {
    /// None is running yet.
    pub fn of(lab: &Lab) -> Self {
        let root = lab.master.directory.join(format!("history-{:08x}", fastrand::u32(..)));
        Self { root, running: [None, None, None], since: Instant::now() }
    }

    /// Returns once they are observing.
    pub fn everywhere(lab: &Lab, arguments: &str) -> Result<Self> {
        let mut monitors = Self::of(lab);
        NODES.into_iter().try_for_each(|node| monitors.start(lab, node, arguments))?;
        monitors.since = Instant::now();
        Ok(monitors)
    }

    pub fn directory(&self, lab: &Lab, node: usize) -> PathBuf {
        self.root.join(lab.name(node))
    }

    pub fn start(&mut self, lab: &Lab, node: usize, arguments: &str) -> Result<()> {
        std::fs::create_dir_all(&self.root)?;
        let mut command = lab.nettrace(&lab.node(node), &format!("monitor {arguments}"))?;
        command.arg("--dir").arg(self.directory(lab, node)).env("NODE_NAME", lab.name(node));
        self.running[node] = Some(Daemon::start(command.env_remove("KUBECONFIG"), &self.log(node))?);
        eventually("the monitor observes", || contains(&self.said(node)?, &["Monitoring"]))
    }

    fn log(&self, node: usize) -> PathBuf {
        self.root.join(format!("{node}.log"))
    }

    pub fn said(&self, node: usize) -> Result<String> {
        Ok(std::fs::read_to_string(self.log(node))?)
    }

    pub fn pid(&self, node: usize) -> Option<i32> {
        self.running[node].as_ref().map(Daemon::pid)
    }

    pub fn stop(&mut self, node: usize, signal: Signal) -> Result<()> {
        let status = self.running[node].take().map(|daemon| daemon.end(signal)).transpose()?;
        ensure!(signal == Signal::SIGKILL || status == Some(Some(0)), "{status:?}: {}", self.said(node)?);
        Ok(())
    }

    /// Each reads its node once more as it ends.
    pub fn stop_all(&mut self) -> Result<()> {
        NODES.into_iter().try_for_each(|node| self.stop(node, Signal::SIGTERM))
    }

    /// Waits until all that has happened is on disk.
    pub fn settle(&self) {
        std::thread::sleep(patience(WRITING_SECONDS));
    }

    /// From the outside client, with an agent on every node that finds that node's directory.
    pub fn command(&self, lab: &Lab, arguments: &str) -> Result<Command> {
        let mut command = lab.nettrace(&lab.netns("client"), arguments)?;
        command.args(["--via", &format!("env NETTRACE_DIR={}/{{node}} {}", self.root.display(), lab.via())]);
        Ok(command)
    }

    /// Of the time since the monitors began.
    pub fn history_command(&self, lab: &Lab, arguments: &str) -> Result<Command> {
        let start = std::time::SystemTime::now() - self.since.elapsed() + Duration::from_millis(1);
        self.command(lab, &format!("history {arguments} --since {}", humantime::format_rfc3339_millis(start)))
    }

    pub fn history(&self, lab: &Lab, arguments: &str) -> Result<Past> {
        Past::of(&mut lab.recorded(self.history_command(lab, arguments)?))
    }
}

impl Drop for Monitors {
    fn drop(&mut self) {
        self.running.iter().flatten().for_each(Daemon::stop);
        let _ = std::fs::remove_dir_all(&self.root);
    }
}

impl Past {
    pub fn of(command: &mut Command) -> Result<Self> {
        let run = Run::of(command.args(["-o", "json"]))?;
        Ok(Self { answer: Answer::from_run(&run)?, fields: serde_json::from_str(&run.stdout)? })
    }

    pub fn list(&self, field: &str) -> &[Value] {
        self.fields[field].as_array().map_or(&[], Vec::as_slice)
    }

    pub fn only_gap(&self) -> Result<&Value> {
        let [gap] = self.list("gaps") else { anyhow::bail!("expected one gap: {:#}", self.fields) };
        Ok(gap)
    }

    /// The fields of the one episode, which must have this cause.
    pub fn episode(&self, cause: &str) -> Result<&Value> {
        let is_alone = self.answer.findings.iter().map(|finding| &finding.cause).eq([cause]);
        ensure!(is_alone && self.list("unexplained").is_empty(), "expected only {cause}: {:#}", self.fields);
        Ok(&self.list("findings")[0])
    }

    /// A line for each, as `NODE WHAT by WHO`.
    pub fn changes(&self) -> String {
        let text = |field: &Value| field.as_str().unwrap_or("?").to_owned();
        let line = |each: &Value| {
            format!("{} {} by {}\n", text(&each["node"]), text(&each["what"]), text(&each["by"]))
        };
        self.list("changes").iter().map(line).collect()
    }
}

/// How many seconds lie between a time in an answer and this one.
pub fn seconds_apart(stated: &Value, time: std::time::SystemTime) -> Result<f64> {
    let stated = humantime::parse_rfc3339(stated.as_str().unwrap_or_default())?;
    Ok(stated.duration_since(time).unwrap_or_else(|earlier| earlier.duration()).as_secs_f64())
}
