//! What CNIs and managed clusters do that is no fault, and pods that are behind no veth.

use std::net::{SocketAddr, SocketAddrV4};

use anyhow::{Context as _, Result, ensure};
use nettrace_lab::{
    answer::{Answer, Run, contains},
    bpf,
    client::Client,
    lab::{CniAgent, Lab, NODES, rights::minimal_role},
    system::eventually,
};
use serde_json::json;

use crate::{Test, support::as_user_with, test};

pub const TESTS: &[Test] = &[
    test("ptp_and_bandwidth_plugins", ptp).shaped(|world| world.bridged = false),
    test("a_macvlan_pod", |lab| on_the_lan(lab, "macvlan")),
    test("stock_services_pass_a_check", stock_services),
    test("an_alias_of_another_service", alias),
    test("a_policy_drop_that_nothing_read_explains_is_unclear", unread),
];

pub const IN_A_VM: &[Test] = &[
    test("an_ipvlan_pod", |lab| on_the_lan(lab, "ipvlan mode l2")),
    test("a_node_port_behind_a_socket_load_balancer", skipped_node_port),
];

/// A program can choose the error only from Linux 5.18.
pub const ON_A_NEWER_KERNEL: &[Test] = &[test("connect_refused_as_unreachable", refused_as_unreachable)];

/// With a real agent: healthy, and where it enforces policies, still so with one that admits only the pods.
pub fn healthy(lab: &mut Lab, agent: CniAgent) -> Result<()> {
    lab.run_cni(agent)?;
    lab.trace(&lab.svc())?.is("healthy")?;
    if agent != CniAgent::Flannel {
        let pod = lab.backend();
        lab.add_policy("ok", &pod.app, "Ingress", &json!([{"from": [{"podSelector": {}}]}]))?;
        let node = Client::new(&lab.node((pod.node + 1) % 3), lab.endpoint(&pod)).once();
        eventually("the policy holds", || node.check().err().context("the node gets in"))?;
        contains(
            &lab.trace(&lab.svc())?.is("healthy")?.note("network-policy")?.summary,
            &["/ok keeps", "by design"],
        )?;
    }
    lab.keep_recording(&format!("{agent:?}-by-design").to_lowercase())
}

fn ptp(lab: &mut Lab) -> Result<()> {
    let pod = lab.backend();
    lab.node(pod.node).sh(&format!("ip link del {}", pod.port))?;
    let wired = lab.wire_with_plugin(&pod, "ptp")?;
    lab.call_plugin(
        &pod,
        &pod.name,
        json!({"type": "bandwidth", "ingressRate": 80_000_000, "ingressBurst": 800_000, "prevResult": wired}),
    )?;
    lab.await_service()?;
    lab.trace("svc jira")?.is("healthy")?;
    lab.stop(&pod.name);
    contains(&lab.trace("svc jira")?.only("not-listening")?.summary, &["in pod jira-0"])
}

/// A pod with an address of the LAN, on nuc3's uplink.
fn on_the_lan(lab: &mut Lab, kind: &str) -> Result<()> {
    let (netns, address) = (lab.add_netns("pod-direct")?, lab.world.on_lan(60));
    lab.node(2).sh(&format!("ip link add link eth0 name direct netns {} type {kind}", netns.0))?;
    netns.sh(&format!("ip link set direct up; ip addr add {address}/24 dev direct"))?;
    let spec = json!({"containers": [{"name": "main", "image": "none"}]});
    lab.create_pod("wittlesouth", "direct", 2, (json!({}), spec), &[address.to_string()])?;
    lab.serve("direct", &netns, "--tcp 0.0.0.0:80")?;
    lab.serve_kubelets()?;
    lab.trace(&format!("addr {}:10250 --from pod/direct", lab.world.node_address(0)))?.is("healthy")?;
    lab.trace(&format!("addr {address}:80 --from node/nuc1"))?.is("healthy")?;
    netns.sh("iptables-nft -A INPUT -p tcp --dport 80 -j DROP")?;
    contains(
        &lab.trace(&format!("addr {address}:80 --from node/nuc1"))?.only("firewall")?.text(),
        &["On nuc3", "in pod direct", "--dport 80"],
    )?;
    netns.sh("iptables-nft -F")?;
    let own_node = lab.trace(&format!("addr {address}:80 --from node/nuc3"))?;
    contains(&own_node.only("neighbour-unreachable")?.text(), &["macvlan or ipvlan"])
}

