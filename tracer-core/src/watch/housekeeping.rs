//! The frees that every healthy node reports, and that cost nobody a packet.

use std::net::IpAddr;

use crate::{
    journey::never_fatal,
    model::{Freed, Leg, LinkRole, PacketKind, Sighting},
    recording::Recording,
};

const ORDINARY: [&str; 7] = [
    "DUP_FRAG",
    "IPV6DISABLED",
    // The sender is told, and sends less.
    "PKT_TOO_BIG",
    "SOCKET_CLOSE",
    // What a sniffer or a DHCP client does not want of its copies.
    "SOCKET_FILTER",
    "UNHANDLED_PROTO",
    // A flood that found no other port.
    "NO_TX_TARGET",
];

/// TCP reports every duplicate and late segment. These are its reasons that lose something.
const TCP_LOSSES: [&str; 5] = ["TCP_LISTEN_OVERFLOW", "TCP_CSUM", "TCP_MD5", "TCP_AO", "TCP_MINTTL"];

/// Where a free without a reason is a loss.
const DROPPERS: [&str; 14] = [
    "__dev_queue_xmit",
    "__netif_receive_skb_core",
    "__udp4_lib_rcv",
    "__udp6_lib_rcv",
    "ip6_forward",
    "ip6_pkt_drop",
    "ip_error",
    "ip_forward",
    "ip_rcv_finish_core",
    "kfree_skb_list",
    "sch_handle_egress",
    "sch_handle_ingress",
    "udp_queue_rcv_one_skb",
    "udpv6_queue_rcv_one_skb",
];

/// As far as the kernel's own words tell.
pub fn is_ordinary(freed: &Freed) -> bool {
    match &freed.reason {
        _ if freed.by_netfilter() || freed.for_want_of_a_neighbour() => false,
        _ if never_fatal(freed) => true,
        Some(reason) if reason.starts_with("TCP_") => !TCP_LOSSES.iter().any(|loss| reason.starts_with(loss)),
        Some(reason) => ORDINARY.contains(&reason.as_str()) || freed.as_meant_for_another_host(),
        None => !(freed.is(&[], &DROPPERS) || freed.for_want_of_a_socket()),
    }
}

pub fn covers(
    recording: &Recording,
    host: &str,
    sighting: &Sighting,
    freed: &Freed,
    kind: PacketKind,
) -> bool {
    let (packet, to) = (sighting.packet, sighting.packet.flow.destination.ip());
    let link = sighting.device.as_ref().and_then(|name| recording.link(host, sighting.netns, name));
    let is_broadcast = to == IpAddr::from([255; 4])
        || link.is_some_and(|link| {
            link.addresses.iter().any(|own| own.hosts().nth(2).is_some() && own.broadcast() == to)
        });
    let is_call = packet.leg == Leg::Request && matches!(kind, PacketKind::Opening | PacketKind::Datagram);
    match kind {
        _ if to.is_multicast() || is_broadcast => true,
        // The connection is over either way.
        PacketKind::Closing | PacketKind::Refusal | PacketKind::Reset => true,
        // Late for a socket that has closed. If that broke a connection, its reset shows it.
        _ if freed.for_want_of_a_socket() => !is_call,
        // What comes out of a tunnel was sent to this node alone.
        _ if freed.as_meant_for_another_host() => !link.is_some_and(|link| link.role == LinkRole::Tunnel),
        _ => is_ordinary(freed),
    }
}
