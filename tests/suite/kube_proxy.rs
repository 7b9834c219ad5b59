//! Where kube-proxy, or a CNI, does on purpose what looks like another fault.

use anyhow::{Context as _, Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run, contains},
    client::Client,
    fixes::apply,
    lab::{Lab, NODES},
    scenarios::{no_local_endpoints, stale_service_rules},
    system::eventually,
    world::Mode,
};
use serde_json::json;

use crate::{Test, programs, test, without_api};

pub const TESTS: &[Test] = &[
    test("a_part_of_a_large_nftables_table_reads_as_the_whole_does", large_table)
        .shaped(|world| (world.mode, world.backends) = (Mode::Nftables, vec![1, 2])),
    test("topology_hints_are_no_stale_rules", hints),
    test("endpoints_of_another_family_or_protocol_are_none", unusable_endpoints)
        .shaped(|world| world.dual_stack = true),
    test("an_address_of_another_family_is_not_probed", other_family),
    test("a_wrong_port_or_node_address_in_nftables_mode", nftables)
        .shaped(|world| world.mode = Mode::Nftables),
    test("a_local_policy_does_not_hide_a_fault", local_policy),
    test("a_service_of_another_proxy", other_proxy),
    test("a_pod_that_calico_has_not_set_up", unknown_interface),
    test("a_static_pod_is_restarted_by_its_process", static_pod),
    test("k3s_has_it_built_in", built_in),
    test("an_older_iptables_on_the_node", older_iptables),
];

fn hints(lab: &mut Lab) -> Result<()> {
    let other = lab.add_backend(0)?;
    lab.patch_service(&json!({"trafficDistribution": "PreferSameNode"}))?;
    let (near, far) = (lab.endpoint(&other).to_string(), lab.endpoint(&lab.backend()).to_string());
    lab.await_rules(&[0], |rules| rules.contains(&near) && !rules.contains(&far))?;
    lab.await_rules(&[2], |rules| rules.contains(&far) && !rules.contains(&near))?;
    lab.stop(&other.name);
    Answer::of(without_api(&mut lab.nettrace_everywhere("svc jira --nodes nuc1,nuc2,nuc3")?))?
        .only("not-listening")
        .map(drop)
}

fn unusable_endpoints(lab: &mut Lab) -> Result<()> {
    let endpoint = lab.endpoint(&lab.backend());
    for (name, spec, rules, words) in [
        (
            "both",
            json!({"ipFamilyPolicy": "RequireDualStack", "ports": [{"port": 80}]}),
            &[
                ("iptables-nft-save", "wittlesouth/both -> "),
                ("ip6tables-nft-save", "wittlesouth/both has no endpoints"),
            ][..],
            "only IPv4 endpoints",
        ),
        (
            "dns",
            json!({"ports": [{"port": 53, "protocol": "UDP"}]}),
            &[("iptables-nft-save", "wittlesouth/dns has no endpoints")],
            "they have a TCP port with no name in dns",
        ),
    ] {
        lab.add_service(name, &spec)?;
        lab.set_endpoints("wittlesouth", name, "", &[endpoint])?;
        for (node, (lister, rule)) in itertools::iproduct!(NODES, rules) {
            eventually("kube-proxy has it", || contains(&lab.node(node).sh(lister)?, &[rule]))?;
        }
        contains(&lab.trace(&format!("svc {name}"))?.only("no-endpoints")?.text(), &[words])?;
    }
    Ok(())
}

fn other_family(lab: &mut Lab) -> Result<()> {
    lab.patch_service(&json!({"type": "LoadBalancer"}))?;
    let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": "2001:db8::8"}]}}});
    lab.master.patch(&format!("{}/status", lab.service_path()), &status)?;
    contains(&lab.trace("svc jira")?.is("healthy")?.note("not-tested")?.summary, &["2001:db8::8"])
}

fn nftables(lab: &mut Lab) -> Result<()> {
    contains(&lab.trace("addr 100.64.148.66:9999")?.only("no-such-port")?.summary, &["It has 8082"])?;
    let answer = Answer::of(without_api(&mut lab.nettrace(&lab.node(0), "addr 100.64.148.66:9999")?))?;
    let finding = answer.only("not-listening")?;
    ensure!(
        finding.summary.starts_with("No Service has") && finding.commands.is_empty(),
        "{}",
        answer.digest()
    );

    lab.node(1).sh("ip addr add 10.10.0.112/24 dev eth0")?;
    ensure!(
        Client::new(&lab.node(0), ([10, 10, 0, 112], 32760)).once().check().is_err(),
        "that address has NodePorts"
    );
    contains(
        &lab.trace("addr 10.10.0.112:32760")?.only("missing-service-rules")?.text(),
        &["On nuc2", "nodePortAddresses"],
    )
}

