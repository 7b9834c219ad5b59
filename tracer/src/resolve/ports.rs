//! Narrows a Service or a pod to the port that the user named.

use std::net::SocketAddr;

use anyhow::{Context as _, Result, bail, ensure};
use nettrace_core::{
    model::{Pod, PodPort, Protocol, Service, ServicePort},
    target::Port,
    words::{list, quote},
};

pub fn of_service(mut service: Service, wanted: Option<&Port>) -> Result<Service> {
    let name = service.full_name();
    let described =
        service.ports.iter().map(ServicePort::to_string).chain(service.unsupported_ports.iter().cloned());
    let all = list(described);
    if let Some(wanted) = wanted {
        service.ports.retain(|port| {
            [Some(port.port), port.node_port]
                .into_iter()
                .flatten()
                .any(|number| wanted.matches(&port.name, number, port.protocol))
        });
        service.unsupported_ports.retain(|port| {
            port.split('/').next() == Some(&wanted.name_or_number) && service.ports.is_empty()
        });
        ensure!(
            !service.ports.is_empty() || !service.unsupported_ports.is_empty(),
            "Service {name} has no port {wanted}. It has {all}"
        );
    }
    match &service.external_name {
        _ if !service.ports.is_empty() => Ok(service),
        _ if !service.unsupported_ports.is_empty() => bail!(
            "Service {name} has {}, and only TCP and UDP can be traced",
            list(&service.unsupported_ports)
        ),
        Some(host) => bail!(
            "Service {name} is a DNS alias for {host}, and names no port: use `nettrace addr {}:PORT`",
            quote(host)
        ),
        None => bail!("Service {name} has no ports: trace one of its pods with `nettrace pod NAME:PORT`"),
    }
}

/// The ClusterIP with that port, if it is a number that the Service does not have.
pub fn missing(service: &Service, wanted: Option<&Port>) -> Option<(SocketAddr, Protocol)> {
    let wanted = wanted
        .filter(|_| service.unsupported_ports.is_empty() && of_service(service.clone(), wanted).is_err())?;
    let to = SocketAddr::new(*service.cluster_ips.first()?, wanted.name_or_number.parse().ok()?);
    Some((to, wanted.protocol.unwrap_or(Protocol::Tcp)))
}

pub fn of_pod(pod: &Pod, wanted: Option<&Port>) -> Result<Vec<PodPort>> {
    let Some(wanted) = wanted else { return Ok(pod.ports.clone()) };
    let declared: Vec<PodPort> = pod
        .ports
        .iter()
        .filter(|port| wanted.matches(&port.name, port.port, port.protocol))
        .cloned()
        .collect();
    if !declared.is_empty() {
        return Ok(declared);
    }
    // A pod may listen on a port that it does not declare.
    let names = list(pod.ports.iter().map(|port| &port.name).filter(|name| !name.is_empty()));
    let port = wanted
        .name_or_number
        .parse()
        .ok()
        .with_context(|| format!("pod {} has no port named {wanted}. It has {names}", pod.full_name()))?;
    Ok(vec![PodPort {
        name: String::new(),
        protocol: wanted.protocol.unwrap_or(Protocol::Tcp),
        port,
        host_port: None,
    }])
}
