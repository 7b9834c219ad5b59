//! A packet's headers, as far as a diagnosis needs them.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
    /// Only ever the outside of a tunnel. Its flows have port 0.
    Ipip,
    /// This and the next are only ever followed. Their flows have port 0 too.
    Icmp,
    Arp,
    /// Any other IP protocol, a later fragment, or a frame that is not IP.
    Other,
}

impl Protocol {
    /// `None` for what cannot be probed, such as SCTP.
    pub fn named(name: &str) -> Option<Self> {
        [Self::Tcp, Self::Udp].into_iter().find(|known| known.keyword().eq_ignore_ascii_case(name))
    }

    /// As firewall rules spell it.
    pub const fn keyword(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            // To them, "ipip" is another protocol.
            Self::Ipip => "4",
            Self::Icmp => "icmp",
            Self::Arp => "arp",
            Self::Other => "other",
        }
    }

    pub const fn has_ports(self) -> bool {
        matches!(self, Self::Tcp | Self::Udp)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Ipip => "IPIP",
            Self::Icmp => "ICMP",
            Self::Arp => "ARP",
            Self::Other => "other",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Flow {
    pub protocol: Protocol,
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

impl fmt::Display for Flow {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.protocol.has_ports() {
            write!(out, "{} -> {}", self.source, self.destination)
        } else {
            write!(out, "{} -> {}", self.source.ip(), self.destination.ip())
        }
    }
}

impl Protocol {
    /// What a firewall must let through, in words.
    pub fn with_port(self, port: u16) -> String {
        match self {
            Self::Tcp | Self::Udp => format!("{self} port {port}"),
            Self::Ipip => "IP protocol 4".to_owned(),
            Self::Icmp | Self::Arp => self.to_string(),
            Self::Other => "that protocol".to_owned(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Encapsulation {
    #[default]
    Vxlan,
    Geneve,
    Ipip,
    /// Only devices have this one: its packets hide what they carry.
    Wireguard,
}

impl Encapsulation {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Vxlan => "VXLAN",
            Self::Geneve => "Geneve",
            Self::Ipip => "IPIP",
            Self::Wireguard => "WireGuard",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tunnel {
    pub flow: Flow,
    #[serde(default)]
    pub kind: Encapsulation,
    pub vni: Option<u32>,
}

/// "VXLAN, UDP port 8472".
impl fmt::Display for Tunnel {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}, {}", self.kind.name(), self.flow.protocol.with_port(self.flow.destination.port()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct IcmpError {
    pub from: IpAddr,
    pub to: IpAddr,
    pub kind: u8,
    pub code: u8,
}

impl IcmpError {
    pub const fn is_too_big(&self) -> bool {
        matches!((self.from.is_ipv6(), self.kind, self.code), (false, 3, 4) | (true, 2, _))
    }

    pub(crate) const fn is_time_exceeded(&self) -> bool {
        matches!((self.from.is_ipv6(), self.kind), (false, 11) | (true, 3))
    }

    pub(crate) const fn is_host_unreachable(&self) -> bool {
        matches!((self.from.is_ipv6(), self.kind, self.code), (false, 3, 1) | (true, 1, 3))
    }

    pub(crate) const fn is_port_unreachable(&self) -> bool {
        matches!((self.from.is_ipv6(), self.kind, self.code), (false, 3, 3) | (true, 1, 4))
    }

    pub fn meaning(&self) -> String {
        let known = match (self.from.is_ipv6(), self.kind, self.code) {
            _ if self.is_too_big() => "packet too big",
            (false, 3, 0) | (true, 1, 0) => "network unreachable",
            (false, 3, 1) | (true, 1, 3) => "host unreachable",
            (false, 3, 3) | (true, 1, 4) => "port unreachable",
            (false, 3, 9 | 10 | 13) | (true, 1, 1 | 5 | 6) => "prohibited",
            (false, 11, _) | (true, 3, _) => "time exceeded",
            _ => return format!("type {} code {}", self.kind, self.code),
        };
        known.to_owned()
    }
}

/// Which of a probe's packets this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Leg {
    Request,
    Reply,
    /// An ICMP error about either.
    Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Packet {
    pub leg: Leg,
    /// Inside any tunnel. For an ICMP error, of the packet that it quotes.
    pub flow: Flow,
    pub ttl: u8,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub reset: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tunnel: Option<Tunnel>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub icmp: Option<IcmpError>,
}

impl Packet {
    /// The outermost flow, which is the one that routes and firewalls act on.
    pub fn outer(&self) -> Flow {
        self.tunnel.map_or(self.flow, |tunnel| tunnel.flow)
    }
}
