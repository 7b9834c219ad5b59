//! Each kind of Service, and what is so by design.

use anyhow::{Context as _, Result, ensure};
use nettrace_lab::{
    answer::{Run, contains},
    client::Client,
    fixes::apply,
    lab::{Lab, NODES, cluster_ip_of},
    scenarios::{self, cidr_mismatch, no_local_endpoints},
    system::eventually,
};
use serde_json::json;

use crate::{Test, test};

pub const TESTS: &[Test] = &[
    test("headless_external_name_and_sctp", without_cluster_ip),
    test("several_named_ports", several_ports),
    test("host_network_and_terminating_endpoints", unusual_endpoints),
    test("a_default_deny_policy_is_by_design_unless_asked_about", default_deny),
    test("a_source_that_the_policy_admits_is_preferred", admitted_source),
    test("a_wrong_cluster_cidr_that_breaks_nothing_is_a_note", harmless_cidr),
    test("two_faults_give_two_findings", two_faults),
];

pub const IN_EACH_MODE: &[Test] = &[
    test("load_balancer_and_external_addresses", load_balancer),
    test("local_traffic_policies_are_by_design", local_policies),
    test("session_affinity", session_affinity),
    test("an_ipv6_fault_is_found_and_fixed_in_ipv6", ipv6).shaped(|world| world.dual_stack = true),
];

fn without_cluster_ip(lab: &mut Lab) -> Result<()> {
    lab.add_service(
        "peers",
        &json!({"clusterIP": "None", "selector": {"app": "jira"}, "ports": [{"port": 8082}]}),
    )?;
    lab.await_slice("peers", |endpoint| endpoint["conditions"]["ready"] == true)?;
    let headless = lab.trace("svc peers")?.is("healthy")?;
    ensure!(
        headless.probes.iter().all(|probe| probe.aim == "endpoint" || probe.aim == "way-back"),
        "{:#?}",
        headless.probes
    );

    lab.serve("office", &lab.netns("client"), "--tcp 0.0.0.0:445")?;
    lab.add_service(
        "files",
        &json!({"type": "ExternalName", "externalName": "10.10.0.200", "ports": [{"port": 445}]}),
    )?;
    contains(
        &lab.trace("svc files")?.is("healthy")?.note("external-name")?.summary,
        &["DNS alias for 10.10.0.200"],
    )?;
    lab.add_service("alias", &json!({"type": "ExternalName", "externalName": "db.example.org"}))?;
    Run::of(&mut lab.nettrace_everywhere("svc alias")?)?.refused(&["nettrace addr db.example.org:PORT"])?;

    lab.add_service(
        "signalling",
        &json!({"clusterIP": "None", "ports": [{"port": 2905, "protocol": "SCTP"}]}),
    )?;
    Run::of(&mut lab.nettrace_everywhere("svc signalling")?)?.refused(&["2905/SCTP", "only TCP and UDP"])
}

fn several_ports(lab: &mut Lab) -> Result<()> {
    let ports = json!([{"name": "web", "port": 80, "targetPort": "web"}, {"name": "admin", "port": 81, "targetPort": 9000}]);
    let service = lab.add_service("both", &json!({"selector": {"app": "jira"}, "ports": ports}))?;
    lab.await_rules(&NODES, |rules| rules.contains("10.5.124.202:9000"))?;
    Client::new(&lab.node(0), (cluster_ip_of(&service)?, 80)).check()?;
    lab.trace("svc both:web")?.is("healthy")?;

    // The one port that listens belongs to the other Service port, so it is not offered as the fix.
    let answer = lab.trace("svc both")?;
    let finding = answer.only("not-listening")?;
    ensure!(finding.summary.contains(":9000") && finding.commands.is_empty(), "{}", answer.digest());
    Ok(())
}

