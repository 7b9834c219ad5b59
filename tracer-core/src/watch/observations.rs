//! Makes an [`Observation`] of a real packet's sightings, and works out who sent it and what they called.

use std::net::{IpAddr, SocketAddr};

use itertools::Itertools as _;

use crate::{
    journey::Journey,
    model::{
        Aim, Cluster, Leg, NetnsId, Packet, Protocol, Service, ServicePort, Sighting, Source, SourceKind,
        Symptom,
    },
    recording::{Call, Observation, Recording},
};

/// Its ends are those of whichever sighting comes first in the list, until it is [`identified`].
pub fn of(symptom: Symptom, sightings: Vec<(String, Sighting)>) -> Option<Observation> {
    let (host, first) = sightings.first()?;
    let (from, to) = ends(first.packet);
    let client = Source {
        kind: SourceKind::Client,
        name: from.ip().to_string(),
        host: host.clone(),
        netns: NetnsId::default(),
        requested: true,
    };
    let protocol = first.packet.flow.protocol;
    let call = Call { client, from: Some(from), to, protocol, aim: Aim::Address, service_port: None };
    Some(Observation::new(None, symptom, call, sightings))
}

/// The client and the server.
pub const fn ends(packet: Packet) -> (SocketAddr, SocketAddr) {
    match packet.leg {
        Leg::Reply => (packet.flow.destination, packet.flow.source),
        Leg::Request | Leg::Error => (packet.flow.source, packet.flow.destination),
    }
}

/// Every address that it called or was sent to, the first first.
pub fn servers(journey: &Journey) -> Vec<SocketAddr> {
    journey.hops.iter().map(|hop| ends(hop.packet).1).unique().collect()
}

/// Several Services may share a pod, so one whose own address was called comes first.
pub fn service_of<'a>(
    services: impl Iterator<Item = &'a Service>,
    cluster: &Cluster,
    protocol: Protocol,
    servers: &[SocketAddr],
) -> Option<&'a Service> {
    let was_called = |service: &Service| {
        service
            .cluster_ips
            .iter()
            .chain(service.outer_ips())
            .any(|&own| servers.iter().any(|each| each.ip() == own))
    };
    services
        .filter(|service| port_of(service, cluster, protocol, servers).is_some())
        .min_by_key(|service| !was_called(service))
}

/// The port that has one of these as a frontend or an endpoint.
fn port_of<'a>(
    service: &'a Service,
    cluster: &Cluster,
    protocol: Protocol,
    servers: &[SocketAddr],
) -> Option<&'a ServicePort> {
    let on_nodes: Vec<IpAddr> =
        servers.iter().map(SocketAddr::ip).filter(|&ip| cluster.nodes_with(ip).next().is_some()).collect();
    service.ports.iter().filter(|port| port.protocol == protocol).find(|port| {
        let endpoints = port.endpoints.iter().map(|endpoint| endpoint.address);
        service.frontends(port, &on_nodes).chain(endpoints).any(|address| servers.contains(&address))
    })
}

/// The same packet as the subject of this part, with its client named and its server placed in the Service.
pub fn identified(
    observation: &Observation,
    part: u32,
    recording: &Recording,
    cluster: &Cluster,
    service: Option<&Service>,
) -> Observation {
    let journey = Journey::seen(recording, observation);
    let (from, to) = ends(journey.hops[0].packet);
    let mut call = Call { from: Some(from), to, ..observation.call() };
    let client = &mut call.client;
    client.name = from.ip().to_string();
    if let Some(pod) = cluster.pod_with(from.ip()) {
        (client.kind, client.name) = (SourceKind::Pod, pod.full_name());
    }
    if let Some(owner) = recording.owner(from.ip()) {
        (client.host, client.netns) = (owner.name.to_owned(), owner.netns.id);
        if !owner.is_pod() {
            (client.kind, client.name) = (SourceKind::Node, owner.name.to_owned());
        }
    }
    if let Some(service) = service {
        // A former endpoint is in no list, and most likely has the port number of its successors.
        let alike = || service.ports.iter().filter(|port| port.protocol == call.protocol);
        let by_number =
            || alike().find(|port| port.endpoints.iter().any(|each| each.address.port() == to.port()));
        let port = port_of(service, cluster, call.protocol, &servers(&journey))
            .or_else(by_number)
            .or_else(|| alike().next());
        call.service_port = port.map(|port| port.index);
        call.aim = aim(recording, cluster, service, port, to);
    }
    Observation::new(Some(part), observation.symptom(), call, observation.sightings().to_vec())
}

fn aim(
    recording: &Recording,
    cluster: &Cluster,
    service: &Service,
    port: Option<&ServicePort>,
    to: SocketAddr,
) -> Aim {
    let registered = || Some(cluster.nodes_with(to.ip()).next()?.name.as_str());
    match recording.owner(to.ip()).map(|owner| owner.name).or_else(registered) {
        _ if service.cluster_ips.contains(&to.ip()) => Aim::ClusterIp,
        Some(node) if port.is_some_and(|port| port.node_port == Some(to.port())) => {
            Aim::NodePort(node.to_owned())
        }
        _ if service.outer_ips().any(|&own| own == to.ip()) => Aim::External,
        _ => Aim::Endpoint,
    }
}
