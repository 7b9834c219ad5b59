//! Drops by connection tracking, which the kernel reports as it does a firewall's.

use super::FilterFault;
use crate::{
    case::Case,
    journey::{HopKind, Journey, Origin, Translation, rules},
    model::{KernelCheck, Leg, PacketKind},
};

pub const LIMIT: &str = "net/netfilter/nf_conntrack_max";
pub const COUNT: &str = "net/netfilter/nf_conntrack_count";

pub struct FullTable {
    pub count: u64,
    pub limit: u64,
    pub was_seen: bool,
}

pub fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<FilterFault<'a>> {
    full_table(case, journey).map(FilterFault::ConntrackFull).or_else(|| {
        let has_clashed = refused_insert(case, journey) || is_counted_as_clash(case, journey);
        has_clashed.then(|| FilterFault::ConntrackClash { is_masqueraded: is_masqueraded(case, journey) })
    })
}

fn full_table<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<FullTable> {
    let (hop, check) = (journey.end(), case.stopped_by(journey));
    if check.is_some_and(|check| *check != KernelCheck::Conntrack) {
        return None;
    }
    let was_seen = check.is_some() || journey.was_traced_at(hop);
    let network = case.network(hop)?;
    let (count, limit) = (network.setting(COUNT)?, network.setting(LIMIT)?);
    // Some entries have expired since the drop. A limit of zero is none.
    let is_full = limit != 0 && count >= limit - limit / 50;
    (is_full && rules::rule_behind(case.recording, hop).is_none()).then_some(FullTable {
        count,
        limit,
        was_seen,
    })
}

/// Whether kprobes saw conntrack refuse to add the connection.
pub fn refused_insert<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> bool {
    case.stopped_by(journey) == Some(&KernelCheck::ConntrackInsert)
}

/// For real packets. The counter of failed inserts must account for these drops, and not merely have moved.
fn is_counted_as_clash(case: &Case, journey: &Journey) -> bool {
    let hop = journey.end();
    let kind = hop.sighting.and_then(|sighting| sighting.sample).map(|sample| sample.kind);
    journey.origin() != Origin::Sent
        && journey.is_in_host_netns(hop)
        && hop.is_plain_request()
        && matches!(kind, Some(PacketKind::Opening | PacketKind::Datagram))
        && case
            .recording
            .part
            .as_ref()
            .is_some_and(|part| part.clashes > 0 && part.clashes >= part.packets / 2)
        && rules::rule_behind(case.recording, hop).is_none()
}

fn is_masqueraded(case: &Case, journey: &Journey) -> bool {
    let hop = journey.end();
    case.recording.host(hop.node).is_some_and(|host| host.netns.has(hop.packet.flow.source.ip()))
        || journey.leg(Leg::Request).any(|each| matches!(each.kind, HopKind::Translate(Translation::Snat, _)))
}
