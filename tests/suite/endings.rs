//! However a trace ends, and whenever, the nodes are as before.

use std::{
    fs,
    os::unix::process::CommandExt as _,
    process::{Child, Command, Stdio},
};

use anyhow::{Context as _, Result, ensure};
use itertools::iproduct;
use nettrace_lab::{
    answer::{Run, contains},
    client::Client,
    lab::{Lab, NODES},
    meddling::{Held, Stage},
    system::{built, eventually},
    world::Mode,
};
use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::Pid,
};

use crate::{Test, test};

pub const TESTS: &[Test] = &[
    test("nothing_is_left_after_a_trace_or_ctrl_c", nothing_is_left),
    test("nothing_is_left_after_any_signal_at_any_stage", signals),
    test("nothing_is_left_after_a_closed_pipe", closed_pipe),
    test("agents_leave_when_their_connection_goes_silent", silent_connection),
    test("what_a_killed_run_leaves_is_harmless_and_is_removed", killed),
    test("a_healthy_trace_changes_no_ruleset", healthy_trace).shaped(|world| world.mode = Mode::Nftables),
    test("only_the_node_that_drops_gets_a_table", dropping_node),
];

const WITH_TABLE: &str = "-v --kprobes never";

/// Puts both rule engines to use, and returns a target with an unanswered ARP to wait for. Its trace adds the tracing
/// table from the start.
fn prepare_slow_trace(lab: &Lab) -> Result<String> {
    NODES.iter().try_for_each(|&node| {
        lab.node(node).sh("iptables-legacy -A INPUT -p tcp --dport 23 -j DROP").map(drop)
    })?;
    Ok(format!("addr {}:80 {WITH_TABLE}", lab.world.on_lan(77)))
}

/// Starts that trace and holds it still once its probe is out, so that a slow machine cannot finish it unseen.
fn start_and_hold(lab: &Lab, command: &mut Command) -> Result<(Child, Pid)> {
    lab.node(0).sh("ip neigh flush all")?;
    let child = command.process_group(0).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    eventually("the probe is out", || {
        let waiting = lab.node(0).run(|| Ok(fs::read_to_string("/proc/thread-self/net/arp")?))?;
        contains(&waiting, &[lab.world.on_lan(77).to_string()])
    })?;
    let group = Pid::from_raw(child.id().cast_signed());
    killpg(group, Signal::SIGSTOP)?;
    Ok((child, group))
}

pub fn killed(lab: &mut Lab) -> Result<()> {
    let slow = prepare_slow_trace(lab)?;
    let before = lab.footprint()?;
    let cleanup = || Run::of(&mut lab.nettrace_everywhere("cleanup")?);
    for by_cleanup in [true, false] {
        let (mut child, group) = start_and_hold(lab, &mut lab.nettrace(&lab.node(0), &slow)?)?;
        let (during, early) = (lab.footprint(), cleanup());
        let after = lab.footprint();
        killpg(group, Signal::SIGKILL)?;
        child.wait()?;
        ensure!(
            during? == after? && !early?.stdout.contains("Removed"),
            "cleanup took from a trace that was running"
        );

        ensure!(lab.footprint()? != before, "a killed run left nothing to test with");
        Client::new(&lab.netns("client"), lab.node_port(0)).check()?;
        if by_cleanup {
            let run = cleanup()?;
            ensure!(run.status == Some(0), "{}{}", run.stdout, run.stderr);
            contains(&run.stdout, &["Removed", "nf_log.2", "nuc2: nothing was left"])?;
        } else {
            lab.trace("svc jira")?.is("healthy")?;
        }
        ensure!(lab.footprint()? == before, "this stays:\n{}", lab.footprint()?);
    }
    Ok(())
}

