//! Joins a client's timeouts with what the server's node did not see.

use std::net::IpAddr;

use itertools::Itertools as _;

use super::{Timeline, episodes::Episode, timeline::UNWRITTEN_MS};
use crate::{
    explain::Finding,
    model::{CallFailure, FlowCount, FlowEvent, NodeHistory, Period},
};

/// Conntrack keeps a handshake that has no reply for two minutes. One reading of it speaks for this much of them.
pub const UNREPLIED_KEPT_MS: u64 = 100_000;

/// Both nodes must have been counting their drops, and no node may have a sign of these calls: a drop, or a handshake
/// that arrived.
pub(super) fn between_nodes(timeline: &Timeline, episode: &Episode) -> Option<Finding> {
    let is_timeout = |count: &FlowCount| count.event == FlowEvent::Failed(CallFailure::TimedOut);
    if episode.finding().is_some() || !episode.counts().all(is_timeout) || episode.failed_connections() < 2 {
        return None;
    }
    let mut ways = episode.failures.iter().map(|each| {
        Some((each.node, timeline.parties.node(each.count.servers().last()?.ip(), each.period)?))
    });
    let (from, to) = ways.all_equal_value().ok().flatten().filter(|(from, to)| from != to)?;
    let history =
        |node: &str| timeline.recording.histories().find(|(own, _)| *own == node).map(|(_, own)| own);
    let Period { first_ms, last_ms } = episode.period;
    let saw_its_drops = |history: &NodeHistory| {
        let has_all =
            |each: &Period| each.first_ms <= first_ms && last_ms <= each.last_ms.saturating_add(UNWRITTEN_MS);
        history.reduced_because.is_none() && history.covered.iter().any(has_all)
    };
    let knows_arrivals = history(to)?.arrivals_known.iter().any(|each| each.is_near(episode.period, 0));
    let servers = episode.counts().flat_map(FlowCount::servers).collect_vec();
    // As with a NodePort, the server's node may have put another address in the place of its own.
    let may_be_translated =
        servers.iter().any(|server| timeline.parties.is_nodes_own(server.ip(), to, episode.period));
    let is_from_there = |client: IpAddr| timeline.parties.node(client, episode.period) == Some(from);
    let is_sign = |count: &FlowCount| {
        matches!(count.event, FlowEvent::Dropped | FlowEvent::Unaccepted | FlowEvent::Unreplied)
            && count.period.is_some_and(|period| period.is_near(episode.period, UNREPLIED_KEPT_MS))
            && (count.ends.server.is_none_or(|server| servers.contains(&server))
                || (may_be_translated && count.ends.client.is_none_or(is_from_there)))
    };
    let has_sign = timeline.recording.histories().flat_map(|(_, history)| &history.failures).any(is_sign);
    (saw_its_drops(history(from)?) && saw_its_drops(history(to)?) && knows_arrivals && !has_sign)
        .then(|| Finding::lost_between(from, to, &timeline.calls(episode)))
}
