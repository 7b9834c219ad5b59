//! What is sent, from where, and what the application notices.

use anyhow::{Context as _, Result, ensure};
use nettrace_lab::{
    answer::{Answer, contains},
    client::Client,
    lab::{Lab, NODES},
    system::{eventually, patience},
};
use serde_json::json;

use crate::{Test, as_nobody, test};

pub const TESTS: &[Test] = &[
    test("accept_never_fires_unless_asked_for", accept_never_fires),
    test("one_bad_backend_among_many_is_never_missed", one_bad_backend),
    test("a_probe_ends_when_its_fate_is_seen", ends_at_its_fate),
    test("a_silent_udp_server_is_reached_and_a_mute_dns_server_is_not_healthy", udp),
    test("from_a_pod_and_from_a_namespace", from_pod_and_namespace),
    test("from_here_needs_no_root", from_here),
    test("a_smaller_mtu_that_icmp_reports_is_no_fault", mtu_discovery),
    test("a_legacy_rule_without_conditions_is_no_policy", unconditional_rule),
];

fn unconditional_rule(lab: &mut Lab) -> Result<()> {
    for (rules, words) in [
        ("iptables-legacy -A FORWARD -j DROP", "chain FORWARD: -j DROP"),
        (
            "iptables-legacy -N WALL; iptables-legacy -A WALL -j DROP; iptables-legacy -I FORWARD -j WALL",
            "chain WALL: -j DROP",
        ),
    ] {
        lab.node(2).sh(rules)?;
        contains(&lab.trace("svc jira")?.only("firewall")?.text(), &[words])?;
    }
    Ok(())
}

fn accept_never_fires(lab: &mut Lab) -> Result<()> {
    let before = lab.served("jira-0")?;
    for arguments in ["svc jira", "svc jira --from here", "pod jira-0 --from pod/shell-0"] {
        ensure!(
            lab.trace(arguments)?.probes.iter().any(|probe| probe.outcome == "ok"),
            "nothing got through"
        );
    }
    // The server takes connections in order, so once it has this one it has had any before it.
    Client::new(&lab.node(0), lab.cluster_ip()).once().check()?;
    ensure!(
        lab.served("jira-0")? == before + 1,
        "accept() returned {} probes",
        lab.served("jira-0")? - before - 1
    );
    let half_open = lab.backend().netns.sh("ss -Htn state syn-recv")?;
    ensure!(half_open.is_empty(), "{half_open}");

    let answer = lab.trace("svc jira --connect")?.is("healthy")?;
    let connections = answer.probes.iter().filter(|probe| probe.size.is_none()).count();
    eventually("the server has taken each", || {
        (lab.served("jira-0")? == before + 1 + connections).then_some(()).context("too few")
    })
}

fn one_bad_backend(lab: &mut Lab) -> Result<()> {
    let added = (0..7).map(|index| lab.add_backend(index % 3)).collect::<Result<Vec<_>>>()?;
    lab.await_endpoints()?;
    let answer = lab.trace("svc jira")?.is("healthy")?;
    contains(&answer.note("coverage")?.summary, &["8 endpoints: 8 probed directly, and 8 chosen"])?;

    lab.stop(&added[4].name);
    for _ in 0..3 {
        contains(&lab.trace("svc jira")?.only("not-listening")?.summary, &["nuc2", &added[4].name])?;
    }
    Ok(())
}

/// Had a dropped probe waited, TCP would have sent it again after a second.
fn ends_at_its_fate(lab: &mut Lab) -> Result<()> {
    lab.node(2).sh("nft 'table ip wall { chain forward { type filter hook forward priority 0; tcp flags \
                     syn counter drop; }; }'")?;
    let answer = lab.trace(&format!("svc jira --no-rule-trace --timeout {}", patience(600.0).as_secs()))?;
    let dropped = answer.probes.iter().filter(|probe| probe.outcome == "dropped").count();
    ensure!(dropped > 0, "{}", answer.digest());
    contains(&lab.node(2).sh("nft list table ip wall")?, &[format!("packets {dropped} ")])
}

