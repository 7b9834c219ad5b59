//! For `cargo xtask vm`, on kernels other than this machine's.

use std::{net::TcpStream, thread::sleep, time::Duration};

use anyhow::{Context as _, Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run, contains},
    lab::Lab,
    scenarios::{founding_a, founding_b},
    system::{Netns, built, guest},
    traffic::during,
    watch::Watch,
};
use serde_json::Value;

use crate::{Test, bystanders, endings, kernel, test};

pub const TESTS: &[Test] = &[
    test("a_has_hops_from_kprobes", a).shaped(founding_a::SCENARIO.shape),
    test("b_has_hops_from_kprobes", b),
    test("both_ways_over_tcp_and_udp", |lab| kernel::tcp(lab).and_then(|()| kernel::udp(lab))),
    test("large_packets", kernel::large_packets),
    test("nothing_is_left", endings::nothing_is_left),
    test("killed", endings::killed),
    test("nothing_is_lost", |lab| bystanders::nothing_is_lost(lab, 4)),
    test("a_reset_from_a_firewall_makes_no_kernel_warning", reset),
    test("a_watch_has_its_tracepoints", watch),
    test("doctor_agrees_with_the_manual", doctor),
];

/// The verifier follows only the code that a watch's target turns on, so each kind of target is tried.
fn watch(lab: &mut Lab) -> Result<()> {
    for target in ["svc jira", ""] {
        let answer = Watch::start(&mut lab.nettrace(&lab.node(0), &format!("watch {target}"))?)?.stop()?;
        ensure!(answer.note("hook-unavailable").is_err(), "watch {target}: {}", answer.digest());
    }
    Ok(())
}

fn from_kprobes(answer: &Answer, from: &str, node: &str) -> Result<Vec<String>> {
    let hops = answer
        .probe(from, "cluster-ip")?
        .hops
        .iter()
        .filter(|hop| hop["node"] == node && hop["seen_by"][0] == "kprobe");
    Ok(hops
        .map(|hop| {
            format!(
                "{} {}",
                hop["kind"].as_str().unwrap_or_default(),
                hop["detail"].as_str().unwrap_or_default()
            )
        })
        .collect())
}

fn a(lab: &mut Lab) -> Result<()> {
    (founding_a::SCENARIO.break_it)(lab)?;
    let answer = lab.trace("svc jira --kprobes always")?;
    answer.only("firewall")?;
    contains(
        &from_kprobes(&answer, "node/nuc1", "nuc1")?.join("\n"),
        &["netfilter output", "dnat -> 192.168.124.202", "snat from", "conntrack"],
    )?;
    let far = from_kprobes(&answer, "node/nuc1", "nuc3")?;
    ensure!(far.ends_with(&["forward ".to_owned(), "netfilter forward".to_owned()]), "{far:?}");
    Ok(())
}

fn b(lab: &mut Lab) -> Result<()> {
    let arguments = (founding_b::SCENARIO.break_it)(lab)?.arguments(lab);
    let answer = lab.trace(&format!("{arguments} -v"))?;
    answer.only("stale-service-rules")?;
    contains(
        &from_kprobes(&answer, "node/nuc2", "nuc2")?.join("\n"),
        &["dnat -> 10.10.0.88:6443", "neighbour-wait", "neighbour-failed"],
    )
}

fn reset(lab: &mut Lab) -> Result<()> {
    lab.node(2).sh("iptables-nft -I FORWARD -p tcp -j REJECT --reject-with tcp-reset")?;
    lab.trace("svc jira")?.only("firewall")?;
    let warnings = std::fs::read_to_string("/proc/sys/kernel/tainted")?.trim().parse::<u64>()? & 1 << 9;
    ensure!(warnings == 0, "{}", lab.node(2).sh("dmesg | grep WARNING")?);
    Ok(())
}

