//! What the API's objects and the components' logs say about a failure. All of its text is masked and bounded.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Labels, MeshTunnel, Pod};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ObjectName {
    /// As kubectl takes it.
    pub resource: String,
    pub namespace: Option<String>,
    pub name: String,
}

impl ObjectName {
    pub fn new(resource: &str, namespace: Option<&str>, name: &str) -> Self {
        Self { resource: resource.to_owned(), namespace: namespace.map(str::to_owned), name: name.to_owned() }
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} ", self.resource)?;
        self.namespace.iter().try_for_each(|namespace| write!(out, "{namespace}/"))?;
        out.write_str(&self.name)
    }
}

/// Whom to ask about a failure.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Topic {
    /// With its workload's latest rollout. The log is its sidecar's, or else that of the container that fails.
    Pod {
        namespace: String,
        name: String,
        is_about_sidecar: bool,
    },
    /// Who wrote this key of an object's spec. An empty one stands for the whole spec.
    Field(ObjectName, String),
    /// The settings that an object's annotations give to a controller.
    Annotations(ObjectName),
    /// An object's conditions and Events.
    Status(ObjectName),
    /// Those whose pods a Service's selector would match.
    Workloads {
        namespace: String,
        selector: Labels,
    },
    /// The pods that announce load balancers' addresses.
    Speakers,
    /// The mesh's proxy for the pods of this node.
    NodeProxy(String),
    ControllerManager,
}

impl Topic {
    pub fn pod(pod: &Pod) -> Self {
        Self::pod_named(&pod.namespace, &pod.name)
    }

    pub fn pod_named(namespace: &str, name: &str) -> Self {
        Self::Pod { namespace: namespace.to_owned(), name: name.to_owned(), is_about_sidecar: false }
    }

    /// `None` unless it is in a mesh.
    pub fn proxy_of(pod: &Pod) -> Option<Self> {
        if pod.tunnel == Some(MeshTunnel::Ambient) {
            return pod.node.clone().map(Self::NodeProxy);
        }
        pod.meshed.then(|| Self::Pod {
            namespace: pod.namespace.clone(),
            name: pod.name.clone(),
            is_about_sidecar: true,
        })
    }
}

/// The answer about one topic.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub statements: Vec<Statement>,
    /// Why the objects could not be read, as a clause.
    pub failure: Option<String>,
}

/// What one object says.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Statement {
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
    /// Those that are not as they should be.
    pub conditions: Vec<Remark>,
    /// The latest of its Warning Events, one for each reason.
    pub events: Vec<Remark>,
    /// Of the field that was asked about. For a workload, that is its number of replicas.
    pub writer: Option<Writer>,
    /// How that field differs from the last applied configuration.
    pub edits: Vec<Difference>,
    /// How many pods a workload wants.
    pub replicas: Option<i64>,
    pub rollout: Option<Rollout>,
    /// A pod's.
    pub containers: Vec<Container>,
    /// A sound pod of the same workload, and how this one's containers differ from its.
    pub sibling: Option<(String, Vec<Difference>)>,
    pub log: Option<Log>,
    /// The settings that bear on the call.
    pub settings: Vec<Setting>,
    /// What was not read, and why, each as a clause.
    pub unread: Vec<String>,
}

/// "pod kube-system/coredns-0", "Deployment shop/web".
impl fmt::Display for Statement {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.kind == "Pod" { "pod" } else { &self.kind };
        ObjectName::new(kind, self.namespace.as_deref(), &self.name).fmt(out)
    }
}

/// A condition or an Event.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Remark {
    pub reason: String,
    pub message: String,
    /// In RFC 3339, as are all times here.
    pub time: Option<String>,
}

/// One line of a component's configuration.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setting {
    pub source: SettingSource,
    pub line: String,
    /// The sound sibling's configuration does not have it.
    pub is_unusual: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SettingSource {
    Arguments,
    Variables,
    Annotations,
    /// With who has last written its data.
    ConfigMap(String, Option<Writer>),
}

/// An entry of `managedFields`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Writer {
    /// The API keeps none for a workload that is scaled to zero through its `scale` subresource.
    pub manager: Option<String>,
    /// When it last changed any of its fields. The API keeps none for a change of scale.
    pub time: Option<String>,
    /// When a controller last wrote the object's status.
    pub status_time: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Difference {
    pub path: String,
    /// The other's and its own. `None` for a field that may hold a secret.
    pub values: Option<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rollout {
    pub deployment: String,
    pub revision: u64,
    pub time: String,
    /// From the revision before.
    pub differences: Vec<Difference>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Container {
    pub name: String,
    pub is_ready: bool,
    pub running_since: Option<String>,
    /// Why it does not run.
    pub waiting: Option<Remark>,
    pub readiness_probe: Option<ReadinessProbe>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ReadinessProbe {
    Port(u16),
    /// A command, or a call to another host.
    Other,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Log {
    pub container: String,
    pub choice: LogChoice,
    /// The sibling's log was read too.
    #[serde(default)]
    pub is_compared: bool,
    /// Empty if it has none of that kind.
    pub lines: Vec<String>,
}

/// Why these lines were picked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LogChoice {
    /// Errors that were written during the trace, and name our call.
    ErrorsOfOurCall,
    /// The same, and no error.
    OurCall,
    /// Recent errors that a sound sibling does not log.
    Errors,
    BeforeCrash,
}

impl Log {
    /// Whether the component has given its own reason for failing our call.
    pub fn explains_our_call(&self) -> bool {
        self.choice == LogChoice::ErrorsOfOurCall
    }
}
