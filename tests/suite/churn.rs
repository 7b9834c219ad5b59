//! A cluster that changes in the middle of a trace gets a right answer or none.

use std::thread;

use anyhow::{Result, ensure};
use nettrace_lab::{
    answer::{Answer, contains},
    lab::{Lab, NODES},
    meddling::Stage,
    scenarios::stale_service_rules,
};

use crate::{Test, joined, test};

pub const TESTS: &[Test] = &[
    test("a_backend_or_a_source_that_leaves", leaving_pods),
    test("a_device_that_flaps", flapping_device),
    test("a_kube_proxy_that_catches_up", catching_up),
    test("a_firewall_that_is_reloaded", reload),
    test("pods_devices_and_rules_that_never_rest", storm),
];

fn is_put_down_to(answer: Answer, change: &str) -> Result<()> {
    contains(&answer.is("inconclusive")?.digest(), &["failed while", change])
}

fn leaving_pods(lab: &mut Lab) -> Result<()> {
    let leaver = lab.add_backend(1)?;
    lab.await_endpoints()?;
    let answer = lab.trace_around("svc jira", Stage::Probing, |lab| {
        lab.remove_pod(&leaver)?;
        lab.await_rules(&NODES, |rules| !rules.contains(&lab.endpoint(&leaver).to_string()))
    })?;
    is_put_down_to(answer, "")?;
    let source = lab.shell_pod(0);
    is_put_down_to(
        lab.trace_around("svc jira", Stage::Probing, |lab| lab.remove_pod(&source))?,
        &source.port,
    )?;

    // Only the API shows this one: the server stops, and the pod's network stays.
    let backend = lab.backend();
    let answer = lab.trace_around("svc jira", Stage::Probing, |lab| {
        lab.stop(&backend.name);
        lab.set_ready(&backend, false).and_then(|()| lab.await_no_endpoints())
    })?;
    is_put_down_to(answer, "wittlesouth/jira changed")
}

fn flapping_device(lab: &mut Lab) -> Result<()> {
    let answer = lab.trace_around("svc jira", Stage::Probing, |lab| {
        lab.node(0).sh("ip link set flannel.1 down").map(drop)
    })?;
    is_put_down_to(answer, "flannel.1 on nuc1")?;
    lab.trace("svc jira")?.only("link-down").map(drop)
}

fn catching_up(lab: &mut Lab) -> Result<()> {
    let fault = (stale_service_rules::SCENARIO.break_it)(lab)?;
    let node = NODES.into_iter().filter(|&node| fault.nodes.contains(&lab.name(node))).sum();
    let answer = lab.trace_around("svc jira", Stage::Flushing, |lab| {
        lab.start_proxy(node).and_then(|()| lab.await_endpoints())
    })?;
    is_put_down_to(answer, "rewrote the Service's rules")
}

fn reload(lab: &mut Lab) -> Result<()> {
    for iptables in ["iptables-nft", "iptables-legacy"] {
        let run = |lab: &Lab, script: &str| lab.node(2).sh(&script.replace("iptables", iptables)).map(drop);
        // The probes meet the gap between the old rules and the new.
        run(lab, "iptables -P FORWARD DROP; iptables -F FORWARD")?;
        let answer =
            lab.trace_around("svc jira", Stage::Flushing, |lab| run(lab, "iptables -A FORWARD -j ACCEPT"))?;
        is_put_down_to(answer, "a second try got through")?;

        // The fault lasts, and another rule takes its rule's place before the table is read.
        run(lab, "iptables -I FORWARD -p tcp --dport 8082 -j DROP")?;
        let reloaded =
            "iptables -I FORWARD -p tcp --dport 23 -j DROP; iptables-save -t filter | iptables-restore";
        let answer = lab.trace_around("svc jira", Stage::Listing, |lab| run(lab, reloaded))?;
        let answer = answer.is("inconclusive")?;
        contains(&answer.note("inconclusive")?.summary, &["the firewall on nuc3 was rewritten"])?;
        ensure!(!answer.digest().contains("--dport 23"), "{}", answer.digest());
        run(lab, "iptables -P FORWARD ACCEPT; iptables -F FORWARD")?;
    }
    Ok(())
}

/// The Service works throughout, as in a rolling update.
fn storm(lab: &mut Lab) -> Result<()> {
    let traces =
        (0..6).map(|_| Ok(lab.recorded(lab.nettrace_everywhere("svc jira")?))).collect::<Result<Vec<_>>>()?;
    thread::scope(|scope| {
        let tracing = scope
            .spawn(|| traces.into_iter().try_for_each(|mut trace| Answer::of(&mut trace)?.blames_nothing()));
        for round in (0..40).take_while(|_| !tracing.is_finished()) {
            let (old, node) = (lab.backend(), round % NODES.len());
            lab.add_backend(node)?;
            lab.node(node).sh("ip link add spare up type veth; iptables-nft-save -t filter | \
                                iptables-nft-restore; ip link delete spare")?;
            lab.await_endpoints()?;
            lab.set_ready(&old, false)?;
            lab.await_rules(&NODES, |rules| !rules.contains(&lab.endpoint(&old).to_string()))?;
            lab.remove_pod(&old)?;
        }
        joined(tracing)
    })
}
