//! Real traffic.

use std::{
    io::{Read as _, Write as _},
    net::{SocketAddr, TcpStream},
    thread::sleep,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use nettrace_lab::{
    answer::{Answer, Finding, Run, contains},
    client::Client,
    fixes,
    lab::{CLIENT_HOST, Lab, NODES},
    scenario::{Fault, Scenario},
    system::{built, patience},
    traffic::{self, Sender, during, udp_socket},
    watch::Watch,
};
use socket2::SockRef;

use crate::{Test, test};

pub const IN_EACH_MODE: &[Test] = &[test("every_drop_of_a_flood_is_counted_and_its_rule_named", flood)];

pub const TESTS: &[Test] = &[
    test("healthy_traffic_and_housekeeping_are_no_fault", healthy),
    test("a_scan_past_every_limit_is_still_counted", scan),
    test("one_percent_of_datagrams_lost_between_nodes", |lab| lossy(lab, false)),
    test("one_percent_of_a_transfer_lost_between_nodes", |lab| lossy(lab, true)),
    test("one_percent_dropped_by_a_rule", lossy_rule),
    test("connection-reset", resets),
    test("a_reset_from_between_the_nodes", injected_reset),
    test("conntrack-expired", expired),
    test("silent-backend", silent_backend),
    test("stale-conntrack", stale_conntrack),
    test("conntrack-clash", clash),
    test("an_outside_clients_packets", outside_client),
    test("a_new_endpoint_is_followed", new_endpoint),
    test("a_failure_just_before_the_end_is_diagnosed", last_moment),
    test("text_on_one_node_and_from_a_recording", text),
    test("bad_usage_is_refused_and_a_closed_pipe_ends_it", usage),
];

fn pause(seconds: f64) {
    sleep(patience(seconds));
}

fn found_on<'a>(answer: &'a Answer, cause: &str, node: &str, words: &[&str]) -> Result<&'a Finding> {
    let finding = answer.only(cause)?;
    ensure!(finding.nodes == [node], "{}", answer.digest());
    contains(&finding.text(), words).map(|()| finding)
}

pub fn variant(lab: &mut Lab, scenario: &Scenario, fault: &Fault) -> Result<()> {
    let arguments = fault.arguments(lab);
    let target = match arguments.split(' ').collect::<Vec<_>>()[..] {
        ["node", ..] => format!("addr {}", fault.client.to),
        ref words => words[..2].join(" "),
    };
    let watch = lab.watch(&target)?;
    let client = &fault.client;
    let call = || client.check().map_or_else(|_| pause(0.1), drop);
    let wait = patience(if scenario.watched.has_finding() { 20.0 } else { 6.0 });
    during(call, || Ok(watch.within(wait, "finding")))?;
    let answer = watch.stop()?;
    lab.keep_recording(&format!("watch-{}", scenario.name))?;
    scenario.watched.check(lab, fault, &answer).context("under a watch")
}

fn healthy(lab: &mut Lab) -> Result<()> {
    let (pod, client) = (lab.backend(), lab.shell_pod(0).netns);
    lab.start(
        "sniffer",
        lab.node(0).command("tcpdump").args(["-i", "any", "-w", "/dev/null", "-Z", "root"]),
    )?;
    let (idle, served) = (lab.watch("svc jira")?, lab.served(&pod.name)?);
    pause(1.0);
    let idle = idle.stop()?.is("inconclusive")?;
    ensure!(
        idle.traffic["packets"] == 0 && lab.served(&pod.name)? == served,
        "it sent something: {}",
        idle.traffic
    );

    let watches = [lab.watch("svc jira")?, Watch::start(&mut lab.nettrace_everywhere("watch pod jira-0")?)?];
    let everything = Watch::start(&mut lab.nettrace_everywhere("watch")?)?;
    for from in [&client, &lab.node(1), &lab.netns("client")] {
        Client::new(from, lab.node_port(0)).check()?;
    }
    let (to, sender) = (lab.cluster_ip(), udp_socket(&client, 0)?);
    sender.set_broadcast(true)?;
    sender.send_to(b"anyone?", "255.255.255.255:9")?;
    // The server has closed when the last of these comes, and answers it with a reset.
    let mut late = client.run(|| Ok(TcpStream::connect(to)?))?;
    late.write_all(b"GET")
        .and_then(|()| late.read_to_end(&mut Vec::new()))
        .and_then(|_| late.write_all(b"goodbye"))?;
    // A health check that aborts.
    SockRef::from(&client.run(|| Ok(TcpStream::connect(to)?))?).set_linger(Some(Duration::ZERO))?;
    pause(2.0);
    for watch in watches {
        let answer = watch.stop()?.is("healthy")?;
        ensure!(answer.traffic["arrived"].as_u64() > Some(20), "{}", answer.traffic);
    }
    let answer = everything.stop()?;
    ensure!(
        answer.findings.is_empty() && answer.traffic["housekeeping"].as_u64() > Some(0),
        "{} {}",
        answer.digest(),
        answer.traffic
    );
    Ok(())
}

