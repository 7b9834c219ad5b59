//! The facts that would explain the journeys so far: those that the stages and data planes declare.

use crate::{
    case::Case,
    case::{balancers, counters},
    dataplane::NodeView,
    diagnose::{destination::endpoints, queries_for_rewrites},
    journey::{
        HopKind, Journey,
        losses::Place,
        needs::{Need, firewall_program},
        rules,
        timing::NOTICEABLE,
    },
    model::{Aim, HttpResult, Query},
    path::{data_rules, deciding_state, reads},
    recording::{Mode, Recording},
};
pub use crate::{journey::needs::twin_table, path::reads::are_read};

/// Naming a translation's rule runs a program on the node, so past this many probes only failed ones get it.
const NAMED_IN_FULL: usize = 256;
const NAMED_ON_MANY_NODES: usize = 32;

pub fn wanted<'a>(recording: &'a Recording, journeys: &[Journey<'a>]) -> Vec<(&'a str, Query)> {
    let mut wanted = Vec::new();
    let named = if super::is_large(recording) { NAMED_ON_MANY_NODES } else { NAMED_IN_FULL };
    for (index, journey) in journeys.iter().filter(|journey| !journey.is_padded()).enumerate() {
        // A printed path names the rule behind each translation.
        if recording.mode() == Mode::Trace && (index < named || journey.has_failed()) {
            for hop in journey.hops.iter().filter(|hop| matches!(hop.kind, HopKind::Translate(..))) {
                wanted.extend(rules::queries(recording, hop).into_iter().map(|query| (hop.node, query)));
            }
        }
        wanted.extend(queues(journey));
        wanted.extend(journey.translation_query());
        wanted.extend(journey.translated_from_node().map(|hop| (hop.node, Query::Listeners(hop.netns))));
        for (hop, hits) in journey.one_way_stays() {
            wanted.extend(Need::Networks.queries(journey));
            let filters = hits.iter().filter(|hit| hit.table.name != "nat");
            wanted.extend(filters.map(|hit| {
                (hop.node, Query::Rules { netns: hit.netns, table: hit.table.clone(), chain: None })
            }));
        }
        if journey.has_failed() {
            wanted.extend(reads::needed_for(journey).into_iter().flat_map(|need| need.queries(journey)));
            wanted.extend(Case::without_journeys(recording).into_iter().flat_map(|case| {
                [deciding_state::queries(&case, journey), queries_for_rewrites(&case, journey)].concat()
            }));
            let nodes = journey.nodes_involved().into_iter();
            wanted.extend(nodes.flat_map(|node| NodeView::on_way_of(journey, node).queries(journey)));
        }
    }
    wanted.extend(for_large_packets(recording, journeys));
    wanted.extend(super::proxies::queries(recording, journeys));
    wanted.extend(data_rules::queries(journeys));
    wanted.extend(balancers::queries(recording));
    wanted.extend(Case::without_journeys(recording).as_ref().and_then(endpoints::queries));
    wanted.extend(counters::first_readings(recording, journeys));
    wanted.extend(journeys.iter().filter_map(|journey| {
        Some((journey.probe.source.host.as_str(), reads::node_name_lookup(journey)?.1))
    }));
    wanted
}

/// For the full-size probes that were lost, and the requests that stalled.
fn for_large_packets<'a>(recording: &'a Recording, journeys: &[Journey<'a>]) -> Vec<(&'a str, Query)> {
    let Some(case) = Case::without_journeys(recording) else { return Vec::new() };
    // A policy drops a new connection on the way back as a matter of course, and its table can be large.
    let is_expected =
        |journey: &Journey| journey.probe.aim == Aim::WayBack && !case.cluster().policies.is_empty();
    let lost = journeys.iter().filter(|each| {
        each.is_padded() && !each.outcome.is_success() && !each.was_told_too_big() && !is_expected(each)
    });
    let unsent = journeys.iter().filter(|each| each.is_too_long_to_send()).map(|each| &each.probe.source);
    let mut wanted: Vec<_> =
        unsent.map(|source| (source.host.as_str(), Query::Network(source.netns))).collect();
    for journey in lost.clone() {
        let needs = [Need::DroppingRule, Need::LastDevice, Need::Networks];
        wanted.extend(needs.into_iter().flat_map(|need| need.queries(journey)));
        wanted.extend(queries_for_rewrites(&case, journey));
    }
    let may_need_clamp = lost.clone().any(|journey| !journey.dropped_by_netfilter())
        || recording.steps.results.values().any(HttpResult::has_stalled);
    if may_need_clamp {
        let hosts = recording.known_hosts();
        wanted.extend(hosts.flat_map(|(name, host)| firewall_program(recording, name, host.netns.id)));
    }
    wanted
}

/// The qdiscs that dropped it, or may have held it up.
pub(super) fn queues<'a>(journey: &Journey<'a>) -> Vec<(&'a str, Query)> {
    let slow = journey.steps().filter(|step| step.lapse.duration() >= NOTICEABLE);
    let held = slow
        .flat_map(|step| journey.queues(&step))
        .filter_map(|hop| Some((hop.node, hop.netns, hop.device?)));
    let dropped = journey.first_loss().and_then(|loss| match loss.place {
        Place::Qdisc { node, netns, device } => Some((node, netns, device)),
        _ => None,
    });
    held.chain(dropped)
        .map(|(node, netns, device)| (node, Query::Qdisc { netns, device: device.to_owned() }))
        .collect()
}
