//! How many accounts of one fault become one finding.

use crate::words::list;
use itertools::Itertools as _;
use std::{cmp::Reverse, collections::HashMap};

use super::{Hypothesis, Key};
use crate::diagnose::{
    Cause,
    finding::{Basis, Finding},
    fix_command::FixCommand,
};

const MAX_EVIDENCE: usize = 8;
/// The most reasons that are given for commands that are not printed.
const MAX_REASONS: usize = 3;

pub fn by_fault(hypotheses: Vec<Hypothesis>) -> Vec<Finding> {
    let keys = hypotheses.iter().map(Hypothesis::fault).unique().collect_vec();
    let commands = hypotheses.iter().flat_map(|hypothesis| &hypothesis.commands);
    let patches = commands.filter(|command| command.is_patch()).unique().cloned().collect_vec();
    let mut groups = hypotheses.into_iter().into_group_map_by(Hypothesis::fault);
    let findings = keys.iter().filter_map(|key| groups.remove(key)).map(|alike| finding(alike, &patches));
    findings.sorted_by_key(|finding| Reverse(finding.probes.len())).collect()
}

/// For many Services: one cause on the same nodes is one finding, whichever addresses it hits.
/// What is wrong with one Service's own pods or objects stays apart.
pub fn by_node(mut hypotheses: Vec<Hypothesis>) -> Vec<Finding> {
    let nodes = hypotheses
        .iter()
        .filter_map(|hypothesis| Some((hypothesis.fault(), hypothesis.node.clone()?)))
        .into_group_map();
    let nodes: HashMap<(Cause, Key), Key> = nodes
        .into_iter()
        .map(|(fault, nodes)| (fault, Key::of(nodes.iter().sorted().dedup().collect_vec())))
        .collect();
    for hypothesis in &mut hypotheses {
        // Services in front of the same pod share its fault.
        hypothesis.group = hypothesis.server.or_else(|| nodes.get(&hypothesis.fault()).copied());
    }
    by_fault(hypotheses)
}

/// `patches` are those of all findings.
fn finding(mut hypotheses: Vec<Hypothesis>, patches: &[FixCommand]) -> Finding {
    let counts = hypotheses.iter().filter_map(|hypothesis| hypothesis.node.clone()).counts();
    hypotheses.sort_by_key(|hypothesis| {
        let count = hypothesis.node.as_ref().map_or(0, |node| counts[node]);
        (
            !hypothesis.is_fuller,
            // Its advice introduces the commands.
            !hypothesis.commands.iter().any(FixCommand::is_patch),
            Reverse(count),
            hypothesis.node.clone(),
            hypothesis.basis,
            Reverse(hypothesis.probe.map(|_| hypothesis.weight)),
        )
    });
    let first = &hypotheses[0];
    let at_fault = hypotheses.iter().filter_map(|hypothesis| hypothesis.node.clone()).unique().collect_vec();
    let involved = hypotheses.iter().flat_map(|hypothesis| hypothesis.involved.iter().cloned()).sorted();
    let commands = hypotheses.iter().flat_map(|hypothesis| &hypothesis.commands).unique();
    let commands = commands.map(|command| command.joined_with(patches)).unique().collect_vec();
    Finding {
        cause: first.cause,
        node: first.node.clone(),
        summary: if first.node.is_some() {
            format!("On {}, {}", list(at_fault.iter().sorted()), first.what)
        } else {
            first.what.clone()
        },
        nodes: at_fault.into_iter().chain(involved).unique().collect(),
        // Each node's best account, before any node's second.
        evidence: (hypotheses
            .iter()
            .unique_by(|hypothesis| (&hypothesis.node, &hypothesis.involved, &hypothesis.key))
            .flat_map(|hypothesis| &hypothesis.evidence))
        .unique()
        .take(MAX_EVIDENCE)
        .cloned()
        .collect(),
        advice: advice(&hypotheses, &commands),
        commands,
        basis: hypotheses.iter().map(|hypothesis| hypothesis.basis).min().unwrap_or(Basis::Inferred),
        probes: hypotheses.iter().filter_map(|hypothesis| hypothesis.probe).collect(),
        parts: hypotheses.iter().filter_map(|hypothesis| hypothesis.part).unique().collect(),
    }
}

/// The first account's advice, whom the commands let in, and why any are missing.
fn advice(hypotheses: &[Hypothesis], commands: &[FixCommand]) -> String {
    let reasons = hypotheses.iter().flat_map(|hypothesis| &hypothesis.withheld).unique().take(MAX_REASONS);
    let more = exposure(commands).chain(reasons.cloned()).join(" ");
    let advice = &hypotheses[0].advice;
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
