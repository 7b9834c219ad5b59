//! A trace from far away, of nodes that lack nettrace and are sent its agent.

use std::path::Path;

use anyhow::Result;

use super::{Target, baseline, ratios, report, time_to_answer::seconds};
use crate::{
    lab::CLIENT_HOST,
    sandbox::with_large_lab,
    system::built,
    world::{Mode, World},
};

const ARGUMENTS: &str = "svc jira --all-nodes --timeout 60 --setup-timeout 120";

pub fn run(rounds: u16) -> Result<()> {
    with_large_lab(World::jira(Mode::IptablesNft).grown_to(10), |lab| {
        let (via, client) = (lab.serve_ssh()?, lab.netns("client"));
        lab.slow_down(("switch", &format!("port{CLIENT_HOST}")), 20)?;
        client.sh("tc qdisc add dev eth0 root tbf rate 50mbit burst 32k latency 100ms")?;
        let time = |program: &Path| {
            let mut command = lab.command_of(program, &client, ARGUMENTS);
            command.args(["--via", &via]);
            seconds(command, "Healthy")
        };
        let round = |_| Ok((time(&built("nettrace")?)?, time(&baseline()?)?));
        let (now, before): (Vec<f64>, Vec<f64>) = (0..rounds.min(3)).map(round).collect::<Result<_>>()?;
        report("Ten nodes by SSH, over 50 Mbit/s and 40 ms", &now, " s", &Target::None);
        report("  against the baseline", &ratios(&now, &before), " times", &Target::AtMost(0.3));
        Ok(())
    })
}