fn flood(lab: &mut Lab) -> Result<()> {
    lab.add_udp_port()?;
    let (to, mut sender) = (lab.cluster_ip(), Sender::new(&lab.shell_pod(0).netns, 0)?);
    lab.node(2)
        .sh(&format!("{} -I FORWARD -p udp -m comment --comment no-udp -j DROP", lab.world.iptables()))?;
    // So that no packet waits for ARP.
    sender.send(to);
    pause(0.2);
    let (watch, before) = (lab.watch("svc jira")?, sender.sent);
    // By count, so that it is a flood on a busy machine too.
    (0..5000).for_each(|_| sender.send(to));
    let answer = watch.until_found(1.0, || sender.send(to))?;
    let finding = found_on(&answer, "firewall", "nuc3", &["no-udp", "pod jira-0"])?;
    ensure!(finding.packets == sender.sent - before, "{} of {}", finding.packets, sender.sent - before);
    ensure!(finding.services == ["wittlesouth/jira"] && answer.probes.len() < 10, "{:?}", answer.probes);
    Ok(())
}

fn scan(lab: &mut Lab) -> Result<()> {
    const PORTS: u16 = 12_000;
    let (pod, mut sender) = (lab.backend(), Sender::new(&lab.shell_pod(0).netns, 65_000)?);
    lab.node(0).sh("iptables-nft -t raw -I PREROUTING -p udp --sport 65000 -j DROP")?;
    Client::new(&lab.shell_pod(0).netns, lab.cluster_ip()).once().check()?;
    let watch = lab.watch("")?;
    (1..=PORTS).for_each(|port| sender.send((pod.address, port).into()));
    let answer = watch.until_found(0.5, || pause(0.1))?;
    let counted = answer.findings.iter().map(|finding| finding.packets).sum::<u64>()
        + answer.traffic["undiagnosed"].as_u64().unwrap_or(0);
    ensure!(counted == u64::from(PORTS) && answer.probes.len() < 50, "{counted} in {}", answer.digest());
    ensure!(answer.findings.iter().all(|finding| finding.cause == "firewall"), "{}", answer.digest());
    answer.note("undiagnosed").map(drop)
}

fn lossy(lab: &mut Lab, is_tcp: bool) -> Result<()> {
    lab.add_udp_port()?;
    let (pod, client, to, port) =
        (lab.backend(), lab.shell_pod(0).netns, lab.cluster_ip(), lab.world.target_port);
    lab.stop(&pod.name);
    let (mut near, mut far) = traffic::connection(&client, to, &pod.netns, port)?;
    near.set_nodelay(true)?;
    let (mut sender, sink) = (Sender::new(&client, 0)?, udp_socket(&pod.netns, port)?);
    lab.rule_in_lan(&format!(
        "ip daddr {} udp dport 8472 numgen random mod 100 0 drop",
        lab.world.node_address(2)
    ))?;
    let answer = lab.watch("svc jira")?.until_found(2.0, || {
        if is_tcp {
            let _ = near.write_all(&[0; 1200]).and_then(|()| far.read_exact(&mut [0; 1200]));
        } else {
            sender.exchange(to, &sink);
            pause(0.01);
        }
    })?;
    let finding = answer.only("lost-between-nodes")?;
    contains(&finding.text(), &["leave nuc1 and never reach nuc3", "UDP port 8472"])?;
    let all = finding.out_of.context("no share")?;
    ensure!((all / 1000..all / 20).contains(&finding.packets), "{} of {all}", finding.packets);
    Ok(())
}