/// The manual's table has a row for each guest, and a column for each of these checks.
fn doctor(lab: &mut Lab) -> Result<()> {
    let cells = |start: &str| {
        let row = include_str!("../../docs/compatibility.md").lines().find(|line| line.starts_with(start));
        row.map(|row| row.split('|').map(str::trim).collect::<Vec<_>>())
            .with_context(|| format!("no row {start}"))
    };
    let (names, claims) = (cells("| Kernel or data path")?, cells(&format!("| `{}`", guest()?))?);
    let report: Value =
        serde_json::from_str(&Run::of(&mut lab.nettrace(&lab.node(0), "doctor -o json")?)?.stdout)?;
    let checks = report["nodes"][0]["checks"].as_array().context("no checks")?;
    for name in
        ["tracepoints", "drop reasons", "kprobes", "TC programs", "rule trace", "UDP delivery", "connections"]
    {
        let column = names.iter().position(|each| each.eq_ignore_ascii_case(name)).context(name)?;
        let check = checks.iter().find(|check| check["name"] == name).context(name)?;
        ensure!(
            check["status"] == if claims[column] == "yes" { "ok" } else { "missing" },
            "the manual says {}: {check}",
            claims[column]
        );
    }
    Ok(())
}

/// Needs no cluster, so it is quick on any kernel.
pub fn every_program_loads_and_sees() -> Result<()> {
    let (near, far) = (Netns::create("near".to_owned())?, Netns::create("far".to_owned())?);
    near.sh("ip link add eth0 up type veth peer name eth0 netns far; ip addr add 10.0.0.1/24 dev eth0; ip \
             link set lo up")?;
    far.sh("ip addr add 10.0.0.2/24 dev eth0; ip link set eth0 up")?;
    let nettrace = |arguments: &str| {
        let mut command = near.command(built("nettrace")?);
        command.args(arguments.split(' ')).args(["--timeout=200", "--setup-timeout=600"]);
        anyhow::Ok(command)
    };

    // With the log on, the verifier has more to check. doctor uses the cgroup program only without kprobes.
    let runs =
        [("", "", "kprobe"), ("", "--debug", "kprobe"), ("/sys/bus/event_source", "--debug", "cgroup")];
    for (hidden, flags, last_hook) in runs {
        let script = format!(
            "[ -z '{hidden}' ] || mount -t tmpfs empty {hidden}; '{}' doctor -o json --setup-timeout=600 \
             {flags}",
            built("nettrace")?.display()
        );
        let doctor = Run::of(near.command("unshare").args(["--mount", "sh", "-ec", &script]))?;
        let report: Value = serde_json::from_str(&doctor.stdout).context(doctor.stderr)?;
        let attachments = report["nodes"][0]["attachments"].as_array().with_context(|| report.to_string())?;
        for hook in ["tracepoint", "tc", last_hook] {
            let programs: Vec<&Value> = attachments.iter().filter(|each| each["hook"] == hook).collect();
            ensure!(
                !programs.is_empty() && programs.iter().all(|each| each["failure"].is_null()),
                "{hook}: {report:#}"
            );
        }
    }

    let via = "--via=nsenter\t--net=/run/netns/{node} --nodes=near,far --from=node/near";
    let refused = Answer::of(&mut nettrace(&format!("addr 10.0.0.2:80 {via} --kprobes=always"))?)?;
    ensure!(refused.only("not-listening")?.nodes == ["far"], "{}", refused.digest());
    ensure!(
        ["tracepoint", "tc", "kprobe"]
            .iter()
            .all(|hook| refused.hops().any(|hop| hop["seen_by"].to_string().contains(hook))),
        "{:#?}",
        refused.probes
    );
    let call = || {
        drop(near.run(|| Ok(TcpStream::connect("10.0.0.2:80")?)));
        sleep(Duration::from_millis(100));
    };
    let watched = during(call, || Answer::of(&mut nettrace("watch addr 10.0.0.2:80 --duration=2s")?))?;
    ensure!(watched.states() == ["10.0.0.2:80 refused"], "{}", watched.digest());
    Answer::of(&mut nettrace("addr 10.0.0.3:80")?)?.only("neighbour-unreachable")?;
    far.sh("nft 'table ip wall { chain in { type filter hook input priority 0; policy drop; }; }'")?;
    Answer::of(&mut nettrace(&format!("addr 10.0.0.2:80 {via}"))?)?.only("firewall")?;
    Ok(())
}
