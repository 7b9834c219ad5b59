//! The rules that a few handshakes do not trip: limits on new connections, and rules against data.
//!
//! Every trace asks, so a table is listed only if it may hold one.

use std::fs;

use nettrace_core::{
    dataplane::is_generated,
    model::{DataRule, Engine, RateLimit, Table},
    ruleset::{data_rules, limits},
};

use crate::agent::firewall::{listing, tables};

pub fn rate_limits() -> Vec<RateLimit> {
    let has_entries = |name: &str| {
        fs::read_dir(format!("/proc/thread-self/net/{name}")).is_ok_and(|mut all| all.next().is_some())
    };
    let counts_sources = ["xt_recent", "ipt_hashlimit", "ip6t_hashlimit"].into_iter().any(has_entries);
    let may_limit = |table: &Table| match table.engine {
        _ if counts_sources && table.is_named_as_iptables() => true,
        Engine::Legacy => legacy_matches().lines().any(|name| name.ends_with("limit")),
        Engine::Nft => tables::uses(table, &["limit", "dynset", "connlimit"]),
    };
    let listings = filtering_tables().filter(may_limit).flat_map(|table| listing::read(&table, None));
    listings.flat_map(|listing| limits::of(&listing)).collect()
}

/// No data plane writes such a rule. Of iptables-legacy, only a match on content shows without a listing.
pub fn data_rules() -> Vec<DataRule> {
    let may_stop_data = |table: &Table| match table.engine {
        Engine::Legacy => legacy_matches().lines().any(|name| data_rules::OF_CONTENT.contains(&name)),
        Engine::Nft => tables::refusing_chains(table).any(|chain| !is_generated(&table.name, &chain)),
    };
    let rules_of = |table: Table| listing::read(&table, None).map(|listing| data_rules::of(&table, &listing));
    filtering_tables().filter(may_stop_data).flat_map(rules_of).flatten().collect()
}

fn filtering_tables() -> impl Iterator<Item = Table> {
    tables::all().into_iter().filter(|table| !["nat", "kube-proxy"].contains(&table.name.as_str()))
}

/// The matches that the kernel has loaded for iptables-legacy, one on a line.
fn legacy_matches() -> String {
    fs::read_to_string("/proc/thread-self/net/ip_tables_matches").unwrap_or_default()
}
