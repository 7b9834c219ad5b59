//! What `follow` makes of any frame: where its innermost packet starts, and what tells it from others.
//!
//! A frame is given as an ethertype and the bytes after its Ethernet header.
#![expect(clippy::inline_always, reason = "the verifier cannot follow structs returned by calls")]

use network_types::{eth::EthHdr, udp::UdpHdr};

use crate::{
    headers::{Bytes, ICMP, ICMPV6, IPIP, Layer, TCP, UDP, UdpBody, VXLAN_OVERHEAD, is_geneve},
    traffic::Traits,
    verifier::forgotten,
};

pub const ETHERNET: usize = EthHdr::LEN;
pub const IPV4: u16 = 0x0800;
pub const IPV6: u16 = 0x86dd;
pub const ARP: u16 = 0x0806;

/// How far into a frame a filter can read. A power of two.
pub const FILTER_REACH: usize = 2048;
/// Holds the headers of any packet in any tunnel.
pub const HEADERS_REACH: usize = 256;
/// The length of the function that the agent overwrites with a filter's instructions.
pub const FILTER_INSTRUCTIONS: usize = 4096;
/// Until then, each of its instructions sets the result to this.
pub const PLACEHOLDER: i32 = 0x6e74_6672;

/// What a filter knows besides the frame's bytes.
#[repr(C)]
pub struct FilterInput {
    /// How many of the bytes are there.
    pub captured: u32,
    pub length: u32,
    pub ethertype: u32,
    /// Zero, or [`TAGGED`] and the tag, or [`UNKNOWN`].
    pub vlan: u32,
    /// Zero, one or [`UNKNOWN`].
    pub outbound: u32,
    /// The index of one of the node's own devices, or [`UNKNOWN`].
    pub ifindex: u32,
}

/// A filter that asks for what the hook cannot know does not match there.
pub const UNKNOWN: u32 = u32::MAX;
pub const TAGGED: u32 = 1 << 16;

/// The innermost packet of a frame.
#[derive(Clone, Copy, Debug)]
pub struct Contents {
    pub tunnel: Option<Layer>,
    pub start: usize,
    pub ethertype: u16,
}

#[derive(Clone, Copy, Debug)]
pub struct Hashes {
    /// Of what NAT and tunnels leave alone.
    pub fingerprint: u32,
    /// Of the same. It decides whether the packet is sampled.
    pub sample: u32,
    /// Of its addresses and ports as they are now.
    pub flow: u32,
    pub class: u32,
    /// This many bytes had to be there.
    pub needs: usize,
}

#[inline(always)]
const fn mix(hash: u64, word: u64) -> u64 {
    let product = (hash ^ word).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 29
}

#[inline(always)]
const fn high_half(hash: u64) -> u32 {
    (mix(hash, 0) >> 32) as u32
}

/// Eight bytes, of which those from `end` on read as zero.
#[inline(always)]
fn word(bytes: &(impl Bytes + ?Sized), offset: usize, end: usize) -> u64 {
    let raw = u64::from_le_bytes(bytes.read(offset).unwrap_or_default());
    match end.saturating_sub(offset) {
        left @ ..8 => raw & ((1 << (8 * left)) - 1),
        _ => raw,
    }
}

impl Contents {
    #[inline(always)]
    pub fn of(bytes: &(impl Bytes + ?Sized), ethertype: u16, captured: usize) -> Self {
        let plain = Self { tunnel: None, start: 0, ethertype };
        let in_tunnel = plain.ip(bytes).and_then(|outer| {
            let (start, ethertype) = match outer.protocol {
                IPIP => (outer.payload, IPV4),
                UDP => {
                    let body: UdpBody = bytes.read(outer.payload + UdpHdr::LEN)?;
                    // Every CNI picks its own port. The top flag is the group policy extension's.
                    let is_vxlan = body[0] & 0x7f == 0x08 && body[7] == 0;
                    let options = match is_geneve(&body) {
                        true => 4 * usize::from(body[0] & 0x3f),
                        false if is_vxlan => 0,
                        false => return None,
                    };
                    let start = forgotten(outer.payload + VXLAN_OVERHEAD + options);
                    (start, u16::from_be_bytes(bytes.read(start - 2)?))
                }
                _ => return None,
            };
            (matches!(ethertype, IPV4 | IPV6 | ARP) && start < captured).then_some(Self {
                tunnel: Some(outer),
                start,
                ethertype,
            })
        });
        in_tunnel.unwrap_or(plain)
    }

