//! A node's firewall shuts out the overlay's outer packets.

use super::*;

pub const SCENARIO: Scenario =
    Scenario::new("firewall-overlay-port", break_it).shaped(|world| world.overlay = true);

pub fn break_it(lab: &mut Lab) -> Result<Fault> {
    let (node, (outer, words)) = (lab.draw(&NODES), lab.world.outer_packets());
    lab.node(node).sh(&format!(
        "nft 'table inet host {{ chain inbound {{ type filter hook input priority 0; {outer} drop; }}; }}'"
    ))?;
    let fault = Fault::new("firewall", lab.client_across(node)).on(lab.name(node));
    let packets =
        if lab.world.encapsulation == Encapsulation::Wireguard { "WireGuard peer" } else { "outer packets" };
    Ok(fault
        .says(packets)
        .says(words)
        .says(format!("nftables, table inet host, chain inbound: {outer} drop")))
}