fn udp(lab: &mut Lab) -> Result<()> {
    let pod = lab.add_pod("logs", 2, 40, "logs")?;
    lab.serve("logs", &pod.netns, "--silent 0.0.0.0:514")?;
    lab.add_service(
        "logs",
        &json!({"selector": {"app": "logs"}, "ports": [{"port": 514, "protocol": "UDP"}]}),
    )?;
    lab.add_service(
        "mute",
        &json!({"selector": {"app": "logs"}, "ports": [{"port": 53, "targetPort": 514, "protocol": "UDP"}]}),
    )?;
    lab.await_rules(&NODES, |rules| {
        rules.matches("10.5.124.40:514").count() >= 2 && rules.contains("/mute")
    })?;

    let unsent = lab.trace("svc logs")?.is("inconclusive")?;
    ensure!(unsent.probes.is_empty() && lab.served("logs")? == 0, "a datagram was sent unasked");
    contains(unsent.note("inconclusive")?.next.as_ref().context("no next step")?, &["--udp"])?;

    // `ip netns exec` hides the cgroup tree, which leaves delivery to be inferred.
    let hidden = format!("ip netns exec {}-{{node}}", lab.master.prefix);
    for (via, arguments, is_seen) in [(lab.via(), "svc logs --udp", true), (hidden, "svc logs:514", false)] {
        let answer = Answer::of(lab.nettrace(&lab.netns("client"), arguments)?.args(["--via", &via]))?
            .is("healthy")?;
        ensure!(answer.probes.iter().all(|probe| probe.outcome == "reached"), "{:#?}", answer.probes);
        let kinds = answer.probe("node/nuc1", "cluster-ip")?.kinds("request");
        ensure!(kinds.last() == Some(if is_seen { &"deliver" } else { &"receive" }), "{kinds:?}");
    }
    contains(
        &lab.trace("svc mute")?.is("inconclusive")?.note("inconclusive")?.summary,
        &["DNS server did not answer"],
    )?;
    lab.stop("logs");
    contains(&lab.trace("svc logs:514")?.only("not-listening")?.summary, &["UDP 10.5.124.40:514"])
}

fn from_pod_and_namespace(lab: &mut Lab) -> Result<()> {
    let client = format!("netns/{}", lab.netns("client").0);
    let answer = lab.trace(&format!("svc jira --from pod/shell-1 --from {client}"))?.is("healthy")?;
    ensure!(
        answer.probe("pod/wittlesouth/shell-1", "cluster-ip")?.hops[0]["source"]
            .as_str()
            .is_some_and(|from| from.starts_with("10.5.123.10:"))
    );
    let nodes: Vec<&str> =
        answer.probe(&client, "node-port")?.hops.iter().filter_map(|hop| hop["node"].as_str()).collect();
    ensure!(
        itertools::Itertools::dedup(nodes.iter().copied()).eq([&client, "nuc1", "nuc3", "nuc1", &client]),
        "{nodes:?}"
    );
    ensure!(
        answer.probe(&client, "cluster-ip").is_err() && answer.probe("node/nuc1", "cluster-ip").is_err(),
        "an unasked path was probed"
    );
    Ok(())
}

fn from_here(lab: &mut Lab) -> Result<()> {
    let alone =
        Answer::of(&mut as_nobody(lab, &lab.netns("client"), "svc jira --from here")?)?.is("healthy")?;
    ensure!(
        alone.probes.len() == 3 && alone.probes.iter().all(|probe| probe.from == "here"),
        "{:#?}",
        alone.probes
    );

    // The outside client's packets are known on every node, through DNAT, SNAT and the tunnel, both ways.
    let watched = lab.trace("svc jira --from here")?.is("healthy")?;
    let probe = watched.probe("here", "node-port")?;
    ensure!(
        ["dnat", "snat", "encap", "decap", "deliver"]
            .iter()
            .all(|kind| probe.kinds("request").contains(kind)),
        "{:?}",
        probe.kinds("request")
    );
    ensure!(probe.kinds("reply").contains(&"undo-dnat"), "{:?}", probe.kinds("reply"));

    lab.node(1).sh("iptables-nft -t raw -A PREROUTING -s 10.10.0.200 -j DROP")?;
    lab.trace("svc jira")?.is("healthy")?;
    contains(
        &lab.trace("svc jira --from here")?.only("firewall")?.text(),
        &["On nuc2", "table raw", "-s 10.10.0.200/32 -j DROP"],
    )
}

fn mtu_discovery(lab: &mut Lab) -> Result<()> {
    NODES.iter().try_for_each(|&node| lab.node(node).sh("ip link set flannel.1 mtu 1300").map(drop))?;
    // A node's call to its own NodePort does not adapt, as `node-calls-itself-past-small-mtu` shows.
    let answer = lab.trace("svc jira --from pod/shell-0")?.is("healthy")?;
    ensure!(answer.probes.iter().any(|probe| probe.outcome == "too-big"), "{:#?}", answer.probes);
    Client::new(&lab.shell_pod(0).netns, lab.cluster_ip()).check()
}
