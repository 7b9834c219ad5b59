//! How a pod or a node resolves names, and what the kubelet tells its pods.

use std::{net::IpAddr, path::PathBuf};

use anyhow::{Context as _, Result, ensure};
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
/// Each costs a round of queries. Kubernetes allows 32.
const MAX_SEARCH_DOMAINS: usize = 100;

pub fn read(of: &FilesOf, names: &[String]) -> Result<Resolver> {
    let processes = clients::processes(of)?;
    let root = clients::root(&processes);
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
    let resolver = read_as_they_do(&processes, &config);
    ensure!(
        resolver.search.len() <= MAX_SEARCH_DOMAINS,
        "its search list has more than {MAX_SEARCH_DOMAINS} domains"
    );
    Ok(Resolver { hosts, ..resolver })
}

/// Goes by the C library that the processes have loaded. A program without one is most often written in Go.
fn read_as_they_do(processes: &[PathBuf], config: &str) -> Resolver {
    let maps: String = processes.iter().map(|process| status(process, "maps")).collect();
    if maps.contains("ld-musl") || maps.contains("musl/libc.so") {
        files::resolver(config, Libc::Musl)
    } else if maps.is_empty() || maps.contains("/libc.so") || maps.contains("/libc-2.") {
        files::resolver(config, Libc::Glibc)
    } else {
        files::go_resolver(config)
    }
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