fn local_policy(lab: &mut Lab) -> Result<()> {
    no_local_endpoints::make_local(lab)?;
    lab.freeze_proxy(0);
    let own = lab.add_backend(0)?;
    lab.await_rules(&[1], |rules| rules.contains(&lab.endpoint(&own).to_string()))?;
    contains(
        &lab.trace("svc jira")?.only("stale-service-rules")?.text(),
        &["On nuc1", "no pod on this node"],
    )?;

    lab.stop_proxy(0)?;
    lab.set_ready(&own, false)?;
    lab.patch_service(&json!({"internalTrafficPolicy": "Local"}))?;
    lab.node(0).sh("iptables-nft -F")?;
    lab.await_slice("jira", |endpoint| endpoint["conditions"]["ready"] == false)?;
    lab.await_rules(&[1, 2], |rules| !rules.contains(&lab.endpoint(&own).to_string()))?;
    lab.await_rules(&[1], |rules| {
        rules
            .lines()
            .any(|rule| rule.contains("-d 100.64.148.66/32") && rule.contains("has no local endpoints"))
    })?;
    lab.trace("svc jira")?.only("missing-service-rules")?;

    lab.start_proxy(0)?;
    lab.await_rules(&[0], |rules| rules.contains("100.64.148.66"))?;
    contains(&lab.trace("svc jira")?.only("no-local-endpoints")?.text(), &["On nuc1", &own.name, "not ready"])
}

fn other_proxy(lab: &mut Lab) -> Result<()> {
    let labels = json!({"metadata": {"labels": {"service.kubernetes.io/service-proxy-name": "mesh"}}});
    lab.master.patch(&lab.service_path(), &labels)?;
    lab.await_rules(&NODES, |rules| !rules.contains("100.64.148.66"))?;
    let answer = lab.trace("svc jira")?;
    let finding = answer.only("missing-service-rules")?;
    finding.commands.is_empty().then_some(()).context("it would restart kube-proxy")?;
    contains(&finding.text(), &["the proxy mesh"])
}

