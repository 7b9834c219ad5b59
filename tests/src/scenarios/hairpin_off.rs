//! A pod calls its own Service, and its bridge port will not send the packet back.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("hairpin-off", |lab| {
    let pod = lab.backend();
    lab.node(pod.node).sh(&format!("bridge link set dev {} hairpin off", pod.port))?;
    Ok(Fault::new("hairpin-off", Client::new(&pod.netns, lab.cluster_ip()))
        .on(lab.name(pod.node))
        .says(&pod.port))
})
.shaped(|world| world.bridged = true)
.reduced(Outcome::Unsure(&[UNSEEN, "at veth"]));