pub fn nothing_is_left(lab: &mut Lab) -> Result<()> {
    let slow = prepare_slow_trace(lab)?;
    let before = lab.footprint()?;
    lab.trace("svc jira")?.is("healthy")?;
    ensure!(lab.footprint()? == before, "a trace left:\n{}", lab.footprint()?);

    for (mut command, signal) in [
        (lab.nettrace_everywhere(&slow)?, Signal::SIGINT),
        (lab.nettrace(&lab.node(0), &slow)?, Signal::SIGINT),
        (lab.nettrace(&lab.node(0), &slow)?, Signal::SIGTERM),
    ] {
        let (child, group) = start_and_hold(lab, &mut command)?;
        let during = lab.footprint();
        [signal, Signal::SIGCONT].into_iter().try_for_each(|signal| killpg(group, signal))?;
        ensure!(during? != before, "the footprint misses what an agent adds");
        let output = child.wait_with_output()?;
        ensure!(output.status.code() == Some(2) && output.stdout.is_empty(), "{output:?}");
        ensure!(lab.footprint()? == before, "{signal} left:\n{}", lab.footprint()?);
    }
    Ok(())
}

fn signals(lab: &mut Lab) -> Result<()> {
    prepare_slow_trace(lab)?;
    let before = lab.footprint()?;
    let stages = [Stage::Greeting, Stage::Attaching, Stage::Probing, Stage::Reading, Stage::Leaving];
    let endings =
        [(Signal::SIGINT, true), (Signal::SIGHUP, true), (Signal::SIGKILL, false), (Signal::SIGKILL, true)];
    for (stage, (signal, reaches_agents)) in iproduct!(stages, endings) {
        let held = lab.hold(&format!("svc jira --timeout 1m {WITH_TABLE}"), stage)?;
        let programs = lab.agents_programs()?;
        ensure!(
            programs.is_empty() == matches!(stage, Stage::Greeting | Stage::Attaching),
            "at {stage:?}: {programs:?}"
        );
        // So that it strikes while the agents are at work on that request.
        held.release()?;
        std::thread::sleep(std::time::Duration::from_millis(30));
        // It may have ended by then.
        let _ = if reaches_agents { killpg(held.id(), signal) } else { kill(held.id(), signal) };
        let group = held.id();
        held.finish()?;
        if reaches_agents && signal == Signal::SIGKILL {
            // Cleanup leaves alone what a living agent holds.
            eventually("the agents are gone", || killpg(group, None).err().context("one still runs"))?;
            Run::of(&mut lab.nettrace_everywhere("cleanup")?)?;
        }
        lab.await_footprint(&before).with_context(|| format!("after {signal} at {stage:?}"))?;
        eventually("the programs are unloaded", || {
            let mut loaded = aya::programs::loaded_programs().flatten();
            ensure!(
                !loaded.any(|program| programs.contains(&program.id())),
                "some stay after {signal} at {stage:?}"
            );
            Ok(())
        })?;
    }
    Ok(())
}

fn closed_pipe(lab: &mut Lab) -> Result<()> {
    prepare_slow_trace(lab)?;
    let before = lab.footprint()?;
    let status = lab.master.directory.join("status");
    for (arguments, reader, expected) in [
        ("svc jira", "true", "0"),
        ("svc jira --debug -v --kprobes never", "true", "0"),
        ("watch svc jira -o jsonl", "head -n 1", "3"),
    ] {
        let line = format!(
            "{{ {} {arguments} 2>&1; echo $? >{}; }} | {reader}",
            built("nettrace")?.display(),
            status.display()
        );
        Run::of(lab.node(0).command("sh").args(["-c", &line]).env("KUBECONFIG", lab.kubeconfig()))?;
        let ended = fs::read_to_string(&status)?;
        ensure!(ended.trim() == expected, "{arguments} ended with {ended}");
        ensure!(lab.footprint()? == before, "{arguments} left:\n{}", lab.footprint()?);
    }
    Ok(())
}

