//! Netfilter dropped the packet, and no rule was traced. That is taken for the firewall only where
//! netfilter's other reasons are ruled out.

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    journey::{HopKind, Journey, Origin, needs::Need, netfilter_hook, rules},
    model::{Fact, Hook, Leg, Protocol, SourceKind},
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::Firewall), Endings::NETFILTER, |case, journey| {
    if let Some(telling) = traced_alike(case, journey).or_else(|| retry_that_failed_later(case, journey)) {
        return super::explain(case, telling);
    }
    Some(detect(case, journey)?.describe(case, journey).into())
})
.needs(&[Need::DroppingRule, Need::Networks]);

/// Why the rule has no name.
enum Unnamed<'a> {
    /// The rule trace or the listing failed, with this error.
    Failed(&'a str),
    TraceOff,
    NotDroppedAgain,
    UnmarkedReply,
    EventsLost,
}

/// For a probe that was dropped before the rules were traced, and whose retries drew other backends: one that was
/// dropped in the same way afterwards.
fn traced_alike<'j, 'a>(case: &'j Case<'a>, journey: &Journey<'a>) -> Option<&'j Journey<'a>> {
    if !journey.lacks_rule_trace() {
        return None;
    }
    case.journeys.iter().find(|each| {
        each.manner() == journey.manner()
            && each.dropped_by_netfilter()
            && each.was_traced_at(each.end())
            && !each.lacks_rule_trace()
    })
}

/// A retry to the same server that netfilter let pass, and that failed all the same. The first drop was then not
/// what keeps clients out: NAT drops one packet, for example, whose port has an old entry from before a route changed.
fn retry_that_failed_later<'j, 'a>(case: &'j Case<'a>, journey: &Journey<'a>) -> Option<&'j Journey<'a>> {
    if !journey.lacks_rule_trace() {
        return None;
    }
    case.journeys.iter().find(|each| {
        each.probe.retried() == Some(journey.probe.id)
            && each.destination() == journey.destination()
            && each.has_failed()
            && !each.dropped_by_netfilter()
    })
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Unnamed<'a>> {
    if case.stopped_by(journey).is_some() {
        return None;
    }
    let hop = Some(journey.end()).filter(|hop| rules::rule_behind(case.recording, hop).is_none())?;
    let host = case.recording.hosts.get(hop.node)?;
    let failure = host
        .attachments
        .iter()
        .filter(|each| each.hook == Hook::RuleTrace)
        .find_map(|each| each.failure.as_ref());
    let is_untraced_reply = hop.packet.leg == Leg::Reply
        && (journey.probe.source.kind == SourceKind::Here
            || hop.packet.reset
            || hop.packet.flow.protocol == Protocol::Udp);
    let unreadable = rules::queries(case.recording, hop).iter().find_map(|query| {
        match case.recording.fact(hop.node, query) {
            Some(Fact::Unknown(why)) => Some(why),
            _ => None,
        }
    });
    let unnamed = match failure.or(unreadable) {
        Some(error) => Unnamed::Failed(error),
        None if !case.setup.options.rule_trace => Unnamed::TraceOff,
        None if journey.origin() != Origin::Sent || journey.is_untraced(hop) => Unnamed::NotDroppedAgain,
        None if is_untraced_reply => Unnamed::UnmarkedReply,
        None if host.lost_events > 0 => Unnamed::EventsLost,
        None => return None,
    };
    let network = case.network(hop)?;
    let (count, limit) = (
        network.setting("net/netfilter/nf_conntrack_count"),
        network.setting("net/netfilter/nf_conntrack_max"),
    );
    let is_nearly_full = count.zip(limit).is_some_and(|(count, limit)| count >= limit - limit / 10);
    let is_routable = journey.lookup(hop, true)?.usable().is_some();
    (!is_nearly_full && !network.firewall_tables.is_empty() && is_routable).then_some(unnamed)
}

impl Unnamed<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let hop = journey.end();
        let why = match *self {
            Self::Failed(error) => error,
            Self::TraceOff => "--no-rule-trace was given",
            Self::NotDroppedAgain => "no such packet was dropped again while the rules were traced",
            Self::UnmarkedReply => "the rules cannot be traced for this kind of reply",
            Self::EventsLost => "events were lost",
        };
        let hook = journey
            .failing_leg()
            .rev()
            .find_map(|each| if let HopKind::Netfilter(hook) = each.kind { Some(hook) } else { None });
        let place = hook.map_or(String::new(), |hook| format!(" in the {} hook", netfilter_hook(hook)));
        Hypothesis::on(
            hop.node,
            Cause::Firewall,
            format!(
                "the firewall{} drops {}{place}. The rule could not be named: {why}.",
                case.inside(hop),
                case.traffic_at(hop)
            ),
        )
        .key("unnamed")
        .evidence([case.describe_end(journey)])
        .inferred()
        .advice(
            "Find the DROP or REJECT whose counter grows as a client retries, in `iptables-save -c`, \
             `iptables-legacy-save -c` or `nft list ruleset`, and accept this traffic ahead of it.",
        )
    }
}
