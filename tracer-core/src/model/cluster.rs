//! The target, and the part of the cluster that bears on it.

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use itertools::Itertools as _;
use k8s_openapi::api::networking::v1::NetworkPolicySpec;
use serde::{Deserialize, Serialize};

use super::{Protocol, ServiceIdentity};

pub type Labels = BTreeMap<String, String>;

/// The containers that service meshes add to a pod.
pub const SIDECARS: [&str; 4] = ["istio-proxy", "linkerd-proxy", "kuma-sidecar", "consul-dataplane"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Subject {
    pub goal: Goal,
    /// The Service that the goal is, or that its address belongs to.
    pub service: Option<Service>,
    pub cluster: Cluster,
}

impl Subject {
    /// Of its pod or Service.
    pub fn full_name(&self) -> Option<String> {
        match &self.goal {
            Goal::Pod { pod, .. } => Some(pod.full_name()),
            _ => self.service.as_ref().map(Service::full_name),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Goal {
    Service,
    Pod {
        pod: Box<Pod>,
        ports: Vec<PodPort>,
    },
    Node(String),
    Address {
        to: SocketAddr,
        protocol: Protocol,
    },
    /// Every Service of a check, or every drop of a watch.
    Everything,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cluster {
    /// The kubeconfig's context, if the API answered.
    pub context: Option<String>,
    pub nodes: Vec<Node>,
    /// Those behind the Service or nearly so, and those on the traced nodes.
    pub pods: Vec<Pod>,
    pub policies: Vec<Policy>,
    /// Read only if there are policies.
    pub namespace_labels: BTreeMap<String, Labels>,
    /// What could not be read from the API, and why.
    pub gaps: Vec<String>,
}

impl Cluster {
    pub fn note_gap(&mut self, gap: String) {
        if !self.gaps.contains(&gap) {
            self.gaps.push(gap);
        }
    }

    /// As a clause, with the refusals of one context in one.
    pub fn describe_gaps(&self) -> String {
        const REFUSAL: &str = " may not list ";
        let refused = self.gaps.iter().filter_map(|gap| gap.split_once(REFUSAL)).into_group_map();
        let refusals = refused.into_iter().map(|(who, kinds)| format!("{who}{REFUSAL}{}", kinds.join(", ")));
        refusals.chain(self.gaps.iter().filter(|gap| !gap.contains(REFUSAL)).cloned()).join("; ")
    }

    /// A copy with only these pods, and the nodes and policies that bear on them or on these hosts.
    pub fn narrowed<'a>(&self, pods: Vec<Pod>, hosts: impl Iterator<Item = &'a str>) -> Self {
        const FEW_NODES: usize = 10;
        let hosts: HashSet<String> =
            hosts.map(str::to_owned).chain(pods.iter().filter_map(|pod| pod.node.clone())).collect();
        let namespaces: HashSet<&String> = pods.iter().map(|pod| &pod.namespace).collect();
        let nodes =
            self.nodes.iter().filter(|node| self.nodes.len() <= FEW_NODES || hosts.contains(&node.name));
        let labels = namespaces
            .iter()
            .filter_map(|&name| Some((name.clone(), self.namespace_labels.get(name)?.clone())));
        Self {
            context: self.context.clone(),
            nodes: nodes.cloned().collect(),
            policies: self
                .policies
                .iter()
                .filter(|policy| namespaces.contains(&policy.namespace))
                .cloned()
                .collect(),
            namespace_labels: labels.collect(),
            gaps: self.gaps.clone(),
            pods,
        }
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.iter().find(|node| node.name == name)
    }

    /// Never a host-network pod: its address is its node's.
    pub fn pod_with(&self, address: IpAddr) -> Option<&Pod> {
        self.pods.iter().find(|pod| !pod.host_network && pod.addresses.contains(&address))
    }

    pub fn nodes_with(&self, address: IpAddr) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(move |node| node.addresses.contains(&address))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    /// The internal addresses, or failing those the external. The API server dials the first.
    pub addresses: Vec<IpAddr>,
    /// Other addresses that the Node object or its CNI's annotations mention.
    pub other_addresses: Vec<IpAddr>,
    pub pod_ranges: Vec<IpNet>,
    pub kubelet_port: u16,
    pub control_plane: bool,
    pub boot_id: String,
    /// Identifies a machine, so it stays out of recordings.
    #[serde(skip)]
    pub machine_id: String,
    #[serde(default)]
    pub readiness: Readiness,
    /// The operating system, as Kubernetes names it.
    #[serde(default)]
    pub system: Option<String>,
    #[serde(default)]
    pub taints: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Readiness {
    #[default]
    Ready,
    /// With the kubelet's reason.
    NotReady(String),
    /// The kubelet has stopped reporting.
    Silent,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub node: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub labels: Labels,
    pub ports: Vec<PodPort>,
    pub host_network: bool,
    /// A service mesh intercepts its traffic.
    pub meshed: bool,
    /// `None` if it is ready.
    pub unready: Option<String>,
}

impl Pod {
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodPort {
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
    pub host_port: Option<u16>,
}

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
}

impl Service {
    pub fn full_name(&self) -> String {
        // IPVS may not tell the namespace.
        if self.namespace.is_empty() {
            self.name.clone()
        } else {
            format!("{}/{}", self.namespace, self.name)
        }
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EndpointState {
    Ready,
    /// Terminating, but still serving.
    Draining,
    Unready,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub namespace: String,
    pub name: String,
    pub spec: NetworkPolicySpec,
}
