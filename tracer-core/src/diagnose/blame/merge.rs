//! How many accounts of one fault become one finding.

use crate::words::list;
use itertools::Itertools as _;
use std::{cmp::Reverse, collections::HashMap};

use super::Blame;
use crate::diagnose::{
    Cause,
    finding::{Basis, Finding},
};

const MAX_EVIDENCE: usize = 8;

pub fn by_fault(blames: Vec<Blame>) -> Vec<Finding> {
    let keys = blames.iter().map(Blame::fault).unique().collect_vec();
    let mut groups = blames.into_iter().into_group_map_by(Blame::fault);
    let findings = keys.iter().filter_map(|key| groups.remove(key)).map(finding);
    findings.sorted_by_key(|finding| Reverse(finding.probes.len())).collect()
}

/// For many Services: one cause on the same nodes is one finding, whichever addresses it hits.
/// What is wrong with one Service's own pods or objects stays apart.
pub fn by_node(mut blames: Vec<Blame>) -> Vec<Finding> {
    const OF_ONE_SERVICE: [Cause; 5] = [
        Cause::ListenQueueFull,
        Cause::NetworkPolicy,
        Cause::NoEndpoints,
        Cause::NoLocalEndpoints,
        Cause::NotListening,
    ];
    let nodes = blames.iter().filter_map(|blame| Some((blame.fault(), blame.node.clone()?))).into_group_map();
    let nodes: HashMap<(Cause, String), String> =
        nodes.into_iter().map(|(fault, nodes)| (fault, nodes.iter().sorted().dedup().join(" "))).collect();
    for blame in &mut blames {
        blame.group = if OF_ONE_SERVICE.contains(&blame.cause) && blame.node.is_some() {
            // Services in front of the same pod share its fault.
            Some(blame.what.clone())
        } else {
            nodes.get(&blame.fault()).cloned()
        };
    }
    by_fault(blames)
}

fn finding(mut blames: Vec<Blame>) -> Finding {
    let counts = blames.iter().filter_map(|blame| blame.node.clone()).counts();
    blames.sort_by_key(|blame| {
        let count = blame.node.as_ref().map_or(0, |node| counts[node]);
        (Reverse(count), blame.node.clone(), blame.basis, Reverse(blame.probe.map(|(_, weight)| weight)))
    });
    let first = &blames[0];
    let blamed = blames.iter().filter_map(|blame| blame.node.clone()).unique().collect_vec();
    let involved = blames.iter().flat_map(|blame| blame.involved.iter().cloned()).sorted();
    Finding {
        cause: first.cause,
        node: first.node.clone(),
        summary: if first.node.is_some() {
            format!("On {}, {}", list(blamed.iter().sorted()), first.what)
        } else {
            first.what.clone()
        },
        nodes: blamed.into_iter().chain(involved).unique().collect(),
        // Each node's best account, before any node's second.
        evidence: (blames
            .iter()
            .unique_by(|blame| (&blame.node, &blame.involved, &blame.key))
            .flat_map(|blame| &blame.evidence))
        .unique()
        .take(MAX_EVIDENCE)
        .cloned()
        .collect(),
        advice: [first.advice.clone()].into_iter().chain(exposure(&blames)).join(" "),
        commands: blames.iter().flat_map(|blame| blame.commands.iter().cloned()).unique().collect(),
        basis: blames.iter().map(|blame| blame.basis).min().unwrap_or(Basis::Inferred),
        probes: blames.iter().filter_map(|blame| blame.probe).map(|(id, _)| id).collect(),
        parts: blames.iter().filter_map(|blame| blame.part).unique().collect(),
    }
}

/// Of all nodes' commands together, which can differ in how much they open.
fn exposure(blames: &[Blame]) -> impl Iterator<Item = String> {
    let exposed = blames.iter().flat_map(|blame| blame.exposed.iter().cloned()).unique();
    let by_client = exposed.into_group_map().into_iter().sorted();
    by_client.map(|(to_whom, opened)| format!("This opens {} to {to_whom}.", list(opened.iter().sorted())))
}