    /// `None` for a later fragment, and for what is not IP.
    #[inline(always)]
    pub fn ip(&self, bytes: &(impl Bytes + ?Sized)) -> Option<Layer> {
        let layer = matches!(self.ethertype, IPV4 | IPV6).then(|| Layer::at(bytes, self.start))??;
        Some(Layer { payload: forgotten(layer.payload), ..layer })
    }

    /// Where the packet ends by its own header, which is before any padding.
    #[inline(always)]
    pub fn end(&self, bytes: &(impl Bytes + ?Sized)) -> usize {
        const ARP_BYTES: usize = 28;
        let [_, _, a, b, c, d] = bytes.read(self.start).unwrap_or_default();
        self.start
            + match self.ethertype {
                // A packet of more than 64 KiB, which the card will split, has no length.
                IPV4 if [a, b] == [0, 0] => u16::MAX.into(),
                IPV4 => u16::from_be_bytes([a, b]).into(),
                IPV6 => 40 + usize::from(u16::from_be_bytes([c, d])),
                _ => ARP_BYTES,
            }
    }

    #[inline(always)]
    pub fn hashes(&self, bytes: &(impl Bytes + ?Sized), captured: usize) -> Hashes {
        const FIRST_INFORMATIONAL: u64 = 128;
        let (start, own_end) = (self.start, forgotten(self.end(bytes)));
        let end = forgotten(own_end.min(captured));
        let at = |offset: usize| word(bytes, offset, end);
        let is_ipv6 = self.ethertype == IPV6;
        // IPv4's identification and fragment offset. Its flags change where a node reassembles it.
        let id = if is_ipv6 { 0 } else { at(start) >> 32 & 0xff1f_ffff };
        let addresses = if is_ipv6 { mix(at(start + 16), at(start + 32)) } else { at(start + 12) };
        let (essence, ports, class, needs) = match self.ip(bytes) {
            Some(layer) => {
                let [first, second, third] = [0, 8, 16].map(|offset| at(layer.payload + offset));
                let (essence, ports, length) = match layer.protocol {
                    // The sequence and acknowledgement numbers, and of the flags those that offloads keep.
                    TCP => (mix(first >> 32, second & 0x0600_ffff_ffff), first & 0xffff_ffff, 14),
                    UDP => (mix(first >> 32 & 0xffff, second), first & 0xffff_ffff, 16),
                    // NAT changes an echo's identifier, and the addresses that an error quotes.
                    ICMP | ICMPV6 => {
                        let more = if is_ipv6 && first & 0xff >= FIRST_INFORMATIONAL { third } else { 0 };
                        (mix(mix(first & 0xffff_0000_0000_ffff, second), more), first & 0xffff, 24)
                    }
                    _ => (first >> 32, 0, 8),
                };
                let traits = (layer.protocol == TCP).then(|| Traits::of(bytes, &layer)).flatten();
                let class = traits.map_or(0, |traits| traits.kind.class());
                (mix(essence, layer.protocol.into()), ports, class, layer.payload + length)
            }
            None if is_ipv6 => (at(start + 40), 0, 0, start + 48),
            None if self.ethertype == IPV4 => (at(start + 20), 0, 0, start + 28),
            None => (mix(mix(at(start + 8), at(start + 16)), at(start + 24)), 0, 0, own_end),
        };
        let hash = mix(mix(essence, id), self.ethertype.into());
        Hashes {
            fingerprint: high_half(hash),
            sample: high_half(!hash),
            flow: high_half(mix(addresses, ports << 1 | u64::from(class))),
            class,
            needs: forgotten(needs.min(own_end)),
        }
    }
}
