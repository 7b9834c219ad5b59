//! No socket was there to take the packet. The hints say what is there instead.

use std::net::{IpAddr, SocketAddr};

use itertools::Itertools as _;

use crate::{
    case::{Case, status},
    explain::Words,
    journey::Journey,
    model::{Aim, DNS_PORT, Link, Listener, Pod},
    policy::question::lasting_labels,
    words::list,
};

/// The sockets of the namespace that the packet got to, as they bear on its address.
struct Sockets<'a> {
    /// All of that protocol in the namespace.
    listeners: Vec<&'a Listener>,
    /// One that has the port, on another address.
    same_port: Option<&'a Listener>,
    /// One that has the address and port, in the other protocol.
    other_protocol: Option<&'a Listener>,
    is_unmapped_host_port: bool,
}

pub fn describe(case: &Case, journey: &Journey, all: &[Listener]) -> Words {
    let to = journey.destination();
    let protocol = journey.probe.protocol;
    let listeners = all.iter().filter(|each| each.protocol == protocol).collect_vec();
    let sockets = Sockets {
        same_port: listeners.iter().copied().find(|each| each.address.port() == to.port()),
        other_protocol: all.iter().find(|each| each.protocol != protocol && each.takes(each.protocol, to)),
        is_unmapped_host_port: journey.probe.aim == Aim::HostPort && journey.dnat().is_none(),
        listeners,
    };
    sockets.describe(case, journey)
}

impl Sockets<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Words {
        let (hop, to, protocol) = (journey.last_of_request(), journey.destination(), journey.probe.protocol);
        let (listeners, same_port) = (&self.listeners, self.same_port);
        let reachable = listeners.iter().copied().filter(|each| each.covers(to)).collect_vec();
        let shown = listeners.iter().sorted_by_key(|each| {
            let is_same_process =
                same_port.is_some_and(|near| near.process.is_some() && near.process == each.process);
            (each.address.port() != to.port(), !is_same_process, !each.covers(to))
        });
        let sockets = match shown.map(|each| described(each)).collect_vec() {
            sockets if sockets.is_empty() => format!("no {protocol} socket listens there at all"),
            sockets => format!("{protocol} sockets that do listen there: {}", list(sockets)),
        };

        let nothing = format!("nothing{} listens on {protocol} {to}", case.inside(hop));
        let fault = |more: &str| Words::on(hop.node, format!("{nothing}. {more}").trim_end());
        let pod = case.cluster().pod_with(to.ip());
        let words = match same_port {
            _ if self.is_unmapped_host_port => {
                Words::on(hop.node, format!("{nothing}, and no rule maps that hostPort to the pod.")).advice(
                    "Recreate the pod: the portmap plugin writes its rules only when a pod starts, and a \
                 firewall's reload wipes them. If they do not come back, add that plugin to the CNI's \
                 configuration in /etc/cni/net.d.",
                )
            }
            Some(near) => {
                let bound = if near.address.ip().is_loopback() {
                    "to loopback"
                } else if near.address.is_ipv6() == to.is_ipv6() {
                    "to another address"
                } else {
                    "to the other IP version"
                };
                let what = format!("{nothing}. That port is bound only {bound}: {}.", described(near));
                Words::on(hop.node, what).advice(rebind(near, &reachable, to))
            }
            None if let Some(other) = self.other_protocol => wrong_protocol(
                case,
                journey,
                other,
                fault(&format!("That port takes only {}: {}.", other.protocol, described(other))),
            ),
            None if let Aim::Kubelet(node) = &journey.probe.aim => fault(&format!(
                "The kubelet is not running. {}",
                status::of_node(case, node).unwrap_or_default()
            ))
            .advice(status::node_advice(case, node)),
            None if let Some((state, advice)) = pod.and_then(|pod| status::of_pod(case, pod)) => {
                fault(&state).advice(advice)
            }
            None if let Some((pod, exit)) =
                pod.and_then(|pod| Some((pod, pod.last_exit.as_ref()?))).filter(|_| listeners.is_empty()) =>
            {
                let readiness = status::readiness_advice(case, Some(pod), to.port());
                fault(&format!("Its {exit}.")).advice(format!("Mend what makes it end. {readiness}"))
            }
            None if let Some((unlike, advice)) =
                pod.and_then(|pod| unlike_its_siblings(case, journey, pod)) =>
            {
                fault(&unlike).advice(advice)
            }
            None => wrong_port(case, journey, &reachable, fault("")),
        };
        words.evidence([sockets])
    }
}

