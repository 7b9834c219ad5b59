//! What one trace of a large cluster asks of the API server.

use std::{path::Path, process::Stdio};

use anyhow::Result;
use serde_json::json;

use super::{Target, baseline, installed, report};
use crate::{
    lab::Lab,
    sandbox::with_large_lab,
    system::{built, output},
    world::{Mode, World},
};

const NODES: u8 = 50;
const PODS: usize = 5000;

/// By the server's own count.
fn pods_read_from_etcd(lab: &Lab) -> Result<f64> {
    let mut kubectl = lab.netns("client").command("kubectl");
    let metrics = output(kubectl.args(["get", "--raw", "/metrics"]).env("KUBECONFIG", lab.kubeconfig()))?;
    let is_wanted = |line: &&str| {
        line.starts_with("apiserver_storage_list_fetched_objects_total") && line.contains("\"pods\"")
    };
    Ok(metrics
        .lines()
        .filter(is_wanted)
        .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
        .sum())
}

pub fn run() -> Result<()> {
    with_large_lab(World::jira(Mode::IptablesNft).grown_to(NODES), |lab| {
        let namespace = lab.world.namespace.clone();
        for index in 0..PODS {
            let pod = (json!({"app": "idle"}), json!({"containers": [{"name": "idle", "image": "idle"}]}));
            let address = format!("198.18.{}.{}", index / 250, index % 250 + 1);
            lab.create_pod(
                &namespace,
                &format!("idle-{index}"),
                index % usize::from(NODES),
                pod,
                &[address],
            )?;
        }
        let releases = [
            ("now", built("nettrace")?, Target::AtMost(4999.0), Target::AtMost(8.0)),
            ("the baseline", baseline()?, Target::None, Target::None),
        ];
        for (name, program, most_pods, most_requests) in releases {
            let trace = |kubeconfig: &Path| {
                let mut command = installed(lab, &program, "svc jira --all-nodes --timeout 60");
                Ok(command.env("KUBECONFIG", kubeconfig).stdout(Stdio::null()).status()?)
            };
            let before = pods_read_from_etcd(lab)?;
            println!("5,000 pods on 50 nodes, {name}: {}", trace(&lab.kubeconfig())?);
            report("  pods read from etcd", &[pods_read_from_etcd(lab)? - before], "", &most_pods);
            let (_, at_once) = lab.counting_requests(trace)?;
            report("  requests at once", &[at_once.into()], "", &most_requests);
        }
        Ok(())
    })
}
