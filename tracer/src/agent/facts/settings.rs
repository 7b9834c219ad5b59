//! The sysctls that decide a packet's fate, and the counters that tell it.

use std::{collections::BTreeMap, fs::DirEntry, os::unix::fs::MetadataExt as _, path::Path};

use itertools::Itertools as _;
use nettrace_core::model::Netns;

const GENERAL: [&str; 7] = [
    "net/netfilter/nf_conntrack_tcp_timeout_established",
    "net/ipv4/ip_forward",
    "net/ipv6/conf/all/forwarding",
    "net/bridge/bridge-nf-call-iptables",
    "net/bridge/bridge-nf-call-ip6tables",
    "net/netfilter/nf_conntrack_count",
    "net/netfilter/nf_conntrack_max",
];
const PER_DEVICE: [(&str, &str); 4] =
    [("ipv4", "proxy_arp"), ("ipv4", "forwarding"), ("ipv4", "rp_filter"), ("ipv6", "force_forwarding")];

/// A setting is absent where its module is not loaded.
pub fn read(netns: &Netns) -> BTreeMap<String, u64> {
    let devices = netns.links.iter().map(|link| link.name.as_str()).chain(["all"]);
    let per_device = itertools::iproduct!(devices, PER_DEVICE)
        .map(|(name, (family, key))| format!("net/{family}/conf/{name}/{key}"));
    let value = |path: String| {
        let value = std::fs::read_to_string(format!("/proc/sys/{path}")).ok()?.trim().parse().ok()?;
        Some((path, value))
    };
    GENERAL.into_iter().map(str::to_owned).chain(per_device).filter_map(value).collect()
}

/// All of `net.*` for one device, or with `None` all that is no single device's.
pub fn read_all(device: Option<&str>) -> BTreeMap<String, String> {
    let mut settings = BTreeMap::new();
    add_below(Path::new("net"), device, &mut settings);
    settings
}

fn add_below(directory: &Path, device: Option<&str>, settings: &mut BTreeMap<String, String>) {
    let root = Path::new("/proc/sys");
    let is_per_device = |path: &Path| path.ends_with("conf") || path.ends_with("neigh");
    if is_per_device(directory) {
        return add_below(&directory.join(device.unwrap_or("all")), device, settings);
    }
    let is_wanted = device.is_none() || directory.parent().is_some_and(is_per_device);
    for entry in std::fs::read_dir(root.join(directory)).into_iter().flatten().flatten() {
        let path = directory.join(entry.file_name());
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            add_below(&path, device, settings);
        } else if is_wanted && let Some(value) = numbers_in(&entry) {
            settings.insert(path.display().to_string(), value);
        }
    }
}

/// `None` for a key, which only root may read, or which is not made of numbers. Also for the names that the kernel
/// keeps for old programs, which it logs a warning for.
fn numbers_in(entry: &DirEntry) -> Option<String> {
    let is_public = entry.metadata().is_ok_and(|metadata| metadata.mode() & 0o004 != 0);
    let is_deprecated = ["base_reachable_time", "retrans_time"].iter().any(|name| entry.file_name() == *name);
    let text = (is_public && !is_deprecated).then(|| std::fs::read_to_string(entry.path()))?.ok()?;
    text.split_whitespace().all(|word| word.parse::<i64>().is_ok()).then(|| text.split_whitespace().join(" "))
}
