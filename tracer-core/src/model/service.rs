//! A Service, with its ports and their endpoints.

use super::{DNS_PORT, Labels, Protocol, ServiceIdentity};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Service {
    pub namespace: String,
    pub name: String,
    /// `ClusterIP`, `NodePort`, `LoadBalancer`, `ExternalName` or `Headless`.
    pub kind: String,
    /// Read from kube-proxy's rules, so there is no API to hold the nodes against.
    pub from_rules: bool,
    pub cluster_ips: Vec<IpAddr>,
    pub external_ips: Vec<IpAddr>,
    pub balancer_ips: Vec<IpAddr>,
    /// Load balancers that kube-proxy does not stand in for, by name or address.
    pub proxying_balancers: Vec<String>,
    pub source_ranges: Vec<IpNet>,
    pub external_name: Option<String>,
    pub ports: Vec<ServicePort>,
    /// Ports that cannot be probed, such as `9000/SCTP`.
    pub unsupported_ports: Vec<String>,
    pub selector: Labels,
    pub external_policy: TrafficPolicy,
    pub internal_policy: TrafficPolicy,
    pub sticky: bool,
    /// What handles it in place of kube-proxy, if it is labelled so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub other_proxy: Option<String>,
    /// The controller that writes this object, and would undo an edit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub manager: Option<String>,
    /// The ports of its EndpointSlices that are none of its own, each with its slice.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stray_slice_ports: Vec<String>,
    /// If there are any, the Service does not exist, and these objects refer to it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missed_by: Vec<String>,
}

impl Service {
    /// From 0 to 1: how likely it is that the selector was meant to match this pod.
    pub(crate) fn likeness(&self, pod: &super::Pod) -> f64 {
        let of_label = |(key, wanted): (&String, &String)| match pod.labels.get(key) {
            Some(own) if own.contains(wanted) || wanted.contains(own) => {
                strsim::normalized_damerau_levenshtein(own, wanted).max(0.75)
            }
            Some(own) => strsim::normalized_damerau_levenshtein(own, wanted),
            None => 0.75 * f64::from(pod.labels.values().any(|own| own == wanted)),
        };
        self.selector
            .iter()
            .map(of_label)
            .fold(1.0, f64::min)
            .max(0.7 * f64::from(pod.name.starts_with(&self.name)))
    }

    pub fn full_name(&self) -> String {
        // IPVS may not tell the namespace.
        if self.namespace.is_empty() {
            self.name.clone()
        } else {
            format!("{}/{}", self.namespace, self.name)
        }
    }

    pub fn dns_name(&self, domain: &str) -> String {
        format!("{}.{}.svc.{domain}", self.name, self.namespace)
    }

    pub fn serves_dns(&self) -> bool {
        !self.cluster_ips.is_empty()
            && self.ports.iter().any(|port| (port.protocol, port.port) == (Protocol::Udp, DNS_PORT))
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        self.cluster_ips.iter().chain(self.outer_ips()).any(|&own| own == address)
    }

    pub fn lacks_endpoints(&self) -> bool {
        self.ports.iter().any(|port| port.serving().next().is_none())
    }

    pub fn identity(&self) -> ServiceIdentity {
        ServiceIdentity {
            namespace: self.namespace.clone(),
            name: self.name.clone(),
            addresses: self.cluster_ips.iter().chain(self.outer_ips()).copied().collect(),
            node_ports: self.ports.iter().filter_map(|port| port.node_port).collect(),
        }
    }

