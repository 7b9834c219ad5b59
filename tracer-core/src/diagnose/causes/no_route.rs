//! The routing tables have no way for the packet, or refuse it. Often no packet is ever made.

use std::net::IpAddr;

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::proposal::{Edits, Opens, Proposal},
    case::{
        neighbours,
        routing::{self, route_command},
    },
    dataplane::NodeView,
    journey::{HopKind, Journey, needs::Need},
    model::{Leg, Link, LinkRole, Lookup, Route, RoutingRule},
    words::quote,
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::NoRoute), Endings::ON_A_HOST, |case, journey| {
    Some(detect(case, journey)?.describe(case, journey).into())
})
.needs(&[Need::Networks]);

struct NoRoute<'a> {
    to: IpAddr,
    /// It is the server that has no way back, and so makes no reply.
    is_for_reply: bool,
    gap: Gap<'a>,
}

enum Gap<'a> {
    RefusingRule(&'a RoutingRule),
    /// With the route that it may have replaced.
    RefusingRoute(&'a Route, Option<Route>),
    Missing(Route),
    NoDefaultInPod,
    NoDefault {
        uplink: Option<&'a Link>,
    },
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<NoRoute<'a>> {
    let end = journey.end();
    let (node, network, flow) = (end.node, case.network(end)?, end.packet.outer());
    let is_for_reply = journey.arrived() && journey.leg(Leg::Reply).next().is_none();
    let (from, to) = if is_for_reply {
        (flow.destination.ip(), flow.source.ip())
    } else {
        (flow.source.ip(), flow.destination.ip())
    };
    let lookup = if is_for_reply { network.lookup(Some(from), to) } else { journey.lookup(end, true)? };
    if end.kind == HopKind::Transmit || lookup.usable().is_some() {
        return None;
    }
    // A CNI may keep a blackhole for a node's whole range, under the routes of the pods that exist.
    // It is meant for packets to a pod that is gone.
    if matches!(lookup, Lookup::Route(_)) && neighbours::vanished_pod(case, journey).is_some() {
        return None;
    }
    let expected = routing::expected_route(case, node, to).filter(|_| journey.is_in_host_netns(end));
    let is_missing = |route: &Route| {
        !network.routes.iter().any(|own| own.prefix == route.prefix && own.kind == route.kind)
    };
    let gap = match (lookup, expected.filter(is_missing)) {
        (Lookup::RefusedByRule(rule), _) => Gap::RefusingRule(rule),
        (Lookup::Route(route), Some(expected))
            if route.prefix.prefix_len() < expected.prefix.prefix_len() =>
        {
            Gap::Missing(expected)
        }
        (Lookup::Nothing, Some(expected)) => Gap::Missing(expected),
        (Lookup::Route(route), expected) => Gap::RefusingRoute(route, expected),
        (Lookup::Nothing, None) if !journey.is_in_host_netns(end) => Gap::NoDefaultInPod,
        (Lookup::Nothing, None) => Gap::NoDefault {
            uplink: case.recording.host(node)?.netns.links_as(LinkRole::Uplink).find(|link| link.carrier),
        },
    };
    Some(NoRoute { to, is_for_reply, gap })
}

fn deletion_of(rule: &RoutingRule) -> Proposal {
    let family = if rule.ipv6 { " -6" } else { "" };
    let opens = Opens::new(
        rule.to.map_or("every address".to_owned(), |range| range.to_string()),
        rule.from.map_or("any sender that the rule stops".to_owned(), |range| range.to_string()),
    );
    Proposal::opening(Edits::Setting, format!("ip{family} rule del priority {}", rule.priority), opens)
}

impl NoRoute<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let (end, node, to) = (journey.end(), journey.end().node, self.to);
        let (target, place) = (format!("{to}{}", case.whose(to)), case.inside(end));
        let hypothesis = |what: String| Hypothesis::on(node, Cause::NoRoute, what);
        let here = |command: Proposal| [command.inside(case, node, end.netns)];
        let hypothesis = match &self.gap {
            Gap::RefusingRule(rule) => {
                let kind = rule.action.refusal().unwrap_or_default();
                hypothesis(format!(
                    "routing rule {}{place} is of type {kind}, and discards packets for {target}.",
                    rule.priority
                ))
                .key(("rule", rule.priority))
                .advice("Remove the rule, unless it is meant to keep this traffic out.")
                .run(case, here(deletion_of(rule)))
            }
            Gap::RefusingRoute(route, expected) => {
                hypothesis(format!("the route `{route}`{place} discards packets for {target}."))
                    .key(route.identity())
                    .advice("Remove the route, unless it is meant to keep this traffic out.")
                    .run(
                        case,
                        here(route_command("del", route).which_opens(Opens::new(
                            route.prefix.to_string(),
                            "any sender that the route stops",
                        ))),
                    )
                    .run(case, expected.iter().flat_map(|route| routing::restore(case, node, route)))
                    .or_by_a_restart(case)
            }
            Gap::Missing(expected) => {
                hypothesis(format!("the route to {target} is missing, and no other takes its packets."))
                    .key("missing")
                    .evidence([format!("{node} should have the route `{expected}`")])
                    .advice(
                        "Restart the CNI's agent on that node, which writes these routes. Or put it back by \
                         hand:",
                    )
                    .run(case, routing::restore(case, node, expected))
                    .or_by_its_agent(case)
            }
            Gap::NoDefaultInPod
                if case.recording.host(node).and_then(|host| host.netns(end.netns)).is_some_and(|pod| {
                    pod.addresses().next().is_some()
                        && pod.addresses().all(|own| own.addr().is_ipv6() != to.is_ipv6())
                }) =>
            {
                let version = if to.is_ipv6() { "IPv6" } else { "IPv4" };
                hypothesis(format!("there is no {version} address{place}, so it cannot call {target}."))
                    .key("version")
                    .advice(format!(
                        "Call the server by its other IP version, or give pods {version} addresses in the \
                         CNI's configuration and recreate them."
                    ))
            }
            Gap::NoDefaultInPod => {
                hypothesis(format!("there is no route{place} to {target}, and no default route."))
                    .key("pod")
                    .advice("Recreate the pod, so that the CNI sets its routes again.")
            }
            Gap::NoDefault { uplink } => {
                let is_service = case.service().is_some_and(|service| service.cluster_ips.contains(&to));
                let why = if is_service {
                    let proxy = NodeView::of(case.recording, node).service_proxy();
                    format!(
                        " A ClusterIP needs a route too: connect() looks for a route before {proxy}'s rules \
                         can translate it."
                    )
                } else {
                    String::new()
                };
                let for_service = uplink.filter(|_| is_service).map(|link| {
                    Proposal::repair(Edits::Addition, format!("ip route add {to} dev {}", quote(&link.name)))
                });
                hypothesis(format!("there is no route to {target}, and no default route.{why}"))
                    .key("default")
                    .advice("Give the node a default route, in its network configuration too.")
                    .run(
                        case,
                        routing::expected_default(case, node, to.is_ipv6())
                            .map(|route| route_command("add", &route))
                            .or(for_service),
                    )
            }
        };
        hypothesis.evidence([case.describe_end(journey)]).observed_if(!self.is_for_reply)
    }
}
