//! Overlays, IPVS, and the data paths that nettrace sees only the edges of.

use std::net::SocketAddrV4;

use anyhow::{Context as _, Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run, contains},
    bpf,
    client::Client,
    lab::{Lab, NODES},
    scenario::Scenario,
    scenarios::{firewall_overlay_port, lost_between_nodes, stale_service_rules},
    system::eventually,
    world::{Encapsulation, Mode},
};
use serde_json::json;

use crate::{Test, kernel::steps, test, without_api};

pub const TESTS: &[Test] =
    &[test("a_tc_redirect_into_a_pod_is_followed", redirect).shaped(|world| world.bridged = false)];

pub const IN_A_VM: &[Test] = &[
    test("ipip", overlay).shaped(|world| {
        world.use_overlay(Encapsulation::Ipip);
        world.bridged = false;
    }),
    test("geneve", overlay).shaped(|world| world.use_overlay(Encapsulation::Geneve)),
    test("wireguard", overlay).shaped(|world| world.use_overlay(Encapsulation::Wireguard)),
    test("ipvs", ipvs).shaped(|world| world.mode = Mode::Ipvs),
    test("ipvs_by_design", ipvs_by_design).shaped(|world| world.mode = Mode::Ipvs),
    test("services_handled_in_connect", connect_rewrite),
    test("open_vswitch", open_vswitch),
];

fn overlay(lab: &mut Lab) -> Result<()> {
    let answer = lab.trace("svc jira")?.is("healthy")?;
    let probe = answer.probe("pod/wittlesouth/shell-0", "cluster-ip")?;
    let crossing = |leg| {
        steps(probe, leg)
            .into_iter()
            .filter(|step| step.ends_with("cap") || step.ends_with("deliver"))
            .collect::<Vec<_>>()
    };
    ensure!(
        crossing("request") == ["nuc1 encap", "nuc3 decap", "nuc3 deliver"]
            && crossing("reply") == ["nuc3 encap", "nuc1 decap", "nuc1 deliver"],
        "{probe:#?}"
    );
    ensure!(
        answer.probes.iter().any(|probe| probe.size == Some(lab.world.pod_mtu()) && probe.outcome == "ok"),
        "no full-size packet crossed"
    );

    Scenario::new("overlay-blocked", lost_between_nodes::block_overlay).run(lab)?;
    Scenario::new("overlay-shut-out", firewall_overlay_port::break_it).run(lab).map(drop)
}

fn ipvs(lab: &mut Lab) -> Result<()> {
    let answer = lab.trace("svc jira")?.is("healthy")?;
    for (aim, server) in [("cluster-ip", lab.cluster_ip()), ("node-port", lab.node_port(0))] {
        let dnat = answer
            .probe("node/nuc1", aim)?
            .hops
            .iter()
            .find(|hop| hop["kind"] == "dnat")
            .context("no DNAT")?;
        ensure!(
            dnat["ipvs"]
                == json!({"virtual_server": server, "scheduler": "rr", "real_server": "10.5.124.202:8082"}),
            "{dnat}"
        );
    }

    let unaided = |target: &str| lab.nettrace_everywhere(&format!("{target} --nodes nuc1,nuc2,nuc3"));
    Run::of(without_api(&mut unaided("svc jira")?))?
        .refused(&["IPVS keeps no names", "100.64.148.66:8082"])?;
    let by_address = Answer::of(without_api(&mut unaided("addr 100.64.148.66:8082")?))?.is("healthy")?;
    ensure!(by_address.probe("node/nuc2", "endpoint")?.to == "10.5.124.202:8082");

    // The kubelet gives each pod the addresses of its namespace's Services.
    let mut client = lab.shell_pod(1).netns.command("sleep");
    lab.start(
        "client",
        client
            .arg("600")
            .env("JIRA_SERVICE_HOST", "100.64.148.66")
            .env("KUBERNETES_SERVICE_HOST", "100.64.0.1"),
    )?;
    let by_name = Answer::of(without_api(&mut lab.nettrace_everywhere("svc jira --nodes nuc1,nuc2,nuc3")?))?
        .is("healthy")?;
    ensure!(by_name.probe("node/nuc1", "node-port")?.outcome == "ok");
    stale_service_rules::SCENARIO.run(lab).map(drop)
}

fn ipvs_by_design(lab: &mut Lab) -> Result<()> {
    lab.patch_service(&json!({"type": "LoadBalancer", "loadBalancerSourceRanges": ["192.0.2.0/24"], "externalTrafficPolicy": "Local"}))?;
    let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": "198.51.100.8"}]}}});
    lab.master.patch(&format!("{}/status", lab.service_path()), &status)?;
    lab.await_rules(&NODES, |rules| rules.contains("198.51.100.8"))?;
    let answer = lab.trace("svc jira")?.is("healthy")?;
    answer.note("source-ranges").and(answer.note("no-local-endpoints")).map(drop)
}

