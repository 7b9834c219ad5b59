//! A packet that arrived with a wrong checksum.

use crate::{
    case::Case,
    journey::{HopKind, Journey},
};

/// The functions that check a checksum.
const CHECKERS: [&str; 6] = [
    "__udp4_lib_rcv",
    "__udp6_lib_rcv",
    "udp_queue_rcv_one_skb",
    "udpv6_queue_rcv_one_skb",
    "tcp_v4_rcv",
    "tcp_v6_rcv",
];

pub struct BadChecksum<'a> {
    pub sender: &'a str,
    pub device: &'a str,
    pub was_seen: bool,
}

pub fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<BadChecksum<'a>> {
    let (hop, drop_info) = journey.drop()?;
    let was_seen = drop_info.because(&["UDP_CSUM", "TCP_CSUM", "SKB_CSUM"]);
    // Without a reason: where the checksum is checked, on a node that has counted wrong ones during the trace.
    let is_likely = drop_info.is(&[], &CHECKERS)
        && journey.is_in_host_netns(hop)
        && case.network(hop)?.checksum_errors > 0;
    if !was_seen && !is_likely {
        return None;
    }
    let departure =
        journey.failing_leg().rfind(|each| journey.is_departure(each) && each.node != hop.node)?;
    let encap =
        journey.failing_leg().rfind(|each| each.kind == HopKind::Encap && each.node == departure.node);
    Some(BadChecksum { sender: departure.node, device: encap.unwrap_or(departure).device?, was_seen })
}
