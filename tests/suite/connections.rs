//! Real connections: `app`, `why`, and what a watch makes of sockets. The faults are the scripts in `field/connections`.

use std::{io::Write as _, net::TcpStream, process::Stdio, thread::sleep, time::Duration};

use anyhow::{Context as _, Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run, contains},
    client::Client,
    field::with_helpers,
    lab::{Lab, Mesh},
    scenarios,
    system::eventually,
    traffic::during,
    watch::Watch,
};

use crate::{Test, reduced, test};

pub const TESTS: &[Test] = &[
    test("four_dependencies_are_listed_by_the_names_that_are_called", four_dependencies).with_dns(),
    test("idle_pools_one_way_protocols_and_long_polls_are_no_faults", quiet_protocols).with_dns(),
    test("datagrams_that_are_refused", refused_datagrams).with_dns(),
    test("a_workload_that_calls_nothing_is_not_healthy", no_calls),
    test("a_sidecars_calls_are_apart_from_its_applications", sidecar),
    test("a_node_without_btf_polls_its_sockets", polled).with_dns(),
    test("a_rule_that_takes_anothers_place_is_a_finding_of_its_own", replaced_rule),
    test("a_watch_at_rest_wakes_for_a_failure", rest),
    test("why_traces_what_curl_and_the_api_server_report", why),
    test("bad_usage_is_refused", usage),
];

/// Runs `work` while what these commands have started in the background goes on.
fn beside<T>(lab: &Lab, commands: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let result = with_helpers(lab, commands).and_then(|_| work());
    with_helpers(lab, "stop_all").and(result)
}

fn has_states(answer: &Answer, expected: &[&str]) -> Result<()> {
    ensure!(answer.states() == expected, "{:?} in {}", answer.states(), answer.digest());
    Ok(())
}

fn four_dependencies(lab: &mut Lab) -> Result<()> {
    lab.add_pod("redis-0", 2, 40, "redis")?;
    let checkout = || drop(with_helpers(lab, "checkout"));
    beside(lab, "dependencies", || {
        eventually("it works", || with_helpers(lab, "checkout"))?;
        let page = lab.master.directory.join("app.html");
        let answer =
            during(checkout, || lab.trace(&format!("app pod/app-0 --duration 5 --html {}", page.display())))?;
        let answer = answer.is("healthy")?;
        has_states(&answer, &["db.prod:5432 ok", "jira:8082 ok", "redis:6379 ok", "shop.example:7000 ok"])?;
        for each in &answer.dependencies {
            let is_counted = (2..=4).contains(&each.connections) && each.failed == 0;
            ensure!(is_counted && each.round_trip_ms.is_some() && each.processes == ["python3"], "{each:?}");
        }
        ensure!(answer.probes.is_empty(), "it sent probes");
        contains(&answer.digest(), &["neither called nor connected in those 5 s"])?;
        contains(
            &std::fs::read_to_string(page)?,
            &["id=\"dependencies\"", "<svg class=\"calls\"", "redis:6379"],
        )
    })
}

fn quiet_protocols(lab: &mut Lab) -> Result<()> {
    let commands = r#"serve pool far 7001; serve stream far 7002 hang; serve lines far 7003 hang; serve poll far 7004 hold
        start client client nsenter --mount --net --target "$(cat "$DIR/pod-app-0/pid")" "${WORKLOAD[@]}" quiet_protocols shop.example
        sleep 2"#;
    beside(lab, commands, || {
        let watch = Watch::start(&mut lab.nettrace_everywhere("watch pod app-0")?)?;
        let answer = lab.trace("app pod/app-0 --duration 6")?.is("healthy")?;
        let states = [
            "shop.example:7001 idle",
            "shop.example:7002 ok",
            "shop.example:7003 ok",
            "shop.example:7004 ok",
        ];
        has_states(&answer, &states)?;
        has_states(&watch.stop()?.is("healthy")?, &states)
    })
}

fn refused_datagrams(lab: &mut Lab) -> Result<()> {
    let server = lab.backend().address;
    beside(lab, &format!(r#"start client pod-app-0 "${{WORKLOAD[@]}}" datagrams {server}:8125"#), || {
        let unasked = lab.trace("app pod/app-0 --duration 1")?.is("inconclusive")?;
        ensure!(unasked.probes.is_empty(), "it sent a datagram without --udp");
        let answer = lab.trace("app pod/app-0 --duration 1 --udp")?;
        has_states(&answer, &["pod jira-0:8125/udp refused"])?;
        contains(&answer.only("not-listening")?.text(), &["UDP", "8125"])
    })
}

fn no_calls(lab: &mut Lab) -> Result<()> {
    let answer = lab.trace("app pod/shell-0 --duration 0.5")?.is("inconclusive")?;
    has_states(&answer, &[]).and(contains(&answer.digest(), &["No call was seen to work"]))
}

fn sidecar(lab: &mut Lab) -> Result<()> {
    let pod = lab.shell_pod(0);
    lab.add_to_mesh(&pod, Mesh::Sidecar)?;
    let client = Client::new(&pod.netns, lab.cluster_ip()).once();
    let answer =
        during(|| drop(client.check()), || lab.trace("app pod/shell-0 --duration 2"))?.is("healthy")?;
    has_states(&answer, &["jira.wittlesouth:8082 ok"; 2])?;
    let of_proxy = answer.dependencies.iter().filter(|each| each.processes == ["haproxy"]);
    ensure!(of_proxy.count() == 1, "{:?}", answer.dependencies);
    Ok(())
}

