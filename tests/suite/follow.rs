//! Packets that match a filter, across the lab's nodes.

use std::{
    io::Write as _,
    net::{IpAddr, SocketAddr, TcpStream, UdpSocket},
    path::Path,
    process::Command,
    thread::sleep,
};

use anyhow::{Context as _, Result, ensure};
use itertools::Itertools as _;
use nettrace_lab::{
    answer::{Run, contains},
    client::Client,
    fixes,
    follow::Follow,
    lab::Lab,
    strangers::{self, Guarded},
    system::{Netns, output, patience},
    traffic::{self, Sender, during, udp_socket},
};
use serde_json::Value;
use socket2::{Domain, Socket, Type};

use crate::{Test, test, without_api};

pub const TESTS: &[Test] = &[
    test("a_packet_that_matches_before_nat_is_followed_to_its_pod", through_nat),
    test("a_drop_on_another_node_has_its_cause_and_rule", dropped),
    test("a_dropped_ping_has_its_rule_in_the_legacy_engine_too", pings),
    test("arp_is_followed_to_whoever_has_the_address", arp),
    test("ipv6_pings_and_neighbour_discovery", ipv6).shaped(|world| world.dual_stack = true),
    test("an_inner_header_matches_where_the_tunnel_is_dropped", inner_header),
    test("a_payload_in_pages_matches", payload),
    test("only_headers_are_kept_of_any_protocol", headers_only),
    test("a_loss_between_nodes_is_told_from_a_packet_that_left", lost),
    test("alike_journeys_are_grouped_unless_verbose", grouped),
    test("a_flood_is_sampled_in_flat_memory", flood),
    test("an_unrelated_flood_does_not_hide_a_journey", unrelated_flood),
    test("bad_usage_is_refused", usage),
];

pub const IN_A_VM: &[Test] = &[test("functions_are_added_to_the_way_on_every_node", functions)];

fn pause(seconds: f64) {
    sleep(patience(seconds));
}

fn ping(from: &Netns, to: IpAddr, count: u32) {
    let _ = from.sh(&format!("ping -q -c {count} -i 0.3 -W 0.3 {to}"));
}

fn call(lab: &Lab) -> Result<()> {
    Client::new(&lab.shell_pod(0).netns, lab.cluster_ip()).once().check()
}

fn syns_to(address: SocketAddr) -> String {
    format!("'dst host {} and tcp[tcpflags] = tcp-syn'", address.ip())
}

/// Each hop as its node and its kind.
fn way(journey: &Value) -> Vec<String> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    journey["hops"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|hop| format!("{} {}", text(&hop["node"]), text(&hop["kind"])))
        .collect()
}

/// The one journey of this kind.
fn only(run: &Run, kind: &str, outcome: &str, node: &str) -> Result<Value> {
    let journey = run.journeys()?.into_iter().filter(|each| each["kind"] == kind).exactly_one().ok();
    let journey = journey.with_context(|| format!("not one {kind}: {}{}", run.stdout, run.stderr))?;
    ensure!(journey["outcome"] == outcome && journey["node"] == node, "{journey}");
    Ok(journey)
}

fn is_whole(journey: &Value) -> bool {
    let way = way(journey);
    let mut hops = way.iter();
    ["nuc1 transmit", "nuc1 dnat", "nuc1 encap", "nuc3 receive", "nuc3 decap", "nuc3 receive"]
        .iter()
        .all(|wanted| hops.any(|hop| hop == wanted))
}

fn through_nat(lab: &mut Lab) -> Result<()> {
    let (pcap, endpoint) = (lab.master.directory.join("follow.pcapng"), lab.endpoint(&lab.backend()));
    let before =
        lab.follow(&format!("{} --count 1 -o json --pcap {}", syns_to(lab.cluster_ip()), pcap.display()))?;
    let after = lab.follow(&format!("{} --count 1 -o json", syns_to(endpoint)))?;
    call(lab)?;
    for run in [before.wait()?, after.wait()?] {
        let journey = only(&run, "TCP SYN", "arrived", "nuc3")?;
        ensure!(
            run.status == Some(0)
                && is_whole(&journey)
                && journey["destination"] == lab.cluster_ip().to_string(),
            "{journey}"
        );
    }
    let read = output(Command::new("tshark").arg("-r").arg(&pcap).args([
        "-Y",
        "udp.port == 8472",
        "-T",
        "fields",
        "-e",
        "frame.interface_name",
    ]))?;
    contains(&read, &["nuc1/eth0", "nuc3/eth0"])
}