fn unknown_interface(lab: &mut Lab) -> Result<()> {
    lab.node(2).sh("iptables-nft -N cali-to-wl-dispatch; iptables-nft -I FORWARD -d 10.5.124.202 -j \
                     cali-to-wl-dispatch
         iptables-nft -A cali-to-wl-dispatch -m comment --comment cali:7KNphB1nNHw80nIO -m comment --comment \
                     'Unknown interface' -j DROP")?;
    contains(&lab.trace("svc jira")?.only("cni-agent")?.text(), &["On nuc3", "calico-node"])
}

/// As on GKE and RKE2.
fn static_pod(lab: &mut Lab) -> Result<()> {
    let fault = (stale_service_rules::SCENARIO.break_it)(lab)?;
    let node = NODES.into_iter().find(|&node| fault.nodes == [lab.name(node)]).context("no node")?;
    let path = format!("/api/v1/namespaces/kube-system/pods/kube-proxy-{node}");
    lab.master.delete(&path)?;
    let metadata = json!({"name": format!("kube-proxy-{node}"), "labels": {"component": "kube-proxy"}, "annotations": {"kubernetes.io/config.mirror": "1"}});
    let spec = json!({"nodeName": lab.name(node), "hostNetwork": true, "containers": [{"name": "main", "image": "none"}]});
    lab.master.create("/api/v1/namespaces/kube-system/pods", &json!({"metadata": metadata, "spec": spec}))?;
    let status = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
    lab.master.patch(&format!("{path}/status"), &status)?;
    let answer = fault.diagnose(lab)?;
    contains(&answer.findings[0].fix, &["static pod", "pkill"])?;
    apply(lab, &answer)?;
    for each in NODES {
        eventually("that kube-proxy alone has ended", || {
            let is_running = lab.node(each).sh("pgrep --ns $$ --nslist net -x kube-proxy").is_ok();
            ensure!(is_running == (each != node), "on node {each}");
            Ok(())
        })?;
    }
    Ok(())
}

/// The real kube-proxy has ended, and an idle process has k3s's name.
fn built_in(lab: &mut Lab) -> Result<()> {
    lab.stop_proxy(0)?;
    lab.master.delete("/api/v1/namespaces/kube-system/pods/kube-proxy-0")?;
    let k3s = lab.master.directory.join("k3s-agent");
    lab.node(0).sh(&format!("ln -sf \"$(command -v sleep)\" {}", k3s.display()))?;
    lab.start("k3s", lab.node(0).command(k3s).arg("600"))?;
    let answer = lab.trace("svc jira")?;
    let finding = answer.only("missing-service-rules")?;
    ensure!(!finding.fix.contains("delete pod"), "{}", finding.fix);
    contains(&finding.text(), &["kube-proxy on nuc1 is part of k3s-agent"])
}

/// The node has real iptables 1.8.7, as Ubuntu 22.04 does, and kube-proxy a newer one.
fn older_iptables(lab: &mut Lab) -> Result<()> {
    let root = std::env::var("LAB_OLD_IPTABLES").context("it is unpacked by `cargo xtask test`")?;
    let (program, library) = root.split_once(':').context("no library")?;
    let script = format!(
        "XTABLES_LIBDIR=$(echo {program}/usr/lib/*/xtables) LD_LIBRARY_PATH=$(echo {library}/usr/lib/*-gnu) \
         exec {program}/usr/sbin/xtables-nft-multi iptables \"$@\""
    );
    let old = programs(lab, "old-iptables", &[("iptables", &script), ("iptables-nft", &script)])?;
    let path = format!("{}:{}", old.display(), lab.path_on(&lab.node(0))?);
    let printed = lab.node(0).sh(&format!("PATH={path} iptables -t nat -S KUBE-SERVICES"))?;
    ensure!(
        printed.contains("wittlesouth/jira") && !printed.contains("--dport"),
        "the two releases agree: {printed}"
    );
    let trace = |lab: &Lab, nodes: &str| {
        let mut command = lab.nettrace_everywhere(&format!("svc jira --nodes {nodes}"))?;
        without_api(command.env("PATH", &path));
        anyhow::Ok(command)
    };
    lab.node(2).sh("iptables-nft -I FORWARD -p tcp --dport 8082 -j DROP")?;
    contains(
        &Answer::of(&mut trace(lab, "nuc1,nuc2,nuc3")?)?.only("firewall")?.text(),
        &["--dport 8082 -j DROP"],
    )?;
    lab.stop("kube-proxy-0");
    Run::of(&mut trace(lab, "nuc1")?)?.refused(&["without their ports"])
}

fn large_table(lab: &mut Lab) -> Result<()> {
    lab.add_service("empty", &serde_json::json!({"ports": [{"port": 80}]}))?;
    eventually("kube-proxy refuses it", || lab.node(0).sh("nft list table ip kube-proxy | grep -q /empty"))?;
    // What the agent read of a Service, and whether it listed only a part.
    let read = |service: &str| -> Result<(Vec<String>, bool)> {
        let file = lab.master.directory.join("part.ntr");
        let arguments = format!("svc {service} --debug --record {}", file.display());
        let log = Run::of(&mut lab.nettrace(&lab.node(0), &arguments)?)?.stderr;
        let recording = std::fs::read_to_string(file)?;
        let entries =
            recording.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
        let facts =
            entries.filter_map(|entry| entry["report"]["report"]["facts"].as_array().cloned()).flatten();
        let rules = facts.map(|fact| fact[1].clone()).filter_map(|fact| {
            let frontends = fact.get("proxy-rules").map(|rules| rules["frontends"].as_array().cloned());
            frontends.flatten().or_else(|| Some(vec![fact.get("rules")?.clone()]))
        });
        let mut rules: Vec<String> = rules.flatten().map(|each| each.to_string()).collect();
        // Which endpoint's chain is asked for depends on the draw.
        rules.retain(|each| !each.contains(r#""name":"endpoint-"#) && !each.contains(r#""name":"filter-"#));
        rules.sort();
        Ok((rules, log.contains("chains of kube-proxy's table")))
    };
    let whole = [read("jira")?, read("empty")?];
    lab.node(0).sh("seq -f 'add chain ip kube-proxy other-%g' 2100 | nft -f -")?;
    for ((whole, was_part), (part, is_part)) in whole.into_iter().zip([read("jira")?, read("empty")?]) {
        ensure!(
            !was_part && is_part && !whole.is_empty() && part == whole,
            "{is_part}: {part:#?} {whole:#?}"
        );
    }
    let path = Run::of(&mut lab.nettrace(&lab.node(0), "svc jira -v")?)?.stdout;
    contains(&path, &["DNAT", "wittlesouth/jira/tcp/", "(nftables)"])
}
