//! The words and fixes for each stage's faults. The files follow those of [`crate::diagnose`].

mod application;
mod device;
mod drop_reasons;
mod endpoints;
mod filter;
mod firewall;
mod http;
mod loss;
mod neighbour;
mod not_listening;
mod objects;
mod policy;
mod resolve;
mod route;
mod shared_addresses;
mod socket;
mod suspects;
mod translate;
mod tunnel;
mod wire;

use super::Words;
use crate::{
    case::Case,
    dataplane::{Job, NodeView},
    diagnose::{Conclusion, Divergence, Likeness, Mechanism, destination::DestinationFault},
    journey::Journey,
    model::BGP_PORT,
    path::Trace,
    words::list,
};

pub fn describe(trace: &Trace, conclusion: &Conclusion) -> Words {
    let case = conclusion.case;
    match &conclusion.mechanism {
        Mechanism::Lookup(step, fault) => resolve::describe(step, fault),
        Mechanism::Destination(fault) => of_destination(case, fault, None),
        Mechanism::Packet(journey, divergence) => {
            let upstream = trace.dns_step().and_then(|step| step.describe_upstream(journey.probe.id));
            of_packet(case, journey, divergence).evidence(upstream)
        }
        Mechanism::Loss(fault) => {
            loss::describe(case, trace.whole.case.recording, fault, conclusion.blame.standing)
        }
        Mechanism::Shares(shares) => translate::uneven_shares(case, shares),
        Mechanism::Call(steps, fault) => application::describe(steps, fault),
    }
}

fn of_packet(case: &Case, journey: &Journey, divergence: &Divergence) -> Words {
    match divergence {
        Divergence::Destination(fault) => of_destination(case, fault, Some(journey)),
        Divergence::Translation(fault) => translate::describe(case, journey, fault),
        Divergence::Filter(fault) => filter::describe(case, journey, fault),
        Divergence::Socket(fault) => socket::describe(case, journey, fault),
        Divergence::Device(fault) => device::describe(case, journey, fault),
        Divergence::Route(fault) => route::describe(case, journey, fault),
        Divergence::Tunnel(fault) => tunnel::describe(case, journey, fault),
        Divergence::Neighbour(fault) => neighbour::describe(case, journey, fault),
        Divergence::Wire(fault) => wire::describe(case, journey, fault),
        Divergence::Witnessed { witness, likeness, divergence } => {
            let mut words = of_packet(case, witness, divergence);
            let end = case.describe_end(journey);
            match *likeness {
                Likeness::SamePlace | Likeness::OnTheWayOfArp => words,
                Likeness::WireguardPort => words
                    .evidence([format!("{} is the port of a WireGuard peer, and {end}", witness.probe.to)]),
                Likeness::BgpPort { node, peer } => {
                    words.what +=
                        " That port is BGP's, so the nodes have not learned the routes to each other's pods.";
                    let role = format!(
                        "port {BGP_PORT} is BGP's, by which {node} should learn the routes to the pods on {peer}"
                    );
                    words.evidence([role, end])
                }
            }
        }
        Divergence::Undecided => Words::new(case.describe_end(journey)),
    }
}

fn of_destination(case: &Case, fault: &DestinationFault, journey: Option<&Journey>) -> Words {
    let end = journey.map(|journey| case.describe_end(journey));
    match *fault {
        DestinationFault::NoEndpoints(ref empty) => endpoints::empty(case, empty, journey),
        DestinationFault::StaleEndpoint(ref stale) => endpoints::stale(case, stale),
        DestinationFault::NoSuchService(service) => objects::no_service(service),
        DestinationFault::NoSuchPort { service, protocol, port } => {
            objects::no_port(service, protocol, port).evidence(end)
        }
        DestinationFault::NotRunning(pod) => objects::not_running(case, pod),
        DestinationFault::NotAdmitted(ref isolation) => policy::as_read(case, isolation),
        DestinationFault::UnusedPort(port) => endpoints::unused_port(port),
        DestinationFault::SharedByPods { address, ref holders } => {
            shared_addresses::by_pods(case, address, holders)
        }
        DestinationFault::Misplaced(ref misplaced) => {
            shared_addresses::misplaced(case, misplaced).evidence(end)
        }
        DestinationFault::SharedByNodes(ref shared) => shared_addresses::by_nodes(case, shared),
        DestinationFault::OnSeveralNodes { to, ref nodes, server } => {
            shared_addresses::on_several_nodes(case, to, nodes, server)
        }
        DestinationFault::TunnelEndsElsewhere { address, node, ref others } => {
            shared_addresses::tunnel_ends_elsewhere(address, node, others).evidence(end)
        }
        DestinationFault::OnNoDevice { address, node, host } => {
            shared_addresses::on_no_device(case, address, node, host).evidence(end)
        }
        DestinationFault::SeveralAnnouncers { address, ref machines } => {
            shared_addresses::several_announcers(address, machines)
        }
        DestinationFault::NotAnnounced { address, service, ref askers } => {
            let asked = journey.and_then(|journey| neighbour::who_asked(case, journey));
            let asked = asked
                .unwrap_or_else(|| format!("{} asked for {address} by ARP, and got no answer", list(askers)));
            shared_addresses::not_announced(case, service, address).evidence([asked])
        }
        DestinationFault::DeadDnsCache { address, node, device } => {
            not_listening::dns_cache(case, address, node, device, end)
        }
    }
}

/// For a fault of the CNI's agent. `what` continues a sentence that begins with the agent's name.
fn of_agent(case: &Case, node: &NodeView, job: Job, what: &str) -> Words {
    match node.agent(job) {
        Some(agent) => {
            Words::on(node.name, format!("{} {what}", agent.name)).remedy(case, agent.restart(case))
        }
        None => {
            Words::on(node.name, format!("the CNI's agent {what}")).advice("Restart the CNI's agent there.")
        }
    }
}
