//! Where probes start when the user does not say.

use std::{collections::HashSet, net::IpAddr};

use itertools::Itertools as _;

use crate::{
    model::{
        Cluster, ControlPlane, DnsSetup, Goal, Host, Netns, Pod, Protocol, Service, Source, SourceKind,
        Subject,
    },
    policy::{Connection, Direction, Isolation},
    recording::Recording,
};

/// How many endpoints also try to reach themselves through their Service.
const MAX_HAIRPINS: usize = 3;
const MAX_RESOLVING_NODES: usize = 10;

pub fn node(name: &str, host: &Host, requested: bool) -> Source {
    Source {
        kind: SourceKind::Node,
        name: name.to_owned(),
        host: name.to_owned(),
        netns: host.netns.id,
        requested,
    }
}

/// `None` if its node has no agent, or has no namespace with its address.
pub fn pod(recording: &Recording, pod: &Pod) -> Option<Source> {
    let name = pod.node.as_ref()?;
    let host = recording.host(name)?;
    let netns = if pod.host_network {
        &host.netns
    } else {
        pod.addresses.iter().find_map(|&address| host.pod_with(address))?
    };
    Some(Source { requested: true, ..pod_source(name, netns, pod.full_name()) })
}

/// The API servers that run where an agent does.
pub fn api_servers(recording: &Recording, control_plane: &ControlPlane) -> Vec<Source> {
    let owners = control_plane.addresses.iter().filter_map(|&address| recording.owner(address));
    let live = owners.filter(|owner| recording.is_live(owner.name));
    live.map(|owner| Source::api_server(owner.name.to_owned(), owner.netns.id)).unique().collect()
}

/// For a trace without `--from`. `namespace` is that of `-n`.
pub fn of_trace(
    recording: &Recording,
    subject: &Subject,
    dns: Option<&DnsSetup>,
    namespace: Option<&str>,
) -> Vec<Source> {
    let (Goal::Name { name, .. }, Some(dns)) = (&subject.goal, dns) else {
        return defaults(recording, subject);
    };
    let of_namesakes = || dns.namesakes.iter().map(|service| service.namespace.as_str()).collect();
    let namespaces: Vec<&str> = namespace.map_or_else(of_namesakes, |namespace| vec![namespace]);
    let resolving = |with_nodes: bool| {
        resolving(recording, &subject.cluster, dns, &namespaces, with_nodes, MAX_RESOLVING_NODES)
    };
    let mut sources = resolving(false);
    if sources.is_empty() || !name.is_internal(&dns.namesakes) {
        sources = resolving(true);
    }
    // To a pod, that is the pod itself.
    sources.retain(|source| source.kind == SourceKind::Node || name.name != "localhost");
    sources
}

/// Each node, and on each an ordinary pod: pods' packets take another way through a node than its own.
pub fn defaults(recording: &Recording, subject: &Subject) -> Vec<Source> {
    let hosts = recording.known_hosts().filter(|(name, _)| recording.is_live(name)).collect_vec();
    let mut sources = hosts.iter().map(|(name, host)| node(name, host, false)).collect_vec();
    let targets = match (&subject.goal, &subject.service) {
        (Goal::Pod { pod, ports }, _) => itertools::iproduct!(&pod.addresses, ports)
            .map(|(&address, port)| (address, port.protocol, port.port))
            .collect_vec(),
        // To a pod, loopback is the pod itself.
        (Goal::Address { to, .. }, _) if to.ip().is_loopback() => return sources,
        (_, Some(service)) => (service.ports.iter())
            .flat_map(|port| {
                port.serving().map(|endpoint| (endpoint.address.ip(), port.protocol, endpoint.address.port()))
            })
            .collect_vec(),
        (Goal::Address { to, protocol }, None) => {
            vec![(to.ip(), *protocol, to.port())]
        }
        _ => return sources,
    };
    let addresses: HashSet<IpAddr> = targets.iter().map(|(address, ..)| *address).collect();
    let is_target = |netns: &Netns| netns.addresses().any(|own| addresses.contains(&own.addr()));
    let pod = |name: &str, netns: &Netns| Some(pod_source(name, netns, usable_pod(&subject.cluster, netns)?));

    for (name, host) in &hosts {
        let others = host.pods.iter().filter(|netns| !is_target(netns));
        let mut admitted_first = others.sorted_by_cached_key(|netns| {
            let target = targets.first().copied();
            let tunnel = target.and_then(|target| through_tunnel(&subject.cluster, netns, target));
            let is_admitted = is_admitted(&subject.cluster, netns, tunnel.or(target).as_ref());
            (tunnel.is_none(), !is_admitted, is_meshed(&subject.cluster, netns))
        });
        sources.extend(admitted_first.find_map(|netns| pod(name, netns)));
    }
    if subject.service.as_ref().is_some_and(|service| !service.cluster_ips.is_empty()) {
        let endpoints = hosts.iter().flat_map(|(name, host)| {
            host.pods.iter().filter(|netns| is_target(netns)).map(move |netns| (name, netns))
        });
        sources.extend(endpoints.filter_map(|(name, netns)| pod(name, netns)).take(MAX_HAIRPINS));
    }
    sources
}

