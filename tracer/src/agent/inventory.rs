//! Finds the network namespaces that make up this node: its own, each one at the far end of
//! its pod ports, and those that share its uplinks. Several nodes may share a kernel, so being visible from here is not enough.

use std::{
    collections::{HashMap, HashSet},
    os::unix::fs::MetadataExt as _,
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use anyhow::{Context as _, Result};
use itertools::Itertools as _;
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    nsid::{NsidAttribute, NsidMessage},
};
use netlink_sys::protocols::NETLINK_ROUTE;
use nettrace_core::model::{Host, Link, LinkRole, Netns, NetnsId, Route, RouteKind};

use super::{
    cgroups,
    facts::{cilium, counters, history, routes},
    links,
    netlink::{Netlink, attribute},
    netns::Namespace,
    node_files,
};

/// Where runtimes keep namespaces. `/proc` has the rest.
const NAMED: [&str; 2] = ["/run/netns", "/run/docker/netns"];

#[derive(Clone)]
pub struct Inventory {
    pub host: Host,
    pub namespaces: HashMap<NetnsId, Namespace>,
    /// The node's counts so far.
    pub counters: counters::Counters,
    pub cilium_drops: Option<cilium::Drops>,
}

impl Inventory {
    pub fn take(with_pods: bool) -> Result<Self> {
        let host_netns = Namespace::current()?;
        let mut links = links::read()?;
        let routes = routes::read(&links.iter().map(|(link, _)| (link.index, link.name.clone())).collect());
        if let Ok(routes) = &routes {
            correct_roles(&mut links, routes);
        }

        let ports = links.iter().filter(|(link, _)| with_pods && link.role == LinkRole::PodPort);
        let peers = find_peers(&ports.filter_map(|(_, peer)| *peer).collect())?;
        for (link, peer) in &mut links {
            link.peer =
                peer.and_then(|peer| Some(peers.get(&peer)?.0.id)).filter(|_| link.role == LinkRole::PodPort);
        }

        let mut pods = Vec::new();
        let mut namespaces = HashMap::from([(host_netns.id, host_netns.clone())]);
        let known = peers.values().map(|(namespace, _)| namespace.id).chain([host_netns.id]).collect();
        let guests = if with_pods { on_uplinks(&host_netns, &known) } else { Vec::new() };
        for (namespace, path) in peers.into_values().chain(guests) {
            let links = namespace.run(links::read)?.into_iter().map(|(link, _)| link).collect();
            pods.push(Netns { id: namespace.id, path: path.display().to_string(), links });
            namespaces.insert(namespace.id, namespace);
        }
        pods.sort_by_key(|pod| pod.addresses().next());
        let links = links.into_iter().map(|(link, _)| link).collect();
        let host = Host {
            boot_id: boot_id(),
            kernel: nix::sys::utsname::uname()?.release().to_string_lossy().into_owned(),
            pods,
            kubelet_flags_file: kubelet_flags_file(),
            connect_programs: cgroups::connect_programs(),
            epoch_ns: u64::try_from(UNIX_EPOCH.elapsed()?.as_nanos())?.saturating_sub(super::now_ns()),
            has_history: with_pods && crate::store::has_files(&history::directory(None)),
            netns: Netns { id: host_netns.id, path: String::new(), links },
        };
        Ok(Self { host, namespaces, counters: counters::read(), cilium_drops: cilium::drops().ok() })
    }

    /// Whether only our descriptor keeps one of the namespaces alive, and with it a pod's port and address.
    pub fn holds_abandoned_namespace(&self) -> bool {
        let is_there = |pod: &Netns| {
            std::fs::metadata(node_files::path(&pod.path)).is_ok_and(|file| file.ino() == u64::from(pod.id.0))
        };
        !self.host.pods.iter().all(is_there)
    }

    pub fn namespace(&self, id: NetnsId) -> Result<&Namespace> {
        self.namespaces.get(&id).context("that network namespace is not one of this node's")
    }
}

/// A veth is first taken for an uplink if it has a subnet, and for a pod's port if not.
fn correct_roles(links: &mut [(Link, Option<i32>)], routes: &[Route]) {
    for (link, peer) in links.iter_mut() {
        // A bridge's port makes no use of an address that someone has given it.
        if link.role == LinkRole::Uplink
            && peer.is_some()
            && link.bridge_port.is_some()
            && !link.addresses.is_empty()
        {
            link.role = LinkRole::PodPort;
        }
    }
    let has_uplink = links.iter().any(|(link, _)| link.role == LinkRole::Uplink);
    for (link, _) in links.iter_mut() {
        if link.role == LinkRole::PodPort && is_way_out(link, routes, has_uplink) {
            link.role = LinkRole::Uplink;
        }
    }
}

