//! Loss and delay. This kernel may lack netem, so the LAN's switch drops the packets, and queues are filled by traffic.

use anyhow::{Result, ensure};
use itertools::Itertools as _;
use nettrace_lab::{
    answer::{Answer, Run, contains},
    lab::Lab,
    traffic::{Sender, during},
};

use crate::{Test, test};

pub const TESTS: &[Test] = &[
    test("loss_is_named_on_its_link_and_in_its_direction", on_a_link),
    test("a_default_trace_tells_loss_from_a_block", default_trace),
    test("a_block_on_some_of_a_services_ways_is_no_loss", partial_block),
    test("repeats_that_were_not_asked_for_open_no_connection", no_connections),
    test("one_lost_probe_is_shown_and_is_no_fault", one_lost_probe),
    test("a_blocked_backend_is_no_loss_and_a_random_rule_is_named", on_a_node),
    test("a_standing_queue_is_slow_and_a_full_one_loses", queue),
    test("connections_that_wait_for_accept_are_named", listen_queue),
    test("bad_limits_are_refused", refusals),
];

pub const SOAK: &[Test] = &[test("five_percent_loss_is_on_the_right_link_in_48_of_50_runs", fifty_runs)];

const FROM_A_POD: &str = "pod jira-0:8082 --from pod/shell-0 --no-full-size";

/// The SYN flag inside VXLAN. The resets that close probes, and those left from an earlier trace, are not counted.
const SYNS: &str = "udp dport 8472 @th,504,8 & 2 == 2";

/// `which` picks among the handshakes' packets from one node to another.
fn lose(lab: &Lab, (from, to): (usize, usize), which: &str) -> Result<()> {
    let (from, to) = (lab.world.node_address(from), lab.world.node_address(to));
    lab.rule_in_lan(&format!("ip saddr {from} ip daddr {to} {SYNS} {which} drop"))
}

fn lossy_links(answer: &Answer) -> Vec<String> {
    answer
        .links
        .iter()
        .filter(|link| link.lost > 0)
        .map(|link| format!("{} {}", link.from, link.to))
        .collect()
}

fn on_a_link(lab: &mut Lab) -> Result<()> {
    let trace = format!("{FROM_A_POD} --count 200");
    let clean = lab.trace(&trace)?.is("healthy")?;
    let counts = clean
        .links
        .iter()
        .chain(&clean.backends)
        .map(|each| (each.sent, each.lost, each.round_trip_ms["p90"].is_f64()));
    ensure!(counts.eq([(200, 0, true); 3]), "{:?} {:?}", clean.links, clean.backends);

    for (link, names) in [((0, 2), ["nuc1", "nuc3"]), ((2, 0), ["nuc3", "nuc1"])] {
        lose(lab, link, "numgen inc mod 20 == 19")?;
        let answer = lab.trace(&trace)?;
        contains(&answer.only("packet-loss")?.summary, &[format!("from {} to {}", names[0], names[1])])?;
        ensure!(lossy_links(&answer) == [names.join(" ")], "{:?}", answer.links);
        lab.keep_recording("packet-loss")?;
        let tolerant = lab.trace(&format!("{trace} --max-loss 30%"))?.is("healthy")?;
        ensure!(lossy_links(&tolerant) == [names.join(" ")], "{:?}", tolerant.links);
        lab.clear_lan_rules()?;
    }
    Ok(())
}

fn default_trace(lab: &mut Lab) -> Result<()> {
    // The first SYN and its retransmission, and then some.
    for which in ["numgen inc mod 20 < 2", "numgen inc mod 20 == 0"] {
        lose(lab, (0, 2), which)?;
        let answer = lab.trace(FROM_A_POD)?;
        contains(&answer.only("packet-loss")?.summary, &["from nuc1 to nuc3", "of 200 probes"])?;
        lab.clear_lan_rules()?;
    }
    lose(lab, (0, 2), "")?;
    lab.trace(FROM_A_POD)?.only("lost-between-nodes").map(drop)
}

/// The client still reaches the backend by its node's NodePort, over the same link.
fn partial_block(lab: &mut Lab) -> Result<()> {
    lose(lab, (0, 2), "")?;
    let answer = lab.trace("svc jira --from node/nuc1 --count 20")?;
    answer.only("lost-between-nodes")?;
    ensure!(!answer.links.is_empty() && lossy_links(&answer).is_empty(), "{:?}", answer.links);
    Ok(())
}

fn one_lost_probe(lab: &mut Lab) -> Result<()> {
    for (which, fate) in [("== 0", "got through when sent again"), ("< 2", "did not get through")] {
        lose(lab, (0, 2), &format!("numgen inc mod 100000 {which}"))?;
        let answer = lab.trace(FROM_A_POD)?.is("healthy")?;
        contains(
            &answer.note("lost-probe")?.summary,
            &["on the way from nuc1 to nuc3", fate, "Of 200 repeats of it, 0 were lost"],
        )?;
        lab.clear_lan_rules()?;
    }
    Ok(())
}

fn no_connections(lab: &mut Lab) -> Result<()> {
    lose(lab, (0, 2), "numgen inc mod 20 == 0")?;
    let before = lab.served("jira-0")?;
    lab.trace(&format!("{FROM_A_POD} --connect"))?.only("packet-loss")?;
    let connections = lab.served("jira-0")? - before;
    ensure!(connections == 1, "the application saw {connections}");
    Ok(())
}

