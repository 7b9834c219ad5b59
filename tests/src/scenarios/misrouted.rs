//! A node sends packets for a pod the wrong way.

use super::*;

/// The route is gone, and the default route takes them.
pub const MISSING: Scenario = Scenario::new("misrouted-missing", |lab| {
    let node = lab.draw(&NODES);
    let peer = if node == lab.backend().node { (node + 1) % 3 } else { lab.backend().node };
    let subnet = lab.world.subnet(peer);
    lab.node(node).sh(&format!("ip route del {subnet}"))?;
    let from = if node == lab.backend().node { peer } else { node };
    let client = Client::new(&lab.shell_pod(from).netns, lab.endpoint(&lab.backend()));
    Ok(Fault::new("misrouted", client)
        .on(lab.name(node))
        .says("`default via")
        .says(format!("should have the route `{subnet} via")))
});

/// A narrower route through the LAN's gateway overrides the right one.
pub const OVERRIDDEN: Scenario = Scenario::new("misrouted-overridden", |lab| {
    let (node, pod) = (lab.draw_client_node(), lab.backend());
    let route = format!("{}/32 via {}", pod.address, lab.world.on_lan(crate::lab::GATEWAY_HOST));
    lab.node(node).sh(&format!("ip route add {route}"))?;
    Ok(Fault::new("misrouted", Client::new(&lab.node(node), lab.endpoint(&pod)))
        .on(lab.name(node))
        .says(route))
});
