//! Holds the addresses that the API gives against what the agents see: who has each, and how many do.

pub mod balancer;
pub mod endpoints;
pub mod nodes;
pub mod objects;
pub mod pods;

use std::net::{IpAddr, SocketAddr};

use itertools::Itertools as _;

use self::{
    balancer::Announcer,
    endpoints::{NoEndpoints, StaleEndpoint},
    nodes::SharedAddress,
    pods::{Holder, Misplaced},
};
use super::{Blame, Cause, filter::policy::policy_names};
use crate::{
    case::Case,
    dataplane::NodeView,
    journey::Journey,
    model::{Host, Link, Node, Pod, Protocol, Service, ServicePort},
    policy::Isolation,
};

pub enum DestinationFault<'a> {
    NoEndpoints(NoEndpoints<'a>),
    StaleEndpoint(StaleEndpoint<'a>),
    /// Other objects refer to it.
    NoSuchService(&'a Service),
    NoSuchPort {
        service: &'a Service,
        protocol: Protocol,
        port: u16,
    },
    /// It has no address.
    NotRunning(&'a Pod),
    /// With no agent to send a packet: by the NetworkPolicies, a named client may not connect.
    NotAdmitted(Isolation<'a>),
    /// In a check: a Service that only lists the nodes has a port on which none of them listens.
    UnusedPort(&'a ServicePort),
    SharedByPods {
        address: IpAddr,
        holders: Vec<Holder<'a>>,
    },
    Misplaced(Misplaced<'a>),
    SharedByNodes(SharedAddress<'a>),
    /// Several nodes have an endpoint's address, so each takes its own calls. Only this one runs the server.
    OnSeveralNodes {
        to: SocketAddr,
        nodes: Vec<&'a str>,
        server: &'a str,
    },
    /// This node's tunnel ends at an address that these other nodes have too.
    TunnelEndsElsewhere {
        address: IpAddr,
        node: &'a str,
        others: Vec<&'a str>,
    },
    /// A node has registered an address that it does not have.
    OnNoDevice {
        address: IpAddr,
        node: &'a Node,
        host: &'a Host,
    },
    /// Several machines answer ARP for a load balancer's address, and not all of them can serve it.
    SeveralAnnouncers {
        address: IpAddr,
        machines: Vec<Announcer<'a>>,
    },
    /// None does. `askers` are the agents that asked.
    NotAnnounced {
        address: IpAddr,
        service: &'a Service,
        askers: Vec<&'a str>,
    },
    /// A node-local DNS cache has died, and its address stays on this device.
    DeadDnsCache {
        address: IpAddr,
        node: &'a str,
        device: &'a Link,
    },
}

pub fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<DestinationFault<'a>> {
    endpoints::unused_port(case, journey)
        .map(DestinationFault::UnusedPort)
        .or_else(|| endpoints::stale_for(case, journey).map(DestinationFault::StaleEndpoint))
        .or_else(|| objects::missing_port(case).filter(|_| journey.dnat().is_none()))
        .or_else(|| nodes::dead_dns_cache(case, journey))
        .or_else(|| nodes::of_kubelet(case, journey))
        .or_else(|| nodes::shared_endpoint(case, &case.journeys, journey))
        .or_else(|| pods::shared_on_the_way(case, journey))
}

/// What is wrong with the target's addresses whether or not a probe has failed. Another machine may well answer.
pub fn check_target<'a>(case: &'a Case<'a>) -> Vec<DestinationFault<'a>> {
    let stale = endpoints::all_stale(case).into_iter().map(DestinationFault::StaleEndpoint);
    let empty = endpoints::all_empty(case).into_iter().map(DestinationFault::NoEndpoints);
    stale
        .chain(empty)
        .chain(nodes::of_target(case).map(DestinationFault::SharedByNodes))
        .chain(pods::shared_on_one_bridge(case))
        .chain(balancer::check(case))
        .chain(objects::check(case))
        .collect()
}

impl<'a> DestinationFault<'a> {
    /// A probe that shows it, though it got an answer.
    pub const fn example(&self) -> Option<&'a Journey<'a>> {
        if let Self::SharedByNodes(shared) = self { shared.strayed } else { None }
    }

    /// `journey` is the one that failed by it, if any.
    pub fn blame(&self, case: &Case, journey: Option<&Journey>) -> Blame<'a> {
        match self {
            Self::NoEndpoints(empty) => {
                let was_refused = journey.is_some_and(|journey| NodeView::at_end_of(journey).rule.is_some());
                Blame::elsewhere(Cause::NoEndpoints).key(empty.identity()).observed_if(was_refused)
            }
            Self::StaleEndpoint(stale) => Blame::elsewhere(Cause::StaleEndpoint)
                .key(stale.address)
                .of_server(case.service().map(Service::full_name))
                .inferred(),
            Self::NoSuchService(service) => {
                Blame::elsewhere(Cause::NoSuchService).key(service.full_name()).inferred()
            }
            Self::NoSuchPort { service, port, .. } => {
                Blame::elsewhere(Cause::NoSuchPort).key((service.full_name(), port)).inferred()
            }
            Self::NotRunning(pod) => Blame::elsewhere(Cause::PodNotRunning).key(pod.full_name()).inferred(),
            Self::NotAdmitted(isolation) => {
                Blame::elsewhere(Cause::NetworkPolicy).key(policy_names(isolation)).inferred()
            }
            Self::UnusedPort(port) => Blame::intended(Cause::NotListening).key(port.port),
            Self::SharedByPods { address, holders } => {
                let nodes = holders.iter().map(|holder| holder.node);
                match nodes.clone().all_equal_value() {
                    Ok(node) => Blame::on(node, Cause::DuplicateAddress).key(address),
                    Err(_) => Blame::elsewhere(Cause::DuplicateAddress).key(address).involving(nodes),
                }
            }
            Self::Misplaced(Misplaced { address, device: (node, ..), .. })
            | Self::TunnelEndsElsewhere { address, node, .. } => {
                Blame::on(node, Cause::DuplicateAddress).key(address)
            }
            Self::SharedByNodes(SharedAddress { address, nodes, strayed }) => {
                Blame::on(&nodes[0].name, Cause::WrongNodeAddress)
                    .key((address, &nodes[0].name))
                    .involving(nodes.iter().map(|node| node.name.as_str()))
                    .observed_if(strayed.is_some())
            }
            Self::OnSeveralNodes { to, nodes, .. } => {
                Blame::elsewhere(Cause::WrongNodeAddress).key(to.ip()).involving(nodes.iter().copied())
            }
            Self::OnNoDevice { address, node, .. } => {
                Blame::on(&node.name, Cause::WrongNodeAddress).key(address).inferred()
            }
            Self::SeveralAnnouncers { address, machines } => Blame::elsewhere(Cause::DuplicateAddress)
                .key(address)
                .involving(machines.iter().filter_map(|machine| machine.host)),
            Self::NotAnnounced { address, .. } => Blame::elsewhere(Cause::NotAnnounced).key(address),
            Self::DeadDnsCache { node, .. } => Blame::on(node, Cause::NotListening).key("DNS cache"),
        }
    }
}
