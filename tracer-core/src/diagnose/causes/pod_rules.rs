//! Where a CNI routes by policy, each pod has routing rules of its own. This pod lacks one that its neighbours have.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools as _;

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Mechanism};
use crate::{
    case::proposal::{Edits, Proposal},
    case::routing,
    journey::{Hop, HopKind, Journey, needs::Need},
    model::{LinkRole, MAIN_TABLE, Route, RouteKind, RoutingRule},
};

pub const RULE: CauseRule = CauseRule::new(Mechanism::PodRule, Endings::ANY, |case, journey| {
    Some(
        routing::routed_at(journey)
            .into_iter()
            .find_map(|hop| detect(case, journey, hop))?
            .describe(case, journey)
            .into(),
    )
})
.needs(&[Need::Networks]);

/// The pod has its rule, and the table that it names has lost its routes.
pub const EMPTY_TABLE: CauseRule = CauseRule::new(Mechanism::PodRule, Endings::ANY, |case, journey| {
    let first =
        journey.failing_leg().next().filter(|hop| !journey.is_in_host_netns(hop) && !journey.arrived())?;
    let (node, pod, to) = (first.node, first.packet.flow.source.ip(), first.packet.flow.destination.ip());
    let network = case.recording.host_network(node).filter(|_| !journey.is_known(to))?;
    let rule = network.rules.iter().find(|rule| {
        rule.from == Some(pod.into()) && rule.action == RouteKind::Unicast && rule.covers(Some(pod), to)
    })?;
    let sent = journey.failing_leg().rfind(|hop| {
        hop.node == node
            && hop.kind == HopKind::Transmit
            && journey.is_in_host_netns(hop)
            && hop.packet.flow.source.ip() == pod
    })?;
    let taken = routing::route_taken(journey, sent)
        .filter(|_| network.routes.iter().all(|route| route.table != rule.table))?;
    let what = format!(
        "routing rule {} sends the packets of {pod}{} to table {}, which is empty, so they take `{taken}` \
         and are lost.",
        rule.priority,
        case.whose(pod),
        rule.table
    );
    let hypothesis = Hypothesis::on(node, Cause::Misrouted, what)
        .key(("empty table", rule.table))
        .evidence([case.describe_end(journey)])
        .inferred();
    Some(
        hypothesis
            .advice(
                "That table is for the card that the pod's address belongs to, and its routes go when the \
                 card loses its address. Restore both, as a restart of the CNI's agent does, and keep the \
                 network manager away from that card.",
            )
            .into(),
    )
})
.needs(&[Need::Networks]);

struct MissingRule<'a> {
    node: &'a str,
    pod: IpAddr,
    /// It is the rule for the pod's own packets, and not for those to it.
    is_from: bool,
    model: &'a RoutingRule,
    taken: Option<&'a Route>,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>, hop: &Hop<'a>) -> Option<MissingRule<'a>> {
    let (host, network) = (case.recording.host(hop.node)?, case.network(hop)?);
    let (query, taken) = (journey.route_query(hop, false), journey.lookup(hop, false)?.usable());
    let rule_of = |pod: IpAddr, is_from: bool| {
        let is_its = |rule: &&RoutingRule| (if is_from { rule.from } else { rule.to }) == Some(pod.into());
        network.rules.iter().filter(|rule| rule.action == RouteKind::Unicast).find(is_its)
    };
    let neighbours = |pod: IpAddr| {
        let addresses = host.pods.iter().flat_map(crate::model::Netns::addresses).map(|own| own.addr());
        addresses.filter(move |&other| {
            other != pod && other.is_ipv6() == pod.is_ipv6() && case.pod_name(other).is_some()
        })
    };
    let lacks = |pod: IpAddr, is_from: bool| host.pod_with(pod).is_some() && rule_of(pod, is_from).is_none();
    let (from, to) = (query.from, query.to.ip());
    let is_diverted = taken.is_none_or(|route| route.table != MAIN_TABLE);
    if lacks(to, false) && is_diverted && !journey.arrived() {
        let model = neighbours(to).find_map(|other| rule_of(other, false))?;
        return Some(MissingRule { node: hop.node, pod: to, is_from: false, model, taken });
    }
    let is_lost = journey.end().node == hop.node
        && journey.is_departure(journey.end())
        && journey.end().packet.flow.source.ip() == from;
    let taken_device = taken.filter(|_| lacks(from, true) && is_lost)?.device.as_deref();
    let device_of = |rule: &RoutingRule| network.covering(rule.table, to).next()?.device.as_deref();
    let theirs = neighbours(from).map(|other| rule_of(other, true)).collect_vec();
    // Only the pods on a second card have such a rule, and a pod's own traffic shows which card is its.
    let model = match card_of(case, hop.node, from) {
        Some(card) => theirs.into_iter().flatten().find(|rule| device_of(rule) == Some(card))?,
        None => theirs
            .iter()
            .map(|rule| rule.map(|rule| rule.table))
            .all_equal()
            .then_some(*theirs.first()?)??,
    };
    (device_of(model) != taken_device).then_some(MissingRule {
        node: hop.node,
        pod: from,
        is_from: true,
        model,
        taken,
    })
}

/// The uplink by which packets for this pod came in.
fn card_of<'a>(case: &Case<'a>, node: &str, pod: IpAddr) -> Option<&'a str> {
    case.journeys.iter().find_map(|journey| {
        let is_arrival = |hop: &&Hop| {
            (hop.node, hop.kind, hop.packet.outer().destination.ip()) == (node, HopKind::Receive, pod)
                && journey.is_in_host_netns(hop)
                && journey.link(hop).is_some_and(|link| link.role == LinkRole::Uplink)
        };
        journey.hops.iter().find(is_arrival)?.device
    })
}

impl MissingRule<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let &Self { node, pod, is_from, model, taken } = self;
        let (side, family) = (if is_from { "from" } else { "to" }, if pod.is_ipv6() { " -6" } else { "" });
        let rule = |address: Option<IpNet>| {
            let other = if is_from {
                model.to.map(|to| format!(" to {to}"))
            } else {
                model.from.map(|from| format!(" from {from}"))
            };
            format!(
                "priority {} {side} {}{} lookup {}",
                model.priority,
                address.iter().join(""),
                other.unwrap_or_default(),
                model.table
            )
        };
        let way = taken.map_or("find no route".to_owned(), |route| format!("take `{route}`"));
        let what = format!(
            "{pod}{} lacks the routing rule that its neighbours have, so packets {side} it {way}.",
            case.whose(pod)
        );
        Hypothesis::on(node, Cause::Misrouted, what)
            .key((pod, is_from))
            .evidence([
                format!(
                    "another pod on {node} has the rule `{}`",
                    rule(if is_from { model.from } else { model.to })
                ),
                case.describe_end(journey),
            ])
            .inferred()
            .advice(
                "The CNI adds that rule when a pod starts, and something has removed it. systemd-networkd \
                 does, unless ManageForeignRoutingPolicyRules is off. Recreate the pod, or put the rule \
                 back:",
            )
            .run(
                case,
                [Proposal::repair(
                    Edits::Addition,
                    format!("ip{family} rule add {}", rule(Some(pod.into()))),
                )],
            )
    }
}