fn on_a_node(lab: &mut Lab) -> Result<()> {
    let blocked = lab.add_backend(1)?;
    lab.await_endpoints()?;
    lab.node(1).sh(&format!("iptables-nft -I FORWARD -d {} -j DROP", blocked.address))?;
    let answer = lab.trace("svc jira --from pod/shell-0 --count 50")?;
    ensure!(
        answer.only("firewall")?.nodes == ["nuc2"] && lossy_links(&answer).is_empty(),
        "{}",
        answer.digest()
    );

    lab.node(2)
        .sh("iptables-nft -I FORWARD -p tcp --syn -m statistic --mode nth --every 10 --packet 9 -j DROP")?;
    let answer = lab.trace(&format!("{FROM_A_POD} --count 100"))?;
    contains(&answer.only("firewall")?.text(), &["nuc3", "10 of 100 probes"])
}

fn queue(lab: &mut Lab) -> Result<()> {
    let (node, to) = (lab.node(0), lab.world.node_address(1));
    let mut filler = Sender::new(&node, 0)?;
    let shape = "tc qdisc add dev eth0 root handle 1: htb default 1; tc class add dev eth0 parent 1: \
                 classid 1:1 htb rate 400kbit burst 1 cburst 1 quantum 1500";

    node.sh(&format!("{shape}; tc qdisc add dev eth0 parent 1:1 handle 2: pfifo limit 1000"))?;
    let mut refill = || {
        let backlog = node.sh("tc -s -j qdisc show dev eth0 root").unwrap_or_default();
        let queued = serde_json::from_str::<serde_json::Value>(&backlog)
            .ok()
            .and_then(|qdisc| qdisc[0]["qlen"].as_u64());
        (queued.unwrap_or(0)..150).for_each(|_| filler.send((to, 9).into()));
    };
    let slow = during(&mut refill, || lab.trace(&format!("{FROM_A_POD} --count 50 --max-rtt 20ms")))?;
    contains(&slow.only("slow")?.summary, &["the queue of eth0 on nuc1, whose qdisc htb holds"])?;
    lab.keep_recording("slow")?;

    // Some of the overlay's packets goes to a queue that holds nothing.
    node.sh("tc class add dev eth0 parent 1: classid 1:2 htb rate 1gbit quantum 1500; tc qdisc add dev \
             eth0 parent 1:2 pfifo limit 0
        tc class change dev eth0 parent 1: classid 1:1 htb rate 1gbit quantum 1500
        nft 'table ip sorter { chain out { type filter hook postrouting priority 0; udp dport 8472 numgen \
             inc mod 11 == 10 meta priority set \"1:2\"; }; }'")?;
    let full = lab.trace(&format!("{FROM_A_POD} --count 100"))?;
    contains(&full.only("packet-loss")?.summary, &["On nuc1, the qdisc htb of eth0 drops"])?;
    ensure!(lossy_links(&full) == ["nuc1 nuc3"], "{:?}", full.links);
    Ok(())
}

fn refusals(lab: &mut Lab) -> Result<()> {
    for (arguments, words) in [
        ("svc jira --count 1001", "at most 1000 times"),
        ("svc jira --max-loss 0.5", "such as 0.5%"),
        ("svc jira --max-rtt 50", "such as 50ms"),
        ("watch --count 5", "go with a trace or check"),
    ] {
        Run::of(&mut lab.nettrace(&lab.node(0), arguments)?)?.refused(&[words])?;
    }
    Ok(())
}

/// The seed picks the link. The kernel draws which packets are lost, and cannot be seeded.
fn fifty_runs(lab: &mut Lab) -> Result<()> {
    let trace = |client: usize| format!("pod jira-0:8082 --from pod/shell-{client} --count 200");
    let mut missed = Vec::new();
    for run in 0..50 {
        let link = lab.draw(&[(0, 2), (2, 0), (1, 2), (2, 1)]);
        lose(lab, link, "numgen random mod 100 < 5")?;
        let answer = lab.trace(&trace(link.0.min(link.1)))?;
        let named = format!("from {} to {},", lab.name(link.0), lab.name(link.1));
        if !answer.only("packet-loss").is_ok_and(|finding| finding.summary.contains(&named))
            || lossy_links(&answer).len() != 1
        {
            missed.push(format!("run {run}: {}", answer.digest()));
        }
        lab.clear_lan_rules()?;
        if run % 5 == 0 {
            lab.trace(&trace(run % 2))?.is("healthy")?;
        }
    }
    println!("{} of 50 runs named the link", 50 - missed.len());
    ensure!(missed.len() <= 2, "{}", missed.iter().join("\n"));
    Ok(())
}

fn listen_queue(lab: &mut Lab) -> Result<()> {
    let (pod, to) = (lab.backend(), lab.endpoint(&lab.backend()));
    lab.stop(&pod.name);
    let _idle = pod.netns.run(|| Ok(std::net::TcpListener::bind(to)?))?;
    let _waiting =
        lab.node(0).run(|| Ok([std::net::TcpStream::connect(to)?, std::net::TcpStream::connect(to)?]))?;
    let answer = lab.trace(&format!("{FROM_A_POD} --count 5"))?;
    let notes: Vec<&str> = answer.notes.iter().map(|note| note.summary.as_str()).collect();
    contains(&notes.join("\n"), &[format!("accepts them: 2 connections at {to}")])
}
