//! What `history` makes of the monitors' records.

use std::{thread::sleep, time::SystemTime};

use anyhow::{Context as _, Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run, contains},
    client::Client,
    field::with_helpers,
    lab::Lab,
    monitors::{Monitors, Past, seconds_apart},
    scenario::Fault,
    system::{output, patience},
    traffic::during,
};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::{Test, test, without_api};

pub const IN_EACH_MODE: &[Test] = &[test("a_rule_that_came_and_went_is_named_after_a_restart", passing_rule)];

pub const TESTS: &[Test] = &[
    test("only_a_whole_record_of_working_connections_is_healthy", healthy),
    test("each_kind_of_change_is_kept_and_routine_ones_are_folded", changes),
    test("a_change_that_does_not_bear_on_the_failure_is_not_blamed", bystander_change),
    test("both_ends_of_a_loss_between_nodes_are_joined", loss_between_nodes),
    test("a_server_that_was_away_and_one_that_hung", servers),
    test("the_events_and_writes_of_what_failed_are_listed", events),
    test("a_live_trace_says_since_when", since_when),
    test("bad_usage_is_refused", usage),
];

pub const IN_A_VM: &[Test] = &[
    test("a_rule_that_came_and_went", passing_rule),
    test("a_step_of_the_clock_moves_no_episode", stepped_clock),
];

/// From the pod on the first node, each with a short wait.
pub fn call(lab: &Lab, times: usize) -> usize {
    let (to, seconds) = (lab.cluster_ip(), patience(0.6).as_secs_f64());
    let client = Client::new(&lab.shell_pod(0).netns, to)
        .with_curl(&format!("--connect-timeout {seconds} {to}"))
        .once();
    (0..times).filter(|_| client.check().is_ok()).count()
}

/// Adds a rule on the server's node, lets calls fail, and removes it. Returns both times.
pub fn pass_a_rule(lab: &Lab, calls: usize) -> Result<[SystemTime; 2]> {
    let (iptables, server) = (lab.world.iptables(), lab.backend().address);
    let change = |flag: &str| {
        lab.node(2).sh(&format!("{iptables} {flag} FORWARD -d {server} -j DROP")).map(|_| SystemTime::now())
    };
    let added = change("-I")?;
    ensure!(call(lab, calls) == 0, "the rule lets calls pass");
    let removed = change("-D")?;
    ensure!(call(lab, 3) == 3, "calls still fail");
    Ok([added, removed])
}

fn passing_rule(lab: &mut Lab) -> Result<()> {
    let mut monitors = Monitors::everywhere(lab, "")?;
    let [added, removed] = pass_a_rule(lab, 8)?;
    monitors.settle();
    monitors.stop_all()?;
    monitors.start(lab, 2, "")?;
    let past = monitors.history(lab, "svc/jira")?;
    let (episode, server) = (past.episode("firewall")?, lab.backend().address.to_string());
    contains(&past.answer.findings[0].text(), &["nuc3", "FORWARD", &server])?;
    ensure!(
        episode["clients"] == json!([lab.shell_pod(0).address])
            && episode["servers"] == json!(["jira.wittlesouth:8082"])
            && episode["connections"] == 8
            && episode["ongoing"] == false,
        "{episode:#}"
    );
    for (change, verb, time) in [("began_with", "added", added), ("ended_with", "removed", removed)] {
        let change = &episode[change];
        contains(&change["what"].to_string(), &[verb, "FORWARD", &server]).context(episode.clone())?;
        ensure!(seconds_apart(&change["time"], time)? < patience(3.5).as_secs_f64(), "{change}");
        // The legacy tables have no notifications.
        if lab.world.iptables() == "iptables-nft" {
            contains(&change["by"].to_string(), &["iptables-nft (pid "])?;
        }
    }
    monitors.history(lab, &lab.shell_pod(1).address.to_string())?.answer.blames_nothing()?;

    let [record, page] = ["history.ntr", "history.html"].map(|name| lab.master.directory.join(name));
    let files = format!("--record {} --html {}", record.display(), page.display());
    let told = Run::of(monitors.history_command(lab, &files)?.env("TZ", "Asia/Tokyo"))?.stdout;
    contains(&told, &["Asia/Tokyo (UTC+09:00)", "changed", "failing", "ended", "gap"])?;
    contains(&std::fs::read_to_string(page)?, &["<svg", "FORWARD"])?;
    let mut explain = lab.nettrace(&lab.netns("client"), &format!("explain {}", record.display()))?;
    let again = Run::of(without_api(&mut explain).env("TZ", "Asia/Tokyo"))?.stdout;
    ensure!(again == told, "the recording gives another answer:\n{again}");
    Ok(())
}

