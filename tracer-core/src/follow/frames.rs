//! Reads a frame of any protocol.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use tracer_ebpf::{
    frame::{ARP, Contents, ETHERNET, IPV4, IPV6},
    headers::{Bytes as _, Layer},
    traffic::{Kind, Traits},
};

use crate::{
    model::{Capture, Flow, Frame, IcmpError, Leg, Packet, PacketKind, Protocol},
    packets::{self, header_length},
};

/// Of UDP and ICMP.
const SHORT_HEADER: usize = 8;

pub struct Parsed {
    pub packet: Packet,
    pub kind: PacketKind,
    pub capture: Capture,
    pub frame: Frame,
}

/// Its leg is always the request's, since one sighting cannot tell. Without `payload`, only headers are kept.
pub fn parse(frame: &[u8], is_match: bool, payload: bool) -> Option<Parsed> {
    let (&ethernet, bytes) = frame.split_first_chunk::<ETHERNET>()?;
    let ethertype = u16::from_be_bytes([ethernet[12], ethernet[13]]);
    let headers = header_length::of_frame(bytes, ethertype);
    let contents = Contents::of(&bytes[..headers], ethertype, headers);
    let (start, end) = (contents.start, contents.end(bytes));
    let layer = contents.ip(bytes).filter(|layer| layer.payload + SHORT_HEADER <= bytes.len());
    let (flow, kind) = match layer {
        Some(layer) => {
            let flow = packets::flow(bytes, &layer)?;
            (flow, transport_kind(bytes, &layer, flow)?)
        }
        None => without_transport(bytes, &contents),
    };
    let ttl = match contents.ethertype {
        IPV4 => bytes.get(start + 8),
        IPV6 => bytes.get(start + 7),
        _ => None,
    };
    let traits = layer.filter(|_| flow.protocol.has_ports()).and_then(|layer| Traits::of(bytes, &layer));
    let packet_kind = traits.map_or(PacketKind::Datagram, |traits| traits.kind.into());
    let is_ip = matches!(contents.ethertype, IPV4 | IPV6);
    let length = if is_ip { end } else { bytes.len() };
    let kept = bytes.len().min(if payload { length } else { headers });
    Some(Parsed {
        packet: Packet {
            leg: Leg::Request,
            flow,
            ttl: ttl.copied().unwrap_or(0),
            reset: false,
            tunnel: contents.tunnel.and_then(|layer| packets::tunnel(bytes, &layer)),
            icmp: None,
        },
        kind: packet_kind,
        capture: Capture { length: length.try_into().ok()?, bytes: BASE64_STANDARD.encode(&bytes[..kept]) },
        frame: Frame {
            is_match,
            ethernet,
            kind,
            is_part: packet_kind == PacketKind::Data || (is_ip && layer.is_none()),
            is_syn_ack: traits.is_some_and(|traits| traits.kind == Kind::Opening && traits.is_from_server),
            data: if flow.protocol.has_ports() { end.saturating_sub(headers) } else { 0 },
        },
    })
}

/// Such as "TCP SYN" or "ICMP echo request".
fn transport_kind(bytes: &[u8], layer: &Layer, flow: Flow) -> Option<String> {
    const FLAGS: [(u8, &str); 4] = [(0x02, "SYN"), (0x01, "FIN"), (0x04, "RST"), (0x10, "ACK")];
    let [kind, code, .., flags]: [u8; 14] = bytes.read(layer.payload)?;
    Some(match flow.protocol {
        Protocol::Tcp => {
            let set = FLAGS.iter().filter(|(bit, _)| flags & bit != 0).map(|(_, name)| name);
            format!("TCP {}", itertools::join(set, "-")).trim_end().to_owned()
        }
        Protocol::Udp => "UDP".to_owned(),
        Protocol::Icmp => match (layer.ipv6, kind) {
            (false, 8) | (true, 128) => "ICMP echo request".to_owned(),
            (false, 0) | (true, 129) => "ICMP echo reply".to_owned(),
            (true, 135) => "ICMP neighbour solicitation".to_owned(),
            (true, 136) => "ICMP neighbour advertisement".to_owned(),
            _ => {
                let error = IcmpError { from: flow.source.ip(), to: flow.destination.ip(), kind, code };
                format!("ICMP {}", error.meaning())
            }
        },
        _ => format!("IP protocol {}", layer.protocol),
    })
}

/// Its ends, and what it is.
fn without_transport(bytes: &[u8], contents: &Contents) -> (Flow, String) {
    let start = contents.start;
    let v4 = |offset: usize| IpAddr::from(bytes.read::<[u8; 4]>(start + offset).unwrap_or_default());
    let v6 = |offset: usize| {
        IpAddr::from(bytes.read::<[u8; 16]>(start + offset).map_or(Ipv6Addr::UNSPECIFIED, Ipv6Addr::from))
    };
    let nowhere = IpAddr::from(Ipv4Addr::UNSPECIFIED);
    let fragment = || if contents.ip(bytes).is_some() { "IP, cut short" } else { "IP fragment" }.to_owned();
    let (protocol, source, destination, kind) = match contents.ethertype {
        ARP => {
            let kind = if bytes.get(start + 7) == Some(&1) { "ARP request" } else { "ARP reply" };
            (Protocol::Arp, v4(14), v4(24), kind.to_owned())
        }
        IPV4 => (Protocol::Other, v4(12), v4(16), fragment()),
        IPV6 => (Protocol::Other, v6(8), v6(24), fragment()),
        other => (Protocol::Other, nowhere, nowhere, format!("ethertype {other:#06x}")),
    };
    (
        Flow { protocol, source: SocketAddr::new(source, 0), destination: SocketAddr::new(destination, 0) },
        kind,
    )
}
