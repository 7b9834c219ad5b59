//! The routing tables have no way for the packet, or refuse it. Often no packet is ever made.

use super::{Case, Cause, Explanation, Hypothesis, neighbour_unreachable};
use crate::{
    diagnose::routing::{self, route_command},
    journey::{HopKind, Journey},
    model::{Leg, LinkRole, Lookup, Route},
    words::quote,
};

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let end = journey.end();
    let (node, network, flow) = (end.node, case.network(end)?, end.packet.outer());
    // A server with no way back makes no reply.
    let is_unanswered = journey.arrived() && journey.leg(Leg::Reply).next().is_none();
    let (from, to) = if is_unanswered {
        (flow.destination.ip(), flow.source.ip())
    } else {
        (flow.source.ip(), flow.destination.ip())
    };
    let lookup = network.lookup(Some(from), to);
    if end.kind == HopKind::Transmit || lookup.usable().is_some() {
        return None;
    }

    // Calico's blackhole under its pods' routes is doing its job if the pod is gone.
    if matches!(lookup, Lookup::Route(_)) && neighbour_unreachable::vanished_pod(case, journey).is_some() {
        return None;
    }

    let (target, place) = (format!("{to}{}", case.whose(to)), case.inside(end));
    let expected = routing::expected_route(case, node, to).filter(|_| journey.is_in_host_netns(end));
    let is_missing = |route: &Route| {
        !network.routes.iter().any(|own| own.prefix == route.prefix && own.kind == route.kind)
    };
    let hypothesis = |what: String| Hypothesis::on(node, Cause::NoRoute, what);
    let here = |command: String| [case.command_in(node, end.netns, &command)];
    let hypothesis = match (lookup, expected.filter(is_missing)) {
        (Lookup::RefusedByRule(rule), _) => {
            let kind = rule.action.refusal().unwrap_or_default();
            hypothesis(format!(
                "routing rule {}{place} is of type {kind}, and discards packets for {target}.",
                rule.priority
            ))
            .key(format!("rule {}", rule.priority))
            .advice("Remove the rule, unless it is meant to keep this traffic out.")
            .run(here(format!(
                "ip{} rule del priority {}",
                if rule.ipv6 { " -6" } else { "" },
                rule.priority
            )))
        }
        // Calico keeps a blackhole for its whole block, under the routes of the pods that exist.
        (Lookup::Route(route), Some(expected))
            if route.prefix.prefix_len() < expected.prefix.prefix_len() =>
        {
            missing(case, node, &target, &expected)
        }
        (Lookup::Nothing, Some(expected)) => missing(case, node, &target, &expected),
        (Lookup::Route(route), expected) => {
            hypothesis(format!("the route `{route}`{place} discards packets for {target}."))
                .key(route.to_string())
                .advice("Remove the route, unless it is meant to keep this traffic out.")
                .run(here(route_command("del", route)))
                .run(expected.iter().flat_map(|route| routing::restore(case, node, route)))
        }
        (Lookup::Nothing, None) if !journey.is_in_host_netns(end) => {
            hypothesis(format!("there is no route{place} to {target}, and no default route."))
                .key("pod")
                .advice("Recreate the pod, so that the CNI sets its routes again.")
        }
        (Lookup::Nothing, None) => {
            let uplink =
                case.recording.host(node)?.host_netns().links_as(LinkRole::Uplink).find(|link| link.carrier);
            let is_service = case.service().is_some_and(|service| service.cluster_ips.contains(&to));
            let why = if is_service {
                " A ClusterIP needs one too: connect() looks for a route before kube-proxy's rules can translate it."
            } else {
                ""
            };
            let for_service = uplink
                .filter(|_| is_service)
                .map(|link| format!("ip route add {to} dev {}", quote(&link.name)));
            hypothesis(format!("there is no route to {target}, and no default route.{why}"))
                .key("default")
                .advice("Give the node a default route, in its network configuration too.")
                .run(
                    routing::expected_default(case, node, to.is_ipv6())
                        .map(|route| route_command("add", &route))
                        .or(for_service),
                )
        }
    };
    hypothesis.evidence([case.ending(journey)]).observed_if(!is_unanswered).found()
}

fn missing(case: &Case, node: &str, target: &str, expected: &Route) -> Hypothesis {
    Hypothesis::on(
        node,
        Cause::NoRoute,
        format!("the route to {target} is missing, and no other takes its packets."),
    )
    .key("missing")
    .evidence([format!("{node} should have the route `{expected}`")])
    .advice("Restart the CNI's agent on that node, which writes these routes. Or put it back by hand:")
    .run(routing::restore(case, node, expected))
}