fn dropped(lab: &mut Lab) -> Result<()> {
    let endpoint = lab.endpoint(&lab.backend());
    lab.node(2).sh(&format!(
        "iptables-nft -I FORWARD -p tcp --dport {} -m comment --comment closed -j DROP",
        endpoint.port()
    ))?;
    let follow = lab.follow(&format!("host {} --count 1 -o json", lab.cluster_ip().ip()))?;
    let (client, to) = (lab.shell_pod(0).netns, lab.cluster_ip());
    ensure!(
        client.run(|| Ok(TcpStream::connect_timeout(&to, patience(4.5))?)).is_err(),
        "the rule does not drop"
    );
    let run = follow.wait()?;
    let journey = only(&run, "TCP SYN", "dropped", "nuc3")?;
    ensure!(
        run.status == Some(1) && journey["cause"] == "firewall" && journey["rule"]["chain"] == "FORWARD",
        "{journey}"
    );
    contains(&journey["rule"]["text"].to_string(), &["closed"])?;
    let finding = serde_json::from_value(journey["finding"].clone())?;
    let guarded = Guarded::of("tcp", journey["hops"].as_array().context("no hops")?).context("no drop")?;
    strangers::stay_out(lab, &guarded, true, |lab| {
        fixes::run_commands(lab, &finding).and_then(|()| call(lab))
    })
}

fn pings(lab: &mut Lab) -> Result<()> {
    let (client, server) = (lab.shell_pod(0), lab.backend());
    let follow = lab.follow("icmp --count 2 -o json")?;
    ping(&client.netns, server.address.into(), 1);
    let run = follow.wait()?;
    only(&run, "ICMP echo request", "arrived", "nuc3")?;
    only(&run, "ICMP echo reply", "arrived", "nuc1")?;
    for program in ["iptables-nft", "iptables-legacy"] {
        lab.node(2).sh(&format!("{program} -I FORWARD -p icmp -m comment --comment no-pings -j DROP"))?;
        let follow = lab.follow("icmp --count 1")?;
        let run = during(|| ping(&client.netns, server.address.into(), 2), || follow.wait())?;
        contains(
            &run.stdout,
            &["ICMP echo request", "DROPPED", "no-pings", program, "dropped on nuc3 [firewall]"],
        )?;
        ensure!(!run.stdout.contains("ACCEPT") && !run.stdout.contains(":0 "), "{}", run.stdout);
        lab.node(2).sh(&format!("{program} -D FORWARD 1"))?;
    }
    Ok(())
}

fn arp(lab: &mut Lab) -> Result<()> {
    let (there, nobody) = (lab.world.node_address(1), lab.world.on_lan(77));
    let follow =
        lab.follow(&format!("'arp host {there} and {}' --count 2 -o json", lab.world.node_address(0)))?;
    lab.node(0).sh("ip neigh flush dev eth0")?;
    ping(&lab.node(0), there.into(), 1);
    let run = follow.wait()?;
    only(&run, "ARP request", "arrived", "nuc2")?;
    only(&run, "ARP reply", "arrived", "nuc1")?;

    let follow = lab.follow(&format!("host {nobody} --duration {}", patience(1.0).as_secs()))?;
    ping(&lab.node(0), nobody.into(), 1);
    let text = follow.wait()?.stdout;
    contains(&text, &["ARP request", &format!("no traced node or pod has {nobody}")])
}

fn ipv6(lab: &mut Lab) -> Result<()> {
    let server = lab.backend();
    let address = server
        .netns
        .sh("ip -6 -o address show scope global | awk '{print $4}' | cut -d/ -f1")?
        .trim()
        .parse()?;
    let follow =
        lab.follow(&format!("'icmp6 and (host {address} or icmp6[0] = icmp6-neighborsolicit)' -o json"))?;
    lab.shell_pod(0).netns.sh("ip -6 neigh flush all")?;
    ping(&lab.shell_pod(0).netns, address, 1);
    pause(1.5);
    let run = follow.stop()?;
    only(&run, "ICMP echo request", "arrived", "nuc3")?;
    only(&run, "ICMP echo reply", "arrived", "nuc1")?;
    contains(&run.stdout, &["ICMP neighbour solicitation"])
}

