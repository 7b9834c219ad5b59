//! Who answers ARP for a load balancer's address.

use std::net::IpAddr;

use itertools::Itertools as _;

use super::DestinationFault;
use crate::{
    case::{Case, balancers, neighbours},
    journey::Journey,
    model::{Aim, Service, TrafficPolicy},
};

pub struct Announcer<'a> {
    pub mac: &'a str,
    /// The traced host that has this MAC.
    pub host: Option<&'a str>,
}

pub fn check<'a>(case: &'a Case<'a>) -> impl Iterator<Item = DestinationFault<'a>> {
    balancers::addresses(case.recording).into_iter().filter_map(|address| {
        let service = case.service()?;
        let (askers, macs) = balancers::answers(case.recording, address);
        if macs.is_empty() {
            let is_silent = askers.len() > 1 && !is_reachable(case, address);
            return is_silent.then_some(DestinationFault::NotAnnounced { address, service, askers });
        }
        let announcers = macs.into_iter().map(|mac| Announcer { mac, host: case.host_with_mac(mac) });
        // One machine answers on each of its cards.
        let machines = announcers.unique_by(|each| each.host.unwrap_or(each.mac)).collect_vec();
        (machines.len() > 1 && machines.iter().any(|machine| cannot_serve(case, service, machine)))
            .then_some(DestinationFault::SeveralAnnouncers { address, machines })
    })
}

/// A packet for the balancer's address, for which the last host or router got no answer to ARP.
pub fn unanswered<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<DestinationFault<'a>> {
    let address = journey.destination().ip();
    let service = case.service().filter(|service| service.balancer_ips.contains(&address))?;
    let is_unanswered = match neighbours::failed_to_resolve(case, journey) {
        Some((next, _)) => next == address,
        None => journey.icmp().is_some_and(|icmp| icmp.is_host_unreachable()),
    };
    (is_unanswered && !journey.is_known(address) && journey.dnat().is_none())
        .then_some(DestinationFault::NotAnnounced { address, service, askers: Vec::new() })
}

/// A traced host has it, or a router knows it by BGP.
fn is_reachable(case: &Case, address: IpAddr) -> bool {
    case.recording.owners(address).next().is_some()
        || case.journeys.iter().any(|each| {
            each.probe.source.is_outside()
                && each.probe.aim == Aim::External
                && each.probe.to.ip() == address
                && each.outcome.is_success()
        })
}

fn cannot_serve(case: &Case, service: &Service, machine: &Announcer) -> bool {
    match machine.host {
        Some(host) if case.is_node(host) => {
            service.external_policy == TrafficPolicy::Local
                && !service.endpoints().any(|each| each.node.as_deref() == Some(host))
        }
        Some(_) => true,
        None => case.cluster().nodes.iter().all(|node| case.recording.host(&node.name).is_some()),
    }
}
