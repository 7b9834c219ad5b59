//! A monitor as a process: how it ends, what it takes of the disk, and its metrics.

use std::{
    fs,
    net::SocketAddr,
    os::unix::fs::{MetadataExt as _, PermissionsExt as _},
    path::{Path, PathBuf},
    process::Command,
    thread::sleep,
    time::SystemTime,
};

use anyhow::{Context as _, Result, ensure};
use nettrace_lab::{
    answer::contains,
    lab::Lab,
    monitors::{Monitors, Past, seconds_apart},
    system::{eventually, output, patience},
    traffic::{Sender, during},
};
use nix::sys::signal::Signal;

use crate::{
    Test,
    history::{call, pass_a_rule},
    test,
};

pub const TESTS: &[Test] = &[
    test("a_kill_and_a_torn_write_cost_only_the_last_seconds", killed),
    test("a_full_disk_is_a_gap", full_disk),
    test("a_scan_leaves_room_for_the_rest", scan),
    test("metrics_count_by_cause", metrics),
    test("it_does_not_keep_a_deleted_pods_namespace", deleted_pod),
];

fn files(directory: &Path) -> Result<Vec<PathBuf>> {
    fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect()
}

fn killed(lab: &mut Lab) -> Result<()> {
    let mut monitors = Monitors::everywhere(lab, "")?;
    pass_a_rule(lab, 4)?;
    monitors.settle();
    monitors.stop(2, Signal::SIGKILL)?;
    let (killed, directory) = (SystemTime::now(), monitors.directory(lab, 2));
    for path in files(&directory)? {
        ensure!(path.metadata()?.permissions().mode() & 0o777 == 0o600, "others can read {}", path.display());
        if path.to_string_lossy().contains("journal-") {
            // The start of a gzip member.
            let whole = fs::read(&path)?;
            fs::write(&path, [&whole[..], &whole[..25]].concat())?;
        }
    }
    monitors.start(lab, 2, "")?;
    monitors.settle();
    let past = monitors.history(lab, "")?;
    ensure!(past.episode("firewall")?["ended_with"].is_object(), "{:#}", past.fields);
    let gap = past.only_gap()?;
    // An answer's times are whole seconds.
    ensure!(gap["node"] == "nuc3" && seconds_apart(&gap["from"], killed)? < 6.0, "{gap}");
    Ok(())
}

fn full_disk(lab: &mut Lab) -> Result<()> {
    let mut monitors = Monitors::of(lab);
    let directory = monitors.directory(lab, 2);
    fs::create_dir_all(&directory)?;
    output(Command::new("mount").args(["-t", "tmpfs", "-o", "size=1M", "disk"]).arg(&directory))?;
    let mut fill_and_free = || {
        monitors.start(lab, 2, "")?;
        pass_a_rule(lab, 4)?;
        monitors.settle();
        let filler = directory.join("filler");
        ensure!(fs::write(&filler, vec![0; 2 << 20]).is_err(), "the disk is not full");
        // What is left of the journal's last block goes to long rules.
        let rule = "iptables-nft -A INPUT -p tcp --dport 7 -m comment --comment $(openssl rand -hex 100)";
        lab.node(2).sh(&format!("for _ in $(seq 50); do {rule}; done"))?;
        eventually("a write fails", || contains(&monitors.said(2)?, &["No space left on device"]))?;
        fs::remove_file(filler)?;
        eventually("it writes again", || contains(&monitors.said(2)?, &["is written again"]))?;
        monitors.stop(2, Signal::SIGTERM)?;
        Past::of(&mut monitors.command(lab, "history --nodes nuc3 --since 5m")?)
    };
    let past = fill_and_free();
    let past = output(Command::new("umount").arg("--lazy").arg(&directory)).and(past)?;
    past.episode("firewall")?;
    // The first is the time before the monitor.
    ensure!(past.list("gaps").len() == 2, "{:#}", past.fields["gaps"]);
    Ok(())
}

fn scan(lab: &mut Lab) -> Result<()> {
    let monitors = Monitors::everywhere(lab, "--max-size 1M")?;
    pass_a_rule(lab, 4)?;
    lab.node(2).sh("iptables-nft -I FORWARD -p udp --dport 10000:65535 -j DROP")?;
    let (mut sender, server) = (Sender::new(&lab.shell_pod(1).netns, 0)?, lab.shell_pod(2).address);
    let scan = || {
        (0..50).for_each(|_| sender.send(SocketAddr::from((server, fastrand::u16(10_000..)))));
        sleep(patience(0.005));
    };
    during(scan, || {
        sleep(patience(10.0));
        Ok(())
    })?;
    monitors.settle();
    let blocks = files(&monitors.directory(lab, 2))?.into_iter().filter_map(|path| path.metadata().ok());
    let bytes: u64 = blocks.map(|file| 512 * file.blocks()).sum();
    ensure!(bytes <= 1 << 20, "it takes {bytes} bytes");
    let earlier = monitors.history(lab, "svc/jira")?;
    ensure!(earlier.episode("firewall")?["connections"] == 4, "{:#}", earlier.fields);
    let all = monitors.history(lab, "")?;
    let of_scan = all.answer.findings.iter().find(|finding| finding.text().contains("10000:65535"));
    of_scan.with_context(|| all.answer.digest())?;
    ensure!(all.list("findings").len() + all.list("unexplained").len() <= 6, "{:#}", all.fields);
    Ok(())
}

fn metrics(lab: &mut Lab) -> Result<()> {
    let monitors = Monitors::everywhere(lab, "--metrics 127.0.0.1:9469")?;
    ensure!(call(lab, 2) == 2, "calls fail");
    pass_a_rule(lab, 4)?;
    let has = |node: usize, lines: &[&str]| {
        eventually("it is counted", || {
            contains(&lab.node(node).sh("curl -sf 127.0.0.1:9469/metrics")?, lines)
        })
    };
    has(
        2,
        &[
            "nettrace_dropped_packets_total{cause=\"firewall\"",
            "nettrace_changes_total{area=\"firewall\"} 2\n",
        ],
    )?;
    has(
        0,
        &[
            "nettrace_connections_total{namespace=\"\",workload=\"\"} ",
            "nettrace_failed_connections_total{cause=\"timed-out\",namespace=\"\",workload=\"\"} 4\n",
        ],
    )?;
    drop(monitors);
    let _monitors = Monitors::everywhere(lab, "")?;
    let listening = lab.node(0).sh("ss -Htulnp")?;
    ensure!(!listening.contains("nettrace"), "it listens unasked: {listening}");
    Ok(())
}

/// The kernel removes a pod's port only once nothing holds its namespace.
fn deleted_pod(lab: &mut Lab) -> Result<()> {
    let pod = lab.add_pod("brief", 2, 60, "brief")?;
    let _monitors = Monitors::everywhere(lab, "")?;
    lab.stop(&pod.name);
    pod.netns.delete();
    eventually("its port is gone", || {
        ensure!(lab.node(2).sh(&format!("ip link show {}", pod.port)).is_err(), "it is still there");
        Ok(())
    })
}
