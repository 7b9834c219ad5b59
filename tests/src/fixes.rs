//! Does what an answer says, as an operator would.

use std::process::Command;

use anyhow::{Context as _, Result, ensure};

use crate::{
    answer::{Answer, Finding},
    lab::{Lab, NODES},
    strangers::{self, Guarded},
    system::{guest, output},
};

/// Runs the commands of every finding.
pub fn apply(lab: &mut Lab, answer: &Answer) -> Result<()> {
    apply_then(lab, answer, |_| Ok(()))
}

/// The same, and `until_mended` after them. If they change a firewall or a policy, they must admit no stranger.
pub fn apply_then(
    lab: &mut Lab,
    answer: &Answer,
    until_mended: impl FnOnce(&mut Lab) -> Result<()>,
) -> Result<()> {
    let fix = |lab: &mut Lab| {
        answer.findings.iter().try_for_each(|finding| run_commands(lab, finding))?;
        until_mended(lab)
    };
    let Some(finding) = answer.findings.iter().find(|finding| finding.changes_a_filter()) else {
        return fix(lab);
    };
    ensure!(
        finding.commands.iter().all(|command| command.opens.is_some()),
        "a command does not say whom it lets in: {}",
        finding.fix
    );
    // The finding's own node has the rule that its commands change.
    let guarded = answer
        .probes
        .iter()
        .filter(|probe| probe.cause.as_ref() == Some(&finding.cause) || probe.aim == "tunnel")
        .filter_map(|probe| Guarded::of(&probe.protocol, &probe.hops))
        .min_by_key(|guarded| finding.node.as_deref() != Some(guarded.node()))
        .with_context(|| format!("no probe shows the drop: {}", answer.digest()))?;
    strangers::stay_out(lab, &guarded, answer.is_client_named, fix).with_context(|| finding.fix.clone())
}

/// Each where it says, as it stands. Then the controllers that the lab imitates catch up.
pub fn run_commands(lab: &mut Lab, finding: &Finding) -> Result<()> {
    for command in &finding.commands {
        ensure!(finding.fix.contains(&command.run), "{} is not in the printed fix", command.run);
        // The lab's nodes are namespaces, which cannot change these limits.
        if ["conntrack-full", "neighbour-table-full"].contains(&finding.cause.as_str()) {
            guest()?;
            output(Command::new("sh").args(["-ec", &command.run]))?;
            continue;
        }
        let node = command
            .node
            .as_ref()
            .map(|name| NODES.into_iter().find(|&node| lab.name(node) == *name).context("no such node"))
            .transpose()?;
        let netns = node.map_or(lab.netns("client"), |node| lab.node(node));
        output(
            netns
                .command("sh")
                .args(["-ec", &command.run])
                .env("KUBECONFIG", lab.kubeconfig())
                .env("PATH", lab.path_on(&netns)?)
                .env("HOME", &lab.master.directory),
        )?;
    }
    lab.sync_policies()?;
    lab.restart_deleted_agents()?;
    lab.restart_deleted_proxies()
}