fn lossy_rule(lab: &mut Lab) -> Result<()> {
    lab.add_udp_port()?;
    let (pod, to) = (lab.backend(), lab.cluster_ip());
    let (mut sender, sink) =
        (Sender::new(&lab.shell_pod(0).netns, 0)?, udp_socket(&pod.netns, lab.world.target_port)?);
    sender.exchange(to, &sink);
    let watch = lab.watch("")?;
    lab.node(2)
        .sh("iptables-legacy -I FORWARD -p udp -m statistic --mode nth --every 100 --packet 0 -j DROP")?;
    let before = sender.sent;
    let answer = watch.until_found(0.5, || {
        sender.send(to);
        let _ = sink.recv(&mut [0; 64]);
        pause(0.004);
    })?;
    let finding = found_on(&answer, "firewall", "nuc3", &["--every 100", "iptables-legacy", "pod jira-0"])?;
    ensure!(
        finding.packets == (sender.sent - before).div_ceil(100),
        "{} of {}",
        finding.packets,
        sender.sent - before
    );
    ensure!(finding.services == ["wittlesouth/jira"], "{:?}", finding.services);
    Ok(())
}

fn open_connection(lab: &mut Lab) -> Result<(TcpStream, TcpStream)> {
    let pod = lab.backend();
    lab.stop(&pod.name);
    traffic::connection(&lab.shell_pod(0).netns, lab.cluster_ip(), &pod.netns, lab.world.target_port)
}

fn resets(lab: &mut Lab) -> Result<()> {
    let ((mut client, server), watch) = (open_connection(lab)?, lab.watch("svc jira")?);
    client.write_all(b"never read")?;
    server.peek(&mut [0])?;
    drop(server);
    ensure!(client.read(&mut [0]).is_err(), "the connection was not reset");
    let answer = watch.until_found(0.0, || pause(0.1))?;
    ensure!(
        found_on(&answer, "connection-reset", "nuc3", &["pod jira-0", "pod shell-0"])?.packets == 1,
        "{}",
        answer.digest()
    );
    lab.keep_recording("connection-reset")
}

fn expired(lab: &mut Lab) -> Result<()> {
    let (node, pod) = (lab.node(0), lab.backend());
    node.sh("sysctl -q net.netfilter.nf_conntrack_tcp_timeout_established=1")?;
    lab.stop(&pod.name);
    // A node's own call is masqueraded, to another port each time.
    let idle = |lab: &Lab| -> Result<(TcpStream, TcpStream)> {
        let pair = traffic::connection(&node, lab.cluster_ip(), &pod.netns, lab.world.target_port)?;
        pause(2.5);
        Ok(pair)
    };
    let (watch, (mut client, _server)) = (lab.watch("svc jira")?, idle(lab)?);
    client.write_all(b"hello")?;
    ensure!(client.read(&mut [0]).is_err(), "the connection was not reset");
    let answer = watch.until_found(0.0, || pause(0.1))?;
    lab.keep_recording("conntrack-expired")?;
    found_on(&answer, "conntrack-expired", "nuc1", &["after 1 s without a packet"])?;
    fixes::apply(lab, &answer)?;
    let (mut client, mut server) = idle(lab)?;
    server.set_read_timeout(Some(patience(1.0)))?;
    Ok(client.write_all(b"hello").and_then(|()| server.read_exact(&mut [0; 5]))?)
}

fn injected_reset(lab: &mut Lab) -> Result<()> {
    let to = SocketAddr::from((lab.world.node_address(2), 7000));
    let ((mut client, _server), watch) =
        (traffic::connection(&lab.node(0), to, &lab.node(2), 7000)?, lab.watch(&format!("addr {to}"))?);
    let lan = lab.netns("lan");
    lan.sh("sysctl -q net.bridge.bridge-nf-call-iptables=1 net.ipv4.ip_forward=1; iptables-nft -A FORWARD \
            -p tcp --dport 7000 -j REJECT --reject-with tcp-reset")?;
    client.write_all(b"hello")?;
    ensure!(client.read(&mut [0]).is_err(), "the connection was not reset");
    let answer = watch.until_found(0.0, || pause(0.1))?;
    contains(&answer.only("connection-reset")?.text(), &["between nuc3 and nuc1", "never left nuc3"])
}

