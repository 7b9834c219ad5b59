//! A route that leads the wrong way, or that the CNI has not written.

mod refusal;

use ipnet::IpNet;
use itertools::Itertools as _;

use super::of_agent;
use crate::{
    case::{
        Case, pod_ranges,
        proposal::{Edits, Proposal},
        routing::{self, route_command},
    },
    dataplane::{Job, NodeView},
    diagnose::route::{
        Reason, RouteFault, WrongRoute,
        other_network::Overlap,
        per_pod::MissingRule,
        undelivered::{Failure, Undelivered},
    },
    explain::Words,
    journey::{Hop, Journey},
    model::{Link, Route},
    path::expected_routes,
    words::{list, quote},
};

pub fn describe(case: &Case, journey: &Journey, fault: &RouteFault) -> Words {
    match *fault {
        RouteFault::Wrong(ref wrong) => wrong_route(case, wrong),
        RouteFault::Undelivered(ref lack) => undelivered(case, lack),
        RouteFault::Overlap(ref overlap) => overlap.describe(case),
        RouteFault::OldPodRange { node, bridge, used, leased, sender } => {
            let bridge = &bridge.name;
            let what = format!(
                "the pods have addresses in {used}, and the CNI has given the node {}. No other node has a route to them.",
                leased.prefix
            );
            Words::on(node, what)
                .evidence([format!("{bridge} on {node} is in {used}, and {sender} has the route `{leased}`")])
                .advice(format!(
                    "Drain {node}, delete {bridge} and restart its container runtime, so that its pods get addresses in \
                     the new range. A route to the old one would break once another node leases it."
                ))
        }
        RouteFault::MissingPodRule(ref rule) => rule.describe(case),
        RouteFault::EmptyTable { node, pod, rule, taken } => {
            let what = format!(
                "routing rule {} sends the packets of {pod}{} to table {}, which is empty, so they take `{taken}` and are lost.",
                rule.priority,
                case.whose(pod),
                rule.table
            );
            Words::on(node, what).advice(
                "That table is for the card that the pod's address belongs to, and its routes go when the card loses its \
                 address. Restore both, as a restart of the CNI's agent does, and keep the network manager away from \
                 that card.",
            )
        }
        RouteFault::SecondInterface { hop, taken, primary } => second_interface(case, hop, taken, primary),
        RouteFault::WidePrefix { hop, taken, usual } => {
            let what = format!(
                "the route `{taken}`{} takes {} for a neighbour, so its packets never get to the gateway.",
                case.inside(hop),
                hop.packet.flow.destination.ip()
            );
            Words::on(hop.node, what)
                .evidence([format!("the other pods on {} have the prefix /{usual}", hop.node)])
                .advice("Recreate the pod. If it gets that prefix again, correct the subnet in the CNI's configuration.")
        }
        RouteFault::ThroughAnotherPod { hop, taken } => {
            let what = format!(
                "the route `{taken}`{} sends {} to another pod, which does not pass them on.",
                case.inside(hop),
                case.traffic_at(hop)
            );
            Words::on(hop.node, what).advice("Find what in the pod sets that route, and recreate the pod.")
        }
        RouteFault::RepliesThroughThirdNode { sender, ref rule } => {
            let what = format!(
                "{} are routed through {}, which has not seen their requests and drops them as invalid.",
                case.traffic_at(journey.end()),
                journey.end().node
            );
            Words::on(sender.node, what).evidence(taken_at(case, journey, sender)).evidence([rule.to_string()]).advice(
                "Correct that route, or the routing rule that leads to it, so that replies take the way that their \
                 requests came.",
            )
        }
        RouteFault::Refused(ref no_route) => no_route.describe(case, journey),
        RouteFault::Detour(ref detour) => detour.describe(case, journey),
        RouteFault::ReversePath(ref path) => path.describe(case),
    }
}

/// One line of evidence on the route by which the packet left at this hop.
pub fn taken_at(case: &Case, journey: &Journey, hop: &Hop) -> Option<String> {
    let route = routing::route_taken(journey, hop)?;
    let rule = case.network(hop)?.rule_leading_to(route);
    let by_rule = rule.map_or(String::new(), |rule| format!(", by routing rule {}", rule.priority));
    Some(format!("{} takes the route `{route}`{by_rule}", hop.node))
}

