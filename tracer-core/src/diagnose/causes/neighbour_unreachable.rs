//! The next hop does not answer ARP or ND: the host is gone, or was never there.

use std::net::IpAddr;

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::proposal::{Edits, Proposal},
    case::status,
    case::{devices::Device, neighbours, routing},
    dataplane::{NodeView, Problem},
    journey::{Journey, needs::Need},
    model::Pod,
    words::quote,
};

/// While a neighbour's old MAC is cached, its packets leave, and end anywhere.
pub const RULE: CauseRule = CauseRule::new(Of(Cause::NeighbourUnreachable), Endings::ANY, |case, journey| {
    Some(detect(case, journey)?.describe(case, journey).into())
})
.needs(&[Need::Networks]);

enum Unreachable<'a> {
    NoAnswer {
        next: IpAddr,
        device: &'a str,
        holder: Holder<'a>,
    },
    /// While its old MAC is cached, or where pods are routed, no ARP fails for a pod that is gone.
    VanishedPod {
        pod: &'a Pod,
        node: &'a str,
    },
    WrongStaticEntry {
        node: &'a str,
        next: IpAddr,
        device: &'a str,
        owner: &'a str,
        believed: &'a str,
        actual: &'a str,
    },
}

/// What is known of the address that does not answer.
#[derive(Clone, Copy)]
enum Holder<'a> {
    TracedHost(&'a str),
    /// A node's rules use it as a backend, and there is no API to say whether they should.
    UnconfirmedBackend,
    ListedPod,
    UntracedNode(&'a str),
    Unknown,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Unreachable<'a>> {
    // A pod that is not ready may well be gone. The fault is with the unseen rule that sends packets there.
    let is_unready =
        case.cluster().pod_with(journey.destination().ip()).is_some_and(|pod| pod.unready.is_some());
    if is_unready && journey.probe.aim.is_frontend() && journey.dnat().is_none() {
        return None;
    }
    let Some((next, device)) = neighbours::failed_to_resolve(case, journey) else {
        let vanished =
            neighbours::vanished_pod(case, journey).map(|(pod, node)| Unreachable::VanishedPod { pod, node });
        return vanished.or_else(|| wrong_static_entry(case, journey));
    };
    let is_backend = journey.dnat().is_some() && journey.destination().ip() == next;
    let holder = match case.recording.owner(next) {
        Some(_) if may_hide_a_drop(case, journey, next, device) => return None,
        Some(owner) => Holder::TracedHost(owner.name),
        None if let Some(node) = case.cluster().nodes_with(next).next() => Holder::UntracedNode(&node.name),
        None if is_backend && case.service().is_none_or(|service| service.from_rules) => {
            Holder::UnconfirmedBackend
        }
        None if case.pod_name(next).is_some() => Holder::ListedPod,
        None => Holder::Unknown,
    };
    Some(Unreachable::NoAnswer { next, device, holder })
}

/// Whether programs lie in between, whose drops of other packets would have gone unseen too.
fn may_hide_a_drop<'a>(case: &Case<'a>, journey: &Journey<'a>, next: IpAddr, device: &str) -> bool {
    let has_programs = |(node, netns, link): Device| {
        case.recording.device_hooks(node, netns.id, &link.name).is_some_and(|hooks| {
            [(true, false), (false, false), (false, true)]
                .into_iter()
                .any(|(is_xdp, egress)| !hooks.sole_filters(is_xdp, egress).is_empty())
        })
    };
    !case.recording.saw_everything(journey.end().node)
        && neighbours::devices_between(case, journey, next, device).into_iter().any(has_programs)
}

/// Only a permanent entry is checked: in a cloud, a router answers ARP for every address.
fn wrong_static_entry<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Unreachable<'a>> {
    let departure = journey.failing_leg().rfind(|hop| journey.is_departure(hop))?;
    let (next, device) = routing::next_hop(journey, departure)?;
    let believed =
        case.network(departure)?.neighbour(next, device).filter(|entry| entry.permanent)?.mac.as_ref()?;
    let owner = case.recording.owner(next)?;
    let was_taken = journey.end().node == owner.name
        && !journey.drop().is_some_and(|(_, drop_info)| drop_info.as_meant_for_another_host());
    let actual =
        owner.netns.link_with(next)?.mac.as_ref().filter(|actual| *actual != believed && !was_taken)?;
    Some(Unreachable::WrongStaticEntry {
        node: departure.node,
        next,
        device,
        owner: owner.name,
        believed,
        actual,
    })
}

const DELETE_POD: &str = "The API lists a pod whose network is gone. Check the kubelet and the container \
                          runtime there, and delete the pod so that it is recreated.";

