//! The Service has no endpoints, for each of the usual reasons.

use super::*;

pub const SELECTOR: Scenario = Scenario::new("no-endpoints-selector", |lab| {
    let app = lab.world.service.clone();
    lab.patch_service(&json!({"selector": {"app": format!("{app}-v2")}}))?;
    Ok(refused(lab)?.says(format!("has app={app} where the selector wants app={app}-v2")))
})
.chaos(Chaos::First);

pub const UNREADY: Scenario = Scenario::new("no-endpoints-unready", |lab| {
    let set_ready = |lab: &mut Lab, is_ready| lab.backends().try_for_each(|pod| lab.set_ready(pod, is_ready));
    set_ready(lab, false)?;
    Ok(refused(lab)?
        .says(format!("Pod {} is not ready", lab.backend().name))
        .mended_by(move |lab| set_ready(lab, true)))
})
.chaos(Chaos::First);

pub const PORT_NAME: Scenario = Scenario::new("no-endpoints-port-name", |lab| {
    lab.patch_service(
        &json!({"ports": [{"port": lab.world.port, "nodePort": lab.world.node_port, "targetPort": "http"}]}),
    )?;
    Ok(refused(lab)?.says("targetPort http").says("declares web"))
})
.chaos(Chaos::First);

fn refused(lab: &Lab) -> Result<Fault> {
    lab.await_no_endpoints()?;
    Ok(Fault::new("no-endpoints", Client::new(&lab.node(0), lab.cluster_ip())))
}
