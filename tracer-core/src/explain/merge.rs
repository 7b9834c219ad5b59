//! How many accounts of one fault become one finding.

use std::{cmp::Reverse, collections::HashMap};

use itertools::Itertools as _;

use super::{Account, Finding, FixCommand, Identity};
use crate::{
    diagnose::{Basis, Cause, Key},
    model::Period,
    words::list,
};

/// Of what was seen, and again of what the objects say.
const MAX_EVIDENCE: usize = 8;
const MAX_LOG_LINES: usize = 3;

/// The most reasons that are given for commands that are not printed.
const MAX_REASONS: usize = 3;

pub fn by_fault(accounts: Vec<Account>) -> Vec<Finding> {
    let faults = accounts.iter().map(Account::fault).unique().collect_vec();
    let commands = accounts.iter().flat_map(|account| &account.words.commands);
    let patches = commands.filter(|command| command.is_patch()).unique().cloned().collect_vec();
    let mut groups = accounts.into_iter().into_group_map_by(Account::fault);
    let findings =
        faults.iter().filter_map(|fault| groups.remove(fault)).map(|alike| finding(alike, &patches));
    findings.sorted_by_key(|finding| Reverse(finding.probes.len())).collect()
}

/// For many Services: one cause on the same nodes is one finding, whichever addresses it hits.
/// What is wrong with one Service's own pods or objects stays apart.
pub fn by_node(mut accounts: Vec<Account>) -> Vec<Finding> {
    let nodes =
        accounts.iter().filter_map(|account| Some((account.fault(), account.node.clone()?))).into_group_map();
    let nodes: HashMap<(Cause, Key), Key> = nodes
        .into_iter()
        .map(|(fault, nodes)| (fault, Key::of(nodes.iter().sorted().dedup().collect_vec())))
        .collect();
    for account in &mut accounts {
        // Services in front of the same pod share its fault.
        account.group = account.server.or_else(|| nodes.get(&account.fault()).copied());
    }
    by_fault(accounts)
}

/// `patches` are those of all findings.
fn finding(mut accounts: Vec<Account>, patches: &[FixCommand]) -> Finding {
    sort_most_telling_first(&mut accounts);
    let first = &accounts[0];
    let at_fault = accounts.iter().filter_map(|account| account.node.clone()).unique().collect_vec();
    let involved = accounts.iter().flat_map(|account| account.involved.iter().cloned()).sorted();
    let commands = accounts.iter().flat_map(|account| &account.words.commands).unique();
    let commands = commands.map(|command| command.joined_with(patches)).unique().collect_vec();
    // Each node's best account, before any node's second.
    let best = accounts.iter().unique_by(|account| (&account.node, &account.involved, account.key));
    let seen = best.clone().flat_map(|account| &account.words.evidence).unique().take(MAX_EVIDENCE);
    let of_logs = best.clone().flat_map(|account| &account.quotes.of_logs).unique().take(MAX_LOG_LINES);
    // The replicas of one workload say much the same.
    let of_objects = first.quotes.of_objects.iter().take(MAX_EVIDENCE);
    Finding {
        cause: first.cause,
        certainty: first.certainty,
        node: first.node.clone(),
        summary: match first.node {
            Some(_) => format!("On {}, {}", list(at_fault.iter().sorted()), first.words.what),
            None => first.words.what.clone(),
        },
        nodes: at_fault.into_iter().chain(involved).unique().collect(),
        evidence: seen.chain(of_logs).chain(of_objects).cloned().collect(),
        candidates: first.words.candidates.clone(),
        advice: advice(&accounts, &commands),
        commands,
        basis: accounts.iter().map(|account| account.basis).min().unwrap_or(Basis::Inferred),
        probes: accounts.iter().filter_map(|account| account.probe).collect(),
        parts: accounts.iter().filter_map(|account| account.part).unique().collect(),
        period: Period::spanning(accounts.iter().filter_map(|account| account.period)),
        identity: Identity(Key::of(first.fault())),
    }
}

fn sort_most_telling_first(accounts: &mut [Account]) {
    let on_node = accounts.iter().filter_map(|account| account.node.clone()).counts();
    accounts.sort_by_key(|account| {
        (
            account.certainty,
            !account.words.speaks_for_others,
            // Its advice introduces the commands.
            !account.words.commands.iter().any(FixCommand::is_patch),
            Reverse(account.node.as_ref().map_or(0, |node| on_node[node])),
            account.node.clone(),
            account.basis,
            Reverse(account.probe.map(|_| account.weight)),
        )
    });
}

/// The first account's advice, whom the commands let in, and why any are missing.
fn advice(accounts: &[Account], commands: &[FixCommand]) -> String {
    let reasons = accounts.iter().flat_map(|account| &account.words.withheld).unique().take(MAX_REASONS);
    let more = exposure(commands).chain(reasons.cloned()).join(" ");
    let advice = &accounts[0].words.advice;
    if more.is_empty() {
        return advice.clone();
    }
    // A colon introduced the commands, which no longer follow it.
    let advice = advice.strip_suffix(':').map_or_else(|| advice.clone(), |sentences| format!("{sentences}."));
    format!("{advice} {more}")
}

/// Of all nodes' commands together, which can differ in how much they open.
fn exposure(commands: &[FixCommand]) -> impl Iterator<Item = String> {
    let opens = commands.iter().flat_map(FixCommand::opens).unique();
    let by_client = opens.map(|each| (&each.whom, &each.what)).into_group_map().into_iter().sorted();
    let by_opening =
        by_client.map(|(to_whom, opened)| (list(opened.iter().sorted()), to_whom)).into_group_map();
    let in_order = by_opening.into_iter().sorted_by(|a, b| a.1.cmp(&b.1));
    in_order.map(|(opened, to_whom)| format!("This opens {opened} to {}.", to_whom.iter().join(", and to ")))
}