fn healthy(lab: &mut Lab) -> Result<()> {
    let never = Monitors::of(lab).history(lab, "")?.answer.is("inconclusive")?;
    contains(&never.digest(), &["Nothing is known of nuc3: no monitor has written to"])?;

    let mut monitors = Monitors::everywhere(lab, "")?;
    for from in [lab.shell_pod(0).netns, lab.node(1), lab.netns("client")] {
        Client::new(&from, lab.node_port(0)).check()?;
    }
    ensure!(call(lab, 5) == 5, "calls fail");
    Answer::of(&mut monitors.command(lab, "svc jira")?)?.is("healthy")?;
    Answer::of(&mut monitors.command(lab, "check")?)?.is("healthy")?;
    monitors.settle();
    monitors.history(lab, "")?.answer.is("healthy")?;
    monitors.history(lab, "svc/jira")?.answer.is("healthy")?;
    let unused = monitors.history(lab, "192.0.2.1:80")?.answer.is("inconclusive")?;
    contains(&unused.digest(), &["was seen to fail, and none to work"])?;

    let earlier = Past::of(&mut monitors.command(lab, "history --since 1h")?)?;
    ensure!(
        earlier.answer.verdict == "inconclusive" && earlier.list("gaps").len() == 3,
        "{}",
        earlier.fields
    );

    monitors.stop(1, Signal::SIGINT)?;
    let stopped = SystemTime::now();
    sleep(patience(2.0));
    monitors.start(lab, 1, "")?;
    monitors.settle();
    let past = monitors.history(lab, "")?;
    let gap = past.only_gap()?;
    ensure!(gap["node"] == "nuc2" && seconds_apart(&gap["from"], stopped)? < 2.0, "{gap}");
    past.answer.is("inconclusive").map(drop)
}

fn changes(lab: &mut Lab) -> Result<()> {
    let monitors = Monitors::everywhere(lab, "")?;
    let commands = [
        "ip link add spare type bridge",
        "ip link set spare up",
        "ip link set spare mtu 1300",
        "ip address add 198.51.100.1/24 dev spare",
        "ip route add blackhole 203.0.113.0/24",
        "ip rule add priority 77 to 203.0.113.0/24 lookup 7",
        "nft 'add table inet guard; add chain inet guard in { type filter hook input priority 0; }'",
        "nft add rule inet guard in tcp dport 7 drop",
        "iptables-legacy -A INPUT -p tcp --dport 9 -j REJECT",
        "iptables-nft -P FORWARD DROP",
        "sysctl net.ipv4.conf.all.rp_filter=2",
    ];
    lab.node(1).sh(&commands.join("; sleep 0.6; "))?;
    for index in 0..4 {
        lab.add_service_for(&format!("new-{index}"), lab.endpoint(&lab.backend()), 2)?;
        lab.add_pod(&format!("new-{index}"), 1, 60 + index, "new")?;
    }
    sleep(patience(2.0));
    monitors.settle();
    let past = monitors.history(lab, "")?;
    past.answer.blames_nothing()?;
    contains(&past.answer.digest(), &["On nuc2, the route `blackhole 203.0.113.0/24` can refuse a call"])?;
    let changes = past.changes();
    let expected = [
        "nuc2 added the device spare",
        "nuc2 set spare up",
        "nuc2 set the MTU of spare from 1500 to 1300",
        "nuc2 added the address 198.51.100.1/24 on spare",
        "nuc2 added the route blackhole 203.0.113.0/24",
        "nuc2 added the routing rule 77: from all to 203.0.113.0/24 lookup 7",
        "tcp dport 7 drop (table inet guard) by nft (pid ",
        "--dport 9 -j REJECT",
        "nuc2 set the policy of FORWARD to",
        "nuc2 set net.ipv4.conf.all.rp_filter from 0 to 2",
    ];
    contains(&changes, &expected)?;
    for routine in ["nuc2 changed the rules of kube-proxy", "nuc2 pods' ports"] {
        ensure!(changes.matches(routine).count() == 1, "{routine} is not there once in:\n{changes}");
    }
    ensure!(!changes.contains("KUBE-"), "{changes}");
    Ok(())
}

