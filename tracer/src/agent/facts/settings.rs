//! The sysctls that decide a packet's fate.

use std::collections::BTreeMap;

use crate::model::Netns;

const GENERAL: [&str; 6] = [
    "net/ipv4/ip_forward",
    "net/ipv6/conf/all/forwarding",
    "net/bridge/bridge-nf-call-iptables",
    "net/bridge/bridge-nf-call-ip6tables",
    "net/netfilter/nf_conntrack_count",
    "net/netfilter/nf_conntrack_max",
];

/// A setting is absent where its module is not loaded.
pub fn read(netns: &Netns) -> BTreeMap<String, u64> {
    let devices = netns.links.iter().map(|link| link.name.as_str()).chain(["all"]);
    let per_device =
        devices.flat_map(|name| ["forwarding", "rp_filter"].map(|key| format!("net/ipv4/conf/{name}/{key}")));
    let value = |path: String| {
        let value = std::fs::read_to_string(format!("/proc/sys/{path}")).ok()?.trim().parse().ok()?;
        Some((path, value))
    };
    GENERAL.into_iter().map(str::to_owned).chain(per_device).filter_map(value).collect()
}