fn polled(lab: &mut Lab) -> Result<()> {
    let call = || drop(with_helpers(lab, r#"in_pod app-0 "${WORKLOAD[@]}" call_twice shop.example:7000"#));
    beside(lab, "serve shop far 7000", || {
        let observe =
            || during(call, || lab.answer(reduced::without_btf(lab, "app pod/app-0 --duration 7")?));
        contains(&observe()?.is("inconclusive")?.digest(), &["only polled, because the kernel has no BTF"])?;
        with_helpers(lab, "forget_idle_flows")?;
        contains(&observe()?.only("connection-stalled")?.text(), &["shop.example:7000", "after 2 s idle"])
    })
}

fn replaced_rule(lab: &mut Lab) -> Result<()> {
    let (node, client, to) = (lab.node(2), lab.shell_pod(0).netns, lab.cluster_ip());
    let rule =
        |comment: &str| format!("FORWARD 1 -p tcp --dport 8082 -m comment --comment {comment} -j DROP");
    node.sh(&format!("iptables-nft -I {}", rule("first-guard")))?;
    let watch = lab.watch("svc jira")?;
    let call = || drop(client.run(|| Ok(TcpStream::connect_timeout(&to, Duration::from_millis(200))?)));
    during(call, || {
        watch.next("finding")?;
        sleep(Duration::from_secs(1));
        node.sh(&format!("iptables-nft -R {}", rule("second-guard")))?;
        watch.next("finding").map(|_| sleep(Duration::from_secs(1)))
    })?;
    let answer = watch.stop()?;
    let with = |comment: &str| {
        answer.findings.iter().find(|each| each.text().contains(comment)).context(answer.digest())
    };
    let (first, second) = (with("first-guard")?, with("second-guard")?);
    ensure!(answer.findings.len() == 2 && first.packets > 0 && second.packets > 0, "{}", answer.digest());
    let times = [&first.first_seen, &first.last_seen, &second.first_seen, &second.last_seen];
    ensure!(times.is_sorted() && times[0].is_some() && times[0] < times[3], "{times:?}");
    Ok(())
}

fn rest(lab: &mut Lab) -> Result<()> {
    let client = Client::new(&lab.shell_pod(0).netns, lab.cluster_ip()).once();
    let watch = lab.watch("svc jira")?;
    let call = || client.check().map_or_else(drop, |()| sleep(Duration::from_millis(50)));
    during(call, || {
        while watch.next("counts")?["traffic"]["resting_seconds"].as_f64() < Some(1.0) {}
        lab.node(2)
            .sh("iptables-nft -I FORWARD -p tcp --dport 8082 -m comment --comment late-guard -j DROP")?;
        watch.next("finding")
    })?;
    let answer = watch.stop()?;
    contains(&answer.only("firewall")?.text(), &["late-guard"])?;
    ensure!(answer.hops().any(|hop| hop["node"] == "nuc1"), "the drop has no path: {:?}", answer.probes);
    let called = answer.dependencies.first().context("no connection was counted")?;
    ensure!(called.connections > 50 && called.processes.len() == 1, "{called:?}");
    Ok(())
}

fn why(lab: &mut Lab) -> Result<()> {
    let trace = |lab: &Lab, message: &str| {
        let mut command = lab.nettrace_everywhere("why - -o json")?;
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        process.stdin.take().context("no input")?.write_all(message.as_bytes())?;
        let run = Run::from_output(process.wait_with_output()?)?;
        ensure!(!run.stdout.contains("hunter2") && !run.stderr.contains("hunter2"), "{}", run.stderr);
        Ok((Answer::from_run(&run)?, run.stderr))
    };
    lab.node(2).sh("iptables-nft -I FORWARD -p tcp --dport 8082 -m comment --comment guard -j REJECT")?;
    let url = format!("http://ann:hunter2@{}/?token=hunter2", lab.cluster_ip());
    let curl = Run::of(lab.shell_pod(0).netns.command("curl").args(["--silent", "--show-error", &url]))?;
    let (answer, said) = trace(lab, &format!("GET {url} failed\r\n{}", curl.stderr))?;
    contains(&said, &[format!("took {}.", lab.cluster_ip())]).and(answer.only("firewall"))?;
    lab.node(2).sh("iptables-nft -D FORWARD 1")?;

    (scenarios::webhook::POLICY.break_it)(lab)?;
    let create = r#"echo '{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a", "labels": {"validated": "yes"}}}' | kubectl create --dry-run=server -f -"#;
    let refusal =
        eventually("the webhook fails", || with_helpers(lab, create).err().context("it still works"))?;
    let (answer, said) = trace(lab, &format!("{refusal:#}"))?;
    contains(&said, &["the API server's call to"])
        .and(contains(&answer.only("network-policy")?.text(), &["from apiserver"]))
}

fn usage(lab: &mut Lab) -> Result<()> {
    for (arguments, words) in [
        ("app node/nuc1", "it must be deploy/"),
        ("deploy/nothing", "no Deployment named nothing"),
        ("app pod/shell-0 --from pod/shell-1", "do not apply"),
        ("app pod/kube-system/kube-proxy-0", "pod/kube-system/kube-proxy-0"),
        ("why 'login failed for password hunter2'", "names no address"),
        ("why 'dial tcp 127.0.0.1:5432: connect: connection refused'", "--from"),
    ] {
        let run = Run::of(&mut lab.nettrace_everywhere(arguments)?)?;
        run.refused(&[words])?;
        ensure!(!run.stderr.contains("hunter2"), "{}", run.stderr);
    }
    Ok(())
}