impl Unreachable<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let hypothesis = match *self {
            Self::NoAnswer { next, device, holder } => no_answer(case, journey, next, device, holder)
                .key(next)
                .evidence(case.translation(journey))
                .observed_if(journey.drop().is_some()),
            Self::VanishedPod { pod, node } => {
                let to = journey.destination().ip();
                let what =
                    format!("nothing has the address {to} of pod {}, so nothing answers for it.", pod.name);
                of_vanished_pod(case, to, &what, |what| {
                    Hypothesis::on(node, Cause::NeighbourUnreachable, what)
                })
                .key(to)
                .inferred()
            }
            Self::WrongStaticEntry { node, next, device, owner, believed, actual } => {
                let what = format!(
                    "a permanent neighbour entry gives {next} ({owner}) the MAC {believed} on {device}, but \
                     its MAC is {actual}."
                );
                Hypothesis::on(node, Cause::NeighbourUnreachable, what)
                    .key((next, device, believed, actual))
                    .inferred()
                    .advice("Remove the entry:")
                    .run(
                        case,
                        [Proposal::repair(
                            Edits::Device(device.to_owned()),
                            format!("ip neigh del {next} dev {}", quote(device)),
                        )],
                    )
                    .or_by_a_restart(case)
            }
        };
        hypothesis.evidence([case.describe_end(journey)])
    }
}

fn of_vanished_pod(
    case: &Case,
    address: IpAddr,
    what: &str,
    fault: impl Fn(String) -> Hypothesis,
) -> Hypothesis {
    match case.cluster().pod_with(address).and_then(|pod| status::of_pod(case, pod)) {
        Some((state, advice)) => fault(format!("{what} {state}")).advice(advice),
        None => fault(what.to_owned()).advice(DELETE_POD),
    }
}

fn no_answer(case: &Case, journey: &Journey, next: IpAddr, device: &str, holder: Holder) -> Hypothesis {
    let node = NodeView::at_end_of(journey);
    let protocol = if next.is_ipv6() { "neighbour discovery" } else { "ARP" };
    let what = format!(
        "{next}{} does not answer {protocol} on {device}{}.",
        case.whose(next),
        case.inside(journey.end())
    );
    let fault = |what: String| Hypothesis::on(node.name, Cause::NeighbourUnreachable, what);
    match holder {
        Holder::TracedHost(owner) if owner == node.name && shares_uplink(case, journey, next) => fault(what)
            .advice(
                "A pod on a macvlan or ipvlan and its own node cannot reach each other through the parent \
                 device. Call it from elsewhere, or give the node such a device of its own.",
            ),
        Holder::TracedHost(owner) if case.is_secondary(next) => fault(what).advice(format!(
            "That is a further interface of a pod on {owner}, which on a macvlan has a MAC of its own. A \
             hypervisor's or a cloud's switch carries only the node's, unless its port allows others \
             (promiscuous mode, forged transmits). Allow them, or use ipvlan."
        )),
        Holder::TracedHost(owner) => fault(what).advice(format!(
            "That address is in use on {owner}, so something between the two stops {protocol}. Look for a \
             filter or a program on their devices, and check that they are on one network."
        )),
        Holder::UnconfirmedBackend => fault(format!(
            "{what} A DNAT rule sends {} there, so stale Service rules are the likely reason: the endpoint \
             has moved, and {} has not updated its rules.",
            journey.probe.to,
            node.service_proxy()
        ))
        .remedy(case, node.remedy(case, &Problem::SilentBackend(next))),
        Holder::ListedPod => of_vanished_pod(case, next, &what, fault),
        Holder::UntracedNode(name) => {
            let known = status::of_node(case, name).unwrap_or_else(|| {
                "The API still calls it ready, but takes about a minute to notice a dead node.".to_owned()
            });
            fault(format!("{what} Node {name} is down or cut off. {known}"))
                .advice(status::node_advice(case, name))
        }
        Holder::Unknown if let Some(hypothesis) = proxy_arp(case, journey, next, &what) => hypothesis,
        Holder::Unknown => fault(what).advice(format!(
            "Check that {next} is running and on the same network as {device}. If it is gone for good, \
             remove the endpoint or route that points at it."
        )),
    }
}

/// A routed pod's gateway is an address that nothing has, and for which its node answers.
fn proxy_arp(case: &Case, journey: &Journey, gateway: IpAddr, what: &str) -> Option<Hypothesis> {
    let (node, netns) = (journey.end().node, journey.end().netns);
    let port = case
        .recording
        .host(node)?
        .port_of(netns)
        .filter(|port| port.bridge_port.is_none() && gateway.is_ipv4())?;
    let network = case.recording.host_network(node)?;
    let setting = |device: &str| format!("net/ipv4/conf/{device}/proxy_arp");
    let fault = |why: &str| {
        Hypothesis::on(
            node,
            Cause::NeighbourUnreachable,
            format!("{what} The node should answer for it by proxy ARP, {why}."),
        )
    };
    if network.setting(&setting(&port.name))?.max(network.setting(&setting("all"))?) == 0 {
        let hypothesis = fault(&format!("which is off on {}", port.name))
            .advice("Turn it on, and find what has reset it, such as a network manager:");
        let command =
            Proposal { edits: Edits::Device(port.name.clone()), ..routing::sysctl(&setting(&port.name), 1) };
        return Some(hypothesis.run(case, [command]).or_by_a_restart(case));
    }
    network.lookup(None, gateway).usable().is_none().then(|| {
        let default = routing::expected_default(case, node, false)
            .map(|route| routing::route_command("replace", &route));
        fault("and does so only for an address that it has a route to")
            .advice(format!("Give {node} a default route, or any route that covers {gateway}."))
            .run(case, default)
    })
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