fn unusual_endpoints(lab: &mut Lab) -> Result<()> {
    lab.serve("exporter", &lab.node(1), "--tcp 0.0.0.0:9100")?;
    let spec = json!({"hostNetwork": true, "containers": [{"name": "main", "image": "none"}]});
    lab.create_pod(
        "wittlesouth",
        "exporter",
        1,
        (json!({"app": "exporter"}), spec),
        &["10.10.0.12".to_owned()],
    )?;
    lab.add_service("exporter", &json!({"selector": {"app": "exporter"}, "ports": [{"port": 9100}]}))?;
    lab.await_rules(&NODES, |rules| rules.contains("10.10.0.12:9100"))?;
    ensure!(
        lab.trace("svc exporter")?.is("healthy")?.note("cidr-mismatch").is_err(),
        "a node's address was taken for a pod's"
    );

    // With no kubelet to finish it off, a pod stays terminating.
    lab.master.request("DELETE", &lab.pod_path("jira-0"), Some(&json!({"gracePeriodSeconds": 3600})))?;
    lab.await_slice("jira", |endpoint| endpoint["conditions"]["terminating"] == true)?;
    let answer = lab.trace("svc jira")?;
    answer.note("terminating-endpoints")?;
    Client::new(&lab.node(0), lab.cluster_ip()).check()?;
    lab.master.request("DELETE", &lab.pod_path("jira-0"), Some(&json!({"gracePeriodSeconds": 0})))?;
    answer.is("healthy").map(drop)
}

fn default_deny(lab: &mut Lab) -> Result<()> {
    lab.guard_service(&json!([]))?;
    let client = Client::new(&lab.shell_pod(0).netns, lab.endpoint(&lab.backend()));
    ensure!(client.check().is_err(), "the policy lets it in");
    let answer = lab.trace("svc jira")?.is("inconclusive")?;
    contains(&answer.note("network-policy")?.summary, &["wittlesouth/guard", "by design"])?;
    contains(&answer.note("inconclusive")?.summary, &["own node"])?;

    let arguments = "pod jira-0 --from pod/shell-0";
    let answer = lab.trace(arguments)?;
    answer.only("network-policy")?;
    apply(lab, &answer)?;
    client.check().and(lab.trace(arguments)?.is("healthy").map(drop))
}

fn admitted_source(lab: &mut Lab) -> Result<()> {
    lab.add_pod("frontend", 0, 60, "frontend")?;
    lab.guard_service(&json!([{"from": [{"podSelector": {"matchLabels": {"app": "frontend"}}}], "ports": [{"port": 8082}]}]),
    )?;
    let answer = lab.trace("svc jira")?.is("healthy")?;
    ensure!(answer.probe("pod/wittlesouth/frontend", "cluster-ip")?.outcome == "ok");
    answer.note("network-policy").map(drop)
}

fn harmless_cidr(lab: &mut Lab) -> Result<()> {
    cidr_mismatch::set_range(lab, "10.99.0.0/16".parse()?)?;
    Client::new(&lab.shell_pod(0).netns, lab.cluster_ip()).check()?;
    contains(
        &lab.trace("svc jira")?.is("healthy")?.note("cidr-mismatch")?.summary,
        &["10.99.0.0/16", "10.5.120.0/21"],
    )
}

fn two_faults(lab: &mut Lab) -> Result<()> {
    for name in ["no-route-default", "hairpin-off"] {
        (scenarios::named(name)?.break_it)(lab)?.prove()?;
    }
    let answer = lab.trace("svc jira")?;
    ensure!(
        itertools::sorted(answer.findings.iter().map(|finding| &finding.cause))
            .eq(["hairpin-off", "no-route"]),
        "{}",
        answer.digest()
    );
    apply(lab, &answer)?;
    lab.trace("svc jira")?.is("healthy").map(drop)
}

