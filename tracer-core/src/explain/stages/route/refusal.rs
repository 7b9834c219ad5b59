//! Routing tables that have no way for a packet, or none back by the device that it came in on.

use crate::{
    case::{
        Case,
        proposal::{Edits, Opens, Proposal},
        routing::{self, route_command, sysctl},
    },
    dataplane::NodeView,
    diagnose::route::refusal::{Detour, Gap, NoRoute, ReversePath, rp_filter},
    explain::Words,
    journey::Journey,
    model::RoutingRule,
    path::expected_routes,
    words::quote,
};

const LOOSE: u64 = 2;

impl NoRoute<'_> {
    pub(super) fn describe(&self, case: &Case, journey: &Journey) -> Words {
        let (end, node, to) = (journey.end(), journey.end().node, self.to);
        let (target, place) = (format!("{to}{}", case.whose(to)), case.inside(end));
        let on_node = |what: String| Words::on(node, what);
        let here = |command: Proposal| [command.inside(case, node, end.netns)];
        match &self.gap {
            Gap::RefusingRule(rule) => {
                let kind = rule.action.refusal().unwrap_or_default();
                on_node(format!(
                    "routing rule {}{place} is of type {kind}, and discards packets for {target}.",
                    rule.priority
                ))
                .advice("Remove the rule, unless it is meant to keep this traffic out.")
                .run(case, here(deletion_of(rule)))
            }
            Gap::RefusingRoute(route, expected) => {
                on_node(format!("the route `{route}`{place} discards packets for {target}."))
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
                on_node(format!("the route to {target} is missing, and no other takes its packets."))
                    .evidence([format!("{node} should have the route `{expected}`")])
                    .advice(
                        "Restart the CNI's agent on that node, which writes these routes. Or put it back by \
                         hand:",
                    )
                    .run(case, routing::restore(case, node, expected))
                    .or_by_its_agent(case)
            }
            Gap::TableUnused(route) => {
                let family = if to.is_ipv6() { " -6" } else { "" };
                on_node(format!("no routing rule{place} leads to the main table, so its route `{route}` is not used for {target}."))
                    .advice("Put that rule back, and find what removed it:")
                    .run(case, here(Proposal::addition( format!("ip{family} rule add priority 32766 lookup main"))))
            }
            Gap::NoAddressInPod => {
                let version = if to.is_ipv6() { "IPv6" } else { "IPv4" };
                on_node(format!("there is no {version} address{place}, so it cannot call {target}.")).advice(
                    format!(
                        "Call the server by its other IP version, or give pods {version} addresses in the \
                         CNI's configuration and recreate them."
                    ),
                )
            }
            Gap::NoDefaultInPod => {
                on_node(format!("there is no route{place} to {target}, and no default route."))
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
                let for_service = uplink
                    .filter(|_| is_service)
                    .map(|link| Proposal::addition(format!("ip route add {to} dev {}", quote(&link.name))));
                on_node(format!("there is no route to {target}, and no default route.{why}"))
                    .advice("Give the node a default route, in its network configuration too.")
                    .run(
                        case,
                        expected_routes::default_route(case, node, to.is_ipv6())
                            .map(|route| route_command("add", &route))
                            .or(for_service),
                    )
            }
        }
    }
}

impl Detour<'_> {
    pub(super) fn describe(&self, case: &Case, journey: &Journey) -> Words {
        let &Self { to, taken, usual, rule, is_overlap } = self;
        let end = journey.end();
        if is_overlap {
            let bridge = taken.device.as_deref().unwrap_or_default();
            let what = format!(
                "the bridge {bridge} has the subnet {}, which holds the outside address {to}, so its packets never leave the node.",
                taken.prefix
            );
            return Words::on(end.node, what)
                .evidence([format!("{} takes the route `{taken}` over `{usual}`", end.node)])
                .advice(format!(
                    "Give {bridge} another subnet, in whatever made it, or delete it if nothing uses it."
                ));
        }
        let by_rule =
            rule.map_or(String::new(), |rule| format!(", which routing rule {} leads to,", rule.priority));
        let what = format!(
            "the route `{taken}`{}{by_rule} sends packets for {to}{} to a next hop that does not answer. They should go by `{usual}`.",
            case.inside(end),
            case.whose(to)
        );
        let words = Words::on(end.node, what);
        if rule.is_some() {
            // That table is some other traffic's way, so its route must stay.
            return words.advice("Keep the cluster's traffic out of that rule, in whatever added it.");
        }
        let command = if taken.prefix == usual.prefix {
            route_command("replace", usual)
        } else {
            route_command("del", taken)
        };
        words
            .advice("Correct the route, and find what added it.")
            .run(case, [command.inside(case, end.node, end.netns)])
    }
}

fn deletion_of(rule: &RoutingRule) -> Proposal {
    let family = if rule.ipv6 { " -6" } else { "" };
    let opens = Opens::new(
        rule.to.map_or("every address".to_owned(), |range| range.to_string()),
        rule.from.map_or("any sender that the rule stops".to_owned(), |range| range.to_string()),
    );
    Proposal::opening(Edits::Setting, format!("ip{family} rule del priority {}", rule.priority), opens)
}

impl ReversePath<'_> {
    pub(super) fn describe(&self, case: &Case) -> Words {
        let &Self { node, netns, from, arrival, departure, back, values: (own, general), .. } = self;
        let what = format!(
            "the strict reverse-path check (rp_filter=1) drops packets from {from}: they come in on \
             {arrival}, and the way back is through {departure}."
        );
        Words::on(node, what)
            .evidence([format!(
                "on {node}, rp_filter is {own} for {arrival} and {general} for all; the route back is \
                 `{back}`"
            )])
            .advice("Make both directions use one device. Or loosen the check on that device:")
            .run(
                case,
                [sysctl(&rp_filter(arrival), LOOSE)
                    .which_opens(Opens::new(
                        format!("the device {arrival}"),
                        "senders that forge an address which the node has a route to",
                    ))
                    .inside(case, node, netns)],
            )
    }
}