pub fn described(listener: &Listener) -> String {
    let process =
        listener.process.as_ref().map(|process| format!(" ({}, pid {})", process.name, process.pid));
    format!("{}{}", listener.address, process.unwrap_or_default())
}

/// A port kept on loopback is often kept there for a reason, so another of the same server comes first.
fn rebind(near: &Listener, reachable: &[&Listener], to: SocketAddr) -> String {
    let port = to.port();
    let others = reachable
        .iter()
        .filter(|each| near.process.is_some() && each.process == near.process)
        .map(|each| each.address.port());
    let others = others.map(|port| SocketAddr::new(to.ip(), port)).unique().collect_vec();
    let wildcard = if to.is_ipv6() { "[::]" } else { "0.0.0.0" };
    match (near.address.ip().is_loopback(), &others[..]) {
        (true, [_, ..]) => format!(
            "Point the client at {}, where the same process listens. Do not bind port {port} wider unless \
             it checks who connects: a port kept on loopback often has no authentication, and this would \
             expose it.",
            others.iter().join(" or ")
        ),
        (true, []) => format!(
            "Make the server listen on {wildcard}:{port}. This exposes that port to the network, so see \
             that it checks who connects."
        ),
        (false, _) if near.address.is_ipv6() != to.is_ipv6() => {
            format!(
                "Make the server listen on {wildcard}:{port} too, or leave this IP version out of the \
                 Service's ipFamilies."
            )
        }
        (false, _) => {
            format!("Point the client at {}, or make the server listen on {wildcard}:{port}.", near.address)
        }
    }
}

/// A sentence and advice, if another of the Service's pods answers on this port.
fn unlike_its_siblings(case: &Case, journey: &Journey, pod: &Pod) -> Option<(String, String)> {
    let ((service, port), to) =
        (case.port(journey).filter(|(service, _)| !service.selector.is_empty())?, journey.destination());
    let answered = case
        .journeys
        .iter()
        .filter(|each| each.outcome.is_success() && each.probe.service_port == Some(port.index));
    let sibling = answered
        .filter_map(|each| case.cluster().pod_with(each.destination().ip()))
        .find(|other| other.name != pod.name)?;
    let declares = |pod: &Pod| pod.ports.iter().any(|own| own.port == to.port());
    let (own, other) = (lasting_labels(pod), lasting_labels(sibling));
    let difference = if declares(sibling) && !declares(pod) {
        format!("does not declare port {}", to.port())
    } else if own != other {
        format!("has the labels {}", own.iter().map(|(key, value)| format!("{key}={value}")).join(","))
    } else {
        return Some((
            format!("Pod {} does, so the Service is right.", sibling.name),
            start_server(case, to),
        ));
    };
    Some((
        format!(
            "Unlike pod {}, which answers, it {difference}, so the selector of Service {} may match it by \
             mistake.",
            sibling.name, service.name
        ),
        format!(
            "If {} is another workload's, such as a Job's, give it other labels or narrow the selector. \
             Otherwise get its server running.",
            pod.name
        ),
    ))
}

fn start_server(case: &Case, to: SocketAddr) -> String {
    let readiness = status::readiness_advice(case, case.cluster().pod_with(to.ip()), to.port());
    format!("Get the server on port {} running in that pod. {readiness}", to.port())
}