fn stale_conntrack(lab: &mut Lab) -> Result<()> {
    const SOURCE_PORT: u16 = 40_000;
    lab.add_udp_port()?;
    let (old, client, to) = (lab.backend(), lab.shell_pod(0), lab.cluster_ip());
    let new = lab.add_backend(1)?;
    lab.remove_pod(&old)?;
    let old_endpoint = lab.endpoint(&old).to_string();
    lab.await_rules(&NODES, |rules| {
        rules.contains(&lab.endpoint(&new).to_string()) && !rules.contains(&old_endpoint)
    })?;
    let sink = udp_socket(&new.netns, lab.world.target_port)?;
    // This kube-proxy clears such entries when it syncs. So it is put back, as those releases leave it that do not.
    pause(0.5);
    lab.freeze_proxy(0);
    lab.node(old.node).sh("ip neigh flush all")?;
    lab.node(0).sh(&format!(
        "conntrack -I -p udp -t 300 -u SEEN_REPLY -s {} --sport {SOURCE_PORT} -d {} --dport {} --dst-nat \
         {old_endpoint}",
        client.address,
        to.ip(),
        to.port()
    ))?;
    lab.trace("svc jira --udp")?.is("healthy")?;

    let mut sender = Sender::new(&client.netns, SOURCE_PORT)?;
    // The probes are still in the socket.
    while sender.exchange(to, &sink) > 0 {}
    for target in ["", "svc jira"] {
        let answer = lab.watch(target)?.until_found(0.0, || {
            sender.send(to);
            pause(0.05);
        })?;
        found_on(&answer, "stale-conntrack", "nuc1", &[&old_endpoint, "pod shell-0", "pod jira-1"])?;
        if !target.is_empty() {
            lab.keep_recording("stale-conntrack")?;
            ensure!(sender.exchange(to, &sink) == 0, "the lab is not broken");
            fixes::apply(lab, &answer)?;
        }
    }
    sender.exchange(to, &sink);
    pause(0.2);
    ensure!(sender.exchange(to, &sink) > 0, "the fix did not work");
    Ok(())
}

fn clash(lab: &mut Lab) -> Result<()> {
    let (client, to) = (lab.shell_pod(0), lab.cluster_ip());
    lab.node(0).sh(&format!(
        "iptables-nft -t nat -I POSTROUTING -s {} -p tcp -j MASQUERADE --to-ports 40000-40001",
        client.address
    ))?;
    let mut held = Vec::new();
    let answer = lab.watch("svc jira")?.until_found(0.0, || {
        held.extend(client.netns.run(|| Ok(TcpStream::connect_timeout(&to, patience(0.3))?)));
    })?;
    found_on(&answer, "conntrack-clash", "nuc1", &["insert_failed", "--random-fully"])?;
    lab.keep_recording("conntrack-clash")
}

fn outside_client(lab: &mut Lab) -> Result<()> {
    let (address, client) =
        (lab.world.on_lan(CLIENT_HOST), Client::new(&lab.netns("client"), lab.node_port(0)));
    lab.node(0).sh(&format!("iptables-nft -I FORWARD -s {address} -j REJECT"))?;
    lab.trace("svc jira")?.is("healthy")?;
    let answer =
        lab.watch("svc jira")?.until_found(0.0, || client.check().map_or_else(|_| pause(0.2), drop))?;
    found_on(&answer, "firewall", "nuc1", &["REJECT"])?;
    let example = answer.probe(&address.to_string(), "node-port")?;
    ensure!(example.kinds("request").contains(&"dnat"), "{example:?}");
    Ok(())
}

fn last_moment(lab: &mut Lab) -> Result<()> {
    let (backend, client) = (lab.backend(), Client::new(&lab.shell_pod(0).netns, lab.cluster_ip()));
    lab.node(0).sh(&format!("ip route add prohibit {}", backend.address))?;
    let watch = lab.watch("svc jira")?;
    ensure!(client.check().is_err(), "the lab is not broken");
    found_on(&watch.stop()?, "no-route", "nuc1", &["prohibit"]).map(drop)
}