fn wrong_route(case: &Case, wrong: &WrongRoute) -> Words {
    let &WrongRoute { node, to, owner, taken, ref expected, .. } = wrong;
    let target = format!("{to}{}", case.whose(to));
    let words = match wrong.reason {
        // That table is some other traffic's way, so its route must stay.
        Reason::Diverted(rule) => {
            let family = if rule.ipv6 { " -6" } else { "" };
            // Where it takes the packets for other nodes too, it takes those of the tunnel.
            let diverted = case.journeys.iter().filter(|each| {
                each.has_failed()
                    && each.end().node == node
                    && routing::route_taken(each, each.end()) == Some(taken)
            });
            let peers = diverted.map(|each| each.end().packet.outer().destination.ip());
            let peers = peers.filter(|&peer| case.cluster().nodes_with(peer).next().is_some()).collect_vec();
            let subnets = case.recording.host(node).into_iter().flat_map(|host| host.netns.addresses());
            let ranges =
                subnets.filter(|own| peers.iter().any(|peer| own.contains(peer))).map(|own| own.trunc());
            let exceptions = [pod_ranges::actual_range(case, to)].into_iter().chain(ranges).map(|range| {
                let run =
                    format!("ip{family} rule add priority {} to {range} lookup main", rule.priority - 1);
                Proposal::addition(run)
            });
            Words::on(node, format!("routing rule {} sends packets for {target} to the route `{taken}`. They should go by `{expected}`.", rule.priority))
                .advice("Keep the pods' traffic out of that rule, and make the same change in whatever added it:")
                .run(case, exceptions)
        }
        Reason::Overridden | Reason::Replaced => {
            let commands = match wrong.reason {
                Reason::Overridden => vec![route_command("del", taken)],
                _ => routing::restore(case, node, expected),
            };
            Words::on(node, format!("the route `{taken}` takes packets for {target} the wrong way. They should go by `{expected}`."))
                .advice("Correct the route, and find what added it.")
                .run(case, commands)
                .or_by_a_restart(case)
        }
        Reason::Missing => {
            let others = expected_routes::missing(case, node)
                .into_iter()
                .filter(|route| route.device == expected.device);
            Words::on(node, format!("the route to {target} is missing, so its packets follow `{taken}` and never arrive."))
                .evidence([format!("{node} should have the route `{expected}`")])
                .advice(
                    "Restart the CNI's agent on that node, which writes these routes. They vanish when their device flaps. \
                     Or put them back by hand:",
                )
                .run(case, [expected.clone()].into_iter().chain(others).flat_map(|route| routing::restore(case, node, &route)))
                .or_by_its_agent(case)
        }
    };
    words.evidence([format!("{node} takes the route `{taken}` for {to}, which is on {owner}")])
}

fn undelivered(case: &Case, lack: &Undelivered) -> Words {
    let &Undelivered { node, peer, to, taken, failure, refused } = lack;
    let what = match failure {
        Failure::Unwritten => format!("has not written the route to the pods on {peer}."),
        Failure::Unannounced => format!("does not announce its pods' routes over BGP, so {node} has none."),
        Failure::Unlearnt => format!("has not got the route to the pods on {peer} over BGP."),
    };
    let instead = taken.map_or(String::new(), |route| format!(", and sends its packets by `{route}`"));
    of_agent(case, &NodeView::of(case.recording, lack.node_at_fault()), Job::Routes, &what)
        .evidence(refused.map(|journey| format!("nothing listens on {}, BGP's port", journey.probe.to)))
        .evidence([format!("{node} has no route to {to}{}, which is on {peer}{instead}", case.whose(to))])
}

impl Overlap<'_> {
    fn describe(&self, case: &Case) -> Words {
        let &Self { node, to, pods, foreign, foreign_device, is_for_pods, .. } = self;
        let (taken, wanted, effect) = if is_for_pods {
            (foreign, pods, format!("Packets for {to}{} go to {foreign_device} instead", case.whose(to)))
        } else {
            (pods, foreign, format!("Packets for {to}, which is no pod, go into the pod network"))
        };
        let theirs = if foreign.is_default() {
            format!("the address {to} outside the cluster")
        } else {
            format!("{}, which is reached through {foreign_device}", foreign.prefix)
        };
        let exception = Route { prefix: IpNet::from(to), table: taken.table, ..wanted.clone() };
        let what = format!("the pod range {} overlaps {theirs}. {effect}.", pods.prefix);
        let words = Words::on(node, what);
        let renumber = "Renumber one of the two networks so that they no longer overlap.";
        let renumber = match &taken.device {
            Some(bridge) if !is_for_pods && taken.gateway.is_none() => {
                format!("{renumber} Nothing else helps the pods on {bridge}.")
            }
            _ => renumber.to_owned(),
        };
        if self.is_in_pod {
            let evidence = format!(
                "pods on {node} look for {to} on their own bridge, and no route on the node changes that"
            );
            return words.evidence([evidence]).advice(renumber);
        }
        let meanwhile = "Until then, a route for this one address makes it reachable, but cuts off anything \
                         in the other network that has the same address:";
        words
            .evidence([format!("{node} takes the route `{taken}` over `{wanted}`")])
            .advice(meanwhile)
            .advising_first(&renumber)
            .run(case, [Proposal { edits: Edits::Addition, ..route_command("add", &exception) }])
    }
}

impl MissingRule<'_> {
    fn describe(&self, case: &Case) -> Words {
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
        Words::on(node, what)
            .evidence([format!(
                "another pod on {node} has the rule `{}`",
                rule(if is_from { model.from } else { model.to })
            )])
            .advice(
                "The CNI adds that rule when a pod starts, and something has removed it. systemd-networkd \
                 does, unless ManageForeignRoutingPolicyRules is off. Recreate the pod, or put the rule \
                 back:",
            )
            .run(case, [Proposal::addition(format!("ip{family} rule add {}", rule(Some(pod.into()))))])
    }
}

fn second_interface(case: &Case, hop: &Hop, taken: &Route, primary: &Link) -> Words {
    let name = &primary.name;
    let what = format!(
        "the default route{} leads through a second interface (`{taken}`), so {} leave by it and not by {name}. They never \
         meet the node's Service rules and routes.",
        case.inside(hop),
        case.traffic_at(hop)
    );
    let pods = list(primary.addresses.iter().take(1).map(|own| pod_ranges::actual_range(case, own.addr())));
    let show = case.command_in(hop.node, hop.netns, &format!("ip route show dev {}", quote(name)));
    Words::on(hop.node, what).advice(format!(
        "Give the pod routes through {name} for the cluster's Service range and its pod range ({pods}), in the `routes` of \
         its first network, or leave the default route there. A VPN in the pod must exempt both ranges. `{show}` shows \
         what it has."
    ))
}
