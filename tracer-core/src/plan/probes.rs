//! The small probes that a target calls for.
//!
//! A backend cannot be chosen without skipping the rules under test. So that none is missed by
//! luck, each is probed directly, and a ClusterIP is probed until all of them have come up.

use std::net::{IpAddr, SocketAddr};

use itertools::Itertools as _;

use super::{UNSENT, breadth::Breadth};
pub use crate::{dataplane::backends_of, model::MAX_ENDPOINTS};
use crate::{
    dataplane::cilium::PLACEHOLDER_ENDPOINT,
    journey::Journey,
    model::{
        Aim, Goal, LinkRole, Pod, PodPort, Probe, Protocol, Service, ServicePort, Source, SourceKind, Style,
    },
    recording::{Recording, Role, Setup},
};

const MAX_NODE_PORTS_PER_SOURCE: usize = 10;
/// Past this many for one port, each endpoint is probed from some sources instead of all.
const MAX_DIRECT_PROBES: usize = 512;
/// In a check, where each is probed from one source.
const MAX_CHECKED_ENDPOINTS: usize = 16;
/// Endpoints that failed, and are then probed from every source that gets all probes.
const MAX_WIDENED_ENDPOINTS: usize = 16;
const MAX_TRIES_PER_BACKEND: usize = 8;
const MAX_TRIES: usize = 64;

struct Planner<'a> {
    recording: &'a Recording,
    setup: &'a Setup,
    journeys: &'a [Journey<'a>],
    breadth: Breadth<'a>,
    /// The nodes with NodePorts, and their addresses.
    nodes: Vec<(String, Vec<IpAddr>)>,
    planned: Vec<Probe>,
}

pub fn wanted(recording: &Recording, setup: &Setup, journeys: &[Journey]) -> Vec<Probe> {
    let (breadth, nodes) = (Breadth::of(recording, setup, journeys), node_addresses(recording, setup));
    let mut planner = Planner { recording, setup, journeys, breadth, nodes, planned: Vec::new() };
    match (&setup.subject.goal, &setup.subject.service) {
        (Goal::Pod { pod, ports }, _) => planner.pod(pod, ports),
        (Goal::Node(node), _) => planner.kubelet(node),
        // A name's queries are planned apart.
        (Goal::Name { .. }, _) | (Goal::Service | Goal::Ingress(_) | Goal::Everything, None) => {}
        (_, Some(service)) => service.ports.iter().for_each(|port| planner.service_port(service, port)),
        (Goal::Address { to, protocol }, None) => {
            let aim = if matches!(recording.role(), Some(Role::Pair(_))) { Aim::Pair } else { Aim::Address };
            setup
                .sources
                .iter()
                .for_each(|source| planner.planned_probe(source, *to, *protocol, aim.clone(), None));
        }
    }
    planner.planned
}

/// `None` for a UDP port that the user has not allowed us to send to.
pub fn style(setup: &Setup, protocol: Protocol, port: u16) -> Option<Style> {
    setup.probe_style(protocol, port)
}

/// Such a client has no way to ClusterIPs and pods, and is not meant to.
pub fn is_outside(source: &Source) -> bool {
    source.is_outside()
}

/// By name. An address that several nodes share leads to none of them in particular, and is left out.
fn node_addresses(recording: &Recording, setup: &Setup) -> Vec<(String, Vec<IpAddr>)> {
    let cluster = &setup.subject.cluster;
    let is_all = cluster.nodes.len() <= MAX_NODE_PORTS_PER_SOURCE;
    let holders = cluster.nodes.iter().flat_map(|node| &node.addresses).counts();
    let listed =
        cluster.nodes.iter().filter(|node| is_all || recording.hosts.contains_key(&node.name)).map(|node| {
            let own = node.addresses.iter().copied().filter(|address| holders[address] == 1);
            (node.name.clone(), own.collect_vec())
        });
    if !cluster.nodes.is_empty() {
        return listed.sorted().collect();
    }
    // Without the API, a node with several addresses does not say which one has the NodePorts.
    let nodes = recording.known_hosts().filter(|(name, _)| recording.proxy_rules(name).is_some());
    let guessed = nodes.map(|(name, host)| {
        let own =
            host.netns.links_as(LinkRole::Uplink).flat_map(|link| &link.addresses).map(ipnet::IpNet::addr);
        let by_family =
            own.filter(|&address| recording.owner(address).is_some()).into_group_map_by(IpAddr::is_ipv6);
        (
            name.to_owned(),
            by_family.into_values().filter_map(|own| own.into_iter().exactly_one().ok()).sorted().collect(),
        )
    });
    guessed.collect()
}

