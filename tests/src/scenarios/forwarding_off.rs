//! Something has reset `ip_forward`.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("forwarding-off", |lab| {
    let node = lab.draw(&NODES);
    lab.node(node).sh("sysctl -q net.ipv4.ip_forward=0")?;
    Ok(Fault::new("forwarding-off", lab.client_across(node))
        .on(lab.name(node))
        .says("net.ipv4.ip_forward is 0"))
})
.reduced(Outcome::Partly(&[UNSEEN]));
