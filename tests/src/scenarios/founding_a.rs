//! The CNI hands out addresses outside the cluster's pod range, which is all that FORWARD accepts.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("a", break_it).shaped(shape).chaos(Chaos::Never);

/// The same with Calico's wiring: no bridge and no tunnel.
pub const ROUTED: Scenario = Scenario::new("a-routed", break_it).chaos(Chaos::Never).shaped(|world| {
    shape(world);
    (world.bridged, world.overlay) = (false, false);
});

const HOST_PORT: u16 = 8082;

fn shape(world: &mut World) {
    world.pod_pool = ipnet::Ipv4Net::new_assert([192, 168, 0, 0].into(), 16);
    world.backends.truncate(1);
}

fn break_it(lab: &mut Lab) -> Result<Fault> {
    // A hostPort cannot be added to a pod, so the pod is made again with one.
    let old = lab.backend();
    lab.remove_pod(&old)?;
    old.netns.delete();
    // Or a slow kube-proxy could still be about to remove the address that comes back.
    lab.await_no_endpoints()?;
    let ports = json!([{"containerPort": lab.world.target_port, "hostPort": HOST_PORT}]);
    // IPVS keeps a server that has gone while its connections last, and kube-proxy removes it later.
    let host = old.address.octets()[3] + if lab.world.mode == Mode::Ipvs { 20 } else { 0 };
    let pod = lab.add_pod_with(&old.name, (old.node, host), &old.app, &ports)?;
    lab.serve_normally(&pod)?;
    lab.map_host_port(&pod, HOST_PORT)?;
    lab.node(pod.node).sh("ip neigh flush all")?;
    for node in NODES {
        eventually("the new pod answers", || {
            Client::new(&lab.netns("client"), lab.node_port(node)).once().check()
        })?;
    }

    let (range, iptables) = (lab.world.cluster_cidr, lab.world.iptables());
    let script = if lab.world.mode == Mode::Nftables {
        format!(
            "nft 'table inet filter {{ chain forward {{ type filter hook forward priority 0; policy drop; \
             ip saddr {range} accept; ip daddr {range} accept; }}; }}'"
        )
    } else {
        format!(
            "{iptables} -P FORWARD DROP; {iptables} -A FORWARD -s {range} -j ACCEPT; {iptables} -A FORWARD \
             -d {range} -j ACCEPT"
        )
    };
    NODES.iter().try_for_each(|&node| lab.node(node).sh(&script).map(drop))?;

    let entry = lab.draw_client_node();
    let fault = Fault::new("firewall", Client::new(&lab.netns("client"), lab.node_port(entry)));
    let (chain, policy) =
        if lab.world.mode == Mode::Nftables { ("forward", "drop") } else { ("FORWARD", "DROP") };
    // Pods' own traffic to the backend is stopped on every node.
    let fault = NODES.into_iter().fold(fault, |fault, node| fault.on(lab.name(node)));
    Ok(fault
        .says(format!("{}, table", lab.world.mode.firewall()))
        .says(format!("chain {chain}: policy {policy}"))
        .says(format!("cover {range}, and the pod is {}", pod.address))
        .says("Move the CNI's pool"))
}
