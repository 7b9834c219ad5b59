//! The clients that the user asked about, as the addresses by which a filter can tell them from others.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools as _;

use super::{Case, routing};
use crate::{
    journey::{Hop, Journey, Origin},
    model::{Aim, Goal, Leg, LinkRole, Netns, Source, SourceKind, TrafficPolicy},
};

/// One client, which a filter can tell from all others by its address.
pub struct Client {
    /// The address that its packets have as they enter the filter's namespace.
    pub address: IpAddr,
    /// In words, with whoever else has that address.
    pub name: String,
}

/// Whether the probe was sent as a sample of the cluster's nodes and pods, since the user named no client.
pub fn stands_for_cluster(case: &Case, journey: &Journey) -> bool {
    !journey.probe.source.requested && !case.setup.sources.iter().any(Source::is_named_client)
}

/// Whether a pod's probe of a Service went to a NodePort. The pod itself would call the ClusterIP.
pub fn is_pods_node_port_call(case: &Case, journey: &Journey) -> bool {
    journey.probe.source.kind == SourceKind::Pod
        && matches!(journey.probe.aim, Aim::NodePort(_))
        && case.setup.subject.goal == Goal::Service
}

/// The address of the client in this hop's packet.
pub fn address_at(hop: &Hop) -> IpAddr {
    let flow = hop.packet.flow;
    if hop.packet.leg == Leg::Reply { flow.destination.ip() } else { flow.source.ip() }
}

/// The client of a journey, where that ended. The error says, in sentences, why no filter there can admit it alone.
pub fn single(case: &Case, journey: &Journey) -> Result<Client, String> {
    let end = journey.end();
    let own = address_at(&journey.hops[0]);
    let entrance = journey.leg(Leg::Request).find(|hop| hop.is_beside(end));
    let address = address_at(entrance.unwrap_or(end));
    let source = &journey.probe.source;
    let label =
        if source.kind == SourceKind::Client { format!("{own}{}", case.whose(own)) } else { source.label() };

    let node = node_with(case, address);
    if address != own && (node.is_none() || node != node_with(case, own)) {
        return Err(format!(
            "No command admits {label} where a node masquerades it, as for a NodePort on another node: the \
             filter then sees an address that other clients share."
        ));
    }
    let name = if source.kind == SourceKind::Client { label.clone() } else { format!("{label} ({address})") };
    let Some(node) = node.filter(|&node| node != end.node || !journey.is_in_host_netns(end)) else {
        return Ok(Client { address, name });
    };
    if forwards_outside_clients(case, journey) {
        return Err(format!(
            "No command admits {label} alone: outside clients that call the Service through {node} are \
             masqueraded to the same address."
        ));
    }
    Ok(Client { address, name: format!("{name} and any client that {node} masquerades") })
}

/// Whether every node takes outside clients for this journey's server, and gives them its own address.
fn forwards_outside_clients(case: &Case, journey: &Journey) -> bool {
    let Some(service) = case.service().filter(|service| service.external_policy != TrafficPolicy::Local)
    else {
        return false;
    };
    let has_outer_address = !service.external_ips.is_empty() || !service.balancer_ips.is_empty();
    service.ports.iter().any(|port| {
        (has_outer_address || port.node_port.is_some())
            && port.serving().any(|endpoint| endpoint.address == journey.destination())
    })
}

/// The node of the cluster that has this address itself.
fn node_with<'a>(case: &Case<'a>, address: IpAddr) -> Option<&'a str> {
    let cluster = case.cluster();
    let is_member = |name: &str| {
        if cluster.nodes.is_empty() { case.is_node(name) } else { cluster.node(name).is_some() }
    };
    match case.recording.owner(address) {
        Some(owner) => (!owner.is_pod() && is_member(owner.name)).then_some(owner.name),
        None => cluster.nodes_with(address).next().map(|node| node.name.as_str()),
    }
}

/// The addresses from which the nodes reach each other, on the network that `sender` is on.
pub fn nodes(case: &Case, journey: &Journey, sender: IpAddr) -> Vec<IpNet> {
    let hosts = case.recording.known_hosts().filter(|(name, _)| case.is_node(name));
    let on_network = hosts.flat_map(|(_, host)| host.netns.addresses()).filter(|own| own.contains(&sender));
    let registered = case.cluster().nodes.iter().flat_map(|node| node.addresses.iter().copied());
    // A real packet may be anyone's.
    let proven = (journey.origin() == Origin::Sent).then_some(sender);
    let addresses = on_network.map(|own| own.addr()).chain(registered).chain(proven);
    merged(addresses.map(IpNet::from), sender)
}

/// The addresses of the cluster's nodes and pods, in the IP version of `like`. No range holds another host.
pub fn cluster(case: &Case, like: IpAddr) -> Vec<IpNet> {
    let hosts = case.recording.known_hosts().filter(|(name, _)| case.is_node(name));
    let links = hosts.flat_map(|(_, host)| &host.netns.links).filter(|link| link.role != LinkRole::Other);
    let of_devices = links.flat_map(|link| &link.addresses).map(IpNet::addr);
    let registered = case.cluster().nodes.iter().flat_map(|node| node.addresses.iter().copied());
    let inside = case.journeys.iter().filter(|journey| !journey.probe.source.is_outside());
    let of_probes = inside.flat_map(|journey| journey.leg(Leg::Request).map(address_at));
    let addresses = of_devices.chain(registered).chain(of_probes).map(IpNet::from);
    merged(addresses.chain(pod_ranges(case)), like)
}

/// The Nodes' pod ranges, or if the CNI ignores those, the blocks that the known pods are in.
fn pod_ranges(case: &Case) -> Vec<IpNet> {
    let cluster = case.cluster();
    let declared = cluster.nodes.iter().flat_map(|node| node.pod_ranges.iter().copied()).collect_vec();
    let listed = cluster.pods.iter().filter(|pod| !pod.host_network).flat_map(|pod| pod.addresses.clone());
    let hosts =
        case.recording.known_hosts().filter(|(name, _)| cluster.pods.is_empty() && case.is_node(name));
    let found = hosts.flat_map(|(_, host)| &host.pods).flat_map(Netns::addresses).map(|own| own.addr());
    let pods = listed.chain(found).collect_vec();
    if !declared.is_empty() && pods.iter().all(|pod| declared.iter().any(|range| range.contains(pod))) {
        return declared;
    }
    let mut blocks: Vec<IpNet> = Vec::new();
    for pod in pods {
        if !blocks.iter().any(|block| block.contains(&pod)) {
            blocks.push(routing::block_of(case, pod));
        }
    }
    blocks
}

/// The fewest ranges that hold exactly these.
fn merged(ranges: impl Iterator<Item = IpNet>, like: IpAddr) -> Vec<IpNet> {
    IpNet::aggregate(&ranges.filter(|range| range.addr().is_ipv6() == like.is_ipv6()).collect_vec())
}
