//! A proxy on a node that refuses a client's queries.

use itertools::Itertools as _;
use serde_json::json;

use crate::{
    case::{
        Case,
        proposal::{Opens, Proposal},
    },
    dataplane::NameRule,
    diagnose::resolve::on_the_way::Refusal,
    dns::survey::Resolution,
    explain::Words,
    path::DnsStep,
    words::list,
};

pub fn describe(
    step: &DnsStep,
    resolution: &Resolution,
    Refusal { node, exchange, rules }: &Refusal,
) -> Words {
    let (client, name) = (resolution.client.source.label(), &exchange.query.question.name);
    let answered = format!("a proxy on {node} answered {} in the server's name", exchange.reply);
    if resolution.lookup.is_resolved() || resolution.is_upstream_test {
        return Words::note(
            "network-policy",
            format!("A proxy on {node} refuses {client} some names, which this call does not need."),
        );
    }
    let Some(first) = rules.first() else {
        return Words::on(
            node,
            format!("a proxy takes the queries of {client}, and fails the one for {name}."),
        )
        .evidence([answered])
        .could_be(
            "A policy lists the names that this pod may look up.",
            "Read the CNI's policies that select it.",
        )
        .could_be(
            "The proxy cannot reach the server, or passes on its error.",
            "The CNI's agent on that node logs which.",
        );
    };
    let titles = list(rules.iter().map(NameRule::title).unique());
    let what = format!("{titles} lets {client} look up only some names, and {name} is not among them.");
    if !resolution.client.source.requested {
        return Words::note("network-policy", what);
    }
    let allowed = rules.iter().flat_map(|rule| &rule.patterns).unique();
    Words::new(what)
        .evidence([answered, format!("names that it may look up: {}", list(allowed))])
        .advice("If it should resolve that name, allow it under each search domain too, since a refusal ends the search:")
        .run(step.whole, admission(step.whole, resolution, first))
}

/// `None` where a controller would undo it.
fn admission(case: &Case, resolution: &Resolution, rule: &NameRule) -> Option<Proposal> {
    let (name, object) = (&resolution.name.name, rule.object);
    let searched = resolution.client.resolver.search.iter().map(|domain| format!("{name}.{domain}"));
    let patch = case.patch_of(object.namespace.as_deref(), &rule.kind.resource(), &object.name);
    let patch = searched.chain([name.clone()]).fold(patch, |patch, name| {
        patch.with("add", &format!("{}/-", rule.pointer), json!({"matchName": name}))
    });
    let opens = Opens::new(format!("lookups of {name}"), "the policy's pods");
    object.manager.is_none().then(|| patch.opening(opens))
}
