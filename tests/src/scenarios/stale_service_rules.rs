//! One kube-proxy hangs while a pod moves.

use super::*;

pub const SCENARIO: Scenario =
    Scenario::new("stale-service-rules", |lab| move_pod(lab, 0)).chaos(Chaos::First);

/// The API still lists the old pod, as terminating.
pub const TERMINATING: Scenario = Scenario::new("stale-service-rules-terminating", |lab| move_pod(lab, 3600))
    .chaos(Chaos::First)
    .reduced(Outcome::Unsure(&[UNSEEN, "last seen on"]));

fn move_pod(lab: &mut Lab, grace_seconds: u32) -> Result<Fault> {
    let (node, old) = (lab.draw(&NODES), lab.backend());
    lab.freeze_proxy(node);
    let new = lab.add_backend((old.node + 1) % 3)?;
    lab.unplug_pod(&old)?;
    lab.master.request(
        "DELETE",
        &lab.pod_path(&old.name),
        Some(&json!({"gracePeriodSeconds": grace_seconds})),
    )?;
    let others: Vec<usize> = NODES.into_iter().filter(|&other| other != node).collect();
    let (old, new) = (lab.endpoint(&old).to_string(), lab.endpoint(&new).to_string());
    lab.await_rules(&others, |rules| rules.contains(&new) && !rules.contains(&old))?;
    let fault =
        Fault::new("stale-service-rules", Client::new(&lab.node(node), lab.cluster_ip())).on(lab.name(node));
    Ok(fault.says(format!("to {old}, which is no longer")).says(new))
}

/// It hangs while the Service has no ready pod.
pub const EMPTY: Scenario = Scenario::new("stale-service-rules-empty", |lab| {
    let node = lab.draw(&NODES);
    lab.backends().try_for_each(|pod| lab.set_ready(pod, false))?;
    lab.await_no_endpoints()?;
    lab.freeze_proxy(node);
    lab.backends().try_for_each(|pod| lab.set_ready(pod, true))?;
    let others: Vec<usize> = NODES.into_iter().filter(|&other| other != node).collect();
    lab.await_rules(&others, |rules| {
        lab.backends().all(|pod| rules.contains(&lab.endpoint(pod).to_string()))
    })?;
    Ok(Fault::new("stale-service-rules", Client::new(&lab.node(node), lab.cluster_ip()))
        .on(lab.name(node))
        .says("as having no endpoints"))
})
.chaos(Chaos::First);