fn new_endpoint(lab: &mut Lab) -> Result<()> {
    let (watch, old) = (lab.watch("svc jira")?, lab.backend());
    let new = lab.add_backend(1)?;
    lab.stop(&new.name);
    lab.remove_pod(&old)?;
    while watch.next("endpoints")?["endpoints"] != serde_json::json!([lab.endpoint(&new)]) {}
    let client = Client::new(&lab.shell_pod(0).netns, lab.cluster_ip());
    lab.await_rules(&NODES, |rules| !rules.contains(&lab.endpoint(&old).to_string()))?;
    let answer = watch.until_found(0.0, || client.check().map_or_else(|_| pause(0.2), drop))?;
    found_on(&answer, "not-listening", "nuc2", &["pod jira-1"]).map(drop)
}

fn text(lab: &mut Lab) -> Result<()> {
    lab.node(2).sh("iptables-nft -P FORWARD DROP")?;
    let (file, client) =
        (lab.master.directory.join("watch.ntr"), Client::new(&lab.shell_pod(0).netns, lab.cluster_ip()));
    let mut command =
        lab.nettrace(&lab.node(2), &format!("watch service Jira --duration 6 --record {}", file.display()))?;
    let live = during(|| drop(client.check()), || Run::of(&mut command))?;
    ensure!(
        live.status == Some(1) && live.stdout.matches("[firewall]").count() == 1,
        "{}{}",
        live.stdout,
        live.stderr
    );
    contains(
        &live.stdout,
        &[
            "watched on nuc3",
            "A new cause",
            "wittlesouth/shell-0",
            "FORWARD policy DROP",
            "firewall on nuc3: ",
            "1 cause in 6.",
        ],
    )?;
    let later = Run::of(&mut lab.nettrace(&lab.netns("client"), &format!("explain {}", file.display()))?)?;
    let summary = live.stdout.split_once("  cause  ").context("no table")?.1;
    ensure!(later.status == Some(1), "{}", later.stderr);
    contains(&later.stdout, &[summary, "FORWARD policy DROP"])
}

fn usage(lab: &mut Lab) -> Result<()> {
    for (arguments, words) in [
        ("watch svc jira --from node/nuc1", "sends nothing"),
        ("watch -n wittlesouth", "needs a target"),
        ("watch svc jria", "Did you mean"),
        ("watch --duration 1y", "between 100ms and 7days"),
        ("svc jira -o jsonl", "only watch and follow stream"),
    ] {
        Run::of(&mut lab.nettrace_everywhere(arguments)?)?.refused(&[words])?;
    }
    let script = format!(
        "timeout 60 '{}' watch addr 10.10.0.77:80 -o jsonl | head -n 1; echo ${{PIPESTATUS[0]}}",
        built("nettrace")?.display()
    );
    contains(&Run::of(lab.node(0).command("bash").args(["-c", &script]))?.stdout, &["\"watching\"", "\n3\n"])
}

fn silent_backend(lab: &mut Lab) -> Result<()> {
    let (sound, hung) = (lab.backend(), lab.add_backend(1)?);
    lab.serve(&hung.name, &hung.netns, &format!("--http 0.0.0.0:{} --answer hang", lab.world.target_port))?;
    lab.await_endpoints()?;
    let client = Client::new(&lab.shell_pod(0).netns, lab.cluster_ip()).once();
    let answer = lab.watch("svc jira")?.until_found(0.0, || drop(client.check()))?;
    lab.keep_recording("silent-backend")?;
    found_on(&answer, "silent-backend", "nuc2", &[&hung.name])?;
    let sent = |pod| {
        let mut rows = answer.traffic["backends"].as_array().into_iter().flatten();
        rows.find(|row| row["address"] == lab.endpoint(pod).to_string())
            .and_then(|row| row["packets_out"].as_u64())
    };
    ensure!(sent(&hung) == Some(0) && sent(&sound) > Some(0), "{}", answer.traffic);

    // With no other backend to compare it with, the clients that give up show it.
    let (watch, client) = (lab.watch("svc jira")?, Client::new(&client.from, lab.endpoint(&hung)).once());
    let answer = watch.until_found(0.0, || drop(client.check()))?;
    contains(&answer.only("silent-backend")?.text(), &[&hung.name, "answers nothing"])
}
