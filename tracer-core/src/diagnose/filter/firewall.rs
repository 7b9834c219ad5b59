//! A drop by a firewall rule or a chain's policy, named as closely as the trace allows.

use super::{FilterFault, conntrack};
use crate::{
    case::{Case, clients, rate_limits},
    diagnose::{
        Divergence, Likeness,
        route::{self, RouteFault},
    },
    journey::{Hop, Journey, Origin, rules},
    model::{Aim, Fact, Hook, KernelCheck, Leg, Lookup, Protocol, RateLimit, SourceKind},
    ruleset::proxy,
};

/// Why the rule has no name.
pub enum Unnamed<'a> {
    /// The rule trace or the listing failed, with this error.
    Failed(&'a str),
    TraceOff,
    NotDroppedAgain,
    UnmarkedReply,
    EventsLost,
}

pub fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Divergence<'a>> {
    let Some(rule) = rules::rule_behind(case.recording, journey.end()) else {
        return without_rule(case, journey);
    };
    let drops_invalid = rule.terms().is_some_and(|terms| terms.names_invalid());
    let fault = if drops_invalid && journey.origin() != Origin::Sent {
        FilterFault::InvalidPacket(rule)
    } else if limit_used_up(case, journey).is_some() {
        return Some(Divergence::Undecided);
    } else if drops_invalid && let Some(sender) = route::sender_of_stray_reply(case, journey) {
        // A node is right to drop what another should not have sent it.
        return Some(Divergence::Route(RouteFault::RepliesThroughThirdNode { sender, rule }));
    } else if let Some(is_local) =
        proxy::refuses_empty_service(&rule.hit.table.name, &rule.hit.chain, &rule.text())
            .filter(|_| case.service().is_none())
    {
        FilterFault::NoBackends { rule, is_local }
    } else if passes_as_itself(case, journey) {
        FilterFault::OnlyThroughNodePorts(rule)
    } else {
        FilterFault::Rule(rule)
    };
    Some(Divergence::Filter(fault))
}

fn without_rule<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Divergence<'a>> {
    let stopped_by = case.stopped_by(journey);
    if let Some(
        check @ (KernelCheck::Nftables(_)
        | KernelCheck::IptablesLegacy { .. }
        | KernelCheck::EbtablesLegacy { .. }),
    ) = stopped_by
    {
        return Some(Divergence::Filter(FilterFault::Chain(check)));
    }
    if let Some(witness) = later_witness(case, journey) {
        return Divergence::of_witness(case, witness, Likeness::SamePlace);
    }
    let unnamed =
        why_unnamed(case, journey).filter(|_| stopped_by.is_none() && has_no_other_reason(case, journey))?;
    Some(Divergence::Filter(FilterFault::Unnamed(unnamed)))
}

/// For a probe that was dropped before the rules were traced, a later one that shows more:
///
/// - one that was dropped in the same way, if this one's retries drew other backends; or else
/// - a retry that netfilter let pass, and that failed all the same. The first drop is then not what keeps clients out.
///   NAT drops one packet, for example, whose port has an old entry from before a route changed.
fn later_witness<'a>(case: &'a Case<'a>, journey: &Journey) -> Option<&'a Journey<'a>> {
    if !journey.lacks_rule_trace() {
        return None;
    }
    let dropped_alike = case.journeys.iter().find(|each| {
        each.manner() == journey.manner()
            && each.dropped_by_netfilter()
            && each.was_traced_at(each.end())
            && !each.lacks_rule_trace()
    });
    dropped_alike.or_else(|| {
        case.journeys.iter().find(|each| {
            each.probe.retried() == Some(journey.probe.id)
                && each.destination() == journey.destination()
                && each.has_failed()
                && !each.dropped_by_netfilter()
        })
    })
}

/// `None` if the rules were traced for this packet, and none dropped it.
fn why_unnamed<'a>(case: &'a Case<'a>, journey: &Journey) -> Option<Unnamed<'a>> {
    let hop = journey.end();
    let host = case.recording.hosts.get(hop.node)?;
    let failure = host
        .attachments
        .iter()
        .filter(|each| each.hook == Hook::RuleTrace)
        .find_map(|each| each.failure.as_ref());
    let unreadable = rules::queries(case.recording, hop).iter().find_map(|query| {
        match case.recording.fact(hop.node, query) {
            Some(Fact::Unknown(why)) => Some(why),
            _ => None,
        }
    });
    let is_unmarked_reply = hop.packet.leg == Leg::Reply
        && (journey.probe.source.kind == SourceKind::Here
            || hop.packet.reset
            || hop.packet.flow.protocol == Protocol::Udp);
    match failure.or(unreadable) {
        Some(error) => Some(Unnamed::Failed(error)),
        None if !case.setup.options.rule_trace => Some(Unnamed::TraceOff),
        None if journey.origin() != Origin::Sent || journey.is_untraced(hop) => {
            Some(Unnamed::NotDroppedAgain)
        }
        None if is_unmarked_reply => Some(Unnamed::UnmarkedReply),
        None => (host.lost_events > 0).then_some(Unnamed::EventsLost),
    }
}

/// Netfilter also drops for a full conntrack table, and for a translation that has no route.
fn has_no_other_reason(case: &Case, journey: &Journey) -> bool {
    let Some(network) = case.network(journey.end()) else { return false };
    let usage = network.setting(conntrack::COUNT).zip(network.setting(conntrack::LIMIT));
    let is_nearly_full = usage.is_some_and(|(count, limit)| count >= limit - limit / 10);
    let is_routable = journey.lookup(journey.end(), true).and_then(Lookup::usable).is_some();
    !is_nearly_full && !network.firewall_tables.is_empty() && is_routable
}

/// The rate limit that dropped a probe, if other probes that it let pass have counted against it.
pub fn limit_used_up<'a>(case: &'a Case<'a>, journey: &Journey) -> Option<&'a RateLimit> {
    let (recording, end) = (case.recording, journey.end());
    let rule = rules::rule_behind(recording, end).filter(|_| journey.origin() == Origin::Sent)?;
    let refusal = (rule.hit.chain.clone(), rule.text());
    let has_counted = |limit: &RateLimit, other: &Journey| {
        let is_alike = |hop: &Hop| {
            hop.node == end.node
                && (!limit.is_per_source || hop.packet.flow.source.ip() == end.packet.flow.source.ip())
        };
        other.outcome.is_success()
            && rate_limits::applies(recording, (end.node, limit), other.probe)
            && other.leg(Leg::Request).any(is_alike)
    };
    let own = rate_limits::all(recording).into_iter().filter(|&(node, limit)| {
        node == end.node
            && limit.refusal == refusal
            && rate_limits::applies(recording, (node, limit), journey.probe)
    });
    own.map(|(_, limit)| limit).find(|limit| case.journeys.iter().any(|other| has_counted(limit, other)))
}

/// Whether the named pod was dropped through a NodePort, where it has a node's address, and gets through by the ClusterIP.
fn passes_as_itself(case: &Case, journey: &Journey) -> bool {
    journey.probe.source.requested
        && clients::is_pods_node_port_call(case, journey)
        && clients::single(case, journey).is_err()
        && case.journeys.iter().any(|other| {
            other.probe.source == journey.probe.source
                && other.probe.aim == Aim::ClusterIp
                && other.destination() == journey.destination()
                && other.outcome.is_success()
        })
}