/// Those of EKS, of Cilium's Ingress and of prometheus-operator.
fn stock_services(lab: &mut Lab) -> Result<()> {
    lab.serve_kubelets()?;
    for (name, endpoint) in
        [("eks-extension-metrics-api", "172.0.32.0:10443"), ("cilium-ingress", "192.192.192.192:9999")]
    {
        // Cilium names its Service's ports, and not its placeholder's.
        let port_name = if name == "cilium-ingress" { "https" } else { "" };
        lab.add_service(name, &json!({"ports": [{"name": port_name, "port": 443}]}))?;
        lab.set_endpoints("wittlesouth", name, "", &[endpoint.parse()?])?;
    }
    let ports = [("https-metrics", 10250), ("cadvisor", 4194)]
        .map(|(name, port)| json!({"name": name, "port": port}));
    lab.add_service("kubelet", &json!({"clusterIP": "None", "ports": ports}))?;
    let slice = json!({
        "metadata": {"name": "kubelet", "labels": {"kubernetes.io/service-name": "kubelet"}},
        "addressType": "IPv4",
        "ports": ports,
        "endpoints": NODES.map(|node| json!({"addresses": [lab.world.node_address(node)]})),
    });
    lab.master.create("/apis/discovery.k8s.io/v1/namespaces/wittlesouth/endpointslices", &slice)?;
    lab.netns("lan").sh("nft 'table bridge seen { chain pre { type filter hook prerouting priority 0; \
                          ip daddr { 172.0.32.0, 192.192.192.192 } counter; }; }'")?;
    let answer = lab.trace("check -n wittlesouth")?.is("healthy")?;
    contains(
        &answer.note("not-tested")?.summary,
        &["eks-extension-metrics-api", "cilium-ingress", "public addresses"],
    )?;
    contains(&answer.note("unused-port")?.summary, &["4194"])?;
    contains(&lab.netns("lan").sh("nft list table bridge seen")?, &["packets 0"])?;
    lab.trace("svc kubelet")?.only("not-listening").map(drop)
}

fn alias(lab: &mut Lab) -> Result<()> {
    for (name, target) in [("old", "older"), ("older", "jira"), ("circle", "circle"), ("dangling", "gone")] {
        lab.add_service(name, &json!({"type": "ExternalName", "externalName": format!("{target}.wittlesouth.svc.cluster.local")}))?;
    }
    contains(
        &lab.trace("svc old")?.is("healthy")?.digest(),
        &["wittlesouth/old is a DNS alias of wittlesouth/jira"],
    )?;
    Run::of(&mut lab.nettrace_everywhere("svc circle")?)?.refused(&["circle"])?;
    Run::of(&mut lab.nettrace_everywhere("svc dangling")?)?.refused(&["is a DNS alias", "gone"])
}

/// The chain is imitated. The operators' role of an earlier release may not list Calico's policies.
fn unread(lab: &mut Lab) -> Result<()> {
    for (kind, plural, scope) in [
        ("GlobalNetworkPolicy", "globalnetworkpolicies", "Cluster"),
        ("NetworkPolicy", "networkpolicies", "Namespaced"),
    ] {
        lab.define_kind(nettrace_lab::lab::CALICO_API, kind, plural, scope)?;
    }
    lab.node(2).sh("iptables-nft -N cali-tw-x; iptables-nft -I FORWARD -s 10.5.122.10 -j cali-tw-x; \
                     iptables-nft -A cali-tw-x -j DROP")?;
    let answer = Answer::of(&mut as_user_with(lab, &minimal_role(), "svc jira")?)?.is("inconclusive")?;
    contains(
        &answer.note("inconclusive")?.summary,
        &["may not list globalnetworkpolicies.crd.projectcalico.org"],
    )?;
    let answer = lab.trace("svc jira")?;
    ensure!(answer.only("cni-agent")?.commands.is_empty(), "{}", answer.digest());
    Ok(())
}

/// The program is imitated: it sends calls of nuc2's NodePort straight to the pod, as Cilium's does on other nodes.
fn skipped_node_port(lab: &mut Lab) -> Result<()> {
    let SocketAddr::V4(node_port) = lab.node_port(1) else { anyhow::bail!("not IPv4") };
    let _program =
        bpf::rewrite_connect(lab, node_port, Some(SocketAddrV4::new(lab.backend().address, 8082)))?;
    let arguments = format!("addr {node_port} --from node/nuc1");
    let answer = lab.trace(&arguments)?.is("healthy")?;
    ensure!(
        answer.probe("node/nuc1", "node-port")?.hops.iter().any(|hop| hop["node"] == "nuc2"),
        "{:#?}",
        answer.probes
    );
    lab.node(1).sh("iptables-nft -t raw -I PREROUTING -p tcp --dport 32760 -j DROP")?;
    contains(&lab.trace(&arguments)?.only("firewall")?.text(), &["On nuc2", "--dport 32760"])?;
    contains(
        &lab.trace(&format!("{arguments} --connect"))?.is("inconclusive")?.digest(),
        &["that NodePort was not tested"],
    )
}

/// The program is imitated. Cilium's gives this error for a Service without backends.
fn refused_as_unreachable(lab: &mut Lab) -> Result<()> {
    let _program =
        bpf::refuse_connect(lab, SocketAddrV4::new(lab.world.cluster_ip, 8082), nix::libc::EHOSTUNREACH)?;
    contains(
        &lab.trace("svc jira --from pod/shell-0")?.only("bpf-drop")?.text(),
        &["in connect()", "No route to host"],
    )
}
