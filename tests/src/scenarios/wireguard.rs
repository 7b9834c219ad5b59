//! The two ends of a WireGuard tunnel disagree.

use super::*;

pub const KEY: Scenario = Scenario::new("wireguard-key-changed", |lab| {
    let (node, tunnel) = (lab.backend().node, lab.world.tunnel.clone());
    let key = lab.private_key(node)?;
    let public = lab
        .node(node)
        .sh(&format!("wg genkey >{0}; wg set {tunnel} private-key {0}; wg pubkey <{0}", key.display()))?;
    let others = NODES.into_iter().filter(|&other| other != node);
    let fault = others.fold(Fault::new("overlay-misconfigured", lab.client_across(node)), |fault, other| {
        fault.on(lab.name(other))
    });
    Ok(fault.says(format!("but its key is {}", public.trim())))
})
.shaped(shape);

pub const ALLOWED_IPS: Scenario = Scenario::new("wireguard-allowed-ips", |lab| {
    let (node, peer) = (lab.draw_client_node(), lab.backend().node);
    lab.node(node).sh(&format!(
        "wg set {} peer $(wg pubkey <{}) allowed-ips 192.0.2.0/24",
        lab.world.tunnel,
        lab.private_key(peer)?.display()
    ))?;
    let fault = Fault::new("overlay-misconfigured", lab.client_across(node)).on(lab.name(node));
    Ok(fault.says(format!("leave out {}", lab.world.subnet(peer))))
})
.shaped(shape);

fn shape(world: &mut World) {
    world.use_overlay(Encapsulation::Wireguard);
}
