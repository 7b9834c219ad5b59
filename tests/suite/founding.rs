//! What the founding cases must show beyond their cause and fix, and a healthy Service, in each mode.

use std::{io::ErrorKind, net::TcpStream};

use anyhow::{Context as _, Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run, contains},
    client::Client,
    lab::{Lab, NODES},
    scenarios::{founding_a, founding_b, founding_c, founding_e},
    system::{guest, patience},
    world::Mode,
};

use crate::{Test, as_nobody, test, without_api};

pub const TESTS: &[Test] = &[
    test("healthy", healthy),
    test("a_dies_where_the_mode_lets_it", a_dies_where_the_mode_lets_it).shaped(founding_a::SCENARIO.shape),
    test("b_by_address_and_without_the_api", b_by_address_and_without_the_api),
    test("c_from_the_api_alone", c_from_the_api_alone).shaped(founding_c::SCENARIO.shape),
    test("e", e).with_dns(),
];

fn healthy(lab: &mut Lab) -> Result<()> {
    NODES.iter().try_for_each(|&node| Client::new(&lab.netns("client"), lab.node_port(node)).check())?;
    let answer = lab.trace("svc jira")?.is("healthy")?;
    ensure!(
        answer.lost_events == 0 && answer.probes.iter().all(|probe| probe.outcome == "ok"),
        "{:#?}",
        answer.probes
    );

    // kube-proxy's listed rules name a DNAT. Only a rule trace names a masquerade.
    let traced = lab.trace("svc jira -v")?.is("healthy")?;
    let dnat = "10.5.124.202:8082";
    for (answer, kind, word) in
        [(&answer, "dnat", dnat), (&traced, "dnat", dnat), (&traced, "snat", "masquerade")]
    {
        let hops = &answer.probe("node/nuc1", "cluster-ip")?.hops;
        let rule = &hops.iter().find(|hop| hop["kind"] == kind).context(kind)?["rule"];
        ensure!(
            rule["backend"] == lab.world.mode.name()
                && rule["chain"].is_string()
                && rule["table"].is_string(),
            "{kind}: {rule}"
        );
        contains(&rule["text"].to_string().to_lowercase(), &[word])?;
    }
    let text = Run::of(&mut lab.nettrace_everywhere("svc jira")?)?.stdout;
    contains(&text, &["wittlesouth/jira  NodePort", "context lab", "nuc2:32760", "DNAT", "VXLAN", "Healthy"])
}

fn a_dies_where_the_mode_lets_it(lab: &mut Lab) -> Result<()> {
    let fault = (founding_a::SCENARIO.break_it)(lab)?;
    let (client, has_accept_rule) = (lab.netns("client"), lab.world.mode != Mode::Nftables);
    ensure!(
        Client::new(&client, lab.node_port(2)).once().check().is_ok() == has_accept_rule,
        "nuc3's own port"
    );
    let refusal = Client::new(&client, (lab.world.node_address(0), 8082))
        .check()
        .err()
        .context("the hostPort answers on nuc1")?;
    contains(&refusal.to_string(), &["refused"])?;

    let answer = fault.diagnose(lab)?;
    let through_nuc1 = answer
        .probes
        .iter()
        .find(|probe| probe.from == "node/nuc2" && probe.to == lab.node_port(0).to_string())
        .context("no probe")?;
    let drop = through_nuc1.hops.iter().find(|hop| hop["kind"] == "drop").context("no drop")?;
    ensure!(drop["node"] == if has_accept_rule { "nuc3" } else { "nuc1" }, "{drop}");
    let has_reason = drop["reason"] == "NETFILTER_DROP";
    let has_function = drop["function"].as_str().is_some_and(|name| name.starts_with("nf"));
    let expected = match guest().unwrap_or_default().as_str() {
        // That kernel gives no reason, and a reduced trace no function.
        "5.10" => (false, true),
        "armv7" | "lockdown" | "no-btf" => (true, false),
        _ => (true, true),
    };
    ensure!((has_reason, has_function) == expected && drop["device"].is_string(), "{drop}");
    ensure!(
        answer.findings[0].node.as_deref() == Some("nuc3") && answer.findings[0].basis == "observed",
        "{}",
        answer.digest()
    );
    contains(&answer.note("host-port")?.summary, &["8082", "nuc3", "by design"])?;
    contains(&answer.note("cidr-mismatch")?.summary, &["10.5.0.0/16", "192.168."])
}

