//! The server has stopped accepting, and its queue has filled.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("listen-queue-full", |lab| {
    let pod = lab.backend();
    lab.serve(&pod.name, &pod.netns, &format!("--stuck 0.0.0.0:{}", lab.world.target_port))?;
    let fault = Fault::new("listen-queue-full", lab.client_of(&pod)).on(lab.name(pod.node));
    Ok(fault
        .says("2 connections wait for lab")
        .says("the limit is 1")
        .mended_by(move |lab| lab.serve_normally(&pod)))
})
.reduced(Outcome::Partly(&[UNSEEN]));
