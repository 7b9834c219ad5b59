//! Whether this machine is a node, and whether an agent may run on it.

use anyhow::Result;
use nettrace_core::{model::Cluster, words::quote};

use super::obstacle::Obstacle;
use crate::{
    agent,
    cluster::{in_pod::is_in_pod, local_node::Machine},
    typed_words::arguments,
};

pub fn local_node(cluster: &Cluster) -> Option<String> {
    let machine = Machine::this();
    match std::env::var("NODE_NAME").ok().filter(|name| !name.trim().is_empty()) {
        Some(name) => Some(name.trim().to_lowercase()),
        None if cluster.nodes.is_empty() => Some(machine.hostname),
        None => machine.among(&cluster.nodes).map(|node| node.name.clone()),
    }
}

/// The message ends with what to type.
pub fn require_root() -> Result<()> {
    agent::privileges::require().map_err(|error| {
        if cfg!(not(target_os = "linux")) {
            return error;
        }
        let obstacle = |lead: &str, command: String| {
            Obstacle { why: error.to_string(), lead: lead.to_owned(), commands: vec![command] }.into()
        };
        if is_in_pod() || nix::unistd::geteuid().is_root() {
            let debug = format!(
                "kubectl debug node/NAME -it --profile=sysadmin --image=IMAGE -- nettrace {}",
                arguments()
            );
            return obstacle("In a debug pod only --profile=sysadmin has them", debug);
        }
        // sudo has a PATH of its own, without the user's directories, and drops KUBECONFIG.
        let program =
            std::env::current_exe().map_or("nettrace".to_owned(), |path| quote(&path.to_string_lossy()));
        let keep = if std::env::var_os("KUBECONFIG").is_some() { " --preserve-env=KUBECONFIG" } else { "" };
        obstacle("Run", format!("sudo{keep} {program} {}", arguments()))
    })
}
