//! Every Service at once.

pub mod large;

use anyhow::{Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run, contains},
    fixes,
    lab::{Lab, NODES},
    system::built,
};
use serde_json::json;

use crate::{Test, test};

pub const IN_EACH_MODE: &[Test] = &[test("forty_services_broken_by_one_node_are_one_finding", one_node)];

pub const TESTS: &[Test] = &[
    test("different_faults_stay_apart", different_faults),
    test("running_out_of_probes_is_not_healthy", out_of_probes),
    test("progress_dry_run_and_refusals", usage),
    test("probes_on_many_nodes_are_sampled_and_widen_around_a_fault", many_nodes)
        .shaped(|world| *world = world.clone().grown_to(12)),
];

/// Spread over the pods.
fn add_services(lab: &Lab, count: usize) -> Result<()> {
    let mut last = String::new();
    for (index, pod) in (0..count).zip(lab.backends().collect::<Vec<_>>().into_iter().cycle()) {
        last = lab.add_service_for(&format!("app-{index}"), lab.endpoint(pod), pod.node)?.to_string();
    }
    lab.await_rules(&NODES, |rules| {
        rules.contains(&format!("{last}/32")) || rules.contains(&format!("{last} . tcp"))
    })
}

fn one_node(lab: &mut Lab) -> Result<()> {
    lab.add_backend(2)?;
    lab.await_endpoints()?;
    add_services(lab, 69)?;
    let file = lab.master.directory.join("check.ntr");
    let healthy = lab.trace(&format!("check --record {}", file.display()))?.is("healthy")?;
    ensure!(
        healthy.services.len() == 71 && healthy.probes.len() < 71 * 12,
        "{} probes",
        healthy.probes.len()
    );
    let attachments = std::fs::read_to_string(&file)?.matches(r#""request":{"arm""#).count();
    ensure!(attachments == 3, "it attached {attachments} times");

    for fault in
        ["sysctl -q net.ipv4.ip_forward=0".to_owned(), format!("{} -I FORWARD -j DROP", lab.world.iptables())]
    {
        lab.node(2).sh(&fault)?;
        let answer = lab.trace("check -n WittleSouth")?;
        let finding = answer.only(if fault.contains("DROP") { "firewall" } else { "forwarding-off" })?;
        ensure!(
            finding.nodes == ["nuc3"] && finding.services.len() == 70,
            "{:?} {}",
            finding.services,
            answer.digest()
        );
        fixes::apply(lab, &answer)?;
        lab.trace("check -n wittlesouth")?.is("healthy")?;
    }
    Ok(())
}

fn different_faults(lab: &mut Lab) -> Result<()> {
    let pod = lab.backend();
    lab.add_service_for("wrong-port", (pod.address, 9).into(), pod.node)?;
    lab.add_service("typo", &json!({"selector": {"app": "jria"}, "ports": [{"port": 80}]}))?;
    lab.add_service(
        "alias",
        &json!({"type": "ExternalName", "externalName": "example.invalid", "ports": [{"port": 80}]}),
    )?;
    lab.add_service(
        "syslog",
        &json!({"selector": {"app": "jira"}, "ports": [{"port": 514, "protocol": "UDP"}]}),
    )?;
    add_services(lab, 3)?;
    lab.await_rules(&NODES, |rules| rules.contains(":514"))?;
    let file = lab.master.directory.join("check.ntr");
    let live = Run::of(&mut lab.nettrace_everywhere(&format!("check --record {}", file.display()))?)?;
    contains(
        &live.stdout,
        &[
            "9 Services",
            "2 broken",
            "5 healthy",
            "2 not probed",
            "wittlesouth/alias and wittlesouth/syslog",
            "app=jira",
        ],
    )?;
    let explain = || lab.nettrace(&lab.netns("client"), &format!("explain {}", file.display()));
    ensure!(Run::of(&mut explain()?)?.stdout == live.stdout, "explain differs from {}", live.stdout);
    let answer = Answer::of(&mut explain()?)?;
    let found = answer.findings.iter().map(|finding| format!("{} {:?}", finding.cause, finding.services));
    ensure!(
        itertools::equal(
            itertools::sorted(found),
            [r#"no-endpoints ["wittlesouth/typo"]"#, r#"not-listening ["wittlesouth/wrong-port"]"#]
        ),
        "{}",
        answer.digest()
    );
    lab.trace("check")?;
    lab.keep_recording("check")
}

/// An outside client has 200 probes.
fn out_of_probes(lab: &mut Lab) -> Result<()> {
    let ports = (1..=70)
        .map(|port| json!({"name": format!("p{port}"), "port": port, "targetPort": lab.world.target_port}));
    for name in ["a", "b", "c"] {
        let spec = json!({"type": "NodePort", "selector": {"app": "jira"}, "ports": ports.clone().collect::<Vec<_>>()});
        lab.master.create(
            "/api/v1/namespaces/wittlesouth/services",
            &json!({"metadata": {"name": name}, "spec": spec}),
        )?;
    }
    lab.await_rules(&NODES, |rules| rules.contains("wittlesouth/c:p70 cluster IP"))?;
    let answer = lab.trace("check --from here")?.is("inconclusive")?;
    ensure!(
        answer.notes.iter().any(|note| note.summary.contains("ran out of time or probes")),
        "{}",
        answer.digest()
    );
    Ok(())
}

fn usage(lab: &mut Lab) -> Result<()> {
    let line = format!("{} check", built("nettrace")?.display());
    let mut script = lab.node(2).command("script");
    script
        .args(["--quiet", "--return", "--command", &line, "/dev/null"])
        .env("TERM", "xterm")
        .env("KUBECONFIG", lab.kubeconfig());
    contains(
        &Run::of(&mut script)?.stdout,
        &["0/2 Services", "2 healthy", "traffic that starts on nuc1 and nuc2"],
    )?;
    contains(
        &Run::of(&mut lab.nettrace_everywhere("check --dry-run")?)?.stdout,
        &["100.64.0.1:443", "Nothing was attached"],
    )?;
    Run::of(&mut lab.nettrace_everywhere("check -n empty")?)?
        .refused(&["namespace empty has no Services"])?;
    Run::of(crate::without_api(&mut lab.nettrace(&lab.node(0), "check")?))?.refused(&["check needs the API"])
}

fn many_nodes(lab: &mut Lab) -> Result<()> {
    let from = |answer: &Answer, node: &str| {
        answer
            .probes
            .iter()
            .filter(|probe| probe.from == format!("node/{node}") && probe.aim == "node-port")
            .filter(|probe| probe.size.is_none())
            .count()
    };
    let healthy = lab.trace("svc jira --all-nodes")?.is("healthy")?;
    contains(&healthy.note("not-tested")?.summary, &["every pair of the 12 nodes"])?;
    ensure!((from(&healthy, "nuc1"), from(&healthy, "nuc8")) == (10, 1), "{}", healthy.probes.len());

    lab.node(7).sh("iptables-nft -I OUTPUT -p udp --dport 8472 -j DROP")?;
    let broken = lab.trace("svc jira --all-nodes")?;
    ensure!(broken.only("firewall")?.nodes == ["nuc8"] && from(&broken, "nuc8") == 10, "{}", broken.digest());
    Ok(())
}
