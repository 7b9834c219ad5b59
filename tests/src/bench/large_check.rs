//! The processor time of a `check` of 2,000 Services.

use std::path::Path;

use anyhow::Result;
use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike as _,
};

use super::{Target, baseline, installed, ratios, report, time_to_answer::seconds};
use crate::{
    sandbox::with_large_lab,
    system::built,
    world::{Mode, World},
};

/// Of the children that have ended, and of theirs.
fn processor_seconds() -> Result<f64> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    Ok(f64::from(u32::try_from((usage.user_time() + usage.system_time()).num_milliseconds())?) / 1000.0)
}

pub fn run(rounds: u16) -> Result<()> {
    with_large_lab(World::jira(Mode::IptablesLegacy), |lab| {
        lab.add_crowd()?;
        lab.node(2).sh(&format!("iptables-legacy -I FORWARD -s {} -j DROP", lab.shell_pod(0).address))?;
        let time = |program: &Path| {
            let before = processor_seconds()?;
            seconds(installed(lab, program, "check --timeout 20m --setup-timeout 2m"), "[firewall]")?;
            anyhow::Ok(processor_seconds()? - before)
        };
        let round = |_| Ok((time(&built("nettrace")?)?, time(&baseline()?)?));
        let (now, before): (Vec<f64>, Vec<f64>) = (0..rounds.min(3)).map(round).collect::<Result<_>>()?;
        report("check of 2,000 Services, processor time with the agents'", &now, " s", &Target::None);
        report("  against the baseline", &ratios(&now, &before), " times", &Target::AtMost(0.25));
        Ok(())
    })
}
