//! A device that the packet needed next is down. Its routes and neighbours went with it, so what
//! the packet meets is a missing route or an unanswered ARP.

use ipnet::IpNet;

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::proposal::{Edits, Proposal},
    case::{
        devices::{self, Device},
        routing,
    },
    journey::{Journey, needs::Need},
    model::{Link, LinkRole, Route},
    words::quote,
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::LinkDown), Endings::ANY, |case, journey| {
    Some(detect(case, journey)?.describe(case, journey).into())
})
.needs(&[Need::Networks]);

struct LinkDown<'a> {
    device: Device<'a>,
    state: State,
}

enum State {
    NoCarrier,
    DownInPod,
    Down { lost_routes: Vec<Route> },
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<LinkDown<'a>> {
    let needed = needed_next(case, journey)?;
    let lacks_carrier = |(_, _, link): &&Device| link.role == LinkRole::Uplink && !link.carrier;
    let &(node, netns, link) =
        needed.iter().find(|(.., link)| !link.up).or_else(|| needed.iter().find(lacks_carrier))?;
    let state = if link.up {
        State::NoCarrier
    } else if netns.id == case.recording.host(node)?.netns.id {
        State::Down { lost_routes: lost_routes(case, node, link) }
    } else {
        State::DownInPod
    };
    Some(LinkDown { device: (node, netns, link), state })
}

fn lost_routes(case: &Case, node: &str, link: &Link) -> Vec<Route> {
    let families = link.addresses.iter().map(|own| own.addr().is_ipv6());
    let has_no_default = |ipv6: &bool| {
        case.recording.host_network(node).is_some_and(|network| {
            !network.routes.iter().any(|route| route.is_default() && route.prefix.addr().is_ipv6() == *ipv6)
        })
    };
    let defaults =
        families.filter(has_no_default).filter_map(|ipv6| routing::expected_default(case, node, ipv6));
    // The kernel brings back the routes to the device's own subnets.
    let lost = (routing::missing_routes(case, node).into_iter().chain(defaults)).filter(|route| {
        route.device.as_ref() == Some(&link.name)
            && !link.addresses.iter().any(|own| own.trunc() == route.prefix)
    });
    lost.collect()
}

/// The devices between where the packet ended and where it would next have been seen.
fn needed_next<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Vec<Device<'a>>> {
    let end = journey.end();
    let (node, host) = (end.node, case.recording.host(end.node)?);
    let (to, wire_to) = (end.packet.flow.destination.ip(), end.packet.outer().destination.ip());
    let in_host_netns = |link| (node, &host.netns, link);
    if !journey.is_in_host_netns(end) {
        let own = devices::of_pod(node, host, host.netns(end.netns)?);
        let theirs = routing::next_hop(journey, end).map(|(next, _)| devices::answering(case, next));
        return Some([own, theirs.unwrap_or_default()].concat());
    }
    let bridge = journey.link(end).and_then(|link| host.netns.link(&link.bridge_port.as_ref()?.bridge));
    let mut devices: Vec<Device> = bridge.into_iter().map(in_host_netns).collect();
    if let Some(tunnel) = end.packet.tunnel.filter(|_| host.netns.has(wire_to)) {
        devices.extend(host.netns.links.iter().filter(|link| link.unwraps(&tunnel)).map(in_host_netns));
    } else if let Some(hop) = journey.ended_in_wireguard() {
        let far = case.recording.owner(to)?;
        devices.push((far.name, &far.host.netns, far.host.netns.link(hop.device?)?));
    } else if let Some(pod) = host.pod_with(to) {
        devices.extend(devices::of_pod(node, host, pod));
    } else {
        let expected = routing::expected_route(case, node, to).filter(|_| end.packet.tunnel.is_none());
        devices.extend(
            expected.as_ref().and_then(|route| host.netns.link(route.device.as_ref()?)).map(in_host_netns),
        );
        // The uplink on whose network the next hop is, and the device there that has its address.
        let next = routing::next_hop(journey, end)
            .map(|(next, _)| next)
            .or(expected.as_ref().and_then(|route| route.gateway))
            .unwrap_or(wire_to);
        let taken = routing::route_taken(journey, end);
        // A subnet draws the packet only where no closer route would, and no route to a pod should.
        let would_draw = |own: &IpNet| {
            own.contains(&wire_to)
                && expected.is_none()
                && taken.is_none_or(|route| route.prefix.prefix_len() < own.prefix_len())
        };
        let is_toward = |link: &&Link| {
            let is_taken = taken.is_none_or(|route| route.device.as_ref() == Some(&link.name));
            link.addresses.iter().any(|own| (is_taken && own.contains(&next)) || would_draw(own))
        };
        let uplinks = || host.netns.links_as(LinkRole::Uplink).filter(|link| !link.addresses.is_empty());
        let are_all_down = uplinks().all(|link| !link.carrier);
        devices.extend(uplinks().filter(|link| are_all_down || is_toward(link)).map(in_host_netns));
        devices.extend(devices::answering(case, next));
    }
    Some(devices)
}

impl LinkDown<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let (node, netns, link) = self.device;
        let (name, pod) = (&link.name, case.pod_at(node, link.peer.unwrap_or(netns.id)));
        let place = pod.as_ref().map_or(String::new(), |pod| format!(" ({pod})"));
        let state = if link.up { "has no carrier" } else { "is down" };
        let hypothesis = Hypothesis::on(node, Cause::LinkDown, format!("the device {name}{place} {state}."))
            .key((name, pod, link.up))
            .evidence([case.describe_end(journey)])
            .inferred();
        match &self.state {
            State::NoCarrier => {
                hypothesis.advice("Check its cable, its switch port, or the hypervisor's side of it.")
            }
            State::DownInPod => hypothesis.advice(
                "Recreate the pod. Setting the device up does not bring back the routes that it had.",
            ),
            State::Down { lost_routes } => {
                let also =
                    if lost_routes.is_empty() { "" } else { ", and put back the routes that went with it" };
                hypothesis
                    .advice(format!(
                        "Set it up{also}. Then find what took it down, such as NetworkManager managing the \
                         CNI's devices."
                    ))
                    .run(
                        case,
                        [Proposal::repair(
                            Edits::Device(name.clone()),
                            format!("ip link set dev {} up", quote(name)),
                        )],
                    )
                    .run(case, lost_routes.iter().flat_map(|route| routing::restore(case, node, route)))
                    .or_by_a_restart(case)
            }
        }
    }
}
