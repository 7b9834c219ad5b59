//! Agents that are missing or misbehave.

use std::{fs, time::Instant};

use anyhow::{Context as _, Result, ensure};
use itertools::iproduct;
use nettrace_lab::{
    answer::{Answer, Run, contains},
    lab::Lab,
    meddling::Stage,
    scenarios::founding_b,
    system::{built, eventually, patience},
};

use crate::{Test, programs, test};

pub const TESTS: &[Test] = &[
    test("an_agent_that_cannot_start_is_a_named_blind_spot", blind_spots),
    test("one_node_says_where_the_packet_went_and_how_to_follow_it", one_node),
    test("one_that_hangs_costs_only_its_own_part", hanging),
    test("one_that_dies_or_sends_rubbish_costs_only_its_own_part", rubbish),
    test("a_firewall_tool_that_hangs_goes_with_its_agent", hanging_tool),
    test("those_that_left_during_ctrl_z_are_said_to_have", suspended),
    test("lost_events_are_counted_and_never_read_as_lost_packets", lost_events),
    test("a_drop_that_the_kernel_does_not_report_is_seen_on_a_second_try", unreported_drop),
    test("without_the_rule_trace_the_firewall_is_still_found", no_rule_trace),
];

fn blind_spots(lab: &mut Lab) -> Result<()> {
    let failures = [
        ("echo no such host >&2; exit 255", "exit status: 255: no such host"),
        ("exec yes", "not part of nettrace's protocol"),
        (r#"echo '{"protocol":99,"version":"9.0.0"}'; exec sleep 60"#, "version 9.0.0"),
        (
            "exec sleep 60",
            "within --setup-timeout: --via started no agent. It cannot answer a password prompt",
        ),
        ("echo sudo: a password is required >&2; exit 1", "sudo NOPASSWD"),
        (r#"exec script -qec "$*" /dev/null"#, "Leave -t out"),
        (
            "printf 'Authorised use only'; node=nuc1",
            "--via led to nuc1, whose addresses are not the Node's (10.10.0.12)",
        ),
        ("node=client", "--via led to a machine that has 10.10.0.200"),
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
            .is("inconclusive")?;
        contains(&answer.note("inconclusive")?.summary, &["the clients on nuc2 were not tested"])?;
        contains(&answer.note("blind-spot")?.summary, &["nuc2 is a blind spot", words])?;
        ensure!(
            answer.probe("node/nuc1", "cluster-ip")?.outcome == "ok"
                && answer.probe("node/nuc2", "cluster-ip").is_err()
        );
    }
    Run::of(&mut lab.nettrace(&lab.netns("client"), "svc jira --via 'no-such-program {node}'")?)?
        .refused(&["no agent could be started", "cannot run no-such-program"])
}

/// With a firewall on nuc3, which the other two agents must still find and name.
fn misbehaving(lab: &Lab, stage: Stage, deed: &str) -> Result<Answer> {
    let (mut command, _) =
        lab.meddled("svc jira", stage, &format!("if [ $node = nuc2 ]; then {deed}; fi"))?;
    let start = Instant::now();
    let answer = Answer::of(&mut command).with_context(|| format!("{deed} at {stage:?}"))?;
    // The default --timeout, and some for starting the agents. A hang lasts for ever.
    ensure!(start.elapsed() < patience(10.0 + 5.0), "{deed} at {stage:?} took {:?}", start.elapsed());
    let finding = answer.only("firewall").with_context(|| format!("{deed} at {stage:?}"))?;
    contains(&finding.text(), &["On nuc3", "chain FORWARD: -j DROP"])?;
    Ok(answer)
}

fn hanging(lab: &mut Lab) -> Result<()> {
    const HANG: &str = "cat >/dev/null; exit";
    let (mut healthy, _) =
        lab.meddled("svc jira", Stage::Probing, &format!("if [ $node = nuc2 ]; then {HANG}; fi"))?;
    contains(
        &Answer::of(&mut healthy)?.is("inconclusive")?.note("inconclusive")?.summary,
        &["nuc2 stopped answering"],
    )?;

    lab.node(2).sh("iptables-nft -I FORWARD -j DROP")?;
    let before = lab.footprint()?;
    for stage in [Stage::Probing, Stage::Flushing, Stage::Reading] {
        contains(&misbehaving(lab, stage, HANG)?.note("blind-spot")?.summary, &["nuc2", "--timeout"])?;
    }
    misbehaving(lab, Stage::Leaving, HANG)?;
    lab.await_footprint(&before)
}

fn rubbish(lab: &mut Lab) -> Result<()> {
    lab.node(2).sh("iptables-nft -I FORWARD -j DROP")?;
    let before = lab.footprint()?;
    let deeds = [
        (r#"kill -KILL "$(cat "$here/$node")"; exit"#, "ended"),
        (r"printf '\033[2J\377\n' >&3", r"\u{1b}[2J"),
        // A line's end from the agent would cut this one short.
        (r#"kill -KILL "$(cat "$here/$node")"; head -c 40M /dev/zero >&3; exit"#, "32 MiB"),
        (r#"yes '{"flushed":{"lost":0}}' >&3"#, "what it was not asked"),
    ];
    for (stage, (deed, words)) in iproduct!([Stage::Attaching, Stage::Flushing], deeds) {
        contains(&misbehaving(lab, stage, deed)?.note("blind-spot")?.summary, &["nuc2", words])?;
    }
    // With time enough that the limit on reports ends it, however busy this machine is.
    // Each write is of whole lines and fits a pipe's atomic size, so the agent's own lines cannot split one.
    let flood =
        r#"if [ $node = nuc2 ]; then yes '{"log":""}' | dd bs=4092 iflag=fullblock status=none >&3; fi"#;
    for stage in [Stage::Attaching, Stage::Flushing] {
        let answer =
            Answer::of(&mut lab.meddled("svc jira --timeout 2m --setup-timeout 2m", stage, flood)?.0)?;
        contains(&answer.only("firewall")?.text(), &["On nuc3", "chain FORWARD: -j DROP"])?;
        contains(&answer.note("blind-spot")?.summary, &["nuc2", "sent more than 500000 reports"])?;
    }
    lab.await_footprint(&before)
}

fn suspended(lab: &mut Lab) -> Result<()> {
    let deed = "if [ $node = nuc2 ]; then kill -STOP \"$(cat \"$here/collector\")\"; sleep 4; kill -CONT \
                \"$(cat \"$here/collector\")\"; cat >/dev/null; exit; fi";
    let (mut command, directory) = lab.meddled("svc jira --timeout 3s -o json", Stage::Probing, deed)?;
    let child = command.stdout(std::process::Stdio::piped()).spawn()?;
    fs::write(directory.join("collector"), child.id().to_string())?;
    let answer = Answer::from_run(&Run::from_output(child.wait_with_output()?)?)?.is("inconclusive")?;
    contains(&answer.note("blind-spot")?.summary, &["suspended, as by Ctrl-Z"])
}

fn hanging_tool(lab: &mut Lab) -> Result<()> {
    let tools = programs(lab, "hanging", &[("iptables", "exec sleep 600")])?;
    let before = lab.footprint()?;
    let mut command = lab.nettrace(&lab.node(0), "svc jira --setup-timeout 3s")?;
    command.env("PATH", format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", tools.display()));
    Run::of(&mut command)?.refused(&["nuc1: its agent was not ready within --setup-timeout"])?;
    eventually("the tool is gone", || lab.node(0).sh("! pgrep --ns $$ --nslist net --exact sleep"))?;
    lab.await_footprint(&before)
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

fn lost_events(lab: &mut Lab) -> Result<()> {
    // One processor, so that nothing drains a tiny buffer while the kernel fills it.
    let mut squeezed = lab.netns("client").command("taskset");
    squeezed.arg("1").arg(built("nettrace")?).args(["svc", "jira", "--buffer", "4", "--via", &lab.via()]);
    let answer = Answer::of(squeezed.env("KUBECONFIG", lab.kubeconfig()))?.is("healthy")?;
    ensure!(answer.lost_events > 0, "no events were lost");
    contains(&answer.note("lost-events")?.summary, &["--buffer"])?;

    // Which events a full buffer loses is chance. Here it is all of those on the node that drops.
    lab.node(2).sh("iptables-nft -I FORWARD -j DROP")?;
    let answer =
        lab.trace_edited("svc jira", "nuc3", r#"/^\{"seen"/d; s/"lost":0/"lost":99/"#)?.is("inconclusive")?;
    contains(&answer.note("lost-events")?.summary, &["nuc3", "99"])
}

/// The kernel gives up on ARP in an interrupt, where it may skip a tracing program.
fn unreported_drop(lab: &mut Lab) -> Result<()> {
    let fault = (founding_b::SCENARIO.break_it)(lab)?;
    let first_round_only = r#"0,/^\{"flushed"/{/"drop"|"leg":"error"/d}"#;
    let answer = lab.trace_edited(&fault.arguments(lab), "nuc2", first_round_only)?;
    fault.check(&answer)?;
    let probe = answer.probe("node/nuc2", "cluster-ip")?;
    ensure!(probe.outcome == "dropped", "{probe:#?}");
    Ok(())
}

fn no_rule_trace(lab: &mut Lab) -> Result<()> {
    lab.node(2).sh("iptables-nft -I FORWARD -j DROP")?;
    let answer = lab.trace("svc jira --no-rule-trace")?;
    let finding = answer.only("firewall")?;
    ensure!(finding.basis == "inferred", "{}", answer.digest());
    contains(&finding.summary, &["On nuc3", "could not be named: --no-rule-trace"])
}
