//! The next hop does not answer ARP or neighbour discovery.

use std::net::IpAddr;

use super::NeighbourFault;
use crate::{
    case::{Case, devices::Device, neighbours},
    diagnose::{
        Divergence, Likeness,
        device::{self, DeviceFault},
        filter::{FilterFault, program},
        first_divergence, suspects,
    },
    journey::{Hop, Journey},
    model::{Link, NeighbourTable, NetnsId},
};

/// What is known of the address that does not answer.
#[derive(Clone, Copy)]
pub enum Holder<'a> {
    /// A pod on a macvlan or an ipvlan and its own node, which cannot reach each other through the parent device.
    BehindParentDevice,
    /// A further interface of a pod on this node.
    SecondInterface(&'a str),
    TracedHost(&'a str),
    UntracedNode(&'a str),
    /// The API lists a pod with it, and no agent sees that pod.
    ListedPod,
    /// A node's rules use it as a backend, and there is no API to say whether they should.
    UnconfirmedBackend,
    /// The pod's gateway, which this bridge of pods should have.
    MissingGateway(&'a Link),
    /// A routed pod's gateway, for which its node should answer. Proxy ARP is off on this port.
    ProxyArpOff(&'a Link),
    /// The same, and the node has no route to that address.
    ProxyArpWithoutRoute,
    Unknown,
}

impl<'a> Holder<'a> {
    /// The traced node that has the address, unless that is the asker's own.
    pub fn other_node(self, asker: &str) -> Option<&'a str> {
        match self {
            Self::SecondInterface(node) | Self::TracedHost(node) if node != asker => Some(node),
            _ => None,
        }
    }

    pub const fn is_proven(self) -> bool {
        matches!(
            self,
            Self::BehindParentDevice
                | Self::MissingGateway(_)
                | Self::ListedPod
                | Self::ProxyArpOff(_)
                | Self::ProxyArpWithoutRoute
        )
    }
}

pub fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Divergence<'a>> {
    // A pod that is not ready may well be gone. The fault is with the unseen rule that sends packets there.
    let is_unready =
        case.cluster().pod_with(journey.destination().ip()).is_some_and(|pod| pod.unready.is_some());
    if is_unready && journey.probe.aim.is_frontend() && journey.dnat().is_none() {
        return None;
    }
    let Some((next, device)) = neighbours::failed_to_resolve(case, journey) else {
        let (pod, node) = neighbours::vanished_pod(case, journey)?;
        return Some(Divergence::Neighbour(NeighbourFault::VanishedPod { pod, node }));
    };
    let between = neighbours::devices_between(case, journey, next, device);
    let mut suspects = suspects::of(case, journey);
    if let Some(index) = suspects.iter().position(|suspect| next.is_ipv4() && suspect.drops_all_arp(case)) {
        return Some(Divergence::Neighbour(NeighbourFault::ArpDropped(suspects.swap_remove(index))));
    }
    dropped_between(case, &between).or_else(|| {
        let may_hide_a_drop = !case.recording.saw_everything(journey.end().node)
            && case.recording.owner(next).is_some()
            && between.iter().any(|&device| has_programs(case, device));
        let holder = holder_of(case, journey, next);
        (!may_hide_a_drop).then_some(Divergence::Neighbour(NeighbourFault::NoAnswer {
            next,
            device,
            holder,
            suspects,
        }))
    })
}

/// No hook follows ARP. A program or a queue that was seen to drop another probe on these devices drops that too.
fn dropped_between<'a>(case: &'a Case<'a>, between: &[Device]) -> Option<Divergence<'a>> {
    let is_between = |node: &str, netns: NetnsId, name: &str| {
        between
            .iter()
            .any(|&(own, own_netns, link)| (own, own_netns.id, link.name.as_str()) == (node, netns, name))
    };
    case.journeys.iter().filter(|each| each.has_failed()).find_map(|witness| {
        let end = witness.end();
        let divergence = match program::at_the_end(case, witness) {
            Some(programs) if is_between(programs.at.node, programs.at.netns, programs.at.device) => {
                Divergence::Filter(FilterFault::Programs(programs))
            }
            _ if is_between(end.node, end.netns, end.device?) => Divergence::Device(
                device::other_drop(case, witness).filter(|fault| matches!(fault, DeviceFault::Qdisc))?,
            ),
            _ => return None,
        };
        // A policy's program drops some packets, and lets ARP pass.
        let own = first_divergence(case, witness)?.blame(case, witness);
        own.is_like(&divergence.blame(case, witness))
            .then(|| divergence.witnessed_by(witness, Likeness::OnTheWayOfArp))
    })
}

fn has_programs(case: &Case, (node, netns, link): Device) -> bool {
    let hooks = case.recording.device_hooks(node, netns.id, &link.name);
    hooks.is_some_and(|hooks| !hooks.programs.is_empty())
}

fn holder_of<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>, next: IpAddr) -> Holder<'a> {
    let is_backend = journey.dnat().is_some() && journey.destination().ip() == next;
    match case.recording.owner(next) {
        Some(owner) if owner.name == journey.end().node && shares_uplink(case, journey, next) => {
            Holder::BehindParentDevice
        }
        Some(owner) if case.is_secondary(next) => Holder::SecondInterface(owner.name),
        Some(owner) => Holder::TracedHost(owner.name),
        None if let Some(node) = case.cluster().nodes_with(next).next() => Holder::UntracedNode(&node.name),
        None if is_backend && case.service().is_none_or(|service| service.from_rules) => {
            Holder::UnconfirmedBackend
        }
        None if case.pod_name(next).is_some() => Holder::ListedPod,
        None if let Some(bridge) = bridge_without_gateway(case, journey, next) => {
            Holder::MissingGateway(bridge)
        }
        None => without_proxy_arp(case, journey.end(), next).unwrap_or(Holder::Unknown),
    }
}

