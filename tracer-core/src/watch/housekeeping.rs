//! The frees that every healthy node reports, and that cost nobody a packet.

use std::net::IpAddr;

use crate::{
    journey::never_fatal,
    model::{DropInfo, Leg, LinkRole, PacketKind, Sighting},
    plan::check::pairs,
    recording::Recording,
};

/// The sender of a packet that is too big is told, and sends less.
const ORDINARY: [&str; 5] = ["DUP_FRAG", "IPV6DISABLED", "PKT_TOO_BIG", "SOCKET_CLOSE", "UNHANDLED_PROTO"];

/// TCP reports every duplicate and late segment. These are its reasons that lose something.
const TCP_LOSSES: [&str; 5] = ["TCP_LISTEN_OVERFLOW", "TCP_CSUM", "TCP_MD5", "TCP_AO", "TCP_MINTTL"];

/// Where a free without a reason is a loss.
const DROPPERS: [&str; 21] = [
    "__dev_queue_xmit",
    "__netif_receive_skb_core",
    "__udp4_lib_rcv",
    "__udp6_lib_rcv",
    "enqueue_to_backlog",
    "ip6_forward",
    "ip6_pkt_drop",
    "ip_error",
    "ip_finish_output2",
    "ip_forward",
    "ip_rcv_finish_core",
    "ip_tunnel_xmit",
    "kfree_skb_list",
    "sch_handle_egress",
    "sch_handle_ingress",
    "udp_queue_rcv_one_skb",
    "udpv6_queue_rcv_one_skb",
    "vxlan_rcv",
    "vxlan_xmit",
    "vxlan_xmit_one",
    "wg_xmit",
];

/// As far as the kernel's own words tell.
pub fn is_ordinary(drop_info: &DropInfo) -> bool {
    let function = drop_info.function.as_deref().unwrap_or_default();
    match &drop_info.reason {
        _ if drop_info.by_netfilter() || drop_info.for_want_of_a_neighbour() => false,
        _ if never_fatal(drop_info) => true,
        // A bridge's flood that found no other port, and not a tunnel that lacks a peer.
        Some(reason) if reason == "NO_TX_TARGET" => !function.contains("vxlan"),
        // What a sniffer does not want of its copies, and not what a cgroup program keeps from a server.
        Some(reason) if reason == "SOCKET_FILTER" => {
            !(function.starts_with("tcp") || function.contains("udp"))
        }
        Some(reason) if reason.starts_with("TCP_") => !TCP_LOSSES.iter().any(|loss| reason.starts_with(loss)),
        Some(reason) => ORDINARY.contains(&reason.as_str()) || drop_info.as_meant_for_another_host(),
        None => !(drop_info.is(&[], &DROPPERS) || drop_info.for_want_of_a_socket()),
    }
}

/// Whatever the packet was. A free that has neither a reason nor a function may be anything.
pub fn is_always_ordinary(drop_info: &DropInfo) -> bool {
    is_ordinary(drop_info)
        && (drop_info.reason.is_some() || drop_info.function.is_some())
        && !drop_info.because(&["IPV6DISABLED"])
        && !drop_info.for_want_of_a_socket()
        && !drop_info.as_meant_for_another_host()
}

/// Another trace's, which is aimed at a closed port on purpose: a padded SYN, or one that tests a pair of nodes.
pub fn is_probe(sighting: &Sighting, kind: PacketKind) -> bool {
    const LONGEST_SYN: u32 = 500;
    kind == PacketKind::Opening
        && (sighting.capture.length > LONGEST_SYN || sighting.packet.flow.destination.port() == pairs::PORT)
}

pub fn covers(
    recording: &Recording,
    host: &str,
    sighting: &Sighting,
    drop_info: &DropInfo,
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
        _ if to.is_multicast() || is_broadcast || is_probe(sighting, kind) => true,
        // What makes that reason ordinary is the LAN's multicast.
        _ if drop_info.because(&["IPV6DISABLED"]) => false,
        // The connection is over either way.
        PacketKind::Closing | PacketKind::Refusal | PacketKind::Reset => true,
        // Late for a socket that has closed. If that broke a connection, its reset shows it.
        _ if drop_info.for_want_of_a_socket() => !is_call,
        // What comes out of a tunnel was sent to this node alone.
        _ if drop_info.as_meant_for_another_host() => !link.is_some_and(|link| link.role == LinkRole::Tunnel),
        _ => is_ordinary(drop_info),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_that_is_harmless_in_one_place_is_a_loss_in_another() {
        let cases = [
            (Some("NO_TX_TARGET"), "br_flood", "vxlan_xmit"),
            (Some("SOCKET_FILTER"), "packet_rcv", "tcp_v4_rcv"),
            (None, "unix_release_sock", "wg_xmit"),
        ];
        for (reason, harmless, fatal) in cases {
            let drop_info = |function: &str| DropInfo {
                reason: reason.map(str::to_owned),
                function: Some(function.to_owned()),
                program_reason: None,
            };
            assert!(is_ordinary(&drop_info(harmless)) && !is_ordinary(&drop_info(fatal)), "{reason:?}");
        }
    }
}
