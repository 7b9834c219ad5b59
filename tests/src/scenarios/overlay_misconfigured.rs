//! The two ends of the tunnel disagree.

use super::*;

pub const MAC: Scenario = Scenario::new("overlay-mac-changed", |lab| {
    let (node, new) = (lab.draw(&NODES), "06:11:22:33:44:55");
    lab.node(node).sh(&format!("ip link set {} address {new}", lab.world.tunnel))?;
    // Changing it flushes the node's own neighbours, which its agent would write again.
    for peer in NODES.into_iter().filter(|&peer| peer != node) {
        let (world, gateway) = (&lab.world, lab.world.in_subnet(peer, 0));
        lab.node(node).sh(&format!(
            "ip neigh replace {gateway} lladdr {} dev {} nud permanent",
            world.tunnel_mac(peer),
            world.tunnel
        ))?;
    }
    let fault = Fault::new("overlay-misconfigured", lab.client_across(node)).on(lab.name(node));
    Ok(fault.says(format!("has the MAC {new}, but other nodes send to {}", lab.world.tunnel_mac(node))))
})
.shaped(|world| world.overlay = true)
.reduced(Outcome::Unsure(&[UNSEEN, "at flannel.1"]));

pub const NAT_CARD: Scenario = Scenario::new("overlay-nat-address", |lab| {
    let (node, peer) = (lab.draw_client_node(), lab.backend().node);
    lab.node(node).sh(&format!(
        "bridge fdb replace {} dev {} dst {NAT_ADDRESS} self permanent",
        lab.world.tunnel_mac(peer),
        lab.world.tunnel
    ))?;
    let fault = Fault::new("overlay-misconfigured", lab.client_across(node)).on(lab.name(node));
    Ok(fault
        .says(format!("to {NAT_ADDRESS}, an address that several nodes have"))
        .says(format!("should go to {}", lab.world.node_address(peer))))
})
.shaped(|world| (world.overlay, world.nat_card) = (true, true));