fn never_blames_kube_proxy(answer: &Answer) -> Result<()> {
    ensure!(!answer.digest().contains("kube-proxy"), "{}", answer.digest());
    Ok(())
}

fn connect_rewrite(lab: &mut Lab) -> Result<()> {
    lab.patch_service(&json!({"type": "ClusterIP", "ports": [{"port": 8082}]}))?;
    NODES.iter().try_for_each(|&node| lab.stop_proxy(node))?;
    let (service, pod) =
        (SocketAddrV4::new(lab.world.cluster_ip, 8082), SocketAddrV4::new(lab.backend().address, 8082));
    let client = Client::new(&lab.shell_pod(0).netns, lab.cluster_ip()).once();
    {
        let _program = bpf::rewrite_connect(lab, service, Some(pod))?;
        client.check()?;
        let answer = lab.trace("svc jira")?.is("healthy")?;
        never_blames_kube_proxy(&answer)?;
        for from in ["node/nuc1", "pod/wittlesouth/shell-0"] {
            contains(
                &answer.probe(from, "cluster-ip")?.hops[1]["detail"].to_string(),
                &["-> 10.5.124.202:8082", "in connect(), by sock4_connect"],
            )?;
        }
    }
    let (elsewhere, gone) =
        (SocketAddrV4::new([100, 64, 9, 9].into(), 80), SocketAddrV4::new(*pod.ip(), 8081));
    for (from, to, cause) in [
        (service, Some(gone), "stale-service-rules"),
        (elsewhere, Some(pod), "missing-service-rules"),
        (service, None, "bpf-drop"),
    ] {
        let _program = bpf::rewrite_connect(lab, from, to)?;
        ensure!(client.check().is_err(), "the lab is not broken");
        let answer = lab.trace("svc jira")?;
        contains(&answer.only(cause)?.text(), &["sock4_connect"])?;
        never_blames_kube_proxy(&answer)?;
    }
    Ok(())
}

fn redirect(lab: &mut Lab) -> Result<()> {
    let pod = lab.backend();
    // Conntrack now sees only the replies, which kube-proxy would drop as invalid.
    lab.node(2).sh("iptables-nft -I FORWARD -j ACCEPT")?;
    bpf::redirect(lab, 2, "flannel.1", &pod.port, bpf::REDIRECT_PEER)?;
    Client::new(&lab.shell_pod(0).netns, lab.cluster_ip()).check()?;
    let arguments = "svc jira --from pod/shell-0";
    let way = steps(
        lab.trace(arguments)?.is("healthy")?.probe("pod/wittlesouth/shell-0", "cluster-ip")?,
        "request",
    );
    ensure!(
        way.contains(&"nuc3 receive flannel.1".to_owned())
            && !way.contains(&format!("nuc3 transmit {}", pod.port)),
        "{way:?}"
    );
    lab.stop(&pod.name);
    contains(&lab.trace(arguments)?.only("not-listening")?.summary, &["in pod jira-0"])
}

fn open_vswitch(lab: &mut Lab) -> Result<()> {
    lab.replace_bridge_with_switch(0)?;
    let (pod, target) = (lab.shell_pod(0), lab.endpoint(&lab.backend()));
    let client = Client::new(&pod.netns, target).once();
    eventually("the switch forwards", || client.check())?;
    let answer = lab.trace("svc jira")?.is("healthy")?;
    contains(
        &format!("{:?}", answer.probe("pod/wittlesouth/shell-0", "cluster-ip")?.hops),
        &["into Open vSwitch"],
    )?;

    lab.with_switch(
        0,
        &format!("ovs-ofctl add-flow cni0 priority=10,tcp,nw_dst={},actions=drop", target.ip()),
    )?;
    eventually("the flow takes effect", || client.check().err().context("the lab is not broken"))?;
    let answer = lab.trace("svc jira")?;
    let finding = answer.only("kernel-drop")?;
    contains(&finding.text(), &["On nuc1", "Open vSwitch datapath", &pod.port])?;
    let replay = finding.fix.split('`').nth(1).context("no command")?;
    contains(&lab.with_switch(0, replay)?, &["priority 10", "drop"])?;

    // The same flow is no fault where it enforces a policy.
    let spec = json!({"podSelector": {"matchLabels": {"app": "shell"}}, "policyTypes": ["Egress"]});
    lab.master.create(&lab.policies_path(), &json!({"metadata": {"name": "deny"}, "spec": spec}))?;
    contains(&lab.trace("svc jira")?.is("healthy")?.note("network-policy")?.summary, &["wittlesouth/deny"])
}
