//! Real ufw and firewalld.

use std::net::IpAddr;

use ipnet::IpNet;

use super::*;

const fn scenario(name: &'static str, break_it: fn(&mut Lab) -> Result<Fault>) -> Scenario {
    Scenario::new(name, break_it).chaos(Chaos::Never).shaped(|world| {
        (world.overlay, world.mode) = (true, Mode::IptablesNft);
        world.backends.truncate(1);
    })
}

/// The rules with which flannel lets the pods' packets be forwarded.
fn enable_ufw(lab: &mut Lab, node: usize, rule: &str) -> Result<()> {
    let pods = lab.world.pod_pool;
    lab.node(node).sh(&format!(
        "iptables-nft -A FORWARD -s {pods} -j ACCEPT; iptables-nft -A FORWARD -d {pods} -j ACCEPT"
    ))?;
    lab.with_packages(node, &format!("{rule} ufw --force enable")).map(drop)
}

/// The fewest ranges that hold the nodes and no other host.
fn node_ranges(lab: &Lab) -> Vec<IpNet> {
    IpNet::aggregate(&NODES.map(|node| IpAddr::from(lab.world.node_address(node)).into()).into())
}

/// With its defaults on every node. Only one node's is seen to drop, and the fix must open all three.
pub const UFW: Scenario = scenario("ufw-defaults", |lab| {
    NODES.iter().try_for_each(|&node| enable_ufw(lab, node, ""))?;
    let (pod, port) = (lab.backend(), lab.world.tunnel_port);
    let fault = Fault::new("firewall", lab.client_of(&pod)).on(lab.name(pod.node));
    let fault = fault.with_commands(NODES.len() * node_ranges(lab).len());
    Ok(node_ranges(lab).iter().fold(fault, |fault, nodes| {
        fault.says(format!("ufw allow proto udp from {nodes} to any port {port}"))
    }))
});

/// The tunnel is open, and nothing lets the pods' packets be forwarded.
pub const UFW_FORWARD: Scenario = scenario("ufw-forward", |lab| {
    let pod = lab.backend();
    lab.with_packages(pod.node, &format!("ufw allow from {}; ufw --force enable", lab.world.lan))?;
    Ok(Fault::new("firewall", lab.client_of(&pod))
        .on(lab.name(pod.node))
        .says(format!("ufw route allow proto tcp from {}", lab.world.subnet(pod.node))))
});

pub const UFW_RULE: Scenario = scenario("ufw-rule", |lab| {
    let (node, address) = (lab.name(1), lab.world.node_address(1));
    lab.serve_kubelets()?;
    enable_ufw(lab, 1, &format!("ufw deny 10250/tcp; ufw allow from {};", lab.world.lan))?;
    let fault = Fault::new("firewall", Client::new(&lab.node(0), (address, 10250)).once()).on(node.clone());
    // One command for each range of nodes, and one for each node's pods.
    Ok(fault
        .traced_with(format!("node {node}"))
        .with_commands(node_ranges(lab).len() + NODES.len())
        .says(format!("ufw prepend allow proto tcp from {}", node_ranges(lab)[0])))
});

pub const FIREWALLD: Scenario = scenario("firewalld-tunnel", |lab| {
    let (pod, port) = (lab.backend(), lab.world.tunnel_port);
    let nodes = [pod.node, (pod.node + 1) % 3];
    lab.start_firewalld(&nodes)?;
    for node in nodes {
        lab.with_packages(node, &format!("firewall-cmd --zone=trusted --add-source={}", lab.world.pod_pool))?;
    }
    let fault = Fault::new("firewall", lab.client_of(&pod)).on(lab.name(pod.node));
    let rule = format!(
        "rule family=ipv4 source address={} port port={port} protocol=udp accept",
        node_ranges(lab)[0]
    );
    // On each node, one command for now and one that lasts.
    let fault = fault.with_commands(nodes.len() * 2 * node_ranges(lab).len());
    Ok(fault.says(format!("firewall-cmd --permanent --zone=public --add-rich-rule='{rule}'")))
});

pub const FIREWALLD_FORWARD: Scenario = scenario("firewalld-forward", |lab| {
    let pod = lab.backend();
    lab.start_firewalld(&[pod.node])?;
    lab.with_packages(pod.node, &format!("firewall-cmd --add-port={}/udp", lab.world.tunnel_port))?;
    Ok(Fault::new("firewall", lab.client_of(&pod))
        .on(lab.name(pod.node))
        .says("adding the pods' range to the zone `trusted`")
        .with_commands(0)
        .mended_by(move |lab| {
            let pods = lab.world.pod_pool;
            lab.with_packages(pod.node, &format!("firewall-cmd --zone=trusted --add-source={pods}")).map(drop)
        }))
});
