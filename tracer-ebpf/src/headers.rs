//! Finds a probe's identity in a packet, through one tunnel and one ICMP error.
#![expect(clippy::inline_always, reason = "the verifier cannot follow structs returned by calls")]

use bytemuck::{NoUninit, Pod, Zeroable};
use network_types::{
    eth::EthHdr,
    geneve::GeneveHdr,
    ip::{IpProto, Ipv4Hdr, Ipv6Hdr},
    tcp::TcpHdr,
    udp::UdpHdr,
    vxlan::VxlanHdr,
};

use crate::{
    identity::{LABEL_OFFSET, Tag},
    verifier::{forgotten, forgotten_byte},
};

pub const TCP: u8 = IpProto::Tcp as u8;
pub const UDP: u8 = IpProto::Udp as u8;
pub const IPIP: u8 = IpProto::Ipv4 as u8;
const IPV6_FRAGMENT: u8 = IpProto::Ipv6Frag as u8;
pub const ICMP: u8 = IpProto::Icmp as u8;
pub const ICMPV6: u8 = IpProto::Ipv6Icmp as u8;
const ICMP_LEN: usize = 8;

/// From the start of the outer UDP header to the inner IP header. Geneve adds its options to it.
pub const VXLAN_OVERHEAD: usize = UdpHdr::LEN + size_of::<VxlanHdr>() + EthHdr::LEN;

/// A type that can be read straight from the wire.
///
/// # Safety
/// Every bit pattern must be a valid value.
pub unsafe trait Wire: Sized {}
// SAFETY: bytes only.
unsafe impl<const N: usize> Wire for [u8; N] {}
// SAFETY: integers and byte arrays only.
unsafe impl Wire for Ipv4Hdr {}
// SAFETY: integers and byte arrays only.
unsafe impl Wire for Ipv6Hdr {}
// SAFETY: integers and byte arrays only.
unsafe impl Wire for TcpHdr {}
// SAFETY: integers and byte arrays only.
unsafe impl Wire for UdpHdr {}
// SAFETY: integers and byte arrays only.
unsafe impl Wire for VxlanHdr {}

/// A packet, from its outermost IP header on.
///
/// A read past the end may succeed with arbitrary bytes, since finding the end would cost every
/// packet another look at kernel memory. [`Located::needs`] says how many bytes had to be real.
pub trait Bytes {
    fn read<T: Wire>(&self, offset: usize) -> Option<T>;
}

impl Bytes for [u8] {
    fn read<T: Wire>(&self, offset: usize) -> Option<T> {
        let rest = self.get(offset..).filter(|rest| !rest.is_empty())?;
        let mut value = core::mem::MaybeUninit::<T>::zeroed();
        let count = rest.len().min(size_of::<T>());
        // SAFETY: `count` fits both sides, and any bytes are a valid `Wire` value.
        unsafe {
            core::ptr::copy_nonoverlapping(rest.as_ptr(), value.as_mut_ptr().cast(), count);
            Some(value.assume_init())
        }
    }
}

/// One IP header.
#[derive(Clone, Copy, Debug)]
pub struct Layer {
    pub start: usize,
    pub payload: usize,
    pub protocol: u8,
    pub ipv6: bool,
}

/// Addresses and ports in network order. An IPv4 address fills the first four bytes.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(4))]
pub struct Tuple {
    pub source: [u8; 16],
    pub destination: [u8; 16],
    pub source_port: [u8; 2],
    pub destination_port: [u8; 2],
}

impl Tuple {
    #[inline(always)]
    pub const fn reversed(&self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            source_port: self.destination_port,
            destination_port: self.source_port,
        }
    }
}