fn wrong_protocol(case: &Case, journey: &Journey, listener: &Listener, words: Words) -> Words {
    let protocol = listener.protocol;
    let Some((service, port)) = case.port(journey).filter(|(service, _)| !service.from_rules) else {
        return words.advice(format!(
            "Call it over {protocol}, or make the server take {} too.",
            journey.probe.protocol
        ));
    };
    if service.ports.iter().any(|other| (other.protocol, other.port) == (protocol, port.port)) {
        return words.advice(format!(
            "The Service has this port in both protocols. Make the server take {} too.",
            port.protocol
        ));
    }
    // A named port is looked up with its protocol, which the pod would have to declare.
    let is_numbered = port.target.as_ref().is_some_and(|target| target.parse::<u16>().is_ok());
    let path = format!("/spec/ports/{}/protocol", port.index);
    words
        .advice(format!(
            "Set `protocol: {protocol}` on the Service's port{}. It is TCP unless it says otherwise.",
            if is_numbered { "" } else { " and on the container's" }
        ))
        .run(
            case,
            is_numbered.then(|| {
                case.replacement(&service.namespace, "service", &service.name, &path, protocol.to_string())
                    .repair()
            }),
        )
}

fn wrong_port(case: &Case, journey: &Journey, reachable: &[&Listener], words: Words) -> Words {
    let (hop, to) = (journey.last_of_request(), journey.destination());
    let ports = reachable.iter().map(|each| each.address.port()).unique().collect_vec();
    let service = case.port(journey).filter(|(service, _)| {
        !service.from_rules && !service.selector.is_empty() && !journey.is_in_host_netns(hop)
    });
    let Some((service, port)) = service.filter(|_| !ports.is_empty()) else {
        if case.service().is_some() && case.cluster().pod_with(to.ip()).is_some() && ports.is_empty() {
            return words.advice(start_server(case, to));
        }
        return words.advice(format!(
            "Start the server that belongs on port {}, or point the client at the port that it uses.",
            to.port()
        ));
    };
    // If another pod answers on this port, the Service is right and this pod's server is down.
    let answers_elsewhere = case
        .journeys
        .iter()
        .any(|each| each.outcome.is_success() && each.probe.service_port == Some(port.index));
    let declared = case
        .cluster()
        .pod_with(to.ip())
        .map_or(Vec::new(), |pod| pod.ports.iter().map(|port| port.port).collect());
    if answers_elsewhere || declared.contains(&to.port()) && ports.iter().all(|port| declared.contains(port))
    {
        return words.advice(start_server(case, to));
    }
    // Another listener may be a sidecar's or one for metrics, which would answer a probe and no client.
    let is_meshed = case.cluster().pod_with(to.ip()).is_some_and(|pod| pod.meshed);
    if declared.contains(&to.port()) || is_meshed {
        return words.advice(format!(
            "The Service sends to port {0}, and the pod listens on {1}. If one of those is the server's, \
             make it the targetPort. If not, the server on port {0} is not running.",
            to.port(),
            list(&ports)
        ));
    }
    let is_taken =
        |candidate: &&u16| service.endpoints().any(|endpoint| endpoint.address.port() == **candidate);
    let free = || ports.iter().filter(|port| !is_taken(port));
    let meant = free()
        .exactly_one()
        .ok()
        .or_else(|| free().filter(|port| declared.contains(port)).exactly_one().ok());
    let path = format!("/spec/ports/{}/targetPort", port.index);
    words
        .advice(format!(
            "The Service sends to port {}, and the pod listens on {}. Make its targetPort the server's port.",
            to.port(),
            list(&ports)
        ))
        .run(
            case,
            meant.map(|meant| {
                case.replacement(&service.namespace, "service", &service.name, &path, meant).repair()
            }),
        )
}

pub fn dns_cache(case: &Case, address: IpAddr, node: &str, device: &Link) -> Words {
    let pod = case.cluster().dns_pod_on(node);
    let what = format!(
        "the node-local DNS cache is not running. Nothing listens on {address}:{DNS_PORT}, and the node \
         keeps that address on {}, so it refuses the queries itself.",
        device.name
    );
    let advice = match pod {
        Some(pod) => format!("Get the cache's pod {} running again.", pod.name),
        None => "Get the cache's pod running on that node again. If the cache is gone for good, delete that \
                 device and its NOTRACK rules, and point the kubelet's clusterDNS at the cluster's DNS."
            .to_owned(),
    };
    let state = pod.and_then(|pod| Some(format!("pod {} is not ready: {}", pod.name, pod.unready.as_ref()?)));
    Words::on(node, what).evidence(state).advice(advice)
}
