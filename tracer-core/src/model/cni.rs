//! What the API and the nodes say about a CNI: its own objects, its agents and its tables.
//! It is read only after a failure.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Flow, Labels, NetnsId, Policy, Protocol, RouteKind};

/// A kind of object that a CNI adds to the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ObjectKind {
    pub group: &'static str,
    pub version: &'static str,
    pub plural: &'static str,
    /// In prose.
    pub title: &'static str,
    /// For a ConfigMap: its name, and the keys that are kept as its spec.
    pub only: Option<(&'static str, &'static [&'static str])>,
}

impl ObjectKind {
    pub const fn new(api: (&'static str, &'static str), plural: &'static str, title: &'static str) -> Self {
        Self { group: api.0, version: api.1, plural, title, only: None }
    }

    /// As kubectl takes it.
    pub fn resource(&self) -> String {
        if self.group.is_empty() { self.plural.to_owned() } else { format!("{}.{}", self.plural, self.group) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CniObject {
    pub namespace: Option<String>,
    pub name: String,
    pub labels: Labels,
    pub spec: Value,
    /// Cilium's policies may have these in place of one spec.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub specs: Vec<Value>,
    /// The controller that writes this object, and would undo an edit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub manager: Option<String>,
}

impl CniObject {
    pub fn full_name(&self) -> String {
        self.namespace.as_ref().map_or(self.name.clone(), |namespace| format!("{namespace}/{}", self.name))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Listed {
    Objects(Vec<CniObject>),
    NotInstalled,
    /// With the reason.
    Unreadable(String),
}

/// The pod of a CNI's agent, or of a Service proxy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SystemPod {
    pub namespace: String,
    pub name: String,
    pub labels: Labels,
    /// `None` if it is ready.
    pub unready: Option<String>,
    /// The kubelet runs it from a file, so deleting it restarts nothing.
    pub is_static: bool,
    pub daemon_set: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cni {
    /// By [`ObjectKind::resource`].
    pub objects: BTreeMap<String, Listed>,
    /// The NetworkPolicies as they were after the probes.
    pub policies: Option<Vec<Policy>>,
    /// Only those of the Service's own namespace could be read.
    pub is_one_namespace: bool,
    pub namespace_labels: BTreeMap<String, Labels>,
    /// Those of the workloads, by their pods' full names.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub selectors: BTreeMap<String, Labels>,
    /// By node.
    pub pods: BTreeMap<String, Vec<SystemPod>>,
}

impl Cni {
    pub fn extend(&mut self, later: Self) {
        self.objects.extend(later.objects);
        self.policies = later.policies.or(self.policies.take());
        self.is_one_namespace |= later.is_one_namespace;
        self.namespace_labels.extend(later.namespace_labels);
        self.selectors.extend(later.selectors);
        self.pods.extend(later.pods);
    }

    pub fn listed(&self, kind: &ObjectKind) -> Option<&Listed> {
        self.objects.get(&kind.resource())
    }

    /// `None` unless the API has that kind, and listed it.
    pub fn read(&self, kind: &ObjectKind) -> Option<&[CniObject]> {
        if let Listed::Objects(objects) = self.listed(kind)? { Some(objects) } else { None }
    }

    pub fn all(&self, kind: &ObjectKind) -> &[CniObject] {
        self.read(kind).unwrap_or_default()
    }
}

/// A process in a node's own network namespace that programs its data plane.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Daemon {
    pub name: String,
    /// As by SIGSTOP.
    pub is_stopped: bool,
    /// The systemd service that it runs in.
    pub unit: Option<String>,
}

/// A route look-up with all that routing rules can select on, but for the source port and the user.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RouteQuery {
    pub netns: NetnsId,
    pub from: IpAddr,
    pub to: SocketAddr,
    pub protocol: Protocol,
    pub mark: u32,
    /// `None` for a packet that is sent from this namespace.
    pub in_device: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RouteAnswer {
    /// The table that has the route.
    Table(u32),
    /// The error that a route or a rule of this kind gives. Other checks of the kernel give them too.
    Error(RouteKind),
    NoRoute,
}

/// One of a data plane's own reasons for dropping, and how often it was counted since the agent started.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DropCount {
    pub reason: u8,
    pub packets: u64,
}

/// A packet for Open vSwitch to replay.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SwitchPacket {
    pub entrance: SwitchEntrance,
    pub flow: Flow,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SwitchEntrance {
    /// With the frame's source and destination.
    Port { name: String, macs: [String; 2] },
    /// `ports` is the Geneve option in which OVN names its logical ports.
    Tunnel { from: IpAddr, vni: u32, ports: Option<u32> },
}

/// The flow that ended a replay, and what OVN made it from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SwitchVerdict {
    pub bridge: String,
    /// Its table, match and priority.
    pub flow: String,
    /// The stage and the match of OVN's logical flow.
    pub logical_flow: Option<String>,
    pub acl: Option<Acl>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Acl {
    pub uuid: String,
    pub name: Option<String>,
    pub direction: String,
    pub priority: u32,
    pub condition: String,
    pub action: String,
    pub external_ids: Labels,
}

/// An NFQUEUE that a program reads.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Queue {
    pub number: u16,
    pub reader: Option<String>,
}
