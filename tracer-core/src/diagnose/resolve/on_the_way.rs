//! A proxy on a node takes a client's queries, and answers with an error in the server's name.

use crate::{
    dataplane::NameRule,
    diagnose::{Blame, Cause},
    dns::{exchange::Exchange, survey::Resolution},
    path::DnsStep,
};

pub struct Refusal<'a> {
    pub node: &'a str,
    pub exchange: &'a Exchange<'a>,
    /// The rules that list the names which this client may look up. Empty unless all of them leave this one out.
    pub rules: Vec<NameRule<'a>>,
}

pub fn check<'a>(step: &DnsStep<'a>, resolution: &'a Resolution<'a>) -> Option<Refusal<'a>> {
    let mut exchanges = resolution.lookup.exchanges();
    let (exchange, (_, journey)) = exchanges.find_map(|each| Some((each, step.refused_on_the_way(each)?)))?;
    let node = journey.answered_on_the_way()?.node;
    Some(Refusal { node, exchange, rules: step.rules_against(exchange) })
}

impl<'a> Refusal<'a> {
    pub fn blame(&self, resolution: &Resolution) -> Blame<'a> {
        match self.rules.first() {
            // A client that gets its answer under another of its names has lost nothing.
            _ if resolution.lookup.is_resolved() || resolution.is_upstream_test => {
                Blame::intended(Cause::NetworkPolicy).key("refused names")
            }
            None => Blame::on(self.node, Cause::DnsServer).key("on the way").located(),
            Some(rule) if resolution.client.source.requested => {
                Blame::elsewhere(Cause::NetworkPolicy).key(rule.title()).involving([self.node])
            }
            Some(rule) => Blame::intended(Cause::NetworkPolicy).key(rule.title()),
        }
    }
}
