//! Names the firewall rule behind a translation or a drop.
//!
//! The kernel's trace knows flows, not probes. That is enough: a translation changes the flow and a
//! drop ends it, so the rule that did either is the last one that the flow matched.

use std::fmt;

use super::{Hop, HopKind, Translation};
use crate::{
    model::{Chain, Engine, Listing, Position, Query, Rule, RuleHit},
    recording::Recording,
    ruleset::{Action, Terms},
};

pub struct NamedRule<'a> {
    pub hit: &'a RuleHit,
    /// `None` where the node has no tool to print it.
    pub listing: Option<&'a Listing>,
}

impl<'a> NamedRule<'a> {
    pub fn of(recording: &'a Recording, node: &str, hit: &'a RuleHit) -> Self {
        Self { hit, listing: recording.listing(node, hit.netns, &hit.table, &hit.chain) }
    }

    pub fn chain(&self) -> Option<&'a Chain> {
        self.listing?.chain(&self.hit.chain)
    }

    /// With its number in the chain. `None` for a policy.
    pub fn rule(&self) -> Option<(usize, &'a Rule)> {
        (1..).zip(&self.chain()?.rules).find(|(number, rule)| match self.hit.position {
            Position::Handle(handle) => rule.handle == Some(handle),
            Position::Number(wanted) => *number == wanted,
            Position::Policy => false,
        })
    }

    pub fn terms(&self) -> Option<Terms> {
        self.rule().map(|(_, rule)| Terms::of(&rule.text))
    }

    pub fn action(&self) -> Option<Action> {
        match self.hit.position {
            Position::Policy => {
                self.chain()?.policy.as_ref()?.eq_ignore_ascii_case("drop").then_some(Action::Drop)
            }
            Position::Handle(_) | Position::Number(_) => self.terms()?.action(),
        }
    }

    pub fn backend(&self) -> String {
        match (self.listing, self.hit.table.engine) {
            (Some(listing), _) => listing.backend.to_string(),
            (None, Engine::Legacy) => "iptables-legacy".to_owned(),
            (None, Engine::Nft) if self.hit.table.is_named_as_iptables() => "iptables-nft".to_owned(),
            (None, Engine::Nft) => "nftables".to_owned(),
        }
    }

    /// The family is part of a native table's name.
    pub fn table(&self) -> String {
        let table = &self.hit.table;
        if self.backend() == "nftables" {
            format!("{} {}", table.family, table.name)
        } else {
            table.name.clone()
        }
    }

    pub fn text(&self) -> String {
        match (self.rule(), self.hit.position) {
            (Some((_, rule)), _) => rule.text.clone(),
            (None, Position::Policy) => {
                format!("policy {}", self.chain().and_then(|chain| chain.policy.as_deref()).unwrap_or("drop"))
            }
            (None, Position::Handle(handle)) => format!("the rule with handle {handle}"),
            (None, Position::Number(number)) => format!("rule {number}"),
        }
    }
}

impl fmt::Display for NamedRule<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}, table {}, chain {}: {}", self.backend(), self.table(), self.hit.chain, self.text())
    }
}

/// Each engine's last word on the flow.
fn suspects<'a>(recording: &'a Recording, hop: &Hop) -> impl Iterator<Item = &'a RuleHit> {
    let hits = match hop.kind {
        HopKind::Translate(Translation::Dnat | Translation::Snat, before) => {
            recording.hits(hop.node, hop.netns, before)
        }
        HopKind::Drop(freed) if freed.by_netfilter() => {
            recording.hits(hop.node, hop.netns, hop.packet.outer())
        }
        _ => &[],
    };
    [Engine::Nft, Engine::Legacy]
        .into_iter()
        .filter_map(|engine| hits.iter().rfind(|hit| hit.table.engine == engine))
}

/// The listings that [`rule_behind`] needs. A drop gets its whole table, to see what else is accepted.
pub fn queries(recording: &Recording, hop: &Hop) -> Vec<Query> {
    let is_drop = matches!(hop.kind, HopKind::Drop(_));
    let worth_reading = |hit: &&RuleHit| match hit.dropped {
        Some(dropped) => dropped == is_drop,
        None => is_drop || hit.table.name == "nat",
    };
    let query = |hit: &RuleHit| {
        let chain = (!is_drop && hit.table.engine == Engine::Nft).then(|| hit.chain.clone());
        Query::Rules { netns: hit.netns, table: hit.table.clone(), chain }
    };
    suspects(recording, hop).filter(worth_reading).map(query).collect()
}

pub fn rule_behind<'a>(recording: &'a Recording, hop: &Hop) -> Option<NamedRule<'a>> {
    suspects(recording, hop).map(|hit| NamedRule::of(recording, hop.node, hit)).find(|rule| match hop.kind {
        HopKind::Translate(Translation::Dnat, _) => rule.action() == Some(Action::Dnat),
        HopKind::Translate(..) => rule.action() == Some(Action::Snat),
        _ => rule.hit.dropped.unwrap_or_else(|| matches!(rule.action(), Some(Action::Drop | Action::Reject))),
    })
}
