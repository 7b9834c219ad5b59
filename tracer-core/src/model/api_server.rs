//! The calls that the API server makes to a Service.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use serde::{Deserialize, Serialize};

/// A webhook or an `APIService`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ApiCaller {
    /// Of the object that registers it.
    pub kind: String,
    pub object: String,
    pub webhook: Option<String>,
    /// The Service's.
    pub port: u16,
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
