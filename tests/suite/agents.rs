//! Agents that are missing or misbehave, and what a trace leaves behind.

use std::{
    fs,
    os::unix::process::CommandExt as _,
    process::{Child, Command, Stdio},
};

use anyhow::{Context as _, Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run, contains},
    client::Client,
    lab::{Lab, NODES},
    system::{built, eventually},
};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};

use crate::{Test, test};

pub const TESTS: &[Test] = &[
    test("an_agent_that_cannot_start_is_a_named_blind_spot", blind_spots),
    test("one_node_says_where_the_packet_went_and_how_to_follow_it", one_node),
    test("nothing_is_left_after_a_trace_or_ctrl_c", nothing_is_left),
    test("what_a_killed_run_leaves_is_harmless_and_is_removed", killed),
    test("lost_events_are_counted_and_never_read_as_lost_packets", lost_events),
    test("without_the_rule_trace_the_firewall_is_still_found", no_rule_trace),
];

fn blind_spots(lab: &mut Lab) -> Result<()> {
    let failures = [
        ("echo no such host >&2; exit 255", "exit status: 255: no such host"),
        ("exec yes", "not part of nettrace's protocol"),
        (r#"echo '{"protocol":99,"version":"9.0.0"}'; exec sleep 60"#, "version 9.0.0"),
        ("exec sleep 60", "within --setup-timeout"),
    ];
    let script = lab.master.directory.join("via");
    for (failure, words) in failures {
        fs::write(
            &script,
            format!(
                "node=$1; shift; if [ $node = nuc2 ]; then {failure}; fi; exec {} \"$@\"",
                lab.via().replace("{node}", "$node")
            ),
        )?;
        let mut command = lab.nettrace(&lab.netns("client"), "svc jira --setup-timeout 5s")?;
        let answer = Answer::of(command.args(["--via", &format!("sh {} {{node}}", script.display())]))?
            .is("healthy")?;
        contains(&answer.note("blind-spot")?.summary, &["nuc2 is a blind spot", words])?;
        ensure!(
            answer.probe("node/nuc1", "cluster-ip")?.outcome == "ok"
                && answer.probe("node/nuc2", "cluster-ip").is_err()
        );
    }
    Run::of(&mut lab.nettrace(&lab.netns("client"), "svc jira --via 'no-such-program {node}'")?)?
        .refused(&["no agent could be started", "cannot run no-such-program"])
}

fn one_node(lab: &mut Lab) -> Result<()> {
    lab.node(2).sh("iptables-nft -I FORWARD -j DROP")?;
    let answer = Answer::of(&mut lab.nettrace(&lab.node(0), "svc jira")?)?.is("inconclusive")?;
    let note = answer.note("inconclusive")?;
    contains(&note.summary, &["left nuc1 toward nuc3, which was not traced"])?;

    // The lab has no kubelets to launch pods on.
    let next = note.next.as_ref().context("no next step")?;
    contains(next, &["svc jira --launch --nodes nuc1,nuc3"])?;
    let next = next.replace("--launch", &format!("--via '{}'", lab.via()));
    let followed = Answer::of(
        &mut lab.nettrace(&lab.node(0), next.strip_prefix("nettrace ").context("not our command")?)?,
    )?;
    ensure!(
        followed.findings[0].cause == "firewall" && followed.findings[0].nodes == ["nuc3"],
        "{}",
        followed.digest()
    );
    Ok(())
}

/// All that an agent touches, and the agents themselves.
pub fn footprint(lab: &Lab) -> Result<String> {
    let script = format!(
        "nft --stateless list ruleset 2>/dev/null; tc qdisc; for device in {} {}; do tc filter show dev $device ingress; done
         cat /proc/sys/net/netfilter/nf_log/2 /proc/net/netfilter/nfnetlink_log /proc/net/ip_tables_names 2>/dev/null || true
         pgrep --ns $$ --nslist net --exact --count nettrace || true",
        lab.world.uplink, lab.world.tunnel
    );
    NODES.iter().map(|&node| lab.node(node).sh(&script)).collect()
}

/// Puts both rule engines to use, and returns a target with an unanswered ARP to wait for.
fn prepare_slow_trace(lab: &Lab) -> Result<String> {
    NODES.iter().try_for_each(|&node| {
        lab.node(node).sh("iptables-legacy -A INPUT -p tcp --dport 23 -j DROP").map(drop)
    })?;
    Ok(format!("addr {}:80", lab.world.on_lan(77)))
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
    let before = footprint(lab)?;
    let cleanup = || Run::of(&mut lab.nettrace_everywhere("cleanup")?);
    for by_cleanup in [true, false] {
        let (mut child, group) = start_and_hold(lab, &mut lab.nettrace(&lab.node(0), &slow)?)?;
        let (during, early) = (footprint(lab), cleanup());
        let after = footprint(lab);
        killpg(group, Signal::SIGKILL)?;
        child.wait()?;
        ensure!(
            during? == after? && !early?.stdout.contains("Removed"),
            "cleanup took from a trace that was running"
        );

        ensure!(footprint(lab)? != before, "a killed run left nothing to test with");
        Client::new(&lab.netns("client"), lab.node_port(0)).check()?;
        if by_cleanup {
            let run = cleanup()?;
            ensure!(run.status == Some(0), "{}{}", run.stdout, run.stderr);
            contains(&run.stdout, &["Removed", "nf_log.2", "nuc2: nothing was left"])?;
        } else {
            lab.trace("svc jira")?.is("healthy")?;
        }
        ensure!(footprint(lab)? == before, "this stays:\n{}", footprint(lab)?);
    }
    Ok(())
}

pub fn nothing_is_left(lab: &mut Lab) -> Result<()> {
    let slow = prepare_slow_trace(lab)?;
    let before = footprint(lab)?;
    lab.trace("svc jira")?.is("healthy")?;
    ensure!(footprint(lab)? == before, "a trace left:\n{}", footprint(lab)?);

    for (mut command, signal) in [
        (lab.nettrace_everywhere(&slow)?, Signal::SIGINT),
        (lab.nettrace(&lab.node(0), &slow)?, Signal::SIGINT),
        (lab.nettrace(&lab.node(0), &slow)?, Signal::SIGTERM),
    ] {
        let (child, group) = start_and_hold(lab, &mut command)?;
        let during = footprint(lab);
        [signal, Signal::SIGCONT].into_iter().try_for_each(|signal| killpg(group, signal))?;
        ensure!(during? != before, "the footprint misses what an agent adds");
        let output = child.wait_with_output()?;
        ensure!(output.status.code() == Some(2) && output.stdout.is_empty(), "{output:?}");
        ensure!(footprint(lab)? == before, "{signal} left:\n{}", footprint(lab)?);
    }
    Ok(())
}

fn lost_events(lab: &mut Lab) -> Result<()> {
    // One processor, so that nothing drains a tiny buffer while the kernel fills it.
    let squeezed = |lab: &Lab| {
        let mut command = lab.netns("client").command("taskset");
        command.args(["1"]).arg(built("nettrace")?).args([
            "svc",
            "jira",
            "--buffer",
            "4",
            "--via",
            &lab.via(),
        ]);
        Answer::of(command.env("KUBECONFIG", lab.kubeconfig()))
    };
    let answer = squeezed(lab)?.is("healthy")?;
    ensure!(answer.lost_events > 0, "no events were lost");
    contains(&answer.note("lost-events")?.summary, &["--buffer"])?;

    lab.node(2).sh("iptables-nft -I FORWARD -j DROP")?;
    let answer = squeezed(lab)?;
    ensure!(
        answer.verdict != "healthy" && answer.findings.iter().all(|finding| finding.cause == "firewall"),
        "{}",
        answer.digest()
    );
    Ok(())
}

fn no_rule_trace(lab: &mut Lab) -> Result<()> {
    lab.node(2).sh("iptables-nft -I FORWARD -j DROP")?;
    let answer = lab.trace("svc jira --no-rule-trace")?;
    let finding = answer.only("firewall")?;
    ensure!(finding.basis == "inferred", "{}", answer.digest());
    contains(&finding.summary, &["On nuc3", "could not be named: --no-rule-trace"])
}
