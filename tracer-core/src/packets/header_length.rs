//! Where a packet's headers end. Without `--payload`, no output holds a byte from beyond that.
//!
//! The kernel programs take anything of the right shape for a tunnel. Here its lengths must agree too, and a
//! protocol that is not known has no header: its first bytes may be anybody's data.

use tracer_ebpf::{
    frame::{ARP, ETHERNET, IPV4, IPV6},
    headers::{ICMP, ICMPV6, IPIP, TCP, UDP},
};

const RARP: u16 = 0x8035;

const HOP_BY_HOP: u8 = 0;
const IPV6_IN_IP: u8 = 41;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const GRE: u8 = 47;
const ESP: u8 = 50;
const AUTHENTICATION: u8 = 51;
const DESTINATION_OPTIONS: u8 = 60;
const SCTP: u8 = 132;
const UDP_LITE: u8 = 136;

/// Of UDP, ICMP, VXLAN, Geneve without options, and IPv6's fragment header.
const SHORT_HEADER: usize = 8;
/// For IPv4 over Ethernet.
const ARP_BYTES: usize = 28;
/// A sender may pad a frame to this length.
const SHORTEST_FRAME: usize = 60;

/// For the bytes that follow an Ethernet header with this type.
pub fn of_frame(bytes: &[u8], ethertype: u16) -> usize {
    match ethertype {
        IPV4 | IPV6 => of_ip(bytes),
        ARP | RARP => ARP_BYTES.min(bytes.len()),
        _ => 0,
    }
}

/// For the bytes from an IP header on.
pub fn of_ip(bytes: &[u8]) -> usize {
    let Some(header) = IpHeader::read(bytes) else { return 0 };
    // A packet of more than 64 KiB, which the card will split, has no length.
    let bytes = bytes.get(..header.packet_length).filter(|_| !header.is_oversized).unwrap_or(bytes);
    let mut end = header.length;
    let mut next = header.protocol;
    let mut is_whole = header.is_whole;
    while let Some(protocol) = next {
        let rest = bytes.get(end..).unwrap_or_default();
        let length = match (protocol, rest) {
            (HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS, [_, words, ..]) if header.is_ipv6 => {
                8 * (usize::from(*words) + 1)
            }
            (AUTHENTICATION, [_, words, ..]) => 4 * (usize::from(*words) + 2),
            (FRAGMENT, [_, _, _, _, ..]) if header.is_ipv6 => SHORT_HEADER,
            _ => {
                let room = is_whole.then(|| header.packet_length.saturating_sub(end));
                end += of_transport(rest, protocol, room);
                break;
            }
        };
        let is_later_fragment = protocol == FRAGMENT && number(rest, 2).is_some_and(|word| word >> 3 != 0);
        is_whole &= protocol != FRAGMENT;
        next = Some(rest[0]).filter(|_| !is_later_fragment);
        end += length;
    }
    end.min(bytes.len())
}

struct IpHeader {
    is_ipv6: bool,
    length: usize,
    packet_length: usize,
    is_oversized: bool,
    /// Neither fragmented nor oversized, so `packet_length` covers all that it carries.
    is_whole: bool,
    /// `None` in a later fragment, which begins with data.
    protocol: Option<u8>,
}

impl IpHeader {
    fn read(bytes: &[u8]) -> Option<Self> {
        const MORE_FRAGMENTS: usize = 0x2000;
        const OFFSET: usize = 0x1fff;
        match *bytes.first()? {
            first @ 0x45..=0x4f => {
                let packet_length = number(bytes, 2)?;
                let fragment = number(bytes, 6)?;
                Some(Self {
                    is_ipv6: false,
                    length: 4 * usize::from(first & 0xf),
                    packet_length,
                    is_oversized: packet_length == 0,
                    is_whole: packet_length != 0 && fragment & (MORE_FRAGMENTS | OFFSET) == 0,
                    protocol: Some(*bytes.get(9)?).filter(|_| fragment & OFFSET == 0),
                })
            }
            0x60..=0x6f => {
                let payload_length = number(bytes, 4)?;
                let protocol = *bytes.get(6)?;
                let is_oversized = payload_length == 0 && matches!(protocol, HOP_BY_HOP | TCP | UDP);
                Some(Self {
                    is_ipv6: true,
                    length: 40,
                    packet_length: 40 + payload_length,
                    is_oversized,
                    is_whole: !is_oversized,
                    protocol: Some(protocol),
                })
            }
            _ => None,
        }
    }
}

/// `room` is the length that the IP header gives these bytes, if it tells.
fn of_transport(bytes: &[u8], protocol: u8, room: Option<usize>) -> usize {
    const NEIGHBOUR_TARGET: usize = 16;
    let body = bytes.get(SHORT_HEADER..).unwrap_or_default();
    match (protocol, bytes.first()) {
        (TCP, _) => 4 * bytes.get(12).map_or(0, |offset| usize::from(offset >> 4)).max(5),
        (UDP, _) => SHORT_HEADER + of_overlay(bytes).unwrap_or(0),
        // An error quotes the packet that it is about.
        (ICMP, Some(3 | 4 | 5 | 11 | 12)) | (ICMPV6, Some(1..=4)) => SHORT_HEADER + of_ip(body),
        (ICMPV6, Some(135 | 136)) => SHORT_HEADER + NEIGHBOUR_TARGET,
        (ICMP | ICMPV6 | ESP | UDP_LITE, _) => SHORT_HEADER,
        (IPIP | IPV6_IN_IP, _) => IpHeader::read(bytes)
            .filter(|inner| room.is_none_or(|room| room == inner.packet_length))
            .map_or(0, |_| of_ip(bytes)),
        (GRE, _) => 4,
        (SCTP, _) => 12,
        _ => 0,
    }
}

/// The headers in a datagram's body, if it is VXLAN or Geneve with exactly one packet inside.
fn of_overlay(datagram: &[u8]) -> Option<usize> {
    const ETHERNET_INSIDE: usize = 0x6558;
    const VNI_PRESENT: u8 = 0x08;
    const IPV4_OVER_ETHERNET: [u8; 6] = [0, 1, 8, 0, 6, 4];
    let body = datagram.get(SHORT_HEADER..)?;
    let flags = *body.first()?;
    let options = if flags >> 6 == 0 && number(body, 2)? == ETHERNET_INSIDE {
        4 * usize::from(flags)
    } else if flags & VNI_PRESENT != 0 {
        0
    } else {
        return None;
    };
    let start = SHORT_HEADER + options + ETHERNET;
    let ethertype = u16::try_from(number(body, start - 2)?).ok()?;
    let inner = body.get(start..)?;
    let datagram_length = number(datagram, 4)?;
    let inner_length = match (ethertype, IpHeader::read(inner)) {
        (ARP, _) if inner.starts_with(&IPV4_OVER_ETHERNET) => ARP_BYTES,
        (IPV4 | IPV6, Some(header)) if header.is_ipv6 == (ethertype == IPV6) => header.packet_length,
        _ => return None,
    };
    let room = datagram_length.saturating_sub(SHORT_HEADER + start);
    let is_padded = inner_length < room && ETHERNET + room == SHORTEST_FRAME;
    let is_oversized = datagram_length == 0;
    (inner_length == room || is_padded || is_oversized).then(|| start + of_frame(inner, ethertype))
}

/// The two bytes at that offset, in network order.
fn number(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(u16::from_be_bytes(*bytes.get(offset..)?.first_chunk()?).into())
}
