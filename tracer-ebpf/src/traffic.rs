//! How real packets are followed, though they carry no mark of ours.
//!
//! A packet's fingerprint is a hash of bytes that NAT and tunnels leave alone. Another hash of them
//! decides whether it is sampled, so every hook on every node picks the same packets.
#![expect(clippy::inline_always, reason = "the verifier cannot follow structs returned by calls")]

use bytemuck::{NoUninit, Pod, Zeroable};
use network_types::{tcp::TcpHdr, udp::UdpHdr};

use crate::{
    headers::{Bytes, Layer, TCP},
    verifier::{forgotten, forgotten_byte},
};

/// One bit for each port number.
pub type PortSet = [u8; 8192];

/// An address and port whose traffic is followed. With port and protocol zero, all of that address's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Target {
    pub address: [u8; 16],
    pub port: [u8; 2],
    pub protocol: u8,
    pub padding: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit)]
#[repr(u8)]
pub enum Kind {
    /// Zero stands for a packet that is neither TCP nor UDP.
    Datagram = 1,
    Opening,
    Data,
    Acknowledgement,
    Closing,
    /// The reset that answers a SYN.
    Refusal,
    Reset,
}

/// Each is sampled at a rate of its own, so that a transfer does not crowd out new connections.
pub const CLASSES: usize = 2;

impl Kind {
    #[inline(always)]
    pub const fn class(self) -> u32 {
        matches!(self, Self::Opening | Self::Reset) as u32
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Traits {
    pub kind: Kind,
    /// By its flags, or else as the side with the lower port.
    pub is_from_server: bool,
    pub source_port: u16,
    pub destination_port: u16,
    /// The packet must be this long for the rest to stand.
    pub needs: usize,
    essence: u64,
}

impl Traits {
    #[inline(always)]
    pub fn of(bytes: &(impl Bytes + ?Sized), layer: &Layer) -> Option<Self> {
        let udp: UdpHdr = bytes.read(layer.payload)?;
        let (source_port, destination_port) = (u16::from_be_bytes(udp.src), u16::from_be_bytes(udp.dst));
        let [_, _, a, b, c, d] = bytes.read(layer.start)?;
        let (length, id) = if layer.ipv6 {
            (40 + usize::from(u16::from_be_bytes([c, d])), 0)
        } else {
            (usize::from(u16::from_be_bytes([a, b])), u16::from_be_bytes([c, d]))
        };
        let end = layer.start + length;
        let mut is_from_server = source_port < destination_port;
        let (kind, essence, needs) = if layer.protocol == TCP {
            let tcp: TcpHdr = bytes.read(layer.payload)?;
            let (sequence, acknowledged) = (u32::from_be_bytes(tcp.seq), u32::from_be_bytes(tcp.ack_seq));
            let kind = match () {
                () if tcp.rst() != 0 && sequence == 0 => Kind::Refusal,
                () if tcp.rst() != 0 => Kind::Reset,
                () if tcp.syn() != 0 => {
                    is_from_server = tcp.ack() != 0;
                    Kind::Opening
                }
                () if tcp.fin() != 0 => Kind::Closing,
                () if end == layer.payload + 4 * usize::from(tcp.doff()) => Kind::Acknowledgement,
                () => Kind::Data,
            };
            let (first, second) = match kind {
                // A SYN and its answer are sampled together.
                Kind::Opening if is_from_server => (acknowledged.wrapping_sub(1), 1),
                Kind::Opening => (sequence, 1),
                // Data that is sent again keeps its fingerprint, which is how its loss is known.
                Kind::Data => (sequence, 0),
                _ => (sequence, acknowledged.wrapping_add(kind as u32)),
            };
            (kind, u64::from(first) << 32 | u64::from(second), TcpHdr::LEN)
        } else if end >= layer.payload + UdpHdr::LEN + 8 {
            let body = u64::from_ne_bytes(bytes.read(layer.payload + UdpHdr::LEN)?);
            (Kind::Datagram, datagram_essence(id, body), UdpHdr::LEN + 8)
        } else {
            (Kind::Datagram, id.into(), UdpHdr::LEN)
        };
        Some(Self {
            kind: forgotten_byte(kind),
            is_from_server: forgotten_byte(is_from_server),
            source_port,
            destination_port,
            needs: forgotten(layer.payload + needs),
            essence,
        })
    }

    #[inline(always)]
    pub const fn fingerprint(&self) -> u32 {
        hash(self.essence, 0x9e37_79b9_7f4a_7c15)
    }

    /// `share` is out of 2^32. Whatever a smaller share picks, a larger one picks too.
    #[inline(always)]
    pub const fn is_sampled(&self, share: u64) -> bool {
        is_sampled(self.essence, share)
    }
}

#[inline(always)]
const fn hash(essence: u64, multiplier: u64) -> u32 {
    let mixed = essence.wrapping_add(1).wrapping_mul(multiplier);
    ((mixed ^ mixed >> 32).wrapping_mul(multiplier) >> 32) as u32
}

#[inline(always)]
const fn is_sampled(essence: u64, share: u64) -> bool {
    (hash(essence, 0xd6e8_feb8_6659_fd93) as u64) < share
}

#[inline(always)]
const fn datagram_essence(id: u16, body: u64) -> u64 {
    body ^ (id as u64) << 48
}

/// As [`Traits::is_sampled`], from its IP identification and the first eight bytes of its body.
#[inline(always)]
pub const fn is_datagram_sampled(id: u16, body: u64, share: u64) -> bool {
    is_sampled(datagram_essence(id, body), share)
}

/// Where in the kernel packets are dropped, and which kind.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Site {
    pub caller: u64,
    pub netns: u32,
    pub ifindex: u32,
    pub reason: u32,
    /// A [`Kind`], or zero.
    pub kind: u16,
    pub reply: u16,
}

/// The drops of one site between two addresses. The client's port is left out, since it keeps changing.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct StreamKey {
    pub site: Site,
    pub client: [u8; 16],
    pub server: [u8; 16],
    pub port: [u8; 2],
    pub padding: [u8; 6],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Tally {
    pub count: u64,
    /// When the next of these drops is reported.
    pub next_sample_ns: u64,
    /// Unique on the node, and never zero.
    pub id: u32,
    pub padding: u32,
}
