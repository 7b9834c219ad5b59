//! The pod range and another network claim the same addresses, and the wrong one's route won.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::proposal::{Edits, Proposal},
    case::routing::{self, route_command},
    journey::{Hop, HopKind, Journey, needs::Need},
    model::{Leg, LinkRole, MAIN_TABLE, Route, RouteKind},
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::CidrOverlap), Endings::ANY, |case, journey| {
    Some(detect(case, journey)?.describe(case, journey).into())
})
.needs(&[Need::Networks]);

struct Overlap<'a> {
    node: &'a str,
    to: IpAddr,
    pods: &'a Route,
    foreign: &'a Route,
    foreign_device: &'a str,
    /// The packet was for a pod and took the foreign route, and not the other way round.
    is_for_pods: bool,
    /// The packet never got to the node's routes.
    is_in_pod: bool,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Overlap<'a>> {
    routing::routed_at(journey)
        .into_iter()
        .chain(sought_on_link(case, journey))
        .find_map(|hop| at(case, journey, hop))
}

/// The end of a packet that never left its pod, which takes the destination for a neighbour.
fn sought_on_link<'j, 'a>(case: &Case<'a>, journey: &'j Journey<'a>) -> Option<&'j Hop<'a>> {
    let end = journey.end();
    let flow = end.packet.flow;
    let route = case.network(end)?.lookup(Some(flow.source.ip()), flow.destination.ip()).usable()?;
    let stayed = !journey.is_in_host_netns(end) && journey.hops.iter().all(|hop| hop.is_beside(end));
    (stayed && route.gateway.is_none() && !route.is_default()).then_some(end)
}

fn at<'a>(case: &Case<'a>, journey: &Journey<'a>, hop: &Hop<'a>) -> Option<Overlap<'a>> {
    let (to, network, host) = (
        hop.packet.flow.destination.ip(),
        case.recording.host_network(hop.node)?,
        case.recording.host(hop.node)?,
    );

    let link = |route: &Route| host.netns.link(route.device.as_ref()?);
    let is_pods = |route: &Route| {
        let leads_to_pods = |name: &String| {
            host.netns.links.iter().any(|port| {
                port.peer.is_some() && port.bridge_port.as_ref().is_some_and(|port| port.bridge == *name)
            })
        };
        let via_node = route
            .gateway
            .and_then(|gateway| case.recording.owner(gateway))
            .is_some_and(|owner| case.is_node(owner.name));
        !route.is_default() && (via_node || route.device.as_ref().is_some_and(leads_to_pods))
    };
    let is_in_pod = !journey.is_in_host_netns(hop);
    let taken = if is_in_pod {
        // The pod goes by the bridge's range, whatever narrower route the node has.
        network.covering(MAIN_TABLE, to).find(|route| route.gateway.is_none() && is_pods(route))
    } else {
        journey.lookup(hop, false)?.usable()
    };
    let taken = taken.filter(|route| route.kind == RouteKind::Unicast)?;
    let others = || {
        network.covering(MAIN_TABLE, to).filter(|route| *route != taken && route.kind == RouteKind::Unicast)
    };

    // A listed pod whose network is gone is in the pod range all the same.
    let is_for_pods = routing::pod_network_node(case, to).is_some() || case.cluster().pod_with(to).is_some();
    let (pods, foreign) = if is_for_pods {
        // A stray route through the node's own uplink is a wrong route, not another network.
        let is_own_network =
            link(taken)?.addresses.iter().any(|own| case.cluster().nodes_with(own.addr()).count() == 1);
        let pods = others()
            .find(|route| is_pods(route))
            .filter(|_| !is_pods(taken) && (taken.gateway.is_none() || !is_own_network))?;
        (pods, taken)
    } else {
        let foreign = others()
            .find(|route| !is_pods(route) && link(route).is_some_and(|link| link.role != LinkRole::PodPort));
        let foreign = foreign.filter(|route| {
            is_pods(taken)
                && case.pod_name(to).is_none()
                && (!route.is_default() || is_outsider(case, journey, to))
        })?;
        (taken, foreign)
    };
    Some(Overlap {
        node: hop.node,
        to,
        pods,
        foreign,
        foreign_device: &link(foreign)?.name,
        is_for_pods,
        is_in_pod,
    })
}

/// Whether we know that this address is in use outside the pod network.
fn is_outsider(case: &Case, journey: &Journey, address: IpAddr) -> bool {
    let came_from_outside = journey.leg(Leg::Request).any(|hop| {
        let is_uplink = journey.is_in_host_netns(hop)
            && journey.link(hop).is_some_and(|link| link.role == LinkRole::Uplink);
        hop.kind == HopKind::Receive
            && is_uplink
            && hop.packet.tunnel.is_none()
            && hop.packet.flow.source.ip() == address
    });
    // As a node's bridge and tunnel are.
    let is_in_its_pod_range = |node: &str| {
        case.cluster()
            .node(node)
            .is_some_and(|node| node.pod_ranges.iter().any(|range| range.contains(&address)))
    };
    came_from_outside
        || case.recording.owner(address).is_some_and(|owner| !is_in_its_pod_range(owner.name))
        || case.cluster().nodes_with(address).next().is_some()
}

impl Overlap<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let &Self { node, to, pods, foreign, foreign_device, is_for_pods, .. } = self;
        let (taken, wanted, effect) = if is_for_pods {
            (foreign, pods, format!("Packets for {to}{} go to {foreign_device} instead", case.whose(to)))
        } else {
            (pods, foreign, format!("Packets for {to}, which is no pod, go into the pod network"))
        };
        let theirs = if foreign.is_default() {
            format!("the address {to} outside the cluster")
        } else {
            format!("{}, which is reached through {foreign_device}", foreign.prefix)
        };
        let exception = Route { prefix: IpNet::from(to), table: taken.table, ..wanted.clone() };
        let what = format!("the pod range {} overlaps {theirs}. {effect}.", pods.prefix);
        let hypothesis = Hypothesis::on(node, Cause::CidrOverlap, what)
            .key((foreign.prefix, foreign.is_default().then_some(to)));
        let renumber = "Renumber one of the two networks so that they no longer overlap.";
        let renumber = match &taken.device {
            Some(bridge) if !is_for_pods && taken.gateway.is_none() => {
                format!("{renumber} Nothing else helps the pods on {bridge}.")
            }
            _ => renumber.to_owned(),
        };
        if self.is_in_pod {
            let evidence = format!(
                "pods on {node} look for {to} on their own bridge, and no route on the node changes that"
            );
            return hypothesis.evidence([evidence, case.describe_end(journey)]).advice(renumber);
        }
        let meanwhile = "Until then, a route for this one address makes it reachable, but cuts off anything \
                         in the other network that has the same address:";
        hypothesis
            .evidence([
                format!("{node} takes the route `{taken}` over `{wanted}`"),
                case.describe_end(journey),
            ])
            .advice(meanwhile)
            .advising_first(&renumber)
            .run(case, [Proposal { edits: Edits::Addition, ..route_command("add", &exception) }])
    }
}
