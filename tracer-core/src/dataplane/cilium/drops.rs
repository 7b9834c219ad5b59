//! Cilium's reasons for a drop. Its programs note theirs in the packet, unless drop events are turned off. Then only its
//! counters tell, which count all traffic, so a reason is taken for a probe's only if no other was counted.

use itertools::Itertools as _;

use crate::{
    dataplane::{Meaning, NodeView},
    journey::{Ending, Journey},
    model::{DropCount, Fact, Query},
    words::list,
};

const REASONS: &[(u8, &str, Meaning)] = &[
    (132, "the source address is not the pod's", Meaning::NoPolicy),
    (133, "no policy allows it", Meaning::Policy),
    (136, "it needs fragmenting", Meaning::NoPolicy),
    (140, "a program is missing", Meaning::PodNotProgrammed),
    (151, "the address is stale or has no route", Meaning::NoPolicy),
    (155, "its conntrack map is full", Meaning::NoPolicy),
    (158, "the Service has no backend", Meaning::NoPolicy),
    (160, "it knows no tunnel to that node", Meaning::NoPolicy),
    (167, "it has no mapping to masquerade by", Meaning::NoPolicy),
    (169, "the route look-up failed", Meaning::NoPolicy),
    (171, "the sender's identity is invalid", Meaning::NoPolicy),
    (174, "a ClusterIP was called from outside", Meaning::NoPolicy),
    (177, "the load balancer's source ranges leave the client out", Meaning::NoPolicy),
    (181, "a policy denies it", Meaning::Policy),
    (182, "its VLAN is not allowed", Meaning::NoPolicy),
    (189, "a policy asks for authentication", Meaning::NoPolicy),
    (194, "no egress gateway is found", Meaning::NoPolicy),
    (195, "it is not encrypted", Meaning::NoPolicy),
    (196, "its TTL has run out", Meaning::NoPolicy),
    (197, "the other node has no id", Meaning::NoPolicy),
    (202, "the node's programs are not ready", Meaning::PodNotProgrammed),
    (203, "the pod's policy program is not ready", Meaning::PodNotProgrammed),
    (204, "the egress gateway has no address", Meaning::NoPolicy),
];
/// Other protocols at layers 2 to 4, and ICMP. Every node counts these, and no probe is among them.
const NOT_FOR_TCP_OR_UDP: [u8; 9] = [137, 139, 142, 143, 144, 145, 146, 166, 176];

/// From the notes for its program that reports drops. They end with the verdict and the place in its source, which tell
/// them from what other programs leave.
pub fn noted_reason([_, _, error, _, ending]: [u32; 5]) -> Option<u8> {
    const TC_ACT_SHOT: u8 = 2;
    let ([reason, _, 0, 0], [TC_ACT_SHOT, 1..=u8::MAX, line @ ..]) =
        (error.to_le_bytes(), ending.to_le_bytes())
    else {
        return None;
    };
    (is_drop_reason(reason) && line != [0, 0]).then_some(reason)
}

/// Lower numbers stand for packets that pass.
pub(super) const fn is_drop_reason(reason: u8) -> bool {
    matches!(reason, 2 | 130..)
}

pub(super) fn own_reason(journey: &Journey) -> Option<u8> {
    journey.drop()?.1.program_reason
}

fn counted<'a>(node: &NodeView<'a>, journey: &Journey) -> Vec<&'a DropCount> {
    let is_dropped = journey.ending() == Ending::Program && journey.drop().is_some();
    match node.recording.fact(node.name, &Query::CiliumDrops) {
        Some(Fact::Drops(counts)) if is_dropped => {
            counts.iter().filter(|each| !NOT_FOR_TCP_OR_UDP.contains(&each.reason)).collect()
        }
        _ => Vec::new(),
    }
}

fn known(reason: u8) -> Option<&'static (u8, &'static str, Meaning)> {
    REASONS.iter().find(|(number, ..)| *number == reason)
}

pub(super) fn meaning(node: &NodeView, journey: &Journey) -> Option<Meaning> {
    let meaning_of = |reason: u8| known(reason).map(|&(.., meaning)| meaning);
    match own_reason(journey) {
        Some(reason) => meaning_of(reason),
        None => counted(node, journey).iter().map(|count| meaning_of(count.reason)).all_equal_value().ok()?,
    }
}

pub(super) fn describe(node: &NodeView, journey: &Journey) -> Option<String> {
    let in_words = |reason: u8| {
        let words = known(reason).map_or(String::new(), |(_, words, _)| format!(", {words}"));
        format!("for reason {reason}{words}")
    };
    if let Some(reason) = own_reason(journey) {
        return Some(format!("Cilium on {} dropped this packet {}", node.name, in_words(reason)));
    }
    let counts = counted(node, journey);
    let each = counts.iter().map(|count| format!("{} {}", count.packets, in_words(count.reason)));
    (!counts.is_empty())
        .then(|| format!("Cilium on {} counted these drops during the trace: {}", node.name, list(each)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_notes_that_end_with_a_drop_and_its_place_give_a_reason() {
        let place = 1 << 8 | 2090 << 16;
        assert_eq!(noted_reason([4711, 815, 133, 77, 2 | place]), Some(133));
        assert_eq!(noted_reason([4711, 815, 133, 77, place]), None);
        assert_eq!(noted_reason([4711, 815, 133, 77, 2]), None);
        assert_eq!(noted_reason([4711, 815, 0x0a05_7a85, 77, 2 | place]), None);
        assert_eq!(noted_reason([0; 5]), None);
    }
}
