//! What asking the owners adds to a broken trace, where the API holds many pods and Events.

use std::process::Command;

use anyhow::Result;
use serde_json::json;

use super::{Target, installed, report, time_to_answer::seconds};
use crate::{
    lab::Lab,
    sandbox::with_large_lab,
    system::built,
    world::{Mode, World},
};

const PODS: usize = 5000;
const EVENTS: usize = 10_000;
const RBAC: &str = "rbac.authorization.k8s.io";

/// All are in the failing pod's namespace, which is the worst case.
fn fill(lab: &Lab) -> Result<()> {
    let namespace = &lab.world.namespace;
    for index in 0..PODS {
        let pod = json!({"metadata": {"name": format!("idle-{index}")}, "spec": {"containers": [{"name": "idle", "image": "idle"}]}});
        lab.master.create(&format!("/api/v1/namespaces/{namespace}/pods"), &pod)?;
    }
    for index in 0..EVENTS {
        let pod = if index == 0 { lab.backend().name } else { format!("idle-{}", index % PODS) };
        let event = json!({
            "metadata": {"name": format!("{pod}.{index:x}")},
            "involvedObject": {"kind": "Pod", "namespace": namespace, "name": pod},
            "type": "Warning", "reason": "Unhealthy", "message": "Readiness probe failed: HTTP probe failed with statuscode: 503",
        });
        lab.master.create(&format!("/api/v1/namespaces/{namespace}/events"), &event)?;
    }
    Ok(())
}

/// By a user who may read what a trace needs, and is refused the rest at once.
fn without_the_reads(lab: &Lab, mut command: Command) -> Result<Command> {
    command.env("KUBECONFIG", lab.master.write_kubeconfig("limited", lab.api_address, "nobody")?);
    Ok(command)
}

pub fn run(rounds: u16) -> Result<()> {
    with_large_lab(World::jira(Mode::IptablesNft), |lab| {
        let resources = ["services", "pods", "nodes", "namespaces", "endpointslices", "networkpolicies"];
        let role = json!({"metadata": {"name": "limited"}, "rules": [{"apiGroups": ["*"], "resources": resources, "verbs": ["list"]}]});
        let binding = json!({
            "metadata": {"name": "limited"},
            "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": "limited"},
            "subjects": [{"apiGroup": RBAC, "kind": "User", "name": "nobody"}],
        });
        lab.add_object(&format!("/apis/{RBAC}/v1/clusterroles"), &role)?;
        lab.add_object(&format!("/apis/{RBAC}/v1/clusterrolebindings"), &binding)?;
        fill(lab)?;
        lab.set_ready(&lab.backend(), false)?;
        lab.await_no_endpoints()?;

        let trace = || anyhow::Ok(installed(lab, &built("nettrace")?, "svc jira"));
        let round = |_| {
            Ok([seconds(trace()?, "Unhealthy")?, seconds(without_the_reads(lab, trace()?)?, "no-endpoints")?])
        };
        let rounds = (0..rounds).map(round).collect::<Result<Vec<[f64; 2]>>>()?;
        let times = rounds.iter().map(|[with, _]| *with).collect::<Vec<f64>>();
        let added = rounds.iter().map(|[with, without]| with - without).collect::<Vec<f64>>();
        report("a pod that is not ready, among 5,000 pods and 10,000 Events", &times, " s", &Target::None);
        report("  more than without the right to its Events", &added, " s", &Target::AtMost(0.2));
        Ok(())
    })
}
