//! The request gets through, and a rule on the client's node drops the reply.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("firewall-reply", |lab| {
    let (node, pod, iptables) = (lab.draw_client_node(), lab.backend(), lab.world.iptables());
    lab.node(node).sh(&format!(
        "{iptables} -t mangle -A PREROUTING -p tcp -s {} --sport {} -j DROP",
        pod.address, lab.world.target_port
    ))?;
    let fault = Fault::new("firewall", Client::new(&lab.node(node), lab.endpoint(&pod))).on(lab.name(node));
    Ok(fault.says(format!("replies from {}", lab.endpoint(&pod))).says("table mangle, chain PREROUTING"))
});
