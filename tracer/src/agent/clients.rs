//! The process that stands for a source: its files and its proxy variables are that client's.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result};
use nettrace_core::model::FilesOf;

use super::{
    containers, node_files,
    process_files::{self, status},
};

/// The sandbox's own process, and those of meshes, are not the application.
const BYSTANDERS: [&str; 5] = ["pause", "envoy", "pilot-agent", "linkerd2-proxy", "kuma-dp"];

/// Their directories in `/proc`, the first process first. None for a node or a bare namespace.
/// Call it inside the source's network namespace.
pub fn processes(of: &FilesOf) -> Result<Vec<PathBuf>> {
    let only = |pid: u32| vec![Path::new("/proc").join(pid.to_string())];
    match of {
        FilesOf::Node | FilesOf::Netns(_) => Ok(Vec::new()),
        FilesOf::Own => Ok(only(std::process::id())),
        FilesOf::Process(pid) => Ok(only(*pid)),
        FilesOf::Named(name) => containers::pid_of(name).map(only),
        FilesOf::Container => first_container(None),
        FilesOf::Pod(uid) => first_container(Some(uid)),
    }
}

pub fn root(processes: &[PathBuf]) -> PathBuf {
    processes.first().map_or_else(|| node_files::path("/"), |first| first.join("root"))
}

/// A shell that someone moved into the namespace is no container.
fn first_container(uid: Option<&str>) -> Result<Vec<PathBuf>> {
    let mounts = |process: &Path| fs::read_link(process.join("ns/mnt")).ok();
    let of_node = ["/proc/1", "/proc/self"].map(|process| mounts(Path::new(process)));
    let is_of_pod = |process: &PathBuf| {
        // systemd writes the UID with underscores.
        let names = |uid: &str| {
            ["cgroup", "mountinfo"].iter().any(|file| status(process, file).replace('_', "-").contains(uid))
        };
        !of_node.contains(&mounts(process)) && uid.is_none_or(|uid| !uid.is_empty() && names(uid))
    };
    let mut processes: Vec<PathBuf> = process_files::in_this_netns().into_iter().filter(is_of_pod).collect();
    processes.retain(|process| !BYSTANDERS.contains(&status(process, "comm").as_str()));
    let own = mounts(processes.first().context("none of its containers was found running")?);
    processes.retain(|process| mounts(process) == own);
    Ok(processes)
}