/// As when an SSH connection is lost: the stream stays open, and nothing reads or writes it.
fn silent_connection(lab: &mut Lab) -> Result<()> {
    prepare_slow_trace(lab)?;
    let before = lab.footprint()?;
    let stop = |stage: Stage| -> Result<Held> {
        let held = lab.hold(&format!("svc jira --timeout 8s --setup-timeout 5s {WITH_TABLE}"), stage)?;
        kill(held.id(), Signal::SIGSTOP)?;
        Ok(held)
    };
    let stopped = [stop(Stage::Attaching)?, stop(Stage::Flushing)?];
    ensure!(lab.footprint()? != before, "the agents have left early");
    std::thread::sleep(std::time::Duration::from_secs(20));
    let left = lab.await_footprint(&before);
    for held in stopped {
        killpg(held.id(), Signal::SIGKILL)?;
        held.finish()?;
    }
    left
}

/// The nodes on which `nft monitor` sees a tracing table come while `act` runs.
fn nodes_given_a_table(lab: &Lab, act: impl FnOnce() -> Result<()>) -> Result<Vec<usize>> {
    let log = |node: usize| lab.master.directory.join(format!("monitor-{node}"));
    // Once a monitor has shown this table, it is listening, and has shown all earlier changes.
    let catch_up = |table: &str| {
        NODES.into_iter().try_for_each(|node| {
            eventually("nft monitor has caught up", || {
                lab.node(node).sh(&format!("nft add table ip {table}; nft delete table ip {table}"))?;
                contains(&fs::read_to_string(log(node))?, &[table])
            })
        })
    };
    let mut monitors = Vec::new();
    for node in NODES {
        let mut command = lab.node(node).command("stdbuf");
        monitors.push(
            command.args(["-oL", "nft", "monitor", "tables"]).stdout(fs::File::create(log(node))?).spawn()?,
        );
    }
    let acted = catch_up("before").and_then(|()| act()).and_then(|()| catch_up("after"));
    for mut monitor in monitors {
        monitor.kill()?;
        monitor.wait()?;
    }
    acted?;
    let has_table = |&node: &usize| fs::read_to_string(log(node)).is_ok_and(|log| log.contains("nettrace-"));
    Ok(NODES.into_iter().filter(has_table).collect())
}

fn healthy_trace(lab: &mut Lab) -> Result<()> {
    prepare_slow_trace(lab)?;
    let [address, endpoint] = [lab.cluster_ip(), lab.endpoint(&lab.backend())].map(|to| format!("addr {to}"));
    let nodes = nodes_given_a_table(lab, || {
        for arguments in ["svc jira", "svc jira --count 20", &endpoint, &address, "check"] {
            lab.trace(arguments)?.is("healthy").context(arguments.to_owned())?;
        }
        lab.watch("svc jira")?.stop()?.blames_nothing()
    })?;
    ensure!(nodes.is_empty(), "nodes {nodes:?} got a table");

    let held = lab.hold("svc jira --timeout 1m", Stage::Flushing)?;
    let settings = lab.node(2).sh("cat /proc/sys/net/netfilter/nf_log/2");
    let restored = lab.node(2).sh("{ echo flush ruleset; nft list ruleset; } | nft --check --file -");
    held.finish()?;
    ensure!(!settings?.contains("nfnetlink_log"), "the trace has changed nf_log");
    restored.map(drop)
}

fn dropping_node(lab: &mut Lab) -> Result<()> {
    for iptables in ["iptables-nft", "iptables-legacy"] {
        lab.node(2).sh(&format!("{iptables} -I FORWARD -p tcp --dport 8082 -j DROP"))?;
        let nodes = nodes_given_a_table(lab, || {
            contains(&lab.trace("svc jira")?.only("firewall")?.text(), &[iptables, "--dport 8082 -j DROP"])
        })?;
        ensure!(nodes == [2], "nodes {nodes:?} got a table");
        lab.node(2).sh(&format!("{iptables} -D FORWARD 1"))?;
    }
    Ok(())
}