impl Layer {
    #[inline(always)]
    pub fn at(bytes: &(impl Bytes + ?Sized), start: usize) -> Option<Self> {
        let ip: Ipv4Hdr = bytes.read(start)?;
        match ip.version() {
            // Later fragments have no transport header.
            4 if ip.frag_offset() == 0 => {
                let payload = start + usize::from(ip.ihl());
                Some(Self { start, payload, protocol: ip.proto, ipv6: false })
            }
            // IPv6 keeps its next header where IPv4 keeps its fragment flags.
            6 if ip.frags[0] == IPV6_FRAGMENT => {
                let fragment @ [protocol, _, high, low, ..]: [u8; 8] = bytes.read(start + Ipv6Hdr::LEN)?;
                let payload = start + Ipv6Hdr::LEN + fragment.len();
                (high == 0 && low >> 3 == 0).then_some(Self { start, payload, protocol, ipv6: true })
            }
            6 => Some(Self { start, payload: start + Ipv6Hdr::LEN, protocol: ip.frags[0], ipv6: true }),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn tuple(&self, bytes: &(impl Bytes + ?Sized)) -> Option<Tuple> {
        let mut tuple = Tuple::zeroed();
        if self.ipv6 {
            let ip: Ipv6Hdr = bytes.read(self.start)?;
            (tuple.source, tuple.destination) = (ip.src_addr, ip.dst_addr);
        } else {
            let ip: Ipv4Hdr = bytes.read(self.start)?;
            tuple.source[..4].copy_from_slice(&ip.src_addr);
            tuple.destination[..4].copy_from_slice(&ip.dst_addr);
        }
        let ports: UdpHdr = bytes.read(self.payload)?;
        (tuple.source_port, tuple.destination_port) = (ports.src, ports.dst);
        Some(tuple)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit)]
#[repr(u8)]
pub enum Mark {
    /// A SYN with our sequence number.
    TcpRequest,
    /// A SYN-ACK or a reset that acknowledges one.
    TcpReply,
    /// A mark that a reply need not repeat, but may: our datagram, or a SYN with our segment size.
    Label,
    /// No mark. Only its tuple can show it to be the reply to a labelled request.
    Bare,
}

#[derive(Clone, Copy, Debug)]
pub struct Located {
    pub mark: Mark,
    /// Zero for [`Mark::Bare`].
    pub probe: u32,
    /// The layer that holds the probe's own TCP or UDP header.
    pub inner: Layer,
    pub tunnel: Option<Layer>,
    pub icmp: Option<Layer>,
    /// The packet must be this long for the result to stand.
    pub needs: usize,
}

impl Located {
    /// Without a label that lies past the packet's end. A large datagram's body is in pages, and what
    /// follows its header is whatever the buffer held before, which may be an earlier probe.
    #[inline(always)]
    pub fn within(self, length: usize) -> Self {
        if self.needs <= length {
            return self;
        }
        Self { mark: Mark::Bare, probe: 0, needs: self.inner.payload + UdpHdr::LEN, ..self }
    }
}

#[inline(always)]
pub fn locate(bytes: &(impl Bytes + ?Sized), tag: &Tag) -> Option<Located> {
    walk(bytes, Some(tag))
}

/// The innermost TCP or UDP header of any packet, as [`Mark::Bare`].
#[inline(always)]
pub fn locate_any(bytes: &(impl Bytes + ?Sized)) -> Option<Located> {
    walk(bytes, None)
}

#[inline(always)]
fn walk(bytes: &(impl Bytes + ?Sized), tag: Option<&Tag>) -> Option<Located> {
    let (mut start, mut tunnel, mut icmp) = (0, None, None);
    for _ in 0..3 {
        let inner = Layer::at(bytes, forgotten(start))?;
        let inner = Layer { payload: forgotten(inner.payload), ipv6: forgotten_byte(inner.ipv6), ..inner };
        let (mark, probe, length) = match inner.protocol {
            TCP => match tag {
                Some(tag) => tcp_mark(bytes, inner.payload, tag, icmp.is_some())?,
                None => (Mark::Bare, 0, TcpHdr::LEN),
            },
            UDP => match bytes.read::<UdpBody>(inner.payload + UdpHdr::LEN) {
                Some(body)
                    if let Some(tag) = tag
                        && has_label(&body, tag) =>
                {
                    let serial = u16::from_be_bytes([body[0], body[1]]);
                    (Mark::Label, tag.probe(serial), UdpHdr::LEN + LABEL_OFFSET + tag.label.len())
                }
                Some(body) if tunnel.is_none() && (is_geneve(&body) || is_vxlan(&body)) => {
                    let options = if is_geneve(&body) { 4 * usize::from(body[0] & 0x3f) } else { 0 };
                    (tunnel, start) = (Some(inner), inner.payload + VXLAN_OVERHEAD + options);
                    continue;
                }
                _ => (Mark::Bare, 0, UdpHdr::LEN),
            },
            IPIP if tunnel.is_none() => {
                (tunnel, start) = (Some(inner), inner.payload);
                continue;
            }
            ICMP | ICMPV6 if icmp.is_none() => {
                let [kind] = bytes.read(inner.payload)?;
                let is_error = if inner.protocol == ICMP { matches!(kind, 3 | 11 | 12) } else { kind < 128 };
                if !is_error {
                    return None;
                }
                (icmp, start) = (Some(inner), inner.payload + ICMP_LEN);
                continue;
            }
            _ => return None,
        };
        return Some(Located {
            mark: forgotten_byte(mark),
            probe,
            inner: Layer { protocol: forgotten_byte(inner.protocol), ..inner },
            tunnel,
            icmp,
            needs: forgotten(inner.payload + length),
        });
    }
    None
}

/// The start of a datagram: enough for our label, or for a VXLAN and an Ethernet header.
pub type UdpBody = [u8; VXLAN_OVERHEAD - UdpHdr::LEN];

#[inline(always)]
fn has_label(body: &UdpBody, tag: &Tag) -> bool {
    let label = body[LABEL_OFFSET..].first_chunk().copied().unwrap_or_default();
    u64::from_ne_bytes(label) == u64::from_ne_bytes(tag.label)
}

/// By shape, since every CNI picks its own port. A false match must still hold our identity.
#[inline(always)]
fn is_vxlan(body: &UdpBody) -> bool {
    const VNI_PRESENT: u8 = 0x08;
    body[0] & VNI_PRESENT != 0 && matches!(u16::from_be_bytes([body[20], body[21]]), 0x0800 | 0x86dd)
}

/// Version 0, with an Ethernet frame inside.
#[inline(always)]
pub fn is_geneve(body: &UdpBody) -> bool {
    const { assert!(GeneveHdr::LEN == size_of::<VxlanHdr>()) };
    body[0] >> 6 == 0 && u16::from_be_bytes([body[2], body[3]]) == 0x6558
}

#[inline(always)]
fn tcp_mark(
    bytes: &(impl Bytes + ?Sized),
    start: usize,
    tag: &Tag,
    quoted: bool,
) -> Option<(Mark, u32, usize)> {
    // Routers may quote only this much, which stops short of the flags.
    const SHORTEST_QUOTE: usize = 8;
    let tcp: TcpHdr = bytes.read(start)?;
    let (syn, ack) = (tcp.syn() != 0, tcp.ack() != 0);
    if !(syn || tcp.rst() != 0 || quoted) {
        return None;
    }
    let sequence = u32::from_be_bytes(tcp.seq);
    let acknowledged = u32::from_be_bytes(tcp.ack_seq).wrapping_sub(1);
    let needs = if quoted { SHORTEST_QUOTE } else { TcpHdr::LEN };
    let answers_a_probe = ack && tag.owns(acknowledged);
    // A SYN-ACK that answers none is a probe itself, of the way back.
    if tag.owns(sequence) && (quoted || (syn && !answers_a_probe)) {
        Some((Mark::TcpRequest, sequence, needs))
    } else if answers_a_probe {
        Some((Mark::TcpReply, acknowledged, TcpHdr::LEN))
    } else if tag.first_mss == 0 {
        None
    } else if ack || quoted {
        Some((Mark::Bare, 0, needs))
    } else if syn && let [2, 4, high, low] = bytes.read::<[u8; 4]>(start + TcpHdr::LEN)? {
        Some((Mark::Label, tag.probe_of_mss(u16::from_be_bytes([high, low]))?, TcpHdr::LEN + 4))
    } else {
        None
    }
}
