//! The rules of Ingresses and HTTPRoutes, and what a trace found behind those that match.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::secret::Secret;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum IngressKind {
    Ingress,
    #[serde(rename = "HTTPRoute")]
    HttpRoute,
}

impl IngressKind {
    /// As kubectl takes it.
    pub const fn resource(self) -> &'static str {
        match self {
            Self::Ingress => "ingress",
            Self::HttpRoute => "httproute",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct IngressName {
    pub kind: IngressKind,
    pub namespace: String,
    pub name: String,
}

impl fmt::Display for IngressName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.kind == IngressKind::Ingress { "Ingress" } else { "HTTPRoute" };
        write!(out, "{kind} {}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PathMatch {
    Exact(String),
    /// By whole segments.
    Prefix(String),
    /// Its meaning is the controller's. It may be a regular expression.
    Specific(String),
    /// For what no other rule matches.
    Default,
}

#[derive(Clone, Debug, PartialEq)]
pub enum RouteCondition {
    Method(String),
    Header(NamedValue),
    Query(NamedValue),
}

#[derive(Clone, Debug, PartialEq)]
pub struct NamedValue {
    pub name: String,
    pub value: Secret,
    /// The value is a regular expression.
    pub is_pattern: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IngressRule {
    pub object: IngressName,
    /// Empty for any.
    pub hosts: Vec<String>,
    pub path: PathMatch,
    /// What else a request must have. The values may be secret, so they are not recorded.
    #[serde(skip)]
    pub conditions: Vec<RouteCondition>,
    pub backends: Vec<BackendRef>,
    /// Where its controller says that it serves it: addresses and host names.
    pub addresses: Vec<String>,
    /// Why no controller serves it, as a clause.
    pub refusal: Option<String>,
    /// The label selector of its controller's pods, where the class tells that.
    pub controller: Option<String>,
    /// The controller that writes this object, and would undo an edit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub manager: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BackendRef {
    pub namespace: String,
    pub service: String,
    /// A number or a name.
    pub port: String,
    /// The JSON pointer to it in its object.
    pub pointer: String,
    /// Its controller takes a port of the Service's pods in place of the Service's own.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_name_target: bool,
}

/// The rules that a request meets, and how far they could be followed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Routing {
    pub rules: Vec<IngressRule>,
    pub backends: Vec<RoutedBackend>,
    /// The controller's pods, as `namespace/name` with the node.
    pub controller: Vec<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RoutedBackend {
    pub object: IngressName,
    pub backend: BackendRef,
    pub state: BackendState,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum BackendState {
    Found,
    /// With the names of the Services in that namespace.
    NoService(Vec<String>),
    /// With the Service's TCP ports, each with the port of its pods.
    NoPort(Vec<(u16, Option<String>)>),
    /// With the reason, as a clause.
    Untested(String),
}
