//! Calls that the Service proxy turns away because the API asks it to.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use crate::{
    case::{Case, proposal::Opens},
    dataplane::NodeView,
    diagnose::translate::local_policy::{self, NoLocalPod},
    explain::Words,
    journey::Journey,
    model::{Aim, Service},
    words::{list, quote},
};

pub fn no_local_pod(case: &Case, journey: &Journey, no_pod: &NoLocalPod) -> Words {
    let &NoLocalPod { service, node, field, .. } = no_pod;
    let name = service.full_name();
    let answering = if no_pod.answering.is_empty() {
        "none of the traced nodes".to_owned()
    } else {
        list(&no_pod.answering)
    };
    let only_some = format!(
        "Service {name} has {field}: Local, so only the nodes that run one of its pods answer: {answering}."
    );
    let to_cluster = case
        .replacement(&service.namespace, "service", &service.name, &format!("/spec/{field}"), "Cluster")
        .opening(Opens::new(format!("Service {name}"), "its clients on every node"));
    match no_pod.reason {
        local_policy::Reason::OwnPodUnready(endpoint) => {
            Words::on(node, format!("Service {name} has {field}: Local, and its pod there is not ready, so that node's clients get no answer."))
                .evidence([format!("{} is not ready", case.named(endpoint.address))])
                .advice("Fix what keeps that pod from being ready; the network is not at fault.")
        }
        local_policy::Reason::EndpointWithoutNode(endpoint) => {
            Words::new(format!("Service {name} has {field}: Local, and its endpoints have no nodeName, so no node finds a local endpoint."))
                .evidence([format!("the EndpointSlice lists {} without a node", case.named(endpoint.address))])
                .advice(
                    "Have whatever writes the EndpointSlice fill in nodeName. Or let every node forward, though the pods \
                     then no longer see their clients' addresses:",
                )
                .run(case, [to_cluster])
        }
        local_policy::Reason::PodTakenForOutsider => {
            let what = format!(
                "the Service proxy treats its pods as outside clients, and drops their calls to {} since Service {name} \
                 has {field}: Local. Pods are meant to be exempt.",
                journey.probe.to
            );
            Words::on(node, what).advice(
                "Tell kube-proxy how to know its pods: clusterCIDR, or a detectLocalMode that fits the CNI. Until then, \
                 have pods call the Service by its name.",
            )
        }
        local_policy::Reason::AskedAbout => {
            let cost = match journey.probe.aim {
                Aim::ClusterIp => "traffic then crosses nodes",
                _ => "the pods then no longer see their clients' addresses",
            };
            Words::new(only_some)
                .evidence([format!("{node} runs none of its pods")])
                .advice(format!("Send clients to those nodes, or run a pod on every node. Or let every node forward, though {cost}:"))
                .run(case, [to_cluster])
        }
        local_policy::Reason::Intended if journey.probe.aim != Aim::ClusterIp => {
            let nodes = case.cluster().nodes.iter().map(|node| node.name.as_str()).filter(|name| !no_pod.answering.contains(name));
            let failing = list(nodes.chain([node]));
            Words::note(
                "no-local-endpoints",
                format!("{only_some} Outside clients fail on {failing}. That is by design; with {field}: Cluster every node forwards."),
            )
        }
        local_policy::Reason::Intended => Words::note("no-local-endpoints", format!("{only_some} That is by design.")),
    }
}

pub fn source_ranges(case: &Case, journey: &Journey, service: &Service, client: IpAddr) -> Words {
    let name = service.full_name();
    let what = format!(
        "Service {name} admits only {} to its load balancer's address, through loadBalancerSourceRanges.",
        list(&service.source_ranges)
    );
    if !journey.probe.source.requested {
        return Words::note("source-ranges", format!("{what} That is by design."));
    }
    let ranges: Vec<IpNet> = service.source_ranges.iter().copied().chain([client.into()]).collect();
    let patch = case
        .replacement(&service.namespace, "service", &service.name, "/spec/loadBalancerSourceRanges", ranges)
        .opening(Opens::new(
            format!("the load balancer of Service {name}"),
            format!("{client}{}", case.whose(client)),
        ));
    Words::new(what).advice(format!("If {client} should get in, add it:")).run(case, [patch])
}

pub fn no_such_port(journey: &Journey) -> Words {
    let node = NodeView::at_end_of(journey);
    let to = journey.probe.to;
    Words::new(format!(
        "No Service has {} {to}, so {} turns its packets away.",
        journey.probe.protocol,
        node.service_proxy()
    ))
    .evidence(node.rule.map(|rule| rule.to_string()))
    .advice(format!(
        "Call the Service's port, and not its targetPort. `nettrace svc {}` finds the Service.",
        to.ip()
    ))
}

pub fn loopback_node_port(case: &Case, journey: &Journey, node: &str) -> Words {
    let to = journey.probe.to;
    let address = case.cluster().node(node).and_then(|node| node.addresses.first());
    let example = address.map_or(String::new(), |&address| {
        format!(", as in `nettrace addr {}`", quote(&SocketAddr::new(address, to.port()).to_string()))
    });
    let what = format!(
        "NodePort {} is not served on loopback, so nothing answers on {to}. Only kube-proxy's iptables mode \
         serves it there, over IPv4, and only with localhostNodePorts.",
        to.port()
    );
    Words::on(node, what).advice(format!("Use the node's address{example}."))
}