/// Who resolves a name: on each of some nodes an ordinary pod, and with `with_nodes` those nodes too.
/// A pod in one of `namespaces` is likeliest to be a client that the name is meant for.
pub fn resolving(
    recording: &Recording,
    cluster: &Cluster,
    dns: &DnsSetup,
    namespaces: &[&str],
    with_nodes: bool,
    most_nodes: usize,
) -> Vec<Source> {
    let replicas = dns.services.iter().flat_map(Service::endpoints).map(|each| each.address).collect_vec();
    let server = replicas.first().map(|first| (first.ip(), Protocol::Udp, first.port()));
    let hosts =
        recording.known_hosts().filter(|(name, _)| recording.is_live(name)).take(most_nodes).collect_vec();
    let pods = hosts.iter().filter_map(|(name, host)| {
        let pods = host.pods.iter().filter(|netns| !replicas.iter().any(|replica| netns.has(replica.ip())));
        let pods = pods.filter_map(|netns| {
            Some((netns, netns.addresses().find_map(|own| cluster.pod_with(own.addr()))?))
        });
        let (netns, pod) =
            pods.filter(|(netns, _)| usable_pod(cluster, netns).is_some()).min_by_key(|(netns, pod)| {
                (
                    pod.dns.as_ref().is_some_and(|spec| !spec.uses_cluster_dns()),
                    !namespaces.contains(&pod.namespace.as_str()),
                    !is_admitted(cluster, netns, server.as_ref()),
                    pod.meshed,
                )
            })?;
        Some(pod_source(name, netns, pod.full_name()))
    });
    let nodes = hosts.iter().filter(|_| with_nodes).map(|(name, host)| node(name, host, false));
    pods.chain(nodes).collect()
}

pub(super) fn pod_source(host: &str, netns: &Netns, name: String) -> Source {
    Source { kind: SourceKind::Pod, name, host: host.to_owned(), netns: netns.id, requested: false }
}

/// The pod's name. Without the API's word it might be any container, such as Docker's, and is left alone.
fn usable_pod(cluster: &Cluster, netns: &Netns) -> Option<String> {
    let pod = netns.addresses().find_map(|address| cluster.pod_with(address.addr()));
    pod.filter(|pod| pod.unready.is_none()).map(Pod::full_name)
}

/// Its probes take a second round.
fn is_meshed(cluster: &Cluster, netns: &Netns) -> bool {
    netns.addresses().filter_map(|own| cluster.pod_with(own.addr())).any(|pod| pod.meshed)
}

/// Where this client's packets go, if it shares a mesh with that target. Such a client is the likeliest.
fn through_tunnel(
    cluster: &Cluster,
    netns: &Netns,
    (to, protocol, _): (IpAddr, Protocol, u16),
) -> Option<(IpAddr, Protocol, u16)> {
    let tunnel = cluster.pod_with(to)?.tunnel.filter(|_| protocol == Protocol::Tcp)?;
    let client = netns.addresses().find_map(|own| cluster.pod_with(own.addr()))?;
    (client.tunnel == Some(tunnel)).then_some((to, protocol, tunnel.port()))
}

fn is_admitted(cluster: &Cluster, netns: &Netns, target: Option<&(IpAddr, Protocol, u16)>) -> bool {
    let Some(&(to, protocol, port)) = target else { return true };
    netns.addresses().filter(|own| own.addr().is_ipv6() == to.is_ipv6()).any(|own| {
        let connection = Connection { from: own.addr(), to, protocol, port };
        [Direction::Ingress, Direction::Egress].into_iter().all(|direction| {
            Isolation::of(cluster, connection, direction).is_none_or(|isolation| isolation.admits())
        })
    })
}
