//! The master is replaced. Two nodes' kube-proxies still call the old one, so they never hear of it.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("b", break_it).chaos(Chaos::Never);

pub const KUBERNETES: ([u8; 4], u16) = ([100, 64, 0, 1], 443);

fn break_it(lab: &mut Lab) -> Result<Fault> {
    let (old, new) = (lab.api_address, lab.world.on_lan(89));
    lab.master.netns.sh(&format!("ip addr del {old}/24 dev eth0; ip addr add {new}/24 dev eth0"))?;
    lab.api_address = new;
    lab.announce_api()?;
    lab.start_proxy(0)?;
    eventually("the mended node reaches the API", || Client::new(&lab.node(0), KUBERNETES).once().check())?;
    NODES.iter().try_for_each(|&node| lab.node(node).sh("ip neigh flush all").map(drop))?;

    let fault = Fault::new("stale-service-rules", Client::new(&lab.node(2), KUBERNETES))
        .on(lab.name(1))
        .on(lab.name(2));
    Ok(fault.traced_with("svc kubernetes").says(format!("to {old}:6443")).says(format!("{new}:6443")))
}
