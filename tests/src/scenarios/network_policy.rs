//! A NetworkPolicy allows the Service's port, and applies after DNAT, where the port is another.

use super::*;
use crate::lab::CLIENT_HOST;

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

/// Ingress rules that open this port to the pods, the nodes and the outside client.
pub fn from_cluster(lab: &Lab, port: u16) -> serde_json::Value {
    let nodes = lab.world.all_nodes().map(|node| lab.world.node_address(node));
    let hosts = nodes.chain([lab.world.on_lan(CLIENT_HOST)]);
    let ranges = hosts.map(|host| format!("{host}/32")).chain([lab.world.pod_pool.to_string()]);
    let blocks: Vec<serde_json::Value> = ranges.map(|range| json!({"ipBlock": {"cidr": range}})).collect();
    json!([{"from": blocks, "ports": [{"port": port}]}])
}
