//! What the API knows of a pod's or a node's health. It comes before any advice about the network.

use itertools::Itertools as _;

use super::Case;
use crate::{
    model::{Container, Pod, Protocol, Readiness, ReadinessProbe, Topic},
    words::list,
};

/// In a sentence, if the node is not ready.
pub fn of_node(case: &Case, name: &str) -> Option<String> {
    match &case.cluster().node(name)?.readiness {
        Readiness::Ready => None,
        Readiness::NotReady(why) => Some(format!("Node {name} is not ready: {}.", why.trim_end_matches('.'))),
        Readiness::Silent => Some(format!("The kubelet on {name} has stopped reporting.")),
    }
}

/// What to do about a node that is not ready. An agent's answer shows that the machine is up.
pub fn node_advice(case: &Case, name: &str) -> String {
    if case.recording.host(name).is_some() {
        format!(
            "{name} is up, so look at its kubelet and container runtime: `systemctl status kubelet` and \
             `journalctl -u kubelet` there."
        )
    } else {
        format!(
            "Check that {name} is running and connected. If it is gone for good, delete its Node, so that \
             its pods are recreated elsewhere."
        )
    }
}

/// A sentence on why the pod may not serve, and the advice that goes with it.
pub fn of_pod(case: &Case, pod: &Pod) -> Option<(String, String)> {
    let name = &pod.name;
    if let Some((node, status)) = pod.node.as_ref().and_then(|node| Some((node, of_node(case, node)?))) {
        return Some((status, node_advice(case, node)));
    }
    let why = pod.unready.as_deref()?;
    Some(match &pod.last_exit {
        _ if pod.is_terminating() => (
            format!("Pod {name} is terminating."),
            "Its server has stopped while it still gets traffic. Call a ready pod, and give the workload a \
             preStop delay, so that a pod is taken out of its Services before it stops."
                .to_owned(),
        ),
        None if let Some(misdirected) = misdirected_probe(case, pod) => misdirected,
        Some(exit) => {
            (format!("Pod {name} has crashed ({why}): {exit}."), "Mend what makes it end.".to_owned())
        }
        None => {
            (format!("Pod {name} is not ready: {why}."), "Mend what keeps it from being ready.".to_owned())
        }
    })
}

fn containers<'a>(case: &Case<'a>, pod: &Pod) -> Option<&'a [Container]> {
    Some(&case.recording.statement(&Topic::pod(pod))?.containers)
}

/// A running container's readiness probe calls a port on which nothing listens.
fn misdirected_probe(case: &Case, pod: &Pod) -> Option<(String, String)> {
    let address = *pod.addresses.first()?;
    let owner = case.recording.owner(address)?;
    let listeners = case.recording.listeners(owner.name, owner.netns.id)?.iter();
    let reachable = listeners.filter(|each| each.takes(Protocol::Tcp, (address, each.address.port()).into()));
    let open = reachable.map(|each| each.address.port()).collect_vec();
    let mut unready =
        containers(case, pod)?.iter().filter(|each| each.running_since.is_some() && !each.is_ready);
    let port = unready.find_map(|each| match each.readiness_probe? {
        ReadinessProbe::Port(port) => (!open.contains(&port)).then_some(port),
        ReadinessProbe::Other => None,
    })?;
    let probe = format!("The readiness probe of pod {} calls port {port}", pod.name);
    Some(if open.is_empty() {
        (
            format!("{probe}, and the pod listens on no port that others can reach."),
            format!("Get its server listening on port {port}."),
        )
    } else {
        (
            format!("{probe}, on which nothing listens. The pod listens on {}.", list(&open)),
            format!("Point the probe at the server's port, or get the server listening on port {port}."),
        )
    })
}

/// Why a pod gets traffic while nothing listens on this port, and what ends that, in sentences.
pub fn readiness_advice(case: &Case, pod: Option<&Pod>, port: u16) -> String {
    let Some(containers) = pod.and_then(|pod| containers(case, pod)) else {
        return format!("A readiness probe on port {port} would keep traffic from it while it is down.");
    };
    let mut probes = containers.iter().filter_map(|each| each.readiness_probe).peekable();
    if probes.peek().is_none() {
        let started = containers.iter().filter_map(|each| each.running_since.as_ref()).max();
        let since = started.map_or(String::new(), |time| format!(", as it has since {time}"));
        format!(
            "It has no readiness probe, so it counts as ready before it listens{since}. Give it one on port {port}."
        )
    } else if probes.contains(&ReadinessProbe::Port(port)) {
        "Its readiness probe tests that port, and will take it out of its Services.".to_owned()
    } else {
        format!("Its readiness probe passes all the same. Make it test port {port}.")
    }
}
