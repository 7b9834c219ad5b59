//! What the API's objects prove about a call without a packet: that its target is missing, or closed to its client.

use std::net::SocketAddr;

use itertools::iproduct;

use super::DestinationFault;
use crate::{
    case::Case,
    model::{Goal, Protocol},
    policy::{Connection, Direction, Isolation},
};

pub fn check<'a>(case: &'a Case<'a>) -> Vec<DestinationFault<'a>> {
    let mut faults = Vec::new();
    faults.extend(
        case.service().filter(|service| !service.missed_by.is_empty()).map(DestinationFault::NoSuchService),
    );
    if let Goal::Pod { pod, .. } = &case.setup.subject.goal {
        faults.extend(pod.addresses.is_empty().then_some(DestinationFault::NotRunning(pod)));
    }
    // Where packets can be sent, only they show whether something else takes that port, or a policy is enforced.
    if case.recording.steps.no_agents.is_some() {
        faults.extend(missing_port(case));
        faults.extend(denials(case).into_iter().map(DestinationFault::NotAdmitted));
    }
    faults
}

pub fn missing_port<'a>(case: &'a Case<'a>) -> Option<DestinationFault<'a>> {
    let Goal::Address { to, protocol } = case.setup.subject.goal else { return None };
    let service =
        case.cluster().services_without_port.iter().find(|each| each.cluster_ips.contains(&to.ip()))?;
    case.service().is_none().then_some(DestinationFault::NoSuchPort { service, protocol, port: to.port() })
}

fn denials<'a>(case: &'a Case<'a>) -> Vec<Isolation<'a>> {
    let cluster = case.cluster();
    let names = case.recording.steps.no_agents.iter().flat_map(|no_agents| &no_agents.clients);
    // A controller's calls to its backends are not the client's.
    let names = names.filter(|_| case.recording.role().is_none());
    let clients = names.filter_map(|name| cluster.pod_named(name)).flat_map(|pod| &pod.addresses);
    let connections = iproduct!(clients, servers(case))
        .filter(|(from, (_, to))| from.is_ipv6() == to.is_ipv6() && **from != to.ip())
        .map(|(&from, (protocol, to))| Connection { from, to: to.ip(), protocol, port: to.port() });
    let denial = |connection| {
        let both = [Direction::Egress, Direction::Ingress].into_iter();
        both.filter_map(|direction| Isolation::of(cluster, connection, direction))
            .find(Isolation::surely_denies)
    };
    connections.filter_map(denial).collect()
}

/// Where the call leads, after any Service's translation.
fn servers(case: &Case) -> Vec<(Protocol, SocketAddr)> {
    match (&case.setup.subject.goal, case.service()) {
        (_, Some(service)) => {
            let ports = service.ports.iter();
            ports.flat_map(|port| port.serving().map(|each| (port.protocol, each.address))).collect()
        }
        (Goal::Pod { pod, ports }, _) => iproduct!(ports, &pod.addresses)
            .map(|(port, &address)| (port.protocol, SocketAddr::new(address, port.port)))
            .collect(),
        (&Goal::Address { to, protocol }, _) if !case.cluster().lacks("services") => vec![(protocol, to)],
        _ => Vec::new(),
    }
}
