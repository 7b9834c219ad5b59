//! kube-proxy's range holds the nodes' NAT address and not the pods. A node's own calls to a
//! ClusterIP are then not masqueraded, and the far node cannot answer an address that it has itself.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("cidr-mismatch", |lab| {
    let (right, node) = (lab.world.cluster_cidr, lab.draw_client_node());
    let wrong = "10.0.0.0/16".parse()?;
    set_range(lab, wrong)?;
    let fault = Fault::new("cidr-mismatch", Client::new(&lab.node(node), lab.cluster_ip()));
    let remote = NODES.into_iter().filter(|&node| node != lab.backend().node);
    let fault = remote.fold(fault, |fault, node| fault.on(lab.name(node)));
    Ok(fault
        .says(format!("clusterCIDR is {wrong}"))
        .says(format!("pods are in 10.{}.", right.network().octets()[1]))
        .mended_by(move |lab| set_range(lab, right)))
})
.shaped(|world| {
    (world.bridged, world.nat_card) = (false, true);
    world.backends.truncate(1);
})
.chaos(Chaos::Alone)
.watched(Outcome::SolvedAtClient);

pub fn set_range(lab: &mut Lab, range: ipnet::Ipv4Net) -> Result<()> {
    lab.world.cluster_cidr = range;
    NODES.iter().try_for_each(|&node| lab.start_proxy(node))?;
    lab.await_endpoints()
}
