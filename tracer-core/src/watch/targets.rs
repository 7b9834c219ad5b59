//! The addresses whose traffic is followed.

use std::net::{IpAddr, SocketAddr};

use itertools::Itertools as _;

use crate::{
    journey::redirects,
    model::{Followed, Goal, LinkRole, Protocol, Query, Service, Subject},
    recording::Recording,
    ruleset::Terms,
};

/// The addresses of the watched nodes, and of the others if they are few.
fn node_addresses(recording: &Recording, subject: &Subject) -> Vec<IpAddr> {
    const FEW_NODES: usize = 100;
    let nodes = &subject.cluster.nodes;
    let listed =
        nodes.iter().filter(|_| nodes.len() <= FEW_NODES).flat_map(|node| node.addresses.iter().copied());
    let uplinks = recording.known_hosts().flat_map(|(_, host)| host.netns.links_as(LinkRole::Uplink));
    uplinks.flat_map(|link| &link.addresses).map(ipnet::IpNet::addr).chain(listed).unique().collect()
}

/// With those that only the nodes' rules or conntrack entries still lead to.
pub fn of(recording: &Recording, subject: &Subject) -> Vec<Followed> {
    let nodes = node_addresses(recording, subject);
    let mut targets = match &subject.goal {
        Goal::Pod { pod, ports } if ports.is_empty() => {
            pod.addresses.iter().map(|&ip| Followed::Address(ip)).collect()
        }
        Goal::Pod { pod, ports } => itertools::iproduct!(&pod.addresses, ports)
            .map(|(&ip, port)| Followed::Port(port.protocol, SocketAddr::new(ip, port.port)))
            .collect(),
        Goal::Address { to, protocol } => [*to]
            .into_iter()
            .chain(published(recording, *to))
            .map(|to| Followed::Port(*protocol, to))
            .collect(),
        Goal::Service | Goal::Ingress(_) | Goal::Name { .. } | Goal::Node(_) | Goal::Everything => Vec::new(),
    };
    let Some(service) = &subject.service else { return targets };
    for port in &service.ports {
        let all = service.frontends(port, &nodes).chain(port.endpoints.iter().map(|each| each.address));
        targets.extend(all.map(|address| Followed::Port(port.protocol, address)));
    }
    let frontends = recording
        .known_hosts()
        .filter_map(|(name, _)| recording.proxy_rules(name))
        .flat_map(|rules| &rules.frontends);
    let own = frontends.filter(|each| {
        targets
            .iter()
            .any(|target| matches!(*target, Followed::Port(protocol, to) if each.serves(protocol, to)))
    });
    let in_rules = own
        .flat_map(|each| each.backends.iter().map(|&backend| Followed::Port(each.protocol, backend)))
        .collect_vec();
    let in_conntrack = recording.tracked_flows().map(|(_, flow)| Followed::Port(Protocol::Udp, flow.backend));
    targets.into_iter().chain(in_rules).chain(in_conntrack).unique().collect()
}

/// Asks for the entries that send a UDP Service's clients to something other than its endpoints.
pub fn outdated_flows(recording: &Recording, subject: &Subject, service: &Service) -> Option<Query> {
    let nodes = node_addresses(recording, subject);
    let ports = || service.ports.iter().filter(|port| port.protocol == Protocol::Udp);
    let of = ports().flat_map(|port| service.frontends(port, &nodes)).collect_vec();
    let current = ports().flat_map(|port| port.serving().map(|endpoint| endpoint.address)).collect();
    (!of.is_empty()).then_some(Query::Conntrack { of, current })
}

/// Where the host that has this address translates its port to, as for a container's published port or a hostPort.
fn published(recording: &Recording, to: SocketAddr) -> Vec<SocketAddr> {
    let Some(owner) = recording.owner(to.ip()) else { return Vec::new() };
    let rules = redirects::rules_in(recording, owner.name, owner.netns.id).map(|(_, text)| Terms::of(text));
    rules
        .filter(|terms| terms.destination_port() == Some(&to.port().to_string()))
        .flat_map(|terms| terms.dnat_targets())
        .collect()
}

/// What [`of`] must know of an address that is no Service's, by host. The second round follows from the first.
pub fn queries(recording: &Recording, subject: &Subject) -> Vec<(String, Query)> {
    let (Goal::Address { to, .. }, None) = (&subject.goal, &subject.service) else { return Vec::new() };
    let Some(owner) = recording.owner(to.ip()).filter(|owner| !owner.is_pod()) else { return Vec::new() };
    let tables = redirects::queries(recording, owner.name, owner.netns.id);
    tables
        .into_iter()
        .chain([Query::Tables(owner.netns.id)])
        .map(|query| (owner.name.to_owned(), query))
        .collect()
}
