//! ufw rewrites its chains and sets the built-in chains' policies, so a fix goes through it.

use itertools::Itertools as _;

use super::{
    DataPlane, NodeView, Problem, Remedy,
    linux::openings::{self, Clients, Opening},
};
use crate::{
    case::Case,
    case::proposal::{Edits, Proposal},
    journey::{Journey, rules::NamedRule},
    model::{Position, Protocol, Query, Table},
};

pub struct Ufw;

impl DataPlane for Ufw {
    fn name(&self) -> &'static str {
        "ufw"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        let is_its_policy = |rule: &NamedRule| {
            rule.position == Position::Policy && is_enabled(node, &rule.hit.table, rule.hit.netns)
        };
        node.is_stopped_by(self) || node.rule.as_ref().is_some_and(is_its_policy)
    }

    fn is_set_by_hand(&self) -> bool {
        true
    }

    fn writes(&self, _: &str, chain: &str) -> bool {
        chain.starts_with("ufw-") || chain.starts_with("ufw6-")
    }

    /// A tunnel's way back meets the other nodes' ufw, though no probe has got that far.
    fn queries<'a>(&self, node: &NodeView<'a>, journey: &Journey<'a>) -> Vec<(&'a str, Query)> {
        let Some(table) =
            node.rule.as_ref().map(|rule| &rule.hit.table).filter(|_| openings::is_between_nodes(journey))
        else {
            return Vec::new();
        };
        let of_peer = |peer: NodeView<'a>| {
            let netns = peer.host()?.netns.id;
            // Listing a legacy table that is not there would create it.
            let query = if node.recording.tables(peer.name, netns).contains(table) {
                Query::Rules { netns, table: table.clone(), chain: Some(first_chain(table).to_owned()) }
            } else {
                Query::Tables(netns)
            };
            Some((peer.name, query))
        };
        node.peers().filter_map(of_peer).collect()
    }

    fn remedy(&self, case: &Case, node: &NodeView, problem: &Problem) -> Option<Remedy> {
        let Problem::FirewallDrop(journey, rule) = problem else { return None };
        let is_between_nodes = openings::is_between_nodes(journey);
        let everywhere = if is_between_nodes { ", on every node that has it" } else { "" };
        let advice = format!("Let it through ufw{everywhere}.");
        let mut openings = match openings::of(case, journey, rule) {
            Ok(openings) => openings,
            Err(why) => return Some(Remedy::withheld(advice, why)),
        };
        // It accepts replies by itself.
        openings.retain(|opening| !opening.replies);
        let is_users = rule.hit.chain.contains("-user-");
        if openings.is_empty() || ["-before-", "-not-local"].iter().any(|part| rule.hit.chain.contains(part))
        {
            return Some(Remedy::advice(
                "That rule comes before any that `ufw allow` adds. Change it in /etc/ufw/before.rules or \
                 before6.rules, and run `ufw reload`.",
            ));
        }
        let commands = openings.iter().flat_map(|opening| commands(journey, opening, is_users)).collect_vec();
        let has_ufw = |peer: &NodeView| {
            peer.host().is_some_and(|host| is_enabled(peer, &rule.hit.table, host.netns.id))
        };
        let peers = node.peers().filter(|peer| is_between_nodes && has_ufw(peer));
        let on_peers = peers.flat_map(|peer| commands.iter().map(move |each| each.clone().on(peer.name)));
        let here = commands.iter().map(|each| each.clone().inside(case, node.name, journey.end().netns));
        Some(Remedy { commands: here.chain(on_peers).collect(), ..Remedy::advice(advice) })
    }
}

fn first_chain(table: &Table) -> &'static str {
    if table.family == "ip6" { "ufw6-before-input" } else { "ufw-before-input" }
}

/// Disabled, it leaves its chains in place and empty.
fn is_enabled(node: &NodeView, table: &Table, netns: crate::model::NetnsId) -> bool {
    let listing = node.recording.listing(node.name, netns, table, first_chain(table));
    listing.and_then(|listing| listing.chain(first_chain(table))).is_some_and(|chain| !chain.rules.is_empty())
}

/// One for each range of clients. `comes_first` if one of the user's own rules is in the way.
fn commands(journey: &Journey, opening: &Opening, comes_first: bool) -> Vec<Proposal> {
    let sources = match &opening.clients {
        Clients::Ranges(ranges) => ranges.iter().map(ToString::to_string).collect(),
        Clients::Anyone => vec!["any".to_owned()],
        // Its rules cannot ask conntrack.
        Clients::OriginalSource(_) | Clients::Calling(..) => Vec::new(),
    };
    let mut opens = opening.opens.clone();
    // It has no name for IPIP.
    let port = opening.port.filter(|(protocol, _)| *protocol != Protocol::Ipip);
    if port != opening.port {
        "every protocol and port".clone_into(&mut opens.what);
    }
    let server = opening.server.map_or("any".to_owned(), |range| range.to_string());
    let command = |source: String| {
        let words = [
            Some("ufw".to_owned()),
            journey.ended_in_transit().then(|| "route".to_owned()),
            comes_first.then(|| "prepend".to_owned()),
            Some("allow".to_owned()),
            journey.ended_in_output().then(|| "out".to_owned()),
            port.map(|(protocol, _)| format!("proto {}", protocol.keyword())),
            Some(format!("from {source} to {server}")),
            port.map(|(_, port)| format!("port {port}")),
        ];
        Proposal::opening(Edits::Setting, words.iter().flatten().join(" "), opens.clone())
    };
    sources.into_iter().map(command).collect()
}
