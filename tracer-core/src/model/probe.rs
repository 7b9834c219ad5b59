//! One attempt to reach one address.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::{NetnsId, Protocol, Symptom};

/// The identity that a probe's packets carry: see [`tracer_ebpf::identity`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProbeId(pub u32);

pub const DNS_PORT: u16 = 53;
/// What Kubernetes calls the Service of the cluster's DNS, whichever server is behind it.
pub const CLUSTER_DNS_NAME: &str = "kube-dns";
pub const BGP_PORT: u16 = 179;
/// The most endpoints of one port that are probed directly.
pub const MAX_ENDPOINTS: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Probe {
    pub id: ProbeId,
    pub source: Source,
    pub to: SocketAddr,
    pub protocol: Protocol,
    pub style: Style,
    pub aim: Aim,
    /// The [`super::ServicePort::index`] that this is for.
    pub service_port: Option<usize>,
    /// An earlier probe that this one repeats with more hooks, and replaces.
    pub replaces: Option<ProbeId>,
    /// An earlier probe that failed at once, and that this one tries again to see whether the fault lasts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub confirms: Option<ProbeId>,
    /// In a check or a watch, the part of the recording that it belongs to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub part: Option<u32>,
    /// For an experiment that needs an earlier probe's flow. Otherwise the kernel chooses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source_port: Option<u16>,
}

impl Probe {
    /// As its client would send it, which leaves a mesh's tunnel to the client's proxy.
    pub fn as_called(&self) -> Self {
        let Aim::Mesh { called, server } = self.aim else { return self.clone() };
        Self {
            to: called,
            aim: if called == server { Aim::Endpoint } else { Aim::ClusterIp },
            ..self.clone()
        }
    }

    /// The earlier probe that this one tries again, to see more of its fate. Such a retry has both `replaces`
    /// and `confirms`, since its own fate decides which it does.
    pub fn retried(&self) -> Option<ProbeId> {
        self.replaces.filter(|_| self.confirms.is_some())
    }

    pub const fn is_confirmation(&self) -> bool {
        self.confirms.is_some() && self.replaces.is_none()
    }
}

/// Where probes start.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Source {
    pub kind: SourceKind,
    /// A node's name, a pod's `namespace/name`, or a namespace's.
    pub name: String,
    /// The agent that opens the sockets.
    pub host: String,
    pub netns: NetnsId,
    /// The user named it, so its failure is a fault even where it is so by design.
    pub requested: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SourceKind {
    Node,
    Pod,
    Netns,
    Here,
    /// Sends real traffic from somewhere that has no agent.
    Client,
    /// Docker's or Podman's.
    Container,
    Process,
    ApiServer,
}

impl Source {
    /// `--from` named it, and it is not the control plane.
    pub fn is_named_client(&self) -> bool {
        self.requested && self.kind != SourceKind::ApiServer
    }

    /// A policy that shuts it out is always a fault.
    pub fn api_server(host: String, netns: NetnsId) -> Self {
        Self { kind: SourceKind::ApiServer, name: host.clone(), host, netns, requested: true }
    }

    /// Such a client has no way to ClusterIPs and pods, and is not meant to.
    pub(crate) fn is_outside(&self) -> bool {
        matches!(self.kind, SourceKind::Here | SourceKind::Client)
            || (matches!(self.kind, SourceKind::Netns | SourceKind::Container | SourceKind::Process)
                && self.host == self.label())
    }

    /// As `--from` spells it.
    pub fn label(&self) -> String {
        match self.kind {
            SourceKind::Node => format!("node/{}", self.name),
            SourceKind::Pod => format!("pod/{}", self.name),
            SourceKind::Netns => format!("netns/{}", self.name),
            SourceKind::Here => "here".to_owned(),
            SourceKind::Client => self.name.clone(),
            SourceKind::Container => format!("container/{}", self.name),
            SourceKind::Process => format!("pid/{}", self.name),
            SourceKind::ApiServer => "apiserver".to_owned(),
        }
    }

    /// For prose, where a node needs no prefix.
    pub fn short_label(&self) -> String {
        match self.kind {
            SourceKind::Node => self.name.clone(),
            SourceKind::ApiServer if !self.name.is_empty() => format!("apiserver on {}", self.name),
            _ => self.label(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Style {
    /// A SYN whose handshake is never completed.
    Syn,
    Connect,
    /// A datagram that must be answered.
    DnsQuery,
    /// A datagram that need only arrive.
    Datagram,
    /// A raw SYN or SYN-ACK, padded to this many bytes.
    Padded(u32),
    /// Never sent: it marks a real packet, whose journey is built as a probe's is.
    Observed(Symptom),
    /// A SYN or a datagram with this TTL, for a router to answer.
    Ttl(u8),
    /// The connection of a real request.
    Http,
    /// A SYN from a raw socket, which no program in `connect()` can rewrite.
    RawSyn,
}

/// What the address is to the target.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Aim {
    ClusterIp,
    /// On this node.
    NodePort(String),
    /// An external or load-balancer address.
    External,
    Endpoint,
    /// An address that a node's rules use as an endpoint, though the API does not list it.
    Unlisted,
    HostPort,
    /// Of this node.
    Kubelet(String),
    Address,
    /// The client of a refused probe, from the server's side, to try the way back at full size.
    WayBack,
    /// The same for a probe that was answered. It is a SYN-ACK from this address, on that probe's closed connection.
    Reply(SocketAddr),
    /// The port of a WireGuard or BGP peer. Their own packets cannot be told apart, so a probe takes their way.
    Tunnel,
    /// What a pod cannot reach, from its node.
    Comparison,
    /// What a node cannot reach, to find the last router on the way.
    Traceroute,
    /// A closed port on the node that a stalled probe was sent to, to time that link.
    Control,
    /// A closed port on another node. Its reset is the answer.
    Pair,
    /// The port on which the proxy of `server` takes a mesh's calls. The client has called `server` or its Service.
    Mesh {
        called: SocketAddr,
        server: SocketAddr,
    },
}

impl Aim {
    /// Its probes only serve to explain others.
    pub(crate) const fn is_auxiliary(&self) -> bool {
        matches!(self, Self::Tunnel | Self::Comparison | Self::Traceroute | Self::Control)
    }

    pub(crate) const fn is_way_back(&self) -> bool {
        matches!(self, Self::WayBack | Self::Reply(_))
    }

    /// Whether kube-proxy must translate it.
    pub const fn is_frontend(&self) -> bool {
        matches!(self, Self::ClusterIp | Self::NodePort(_) | Self::External)
    }
}

/// How a probe's socket ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SocketEnd {
    /// With the size of the largest packet that a TCP connection would now send.
    Answered {
        full_size: Option<u32>,
    },
    Refused,
    /// The network stack's error, such as "No route to host".
    Failed(String),
    /// Closed on request, with no answer.
    Abandoned,
    /// The agent's own failure, which says nothing of the network.
    NotSent(String),
}

/// The errors of [`SocketEnd::Failed`] that a diagnosis tells apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SocketError {
    NotPermitted,
    NetworkUnreachable,
    HostUnreachable,
    TooLong,
    Other,
}

impl SocketEnd {
    /// Recordings hold only the error's text, which the agent takes from a fixed list.
    pub(crate) fn error(&self) -> Option<SocketError> {
        let Self::Failed(text) = self else { return None };
        Some(match text.as_str() {
            "Operation not permitted" => SocketError::NotPermitted,
            "Network is unreachable" => SocketError::NetworkUnreachable,
            "No route to host" => SocketError::HostUnreachable,
            "Message too long" => SocketError::TooLong,
            _ => SocketError::Other,
        })
    }
}
