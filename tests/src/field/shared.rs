//! Scripts that use one lab in turn, since a data plane takes minutes to start in an emulator.

use anyhow::{Context as _, Result, ensure};

use super::Script;
use crate::{
    lab::Lab,
    monitors::Monitors,
    sandbox,
    system::{eventually, guest},
};

/// Each is tried, whatever has come of those before it. They also define `tear_down` and `restart_deleted_agents`.
pub fn check(setup: &str, scripts: &[Script]) -> Result<()> {
    let first = scripts.first().context("no script shares it")?;
    guest()?;
    sandbox::with_lab(first.world.clone(), |lab| {
        let try_each = |lab: &Lab| {
            let mut failed = Vec::new();
            for script in scripts {
                let result =
                    if script.ask == "history" { script.check_history_in(lab) } else { script.check_in(lab) };
                println!(
                    "{}: {}",
                    script.name(),
                    result.as_ref().map_or_else(|error| format!("{error:#}"), |()| "ok".to_owned())
                );
                failed.extend(result.err().map(|_| script.name()));
                script.call(lab, "mend")?;
            }
            ensure!(failed.is_empty(), "these failed: {}", failed.join(", "));
            Ok(())
        };
        let result = first.call(lab, setup).and_then(|_| try_each(lab));
        result.and(first.call(lab, "tear_down").map(drop))
    })
}

impl Script {
    /// Monitors see the client fail, and their record is read while the fault lasts.
    fn check_history_in(&self, lab: &Lab) -> Result<()> {
        let monitors = Monitors::everywhere(lab, "")?;
        self.inject(lab)?;
        monitors.settle();
        let past = monitors.history(lab, "")?;
        lab.keep_recording(&format!("field-{}", self.name()))?;
        self.judge(&past.answer)
    }

    /// Its `mend` must be harmless after the printed fix.
    fn check_in(&self, lab: &Lab) -> Result<()> {
        self.inject(lab)?;
        let answer = self.ask(lab, self.command(lab)?)?;
        lab.keep_recording(&format!("field-{}", self.name()))?;
        self.judge(&answer)?;

        let commands = answer.findings.iter().flat_map(|finding| &finding.commands);
        if commands.clone().next().is_none() {
            self.call(lab, "mend")?;
        }
        for command in commands {
            let host = command.node.as_deref().unwrap_or("client");
            self.call(
                lab,
                &format!("on {host} sh -ec {}; restart_deleted_agents", shlex::try_quote(&command.run)?),
            )?;
        }
        eventually("the client works again", || self.call(lab, "client"))?;
        let after = self.ask(lab, self.command(lab)?)?;
        ensure!(after.headline() == self.afterwards, "after the fix: {}", after.digest());
        Ok(())
    }
}
