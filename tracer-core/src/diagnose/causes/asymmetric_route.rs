//! A request came in by one card, and its reply left by another and was not seen again.

use std::net::IpAddr;

use itertools::Itertools as _;

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::proposal::{Edits, Proposal},
    case::routing,
    journey::{Ending, HopKind, Journey, Origin, needs::Need},
    model::{Leg, Link, LinkRole, Network, Route},
    words::quote,
};

pub const RULE: CauseRule = CauseRule::new(
    Of(Cause::AsymmetricRoute),
    Endings::Only(&[Ending::BetweenNodes, Ending::LeftCluster]),
    |case, journey| Some(detect(case, journey)?.describe(case, journey).into()),
)
.needs(&[Need::Networks]);

/// For a reply that ended, as invalid, on a node that its request had not passed in that form.
pub fn through_other_node<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Hypothesis> {
    let end = journey.end();
    let has_seen_request = journey
        .leg(Leg::Request)
        .any(|hop| hop.node == end.node && hop.packet.flow.source == end.packet.flow.destination);
    if end.packet.leg != Leg::Reply
        || journey.origin() != Origin::Sent
        || has_seen_request
        || !case.recording.saw_everything(end.node)
    {
        return None;
    }
    let sender = journey.leg(Leg::Reply).rfind(|hop| hop.node != end.node && journey.is_departure(hop))?;
    let what = format!(
        "{} are routed through {}, which has not seen their requests and drops them as invalid.",
        case.traffic_at(end),
        end.node
    );
    let route = routing::route_taken(journey, sender)
        .map(|route| format!("{} takes the route `{route}`", sender.node));
    Some(Hypothesis::on(sender.node, Cause::AsymmetricRoute, what).key(end.node).evidence(route).advice(
        "Correct that route, or the routing rule that leads to it, so that replies take the way that their \
         requests came.",
    ))
}

struct Asymmetry<'a> {
    arrival: &'a Link,
    departure: &'a str,
    taken: &'a Route,
    network: &'a Network,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Asymmetry<'a>> {
    let end = Some(journey.end()).filter(|end| {
        end.packet.leg == Leg::Reply && end.packet.tunnel.is_none() && journey.is_departure(end)
    })?;
    let taken = routing::route_taken(journey, end)?;
    let arrivals = journey.leg(Leg::Request).filter(|hop| hop.is_beside(end) && hop.kind == HopKind::Receive);
    // A bond's members and a VLAN's parent see the packet too, and have no address.
    let arrival = arrivals.filter_map(|hop| journey.link(hop)).rfind(|link| !link.addresses.is_empty())?;
    let departure = taken
        .device
        .as_deref()
        .filter(|&device| device != arrival.name && arrival.role == LinkRole::Uplink)?;
    let left_by_it = journey.leg(Leg::Reply).any(|hop| hop.is_beside(end) && hop.device == Some(departure));
    left_by_it.then_some(Asymmetry { arrival, departure, taken, network: case.network(end)? })
}

impl Asymmetry<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let (&Self { arrival, departure, taken, .. }, end) = (self, journey.end());
        let (client, arrival) = (end.packet.flow.destination.ip(), &arrival.name);
        let what = format!(
            "requests from {client} come in by {arrival}, and their replies leave by {departure} and are \
             lost. A gateway that checks sources or tracks connections discards them."
        );
        Hypothesis::on(end.node, Cause::AsymmetricRoute, what)
            .key((arrival, departure))
            .evidence([format!("the replies take the route `{taken}`"), case.describe_end(journey)])
            .advice(format!(
                "Route the replies through {arrival}, and make the same change in the node's network \
                 configuration."
            ))
            .run(case, self.commands(case, journey).into_iter().flatten())
    }

    /// `None` if the way back through that card is not known.
    fn commands(&self, case: &Case, journey: &Journey) -> Option<Vec<Proposal>> {
        let flow = journey.end().packet.flow;
        let (own, client, device) = (flow.source.ip(), flow.destination.ip(), quote(&self.arrival.name));
        let ip = if client.is_ipv6() { "ip -6" } else { "ip" };
        let subnet =
            self.arrival.addresses.iter().find(|subnet| subnet.contains(&client)).map(ipnet::IpNet::trunc);
        let way = match subnet {
            Some(_) => format!("dev {device}"),
            None => format!("via {} dev {device}", self.gateway(case, client)?),
        };
        // A pod's reply is routed before it gets the node's address back, so no rule on that address matches.
        if journey.leg(Leg::Reply).any(|hop| hop.packet.flow.source.ip() != own) {
            return Some(vec![Proposal::repair(
                Edits::Addition,
                format!("{ip} route replace {client} {way}"),
            )]);
        }
        let is_used = |table: &u32| {
            self.network.routes.iter().any(|route| route.table == *table)
                || self.network.rules.iter().any(|rule| rule.table == *table)
        };
        let (table, prefix) =
            ((100..250).find(|table| !is_used(table))?, subnet.unwrap_or(self.taken.prefix));
        let commands = [
            format!("{ip} route add {prefix} {way} table {table}"),
            format!("{ip} rule add from {own} lookup {table}"),
        ];
        // A later rule goes first. This one keeps the routes to pods and neighbours.
        let specific = (prefix.prefix_len() == 0)
            .then(|| format!("{ip} rule add from {own} lookup main suppress_prefixlength 0"));
        Some(commands.into_iter().chain(specific).map(|run| Proposal::repair(Edits::Addition, run)).collect())
    }

    /// That of a route through the card, or else its only neighbour that is no node.
    fn gateway(&self, case: &Case, client: IpAddr) -> Option<IpAddr> {
        let name = &self.arrival.name;
        let is_candidate =
            |address: &IpAddr| address.is_ipv6() == client.is_ipv6() && case.node_of(*address).is_none();
        let routed = self
            .network
            .routes
            .iter()
            .filter(|route| route.device.as_ref() == Some(name))
            .filter_map(|route| route.gateway);
        let heard = self
            .network
            .neighbours
            .iter()
            .filter(|entry| entry.device == *name && entry.mac.is_some())
            .map(|entry| entry.address);
        routed
            .filter(is_candidate)
            .unique()
            .exactly_one()
            .ok()
            .or_else(|| heard.filter(is_candidate).exactly_one().ok())
    }
}
