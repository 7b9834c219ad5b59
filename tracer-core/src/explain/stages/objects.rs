//! A target that the API does not have, or that does not run.

use crate::{
    case::{Case, status},
    explain::Words,
    model::{Pod, Protocol, Service},
    words::list,
};

pub fn no_service(service: &Service) -> Words {
    Words::new(format!(
        "Service {} does not exist, and {} refers to it.",
        service.full_name(),
        service.missed_by[0]
    ))
    .evidence([format!("the API has no such Service, and these name it: {}", list(&service.missed_by))])
    .advice("Create that Service again. If it is gone for good, remove or correct what refers to it.")
}

pub fn no_port(service: &Service, protocol: Protocol, port: u16) -> Words {
    let behind = service.ports.iter().find(|own| {
        own.protocol == protocol && own.endpoints.iter().any(|endpoint| endpoint.address.port() == port)
    });
    let advice = match (behind, &service.ports[..]) {
        (Some(own), _) => format!("{port} is the port of its pods. Have the client call port {}.", own.port),
        (None, [only]) => format!("Have the client call port {only}, or add this port to the Service."),
        _ => "Have the client call one of those, or add this port to the Service.".to_owned(),
    };
    let what = format!(
        "Service {} has no {}, so nothing takes these calls. It has {}.",
        service.full_name(),
        protocol.with_port(port),
        list(&service.ports)
    );
    let address = format!("the called address is its ClusterIP: {}", list(&service.cluster_ips));
    Words::new(what).evidence([address]).advice(advice)
}

pub fn not_running(case: &Case, pod: &Pod) -> Words {
    let (state, advice) = status::of_pod(case, pod).unwrap_or_default();
    let place = pod.node.as_ref().map_or("no node".to_owned(), |node| format!("node {node}"));
    Words::new(format!("Pod {} has no address. {state}", pod.full_name()).trim_end())
        .evidence([format!("the API lists it on {place}, with no address")])
        .advice(if advice.is_empty() { "Wait until it has started." } else { &advice })
}