    /// Each address at which a port is called, with NodePorts on these addresses of nodes.
    pub fn frontends<'a>(
        &'a self,
        port: &'a ServicePort,
        nodes: &'a [IpAddr],
    ) -> impl Iterator<Item = SocketAddr> {
        let own = self.cluster_ips.iter().chain(self.outer_ips()).map(|&ip| SocketAddr::new(ip, port.port));
        own.chain(nodes.iter().filter_map(|&ip| Some(SocketAddr::new(ip, port.node_port?))))
    }

    /// The addresses that are meant for clients outside the cluster.
    pub fn outer_ips(&self) -> impl Iterator<Item = &IpAddr> {
        self.external_ips.iter().chain(&self.balancer_ips)
    }

    pub fn port(&self, index: Option<usize>) -> Option<&ServicePort> {
        self.ports.iter().find(|port| Some(port.index) == index)
    }

    pub fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.ports.iter().flat_map(|port| &port.endpoints)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TrafficPolicy {
    #[default]
    Cluster,
    Local,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServicePort {
    /// Its position in the Service's manifest.
    pub index: usize,
    /// Empty for an unnamed port.
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
    /// A number or a container port's name. Unknown without the API.
    pub target: Option<String>,
    pub endpoints: Vec<Endpoint>,
}

/// `8082`, `53/UDP` or `443 (https)`.
impl fmt::Display for ServicePort {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let protocol = if self.protocol == Protocol::Udp { "/UDP" } else { "" };
        let name = if self.name.is_empty() { String::new() } else { format!(" ({})", self.name) };
        write!(out, "{}{protocol}{name}", self.port)
    }
}

impl ServicePort {
    /// What kube-proxy sends to: the ready endpoints, or failing those, the ones still draining.
    pub fn serving(&self) -> impl Iterator<Item = &Endpoint> {
        self.endpoints.iter().filter(|endpoint| match endpoint.state {
            EndpointState::Ready => true,
            EndpointState::Draining => !self.endpoints.iter().any(|other| {
                other.state == EndpointState::Ready && other.address.is_ipv6() == endpoint.address.is_ipv6()
            }),
            EndpointState::Unready => false,
        })
    }

    /// Whether an up-to-date node could send to this address.
    pub fn may_use(&self, address: SocketAddr) -> bool {
        self.endpoints
            .iter()
            .any(|endpoint| endpoint.address == address && endpoint.state != EndpointState::Unready)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub address: SocketAddr,
    pub pod: Option<String>,
    pub node: Option<String>,
    pub state: EndpointState,
    /// The name of the `EndpointSlice` that lists it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slice: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EndpointState {
    Ready,
    /// Terminating, but still serving.
    Draining,
    Unready,
}

impl Service {
    /// With only the port that has this address, if it has one.
    pub fn at(mut self, to: SocketAddr, protocol: Protocol) -> Option<Self> {
        self.ports.retain(|port| (port.protocol, port.port) == (protocol, to.port()));
        (self.has_address(to.ip()) && !self.ports.is_empty()).then_some(self)
    }

    /// Whether this is its ClusterIP, with a port that it does not have.
    pub fn lacks_port(&self, to: SocketAddr, protocol: Protocol) -> bool {
        self.cluster_ips.contains(&to.ip())
            && self.ports.iter().all(|port| (port.protocol, port.port) != (protocol, to.port()))
    }

    /// With only the port that has this NodePort, if it has one.
    pub fn at_node_port(mut self, number: u16, protocol: Protocol) -> Option<Self> {
        self.ports.retain(|port| (port.protocol, port.node_port) == (protocol, Some(number)));
        (!self.ports.is_empty()).then_some(self)
    }

    /// Those of the pods that it sends to.
    pub fn serving_pods(&self, mut pods: Vec<super::Pod>) -> Vec<super::Pod> {
        let endpoints = || self.ports.iter().flat_map(ServicePort::serving);
        pods.retain(|pod| {
            pod.namespace == self.namespace && endpoints().any(|each| each.pod.as_ref() == Some(&pod.name))
        });
        pods
    }

    /// Its balancer that has one of these names, which are in lower case.
    pub fn balancer_among(&self, names: &[String]) -> Option<&String> {
        self.proxying_balancers.iter().find(|own| names.contains(&own.to_lowercase()))
    }
}
