//! How a pod or a node resolves names, and what the kubelet tells its pods.

use std::{net::IpAddr, path::PathBuf};

use anyhow::{Context as _, Result};
use nettrace_core::{
    dns::{canonical, files},
    model::{FilesOf, KubeletDns, Libc, Resolver},
};
use serde::Deserialize;

use crate::agent::{
    clients, node_files,
    process_files::{self, flag, status},
};

const KUBELET_CONFIG: &str = "/var/lib/kubelet/config.yaml";

pub fn read(of: &FilesOf, names: &[String]) -> Result<Resolver> {
    let processes = clients::processes(of)?;
    let is_musl = |process: &PathBuf| {
        status(process, "maps").lines().any(|line| line.contains("ld-musl") || line.contains("musl/libc.so"))
    };
    let (root, libc) =
        (clients::root(&processes), if processes.iter().any(is_musl) { Libc::Musl } else { Libc::Glibc });
    let file = |name: &str| {
        let usual = || process_files::read(&root, &format!("/etc/{name}"));
        match of {
            FilesOf::Netns(netns) => {
                process_files::read(&root, &format!("/etc/netns/{netns}/{name}")).or_else(|_| usual())
            }
            _ => usual(),
        }
    };
    let hosts = files::hosts(&file("hosts").unwrap_or_default(), names);
    // The hosts file alone serves a machine that has no resolv.conf.
    let config =
        file("resolv.conf").or_else(|error| if hosts.is_empty() { Err(error) } else { Ok(String::new()) })?;
    Ok(Resolver { hosts, ..files::resolver(&config, libc) })
}

#[derive(Default, Deserialize)]
struct KubeletConfig {
    #[serde(default, rename = "clusterDNS")]
    cluster_dns: Vec<IpAddr>,
    #[serde(default, rename = "clusterDomain")]
    domain: Option<String>,
}

/// Its flags count for more than its file.
pub fn kubelet() -> Result<KubeletDns> {
    let processes = process_files::in_this_netns();
    let process = processes.iter().find(|process| status(process, "comm") == "kubelet");
    let given = |name: &str| flag(process?, name);
    let path = given("config").unwrap_or_else(|| KUBELET_CONFIG.to_owned());
    let root = process.map_or_else(|| node_files::path("/"), |process| process.join("root"));
    // The parser's error would quote the file.
    let config = process_files::read(&root, &path).and_then(|text| {
        serde_saphyr::from_str::<KubeletConfig>(&text).ok().with_context(|| format!("cannot parse {path}"))
    });
    let (cluster_dns, origin, domain) = if let Some(listed) = given("cluster-dns") {
        let addresses = listed.split(',').filter_map(|address| address.parse().ok()).collect();
        (addresses, "its flag --cluster-dns".to_owned(), config.unwrap_or_default().domain)
    } else {
        config.map(|config| (config.cluster_dns, path, config.domain))?
    };
    let domain =
        given("cluster-domain").or(domain).as_deref().map(canonical).filter(|domain| !domain.is_empty());
    Ok(KubeletDns { cluster_dns, domain, origin })
}
