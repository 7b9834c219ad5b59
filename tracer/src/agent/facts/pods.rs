//! Names the node's pods without the API, from the kubelet's log directories and the pods' cgroups.

use std::{fs, os::unix::fs::MetadataExt as _, path::Path};

use itertools::Itertools as _;

use crate::{
    agent::node_files,
    model::{Host, NetnsId, Pod, SIDECARS},
};

pub fn read(host: &Host) -> Vec<Pod> {
    let logs = node_files::path("/var/log/pods");
    // Each is NAMESPACE_NAME_UID, with a directory for each container.
    let directories = names_in(&logs);
    let pod = |process: &Path| {
        let id = NetnsId(fs::metadata(process.join("ns/net")).ok()?.ino().try_into().ok()?);
        let netns = host.pods.iter().find(|netns| netns.id == id)?;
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
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    processes.filter_map(|entry| pod(&entry.path())).unique_by(Pod::full_name).collect()
}

fn names_in(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}
