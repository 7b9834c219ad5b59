//! A node's firewall closes the overlay's UDP port.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("firewall-overlay-port", |lab| {
    let (node, port) = (lab.draw(&NODES), lab.world.vxlan_port);
    lab.node(node).sh(&format!("nft 'table inet host {{ chain inbound {{ type filter hook input priority 0; udp dport {port} drop; }}; }}'"))?;
    let fault = Fault::new("firewall", lab.client_across(node)).on(lab.name(node));
    Ok(fault.says("outer packets").says(format!("nftables, table inet host, chain inbound: udp dport {port} drop")))
})
.shaped(|world| world.overlay = true);
