//! A pod's resolver settings send its questions to the wrong server.

use std::{net::Ipv4Addr, os::unix::fs::symlink};

use super::*;
use crate::{lab::IDLE, system::built};

/// One kubelet's `clusterDNS` is the address of the `kubernetes` Service.
pub const KUBELET: Scenario = Scenario::new("dns-misconfigured-kubelet", |lab| {
    let (pod, right, wrong) =
        (lab.draw(&lab.app_pods()), lab.world.dns_address, Ipv4Addr::new(100, 64, 0, 1));
    for node in NODES {
        configure(lab, node, if node == pod.node { wrong } else { right })?;
    }
    let fault = Fault::new("dns-misconfigured", lab.shop_client(&pod)).on(lab.name(pod.node));
    Ok(fault
        .traced_with(SHOP_FROM_APP)
        .says(wrong)
        .says("clusterDNS")
        .says(right)
        .mended_by(move |lab| configure(lab, pod.node, right)))
})
.with_dns();

/// An idle process stands in for the kubelet, with its name and its flag.
fn configure(lab: &mut Lab, node: usize, server: Ipv4Addr) -> Result<()> {
    let kubelet = lab.master.directory.join("kubelet/kubelet");
    if !kubelet.exists() {
        symlink(built("lab")?, &kubelet)?;
    }
    let mut command = lab.node(node).command(kubelet);
    lab.start(&format!("kubelet-{node}"), command.args(["idle", &format!("--cluster-dns={server}")]))?;
    lab.set_cluster_dns(node, server)
}

/// On the host's network, `ClusterFirst` means the node's resolver.
pub const HOST_NETWORK: Scenario = Scenario::new("dns-misconfigured-host-network", |lab| {
    let node = lab.draw(&NODES);
    start_exporter(lab, node, "ClusterFirst")?;
    let client = Client::new(&lab.node(node), lab.database()).by_name(lab.resolver("exporter"), "db.prod");
    Ok(Fault::new("dns-misconfigured", client)
        .traced_with("addr db.prod:5432 --from pod/exporter")
        .says("dnsPolicy")
        .says("ClusterFirstWithHostNet")
        .mended_by(move |lab| start_exporter(lab, node, "ClusterFirstWithHostNet")))
})
.with_dns()
.chaos(Chaos::Alone);

fn start_exporter(lab: &mut Lab, node: usize, dns_policy: &str) -> Result<()> {
    let namespace = lab.world.namespace.clone();
    lab.add_host_pod((&namespace, "exporter"), node, json!({"app": "exporter"}), dns_policy)?;
    lab.start_container("exporter", &lab.node(node), IDLE)
}