fn bystander_change(lab: &mut Lab) -> Result<()> {
    lab.node(2).sh(&format!("iptables-nft -I FORWARD -d {} -j DROP", lab.backend().address))?;
    let monitors = Monitors::everywhere(lab, "")?;
    lab.node(2).sh("iptables-nft -I FORWARD -d 192.0.2.1 -j DROP; ip route add blackhole 203.0.113.0/24")?;
    let past = during(
        || _ = call(lab, 1),
        || {
            monitors.settle();
            monitors.history(lab, "")
        },
    )?;
    let episode = past.episode("firewall")?;
    ensure!(episode["began_with"].is_null() && episode["ongoing"] == true, "{episode:#}");
    contains(&past.changes(), &["192.0.2.1", "203.0.113.0/24"])
}

fn loss_between_nodes(lab: &mut Lab) -> Result<()> {
    let mut monitors = Monitors::everywhere(lab, "")?;
    lab.rule_in_lan(&format!(
        "ip daddr {{ {}, {} }} drop",
        lab.world.node_address(2),
        lab.backend().address
    ))?;
    ensure!(call(lab, 5) == 0, "calls work");
    monitors.stop_all()?;
    let past = monitors.history(lab, "svc/jira")?;
    past.episode("lost-between-nodes")?;
    ensure!(past.answer.findings[0].nodes == ["nuc1", "nuc3"], "{}", past.answer.digest());

    // The server's node may have dropped them itself.
    std::fs::remove_dir_all(monitors.directory(lab, 2))?;
    let past = monitors.history(lab, "svc/jira")?;
    ensure!(past.list("unexplained").len() == 1, "{:#}", past.fields);
    past.answer.is("inconclusive").map(drop)
}

fn servers(lab: &mut Lab) -> Result<()> {
    let (monitors, server) = (Monitors::everywhere(lab, "")?, lab.shell_pod(2).address);
    with_helpers(lab, "serve hung pod-shell-2 7002 hang")?;
    let fail = |port: u16| {
        let client = Client::new(&lab.shell_pod(0).netns, (server, port)).once();
        (0..6).try_for_each(|_| client.check().err().context("it works").map(drop))
    };
    let read = fail(7001).and_then(|()| fail(7002)).and_then(|()| {
        monitors.settle();
        [7001, 7002].into_iter().map(|port| monitors.history(lab, &format!("{server}:{port}"))).collect()
    });
    let answers: Vec<Past> = with_helpers(lab, "stop_all").and(read)?;
    for (past, cause) in answers.iter().zip(["not-listening", "silent-backend"]) {
        ensure!(past.episode(cause)?["connections"] == 6, "{:#}", past.fields);
    }
    Ok(())
}

fn events(lab: &mut Lab) -> Result<()> {
    let monitors = Monitors::everywhere(lab, "")?;
    pass_a_rule(lab, 4)?;
    lab.patch_service(&json!({"sessionAffinity": "ClientIP"}))?;
    for service in ["jira", "unrelated"] {
        let event = json!({
            "metadata": {"name": service}, "type": "Warning", "reason": "SyncFailed", "message": "token=hunter22",
            "involvedObject": {"kind": "Service", "namespace": "wittlesouth", "name": service},
            "lastTimestamp": humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        });
        lab.add_object("/api/v1/namespaces/wittlesouth/events", &event)?;
    }
    monitors.settle();
    let changes = monitors.history(lab, "")?.changes();
    contains(&changes, &["wrote Service wittlesouth/jira", "Service wittlesouth/jira: SyncFailed"])?;
    ensure!(!changes.contains("unrelated") && !changes.contains("hunter22"), "{changes}");
    Ok(())
}

fn since_when(lab: &mut Lab) -> Result<()> {
    let monitors = Monitors::everywhere(lab, "")?;
    lab.node(2).sh(&format!("iptables-nft -I FORWARD -d {} -j DROP", lab.backend().address))?;
    let trace = || Answer::of(&mut monitors.command(lab, "svc jira")?);
    let unmet = trace()?;
    ensure!(unmet.note("since").is_err(), "no real call has failed yet: {}", unmet.digest());
    let answer = during(
        || _ = call(lab, 1),
        || {
            sleep(patience(4.0));
            monitors.settle();
            trace()
        },
    )?;
    answer.only("firewall")?;
    let since = answer.note("since")?;
    contains(&since.summary, &["have been failing for"])?;
    contains(since.next.as_deref().unwrap_or_default(), &["nettrace history --since"])
}

