//! Rules that let a SYN through, and stop what follows it.

use itertools::Itertools as _;

use crate::{
    case::{Case, routing::pod_network_node},
    journey::{
        Hop, Journey,
        rules::{self, NamedRule},
    },
    model::{Leg, Position, RuleHit},
    ruleset::{Action, Terms},
};

/// The rule that dropped a padded probe for its length.
pub fn by_size<'a>(case: &'a Case<'a>, journey: &Journey) -> Option<NamedRule<'a>> {
    let (hop, _) = journey.drop().filter(|_| journey.is_padded())?;
    rules::rule_behind(case.recording, hop)
        .filter(|rule| rule.terms().is_some_and(|terms| is_for_any_large_packet(&terms)))
}

/// One against large SYNs stops a padded probe, and no client.
fn is_for_any_large_packet(terms: &Terms) -> bool {
    terms.has("length") && !["--tcp-flags", "flags", "NEW", "new"].iter().any(|word| terms.has(word))
}

/// A node forwards a connection's requests and never sees its replies. To conntrack the packets after the SYN are
/// invalid, and a rule drops those.
pub struct OneWay<'a> {
    /// Where the request enters that node.
    pub hop: &'a Hop<'a>,
    pub hit: RuleHit,
    /// Where it left the node before. Nodes reach each other's pods directly, so that one has the odd route.
    pub sender: Option<&'a Hop<'a>>,
}

pub fn one_way<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<OneWay<'a>> {
    journey.one_way_stays().into_iter().find_map(|(hop, hits)| {
        let hit = invalid_drop(case, hop, hits)?;
        let is_for_pod = pod_network_node(case, hop.packet.flow.destination.ip()).is_some();
        let before = journey.leg(Leg::Request).take_while(|each| each.node != hop.node).last();
        let sender = before.filter(|sender| is_for_pod && case.is_node(sender.node));
        Some(OneWay { hop, hit, sender })
    })
}

/// In a chain that the SYN entered, and ahead of any rule that accepted it whatever its state.
fn invalid_drop(case: &Case, hop: &Hop, hits: &[RuleHit]) -> Option<RuleHit> {
    let met = hits.iter().map(|hit| NamedRule::of(case.recording, hop.node, hit)).collect_vec();
    met.iter().find_map(|rule| {
        let called = rule.terms().map_or(Vec::new(), |terms| terms.jumps().map(str::to_owned).collect());
        let mut chains = called.iter().chain([&rule.hit.chain]).filter_map(|name| rule.listing?.chain(name));
        chains.find_map(|chain| {
            let is_accepted_by = |number: usize| {
                let mut own = met
                    .iter()
                    .filter(|each| each.hit.table == rule.hit.table && each.hit.chain == chain.name);
                own.any(|each| {
                    each.rule().is_some_and(|(own, _)| own == number) && each.action() == Some(Action::Accept)
                })
            };
            let numbered = (1..).zip(&chain.rules).map(|(number, rule)| (number, Terms::of(&rule.text)));
            let mut reached = numbered.take_while(|(number, terms)| {
                !is_accepted_by(*number) || terms.has("NEW") || terms.has("new")
            });
            let (number, _) = reached.find(|(_, terms)| drops_all_invalid(terms))?;
            Some(RuleHit {
                chain: chain.name.clone(),
                position: Position::Number(number),
                number: None,
                ..rule.hit.clone()
            })
        })
    })
}

fn drops_all_invalid(terms: &Terms) -> bool {
    let is_narrow = terms.ranges().next().is_some()
        || terms.destination_port().is_some()
        || ["!", "!=", "-i", "-o", "iifname", "oifname", "udp"].iter().any(|word| terms.has(word));
    terms.names_invalid() && !is_narrow && matches!(terms.action(), Some(Action::Drop | Action::Reject))
}
