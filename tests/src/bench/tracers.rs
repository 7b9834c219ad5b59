//! Starts a tracer on the first node, and says when it is attached.

use std::{
    io::{BufRead as _, BufReader, Read, Write as _},
    process::{Child, Command, Stdio},
    time::Instant,
};

use anyhow::{Context as _, Result, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::json;

use super::{Target, ratios, report};
use crate::{
    lab::Lab,
    sandbox::with_large_lab,
    system::built,
    world::{Mode, World},
};

/// It picks none of the measured traffic.
pub const FILTER: &str = "tcp port 8082";

pub struct Attached {
    process: Child,
    _output: Box<dyn Read>,
}

impl Attached {
    /// An agent that is armed as for a trace of a TCP port, and stays so.
    pub fn agent(lab: &Lab, kprobes: &str, traces_rules: bool) -> Result<Self> {
        let arm = json!({"arm": {
            "tag": 7, "udp": false, "outside_clients": false, "rule_trace": traces_rules, "debug": false,
            "buffer_kib": 1024, "kprobes": kprobes,
        }});
        let mut command = lab.node(0).command(built("nettrace")?);
        command.arg("agent");
        Self::start(command, &format!("{{\"lease\":3600}}\n{arm}\n"), "attached")
    }

    pub fn tcpdump(lab: &Lab) -> Result<Self> {
        let mut command = lab.node(0).command("tcpdump");
        command.args(["-i", "any", "-n", "-Z", "root", "-w", "/dev/null", FILTER]);
        Self::start(command, "", "listening on")
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Returns once it has printed `sign`.
    pub fn start(mut command: Command, input: &str, sign: &str) -> Result<Self> {
        let (output, writer) = std::io::pipe()?;
        let mut process = command.stdin(Stdio::piped()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
        drop(command);
        process.stdin.as_mut().context("no input")?.write_all(input.as_bytes())?;
        let (mut output, mut said) = (BufReader::new(output), String::new());
        while !said.contains(sign) {
            ensure!(output.read_line(&mut said)? > 0, "the tracer ended, after saying: {said}");
        }
        Ok(Self { process, _output: Box::new(output) })
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        let _ = kill(Pid::from_raw(self.process.id().cast_signed()), Signal::SIGINT);
        let _ = self.process.wait();
    }
}

pub fn time_to_attach(rounds: u16) -> Result<()> {
    with_large_lab(World::jira(Mode::IptablesNft), |lab| {
        let seconds = |attach: &dyn Fn() -> Result<Attached>| {
            let start = Instant::now();
            attach().map(|_attached| start.elapsed().as_secs_f64())
        };
        let round =
            |_| Ok((seconds(&|| Attached::agent(lab, "auto", false))?, seconds(&|| Attached::tcpdump(lab))?));
        // The first round reads both programs from disk.
        round(0)?;
        let (agent, tcpdump): (Vec<f64>, Vec<f64>) = (0..rounds).map(round).collect::<Result<_>>()?;
        report("Start until attached, an agent", &agent, " s", &Target::None);
        report("Start until attached, tcpdump -i any", &tcpdump, " s", &Target::None);

        report("The first against the second", &ratios(&agent, &tcpdump), " times", &Target::AtMost(1.5));
        Ok(())
    })
}