fn inner_header(lab: &mut Lab) -> Result<()> {
    lab.node(2).sh("iptables-nft -I INPUT -p udp --dport 8472 -j DROP")?;
    let filter = format!("follow icmp and dst {} --count 1 -o json", lab.backend().address);
    let follow = Follow::start(without_api(&mut lab.nettrace(&lab.node(2), &filter)?))?;
    let (client, to) = (lab.shell_pod(0).netns, lab.backend().address);
    let journeys = during(|| ping(&client, to.into(), 2), || follow.wait())?.journeys()?;
    let [journey] = &journeys[..] else { anyhow::bail!("{journeys:?}") };
    ensure!(
        journey["rule"]["chain"] == "INPUT" && journey["hops"][0]["tunnel"]["kind"] == "vxlan",
        "{journey}"
    );
    // Without the API, the sender of a real packet may be anyone, and the tunnel must not be opened to it.
    contains(
        &journey["finding"]["fix"].to_string(),
        &["accept this traffic", "10.10.0.11 is not known as a node's address"],
    )
}

fn payload(lab: &mut Lab) -> Result<()> {
    let follow = lab.follow("'tcp[((tcp[12] & 0xf0) >> 2):4] = 0x47455420' --count 1 -o json --payload")?;
    call(lab)?;
    let journey = only(&follow.wait()?, "TCP ACK", "arrived", "nuc3")?;
    ensure!(is_whole(&journey), "{journey}");
    Ok(())
}

fn headers_only(lab: &mut Lab) -> Result<()> {
    const MARK: &str = "Zq";
    let (client, to) = (lab.shell_pod(0).netns, lab.backend().address);
    let files = ["headers.pcapng", "whole.pcapng"].map(|name| lab.master.directory.join(name));
    let headers = lab.follow(&format!("host {to} -o json --pcap {}", files[0].display()))?;
    let whole = lab.follow(&format!("host {to} --payload --pcap {}", files[1].display()))?;
    // Both get an ICMP error that quotes them, and the datagram travels in fragments.
    client.run(|| {
        let raw = Socket::new(Domain::IPV4, Type::RAW, Some(253.into()))?;
        raw.send_to(MARK.repeat(20).as_bytes(), &SocketAddr::from((to, 0)).into())?;
        Ok(UdpSocket::bind("0.0.0.0:0")?.send_to(MARK.repeat(1000).as_bytes(), (to, 9))?)
    })?;
    client.sh(&format!("ping -q -c 1 -p 5a71 {to}"))?;
    pause(1.5);
    whole.stop()?;
    contains(
        &headers.stop()?.stdout,
        &["IP protocol 253", "IP fragment", "ICMP port unreachable", "ICMP echo reply"],
    )?;
    let marked = |file: &Path| {
        output(
            Command::new("tshark")
                .arg("-r")
                .arg(file)
                .args(["-Y", &format!("frame contains \"{MARK}{MARK}\"")]),
        )
    };
    let leaked = marked(&files[0])?;
    ensure!(leaked.is_empty() && !marked(&files[1])?.is_empty(), "{leaked}");
    Ok(())
}

fn lost(lab: &mut Lab) -> Result<()> {
    lab.rule_in_lan("udp dport 8472 drop")?;
    let (client, gateway) = (lab.shell_pod(0).netns, lab.world.on_lan(1));
    let follow = lab.follow("'icmp[icmptype] = icmp-echo' --count 5 -o json")?;
    pause(0.6);
    ping(&lab.node(0), gateway.into(), 1);
    ping(&client, lab.backend().address.into(), 4);
    let run = follow.wait()?;
    let ends = run
        .journeys()?
        .iter()
        .map(|each| format!("{} {}", each["outcome"], each["node"]).replace('"', ""))
        .collect_vec();
    ensure!(
        ends == ["left nuc1", "lost nuc1", "lost nuc1", "lost nuc1", "lost nuc1"] && run.status == Some(1),
        "{}",
        run.stdout
    );
    contains(&run.stdout, &["never got to nuc3 [lost-between-nodes]"])
}

fn grouped(lab: &mut Lab) -> Result<()> {
    let arguments = format!("{} --count 5", syns_to(lab.cluster_ip()));
    let (brief, verbose) = (lab.follow(&arguments)?, lab.follow(&format!("{arguments} -v"))?);
    (0..6).try_for_each(|_| call(lab))?;
    let [brief, verbose] = [brief.wait()?.stdout, verbose.wait()?.stdout];
    let shown = |text: &str| text.matches("arrived on nuc3 in pod jira-0").count();
    ensure!((shown(&brief), shown(&verbose)) == (1, 5), "{brief}{verbose}");
    contains(
        &brief,
        &["(pod shell-0) ->", "DNAT", "VXLAN", "#1  5 packets  arrived", "The filter matched 5 packets"],
    )
}

fn resident_kib(follow: &Follow) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", follow.process.id()))?;
    Ok(status
        .split("VmRSS:")
        .nth(1)
        .and_then(|rest| rest.split_whitespace().next())
        .context("no size")?
        .parse()?)
}

