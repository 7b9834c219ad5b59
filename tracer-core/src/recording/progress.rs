//! How far a command has got, and what it has looked up on the way.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::model::{HostName, Pod, Service};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Step {
    /// Turns the trace to the client's HTTP proxy, if it has one.
    ForwardProxy,
    Arm,
    /// Probes the addresses that the target has itself.
    Target,
    /// Each source resolves the name.
    Resolve,
    /// Each source calls the addresses that it got, or the Service's balancer.
    Connect,
    /// The way on from a balancer or an Ingress controller.
    Behind,
    Request,
    /// A request that stalled is sent again with smaller segments.
    RepeatRequest,
    /// Diagnoses the real packets that were dropped during the requests.
    RequestDrops,
    /// A controller that has failed the request is asked for another path.
    OtherPath,
    /// Waits for the server's first bytes, through a pod's proxy and past it.
    Greeting,
    /// The API server connects by itself.
    Dial,
    DialDrops,
    /// Checks a webhook's certificate as the API server does.
    Certificate,
    /// Reads the real sockets of the named clients and of the servers.
    Connections,
    /// Reads what the owners of the failing stages say.
    Owners,
    /// Traces the calls that they say have failed.
    Leads,
    OwnersOfLeads,
    /// In a check: this batch of its parts.
    Batch(usize),
    /// In a check: this one of its whole traces.
    Trace(usize),
    Finish,
}

/// A question to the API, or to the resolver of the machine that nettrace runs on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Inquiry {
    /// The Services that have one of these addresses, or that NodePort.
    ServicesAt {
        addresses: Vec<SocketAddr>,
        node_port: Option<u16>,
    },
    /// The Service whose balancer has one of these names, with only this TCP port.
    BehindBalancer {
        names: Vec<String>,
        port: u16,
    },
    PodsBehind(Vec<Service>),
    /// The cluster's DNS Services, and the Services that this name may be meant for.
    DnsServices(HostName),
    AddressesOf(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Found {
    pub services: Vec<Service>,
    pub namesakes: Vec<Service>,
    pub pods: Vec<Pod>,
    pub addresses: Vec<IpAddr>,
    /// Why there was no answer.
    pub failure: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Progress {
    /// The latest that was begun.
    pub step: Option<Step>,
    pub inquiries: Vec<(Inquiry, Found)>,
}
