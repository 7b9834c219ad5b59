//! What the kernel programs see. These also run on freshly built programs.

use anyhow::{Context as _, Result, ensure};
use nettrace_lab::{
    answer::{Probe, Run, contains},
    lab::{Lab, NODES},
    system::eventually,
};
use serde_json::{Value, json};

use crate::{Test, test};

pub const TESTS: &[Test] = &[
    test("tcp_is_followed_there_and_back_in_both_families", tcp).shaped(|world| world.dual_stack = true),
    test("any_udp_reply_is_followed_back", udp),
    test("a_reply_that_repeats_the_query_is_no_request", echoes).with_dns(),
    test("an_icmp_error_is_followed_and_its_freeing_is_no_drop", icmp),
    test("flooded_and_sniffed_copies_are_no_drops", copies),
    test("fragmented_segmented_and_coalesced_packets_keep_their_journey", large_packets),
    test("the_programs_log_only_under_debug", debug),
    test("doctor_loads_every_program", doctor),
];

/// Without the steps that only kprobes see.
pub fn steps(probe: &Probe, leg: &str) -> Vec<String> {
    let is_common = |hop: &&Value| {
        hop["leg"] == leg
            && !["netfilter", "conntrack", "forward", "neighbour-wait"]
                .iter()
                .any(|kind| hop["kind"] == *kind)
    };
    let step = |hop: &Value| {
        let device = hop["device"].as_str().filter(|_| hop["kind"] == "receive" || hop["kind"] == "transmit");
        [hop["node"].as_str(), hop["kind"].as_str(), device]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(" ")
    };
    probe.hops.iter().filter(is_common).map(step).collect()
}

const THERE: [&str; 15] = [
    "nuc2 send",
    "nuc2 transmit eth0",
    "nuc1 receive eth0",
    "nuc1 dnat",
    "nuc1 snat",
    "nuc1 transmit flannel.1",
    "nuc1 encap",
    "nuc1 transmit eth0",
    "nuc3 receive eth0",
    "nuc3 decap",
    "nuc3 receive flannel.1",
    "nuc3 transmit cni0",
    "nuc3 transmit veth7cca",
    "nuc3 receive eth0",
    "nuc3 deliver",
];

const BACK: [&str; 14] = [
    "nuc3 transmit eth0",
    "nuc3 receive veth7cca",
    "nuc3 receive cni0",
    "nuc3 transmit flannel.1",
    "nuc3 encap",
    "nuc3 transmit eth0",
    "nuc1 receive eth0",
    "nuc1 decap",
    "nuc1 receive flannel.1",
    "nuc1 undo-snat",
    "nuc1 undo-dnat",
    "nuc1 transmit eth0",
    "nuc2 receive eth0",
    "nuc2 deliver",
];

fn expect_the_whole_way(lab: &Lab, arguments: &str, to: &str) -> Result<()> {
    let answer = lab.trace(arguments)?.is("healthy")?;
    let probe = answer
        .probes
        .iter()
        .find(|probe| probe.from == "node/nuc2" && probe.to == to)
        .context("no such probe")?;
    ensure!(
        steps(probe, "request") == THERE && steps(probe, "reply") == BACK,
        "{:#?}\n{:#?}",
        steps(probe, "request"),
        steps(probe, "reply")
    );
    let arrival = probe.hops.iter().find(|hop| hop["node"] == "nuc3").context("no arrival")?;
    ensure!(arrival["seen_by"] == json!(["tracepoint", "tc"]) && arrival["tunnel"]["vni"] == 1, "{arrival}");
    Ok(())
}

pub fn tcp(lab: &mut Lab) -> Result<()> {
    expect_the_whole_way(lab, "svc jira", "10.10.0.11:32760")?;
    if lab.world.dual_stack { expect_the_whole_way(lab, "svc jira", "[fd00:a::b]:32760") } else { Ok(()) }
}

pub fn udp(lab: &mut Lab) -> Result<()> {
    let pod = lab.backend();
    lab.serve("game", &pod.netns, "--chatty 0.0.0.0:7777")?;
    lab.add_service("game", &json!({"type": "NodePort", "selector": {"app": "jira"}, "ports": [{"port": 7777, "nodePort": 30777, "protocol": "UDP"}]}))?;
    lab.await_rules(&NODES, |rules| rules.contains("10.5.124.202:7777"))?;
    expect_the_whole_way(lab, "svc game --udp", "10.10.0.11:30777")
}

pub fn large_packets(lab: &mut Lab) -> Result<()> {
    lab.serve("large", &lab.backend().netns, "--bulky 0.0.0.0:7001 --segmenting 0.0.0.0:7002")?;
    let port = |port: u16| json!({"name": format!("p{port}"), "port": port, "nodePort": port + 24_000, "protocol": "UDP"});
    lab.add_service(
        "large",
        &json!({"type": "NodePort", "selector": {"app": "jira"}, "ports": [port(7001), port(7002)]}),
    )?;
    lab.await_rules(&NODES, |rules| rules.contains("10.5.124.202:7002"))?;
    for node in NODES {
        lab.node(node).sh("ethtool -K eth0 gro on rx-udp-gro-forwarding on || ethtool -K eth0 gro on")?;
    }
    expect_the_whole_way(lab, "svc large:7001", "10.10.0.11:31001")?;
    expect_the_whole_way(lab, "svc large:7002", "10.10.0.11:31002")?;

    // Now the tunnel's own packets are too large, and the sender splits them.
    let fragments = || lab.node(0).sh("grep ^Ip: /proc/net/snmp | tail -n 1 | cut -d ' ' -f 20");
    let before = fragments()?;
    NODES.iter().try_for_each(|&node| lab.node(node).sh("ip link set eth0 mtu 1300").map(drop))?;
    let answer = lab.trace("svc jira --from pod/shell-0")?.is("healthy")?;
    let padded = answer
        .probes
        .iter()
        .find(|probe| probe.size == Some(1450) && probe.aim == "endpoint")
        .context("no padded probe")?;
    ensure!(fragments()? != before, "nothing was fragmented");
    ensure!(
        padded.outcome == "ok"
            && steps(padded, "request")
                .ends_with(&THERE[8..].iter().map(ToString::to_string).collect::<Vec<_>>()),
        "{padded:#?}"
    );
    Ok(())
}

