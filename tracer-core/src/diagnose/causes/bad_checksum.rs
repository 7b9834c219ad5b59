//! The packet arrived with a wrong checksum. The sender's offload is the usual reason.

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::proposal::{Edits, Proposal},
    journey::{Ending, HopKind, Journey, needs::Need},
    words::quote,
};

pub const RULE: CauseRule = CauseRule::new(
    Of(Cause::BadChecksum),
    Endings::Only(&[Ending::Kernel, Ending::NoSocket, Ending::Switch]),
    |case, journey| Some(detect(case, journey)?.describe(case, journey).into()),
)
.needs(&[Need::Networks]);

const CHECKERS: [&str; 6] = [
    "__udp4_lib_rcv",
    "__udp6_lib_rcv",
    "udp_queue_rcv_one_skb",
    "udpv6_queue_rcv_one_skb",
    "tcp_v4_rcv",
    "tcp_v6_rcv",
];

struct BadChecksum<'a> {
    sender: &'a str,
    device: &'a str,
    was_seen: bool,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<BadChecksum<'a>> {
    let (hop, drop_info) = journey.drop()?;
    let was_seen = drop_info.because(&["UDP_CSUM", "TCP_CSUM", "SKB_CSUM"]);
    // Without a reason: where the checksum is checked, in a namespace that has counted wrong ones.
    let is_likely = drop_info.is(&[], &CHECKERS) && case.network(hop)?.checksum_errors > 0;
    if !was_seen && !is_likely {
        return None;
    }
    let departure =
        journey.failing_leg().rfind(|each| journey.is_departure(each) && each.node != hop.node)?;
    let encap =
        journey.failing_leg().rfind(|each| each.kind == HopKind::Encap && each.node == departure.node);
    Some(BadChecksum { sender: departure.node, device: encap.unwrap_or(departure).device?, was_seen })
}

impl BadChecksum<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let (device, hop) = (self.device, journey.end());
        let checksum = if hop.packet.tunnel.is_some() {
            "the tunnel's UDP checksum".to_owned()
        } else {
            format!("the {} checksum", hop.packet.flow.protocol)
        };
        let what = format!(
            "packets sent through {device} arrive with {checksum} wrong, and the receiver drops them. \
             Checksum offload on that device is the usual reason."
        );
        Hypothesis::on(self.sender, Cause::BadChecksum, what)
            .key(device)
            .observed_if(self.was_seen)
            .evidence([case.describe_end(journey)])
            .advice(
                "Turn the offload off, and keep it off with a udev rule or a systemd .link file. If that \
                 does not help, something on the way corrupts them.",
            )
            .run(
                case,
                [Proposal::repair(
                    Edits::Setting,
                    format!("ethtool -K {} tx-checksum-ip-generic off", quote(device)),
                )],
            )
    }
}
