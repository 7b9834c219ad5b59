//! Docker sets the FORWARD policy to DROP.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("firewall-forward-policy", |lab| {
    let (pod, iptables) = (lab.backend(), lab.world.iptables());
    lab.node(pod.node).sh(&format!("{iptables} -P FORWARD DROP"))?;
    let fault = Fault::new("firewall", lab.client_of(&pod)).on(lab.name(pod.node));
    Ok(fault.says(format!("{iptables}, table filter, chain FORWARD: policy DROP")))
});
