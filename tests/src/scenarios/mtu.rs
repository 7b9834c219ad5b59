//! The LAN carries less than the nodes believe. Connections open, and large packets vanish.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("mtu", |lab| {
    let (node, mtu) = (lab.draw_client_node(), lab.draw(&[1300, 1380, 1442]));
    lab.netns("lan").sh(&format!("ip link set port{} mtu {mtu}", World::node_host(node)))?;
    // A veth allows four bytes more, for a VLAN tag.
    let passes = mtu + 4 - (1500 - lab.world.pod_mtu());
    let client = Client::new(&lab.shell_pod(node).netns, lab.endpoint(&lab.backend()));
    Ok(Fault::new("mtu", client).says(format!("up to {passes} bytes pass")).says(format!("mtu {passes}")))
})
// Only probes can measure the size that passes.
.watched(Outcome::Unsure(&["Large packets leave", "only smaller ones do"]));
