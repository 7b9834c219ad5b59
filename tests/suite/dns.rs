//! Names, resolved as each pod resolves them. The faults of DNS are in the catalogue.

use std::{collections::BTreeSet, fs, net::IpAddr};

use anyhow::{Context as _, Result, ensure};
use itertools::Itertools as _;
use nettrace_lab::{
    answer::{Answer, Run, Step, contains},
    client::dig,
    lab::{EMPTY_DOMAIN, FORWARD, Lab, MANY, NODE_CACHE, Pod, SEVERAL, SEVERAL_ADDRESSES, SHOP},
    scenarios::{DATABASE_FROM_APP, SHOP_FROM_APP},
};
use serde_json::json;

use crate::{Test, test};

const fn with_dns(name: &'static str, run: fn(&mut Lab) -> Result<()>) -> Test {
    test(name, run).with_dns()
}

pub const TESTS: &[Test] = &[
    with_dns("a_healthy_name_and_its_json", healthy),
    with_dns("a_name_that_only_pods_know", cluster_name),
    with_dns("an_outside_url", outside_url),
    with_dns("glibc_and_musl_agree_on_ordinary_names", ordinary_names),
    with_dns("an_empty_answer_stops_only_musl", empty_answer),
    with_dns("only_glibc_searches_past_ndots", past_ndots),
    with_dns("an_untidy_resolv_conf_is_read_as_each_library_reads_it", untidy_files),
    with_dns("a_hosts_file_entry_needs_no_server", hosts_file),
    with_dns("a_truncated_answer_is_asked_again_over_tcp", truncated),
    with_dns("a_pod_without_files_gets_an_assumed_resolver", assumed),
    with_dns("kube_dns_with_a_live_a_dead_and_no_upstream", kube_dns),
    with_dns("each_kind_of_workload_is_a_source", workloads),
    with_dns("a_url_from_a_pod_tests_only_what_it_calls", service_url),
    with_dns("through_a_node_local_cache", node_cache),
    with_dns("a_malformed_answer", |lab| bad_answer(lab, "--malformed-dns")),
    with_dns("an_oversized_answer", |lab| bad_answer(lab, "--oversized-dns")),
    with_dns("a_service_is_held_against_the_name_that_its_client_types", typed_name),
    with_dns("an_alias_leads_where_the_pods_dns_says", alias),
    with_dns("a_record_type_and_a_reverse_name", record_types),
    with_dns("without_the_api", without_api),
    with_dns("a_node_that_forgets_to_masquerade_is_not_the_upstreams_fault", unmasqueraded),
    with_dns("a_watch_of_all_drops_counts_errors_once", watched_errors),
    with_dns("a_watch_counts_failures_by_name_and_code", watched),
];

fn source(pod: &Pod) -> String {
    format!("pod/{}/{}", pod.namespace, pod.name)
}

fn step<'a>(answer: &'a Answer, pod: &Pod, kind: &str) -> Result<&'a Step> {
    let own = answer.requests.iter().filter(|request| request.from == source(pod));
    let found = own.flat_map(|request| &request.steps).find(|step| step.kind == kind);
    found.with_context(|| format!("{} has no {kind} step in {:#?}", pod.name, answer.requests))
}

/// The names in the order of their first tries, without a last dot.
fn names_tried(step: &Step) -> Vec<&str> {
    step.tries.iter().map(|each| each.name.trim_end_matches('.')).unique().collect()
}

/// Checks that nettrace finds the same addresses as the pod's C library, and that those are the expected ones.
fn agrees(lab: &Lab, pod: &Pod, name: &str, expected: &[IpAddr]) -> Result<Answer> {
    let set = |addresses: &[IpAddr]| addresses.iter().copied().collect::<BTreeSet<_>>();
    let real = lab.resolver(&pod.name).resolve(name).unwrap_or_default();
    ensure!(set(&real) == set(expected), "in {}, {name} is {real:?}", pod.name);
    let (verdict, outcome) = if real.is_empty() { ("broken", "failed") } else { ("healthy", "ok") };
    let answer = lab.trace(&format!("dns {name} --from pod/{}", pod.name))?.is(verdict)?;
    let dns = step(&answer, pod, "dns")?;
    ensure!(dns.outcome == outcome && set(&dns.addresses) == set(&real), "{name} is {real:?}: {dns:#?}");
    Ok(answer)
}

