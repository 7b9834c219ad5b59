//! firewalld rewrites its rules and may own their table, so a fix goes through it.

use itertools::Itertools as _;

use super::{
    DataPlane, NodeView, Problem, Remedy,
    linux::openings::{self, Clients, Opening},
};
use crate::{
    case::{
        Case,
        proposal::{Edits, Proposal},
    },
    journey::{Journey, rules::NamedRule},
    model::{Protocol, Query, RuleHit},
    words::quote,
};

const TABLE: &str = "firewalld";
/// With its iptables back end.
const DISPATCHER: &str = "INPUT_ZONES";

pub struct Firewalld;

impl DataPlane for Firewalld {
    fn name(&self) -> &'static str {
        "firewalld"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        let is_its_own = |rule: &NamedRule| {
            let is_last =
                rule.rule().zip(rule.chain()).is_some_and(|((number, _), chain)| number == chain.rules.len());
            let is_final_reject = is_last && ["INPUT", "FORWARD"].contains(&rule.hit.chain.as_str());
            (is_final_reject || zone_of(rule.hit).is_some())
                && rule.listing.is_some_and(|listing| listing.chain(DISPATCHER).is_some())
        };
        node.is_stopped_by(self) || node.rule.as_ref().is_some_and(is_its_own)
    }

    fn is_set_by_hand(&self) -> bool {
        true
    }

    fn writes(&self, table: &str, _: &str) -> bool {
        table == TABLE
    }

    /// A tunnel's way back meets the other nodes' firewalld, though no probe has got that far.
    fn queries<'a>(&self, node: &NodeView<'a>, _: &Journey<'a>) -> Vec<(&'a str, Query)> {
        node.peers().filter_map(|peer| Some((peer.name, Query::Tables(peer.host()?.netns.id)))).collect()
    }

    /// Its zones' rich rules admit chosen clients to the node itself. They do not apply to what it forwards.
    fn remedy(&self, case: &Case, node: &NodeView, problem: &Problem) -> Option<Remedy> {
        let Problem::FirewallDrop(journey, rule) = problem else { return None };
        if rule.hit.chain.ends_with("_deny") || rule.hit.chain.ends_with("_pre") || journey.ended_in_output()
        {
            return Some(Remedy::advice(
                "That is a rich rule or a policy, and no open port overrides it. `firewall-cmd \
                 --list-all-zones` and `--list-all-policies` show it.",
            ));
        }
        if journey.ended_in_transit() {
            return Some(Remedy::withheld(
                "Let it through firewalld on every node that has it: with a policy object for this port, or by \
                 adding the pods' range to the zone `trusted`.",
                "No command is given, because a new policy needs a reload, which discards runtime settings, and \
                 a trusted source reaches every port of the node and of its pods.",
            ));
        }
        let is_between_nodes = openings::is_between_nodes(journey);
        let everywhere = if is_between_nodes { " on every node that has it" } else { "" };
        let advice = format!("Let it through firewalld{everywhere}, now and after its next start.");
        let openings = match openings::of(case, journey, rule) {
            Ok(openings) => openings,
            Err(why) => return Some(Remedy::withheld(advice, why)),
        };
        let zone = node.hits(journey).iter().rev().find_map(zone_of);
        let in_zone = zone.map_or(String::new(), |zone| format!("--zone={} ", quote(zone)));
        let mut commands = Vec::new();
        for opening in openings.iter().filter(|opening| !opening.replies) {
            // A reload would flush other programs' iptables rules too.
            for (rule, lasting) in rich_rules(opening).iter().cartesian_product(["", "--permanent "]) {
                let run = format!("firewall-cmd {lasting}{in_zone}--add-rich-rule={}", quote(rule));
                commands.push(Proposal::opening(Edits::Setting, run, opening.opens.clone()));
            }
        }
        let peers = node.peers().filter(|peer| is_between_nodes && peer.has_table(&[TABLE]));
        let on_peers = peers.flat_map(|peer| commands.iter().map(move |each| each.clone().on(peer.name)));
        Some(Remedy {
            commands: commands.iter().cloned().chain(on_peers).collect(),
            ..Remedy::advice(advice)
        })
    }
}

/// One for each range of clients.
fn rich_rules(opening: &Opening) -> Vec<String> {
    let Some((protocol, port)) = opening.port else { return Vec::new() };
    let traffic = match protocol {
        Protocol::Ipip => format!("protocol value={}", protocol.keyword()),
        _ => format!("port port={port} protocol={}", protocol.keyword()),
    };
    let destination = opening.server.map_or(String::new(), |server| format!("destination address={server} "));
    let rule = |range: &ipnet::IpNet, source: String| {
        let family = if range.addr().is_ipv6() { "ipv6" } else { "ipv4" };
        format!("rule family={family} {source}{destination}{traffic} accept")
    };
    match &opening.clients {
        Clients::Ranges(ranges) => {
            ranges.iter().map(|range| rule(range, format!("source address={range} "))).collect()
        }
        Clients::Anyone => opening.server.iter().map(|server| rule(server, String::new())).collect(),
        // A rich rule cannot ask conntrack.
        Clients::OriginalSource(_) | Clients::Calling(..) => Vec::new(),
    }
}

/// From a chain such as `filter_IN_public_allow`.
fn zone_of(hit: &RuleHit) -> Option<&str> {
    let own = hit
        .chain
        .trim_start_matches("filter_")
        .strip_prefix("IN_")
        .filter(|own| !own.starts_with("policy_"))?;
    let suffixes = ["_pre", "_log", "_deny", "_allow", "_post"];
    Some(suffixes.into_iter().find_map(|suffix| own.strip_suffix(suffix)).unwrap_or(own))
}
