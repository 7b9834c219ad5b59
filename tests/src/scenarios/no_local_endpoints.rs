//! With `externalTrafficPolicy: Local`, an outside client calls a node that runs no pod.

use super::*;

pub const SCENARIO: Scenario = Scenario::new("no-local-endpoints", |lab| {
    let node = make_local(lab)?;
    let fault = Fault::new("no-local-endpoints", Client::new(&lab.netns("client"), lab.node_port(node)));
    Ok(fault
        .traced_with(format!("{} --from here", lab.svc()))
        .says("externalTrafficPolicy: Local")
        .says(lab.name(lab.backend().node)))
})
.chaos(Chaos::Never);

/// Returns a node that no longer answers.
pub fn make_local(lab: &mut Lab) -> Result<usize> {
    lab.patch_service(&json!({"externalTrafficPolicy": "Local"}))?;
    lab.await_rules(&NODES, |rules| rules.contains("LOCAL traffic") || rules.contains("local traffic"))?;
    Ok(lab.draw_client_node())
}
