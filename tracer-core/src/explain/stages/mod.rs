//! The words and fixes for each stage's faults. The files follow those of [`crate::diagnose`].

mod application;
mod connections;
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
    journey::{Journey, Origin},
    model::{BGP_PORT, Symptom},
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
            let to = journey.probe.to.ip();
            let claimed =
                case.service().filter(|service| service.external_ips.contains(&to)).map(|service| {
                    format!(
                        "the nodes take the calls to {to}, since Service {} has it among its externalIPs",
                        service.full_name()
                    )
                });
            of_packet(case, journey, divergence).evidence(upstream).evidence(claimed)
        }
        Mechanism::Loss(fault) => {
            loss::describe(case, trace.whole.case.recording, fault, conclusion.blame.standing)
        }
        Mechanism::Shares(shares) => translate::uneven_shares(case, shares),
        Mechanism::Call(steps, fault) => application::describe(steps, fault),
        Mechanism::Connections(fault) => connections::describe(case, fault),
    }
}

/// The evidence ends with where the packet did.
fn of_packet(case: &Case, journey: &Journey, divergence: &Divergence) -> Words {
    let words = match divergence {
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
            return witnessed(case, journey, witness, *likeness, of_packet(case, witness, divergence));
        }
        Divergence::Undecided => return Words::new(case.describe_end(journey)),
    };
    let size = if journey.is_padded() { format!("at {} bytes, ", journey.size()) } else { String::new() };
    // A real packet that shows a fault may well have arrived.
    let has_ended = journey.drop().is_some()
        || matches!(journey.origin(), Origin::Sent | Origin::Seen(Symptom::Lost | Symptom::Unanswered));
    words.evidence((has_ended && !journey.outcome.is_success()).then(|| size + &case.describe_end(journey)))
}

/// Adds to the witness's own words why they hold for this packet too.
fn witnessed(
    case: &Case,
    journey: &Journey,
    witness: &Journey,
    likeness: Likeness,
    mut words: Words,
) -> Words {
    let role = match likeness {
        Likeness::SamePlace | Likeness::OnTheWayOfArp => return words,
        Likeness::WireguardPort => format!("{} is the port of a WireGuard peer", witness.probe.to),
        Likeness::BgpPort { node, peer } => {
            words.what +=
                " That port is BGP's, so the nodes have not learned the routes to each other's pods.";
            format!("port {BGP_PORT} is BGP's, by which {node} should learn the routes to the pods on {peer}")
        }
    };
    words.evidence([role, case.describe_end(journey)])
}

fn of_destination(case: &Case, fault: &DestinationFault, journey: Option<&Journey>) -> Words {
    match *fault {
        DestinationFault::NoEndpoints(ref empty) => endpoints::empty(case, empty, journey),
        DestinationFault::StaleEndpoint(ref stale) => endpoints::stale(case, stale),
        DestinationFault::NoSuchService(service) => objects::no_service(service),
        DestinationFault::NoSuchPort { service, protocol, port } => objects::no_port(service, protocol, port),
        DestinationFault::NotRunning(pod) => objects::not_running(case, pod),
        DestinationFault::NotAdmitted(ref isolation) => policy::as_read(case, isolation),
        DestinationFault::UnusedPort(port) => endpoints::unused_port(port),
        DestinationFault::SharedByPods { address, ref holders } => {
            shared_addresses::by_pods(case, address, holders)
        }
        DestinationFault::Misplaced(ref misplaced) => shared_addresses::misplaced(case, misplaced),
        DestinationFault::SharedByNodes(ref shared) => shared_addresses::by_nodes(case, shared),
        DestinationFault::OnSeveralNodes { to, ref nodes, server } => {
            shared_addresses::on_several_nodes(case, to, nodes, server)
        }
        DestinationFault::TunnelEndsElsewhere { address, node, ref others } => {
            shared_addresses::tunnel_ends_elsewhere(address, node, others)
        }
        DestinationFault::OnNoDevice { address, node, host } => {
            shared_addresses::on_no_device(case, address, node, host)
        }
        DestinationFault::SeveralAnnouncers { address, ref machines } => {
            shared_addresses::several_announcers(case, address, machines)
        }
        DestinationFault::NotAnnounced { address, service, ref askers } => {
            let asked = journey.and_then(|journey| neighbour::who_asked(case, journey));
            let asked = asked
                .unwrap_or_else(|| format!("{} asked for {address} by ARP, and got no answer", list(askers)));
            shared_addresses::not_announced(case, service, address).evidence([asked])
        }
        DestinationFault::DeadDnsCache { address, node, device } => {
            not_listening::dns_cache(case, address, node, device)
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