/// One of `app`'s pods on glibc, and one on musl.
fn on_each_libc(lab: &mut Lab) -> Result<[Pod; 2]> {
    let [glibc, musl] = lab.app_pods().into_iter().collect_array().context("app has two pods")?;
    lab.run_on_musl(&musl)?;
    Ok([glibc, musl])
}

fn healthy(lab: &mut Lab) -> Result<()> {
    let answer = lab.trace(&format!("dns {SHOP} --from deploy/app"))?.is("healthy")?;
    ensure!(answer.tested == ["dns"] && answer.requests.len() == 2, "{answer:#?}");
    let version = Run::of(&mut lab.nettrace(&lab.netns("client"), "--version")?)?.stdout;
    ensure!(
        version.split_whitespace().nth(1) == answer.version.as_deref(),
        "{version} is not {:?}",
        answer.version
    );
    let (started, seconds) = answer.started.as_ref().zip(answer.seconds).context("it has no times")?;
    let age = lab.netns("client").sh(&format!("echo $(($(date +%s) - $(date +%s -d '{started}')))"))?;
    let age: f64 = age.trim().parse()?;
    ensure!(started.ends_with('Z') && age < 120.0, "it started at {started}");
    ensure!(seconds > 0.0 && seconds < age + 1.0, "it took {seconds} s");

    let searched = ["wittlesouth.svc.", "svc.", ""].map(|part| format!("{SHOP}.{part}cluster.local"));
    for pod in lab.app_pods() {
        lab.shop_client(&pod).check()?;
        let dns = step(&answer, &pod, "dns")?;
        ensure!(dns.outcome == "ok" && dns.addresses == [lab.world.far()], "{dns:#?}");
        ensure!(names_tried(dns) == [&searched[0], &searched[1], &searched[2], SHOP], "{dns:#?}");
        for each in &dns.tries {
            let code = if each.name.contains("cluster.local") { "NXDOMAIN" } else { "NOERROR" };
            let is_right = each.code.as_deref() == Some(code) && each.server.starts_with("100.64.0.10");
            ensure!(is_right && ["A", "AAAA"].contains(&each.kind.as_str()), "{each:?}");
        }
        let own = dns.probes.iter().filter_map(|&index| answer.probes.get(index));
        let mut own = own.filter(|probe| probe.from == source(&pod) && probe.to == "100.64.0.10:53");
        ensure!(own.any(|probe| probe.kinds("request").contains(&"dnat")), "{dns:#?}");
    }
    for replica in lab.replicas() {
        let is_onward = |probe: &&nettrace_lab::answer::Probe| {
            probe.from == source(&replica) && probe.to == format!("{}:53", lab.world.upstream)
        };
        let onward = answer.probes.iter().find(is_onward).context("the upstream was not asked")?;
        ensure!(onward.outcome == "ok", "{onward:#?}");
    }
    let text = Run::of(&mut lab.nettrace_everywhere(&format!("dns {SHOP}:A --from deploy/app"))?)?.stdout;
    contains(&text, &["Healthy", "coredns-0", "coredns-1", "198.51.100.53", "198.51.100.80"])
}

fn cluster_name(lab: &mut Lab) -> Result<()> {
    let answer = lab.trace(DATABASE_FROM_APP)?.is("healthy")?;
    ensure!(answer.tested == ["dns", "tcp", "full-size"], "{:?}", answer.tested);
    for pod in lab.app_pods() {
        lab.client_by_name(&pod, "db.prod", lab.database()).check()?;
        let (dns, connect) = (step(&answer, &pod, "dns")?, step(&answer, &pod, "connect")?);
        ensure!(dns.addresses == [lab.database().ip()] && connect.outcome == "ok", "{dns:#?} {connect:#?}");
    }

    let answer = lab.trace("addr db.staging:5432 --from pod/app-0")?;
    answer.only("dns-name-unknown")?;
    let pod = &lab.app_pods()[0];
    let (dns, connect) = (step(&answer, pod, "dns")?, step(&answer, pod, "connect")?);
    ensure!(dns.outcome == "failed" && dns.detail.is_some(), "{dns:#?}");
    ensure!(connect.outcome == "not-tried" && connect.probes.is_empty(), "{connect:#?}");
    Ok(())
}

