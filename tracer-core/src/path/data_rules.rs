//! The firewall rules on a handshake's way that only its data would meet.

use itertools::Itertools as _;

use crate::{
    journey::{Hop, HopKind, Journey},
    model::{DataRule, Fact, Query, RuleScope},
    recording::Mode,
    ruleset::{Terms, data_rules::is_narrow},
};

const MAX_NAMESPACES: usize = 32;

/// A real request meets those rules itself, and a check has too many paths.
fn stops_short(journey: &Journey) -> bool {
    let recording = journey.recording;
    journey.is_handshake()
        && journey.outcome.is_success()
        && !journey.probe.aim.is_auxiliary()
        && recording.mode() == Mode::Trace
        && !recording.steps.sends_requests()
}

/// With the host to ask.
pub fn queries<'a>(journeys: &[Journey<'a>]) -> impl Iterator<Item = (&'a str, Query)> {
    let hops = journeys.iter().filter(|journey| stops_short(journey)).flat_map(|journey| &journey.hops);
    let watched = hops.filter(|hop| hop.sighting.is_some()).map(|hop| (hop.node, hop.netns));
    watched.unique().take(MAX_NAMESPACES).map(|(node, netns)| (node, Query::DataRules(netns)))
}

/// Those whose addresses and ports fit this connection, each with the hop at which it would be met.
pub fn ahead_of<'a>(journey: &'a Journey<'a>) -> impl Iterator<Item = (&'a Hop<'a>, &'a DataRule)> {
    let hops = journey.hops.iter().filter(|hop| matches!(hop.kind, HopKind::Receive | HopKind::Transmit));
    hops.filter(|_| stops_short(journey)).flat_map(move |hop| {
        let rules = match journey.recording.fact(hop.node, &Query::DataRules(hop.netns)) {
            Some(Fact::DataRules(rules)) => &rules[..],
            _ => &[],
        };
        rules.iter().filter(move |rule| fits(journey, hop, rule)).map(move |rule| (hop, rule))
    })
}

/// A rule against certain content is usually meant for other traffic, unless it names this call's address or port.
pub fn is_aimed_at_the_call(rule: &DataRule) -> bool {
    rule.scope == RuleScope::AllData
        || (rule.scope == RuleScope::SomeContent && is_narrow(&Terms::of(&rule.text)))
}

fn fits(journey: &Journey, hop: &Hop, rule: &DataRule) -> bool {
    let flow = hop.packet.flow;
    let ends = [flow.source.ip(), flow.destination.ip()];
    let netns = journey.recording.host(hop.node).and_then(|host| host.netns(hop.netns));
    let terms = Terms::of(&rule.text);
    let ports = terms.destination_ports();
    hop.packet.tunnel.is_none()
        && rule.table.family != if flow.source.is_ipv6() { "ip" } else { "ip6" }
        && (!rule.is_for_own_traffic || netns.is_some_and(|netns| ends.iter().any(|&end| netns.has(end))))
        && terms
            .after(&["--sport", "sport"])
            .and_then(|port| port.parse().ok())
            .is_none_or(|port: u16| port == flow.source.port())
        && terms.ranges().all(|range| ends.iter().any(|end| range.contains(end)))
        && (ports.is_empty()
            || ports.iter().any(|&(first, last)| (first..=last).contains(&flow.destination.port())))
}
