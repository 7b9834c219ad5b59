//! A NetworkPolicy allows the Service's port, and applies after DNAT, where the port is another.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("network-policy-port", |lab| {
    let (port, target) = (lab.world.port, lab.world.target_port);
    lab.guard_service(&from_cluster(lab, port))?;
    let pod = lab.backend();
    Ok(Fault::new("network-policy", lab.client_of(&pod))
        .says(format!("guard allows port {port}"))
        .says(format!("for port {target}")))
})
.shaped(|world| world.target_port = world.port + 1000)
.chaos(Chaos::First);

/// Ingress rules that open this port to the pods and to the nodes' network.
pub fn from_cluster(lab: &Lab, port: u16) -> serde_json::Value {
    let blocks = [lab.world.pod_pool, lab.world.lan].map(|range| json!({"ipBlock": {"cidr": range}}));
    json!([{"from": blocks, "ports": [{"port": port}]}])
}