fn b_by_address_and_without_the_api(lab: &mut Lab) -> Result<()> {
    let fault = (founding_b::SCENARIO.break_it)(lab)?;
    let waited =
        fault.client.from.run(|| Ok(TcpStream::connect_timeout(&fault.client.to, patience(30.0))))?;
    ensure!(waited.as_ref().is_err_and(|error| error.kind() == ErrorKind::HostUnreachable), "{waited:?}");
    fault.traced_with("addr 100.64.0.1:443").diagnose(lab)?;

    let compared =
        Answer::of(without_api(&mut lab.nettrace_everywhere("svc kubernetes --nodes nuc1,nuc2,nuc3")?))?;
    let finding = compared.only("stale-service-rules")?;
    ensure!(
        itertools::sorted(&finding.nodes).eq(["nuc2", "nuc3"]) && finding.basis == "inferred",
        "{}",
        compared.digest()
    );

    let alone = Answer::of(
        without_api(&mut lab.nettrace(&lab.node(1), "addr 100.64.0.1:443")?).env("NODE_NAME", "nuc2"),
    )?;
    let words = [
        "10.10.0.88 does not answer ARP on eth0",
        "kube-proxy has stale Service rules",
        lab.world.mode.name(),
        "10.10.0.88:6443",
    ];
    contains(&alone.only("neighbour-unreachable")?.text(), &words)
}

fn c_from_the_api_alone(lab: &mut Lab) -> Result<()> {
    (founding_c::SCENARIO.break_it)(lab)?.prove()?;
    for arguments in ["node sheep01", "pod redis-master-0"] {
        let answer = Answer::of(&mut as_nobody(lab, &lab.netns("client"), arguments)?)?;
        let finding = answer.only("wrong-node-address")?;
        ensure!(
            finding.node.as_deref() == Some("sheep01") && answer.probes.is_empty(),
            "{}",
            answer.digest()
        );
        contains(&finding.text(), &["10.0.2.15", "--node-ip"])?;
    }
    contains(
        &lab.trace("pod redis-master-0")?.only("wrong-node-address")?.fix,
        &["--node-ip=10.10.0.12 on sheep01"],
    )?;
    contains(
        &lab.trace("svc redis-master")?.is("healthy")?.note("wrong-node-address")?.summary,
        &["sheep01", "10.0.2.15"],
    )
}

fn e(lab: &mut Lab) -> Result<()> {
    founding_e::prove(lab)?;
    let answer = lab.trace("svc kube-dns")?.is("healthy")?;
    for protocol in ["udp", "tcp"] {
        let mut own = answer.probes.iter().filter(|probe| probe.protocol == protocol).peekable();
        ensure!(
            own.peek().is_some() && own.all(|probe| probe.outcome == "ok"),
            "{protocol}: {:#?}",
            answer.probes
        );
    }
    for pod in lab.replicas() {
        contains(&lab.container_log(&pod.name)?, &[".nettrace.svc.cluster.local"])?;
    }
    let spec = serde_json::json!({"clusterIP": "None", "selector": {"app": "jira"}, "ports": [{"name": "web", "port": 8082}]});
    lab.add_service("named", &spec)?;
    lab.await_slice("named", |endpoint| endpoint["conditions"]["ready"] == true)?;
    let url = "https://api:6443/api/v1/namespaces/wittlesouth/services/named/proxy/";
    contains(&lab.trace(url)?.is("healthy")?.note("proxy-url")?.summary, &["named:web/proxy"])?;
    for other in ["svc named", "dns kubernetes.default"] {
        ensure!(lab.trace(other)?.is("healthy")?.note("proxy-url").is_err(), "{other} has the note");
    }
    contains(
        &answer.note("proxy-url")?.summary,
        &["no endpoints available", "kube-dns:dns-tcp", "only HTTP", "dig @100.64.0.10"],
    )
}
