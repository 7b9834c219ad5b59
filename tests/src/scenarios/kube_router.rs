//! Real kube-router as a policy controller on flannel, as k3s has them.

use super::*;
use crate::strangers::STRANGER;

const AGENT: CniAgent = CniAgent::KubeRouter;

const fn scenario(name: &'static str, break_it: fn(&mut Lab) -> Result<Fault>) -> Scenario {
    Scenario::new(name, break_it).chaos(Chaos::Never).shaped(|world| {
        flannel::shape(world);
        world.target_port = world.port + 1000;
    })
}

/// The client's probes for the ClusterIP, the NodePorts and the pod are stopped, and one patch must admit them all.
pub const EGRESS: Scenario = scenario("kube-router-egress", |lab| {
    lab.run_cni(AGENT)?;
    lab.add_policy("eg", "shell", "Egress", &json!([]))?;
    lab.add_policy("strangers", STRANGER, "Egress", &json!([]))?;
    let fault =
        Fault::new("network-policy", lab.client_of(&lab.backend())).traced_with(lab.svc_from_client());
    fault.says("/eg isolates").with_commands(1).staying_isolated().once_it_holds()
});

pub const WRONG_PORT: Scenario =
    scenario("kube-router-wrong-port", |lab| lab.run_cni(AGENT).and_then(|()| wrong_port(lab)));

pub(super) fn wrong_port(lab: &Lab) -> Result<Fault> {
    lab.add_policy(
        "guard",
        &lab.world.service,
        "Ingress",
        &network_policy::from_cluster(lab, lab.world.port),
    )?;
    Fault::new("network-policy", lab.client_of(&lab.backend()))
        .says("guard allows port")
        .with_commands(1)
        .once_it_holds()
}

pub const HUNG: Scenario = scenario("kube-router-hung", |lab| {
    lab.run_cni(AGENT)?;
    let (policy, pod) = (lab.add_policy("old", &lab.world.service, "Ingress", &json!([]))?, lab.backend());
    let fault = Fault::new("cni-agent", lab.client_of(&pod)).on(lab.name(pod.node)).once_it_holds()?;
    lab.freeze_agent(AGENT, pod.node);
    lab.master.delete(&policy)?;
    Ok(fault.says("/old, which has been deleted").says("stopped by a signal").with_commands(1))
});
