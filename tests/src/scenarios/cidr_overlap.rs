//! The pod range overlaps another network.

use super::*;

/// A VPN on one node claims half of another node's pods.
pub const VPN: Scenario = Scenario::new("cidr-overlap-vpn", |lab| {
    let (node, pod) = (lab.draw_client_node(), lab.backend());
    let (own, range) =
        (lab.world.in_subnet(pod.node, 130), format!("{}/25", lab.world.in_subnet(pod.node, 128)));
    lab.node(node)
        .sh(&format!("ip tuntap add vpn0 mode tun; ip addr add {own}/25 dev vpn0; ip link set vpn0 up"))?;
    let fault =
        Fault::new("cidr-overlap", Client::new(&lab.node(node), lab.endpoint(&pod))).on(lab.name(node));
    Ok(fault.says(format!("pod range {} overlaps {range}", lab.world.subnet(pod.node))).says("vpn0"))
});

/// A server on the LAN has an address inside one node's pod range.
pub const LAN: Scenario = Scenario::new("cidr-overlap-lan", |lab| {
    let (node, pool, uplink) = (lab.draw(&NODES), lab.world.pod_pool, lab.world.uplink.clone());
    let (server, client) = (lab.world.in_subnet(node, 77), lab.netns("client"));
    client.sh(&format!("ip addr add {server}/32 dev eth0"))?;
    lab.serve("office", &client, "--tcp 0.0.0.0:445")?;
    lab.node(node).sh(&format!("ip route add {pool} dev {uplink}"))?;
    let fault = Fault::new("cidr-overlap", Client::new(&lab.node(node), (server, 445))).on(lab.name(node));
    Ok(fault
        .traced_with(format!("addr {server}:445 --nodes {}", lab.name(node)))
        .says(format!("pod range {} overlaps {pool}", lab.world.subnet(node)))
        .says("Nothing else helps the pods on")
        .then_traced_with(format!("addr {server}:445 --from node/{}", lab.name(node))))
})
.shaped(|world| world.bridged = true)
.chaos(Chaos::Never);