fn outside_url(lab: &mut Lab) -> Result<()> {
    let answer = lab.trace(SHOP_FROM_APP)?.is("healthy")?;
    ensure!(lab.served("far")? == 0, "a probe reached the application");
    for pod in lab.app_pods() {
        lab.shop_client(&pod).check()?;
        let connect = step(&answer, &pod, "connect")?;
        let first = connect.probes.first().and_then(|&index| answer.probes.get(index)).context("no probe")?;
        ensure!(connect.outcome == "ok" && first.to == format!("{}:80", lab.world.far()), "{first:#?}");
    }
    Ok(())
}

fn ordinary_names(lab: &mut Lab) -> Result<()> {
    let (jira, far) = ([lab.cluster_ip().ip()], [lab.world.far().into()]);
    for pod in on_each_libc(lab)? {
        for (name, expected) in
            [("jira", &jira[..]), ("jira.", &[]), ("shop.example.", &far), ("nowhere.example", &[])]
        {
            agrees(lab, &pod, name, expected)?;
        }
    }
    Ok(())
}

fn empty_answer(lab: &mut Lab) -> Result<()> {
    let [glibc, musl] = on_each_libc(lab)?;
    let resolver = lab.cluster_resolver("wittlesouth", lab.world.dns_address);
    let resolver = resolver.replacen('\n', &format!(" {EMPTY_DOMAIN}\n"), 1);
    lab.set_resolver(&glibc.name, &resolver).and(lab.set_resolver(&musl.name, &resolver))?;
    agrees(lab, &glibc, SHOP, &[lab.world.far().into()])?;
    let answer = agrees(lab, &musl, SHOP, &[])?;
    let tried = names_tried(step(&answer, &musl, "dns")?);
    ensure!(tried.last() == Some(&format!("{SHOP}.{EMPTY_DOMAIN}").as_str()), "{tried:?}");
    Ok(())
}

fn past_ndots(lab: &mut Lab) -> Result<()> {
    let [glibc, musl] = on_each_libc(lab)?;
    let resolver = lab.cluster_resolver("wittlesouth", lab.world.dns_address).replace("ndots:5", "ndots:1");
    lab.set_resolver(&glibc.name, &resolver).and(lab.set_resolver(&musl.name, &resolver))?;
    let searched = ["db.prod", "db.prod.wittlesouth.svc.cluster.local", "db.prod.svc.cluster.local"];
    for (pod, expected, names) in
        [(glibc, &[lab.database().ip()][..], &searched[..]), (musl, &[], &searched[..1])]
    {
        let answer = agrees(lab, &pod, "db.prod", expected)?;
        let tried = names_tried(step(&answer, &pod, "dns")?);
        ensure!(tried == names, "{} tried {tried:?}", pod.name);
    }
    Ok(())
}

fn untidy_files(lab: &mut Lab) -> Result<()> {
    let [glibc, musl] = on_each_libc(lab)?;
    let tidy = lab.cluster_resolver("wittlesouth", lab.world.dns_address);
    let others = (0..40).map(|number| format!("team{number}.svc.cluster.local")).join(" ");
    let (jira, nothing): (&[IpAddr], &[IpAddr]) = (&[lab.cluster_ip().ip()], &[]);
    for (file, on_glibc, on_musl) in [
        (tidy.replace('\n', "\r\n"), nothing, jira),
        (format!(" nameserver 192.0.2.1\n{tidy}\tsearch example\n"), jira, jira),
        (tidy.replace("nameserver", "  nameserver"), nothing, nothing),
        (tidy.replace("search", &format!("search {others}")), jira, nothing),
    ] {
        for (pod, expected) in [(&glibc, on_glibc), (&musl, on_musl)] {
            lab.set_resolver(&pod.name, &file)?;
            let answer = agrees(lab, pod, "jira", expected).with_context(|| format!("with {file:?}"))?;
            if expected.is_empty() {
                answer.only("dns-misconfigured")?;
                answer.note("resolver-lines-ignored")?;
            }
        }
    }
    Ok(())
}

