//! A device on the path is down.

use super::*;

pub const POD_PORT: Scenario = Scenario::new("link-down-pod-port", |lab| {
    let pod = lab.backend();
    set_down(lab, pod.node, &pod.port)
});

pub const BRIDGE: Scenario =
    Scenario::new("link-down-bridge", |lab| set_down(lab, lab.backend().node, &lab.world.bridge.clone()))
        .shaped(|world| world.bridged = true);

pub const TUNNEL: Scenario = Scenario::new("link-down-tunnel", |lab| {
    let node = lab.draw(&NODES);
    set_down(lab, node, &lab.world.tunnel.clone())
})
.shaped(|world| world.overlay = true);

pub const UPLINK: Scenario = Scenario::new("link-down-uplink", |lab| {
    let node = lab.draw(&NODES);
    set_down(lab, node, &lab.world.uplink.clone())
});

fn set_down(lab: &mut Lab, node: usize, device: &str) -> Result<Fault> {
    lab.node(node).sh(&format!("ip link set {device} down"))?;
    Ok(Fault::new("link-down", lab.client_across(node))
        .on(lab.name(node))
        .says(format!("the device {device}")))
}
