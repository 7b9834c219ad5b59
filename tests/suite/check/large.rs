//! The memory that `check` and `explain` take in a large cluster.

use std::{
    fs::{self, File},
    process::Command,
    time::Duration,
};

use anyhow::{Result, ensure};
use nettrace_lab::{
    answer::contains,
    lab::Lab,
    sandbox::with_large_lab,
    world::{Mode, World},
};

const MOST_MIB: u64 = 200;
/// The probes' hops fill it. With the policies repeated for each Service it would pass the limit of 1 GiB.
const MOST_RECORDED_MIB: u64 = 400;

pub fn stays_small() -> Result<()> {
    with_large_lab(World::jira(Mode::IptablesLegacy), |lab| {
        lab.add_crowd()?;
        // So that every Service has dropped probes too, with their rules, hops and findings.
        let client = lab.shell_pod(0).address;
        lab.node(2).sh(&format!("iptables-legacy -I FORWARD -s {client} -j DROP"))?;

        let directory = lab.master.directory.display();
        let file = format!("{directory}/large.ntr");
        let check = format!("check --timeout 20m --setup-timeout 2m --record {file}");
        let live = within_limit(lab, &check, lab.nettrace_everywhere(&check)?)?;
        let words = live.split_whitespace().collect::<Vec<_>>().join(" ");
        contains(&words, &["2002 Services,", "-j DROP", "has no endpoints"])?;
        ensure!(!words.contains("ran out of time"), "{live}");
        let recorded = fs::metadata(&file)?.len() >> 20;
        println!("the recording: {recorded} MiB");
        ensure!(recorded < MOST_RECORDED_MIB, "the recording has {recorded} MiB");

        let explain = |flags: &str| {
            let arguments = format!("explain {file} {flags}");
            within_limit(lab, &arguments, lab.nettrace(&lab.netns("client"), &arguments)?)
        };
        ensure!(explain(&format!("--html {directory}/large.html"))? == live, "explain differs from {live}");
        contains(&explain("-o json -v")?, &["wittlesouth/app-1999"])?;
        contains(&explain(&format!("-o junit --pcap {directory}/large.pcapng"))?, &["wittlesouth/app-1999"])
    })
}

/// Runs nettrace on the broken cluster, and returns what it printed.
fn within_limit(lab: &Lab, arguments: &str, mut command: Command) -> Result<String> {
    let printed = lab.master.directory.join("printed");
    let mut child = command.stdout(File::create(&printed)?).spawn()?;
    let mut peak = 0;
    while child.try_wait()?.is_none() {
        peak = peak.max(peak_mib(child.id()).unwrap_or(0));
        std::thread::sleep(Duration::from_millis(10));
    }
    println!("{arguments}: {peak} MiB");
    ensure!(child.wait()?.code() == Some(1), "{arguments} found no fault");
    ensure!((1..MOST_MIB).contains(&peak), "{arguments} took {peak} MiB");
    Ok(fs::read_to_string(printed)?)
}

/// The highest resident memory that the process has had. `None` once it has exited.
fn peak_mib(process: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim_end_matches("kB");
    Some(kib.trim().parse::<u64>().ok()? >> 10)
}
