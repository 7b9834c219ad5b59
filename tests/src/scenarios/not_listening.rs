//! The packet gets to the pod, and the server is not where the Service says.

use super::*;

pub const TARGET_PORT: Scenario = Scenario::new("not-listening-target-port", |lab| {
    let (right, wrong) = (lab.world.target_port, lab.world.target_port + 1);
    lab.patch_service(
        &json!({"ports": [{"port": lab.world.port, "nodePort": lab.world.node_port, "targetPort": wrong}]}),
    )?;
    lab.await_rules(&NODES, |rules| {
        lab.backends().all(|pod| rules.contains(&format!("{}:{wrong}", pod.address)))
    })?;
    let fault = Fault::new("not-listening", Client::new(&lab.node(0), lab.cluster_ip()));
    Ok(lab
        .backends()
        .fold(fault, |fault, pod| fault.on(lab.name(pod.node)))
        .says(format!("0.0.0.0:{right} (lab, pid")))
})
// Other faults are aimed at the right port.
.chaos(Chaos::Alone)
.reduced(Outcome::Partly(&[UNSEEN, "The connection was refused"]));

pub const LOOPBACK: Scenario = Scenario::new("not-listening-loopback", |lab| {
    let (pod, port) = (lab.backend(), lab.world.target_port);
    lab.serve(&pod.name, &pod.netns, &format!("--tcp 127.0.0.1:{port}"))?;
    let fault = Fault::new("not-listening", lab.client_of(&pod)).on(lab.name(pod.node));
    Ok(fault
        .says(format!("bound only to loopback: 127.0.0.1:{port}"))
        .mended_by(move |lab| lab.serve_normally(&pod)))
})
.reduced(Outcome::Partly(&[UNSEEN, "The connection was refused"]));

pub const IPV4_ONLY: Scenario = Scenario::new("not-listening-ipv4-only", |lab| {
    let (pod, port) = (lab.backend(), lab.world.target_port);
    lab.serve(&pod.name, &pod.netns, &format!("--tcp 0.0.0.0:{port}"))?;
    let client = Client::new(&lab.node(pod.node), (pod.address_v6, port));
    let fault = Fault::new("not-listening", client).on(lab.name(pod.node));
    Ok(fault
        .says(format!("the other IP version: 0.0.0.0:{port}"))
        .mended_by(move |lab| lab.serve_normally(&pod)))
})
.shaped(|world| world.dual_stack = true)
.chaos(Chaos::Alone)
.reduced(Outcome::Partly(&[UNSEEN, "The connection was refused"]));
