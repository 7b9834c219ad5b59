//! The rules that may have changed a packet, or kept it from NAT. No trace shows a rule that gives no verdict.

use super::{MAX_SUSPECTS, Suspect, SuspectKind, rules_where, settings};
use crate::{
    case::Case,
    journey::{Hop, Journey},
    model::{Query, Table},
    ruleset::{Rewrite, Terms, proxy},
};

const MAX_TABLES: usize = 8;

/// What replaces this field in the hop's namespace.
pub fn rewriting<'a>(case: &Case<'a>, hop: &Hop<'a>, field: Rewrite) -> Vec<Suspect<'a>> {
    const DEFAULT_TTL: &str = "net/ipv4/ip_default_ttl";
    let Hop { node, netns, .. } = *hop;
    if field == Rewrite::Ttl
        && let Some(settings) = settings(case, node, netns, None)
        && let Some(value) = settings.get(DEFAULT_TTL).filter(|value| value.parse() == Ok(hop.packet.ttl))
    {
        return vec![Suspect {
            node,
            netns,
            kind: SuspectKind::Setting { path: DEFAULT_TTL, value, usual: "64", is_default: true },
        }];
    }
    let mut rules = rules_where(case, (node, netns), rewriting_tables(case, hop), |text| {
        Terms::of(text).rewrite() == Some(field)
    });
    rules.truncate(MAX_SUSPECTS);
    rules
}

/// The rules that a packet meets in the `nat` table before the jump to the Service proxy's. Nothing if that jump is gone.
pub fn ahead_of_service_rules<'a>(case: &Case<'a>, journey: &Journey, hop: &Hop<'a>) -> Vec<Suspect<'a>> {
    let chain = first_nat_chain(journey, hop);
    let ahead = nat_tables(case, hop).filter_map(|table| {
        let rules = &case.recording.listing(hop.node, hop.netns, table, chain)?.chain(chain)?.rules;
        let jump = rules.iter().position(|rule| proxy::leads_to_services(&Terms::of(&rule.text)))?;
        Some(rules[..jump].iter().map(move |rule| SuspectKind::Rule { table, chain, text: Some(&rule.text) }))
    });
    ahead
        .flatten()
        .map(|kind| Suspect { node: hop.node, netns: hop.netns, kind })
        .take(MAX_SUSPECTS)
        .collect()
}

fn first_nat_chain(journey: &Journey, hop: &Hop) -> &'static str {
    if hop.is_beside(&journey.hops[0]) { "OUTPUT" } else { "PREROUTING" }
}

fn nat_tables<'a>(case: &Case<'a>, hop: &Hop) -> impl Iterator<Item = &'a Table> + use<'a> {
    case.recording
        .tables(hop.node, hop.netns)
        .iter()
        .filter(|table| table.is_named_as_iptables() && table.name == "nat")
}

/// iptables does so only in `raw` and `mangle`.
fn rewriting_tables<'a>(case: &Case<'a>, hop: &Hop) -> impl Iterator<Item = &'a Table> + use<'a> {
    let tables = case.recording.tables(hop.node, hop.netns).iter();
    tables
        .filter(|table| !table.is_named_as_iptables() || matches!(table.name.as_str(), "raw" | "mangle"))
        .take(MAX_TABLES)
}

/// What [`rewriting`] needs at this hop.
pub fn rewriting_queries(case: &Case, hop: &Hop, field: Rewrite) -> Vec<Query> {
    let netns = hop.netns;
    let listings =
        rewriting_tables(case, hop).map(|table| Query::Rules { netns, table: table.clone(), chain: None });
    let settings = (field == Rewrite::Ttl).then_some(Query::Settings { netns, device: None });
    listings.chain([Query::Tables(netns)]).chain(settings).collect()
}

/// What [`ahead_of_service_rules`] needs.
pub fn first_nat_chain_queries(case: &Case, journey: &Journey, hop: &Hop) -> Vec<Query> {
    let chain = Some(first_nat_chain(journey, hop).to_owned());
    nat_tables(case, hop)
        .map(|table| Query::Rules { netns: hop.netns, table: table.clone(), chain: chain.clone() })
        .collect()
}
