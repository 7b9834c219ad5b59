//! An address of the cluster's that something else has too, and so keeps the packets for.

use std::net::IpAddr;

use itertools::Itertools as _;

use super::DestinationFault;
use crate::{
    case::{Case, devices::Device, routing},
    journey::Journey,
    model::{Leg, Link, Netns, Node, Pod, Service},
};

pub struct Holder<'a> {
    pub node: &'a str,
    pub pod: &'a Netns,
    /// The node's end of its veth.
    pub port: &'a Link,
}

/// For the packet's own addresses, and its next hops'.
pub fn shared_on_the_way<'a>(case: &'a Case<'a>, journey: &Journey<'a>) -> Option<DestinationFault<'a>> {
    let ends = [
        journey.destination().ip(),
        journey.hops[0].packet.flow.source.ip(),
        journey.end().packet.outer().source.ip(),
    ];
    let departures =
        journey.failing_leg().chain(journey.leg(Leg::Request)).filter(|hop| journey.is_departure(hop));
    let next_hops = departures.filter_map(|hop| routing::next_hop(journey, hop)).map(|(next, _)| next);
    ends.into_iter().chain(next_hops).find_map(|address| {
        misplaced(case, journey, address).map(DestinationFault::Misplaced).or_else(|| {
            several_holders(case, address).map(|holders| DestinationFault::SharedByPods { address, holders })
        })
    })
}

/// Both pods answer ARP there, so a probe that gets through has only been lucky.
pub fn shared_on_one_bridge<'a>(case: &'a Case<'a>) -> impl Iterator<Item = DestinationFault<'a>> {
    case.journeys.iter().map(|journey| journey.destination().ip()).unique().filter_map(|address| {
        let holders = several_holders(case, address)?;
        let are_apart = holders
            .iter()
            .filter_map(|each| Some((each.node, &each.port.bridge_port.as_ref()?.bridge)))
            .all_unique();
        (!are_apart).then_some(DestinationFault::SharedByPods { address, holders })
    })
}

fn several_holders<'a>(case: &'a Case<'a>, address: IpAddr) -> Option<Vec<Holder<'a>>> {
    // Other containers, such as Docker's, have the same addresses on every node.
    case.cluster().pod_with(address)?;
    let holders = case.recording.known_hosts().flat_map(|(node, host)| {
        let pods = host.pods.iter().filter(move |pod| pod.has(address));
        pods.filter_map(move |pod| {
            Some(Holder { node, pod, port: host.port_of(pod.id).filter(|port| port.carrier)? })
        })
    });
    Some(holders.collect_vec()).filter(|holders| holders.len() > 1)
}

/// A device has an address that the API gives to another.
pub struct Misplaced<'a> {
    pub address: IpAddr,
    pub device: Device<'a>,
    pub rightful: Rightful<'a>,
}

#[derive(Clone, Copy)]
pub enum Rightful<'a> {
    Pod(&'a Pod),
    Node(&'a Node),
    Service(&'a Service),
}

/// A node that has a pod's address spoils it for all. Any other holder counts only for the packets that meet it.
fn misplaced<'a>(case: &'a Case<'a>, journey: &Journey, address: IpAddr) -> Option<Misplaced<'a>> {
    let cluster = case.cluster();
    let is_running =
        |pod: &&Pod| pod.unready.is_none() || case.recording.owners(address).any(|owner| owner.is_pod());
    let of_pod = cluster.pod_with(address).filter(is_running).map(Rightful::Pod);
    let of_node = || cluster.nodes_with(address).exactly_one().ok().map(Rightful::Node);
    let of_service =
        || case.service().filter(|service| service.cluster_ips.contains(&address)).map(Rightful::Service);
    let rightful = of_pod.or_else(of_node).or_else(of_service)?;

    let is_only_holder = case.recording.owners(address).count() == 1;
    let holder = case.recording.owners(address).filter(|owner| case.is_node(owner.name)).find(|owner| {
        let is_met = journey.hops.iter().any(|hop| owner.is(hop.node, hop.netns));
        let is_known_by_another = || {
            let listed = owner.netns.addresses().filter_map(|own| cluster.pod_with(own.addr())).collect_vec();
            listed.iter().any(|pod| !pod.addresses.contains(&address))
        };
        match rightful {
            Rightful::Pod(pod)
                if owner.is_pod() && is_only_holder && pod.node.as_deref() == Some(owner.name) =>
            {
                false
            }
            _ if owner.is_pod() => is_known_by_another() && (is_met || matches!(rightful, Rightful::Pod(_))),
            Rightful::Pod(_) => true,
            Rightful::Node(node) => {
                is_met
                    && owner.name != node.name
                    && case.recording.host(&node.name).is_some_and(|host| host.netns.has(address))
            }
            // IPVS and DNS caches hold these on purpose.
            Rightful::Service(_) => false,
        }
    })?;
    Some(Misplaced {
        address,
        device: (holder.name, holder.netns, holder.netns.link_with(address)?),
        rightful,
    })
}
