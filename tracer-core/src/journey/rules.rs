//! Names the firewall rule behind a translation or a drop.
//!
//! The kernel's trace knows flows, not probes. That is enough, since each probe has flows of its own.

use std::{fmt, hash::Hash};

use itertools::Itertools as _;

use super::{Hop, HopKind, Journey, Translation};
use crate::{
    model::{
        Backend, Chain, Engine, Hook, Listing, Position, PrintedRule, Query, Rule, RuleHit, RuleVerdict,
    },
    recording::{Mode, Recording},
    ruleset::{Action, Terms},
};

pub struct NamedRule<'a> {
    pub hit: &'a RuleHit,
    /// `None` where the node has no tool to print it.
    pub listing: Option<&'a Listing>,
    pub position: Position,
}

impl<'a> NamedRule<'a> {
    pub fn of(recording: &'a Recording, node: &str, hit: &'a RuleHit) -> Self {
        let listing = recording.listing(node, hit.netns, &hit.table, &hit.chain);
        let rules =
            listing.and_then(|listing| listing.chain(&hit.chain)).map_or(0, |chain| chain.rules.len());
        Self {
            hit,
            listing,
            position: hit.number.filter(|&number| number <= rules).map_or(hit.position, Position::Number),
        }
    }

    pub fn chain(&self) -> Option<&'a Chain> {
        self.listing?.chain(&self.hit.chain)
    }

    /// With its number in the chain. `None` for a policy.
    pub fn rule(&self) -> Option<(usize, &'a Rule)> {
        (1..).zip(&self.chain()?.rules).find(|(number, rule)| match self.position {
            Position::Handle(handle) => rule.handle == Some(handle),
            Position::Number(wanted) => *number == wanted,
            Position::Policy => false,
        })
    }

    pub fn terms(&self) -> Option<Terms> {
        self.rule().map(|(_, rule)| Terms::of(&rule.text))
    }

    pub fn action(&self) -> Option<Action> {
        match self.position {
            Position::Policy => {
                self.chain()?.policy.as_ref()?.eq_ignore_ascii_case("drop").then_some(Action::Drop)
            }
            Position::Handle(_) | Position::Number(_) => self.terms()?.action(),
        }
    }

    pub fn backend(&self) -> String {
        self.tool().to_string()
    }

    fn tool(&self) -> Backend {
        match (self.listing, self.hit.table.engine) {
            (Some(listing), _) => listing.backend,
            (None, Engine::Legacy) => Backend::IptablesLegacy,
            (None, Engine::Nft) if self.hit.table.is_named_as_iptables() => Backend::IptablesNft,
            (None, Engine::Nft) => Backend::Nftables,
        }
    }

    /// The same for the same rule on any node, whatever its handle or number there.
    pub(crate) fn identity(&self) -> impl Hash {
        (self.tool(), self.table(), &self.hit.chain, self.text())
    }

    /// The family is part of a native table's name.
    pub fn table(&self) -> String {
        let table = &self.hit.table;
        if self.tool() == Backend::Nftables {
            format!("{} {}", table.family, table.name)
        } else {
            table.name.clone()
        }
    }

    pub fn printed(&self) -> PrintedRule {
        PrintedRule {
            backend: self.tool(),
            table: self.table(),
            chain: self.hit.chain.clone(),
            text: self.text(),
        }
    }

    pub fn text(&self) -> String {
        match (self.rule(), self.position) {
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
        self.printed().fmt(out)
    }
}

pub fn are_traced(recording: &Recording, node: &str) -> bool {
    recording.hosts.get(node).is_some_and(|host| host.attached(Hook::RuleTrace, "nftables"))
}

/// The rules that can have done it. The legacy engine gives no verdicts, but a translation is the
/// last match in its `nat` table, and a drop the last of all.
fn candidates<'a>(recording: &'a Recording, hop: &Hop) -> Vec<&'a RuleHit> {
    let (flow, verdict) = match hop.kind {
        HopKind::Translate(Translation::Dnat | Translation::Snat, before) => (before, RuleVerdict::Accept),
        HopKind::Drop(drop_info) if drop_info.by_netfilter() => (hop.packet.outer(), RuleVerdict::Drop),
        _ => return Vec::new(),
    };
    let is_able = |hit: &&RuleHit| {
        verdict == RuleVerdict::Drop || hit.table.name == "nat" || !hit.table.is_named_as_iptables()
    };
    let hits = || recording.hits(hop.node, hop.netns, flow).iter().rev().filter(is_able);
    // A stream's hits are those of many packets, some of which may have passed.
    let last = if recording.mode() == Mode::Watch { usize::MAX } else { 1 };
    let is_candidate =
        |hit: &&RuleHit| last == 1 || (hit.table.name == "nat") == (verdict == RuleVerdict::Accept);
    let legacy = hits().filter(|hit| hit.table.engine == Engine::Legacy).filter(is_candidate).take(last);
    hits().filter(|hit| hit.verdict == Some(verdict)).chain(legacy).collect()
}

/// The last rule that can have done it, whether or not its text bears that out.
pub fn prime_suspect<'a>(recording: &'a Recording, hop: &Hop) -> Option<NamedRule<'a>> {
    candidates(recording, hop).first().map(|hit| NamedRule::of(recording, hop.node, hit))
}

/// The listings that [`rule_behind`] needs. A drop gets its whole table, to see what else is accepted.
pub fn queries(recording: &Recording, hop: &Hop) -> Vec<Query> {
    let query = |hit: &RuleHit| {
        let chain = matches!(hop.kind, HopKind::Translate(..)).then(|| hit.chain.clone());
        Query::Rules { netns: hit.netns, table: hit.table.clone(), chain }
    };
    candidates(recording, hop).into_iter().map(query).collect()
}

pub fn rule_behind<'a>(recording: &'a Recording, hop: &Hop) -> Option<NamedRule<'a>> {
    candidates(recording, hop).into_iter().map(|hit| NamedRule::of(recording, hop.node, hit)).find(|rule| {
        match hop.kind {
            HopKind::Translate(Translation::Dnat, _) => rule.action() == Some(Action::Dnat),
            HopKind::Translate(..) => rule.action() == Some(Action::Snat),
            _ => rule.hit.verdict.is_some() || matches!(rule.action(), Some(Action::Drop | Action::Reject)),
        }
    })
}

/// The rule to show for a hop: the one that the kernel named, or else the Service proxy's only rule for that translation.
pub fn printed(journey: &Journey, hop: &Hop) -> Option<PrintedRule> {
    if let Some(rule) = rule_behind(journey.recording, hop) {
        return Some(rule.printed());
    }
    let may_be_the_proxys =
        journey.is_in_host_netns(hop) && journey.is_untraced(hop) && journey.rewritten_in_connect().is_none();
    listed_dnat(journey.recording, hop).filter(|_| may_be_the_proxys).cloned()
}

fn listed_dnat<'a>(recording: &'a Recording, hop: &Hop) -> Option<&'a PrintedRule> {
    let HopKind::Translate(Translation::Dnat, before) = hop.kind else { return None };
    let rules = recording.proxy_rules(hop.node)?;
    let serving = rules.frontends.iter().filter(|each| each.serves(before.protocol, before.destination));
    let of_frontends =
        serving.flat_map(|frontend| rules.dnat_rules.iter().filter(|each| each.is_for(frontend)));
    let matching = of_frontends.filter(|each| each.to.contains(&hop.packet.flow.destination));
    matching.map(|each| &each.rule).all_equal_value().ok()
}
