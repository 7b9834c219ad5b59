//! Scenarios as shell scripts in `tests/field`: faults from public reports, and our own.

mod script;
pub mod shared;

use std::{fmt::Write as _, fs::File, io::Write as _, process::Command};

use anyhow::{Context as _, Result, ensure};
use flate2::{Compression, write::GzEncoder};

pub use self::script::Script;
use crate::{
    answer::Answer,
    fixes,
    lab::{Lab, NODES},
    sandbox,
    system::{built, eventually, output},
};

/// A script's first extra pod has this host number in its node's subnet.
const FIRST_POD_HOST: u8 = 40;

impl Script {
    /// The test: the answer is the stated one, its fix mends the client, and nettrace then sees that.
    pub fn check(&self) -> Result<()> {
        self.with_fault(|lab| {
            let answer = self.ask(lab, self.command(lab)?)?;
            lab.keep_recording(&format!("field-{}", self.name()))?;
            self.judge(&answer)?;
            if answer.findings.iter().all(|finding| finding.commands.is_empty()) {
                self.mend(lab)?;
            } else {
                fixes::apply_then(lab, &answer, |lab| self.await_client(lab))
                    .with_context(|| answer.digest())?;
            }
            let after = self.ask(lab, self.command(lab)?)?;
            ensure!(after.headline() == self.afterwards, "after the fix: {}", after.digest());
            Ok(())
        })
    }

    /// Prints what nettrace says of the fault.
    pub fn show(&self) -> Result<()> {
        self.with_fault(|lab| {
            self.beside_client(lab, || Ok(lab.recorded(self.command(lab)?).status()?))?;
            lab.keep_recording(&self.name())
        })
    }

    /// Proves without nettrace that the fault fails the client, and that the script's own `mend` works.
    pub fn rehearse(&self) -> Result<()> {
        self.with_fault(|lab| self.mend(lab))
    }

    /// Replaces its recording in the repository.
    pub fn record(&self) -> Result<()> {
        self.with_fault(|lab| {
            let plain = lab.master.directory.join("field.ntr");
            let mut command = self.command(lab)?;
            command.arg("--record").arg(&plain);
            let answer = self.ask(lab, command)?;
            if self.known_failure.is_none() {
                self.judge(&answer)?;
            }
            let mut packed = GzEncoder::new(File::create(self.recording())?, Compression::best());
            packed.write_all(&std::fs::read(plain)?)?;
            Ok(packed.try_finish()?)
        })
    }

    /// Runs `work` in a lab where the client worked and now fails.
    fn with_fault(&self, work: impl FnOnce(&mut Lab) -> Result<()>) -> Result<()> {
        sandbox::with_lab(self.world.clone(), |lab| {
            let result = self.break_it(lab).and_then(|()| work(lab));
            self.call(lab, "stop_all").and(result)
        })
    }

    fn break_it(&self, lab: &mut Lab) -> Result<()> {
        for (host, pod) in (FIRST_POD_HOST..).zip(&self.pods) {
            let node = NODES.into_iter().find(|&each| lab.name(each) == pod.node).context("no such node")?;
            lab.add_pod(&pod.name, node, host, &pod.app)?;
        }
        self.call(lab, "setup")?;
        self.inject(lab)
    }

    fn inject(&self, lab: &Lab) -> Result<()> {
        eventually("the client works", || self.call(lab, "client"))?;
        self.call(lab, "fault")?;
        eventually("the client fails", || self.call(lab, "client").err().context("it still works")).map(drop)
    }

    fn command(&self, lab: &Lab) -> Result<Command> {
        lab.nettrace_everywhere(&self.ask)
    }

    fn ask(&self, lab: &Lab, command: Command) -> Result<Answer> {
        self.beside_client(lab, || lab.answer(command))
    }

    /// Runs `work` while the client keeps trying, if the question is about real traffic.
    fn beside_client<T>(&self, lab: &Lab, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if ["watch", "app"].iter().any(|command| self.ask.starts_with(command)) {
            crate::traffic::during(|| drop(self.call(lab, "client")), work)
        } else {
            work()
        }
    }

    fn mend(&self, lab: &mut Lab) -> Result<()> {
        self.call(lab, "mend")?;
        self.await_client(lab)
    }

    fn await_client(&self, lab: &mut Lab) -> Result<()> {
        lab.restart_deleted_proxies()?;
        eventually("the client works again", || self.call(lab, "client")).map(drop)
    }

    /// Runs one of its functions.
    fn call(&self, lab: &Lab, function: &str) -> Result<String> {
        let script = shlex::try_quote(self.path.to_str().context("a script's path is not UTF-8")?)?;
        let mut variables = String::new();
        for name in &self.needs {
            let path = std::env::var(name).with_context(|| format!("set {name}: see docs/testing.md"))?;
            writeln!(variables, "{name}={}", shlex::try_quote(&path)?)?;
        }
        with_helpers(lab, &format!("{variables}. {script}\n{function}"))
    }
}

/// Runs shell commands that may use the helpers in `tests/field/lab.sh`.
pub fn with_helpers(lab: &Lab, commands: &str) -> Result<String> {
    let prelude = include_str!("../../field/lab.sh");
    let mut shell = lab.netns("client").command("bash");
    shell.args(["-ec", &format!("{prelude}\n{commands}")]);
    shell.envs([
        ("DIR", &lab.master.directory),
        ("HOME", &lab.master.directory),
        ("KUBECONFIG", &lab.kubeconfig()),
        ("LAB", &built("lab")?),
        ("FIELD", &script::directory()),
    ]);
    shell
        .env("PREFIX", &lab.master.prefix)
        .envs(std::env::var("LAB_PACKAGES").map(|root| ("PACKAGES", root)));
    output(shell.envs(
        lab.process_ids().map(|(name, id)| (format!("PID_{}", name.replace('-', "_")), id.to_string())),
    ))
}