fn flood(lab: &mut Lab) -> Result<()> {
    let (server, client) = (lab.shell_pod(2), lab.backend());
    let (sink, mut sender) = (udp_socket(&server.netns, 9000)?, Sender::new(&client.netns, 40_000)?);
    let send = || _ = sender.exchange((server.address, 9000).into(), &sink);
    let (run, early, late) = during(send, || {
        // With its agent in the same process.
        let follow = Follow::start(&mut lab.nettrace(&lab.node(2), "follow udp port 9000")?)?;
        pause(3.0);
        let early = resident_kib(&follow)?;
        pause(5.0);
        let late = resident_kib(&follow)?;
        Ok((follow.stop()?, early, late))
    })?;
    ensure!(late < early + 8192, "from {early} KiB to {late}");
    contains(&run.stdout, &["only a sample is followed", "The filter matched about ", "arrived on nuc3"])?;
    let estimate = run
        .stdout
        .split("matched about ")
        .nth(1)
        .and_then(|rest| rest.split(' ').next())
        .context("no count")?;
    ensure!(
        (sender.sent / 4..sender.sent * 5 / 4).contains(&estimate.parse()?),
        "{estimate} of {}",
        sender.sent
    );
    Ok(())
}

fn unrelated_flood(lab: &mut Lab) -> Result<()> {
    let server = lab.shell_pod(2);
    let (mut client, mut sink) =
        traffic::connection(&lab.shell_pod(0).netns, (server.address, 9000).into(), &server.netns, 9000)?;
    std::thread::spawn(move || std::io::copy(&mut sink, &mut std::io::sink()));
    client.set_nodelay(true)?;
    let run = during(
        || _ = client.write_all(&[0; 2000]),
        || {
            let follow = lab.follow(&format!("{} --count 1 -o json", syns_to(lab.cluster_ip())))?;
            lab.shell_pod(0).netns.run(|| Ok(TcpStream::connect(lab.cluster_ip())?))?;
            follow.wait()
        },
    )?;
    let journey = only(&run, "TCP SYN", "arrived", "nuc3")?;
    ensure!(is_whole(&journey) && journey["stands_for"] == 1, "{journey}");
    Ok(())
}

fn usage(lab: &mut Lab) -> Result<()> {
    let cases: [(&str, &[&str]); 7] = [
        ("follow 'tcp prot 80'", &["cannot compile the filter: syntax error at \"prot 80\""]),
        ("watch 'tcp port 80'", &["follow 'tcp port 80'"]),
        ("watch --duration 5 host 10.0.0.1 -v", &["follow 'host 10.0.0.1'"]),
        ("follow icmp --from node/nuc1", &["follow sends nothing"]),
        ("follow icmp --html page.html", &["use --pcap"]),
        ("follow icmp --max-loss 1%", &["go with a trace"]),
        ("follow icmp --functions no_such_function", &["no node can probe these functions"]),
    ];
    for (arguments, words) in cases {
        Run::of(&mut lab.nettrace(&lab.node(0), arguments)?)?.refused(words)?;
    }
    let pcap = lab.master.directory.join("empty.pcapng");
    let run = lab.follow(&format!("host 203.0.113.9 --duration 300ms --pcap {}", pcap.display()))?.wait()?;
    ensure!(run.status == Some(3), "{:?}", run.status);
    contains(&run.stdout, &["No packet matched"])?;
    ["tcpdump", "tshark"]
        .iter()
        .try_for_each(|reader| output(Command::new(reader).arg("-r").arg(&pcap)).map(drop))
}

fn functions(lab: &mut Lab) -> Result<()> {
    Run::of(&mut lab.nettrace(&lab.node(0), "follow icmp --functions '*'")?)?
        .refused(&["and the limit is 100"])?;
    let follow = lab.follow(&format!(
        "{} --count 1 -o json --functions 'ip_forward*,udp_rcv,tcp_conn_request'",
        syns_to(lab.cluster_ip())
    ))?;
    call(lab)?;
    let journey = only(&follow.wait()?, "TCP SYN", "arrived", "nuc3")?;
    let calls = journey["hops"].as_array().into_iter().flatten().filter(|hop| hop["kind"] == "call");
    let calls = calls
        .map(|hop| format!("{} {}", hop["node"], hop["function"]).replace('"', ""))
        .filter(|call| !call.contains("forward_"))
        .collect_vec();
    ensure!(
        calls == ["nuc1 ip_forward", "nuc3 udp_rcv", "nuc3 ip_forward", "nuc3 tcp_conn_request"],
        "{calls:?}"
    );
    Ok(())
}
