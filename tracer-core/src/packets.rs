//! From raw headers to a [`Packet`], and the body of a UDP probe.

pub mod header_length;

use std::net::{IpAddr, SocketAddr};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use network_types::{
    ip::{Ipv4Hdr, Ipv6Hdr},
    tcp::TcpHdr,
    udp::UdpHdr,
    vxlan::VxlanHdr,
};
use tracer_ebpf::{
    headers::{self, Bytes as _, Layer, Located, Mark},
    identity::Tag,
    traffic::Traits,
};

use crate::{
    dns::message,
    model::{
        Capture, Encapsulation, Flow, IcmpError, Leg, Packet, PacketKind, Protocol, Question, RecordType,
        Tunnel,
    },
};

/// `reply` is the kernel's verdict, since only it knows the tuples that it has seen.
pub fn packet(bytes: &[u8], tag: &Tag, reply: bool) -> Option<Packet> {
    read(bytes, &headers::locate(bytes, tag)?, reply)
}

pub fn real_packet(bytes: &[u8], reply: bool) -> Option<(Packet, PacketKind)> {
    let located = innermost(bytes)?;
    Some((read(bytes, &located, reply)?, Traits::of(bytes, &located.inner)?.kind.into()))
}

/// The innermost TCP or UDP header. A payload that looks like a tunnel is not read as one.
fn innermost(bytes: &[u8]) -> Option<Located> {
    headers::locate_any(&bytes[..header_length::of_ip(bytes)])
}

/// Without `payload`, only the headers are kept.
pub fn capture(bytes: &[u8], payload: bool) -> Option<Capture> {
    let length = match bytes.first()? >> 4 {
        4 => bytes.read::<Ipv4Hdr>(0)?.tot_len().into(),
        6 => 40 + u32::from(bytes.read::<Ipv6Hdr>(0)?.payload_len()),
        _ => return None,
    };
    let kept = bytes.len().min(if payload { length as usize } else { header_length::of_ip(bytes) });
    Some(Capture { length, bytes: BASE64_STANDARD.encode(&bytes[..kept]) })
}

/// A socket's own reset acknowledges. One that answers a packet of no known connection does not.
pub(crate) fn lacks_ack(capture: &Capture) -> Option<bool> {
    let bytes = &BASE64_STANDARD.decode(&capture.bytes).ok()?[..];
    Some(bytes.read::<TcpHdr>(headers::locate_any(bytes)?.inner.payload)?.ack() == 0)
}

fn read(bytes: &[u8], located: &Located, reply: bool) -> Option<Packet> {
    if located.needs > bytes.len() {
        return None;
    }
    let flow = flow(bytes, &located.inner)?;
    let icmp = located.icmp.and_then(|layer| {
        let (from, to) = ends(bytes, &layer)?;
        let [kind, code] = bytes.read(layer.payload)?;
        Some(IcmpError { from: from.ip(), to: to.ip(), kind, code })
    });
    // A tunnel that an ICMP error merely quotes is not the one that this packet travels in.
    let carrier = located.tunnel.filter(|layer| layer.start == 0).and_then(|layer| tunnel(bytes, &layer));
    let own = located.icmp.unwrap_or(located.inner);
    let ttl = if own.ipv6 {
        bytes.read::<Ipv6Hdr>(own.start)?.hop_limit
    } else {
        bytes.read::<Ipv4Hdr>(own.start)?.ttl
    };
    let is_tcp = flow.protocol == Protocol::Tcp && icmp.is_none();
    let is_dns_answer = flow.protocol == Protocol::Udp
        && located.mark == Mark::Label
        && bytes
            .read::<[u8; 3]>(located.inner.payload + UdpHdr::LEN)
            .is_some_and(|[_, _, flags]| flags & 0x80 != 0);
    Some(Packet {
        leg: match (icmp, reply || is_dns_answer) {
            (Some(_), _) => Leg::Error,
            (None, true) => Leg::Reply,
            (None, false) => Leg::Request,
        },
        flow,
        ttl,
        reset: is_tcp && bytes.read::<TcpHdr>(located.inner.payload)?.rst() != 0,
        tunnel: carrier,
        icmp,
    })
}

pub(crate) fn tunnel(bytes: &[u8], layer: &Layer) -> Option<Tunnel> {
    let (flow, header) = (flow(bytes, layer)?, layer.payload + UdpHdr::LEN);
    if flow.protocol == Protocol::Ipip {
        return Some(Tunnel { flow, kind: Encapsulation::Ipip, vni: None });
    }
    let kind =
        if headers::is_geneve(&bytes.read(header)?) { Encapsulation::Geneve } else { Encapsulation::Vxlan };
    // Both keep it in the same place.
    Some(Tunnel { flow, kind, vni: Some(bytes.read::<VxlanHdr>(header)?.vni()) })
}

pub fn outermost_flow(bytes: &[u8]) -> Option<Flow> {
    flow(bytes, &Layer::at(bytes, 0)?)
}

pub(crate) fn flow(bytes: &[u8], layer: &Layer) -> Option<Flow> {
    let protocol = match layer.protocol {
        headers::TCP => Protocol::Tcp,
        headers::UDP => Protocol::Udp,
        headers::IPIP => Protocol::Ipip,
        headers::ICMP | headers::ICMPV6 => Protocol::Icmp,
        _ => Protocol::Other,
    };
    let (mut source, mut destination) = ends(bytes, layer)?;
    if !protocol.has_ports() {
        source.set_port(0);
        destination.set_port(0);
    }
    Some(Flow { protocol, source, destination })
}

fn ends(bytes: &[u8], layer: &Layer) -> Option<(SocketAddr, SocketAddr)> {
    let tuple = layer.tuple(bytes)?;
    let end = |address: [u8; 16], port: [u8; 2]| {
        let [a, b, c, d, ..] = address;
        let address = if layer.ipv6 { IpAddr::from(address) } else { IpAddr::from([a, b, c, d]) };
        SocketAddr::new(address, u16::from_be_bytes(port))
    };
    Some((end(tuple.source, tuple.source_port), end(tuple.destination, tuple.destination_port)))
}

/// The same for a packet that a selector for DNS has picked. With it come the first bytes of a datagram's body.
pub fn dns_packet(bytes: &[u8], reply: bool) -> Option<(Packet, &[u8])> {
    let located = innermost(bytes)?;
    let body =
        bytes.get(located.inner.payload + UdpHdr::LEN..).filter(|_| located.inner.protocol == headers::UDP);
    Some((read(bytes, &located, reply)?, body.unwrap_or_default()))
}

/// What a probe with no name of its own asks for.
pub fn tagged_question(tag: &Tag) -> Question {
    let name = format!("{}.nettrace.svc.cluster.local", String::from_utf8_lossy(&tag.label[1..]));
    Question::new(name, RecordType::A)
}

/// The payload of a UDP probe with no name of its own. Cluster DNS answers for this zone by itself, so a broken upstream
/// resolver does not look like a broken network.
pub fn dns_query(tag: &Tag, probe: u32) -> simple_dns::Result<Vec<u8>> {
    let [.., high, low] = probe.to_be_bytes();
    message::query(u16::from_be_bytes([high, low]), &tagged_question(tag))
}

#[cfg(test)]
mod tests;
