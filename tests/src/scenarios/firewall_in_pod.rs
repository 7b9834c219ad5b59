//! The pod has a firewall of its own.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("firewall-in-pod", |lab| {
    let (pod, iptables) = (lab.backend(), lab.draw(&["iptables-nft", "iptables-legacy"]));
    pod.netns.sh(&format!("{iptables} -A INPUT -p tcp --dport {} -j DROP", lab.world.target_port))?;
    let fault = Fault::new("firewall", lab.client_of(&pod)).on(lab.name(pod.node));
    Ok(fault.says(format!("in pod {}", pod.name)).says(format!("{iptables}, table filter, chain INPUT")))
})
// A reduced trace follows only the node's own rules.
.reduced(Outcome::Unsure(&[UNSEEN, "at eth0 in pod"]));