fn echoes(lab: &mut Lab) -> Result<()> {
    lab.serve("echo", &lab.backend().netns, "--echo 0.0.0.0:7777")?;
    lab.add_service(
        "echo",
        &json!({"selector": {"app": "jira"}, "ports": [{"port": 7777, "protocol": "UDP"}]}),
    )?;
    lab.await_rules(&NODES, |rules| rules.contains("10.5.124.202:7777"))?;
    for (target, port) in [("kube-dns:dns", 53), ("echo:7777", 7777)] {
        let arguments = format!("svc {target} --from node/nuc1");
        let answer = lab.trace(&arguments)?.is("healthy")?;
        let there = steps(answer.probe("node/nuc1", "cluster-ip")?, "request");
        ensure!(!there.contains(&"nuc1 deliver".to_owned()) && there.len() > 5, "{there:?}");

        lab.node(0).sh(&format!("iptables-nft -I INPUT -p udp --sport {port} -j DROP"))?;
        let answer = lab.trace(&arguments)?;
        contains(&answer.only("firewall")?.text(), &["On nuc1", "drops replies from"])?;
    }
    Ok(())
}

fn icmp(lab: &mut Lab) -> Result<()> {
    lab.node(2).sh("iptables-nft -I FORWARD -p tcp -j REJECT --reject-with icmp-host-prohibited")?;
    let answer = lab.trace("addr 10.5.124.202:8082 --from pod/shell-0")?;
    let probe = &answer.probes[0];
    let error = steps(probe, "error");
    ensure!(
        error.first().is_some_and(|step| step == "nuc3 transmit flannel.1")
            && error.last().is_some_and(|step| step == "nuc1 receive eth0"),
        "{error:?}"
    );
    ensure!(
        error.contains(&"nuc1 decap".to_owned())
            && probe.hops.iter().filter(|hop| hop["kind"] == "drop").count() == 1,
        "{:#?}",
        probe.hops
    );
    answer.only("firewall").map(drop)
}

fn copies(lab: &mut Lab) -> Result<()> {
    // Bridges that learn nothing send every frame to everyone, and a sniffer takes a clone of each.
    lab.node(2).sh("ip link set cni0 type bridge ageing_time 0")?;
    lab.netns("lan").sh("ip link set switch type bridge ageing_time 0")?;
    lab.start(
        "sniffer",
        lab.node(2).command("tcpdump").args(["-i", "any", "-B", "2048", "-Z", "root", "-w", "/dev/null"]),
    )?;
    eventually("tcpdump listens", || {
        contains(&std::fs::read_to_string(lab.log("sniffer"))?, &["listening"])
    })?;

    let recording = lab.master.directory.join("copies.ntr");
    let answer = lab.trace(&format!("svc jira --record {}", recording.display()))?.is("healthy")?;
    contains(&std::fs::read_to_string(recording)?, &["OTHERHOST"]).context("the kernel freed no copies")?;
    let dropped = answer.probes.iter().find(|probe| probe.hops.iter().any(|hop| hop["kind"] == "drop"));
    ensure!(dropped.is_none(), "a copy counts as a drop: {dropped:?}");
    expect_the_whole_way(lab, "svc jira", "10.10.0.11:32760")?;

    lab.stop("jira-0");
    lab.trace("svc jira")?.only("not-listening").map(drop)
}

pub fn debug(lab: &mut Lab) -> Result<()> {
    let quiet = Run::of(&mut lab.nettrace(&lab.node(2), "addr 10.5.124.202:8082")?)?;
    ensure!(quiet.status == Some(0) && quiet.stderr.is_empty(), "{}{}", quiet.stdout, quiet.stderr);
    contains(
        &Run::of(&mut lab.nettrace(&lab.node(2), "addr 10.5.124.202:8082 --debug")?)?.stderr,
        &["nuc3: kernel: probe "],
    )
}

/// Kprobes are excused only where the kernel has none.
fn doctor(lab: &mut Lab) -> Result<()> {
    let run = Run::of(&mut lab.nettrace_everywhere("doctor -o json")?)?;
    let report: Value = serde_json::from_str(&run.stdout)?;
    ensure!(
        run.status == Some(0)
            && report["api"]["status"] == "ok"
            && report["nodes"].as_array().map(Vec::len) == Some(3),
        "{report}"
    );
    let has_kprobes = std::path::Path::new("/sys/bus/event_source/devices/kprobe").exists();
    for check in report["nodes"][0]["checks"].as_array().context("no checks")? {
        let is_excused = check["name"] == "kprobes" && !has_kprobes && check["cost"].is_string();
        ensure!(check["status"] == "ok" || is_excused, "{check}");
    }
    Ok(())
}
