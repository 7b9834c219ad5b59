//! A node's checksum offload corrupts the tunnel's packets. The LAN plays the faulty card.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("bad-checksum", |lab| {
    let (node, tunnel) = (lab.draw(&NODES), lab.world.tunnel.clone());
    lab.rule_in_lan(&format!(
        "ip saddr {} udp dport {} @th,48,16 set 0x0bad",
        lab.world.node_address(node),
        lab.world.tunnel_port
    ))?;
    let fault = Fault::new("bad-checksum", lab.client_across(node)).on(lab.name(node));
    Ok(fault.says(format!("ethtool -K {tunnel} tx-checksum-ip-generic off")).mended_by(move |lab| {
        crate::answer::contains(
            &lab.node(node).sh(&format!("ethtool -k {tunnel}"))?,
            &["tx-checksum-ip-generic: off"],
        )?;
        lab.clear_lan_rules()
    }))
})
.shaped(|world| world.overlay = true)
.reduced(Outcome::Unsure(&[UNSEEN]));
