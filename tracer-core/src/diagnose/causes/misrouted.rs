//! A node sent a packet for a pod the wrong way. It dies unseen, or on a node that is not at fault.

use std::net::IpAddr;

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::proposal::{Edits, Proposal},
    case::{
        pod_ranges,
        routing::{self, route_command},
    },
    journey::{Hop, Journey, needs::Need},
    model::{LinkRole, MAIN_TABLE, Route, RouteKind},
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::Misrouted), Endings::ANY, |case, journey| {
    explain(case, journey).map(Into::into)
})
.needs(&[Need::Networks]);

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Hypothesis> {
    Some(detect(case, journey)?.describe(case, journey))
}

struct WrongRoute<'a> {
    node: &'a str,
    to: IpAddr,
    /// The node that has that address.
    owner: &'a str,
    taken: &'a Route,
    expected: Route,
    /// The node has the expected route too, and the other overrides it.
    is_present: bool,
    was_seen: bool,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<WrongRoute<'a>> {
    let stays = routing::routed_at(journey);
    stays.iter().enumerate().find_map(|(index, hop)| {
        let owner = routing::pod_network_node(case, hop.packet.flow.destination.ip())?;
        // Some networks route pods through the default gateway, and then the packet gets there.
        let got_there = hop.node != owner && stays[index + 1..].iter().any(|later| later.node == owner);
        at(case, journey, hop, owner).filter(|_| !got_there)
    })
}

fn at<'a>(case: &Case<'a>, journey: &Journey<'a>, hop: &Hop<'a>, owner: &'a str) -> Option<WrongRoute<'a>> {
    let (node, flow) = (hop.node, hop.packet.flow);
    let to = flow.destination.ip();
    let network = case.network(hop)?;
    let taken = journey.lookup(hop, false)?.usable().filter(|route| route.kind == RouteKind::Unicast)?;
    let expected = routing::expected_route(case, node, to)?;
    let device = case.recording.link(node, hop.netns, taken.device.as_ref()?)?;
    let is_wrong = match taken.gateway {
        _ if (taken.gateway, &taken.device) == (expected.gateway, &expected.device) => false,
        _ if owner == node => device.role == LinkRole::Uplink,
        Some(gateway) => case.node_of(gateway) != Some(owner),
        None => device.role != LinkRole::Tunnel,
    };
    // A rule that we could not evaluate may have sent it another way than we think.
    let left_by = journey.failing_leg().find(|each| {
        each.node == node
            && each.packet.flow == flow
            && journey.is_departure(each)
            && each.packet.tunnel.is_none()
    });
    if !is_wrong || (device.role == LinkRole::Uplink && hop.packet.tunnel.is_some()) {
        return None;
    }
    let is_present = network.routes.iter().any(|route| {
        (route.prefix, route.gateway, &route.device) == (expected.prefix, expected.gateway, &expected.device)
    });
    Some(WrongRoute { node, to, owner, taken, expected, is_present, was_seen: left_by.is_some() })
}

impl WrongRoute<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let &Self { node, to, owner, taken, ref expected, is_present, was_seen } = self;
        let target = format!("{to}{}", case.whose(to));
        let evidence = [
            format!("{node} takes the route `{taken}` for {to}, which is on {owner}"),
            case.describe_end(journey),
        ];
        let mut rules = case.recording.host_network(node).into_iter().flat_map(|network| &network.rules);
        let diverting =
            rules.find(|rule| rule.table == taken.table && taken.table != MAIN_TABLE && rule.priority > 1);
        // That table is some other traffic's way, so its route must stay.
        let hypothesis = if let Some(rule) =
            diverting.filter(|_| is_present && taken.prefix != expected.prefix)
        {
            let (family, range) = (if rule.ipv6 { " -6" } else { "" }, pod_ranges::actual_range(case, to));
            Hypothesis::on(
                node,
                Cause::Misrouted,
                format!(
                    "routing rule {} sends packets for {target} to the route `{taken}`. They should go by \
                     `{expected}`.",
                    rule.priority
                ),
            )
            .key(("rule", rule.priority))
            .advice("Keep the pods' traffic out of that rule, and make the same change in whatever added it:")
            .run(
                case,
                [Proposal::repair(
                    Edits::Addition,
                    format!("ip{family} rule add priority {} to {range} lookup main", rule.priority - 1),
                )],
            )
        } else if is_present || taken.prefix == expected.prefix {
            let commands = if is_present {
                vec![route_command("del", taken)]
            } else {
                routing::restore(case, node, expected)
            };
            Hypothesis::on(
                node,
                Cause::Misrouted,
                format!(
                    "the route `{taken}` takes packets for {target} the wrong way. They should go by \
                     `{expected}`."
                ),
            )
            .key(taken.identity())
            .advice("Correct the route, and find what added it.")
            .run(case, commands)
            .or_by_a_restart(case)
        } else {
            let missing = routing::missing_routes(case, node)
                .into_iter()
                .filter(|route| route.device == expected.device);
            let commands = [expected.clone()]
                .into_iter()
                .chain(missing)
                .flat_map(|route| routing::restore(case, node, &route));
            Hypothesis::on(
                node,
                Cause::Misrouted,
                format!(
                    "the route to {target} is missing, so its packets follow `{taken}` and never arrive."
                ),
            )
            .key("missing")
            .evidence([format!("{node} should have the route `{expected}`")])
            .advice(
                "Restart the CNI's agent on that node, which writes these routes. They vanish when their \
                 device flaps. Or put them back by hand:",
            )
            .run(case, commands.collect::<Vec<_>>())
            .or_by_its_agent(case)
        };
        hypothesis.evidence(evidence).observed_if(was_seen)
    }
}