fn load_balancer(lab: &mut Lab) -> Result<()> {
    lab.patch_service(&json!({"type": "LoadBalancer", "externalIPs": ["192.0.2.7"], "loadBalancerSourceRanges": ["10.10.0.11/32"]}))?;
    let ingress = json!([{"ip": "192.0.2.8"}, {"hostname": "lb.example.org"}]);
    lab.master.patch(
        &format!("{}/status", lab.service_path()),
        &json!({"status": {"loadBalancer": {"ingress": ingress}}}),
    )?;
    lab.await_rules(&NODES, |rules| rules.contains("192.0.2.8"))?;
    let answer = lab.trace("svc jira")?.is("healthy")?;
    let outcome = |from: &str, to: &str| {
        answer
            .probes
            .iter()
            .find(|probe| probe.from == from && probe.to == to)
            .map(|probe| probe.outcome.as_str())
    };
    let outcomes = [
        outcome("node/nuc2", "192.0.2.7:8082"),
        outcome("node/nuc1", "192.0.2.8:8082"),
        outcome("node/nuc2", "192.0.2.8:8082"),
    ];
    ensure!(outcomes == ["ok", "ok", "dropped"].map(Some), "{outcomes:?}");
    answer.note("source-ranges")?;
    contains(&answer.note("not-tested")?.summary, &["lb.example.org", "--from here"])?;

    lab.netns("client").sh("ip route add 192.0.2.0/24 via 10.10.0.12")?;
    let asked = lab.trace("svc jira --from here")?;
    asked.only("firewall")?;
    apply(lab, &asked)?;
    eventually("the client is let in", || Client::new(&lab.netns("client"), ([192, 0, 2, 8], 8082)).check())
}

fn local_policies(lab: &mut Lab) -> Result<()> {
    let node = no_local_endpoints::make_local(lab)?;
    lab.patch_service(&json!({"internalTrafficPolicy": "Local"}))?;
    for node in [0, 1] {
        eventually("the policy applies", || {
            Client::new(&lab.node(node), lab.cluster_ip()).once().check().err().context("it answers")
        })?;
    }
    let answer = lab.trace("svc jira")?.is("healthy")?;
    let notes: String = answer
        .notes
        .iter()
        .filter(|note| note.code == "no-local-endpoints")
        .map(|note| note.summary.as_str())
        .collect();
    contains(&notes, &["externalTrafficPolicy: Local", "internalTrafficPolicy: Local", "answer: nuc3"])?;
    lab.trace(&format!("addr {} --from node/{}", lab.cluster_ip(), lab.name(node)))?
        .only("no-local-endpoints")
        .map(drop)
}

fn session_affinity(lab: &mut Lab) -> Result<()> {
    let other = lab.add_backend(0)?;
    lab.patch_service(&json!({"sessionAffinity": "ClientIP"}))?;
    lab.await_endpoints()?;
    lab.await_rules(&NODES, |rules| rules.contains("recent") || rules.contains("affinity"))?;
    lab.trace("svc jira")?.is("healthy")?.note("session-affinity")?;
    lab.stop(&other.name);
    contains(&lab.trace("svc jira")?.only("not-listening")?.summary, &[&other.name])
}

fn ipv6(lab: &mut Lab) -> Result<()> {
    let client = Client::new(&lab.shell_pod(0).netns, (lab.backend().address_v6, 8082));
    let ip6tables = lab.world.iptables().replace("ip", "ip6");
    let faults = [
        (2, format!("{ip6tables} -I FORWARD -p tcp -j DROP"), "firewall"),
        (0, "ip route del fd00:b:7c::/64".to_owned(), "misrouted"),
        (2, "sysctl -q net.ipv6.conf.all.forwarding=0".to_owned(), "forwarding-off"),
    ];
    for (node, script, cause) in faults {
        eventually("IPv6 works", || client.check())?;
        lab.node(node).sh(&script)?;
        ensure!(client.check().is_err(), "{script} broke nothing");
        let answer = lab.trace("svc jira")?;
        answer.only(cause)?;
        apply(lab, &answer)?;
    }
    client.check().and(lab.trace("svc jira")?.is("healthy").map(drop))
}
