//! Agents for the commands that have no target: one on this node, or on every node within reach.

use anyhow::{Result, ensure};
use nettrace_core::{model::Cluster, recording::Entry};
use tokio::time::Instant;

use crate::{
    LINE_BREAK,
    cluster::{Api, local_node::Machine},
    collector::Fleet,
    flags::Flags,
    resolve::{this_machine, transports::Reach},
};

pub struct Survey {
    /// The kubeconfig's, or why the API did not answer.
    pub context: Result<String, String>,
    pub local_node: Option<String>,
    pub api: Option<Api>,
    /// With only its nodes.
    pub cluster: Cluster,
}

pub async fn start(fleet: &mut Fleet, flags: &Flags) -> Result<Survey> {
    let mut cluster = Cluster::default();
    let api = async {
        let api = Api::open(&flags.access()).await?.until(Instant::now() + flags.lookup_time());
        cluster.nodes = api.nodes().await?;
        anyhow::Ok(api)
    };
    let api = api.await.map_err(|error| format!("{error:#}"));
    cluster.gaps.extend(api.as_ref().err().cloned());
    let reach = Reach::find(flags, api.as_ref().ok(), &mut cluster).await?;
    let local = this_machine::local_node(&cluster);
    let nodes = match (reach.goes_beyond_this_node(), &flags.nodes[..]) {
        (false, _) => vec![local.clone().unwrap_or_else(|| Machine::this().hostname)],
        (true, []) => cluster.nodes.iter().map(|node| node.name.clone()).collect(),
        (true, named) => named.to_vec(),
    };
    ensure!(!nodes.is_empty(), "--via needs --nodes a,b here, because the API lists none");

    match this_machine::require_root() {
        Err(error) if !reach.goes_beyond_this_node() => {
            let reason = error.to_string().replace(LINE_BREAK, "").replace(":  ", ": ");
            fleet.record(Entry::Blind { host: nodes[0].clone(), reason })?;
        }
        _ => reach.start(fleet, &nodes, &cluster)?,
    }
    Ok(Survey {
        context: api.clone().map(|api| api.context),
        local_node: local.filter(|_| !cluster.nodes.is_empty()),
        api: api.ok(),
        cluster,
    })
}
