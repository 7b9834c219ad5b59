//! Where no agent runs beside the API server, the API server dials, and the nodes watch its packets.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Result, ensure};
use itertools::{Itertools as _, iproduct};

use super::Planner;
use crate::{
    model::{ControlPlane, Followed, Goal, Pod, PodPort, Protocol, Service, SourceKind},
    plan::{Action, PlannedDial},
};

const MAX_DIALS: usize = 8;
/// Covers a SYN's first retransmission, by which a dropping rule is named.
const SHORTEST_WAIT: Duration = Duration::from_millis(1500);

impl Planner<'_> {
    pub(super) fn dial(&self) -> Vec<Action> {
        let dials = self.planned_dials().unwrap_or_default();
        if dials.is_empty() {
            return Vec::new();
        }
        let wait = self.wait_timeout().max(SHORTEST_WAIT);
        let followed = dials.iter().map(|dial| Followed::Port(Protocol::Tcp, dial.to)).collect();
        vec![Action::Follow(followed, wait), Action::Dial(dials, wait)]
    }

    /// None if the API server is no source, or an agent stands in for it.
    pub(super) fn planned_dials(&self) -> Result<Vec<PlannedDial>> {
        let has_agent = self.setup.sources.iter().any(|source| source.kind == SourceKind::ApiServer);
        let Some(plane) = self.recording.steps.control_plane.as_ref().filter(|_| !has_agent) else {
            return Ok(Vec::new());
        };
        let mut dials = match (&self.setup.subject.goal, &self.setup.subject.service) {
            (Goal::Service | Goal::Address { .. }, Some(service)) => {
                return Ok(self.dials_to_service(plane, service));
            }
            (Goal::Pod { pod, ports }, _) => dials_to_pod(plane, pod, ports),
            (Goal::Node(name), _) => Vec::from_iter(self.dial_to_node(name)),
            _ => Vec::new(),
        };
        ensure!(
            !dials.is_empty(),
            "no agent runs beside the API server, and it can be made to dial only a TCP port of a Service or a \
             pod, or a node: use `svc`, `pod` or `node`"
        );
        dials.truncate(MAX_DIALS);
        Ok(dials)
    }

    /// The proxy takes a pod's first address, and picks among a Service's other endpoints by itself.
    fn dials_to_service(&self, plane: &ControlPlane, service: &Service) -> Vec<PlannedDial> {
        let cluster = &self.setup.subject.cluster;
        let is_first = |to: SocketAddr| {
            cluster.pod_with(to.ip()).is_none_or(|pod| pod.addresses.first() == Some(&to.ip()))
        };
        let mut dials = Vec::new();
        for port in
            service.ports.iter().filter(|port| port.protocol == Protocol::Tcp && plane.may_call(port.port))
        {
            for endpoint in port.serving().filter(|each| is_first(each.address)).unique_by(|each| &each.pod) {
                let (resource, target) = match &endpoint.pod {
                    Some(pod) => ("pods", proxy_target(plane, pod, endpoint.address.port())),
                    None => ("services", proxy_target(plane, &service.name, port.port)),
                };
                let namespace = Some(service.namespace.clone());
                dials.push(PlannedDial {
                    resource,
                    namespace,
                    target,
                    to: endpoint.address,
                    service_port: Some(port.index),
                });
            }
        }
        dials.truncate(MAX_DIALS);
        dials
    }

    fn dial_to_node(&self, name: &str) -> Option<PlannedDial> {
        let node = self.setup.subject.cluster.node(name)?;
        let to = SocketAddr::new(*node.addresses.first()?, node.kubelet_port);
        Some(PlannedDial {
            resource: "nodes",
            namespace: None,
            target: name.to_owned(),
            to,
            service_port: None,
        })
    }
}

fn dials_to_pod(plane: &ControlPlane, pod: &Pod, ports: &[PodPort]) -> Vec<PlannedDial> {
    let ports = ports.iter().filter(|port| port.protocol == Protocol::Tcp);
    let dials = iproduct!(ports, pod.addresses.first()).map(|(port, &address)| PlannedDial {
        resource: "pods",
        namespace: Some(pod.namespace.clone()),
        target: proxy_target(plane, &pod.name, port.port),
        to: SocketAddr::new(address, port.port),
        service_port: None,
    });
    dials.collect()
}

fn proxy_target(plane: &ControlPlane, name: &str, port: u16) -> String {
    let is_tls = !plane.callers.is_empty() || port % 1000 == 443;
    format!("{}:{name}:{port}", if is_tls { "https" } else { "http" })
}
