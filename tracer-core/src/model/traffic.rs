//! Real traffic: what is followed of it, and what agents report.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
use tracer_ebpf::traffic::{CLASSES, Kind};

use super::{Connections, DropInfo, Flow, FlowCount, Host, Leg, NodeChange, Packet, Protocol, Sighting};

/// What an agent's table of targets holds.
pub const MAX_TARGETS: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Followed {
    Port(Protocol, SocketAddr),
    Address(IpAddr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Scope {
    Targets,
    AllDrops,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PacketKind {
    Datagram,
    Opening,
    Data,
    Acknowledgement,
    Closing,
    /// The reset that answers a SYN.
    Refusal,
    Reset,
}

impl From<Kind> for PacketKind {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::Datagram => Self::Datagram,
            Kind::Opening => Self::Opening,
            Kind::Data => Self::Data,
            Kind::Acknowledgement => Self::Acknowledgement,
            Kind::Closing => Self::Closing,
            Kind::Refusal => Self::Refusal,
            Kind::Reset => Self::Reset,
        }
    }
}

impl PacketKind {
    /// Which of the [`Rates`] it is sampled at.
    pub const fn class(self) -> usize {
        (if matches!(self, Self::Opening | Self::Reset) { Kind::Opening } else { Kind::Data }).class()
            as usize
    }
}

/// For each class, one packet in two to this power is sampled.
pub type Rates = [u8; CLASSES];

/// What a sighting of real traffic has besides.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub kind: PacketKind,
    /// For a drop, the [`Tally`] that counts it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tally: Option<u32>,
}

/// One of the kernel's counts of alike drops.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub id: u32,
    pub added: u64,
    /// For packets that are neither TCP nor UDP, and so are never sampled.
    pub unparsed: Option<DropInfo>,
    /// It counts the drops of many clients and servers, since there was no room to tell them apart.
    pub is_of_many: bool,
}

/// All that has happened on a node since it was last asked.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Poll {
    pub sightings: Vec<Sighting>,
    pub tallies: Vec<Tally>,
    /// Sightings that were left out for want of room, by class.
    pub skipped: [u64; CLASSES],
    pub lost: u64,
    /// Sightings that matched no filter and were not kept, though they may have matched elsewhere.
    #[serde(default)]
    pub forgotten: u64,
    /// Drops that no tally had room for.
    pub untallied: u64,
    /// New connections that conntrack refused because their tuple was taken.
    pub clashes: u64,
    /// If its devices or pods have changed.
    pub host: Option<Box<Host>>,
    /// Someone else has changed its nftables rules.
    pub has_new_rules: bool,
    /// If they have been summed up anew.
    pub connections: Option<Box<Connections>>,
    /// Of an interval that has been closed. `connections` then has only those that fail.
    pub counts: Vec<FlowCount>,
    /// The counts have every handshake that conntrack holds without a reply.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_unreplied: bool,
    pub changes: Vec<NodeChange>,
    /// As in an [`Interval`](super::Interval).
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub refusals: Vec<String>,
}

/// One direction of the traffic between a client and a server's port, from any of the client's ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stream {
    pub protocol: Protocol,
    pub source: IpAddr,
    pub destination: IpAddr,
    pub port: u16,
    pub is_from_server: bool,
}

impl Stream {
    /// As a firewall sees it.
    pub fn of(packet: &Packet) -> Self {
        Self::of_flow(packet.outer(), packet.leg == Leg::Reply && packet.tunnel.is_none())
    }

    const fn of_flow(Flow { protocol, source, destination }: Flow, is_from_server: bool) -> Self {
        let port = if is_from_server { source.port() } else { destination.port() };
        Self { protocol, source: source.ip(), destination: destination.ip(), port, is_from_server }
    }

    pub fn covers(&self, flow: Flow) -> bool {
        *self == Self::of_flow(flow, self.is_from_server)
    }
}

/// Why a real packet was kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Symptom {
    Dropped,
    /// It left one traced node, and did not reach the next.
    Lost,
    /// The same, on a path where only smaller packets arrive.
    LostIfLarge,
    /// It is the server's reset of an open connection.
    Reset,
    /// It was bound for an address that is not one of the Service's endpoints.
    Strayed,
    /// It is a SYN that got no SYN-ACK from the address that it called.
    Unanswered,
    /// It is data for a backend that sends none back, while others do.
    Ignored,
}

/// A conntrack entry.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrackedFlow {
    pub client: SocketAddr,
    pub frontend: SocketAddr,
    /// The frontend again, if the entry translates nothing.
    pub backend: SocketAddr,
    /// The client as the backend sees it.
    pub seen_as: SocketAddr,
}
