//! The parts of a check that need no Service: the ways between nodes, and to outside hosts.

use std::net::{IpAddr, SocketAddr};

use itertools::Itertools as _;

use crate::plan::sources;
use crate::{
    model::{Cluster, Goal, Host, LinkRole, Netns, Pod, Protocol, Source, Subject},
    policy::{Connection, Direction, Isolation},
    recording::{Part, Recording, Role, Setup},
};

/// Above the usual ephemeral and NodePort ranges, so as a rule it is closed.
pub const PORT: u16 = 61909;
/// On more nodes than this, each is probed from [`SAMPLED_PEERS`] others.
pub const ALL_PAIRS_UP_TO: usize = 10;
pub const SAMPLED_PEERS: usize = 4;

struct Station<'a> {
    name: &'a str,
    host: &'a Host,
    pod: Option<(&'a Netns, &'a Pod)>,
}

pub struct Pairs<'a> {
    setup: &'a Setup,
    stations: Vec<Station<'a>>,
}

/// How many of its directions a NetworkPolicy closes.
fn isolation(cluster: &Cluster, address: IpAddr) -> usize {
    let connection = Connection { from: address, to: address, protocol: Protocol::Tcp, port: PORT };
    let both = [Direction::Ingress, Direction::Egress].into_iter();
    both.filter(|&direction| Isolation::of(cluster, connection, direction).is_some()).count()
}

impl<'a> Pairs<'a> {
    pub fn new(recording: &'a Recording, setup: &'a Setup) -> Self {
        let cluster = &setup.subject.cluster;
        let station = |(name, host): (&'a str, &'a Host)| {
            let pods = host.pods.iter().filter_map(|netns| {
                Some((netns, netns.addresses().find_map(|own| cluster.pod_with(own.addr()))?))
            });
            let pod = pods.min_by_key(|(_, pod)| {
                (isolation(cluster, pod.addresses[0]), pod.meshed, pod.unready.is_some(), &pod.name)
            });
            Station { name, host, pod }
        };
        let nodes = recording
            .known_hosts()
            .filter(|(name, _)| recording.is_live(name) && cluster.node(name).is_some());
        Self { setup, stations: nodes.map(station).collect() }
    }

    pub fn nodes_without_a_pod(&self) -> Vec<&'a str> {
        self.stations.iter().filter(|each| each.pod.is_none()).map(|each| each.name).collect()
    }

    /// One for each node and address family. Their indexes are the caller's to set.
    pub fn parts(&self, command: &str) -> Vec<(Role, Part)> {
        let mut parts = Vec::new();
        for (index, target) in self.stations.iter().enumerate().filter(|_| self.stations.len() > 1) {
            let peers = peers(index, self.stations.len()).map(|peer| &self.stations[peer]).collect_vec();
            let sources = peers
                .iter()
                .flat_map(|peer| peer.pod_source().into_iter().chain([peer.node_source()]))
                .collect_vec();
            for address in self.addresses(target) {
                let (to, involved) = (SocketAddr::new(address, PORT), peers.iter().copied().chain([target]));
                let part = self.part((to, Protocol::Tcp), involved, sources.clone(), command.to_owned());
                parts.push((Role::Pair(target.name.to_owned()), part));
            }
        }
        parts
    }

    /// From a pod on each node, or from the node if it has none.
    pub fn egress_part(&self, to: (SocketAddr, Protocol), command: String) -> Part {
        let own = self.stations.iter().map(|each| each.pod_source().unwrap_or_else(|| each.node_source()));
        let sources = if self.setup.sources.is_empty() { own.collect() } else { self.setup.sources.clone() };
        self.part(to, self.stations.iter(), sources, command)
    }

    /// Without a pod, the node's own address in the pod network.
    fn addresses(&self, station: &Station) -> Vec<IpAddr> {
        if let Some((_, pod)) = station.pod {
            return pod.addresses.clone();
        }
        let ranges = self.setup.subject.cluster.node(station.name).map_or(&[][..], |node| &node.pod_ranges);
        let links = station.host.netns.links.iter().filter(|link| link.up);
        let own = links.flat_map(|link| {
            let addresses = link.addresses.iter().map(ipnet::IpNet::addr);
            addresses.filter(move |own| {
                link.role != LinkRole::Uplink && ranges.iter().any(|range| range.contains(own))
            })
        });
        own.unique_by(IpAddr::is_ipv6).collect()
    }

    fn part<'s>(
        &self,
        (to, protocol): (SocketAddr, Protocol),
        involved: impl Iterator<Item = &'s Station<'s>> + Clone,
        sources: Vec<Source>,
        command: String,
    ) -> Part {
        let all = &self.setup.subject.cluster;
        let requested = all
            .pods
            .iter()
            .filter(|pod| self.setup.sources.iter().any(|source| source.name == pod.full_name()));
        let pods = involved.clone().filter_map(|each| Some(each.pod?.1)).chain(requested).cloned().collect();
        let cluster = all.narrowed(pods, involved.map(|each| each.name));
        let subject = Subject { goal: Goal::Address { to, protocol }, service: None, cluster };
        Part { index: 0, subject, sources, command, is_thorough: true, packets: 0, clashes: 0, excerpt: None }
    }
}

impl Station<'_> {
    fn pod_source(&self) -> Option<Source> {
        self.pod.map(|(netns, pod)| sources::pod_source(self.name, netns, pod.full_name()))
    }

    fn node_source(&self) -> Source {
        sources::node(self.name, self.host, false)
    }
}

/// The same distances for every node, so that each sends as often as it receives. They are spread over the
/// list, in which the nodes of one zone or pool lie together.
fn peers(index: usize, nodes: usize) -> impl Iterator<Item = usize> {
    let distances = if nodes <= ALL_PAIRS_UP_TO {
        (1..nodes).collect_vec()
    } else {
        (0..SAMPLED_PEERS).map(|step| 1 + step * (nodes - 1) / SAMPLED_PEERS).collect()
    };
    distances.into_iter().map(move |distance| (index + distance) % nodes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_node_sends_and_receives_alike_and_pairs_grow_with_the_nodes() {
        for nodes in 2..200 {
            let each = if nodes <= ALL_PAIRS_UP_TO { nodes - 1 } else { SAMPLED_PEERS };
            let pairs =
                (0..nodes).flat_map(|to| peers(to, nodes).map(move |from| (from, to))).unique().collect_vec();
            assert_eq!(pairs.len(), nodes * each);
            assert!(pairs.iter().all(|(from, to)| from != to));
            assert!(pairs.iter().counts_by(|(from, _)| from).values().all(|&sent| sent == each));
        }
    }
}
