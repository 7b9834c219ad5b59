//! A running `nettrace watch`, read as a script would read it.

use std::{
    io::{BufRead as _, BufReader},
    process::{Child, Command, Stdio},
    sync::mpsc::{Receiver, channel},
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;

use crate::{
    answer::{Answer, Run},
    lab::Lab,
    system::patience,
    traffic::during,
};

pub struct Watch {
    pub process: Child,
    events: Receiver<Value>,
}

impl Lab {
    /// With an agent on every node. Returns once they are watching.
    pub fn watch(&self, target: &str) -> Result<Watch> {
        Watch::start(&mut self.recorded(self.nettrace_everywhere(&format!("watch {target}"))?))
    }
}

impl Watch {
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut process = command.args(["-o", "jsonl"]).stdout(Stdio::piped()).spawn()?;
        let (lines, (sender, events)) =
            (BufReader::new(process.stdout.take().context("no output")?).lines(), channel());
        std::thread::spawn(move || {
            lines
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(serde_json::from_str(&line).unwrap_or(Value::String(line))))
        });
        let watch = Self { process, events };
        watch.next("watching").map(|_| watch)
    }

    /// The next event of this kind.
    pub fn next(&self, kind: &str) -> Result<Value> {
        self.within(patience(40.0), kind).with_context(|| format!("no {kind} event came"))
    }

    pub fn within(&self, time: Duration, kind: &str) -> Option<Value> {
        let deadline = Instant::now() + time;
        let events = std::iter::from_fn(|| {
            self.events.recv_timeout(deadline.checked_duration_since(Instant::now())?).ok()
        });
        events.into_iter().find(|event| event["event"] == kind)
    }

    /// Keeps `step` going until a cause is told, and for `longer` seconds after. Then stops the watch.
    pub fn until_found(self, longer: f64, step: impl FnMut() + Send) -> Result<Answer> {
        let found = during(step, || self.next("finding").map(|_| std::thread::sleep(patience(longer))));
        let answer = self.stop()?;
        found.with_context(|| answer.digest())?;
        Ok(answer)
    }

    /// As with Ctrl-C.
    pub fn stop(mut self) -> Result<Answer> {
        kill(Pid::from_raw(self.process.id().cast_signed()), Signal::SIGINT)?;
        let stdout = self.next("summary")?.to_string();
        Answer::from_run(&Run { status: self.process.wait()?.code(), stdout, stderr: String::new() })
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
