//! Runs each `nettrace` command that the README and the manual show.

use anyhow::{Result, ensure};
use itertools::Itertools as _;
use nettrace_lab::{answer::Run, lab::Lab, system::built};

use crate::{Test, programs, test};

pub const TESTS: &[Test] = &[test("every_command_runs", every_command).with_dns()];

const PAGES: [&str; 11] = [
    include_str!("../../README.md"),
    include_str!("../../docs/app.md"),
    include_str!("../../docs/check.md"),
    include_str!("../../docs/compatibility.md"),
    include_str!("../../docs/deployment.md"),
    include_str!("../../docs/dns.md"),
    include_str!("../../docs/follow.md"),
    include_str!("../../docs/loss.md"),
    include_str!("../../docs/requests.md"),
    include_str!("../../docs/usage.md"),
    include_str!("../../docs/watch.md"),
];

/// ssh, Vagrant and Docker are stood in for by scripts that enter the node. The lab has no kubelet, so
/// `--launch` is left to the tests in `cluster`, and goes through that ssh here.
fn every_command(lab: &mut Lab) -> Result<()> {
    lab.serve_kubelets()?;
    lab.add_working_ingress()?;
    let enter = |words: usize, node: usize| {
        format!("node=${node}; shift {words}; exec {} \"$@\"", lab.via().replace("{node}", "$node"))
    };
    let nettrace = format!("exec {} \"$@\"", built("nettrace")?.display());
    let scripts = [
        ("ssh", enter(1, 1)),
        ("vagrant", enter(3, 2)),
        ("docker", enter(3, 3)),
        ("sudo", "exec \"$@\"".to_owned()),
        ("nettrace", nettrace),
    ];
    let directory =
        programs(lab, "manual", &scripts.each_ref().map(|(name, script)| (*name, script.as_str())))?;

    let lines = PAGES.iter().flat_map(|page| page.split("```").skip(1).step_by(2)).flat_map(str::lines);
    let commands =
        lines.map(|line| line.split(" #").next().unwrap_or_default().trim().replace("~/.cargo/bin/", ""));
    let commands = commands
        .filter(|line| line.trim_start_matches("sudo ").starts_with("nettrace "))
        .unique()
        .collect_vec();
    ensure!(commands.len() > 10, "only these were found: {commands:?}");
    for command in commands {
        let mut line = command
            .replace("--launch", "--via 'ssh {node} sudo'")
            .replace("--duration 30s", "")
            .replace("apply", "apply --dry-run=client");
        let waits_for_traffic =
            ["app", "watch", "follow"].iter().any(|name| line.contains(&format!("nettrace {name}")));
        if waits_for_traffic {
            line += " --duration 0.3s";
        }
        let mut shell = lab.command_on(&lab.node(0), "bash");
        shell
            .args(["-o", "pipefail", "-c", &line])
            .current_dir(&directory)
            .env("KUBECONFIG", lab.kubeconfig())
            .env("HOME", &directory);
        let run = Run::of(shell.env("PATH", format!("{}:{}", directory.display(), std::env::var("PATH")?)))?;
        let expected = if waits_for_traffic { 3 } else { 0 };
        ensure!(
            run.status == Some(expected) && !run.stdout.contains("blind spot"),
            "{command} ended with {:?}:\n{}{}",
            run.status,
            run.stdout,
            run.stderr
        );
    }
    Ok(())
}