fn stepped_clock(lab: &mut Lab) -> Result<()> {
    nettrace_lab::system::guest()?;
    let step = |seconds: i32| output(lab.node(0).command("date").arg(format!("--set={seconds} seconds")));
    let monitors = Monitors::everywhere(lab, "--keep 1h")?;
    let [added, _] = pass_a_rule(lab, 4)?;
    monitors.settle();
    step(7200)?;
    monitors.settle();
    let past = Past::of(without_api(&mut monitors.history_command(lab, "--nodes nuc1,nuc2,nuc3")?));
    let past = step(-7200).and(past)?;
    let began = &past.episode("firewall")?["began_with"]["time"];
    ensure!((seconds_apart(began, added)? - 7200.0).abs() < 10.0, "{:#}", past.fields);
    ensure!(past.list("gaps").is_empty(), "{:#}", past.fields);
    contains(&past.changes(), &["nuc3 the clock stepped by +7"])
}

fn usage(lab: &mut Lab) -> Result<()> {
    let monitors = Monitors::everywhere(lab, "")?;
    let taken = format!("monitor --dir {}", monitors.directory(lab, 0).display());
    for (arguments, words) in [
        (taken.as_str(), "another monitor is writing there"),
        ("monitor --dir /proc/nothing", "cannot keep the history in /proc/nothing"),
        ("monitor --max-size 10K", "between 1M and 64G"),
        ("monitor --max-size lots", "such as 256M"),
        ("monitor --metrics 9469", "such as 127.0.0.1:9469"),
        ("monitor --launch", "manifest --monitor"),
        ("history --since yesterday", "such as 2h, 03:12"),
        ("history --since 1h --until 2h", "not before the end"),
        ("history --at 2999-01-01T00:00:00Z", "in the future"),
        ("history svc/absent", "absent"),
        ("history svc/jira:8082", "all of a Service's ports"),
        ("policy -f /nonexistent", "cannot use /nonexistent"),
    ] {
        Run::of(&mut lab.nettrace(&lab.node(0), arguments)?)?
            .refused(&[words])
            .context(arguments.to_owned())?;
    }
    Ok(())
}

/// What monitors make of faults of the catalogue. They send no probe and read no API, so they know less than a trace.
pub const OF_FAULTS: &[(&str, &str)] = &[
    ("bpf-drop-tc", "bpf-drop"),
    ("bpf-drop-xdp", "inconclusive"),
    ("firewall-forward-policy", "firewall"),
    ("firewall-overlay-port", "firewall"),
    ("firewall-reply", "firewall"),
    ("forwarding-off", "forwarding-off"),
    ("link-down-pod-port", "inconclusive"),
    ("link-down-tunnel", "link-down"),
    ("lost-between-nodes-overlay", "located lost-between-nodes"),
    ("no-endpoints-unready", "located no-endpoints"),
    ("no-local-endpoints", "located no-local-endpoints"),
    ("no-route-blackhole", "inconclusive"),
    ("no-route-default", "inconclusive"),
    ("no-route-rule", "inconclusive"),
    ("not-listening-loopback", "not-listening"),
    ("rp-filter", "rp-filter"),
];

pub fn of_fault(lab: &Lab, fault: &Fault, expected: &str) -> Result<()> {
    let (mut monitors, client) = (Monitors::everywhere(lab, "")?, &fault.client);
    let call = || client.check().map_or_else(|_| sleep(patience(0.1)), drop);
    during(call, || {
        sleep(patience(6.0));
        monitors.stop_all()
    })?;
    let answer = monitors.history(lab, "")?.answer;
    ensure!(
        answer.headline().split(" on ").next() == Some(expected),
        "expected {expected}: {}",
        answer.digest()
    );
    ensure!(answer.findings.len() <= 1, "{}", answer.digest());
    answer.findings.iter().filter(|each| !each.is_located()).try_for_each(|proven| fault.check_nodes(proven))
}