impl Planner<'_> {
    fn planned_probe(
        &mut self,
        source: &Source,
        to: SocketAddr,
        protocol: Protocol,
        aim: Aim,
        port: Option<&ServicePort>,
    ) {
        let netns = self.recording.host(&source.host).and_then(|host| host.netns(source.netns));
        let has_family =
            netns.is_some_and(|netns| netns.addresses().any(|own| own.addr().is_ipv6() == to.is_ipv6()));
        let is_pointless =
            !has_family && (aim == Aim::Pair || (source.kind != SourceKind::Node && aim != Aim::Address));
        if let Some(style) =
            style(self.setup, protocol, port.map_or(to.port(), |port| port.port)).filter(|_| !is_pointless)
        {
            let (source, service_port) = (source.clone(), port.map(|port| port.index));
            self.planned.push(Probe {
                id: UNSENT,
                source,
                to,
                protocol,
                style,
                aim,
                service_port,
                replaces: None,
                confirms: None,
                source_port: None,
                part: None,
            });
        }
    }

    fn service_port(&mut self, service: &Service, port: &ServicePort) {
        let setup = self.setup;
        let inside = setup.sources.iter().filter(|source| !is_outside(source)).count().max(1);
        let is_narrow = self.breadth.is_narrow();
        let endpoints = port
            .serving()
            .filter(|each| each.address != PLACEHOLDER_ENDPOINT)
            .take(if is_narrow { MAX_CHECKED_ENDPOINTS } else { MAX_ENDPOINTS })
            .collect_vec();
        let sources_each = if is_narrow { 1 } else { (MAX_DIRECT_PROBES / endpoints.len().max(1)).max(1) };
        let failed =
            self.journeys.iter().filter(|journey| journey.has_failed() && journey.probe.aim == Aim::Endpoint);
        let failed =
            failed.map(|journey| journey.probe.to).unique().take(MAX_WIDENED_ENDPOINTS).collect_vec();
        let mut position = self.recording.part.as_ref().map_or(0, |part| part.index as usize);

        let is_called =
            self.recording.steps.control_plane.as_ref().is_none_or(|plane| plane.may_call(port.port));
        for source in setup.sources.iter().filter(|source| is_called || source.kind != SourceKind::ApiServer)
        {
            let is_full = self.breadth.is_full_for(source);
            for (to, aim) in self.frontends(service, port, source) {
                let is_repeated = aim == Aim::ClusterIp && !service.sticky && is_full;
                let tries = if is_repeated { self.tries(source, port, to) } else { 1 };
                (0..tries)
                    .for_each(|_| self.planned_probe(source, to, port.protocol, aim.clone(), Some(port)));
            }
            if is_outside(source) {
                continue;
            }
            for (index, endpoint) in endpoints.iter().enumerate() {
                if (index + position) % inside < sources_each
                    || (is_full && failed.contains(&endpoint.address))
                {
                    self.planned_probe(source, endpoint.address, port.protocol, Aim::Endpoint, Some(port));
                }
            }
            position += 1;
            if source.kind == SourceKind::Node {
                let used = service.cluster_ips.iter().flat_map(|&ip| {
                    backends_of(self.recording, source, port, SocketAddr::new(ip, port.port))
                });
                for unlisted in used.filter(|&backend| !port.may_use(backend)).take(MAX_TRIES).collect_vec() {
                    self.planned_probe(source, unlisted, port.protocol, Aim::Unlisted, Some(port));
                }
            }
        }
    }

    fn frontends(&self, service: &Service, port: &ServicePort, source: &Source) -> Vec<(SocketAddr, Aim)> {
        let subject = &self.setup.subject;
        if let Goal::Address { to, .. } = subject.goal {
            let registered = subject.cluster.nodes_with(to.ip()).next().map(|node| node.name.as_str());
            let aim = match registered.or_else(|| Some(self.recording.owner(to.ip())?.name)) {
                _ if service.cluster_ips.contains(&to.ip()) => Aim::ClusterIp,
                _ if to.ip().is_loopback() && source.kind == SourceKind::Node => {
                    Aim::NodePort(source.host.clone())
                }
                _ if to.ip().is_loopback() => Aim::Address,
                Some(node) if port.node_port == Some(to.port()) => Aim::NodePort(node.to_owned()),
                _ => Aim::External,
            };
            return vec![(to, aim)];
        }
        // Controllers read the endpoints, and call them directly.
        if matches!(self.recording.role(), Some(Role::Backend(_))) {
            return Vec::new();
        }
        let at = |addresses: &[IpAddr], aim: Aim| {
            addresses.iter().map(|&ip| (SocketAddr::new(ip, port.port), aim.clone())).collect_vec()
        };
        let mut frontends = Vec::new();
        if !is_outside(source) {
            frontends.extend(at(&service.cluster_ips, Aim::ClusterIp));
        }
        if (source.kind != SourceKind::Pod || source.requested) && source.kind != SourceKind::ApiServer {
            // Such a balancer's clients are not meant to reach the nodes.
            if !is_outside(source) || service.proxying_balancers.is_empty() {
                frontends.extend(self.node_ports(service, port, source));
            }
            frontends.extend(at(&service.outer_ips().copied().collect_vec(), Aim::External));
        }
        frontends
    }

    /// How many probes this frontend should have had by the end of the next round.
    fn tries(&self, source: &Source, port: &ServicePort, to: SocketAddr) -> usize {
        let backends = backends_of(self.recording, source, port, to);
        let is_this = |probe: &Probe| {
            probe.source == *source
                && probe.to == to
                && probe.service_port == Some(port.index)
                && probe.confirms.is_none()
                && !matches!(probe.style, Style::Padded(_))
        };
        let sent = self.journeys.iter().filter(|journey| is_this(journey.probe)).collect_vec();
        let is_covered = backends.iter().all(|&backend| {
            sent.iter().any(|journey| {
                journey.leg(crate::model::Leg::Request).any(|hop| hop.packet.flow.destination == backend)
            })
        });
        // A probe that nothing answers holds its round up for seconds.
        let is_slow = sent.iter().any(|journey| {
            (journey.has_failed() && !journey.dropped_by_netfilter()) || journey.taken_at_source().is_some()
        });
        if backends.len() < 2 || is_covered || is_slow {
            return sent.len().max(1);
        }
        (sent.len() + 3 * backends.len()).min(MAX_TRIES_PER_BACKEND * backends.len()).min(MAX_TRIES)
    }

    /// The source's own node first, then its neighbours in the list, so that all nodes get their turn.
    fn node_ports(&self, service: &Service, port: &ServicePort, source: &Source) -> Vec<(SocketAddr, Aim)> {
        let Some(node_port) = port.node_port else { return Vec::new() };
        let (nodes, own) =
            (&self.nodes, self.nodes.binary_search_by_key(&&source.host, |(name, _)| name).unwrap_or(0));
        let (first, count) = match nodes.len() {
            // The next node's, which that node would not try from outside itself.
            _ if !self.breadth.is_full_for(source) => (own + 1, 1),
            ..=MAX_NODE_PORTS_PER_SOURCE => (0, nodes.len()),
            _ => (own, MAX_NODE_PORTS_PER_SOURCE),
        };
        let chosen = (first..first + count).filter_map(|index| nodes.get(index.checked_rem(nodes.len())?));
        let addresses = chosen.flat_map(|(name, addresses)| {
            let of_family =
                |family: &IpAddr| addresses.iter().copied().find(|own| own.is_ipv6() == family.is_ipv6());
            let to = |address| (SocketAddr::new(address, node_port), Aim::NodePort(name.clone()));
            service.cluster_ips.iter().filter_map(of_family).map(to).collect_vec()
        });
        addresses.collect()
    }

    fn pod(&mut self, pod: &Pod, ports: &[PodPort]) {
        let setup = self.setup;
        let node =
            pod.node.as_ref().and_then(|node| self.nodes.iter().find(|(name, _)| name == node).cloned());
        for (port, source) in itertools::iproduct!(ports, &setup.sources) {
            for &address in pod.addresses.iter().filter(|_| !is_outside(source) || port.host_port.is_none()) {
                self.planned_probe(
                    source,
                    SocketAddr::new(address, port.port),
                    port.protocol,
                    Aim::Endpoint,
                    None,
                );
            }
            if let (Some(host_port), Some(&address)) =
                (port.host_port, node.as_ref().and_then(|(_, own)| own.first()))
                && source.kind != SourceKind::Pod
                && !pod.host_network
            {
                self.planned_probe(
                    source,
                    SocketAddr::new(address, host_port),
                    port.protocol,
                    Aim::HostPort,
                    None,
                );
            }
        }
        pod.node.iter().for_each(|node| self.kubelet(node));
    }

    /// From where the API server runs, if we have an agent there.
    fn kubelet(&mut self, name: &str) {
        let setup = self.setup;
        let cluster = &setup.subject.cluster;
        let Some((node, &address)) =
            cluster.node(name).and_then(|node| Some((node, node.addresses.first()?)))
        else {
            return;
        };
        let is_goal = matches!(setup.subject.goal, Goal::Node(_));
        let candidates = || {
            setup
                .sources
                .iter()
                .filter(|source| source.kind == SourceKind::Node || (is_goal && source.requested))
        };
        let is_preferred = |source: &&Source| {
            source.requested || cluster.node(&source.name).is_some_and(|node| node.control_plane)
        };
        let has_preferred = candidates().any(|source| is_preferred(&source));
        for source in candidates().filter(|source| !has_preferred || is_preferred(source)) {
            self.planned_probe(
                source,
                SocketAddr::new(address, node.kubelet_port),
                Protocol::Tcp,
                Aim::Kubelet(name.to_owned()),
                None,
            );
        }
    }
}
