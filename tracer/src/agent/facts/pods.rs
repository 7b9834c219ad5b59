//! Names the node's pods without the API, from the kubelet's log directories and the pods' cgroups.

use std::{
    fs,
    net::IpAddr,
    os::unix::fs::MetadataExt as _,
    path::{Path, PathBuf},
};

use itertools::Itertools as _;
use nettrace_core::model::{Host, Netns, NetnsId, Pod, SIDECARS};

use crate::agent::node_files;

pub fn read(host: &Host) -> Vec<Pod> {
    let logs = node_files::path("/var/log/pods");
    // Each is NAMESPACE_NAME_UID, with a directory for each container.
    let directories = names_in(&logs);
    let pod = |process: &Path| {
        let netns = netns_of(host, process)?;
        // systemd writes the UID with underscores.
        let cgroup = fs::read_to_string(process.join("cgroup")).ok()?.replace('_', "-");
        directories.iter().find_map(|directory| {
            let (namespace, name, uid) = directory.split('_').collect_tuple()?;
            cgroup.contains(&format!("pod{uid}")).then(|| Pod {
                namespace: namespace.to_owned(),
                name: name.to_owned(),
                addresses: netns.addresses().map(|address| address.addr()).collect(),
                meshed: names_in(&logs.join(directory)).iter().any(|name| SIDECARS.contains(&name.as_str())),
                ..Pod::default()
            })
        })
    };
    processes().filter_map(|process| pod(&process)).unique_by(Pod::full_name).collect()
}

/// The address that the kubelet gave some pod here for this Service, with that pod's namespace if known.
/// Only that one variable is taken from any environment.
pub fn linked_addresses(host: &Host, service: &str) -> Vec<(String, IpAddr)> {
    let variable = format!("{}_SERVICE_HOST=", service.to_uppercase().replace('-', "_"));
    let pods = read(host);
    let link = |process: &Path| {
        let netns = netns_of(host, process)?;
        let environment = fs::read(process.join("environ")).ok()?;
        let address = String::from_utf8_lossy(&environment)
            .split('\0')
            .find_map(|entry| entry.strip_prefix(&variable)?.parse().ok())?;
        // Every pod is told of the API, and otherwise only of its own namespace's Services.
        let pod = pods.iter().find(|pod| pod.addresses.iter().any(|&own| netns.has(own)));
        let namespace =
            if service == "kubernetes" { "default" } else { pod.map_or("", |pod| &pod.namespace) };
        Some((namespace.to_owned(), address))
    };
    processes().filter_map(|process| link(&process)).unique_by(|(_, address)| *address).collect()
}

fn processes() -> impl Iterator<Item = PathBuf> {
    fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.path())
}

fn netns_of<'a>(host: &'a Host, process: &Path) -> Option<&'a Netns> {
    let id = NetnsId(fs::metadata(process.join("ns/net")).ok()?.ino().try_into().ok()?);
    host.pods.iter().find(|netns| netns.id == id)
}

fn names_in(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}