fn hosts_file(lab: &mut Lab) -> Result<()> {
    let (pod, address) = (&lab.app_pods()[0], lab.database().ip());
    fs::write(lab.files_of(&pod.name).join("etc-hosts"), format!("{address}\tlegacy {SHOP} # pinned\n"))?;
    let answer = agrees(lab, pod, SHOP, &[address])?;
    let dns = step(&answer, pod, "dns")?;
    ensure!(dns.tries.is_empty(), "{dns:#?}");
    contains(dns.detail.as_deref().unwrap_or_default(), &["hosts"])
}

fn truncated(lab: &mut Lab) -> Result<()> {
    let (pod, many) = (&lab.app_pods()[0], lab.many_addresses().map(IpAddr::from).collect_vec());
    let answer = agrees(lab, pod, MANY, &many)?;
    let mut own = step(&answer, pod, "dns")?.probes.iter().filter_map(|&index| answer.probes.get(index));
    let again = own.find(|probe| probe.protocol == "tcp" && probe.to == "100.64.0.10:53");
    ensure!(again.context("it did not ask over TCP")?.outcome == "ok", "{again:#?}");

    // With EDNS this answer fits a datagram, so the client needs no TCP.
    let resolver = lab.cluster_resolver("wittlesouth", lab.world.dns_address);
    lab.set_resolver(&pod.name, &format!("{resolver}options edns0\n"))?;
    pod.netns.sh("iptables-nft -I OUTPUT -p tcp --dport 53 -j DROP")?;
    agrees(lab, pod, SEVERAL, &many[..SEVERAL_ADDRESSES]).map(drop)
}

fn assumed(lab: &mut Lab) -> Result<()> {
    let arguments = "addr db.prod:5432 --from pod/app-0";
    ensure!(
        lab.trace(arguments)?.is("healthy")?.note("resolver-assumed").is_err(),
        "it did not read the files"
    );
    lab.stop_container("app-0");
    let answer = lab.trace(arguments)?.is("healthy")?;
    contains(&answer.note("resolver-assumed")?.summary, &["app-0"])?;
    let dns = step(&answer, &lab.app_pods()[0], "dns")?;
    ensure!(dns.addresses == [lab.database().ip()], "{dns:#?}");
    Ok(())
}

fn kube_dns(lab: &mut Lab) -> Result<()> {
    let before = fs::read_to_string(lab.log("upstream"))?.len();
    lab.trace("svc kube-dns")?.is("healthy")?;
    lab.trace("check")?.is("healthy")?;
    let log = fs::read_to_string(lab.log("upstream"))?;
    let asked = log[before..].lines().filter_map(|line| line.split_once("query[")?.1.split(" from ").next());
    let asked: BTreeSet<&str> = asked.collect();
    ensure!(asked == ["NS] ."].into(), "the upstream was asked {asked:?}");

    lab.stop("upstream");
    // So that no answer is left in a cache.
    lab.replicas().iter().try_for_each(|pod| lab.restart_replica(pod, FORWARD))?;
    contains(&lab.trace("svc kube-dns")?.only("dns-upstream")?.text(), &["198.51.100.53"])?;

    lab.replicas().iter().try_for_each(|pod| lab.restart_replica(pod, ""))?;
    lab.client_by_name(&lab.app_pods()[0], "db.prod", lab.database()).check()?;
    lab.trace("svc kube-dns")?.is("healthy").map(drop)
}

