//! One iptables back end accepts, the other drops, and each tool shows only its own.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("firewall-split", |lab| {
    let pod = lab.backend();
    let (accepting, dropping) =
        lab.draw(&[("iptables-nft", "iptables-legacy"), ("iptables-legacy", "iptables-nft")]);
    let traffic = format!("FORWARD -p tcp -d {} --dport {}", pod.address, lab.world.target_port);
    lab.node(pod.node).sh(&format!("{accepting} -I {traffic} -j ACCEPT; {dropping} -I {traffic} -j DROP"))?;
    let fault = Fault::new("firewall", lab.client_of(&pod)).on(lab.name(pod.node));
    Ok(fault
        .says(format!("{dropping}, table filter, chain FORWARD"))
        .says(format!("both {dropping} and {accepting}")))
});