/// Where the host is itself a container, it is left by a veth. That has the default route, unless the host has lost its
/// address. A pod's port is in a bridge or a switch, or has a route.
fn is_way_out(veth: &Link, routes: &[Route], has_uplink: bool) -> bool {
    let mut own_routes = routes.iter().filter(|route| route.device.as_ref() == Some(&veth.name));
    if has_uplink || routes.iter().any(Route::is_default) {
        return own_routes.any(Route::is_default);
    }
    let leads_to_pod = |route: &Route| {
        route.kind == RouteKind::Unicast && route.prefix.prefix_len() == route.prefix.max_prefix_len()
    };
    veth.up && veth.bridge_port.is_none() && veth.switch_port.is_none() && !own_routes.any(leads_to_pod)
}

fn kubelet_flags_file() -> Option<String> {
    let sets_flags = |file: &&str| {
        let text = std::fs::read_to_string(node_files::path(file)).unwrap_or_default();
        text.lines().any(|line| line.starts_with("KUBELET_EXTRA_ARGS=") && !line.contains('\''))
    };
    ["/etc/default/kubelet", "/etc/sysconfig/kubelet"].into_iter().find(sets_flags).map(str::to_owned)
}

/// Tells one running kernel from all others.
pub fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
}

fn entries(directory: &'static str) -> impl Iterator<Item = PathBuf> {
    let found = std::fs::read_dir(node_files::path(directory)).into_iter().flatten().flatten();
    found.map(move |entry| Path::new(directory).join(entry.file_name()))
}

/// The namespaces that have a macvlan or an ipvlan of one of this node's devices. Nothing on the node's side shows them.
fn on_uplinks(node: &Namespace, known: &HashSet<NetnsId>) -> Vec<(Namespace, PathBuf)> {
    let is_guest = |namespace: &Namespace| {
        let parents = namespace.enter().and_then(|()| links::parents_elsewhere()).unwrap_or_default();
        !parents.is_empty()
            && Netlink::open(NETLINK_ROUTE)
                .is_ok_and(|inside| peer_id(&inside, node).is_some_and(|id| parents.contains(&id)))
    };
    let opened = NAMED
        .into_iter()
        .flat_map(entries)
        .filter_map(|path| Some((Namespace::open(&node_files::path(&path.to_string_lossy())).ok()?, path)));
    let others = opened
        .filter(|(namespace, _)| !known.contains(&namespace.id))
        .unique_by(|(namespace, _)| namespace.id);
    // One thread visits them all.
    node.run(move || Ok(others.filter(|(namespace, _)| is_guest(namespace)).collect())).unwrap_or_default()
}

/// Opens the namespaces that this one knows by these ids.
fn find_peers(wanted: &HashSet<i32>) -> Result<HashMap<i32, (Namespace, PathBuf)>> {
    let named = NAMED.into_iter().flat_map(entries);
    let candidates = named.chain(entries("/proc").map(|process| process.join("ns/net")));

    let netlink = Netlink::open(NETLINK_ROUTE)?;
    let (mut peers, mut tried) = (HashMap::new(), HashSet::new());
    for path in candidates {
        if peers.len() == wanted.len() {
            break;
        }
        // Processes and pods come and go, so a candidate that fails is merely not a peer.
        let reachable = node_files::path(&path.to_string_lossy());
        let is_new = std::fs::metadata(&reachable).is_ok_and(|file| tried.insert(file.ino()));
        if is_new
            && let Ok(namespace) = Namespace::open(&reachable)
            && let Some(id) = peer_id(&netlink, &namespace).filter(|id| wanted.contains(id))
        {
            peers.insert(id, (namespace, path));
        }
    }
    Ok(peers)
}

fn peer_id(netlink: &Netlink, namespace: &Namespace) -> Option<i32> {
    let mut request = NsidMessage::default();
    request.attributes.push(NsidAttribute::Fd(namespace.descriptor().cast_unsigned()));
    let Message::NewNsId(answer) = netlink.request(Message::GetNsId(request)).ok()?.pop()? else {
        return None;
    };
    attribute!(answer.attributes, NsidAttribute::Id(id) => *id)
}