fn workloads(lab: &mut Lab) -> Result<()> {
    lab.add_workload("StatefulSet", "queue", &[2], 21)?;
    lab.add_workload("DaemonSet", "logs", &[0, 1, 2], 22)?;
    lab.add_workload("Job", "backup", &[1], 23)?;
    // A second pod on one node is left out.
    lab.add_pod("logs-3", 0, 24, "logs")?;
    for (workload, app, nodes) in [
        ("deploy/app", "app", &[0, 1][..]),
        ("sts/wittlesouth/queue", "queue", &[2]),
        ("ds/logs", "logs", &[0, 1, 2]),
        ("job/backup", "backup", &[1]),
        ("svc/jira", "jira", &[2]),
    ] {
        let answer = lab.trace(&format!("addr db.prod:5432 --from {workload}"))?.is("healthy")?;
        let node_of = |from: &String| {
            lab.pods.iter().find(|pod| pod.app == app && source(pod) == *from).map(|pod| pod.node)
        };
        let sources = answer.requests.iter().map(|request| node_of(&request.from)).sorted();
        ensure!(sources.eq(nodes.iter().copied().map(Some)), "{workload}: {:#?}", answer.requests);
    }
    Run::of(&mut lab.nettrace_everywhere("addr db.prod:5432 --from deploy/absent")?)?.refused(&["absent"])
}

fn service_url(lab: &mut Lab) -> Result<()> {
    let answer = lab.trace("http://jira:8082 --from deploy/app")?.is("healthy")?;
    ensure!(answer.probes.iter().all(|probe| probe.aim != "node-port"), "{:#?}", answer.probes);
    for pod in lab.app_pods() {
        let mut own =
            step(&answer, &pod, "connect")?.probes.iter().filter_map(|&index| answer.probes.get(index));
        ensure!(own.any(|probe| probe.to == lab.cluster_ip().to_string()), "{:#?}", answer.requests);
    }
    Ok(())
}

fn node_cache(lab: &mut Lab) -> Result<()> {
    lab.add_node_caches()?;
    for (name, address) in [("db.prod", lab.database().ip()), (SHOP, lab.world.far().into())] {
        let pod = &lab.app_pods()[0];
        let answer = agrees(lab, pod, name, &[address])?;
        let dns = step(&answer, pod, "dns")?;
        let first = dns.tries.first().context("it asked nobody")?;
        ensure!(first.server.starts_with(&NODE_CACHE.to_string()), "{dns:#?}");
    }
    lab.trace(DATABASE_FROM_APP)?.is("healthy").map(drop)
}

fn bad_answer(lab: &mut Lab, flag: &str) -> Result<()> {
    let replica = &lab.replicas()[1];
    lab.stop_container(&replica.name);
    lab.serve("mock", &replica.netns, &format!("{flag} 0.0.0.0:53"))?;
    let run = Run::of(&mut lab.nettrace_everywhere("dns db.prod --from deploy/app -o json")?)?;
    ensure!(!run.stderr.contains("panicked") && lab.served("mock")? > 0, "{}", run.stderr);
    let answer = Answer::from_run(&run)?;
    let finding = answer.only("dns-server")?;
    ensure!(finding.nodes == [lab.name(replica.node)], "{}", answer.digest());
    contains(&finding.text(), &[&replica.name])
}

fn watched(lab: &mut Lab) -> Result<()> {
    let (pod, watch) = (&lab.app_pods()[0], lab.watch("svc kube-dns")?);
    for name in ["nowhere.example", SHOP, "nowhere.example", "nowhere.example"] {
        dig(&pod.netns, lab.dns_server(), name, "+notcp")?;
    }
    let failures = watch.stop()?.traffic["dns_failures"].take();
    ensure!(
        failures == json!([{"name": "nowhere.example", "code": "NXDOMAIN", "count": 3, "estimated": false}]),
        "{failures}"
    );
    Ok(())
}

fn watched_errors(lab: &mut Lab) -> Result<()> {
    let failing =
        format!("{FORWARD}\n    template ANY ANY closed.example {{\n        rcode SERVFAIL\n    }}");
    lab.replicas().iter().try_for_each(|pod| lab.restart_replica(pod, &failing))?;
    let (pod, watch) = (&lab.app_pods()[0], lab.watch("")?);
    // The upstream's NXDOMAIN to the replica is not a second failure.
    for name in ["nowhere.example", "closed.example", "closed.example", SHOP] {
        dig(&pod.netns, lab.dns_server(), name, "+notcp")?;
    }
    let answer = watch.stop()?.is("inconclusive")?;
    let expected = json!([
        {"name": "closed.example", "code": "SERVFAIL", "count": 2, "estimated": false},
        {"name": "nowhere.example", "code": "NXDOMAIN", "count": 1, "estimated": false},
    ]);
    ensure!(answer.traffic["dns_failures"] == expected, "{}", answer.traffic);
    contains(&answer.note("inconclusive")?.summary, &["SERVFAIL", "closed.example"])
}

