//! Acts at an exact moment of a trace, from a `--via` prefix that reads the collector's requests on their way.

use std::{
    fs,
    os::unix::process::CommandExt as _,
    path::PathBuf,
    process::{Child, Command, Stdio},
};

use anyhow::{Result, ensure};
use nix::unistd::Pid;

use crate::{
    answer::{Answer, Run},
    lab::Lab,
    system::eventually,
};

/// Just before an agent gets its first request of this kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Greeting,
    Attaching,
    Probing,
    /// The first round's fates are known.
    Flushing,
    Reading,
    /// The rules that dropped a probe are known, and their table has not been listed.
    Listing,
    Leaving,
}

impl Stage {
    const fn pattern(self) -> &'static str {
        match self {
            Self::Greeting => r#"'{"lease"'*"#,
            Self::Attaching => r#"'{"arm"'*"#,
            Self::Probing => r#"'{"probe"'*"#,
            Self::Flushing => r#"'"flush"'"#,
            Self::Reading => r#"'{"ask":[{"'[rn]*"#,
            Self::Listing => r#"'{"ask":'*'{"rules":'*'"chain":null'*"#,
            Self::Leaving => r#"'"leave"'"#,
        }
    }
}

/// A trace whose agents all wait at one stage. It is a process group of its own.
pub struct Held {
    pub collector: Child,
    gate: PathBuf,
}

impl Lab {
    /// `deed` is shell code that runs once for each node. It has `$node`, the agent's id in the file `$here/$node`,
    /// and the stream to the collector as descriptor 3.
    pub fn meddled(&self, arguments: &str, stage: Stage, deed: &str) -> Result<(Command, PathBuf)> {
        let here = self.master.directory.join(format!("meddling-{:x}", fastrand::u32(..)));
        fs::create_dir(&here)?;
        let script = format!(
            r#"here={here} node=$1; shift; exec 3>&1
            while IFS= read -r request; do
                case $request in {pattern}) [ -n "$done" ] || {{ done=1; {deed}; }};; esac
                printf '%s\n' "$request"
                [ "$request" != '"leave"' ] || break
            done | sh -c 'echo $$ >"$0"; exec "$@"' "$here/$node" {via} "$@""#,
            here = here.display(),
            pattern = stage.pattern(),
            via = self.via().replace("{node}", "$node"),
        );
        fs::write(here.join("via"), script)?;
        let mut command = self.nettrace(&self.netns("client"), arguments)?;
        command.args(["--via", &format!("sh {} {{node}}", here.join("via").display())]);
        Ok((command, here))
    }

    /// A trace in which this sed script edits what one node's agent reports.
    pub fn trace_edited(&self, arguments: &str, node: &str, edit: &str) -> Result<Answer> {
        let script = self.master.directory.join("editing-via");
        let via = self.via().replace("{node}", "$node");
        fs::write(
            &script,
            format!(
                r#"node=$1; shift; [ $node = {node} ] || exec {via} "$@"; {via} "$@" | sed -uE '{edit}'"#
            ),
        )?;
        let mut command = self.nettrace(&self.netns("client"), arguments)?;
        Answer::of(command.args(["--via", &format!("sh {} {{node}}", script.display())]))
    }

    /// Returns once the first agent has got there.
    pub fn hold(&self, arguments: &str, stage: Stage) -> Result<Held> {
        let wait =
            r#": >"$here/held"; while [ -e "$here" ] && [ ! -e "$here/released" ]; do sleep 0.02; done"#;
        let (mut command, here) = self.meddled(arguments, stage, wait)?;
        command.args(["-o", "json"]).process_group(0).stdout(Stdio::piped()).stderr(Stdio::piped());
        let held = Held { collector: command.spawn()?, gate: here.join("released") };
        eventually("the trace has got there", || {
            ensure!(here.join("held").exists(), "no agent is at {stage:?}");
            Ok(())
        })?;
        Ok(held)
    }

    /// Traces with a change made at that stage, however long it takes to make.
    pub fn trace_around(
        &mut self,
        arguments: &str,
        stage: Stage,
        change: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Answer> {
        let held = self.hold(&format!("{arguments} --timeout 2m"), stage)?;
        let changed = change(self);
        let run = held.finish()?;
        changed.and_then(|()| Answer::from_run(&run))
    }
}

impl Held {
    pub fn id(&self) -> Pid {
        Pid::from_raw(self.collector.id().cast_signed())
    }

    pub fn release(&self) -> Result<()> {
        Ok(fs::write(&self.gate, "")?)
    }

    pub fn finish(self) -> Result<Run> {
        self.release()?;
        Run::from_output(self.collector.wait_with_output()?)
    }
}
