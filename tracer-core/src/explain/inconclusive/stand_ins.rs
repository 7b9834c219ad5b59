//! Every probe got through, and something shows that the user's own client or server may be another than theirs.

use std::net::IpAddr;

use super::CODE;
use crate::{
    case::Case,
    explain::Note,
    model::{Fact, SourceKind},
    words::quote,
};

/// These open a published port only to reserve it.
const PORT_HOLDERS: [&str; 8] =
    ["docker", "conmon", "crio", "containerd", "kube", "k3s", "rootless", "podman"];

/// A rule takes a node's port away from a server of the node's own.
pub fn shadowed_server(case: &Case) -> Option<Note> {
    case.journeys.iter().find_map(|journey| {
        let (hop, to) = (journey.translated_from_node()?, journey.probe.to);
        let mut listeners = case
            .recording
            .listeners(hop.node, hop.netns)?
            .iter()
            .filter(|each| each.takes(journey.probe.protocol, to));
        let process = listeners
            .next()?
            .process
            .as_ref()
            .filter(|process| !PORT_HOLDERS.iter().any(|name| process.name.starts_with(name)))?;
        let summary = format!(
            "Two servers claim {to}, and the node's own gets nothing: {} (pid {}) listens there, but {}. If \
             that process is the one meant, take the hostPort or the Service off that port.",
            process.name,
            process.pid,
            case.translation(journey)?
        );
        let next = format!("nettrace addr {}", quote(&hop.packet.flow.destination.to_string()));
        Some(Note { probe: Some(journey.probe.id), ..Note::new(CODE, summary).next(next) })
    })
}

/// Unless it is told otherwise, the API server calls a kubelet by its node's name.
pub fn misplaced_node(case: &Case) -> Option<Note> {
    crate::plan::facts::node_name_lookups(&case.journeys).into_iter().find_map(|(host, node, query)| {
        let Fact::Resolver(resolver) = case.recording.fact(host, &query)? else { return None };
        let own = case.cluster().node(node)?;
        let is_foreign = |address: &IpAddr| {
            !address.is_loopback()
                && !own.addresses.contains(address)
                && !own.other_addresses.contains(address)
                && case.node_of(*address) != Some(node)
        };
        let (_, address) = resolver
            .hosts
            .first()
            .filter(|_| resolver.hosts.iter().all(|(_, address)| is_foreign(address)))?;
        let summary = format!(
            "The kubelet answers at its registered address, but /etc/hosts on {host} gives {node} the \
             address {address}. The API server calls that one unless --kubelet-preferred-address-types puts \
             InternalIP first. Correct the file."
        );
        Some(Note::new(CODE, summary).next(format!(
            "{} get --raw {}",
            case.setup.kubectl,
            quote(&format!("/api/v1/nodes/{node}/proxy/healthz"))
        )))
    })
}

/// The client's pod runs containers of its own, which ask for larger packets than the pod can take.
pub fn nested_network(case: &Case) -> Option<Note> {
    case.setup.sources.iter().filter(|source| source.requested && source.kind == SourceKind::Pod).find_map(
        |source| {
            let netns = case.recording.host(&source.host)?.netns(source.netns)?;
            let own = netns.links.iter().find(|link| {
                link.addresses.iter().any(|own| case.cluster().pod_with(own.addr()).is_some())
            })?;
            let has_ports = |name: &str| {
                netns
                    .links
                    .iter()
                    .any(|port| port.bridge_port.as_ref().is_some_and(|port| port.bridge == name))
            };
            let inner = netns
                .links
                .iter()
                .find(|link| link.carrier && link.mtu > own.mtu && has_ports(&link.name))?;
            let summary = format!(
                "The pod itself gets through, and the containers inside it were not tested. Their bridge {} \
                 has the MTU {}, above the {} of {}, which stalls large replies wherever ICMP is filtered. \
                 Give their runtime that MTU, as with dockerd --mtu={}.",
                inner.name, inner.mtu, own.mtu, own.name, own.mtu
            );
            Some(
                Note::new(CODE, summary)
                    .next(format!("sudo {} --from pid/PID", case.setup.command.split(" --from").next()?)),
            )
        },
    )
}