fn typed_name(lab: &mut Lab) -> Result<()> {
    for (name, longer) in [("db", "db.prod"), ("kube-dns", "kube-dns.kube-system")] {
        let answer = lab.trace(&format!("svc {name} --from pod/app-0"))?.is("healthy")?;
        contains(&answer.note("dns-name-unknown")?.summary, &[longer])?;
    }
    contains(
        &lab.trace("addr db:5432 --from pod/app-0")?.only("dns-name-unknown")?.text(),
        &["call db.prod"],
    )?;
    let answer = lab.trace("svc db.prod --from pod/app-0")?.is("healthy")?;
    ensure!(answer.tested == ["dns", "tcp", "full-size"], "{:?}", answer.tested);
    let answer = lab.trace("svc prod/db --from pod/app-0")?.is("healthy")?;
    ensure!(answer.tested == ["tcp", "full-size"], "{:?}", answer.tested);
    Ok(())
}

fn alias(lab: &mut Lab) -> Result<()> {
    for (name, target) in [("shop", SHOP), ("gone", "nowhere.example")] {
        lab.add_service(
            name,
            &json!({"type": "ExternalName", "externalName": target, "ports": [{"port": 80}]}),
        )?;
    }
    let pod = &lab.app_pods()[0];
    let answer = lab.trace("svc shop --from pod/app-0")?.is("healthy")?;
    ensure!(step(&answer, pod, "dns")?.addresses == [lab.world.far()], "{:#?}", answer.requests);
    lab.trace("svc shop --from svc/prod/db")?.is("healthy")?;
    contains(
        &lab.trace("svc gone --from pod/app-0")?.only("dns-name-unknown")?.text(),
        &["alias for nowhere.example"],
    )
}

fn record_types(lab: &mut Lab) -> Result<()> {
    let pod = &lab.app_pods()[0];
    let detail = |lab: &Lab, name: &str| {
        let answer = lab.trace(&format!("dns {name} --from pod/app-0"))?.is("healthy")?;
        step(&answer, pod, "dns")?.detail.clone().context("it has no detail")
    };
    contains(&detail(lab, "db.prod:srv")?, &["db.prod.svc.cluster.local:5432"])?;
    // The cluster's DNS knows its own reverse names without the upstream.
    lab.stop("upstream");
    contains(&detail(lab, &lab.database().ip().to_string())?, &["db.prod.svc.cluster.local"])?;
    Run::of(&mut lab.nettrace_everywhere("dns db.prod:HINFO")?)?.refused(&["not a record type", "SRV"])
}

fn without_api(lab: &mut Lab) -> Result<()> {
    let nodes = (0..3).map(|node| lab.name(node)).join(",");
    let trace = |target: &str| {
        let mut command = lab.nettrace_everywhere(&format!("{target} --nodes {nodes}"))?;
        Answer::of(command.env("KUBECONFIG", "/dev/null"))
    };
    let answer = trace("addr db.prod:5432")?.is("healthy")?;
    ensure!(answer.tested == ["dns", "tcp", "full-size"], "{:?}", answer.tested);
    contains(&answer.note("resolver-assumed")?.summary, &["resolved the name as a pod"])?;
    trace("dns db.staging")?.only("dns-name-unknown").map(drop)
}

fn unmasqueraded(lab: &mut Lab) -> Result<()> {
    let replica = &lab.replicas()[0];
    lab.node(replica.node)
        .sh(&format!("nft insert rule ip cni outbound ip daddr {} accept", lab.world.upstream))?;
    // A new process has neither a cached answer nor an open socket.
    lab.restart_replica(replica, FORWARD)?;
    let answer = lab.trace(&format!("dns {SHOP} --from pod/app-0"))?;
    contains(&answer.only("no-masquerade")?.text(), &["upstream", &lab.name(replica.node)])
}
