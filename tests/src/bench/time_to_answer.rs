//! How long an answer takes, on small and large clusters.

use std::{
    io::{BufRead as _, BufReader},
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context as _, Result};
use serde_json::json;

use super::{Target, baseline, installed, ratios, report};
use crate::{
    lab::{Lab, NODES},
    sandbox::with_large_lab,
    system::{built, eventually, guest},
    world::{Mode, World},
};

fn everywhere(lab: &Lab, arguments: &str) -> Result<Command> {
    Ok(installed(lab, &built("nettrace")?, arguments))
}

/// Until the line of the answer that holds `expected` is printed, and until the exit.
fn times(mut command: Command, expected: &str) -> Result<[f64; 2]> {
    let start = Instant::now();
    let mut process = command.stdout(Stdio::piped()).spawn()?;
    let (mut said, mut answered) = (String::new(), None);
    let mut output = BufReader::new(process.stdout.take().context("no output")?);
    while output.read_line(&mut said)? > 0 {
        answered = answered.or_else(|| said.contains(expected).then(|| start.elapsed()));
    }
    process.wait()?;
    let answered = answered.with_context(|| format!("expected {expected}, got {said}"))?;
    Ok([answered, start.elapsed()].map(|time| time.as_secs_f64()))
}

pub fn seconds(command: Command, expected: &str) -> Result<f64> {
    Ok(times(command, expected)?[0])
}

fn healthy(measure: &str, rounds: u16, command: impl Fn() -> Result<Command>) -> Result<Vec<f64>> {
    let times = (0..rounds).map(|_| seconds(command()?, "Healthy")).collect::<Result<Vec<f64>>>()?;
    report(measure, &times, " s", &Target::None);
    Ok(times)
}

/// The two take turns.
fn against_baseline(lab: &Lab, measure: &str, run: (&str, &str), rounds: u16) -> Result<()> {
    let ((arguments, expected), old) = (run, baseline()?);
    let round = |_| {
        Ok([times(everywhere(lab, arguments)?, expected)?, times(installed(lab, &old, arguments), expected)?])
    };
    let rounds = (0..rounds).map(round).collect::<Result<Vec<_>>>()?;
    for (index, until) in ["the answer", "the exit"].into_iter().enumerate() {
        let [now, before] =
            [0, 1].map(|release| rounds.iter().map(|each| each[release][index]).collect::<Vec<f64>>());
        report(&format!("{measure}, until {until}"), &now, " s", &Target::None);
        report("  against the baseline", &ratios(&now, &before), " times", &Target::None);
    }
    Ok(())
}

pub fn three_nodes(rounds: u16) -> Result<()> {
    with_large_lab(World::jira(Mode::IptablesNft), |lab| {
        against_baseline(lab, "Three nodes, healthy", ("svc jira", "Healthy"), rounds)?;
        if guest().is_ok() {
            healthy("The same with --kprobes always", rounds, || {
                everywhere(lab, "svc jira --kprobes always")
            })?;
        }
        lab.node(2).sh("iptables-nft -P FORWARD DROP")?;
        against_baseline(lab, "Three nodes, a firewall drop", ("svc jira", "[firewall]"), rounds)
    })
}

pub fn many_pods(rounds: u16) -> Result<()> {
    with_large_lab(World::jira(Mode::IptablesNft), |lab| {
        for host in (2..=251).filter(|host| ![10, 202].contains(host)) {
            lab.add_pod(&format!("idle-{host}"), 2, host, "idle")?;
        }
        healthy("250 pods on one of three nodes", rounds, || everywhere(lab, "svc jira")).map(drop)
    })
}

/// The proxies are stopped meanwhile, or they would write their rules again for each.
fn add_services(lab: &mut Lab, count: usize) -> Result<()> {
    const WRITERS: usize = 4;
    NODES.iter().try_for_each(|&node| lab.stop_proxy(node))?;
    let (lab, pods) = (&*lab, lab.backends().collect::<Vec<_>>());
    let add = |index: usize| {
        let pod = pods[index % pods.len()];
        lab.add_service_for(&format!("app-{index}"), lab.endpoint(pod), pod.node).map(drop)
    };
    std::thread::scope(|scope| {
        let writers: Vec<_> = (0..WRITERS)
            .map(|first| scope.spawn(move || (first..count).step_by(WRITERS).try_for_each(add)))
            .collect();
        writers.into_iter().try_for_each(|writer| writer.join().expect("no writer panics"))
    })
}

/// Its first sync writes all rules at once.
fn await_proxy(lab: &Lab, node: usize) -> Result<()> {
    let answers = || {
        eventually("kube-proxy has written its rules", || {
            crate::client::Client::new(&lab.node(node), lab.cluster_ip()).once().check()
        })
    };
    (0..20).find_map(|_| answers().ok()).map_or_else(answers, Ok)
}

pub fn many_services(rounds: u16) -> Result<()> {
    with_large_lab(World::jira(Mode::IptablesNft), |lab| {
        // Only one node gets a kube-proxy again, so the others would refuse a NodePort.
        lab.patch_service(&json!({"type": "ClusterIP", "ports": [{"port": lab.world.port}]}))?;
        add_services(lab, 10_000)?;
        let mut with_iptables = Vec::new();
        for mode in Mode::ALL {
            lab.world.mode = mode;
            lab.start_proxy(0)?;
            await_proxy(lab, 0)?;
            let measure = format!("10,000 Services in one node's rules, {}", mode.name());
            let times = healthy(&measure, rounds, || {
                everywhere(lab, "svc jira --from node/nuc1 --nodes nuc1,nuc3 --timeout 60")
            })?;
            match mode {
                Mode::IptablesNft => with_iptables = times,
                Mode::Nftables => {
                    report(
                        "  against iptables-nft",
                        &ratios(&times, &with_iptables),
                        " times",
                        &Target::AtMost(2.0),
                    );
                }
                _ => {}
            }
            if Some(&mode) != Mode::ALL.last() {
                lab.stop_proxy(0)?;
            }
        }
        Ok(())
    })
}

pub fn check(rounds: u16) -> Result<()> {
    with_large_lab(World { backends: NODES.into(), ..World::jira(Mode::IptablesNft) }, |lab| {
        healthy("check, three nodes", rounds, || everywhere(lab, "check"))?;
        add_services(lab, 498)?;
        for node in NODES {
            lab.start_proxy(node)?;
            await_proxy(lab, node)?;
        }
        healthy("check, 500 Services, three nodes", rounds, || everywhere(lab, "check")).map(drop)
    })
}

pub fn many_nodes(rounds: u16) -> Result<()> {
    with_large_lab(World::jira(Mode::IptablesNft).grown_to(50), |lab| {
        against_baseline(lab, "50 nodes", ("svc jira --all-nodes", "Healthy"), rounds)?;
        healthy("check, 50 nodes", rounds, || everywhere(lab, "check --all-nodes")).map(drop)
    })
}
