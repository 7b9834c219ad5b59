//! What asking the owners adds to a broken trace, where the API holds many pods and Events.

use anyhow::Result;
use serde_json::json;

use super::{Target, installed, report, time_to_answer::seconds};
use crate::{
    field::with_helpers,
    lab::{Lab, rights::minimal_role},
    sandbox::with_large_lab,
    system::built,
    world::{Mode, World},
};

const PODS: usize = 5000;
const EVENTS: usize = 10_000;
const LOG_LINES: usize = 1000;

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

pub fn run(rounds: u16) -> Result<()> {
    with_large_lab(World::jira(Mode::IptablesNft), |lab| {
        // That user is refused the Events and the log at once.
        let limited = lab.kubeconfig_with(&minimal_role())?;
        fill(lab)?;
        let line = "ERROR the pool of connections is empty, and a request waits for one";
        with_helpers(
            lab,
            &format!(
                "serve_logs nuc3; yes '{line}' | head -n {LOG_LINES} >\"$DIR/own-jira-0.log\"; report jira-0 unready"
            ),
        )?;
        lab.await_no_endpoints()?;

        let trace = || anyhow::Ok(installed(lab, &built("nettrace")?, "svc jira --logs all"));
        let round = |_| {
            let mut without = trace()?;
            without.env("KUBECONFIG", &limited);
            Ok([seconds(trace()?, "pool of connections")?, seconds(without, "no-endpoints")?])
        };
        let rounds = (0..rounds).map(round).collect::<Result<Vec<[f64; 2]>>>()?;
        let times = rounds.iter().map(|[with, _]| *with).collect::<Vec<f64>>();
        let added = rounds.iter().map(|[with, without]| with - without).collect::<Vec<f64>>();
        report("a pod that is not ready, among 5,000 pods and 10,000 Events", &times, " s", &Target::None);
        report("  more than without the right to its Events and its log", &added, " s", &Target::AtMost(0.2));
        Ok(())
    })
}
