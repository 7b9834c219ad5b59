//! The next hop does not answer ARP or ND: the host is gone, or was never there.

use std::net::IpAddr;

use super::{Case, Cause, Explanation, Hypothesis, bpf_drop};
use crate::{
    diagnose::{devices, routing},
    journey::{HopKind, Journey},
    model::LinkRole,
    words::quote,
};

/// The next hop and device, if the packet was given up waiting for it, or is waiting still.
pub fn failed_to_resolve<'a>(case: &Case<'a>, journey: &Journey) -> Option<(IpAddr, &'a str)> {
    let end = journey.end();
    let (next, device) = routing::next_hop(case, end)?;
    let has_failed = match journey.drop() {
        Some((_, drop_info)) => {
            drop_info.for_want_of_a_neighbour()
                || journey.hops.iter().any(|hop| hop.kind == HopKind::NeighbourFailed)
        }
        None => {
            !journey.leaves_host(end)
                && case.network(end)?.neighbour(next, device).is_some_and(|entry| entry.mac.is_none())
        }
    };
    has_failed.then_some((next, device))
}

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let node = journey.end().node;
    // A pod that is not ready may well be gone. The fault is with the unseen rule that sends packets there.
    let is_unready =
        case.cluster().pod_with(journey.destination().ip()).is_some_and(|pod| pod.unready.is_some());
    if is_unready && journey.probe.aim.is_frontend() && journey.dnat().is_none() {
        return None;
    }
    let Some((next, device)) = failed_to_resolve(case, journey) else {
        return vanished_pod(case, journey).or_else(|| wrong_static_entry(case, journey))?.found();
    };
    let protocol = if next.is_ipv6() { "neighbour discovery" } else { "ARP" };
    let what = format!(
        "{next}{} does not answer {protocol} on {device}{}.",
        case.whose(next),
        case.inside(journey.end())
    );
    // With no API to compare with, a rule that points at a vanished host is the thing to doubt.
    let is_doubtful = journey.dnat().is_some()
        && journey.destination().ip() == next
        && case.service().is_none_or(|service| service.from_rules);
    let hypothesis = if let Some(owner) = case.recording.owner(next) {
        let programs = programs_between(case, journey, next, device);
        // Their own drops would have gone unseen too.
        if !programs.is_empty() && !case.recording.saw_everything(node) {
            return None;
        }
        Hypothesis::on(node, Cause::NeighbourUnreachable, what)
            .advice(format!("That address is in use on {}, so something between the two stops {protocol}. Look for a filter or a program on their devices, and check that they are on one network.", owner.name))
            .yielding_to(programs)
    } else if is_doubtful {
        let what = format!(
            "{what} A DNAT rule sends {} there, so stale Service rules are the likely reason: the endpoint has moved, and kube-proxy has not heard.",
            journey.probe.to
        );
        Hypothesis::on(node, Cause::NeighbourUnreachable, what).advice(format!(
            "If {next} is gone for good, check that kube-proxy's kubeconfig names a running API server, and restart kube-proxy. Otherwise bring that host back."
        ))
    } else if case.pod_name(next).is_some() {
        Hypothesis::on(node, Cause::NeighbourUnreachable, what).advice(DELETE_POD)
    } else {
        Hypothesis::on(node, Cause::NeighbourUnreachable, what).advice(format!("Check that {next} is running and on the same network as {device}. If it is gone for good, remove the endpoint or route that points at it."))
    };
    hypothesis
        .key(next.to_string())
        .evidence(case.translation(journey))
        .evidence([case.ending(journey)])
        .observed_if(journey.drop().is_some())
        .found()
}

/// A program that drops every packet drops ARP too.
fn programs_between(case: &Case, journey: &Journey, next: IpAddr, device: &str) -> Vec<Hypothesis> {
    let end = journey.end();
    let asking = case.recording.host(end.node).and_then(|host| {
        let netns = host.netns(end.netns)?;
        let own = (end.node, netns, netns.link(device)?);
        Some(if journey.is_in_host_netns(end) { vec![own] } else { devices::of_pod(end.node, host, netns) })
    });
    let crossed = asking.into_iter().flatten().chain(devices::answering(case, next));
    crossed.flat_map(|device| bpf_drop::suspects(case, journey, device)).collect()
}

const DELETE_POD: &str = "The API lists a pod whose network is gone. Check the kubelet and the container runtime there, and delete the pod so that it is made again.";

/// While its old MAC is cached, or where pods are routed, no ARP fails for a pod that is gone.
pub fn vanished_pod(case: &Case, journey: &Journey) -> Option<Hypothesis> {
    let to = journey.destination().ip();
    let pod = case.cluster().pod_with(to).filter(|_| case.recording.owners(to).next().is_none())?;
    let node = pod.node.as_deref().filter(|node| {
        journey.end().is_plain_request() && journey.hops.iter().any(|hop| hop.node == *node)
    })?;
    let host_netns = &case.recording.host(node)?.host_netns();
    // A sandbox that is a virtual machine, or a pod whose namespace we cannot see, proves nothing.
    let sees_all_pods = host_netns.links_as(LinkRole::PodPort).all(|port| port.peer.is_some())
        && host_netns.links_as(LinkRole::PodPort).next().is_some();
    sees_all_pods.then(|| {
        Hypothesis::on(
            node,
            Cause::NeighbourUnreachable,
            format!("nothing has the address {to} of pod {}, so nothing answers for it.", pod.name),
        )
        .key(to.to_string())
        .evidence([case.ending(journey)])
        .inferred()
        .advice(DELETE_POD)
    })
}

/// Only a permanent entry is doubted: in a cloud, a router answers ARP for every address.
fn wrong_static_entry(case: &Case, journey: &Journey) -> Option<Hypothesis> {
    let departure = journey.failing_leg().rfind(|hop| journey.is_departure(hop))?;
    let (next, device) = routing::next_hop(case, departure)?;
    let believed =
        case.network(departure)?.neighbour(next, device).filter(|entry| entry.permanent)?.mac.as_ref()?;
    let owner = case.recording.owner(next)?;
    let was_taken = journey.end().node == owner.name
        && !journey.drop().is_some_and(|(_, drop_info)| drop_info.as_meant_for_another_host());
    let actual =
        owner.netns.link_with(next)?.mac.as_ref().filter(|actual| *actual != believed && !was_taken)?;
    let what = format!(
        "a permanent neighbour entry gives {next} ({}) the MAC {believed} on {device}, but its MAC is {actual}.",
        owner.name
    );
    let hypothesis = Hypothesis::on(departure.node, Cause::NeighbourUnreachable, what)
        .evidence([case.ending(journey)])
        .inferred();
    Some(hypothesis.advice("Remove the entry:").run([format!("ip neigh del {next} dev {}", quote(device))]))
}
