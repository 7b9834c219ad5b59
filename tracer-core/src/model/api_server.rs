//! The calls that the API server makes to a Service.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use serde::{Deserialize, Serialize};

use super::{Protocol, Service};
use crate::names::Name;

/// A webhook or an `APIService`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ApiCaller {
    /// Of the object that registers it.
    pub kind: String,
    pub object: String,
    pub webhook: Option<String>,
    /// The Service's.
    pub port: u16,
    /// Its `caBundle`, in PEM. With none, the API server trusts the authorities of its own system.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub authorities: Option<String>,
    #[serde(default)]
    pub skips_verification: bool,
}

impl ApiCaller {
    /// Those that call one of the Service's traced ports. Each of `all` comes with the Service that it names.
    pub fn of_service(all: &[(Name, Self)], service: &Service) -> Vec<Self> {
        let has_port = |number: u16| {
            service.ports.iter().any(|port| (port.protocol, port.port) == (Protocol::Tcp, number))
        };
        let own = all.iter().filter(|(name, caller)| *name == Name::of(service) && has_port(caller.port));
        own.map(|(_, caller)| caller.clone()).collect()
    }
}

impl fmt::Display for ApiCaller {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.webhook.iter().try_for_each(|name| write!(out, "the webhook {name} of "))?;
        write!(out, "{} {}", self.kind, self.object)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ControlPlane {
    pub callers: Vec<ApiCaller>,
    /// The API servers' own.
    pub addresses: Vec<IpAddr>,
}

impl ControlPlane {
    /// With no caller, the user has asked for every port.
    pub fn may_call(&self, port: u16) -> bool {
        self.callers.is_empty() || self.callers.iter().any(|caller| caller.port == port)
    }
}

/// A connection that the API server made through its proxy subresource.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Dial {
    pub to: SocketAddr,
    pub service_port: Option<usize>,
    pub end: DialEnd,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DialEnd {
    Answered,
    /// With the API server's words.
    Failed(String),
    /// An error about the request, which may be the API server's own or the pod's.
    Rejected(String),
    TimedOut,
    /// Why the API server was not asked, or did not try.
    NotMade(String),
}
