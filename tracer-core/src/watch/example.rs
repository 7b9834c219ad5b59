//! Dresses a real packet as a probe, so that the same rules can explain it.

use std::net::{IpAddr, SocketAddr};

use crate::{
    journey::Journey,
    model::{
        Aim, Cluster, Leg, NetnsId, Probe, ProbeId, Protocol, Service, ServicePort, Sighting, SocketEnd,
        Source, SourceKind, Style, Symptom,
    },
    recording::{ProbeRecord, Recording},
};

/// Its ends are those of whichever sighting comes first in the list, until [`name`] has put them in order.
pub fn unnamed(symptom: Symptom, sightings: Vec<(String, Sighting)>) -> Option<ProbeRecord> {
    let (host, first) = sightings.first()?;
    let (from, to) = ends(first.packet);
    let source = Source {
        kind: SourceKind::Client,
        name: from.ip().to_string(),
        host: host.clone(),
        netns: NetnsId::default(),
        requested: true,
    };
    let probe = Probe {
        id: ProbeId(0),
        source,
        to,
        protocol: first.packet.flow.protocol,
        style: Style::Observed(symptom),
        aim: Aim::Address,
        service_port: None,
        replaces: None,
        confirms: None,
        part: None,
    };
    Some(ProbeRecord {
        probe,
        from: Some(from),
        sent_ns: first.at_ns,
        closed: Some((SocketEnd::Abandoned, u64::MAX)),
        sightings,
    })
}

/// The client and the server.
pub const fn ends(packet: crate::model::Packet) -> (SocketAddr, SocketAddr) {
    match packet.leg {
        Leg::Reply => (packet.flow.destination, packet.flow.source),
        Leg::Request | Leg::Error => (packet.flow.source, packet.flow.destination),
    }
}

/// Every address that it called or was sent to, the first first.
pub fn servers(recording: &Recording, record: &ProbeRecord) -> Vec<SocketAddr> {
    itertools::Itertools::unique(Journey::of(recording, record).hops.iter().map(|hop| ends(hop.packet).1))
        .collect()
}

/// The port that has one of these as a frontend or an endpoint.
pub fn port_of<'a>(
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

/// Says who sent it, and what it called.
pub fn name(
    record: &mut ProbeRecord,
    index: u32,
    recording: &Recording,
    cluster: &Cluster,
    service: Option<&Service>,
) {
    let (from, to) = ends(Journey::of(recording, record).hops[0].packet);
    let (servers, probe) = (servers(recording, record), &mut record.probe);
    (probe.id, probe.part, probe.to, record.from) = (ProbeId(index), Some(index), to, Some(from));
    probe.source.name = from.ip().to_string();
    if let Some(pod) = cluster.pod_with(from.ip()) {
        (probe.source.kind, probe.source.name) = (SourceKind::Pod, pod.full_name());
    }
    if let Some(owner) = recording.owner(from.ip()) {
        (probe.source.host, probe.source.netns) = (owner.name.to_owned(), owner.netns.id);
        if !owner.is_pod() {
            (probe.source.kind, probe.source.name) = (SourceKind::Node, owner.name.to_owned());
        }
    }

    let Some(service) = service else { return };
    // A former endpoint is in no list, and most likely has the port number of its successors.
    let alike = || service.ports.iter().filter(|port| port.protocol == probe.protocol);
    let by_number =
        || alike().find(|port| port.endpoints.iter().any(|each| each.address.port() == to.port()));
    let port =
        port_of(service, cluster, probe.protocol, &servers).or_else(by_number).or_else(|| alike().next());
    let node = recording
        .owner(to.ip())
        .map(|owner| owner.name)
        .or_else(|| Some(&cluster.nodes_with(to.ip()).next()?.name));
    probe.service_port = port.map(|port| port.index);
    probe.aim = match node {
        _ if service.cluster_ips.contains(&to.ip()) => Aim::ClusterIp,
        Some(node) if port.is_some_and(|port| port.node_port == Some(to.port())) => {
            Aim::NodePort(node.to_owned())
        }
        _ if service.outer_ips().any(|&own| own == to.ip()) => Aim::External,
        _ => Aim::Endpoint,
    };
}
