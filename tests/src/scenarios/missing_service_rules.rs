//! kube-proxy never ran on one node.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("missing-service-rules", |lab| {
    let node = lab.draw(&NODES);
    lab.stop_proxy(node)?;
    let fault = Fault::new("missing-service-rules", Client::new(&lab.node(node), lab.cluster_ip()))
        .on(lab.name(node));
    Ok(fault.says("nothing translates the addresses"))
})
.chaos(Chaos::First);