fn bridge_without_gateway<'a>(case: &Case<'a>, journey: &Journey, next: IpAddr) -> Option<&'a Link> {
    let in_pod = journey.end();
    let host = case.recording.host(in_pod.node)?;
    let bridge = host.netns.link(&host.port_of(in_pod.netns)?.bridge_port.as_ref()?.bridge)?;
    let subnet = bridge.addresses.iter().find(|own| own.contains(&next))?;
    // A CNI gives the gateway a subnet's first address. Any other may be the pod's own mistake.
    let is_first = subnet.trunc().hosts().find(|&address| address != subnet.network()) == Some(next);
    (is_first && host.netns.has_only_pods_on(bridge)).then_some(bridge)
}

pub fn proxy_arp(device: &str) -> String {
    format!("net/ipv4/conf/{device}/proxy_arp")
}

fn without_proxy_arp<'a>(case: &'a Case<'a>, in_pod: &Hop, gateway: IpAddr) -> Option<Holder<'a>> {
    let port = case
        .recording
        .host(in_pod.node)?
        .port_of(in_pod.netns)
        .filter(|port| port.bridge_port.is_none() && gateway.is_ipv4())?;
    let network = case.recording.host_network(in_pod.node)?;
    if network.setting(&proxy_arp(&port.name))?.max(network.setting(&proxy_arp("all"))?) == 0 {
        return Some(Holder::ProxyArpOff(port));
    }
    network.lookup(None, gateway).usable().is_none().then_some(Holder::ProxyArpWithoutRoute)
}

/// Whether one end is a pod that has no port on the node, and the other is the node.
fn shares_uplink(case: &Case, journey: &Journey, next: IpAddr) -> bool {
    case.recording.owner(next).is_some_and(|owner| {
        let (host, ends) = (owner.host.netns.id, [owner.netns.id, journey.end().netns]);
        ends.contains(&host)
            && ends
                .iter()
                .any(|&end| end != host && (owner.host.port_of(end).is_none() || case.is_secondary(next)))
    })
}

/// The ARP or ND table has no room. Such a node can neither send to a new neighbour nor answer one.
pub struct FullTable<'a> {
    pub node: &'a str,
    pub table: &'a NeighbourTable,
    pub was_seen: bool,
}

pub fn full_table<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<FullTable<'a>> {
    let end = journey.end();
    let was_seen = journey.drop().is_some_and(|(_, drop_info)| {
        drop_info.is(&["NEIGH_CREATEFAIL"], &["ip_finish_output2", "ip6_finish_output2"])
    });
    let (node, ipv6) = if was_seen {
        (end.node, end.packet.outer().destination.is_ipv6())
    } else {
        let (next, device) = neighbours::failed_to_resolve(case, journey)?;
        let owner = case
            .recording
            .owner(next)
            .filter(|owner| owner.netns.link_with(next).is_some_and(|link| link.carrier))?;
        case.recording.link(end.node, end.netns, device).filter(|link| link.carrier)?;
        (owner.name, next.is_ipv6())
    };
    let table =
        case.recording.host_network(node)?.neighbour_tables.iter().find(|table| table.ipv6 == ipv6)?;
    // Entries may have gone since a drop, which is proof enough by itself.
    (table.overflows > 0 && (table.entries >= table.limit || was_seen)).then_some(FullTable {
        node,
        table,
        was_seen,
    })
}
