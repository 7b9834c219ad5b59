//! The target, and the part of the cluster that bears on it.

use std::{
    collections::{BTreeMap, HashSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use ipnet::IpNet;
use itertools::Itertools as _;
use k8s_openapi::api::networking::v1::NetworkPolicySpec;
use serde::{Deserialize, Serialize};

use super::{DNS_PORT, HostName, PodDns, Protocol, Service};

pub type Labels = BTreeMap<String, String>;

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
    /// Each source resolves it, and then calls its port, if it has one.
    Name {
        name: HostName,
        port: Option<(Protocol, u16)>,
    },
    /// An Ingress or an HTTPRoute. The Service is its controller's.
    Ingress(super::IngressName),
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
    /// Those whose ClusterIP is called on a port that they do not have.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub services_without_port: Vec<Service>,
    /// What could not be read from the API, and why.
    pub gaps: Vec<String>,
}

impl Cluster {
    pub const NO_KUBECONFIG: &str = "no kubeconfig was found";

    pub fn note_gap(&mut self, gap: String) {
        if !self.gaps.contains(&gap) {
            self.gaps.push(gap);
        }
    }

    /// Whether some of these could not be read. Recordings hold a gap only as text, which names the resource.
    pub(crate) fn lacks(&self, resource: &str) -> bool {
        self.gaps.iter().any(|gap| gap.contains(resource))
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
            services_without_port: self.services_without_port.clone(),
            gaps: self.gaps.clone(),
            pods,
        }
    }

    /// Those that it has already stay as they are.
    pub fn add_pods(&mut self, more: impl IntoIterator<Item = Pod>) {
        self.pods =
            std::mem::take(&mut self.pods).into_iter().chain(more).unique_by(Pod::full_name).collect();
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.iter().find(|node| node.name == name)
    }

    /// Never a host-network pod: its address is its node's.
    pub fn pod_with(&self, address: IpAddr) -> Option<&Pod> {
        self.pods.iter().find(|pod| !pod.host_network && pod.addresses.contains(&address))
    }

    /// By `namespace/name`.
    pub fn pod_named(&self, full_name: &str) -> Option<&Pod> {
        let (namespace, name) = full_name.split_once('/')?;
        self.pods.iter().find(|pod| pod.name == name && pod.namespace == namespace)
    }

    /// The pod that serves DNS in a node's own namespace.
    pub fn dns_pod_on(&self, node: &str) -> Option<&Pod> {
        let serves = |pod: &&Pod| pod.ports.iter().any(|port| port.port == DNS_PORT);
        self.pods.iter().filter(|pod| pod.host_network && pod.node.as_deref() == Some(node)).find(serves)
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
    /// Those in which a CNI keeps the node's addresses.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub annotations: Labels,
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tunnel: Option<super::MeshTunnel>,
    /// `None` if it is ready.
    pub unready: Option<String>,
    /// `None` without the API. A recording has it only for the pods that resolve a name.
    #[serde(skip)]
    pub dns: Option<Box<PodDns>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service_account: Option<String>,
    /// How a container of it last ended, as a clause.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_exit: Option<String>,
    /// The headless Service under which it has a name in DNS.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub subdomain: Option<String>,
}

impl Pod {
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub fn is_terminating(&self) -> bool {
        self.unready.as_deref() == Some("terminating")
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PodPort {
    pub name: String,
    pub protocol: Protocol,
    pub port: u16,
    pub host_port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub namespace: String,
    pub name: String,
    /// Shared, since each part of a check has the policies of its pods' namespaces.
    pub spec: Arc<NetworkPolicySpec>,
    /// The controller that writes this object, and would undo an edit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub manager: Option<String>,
}
