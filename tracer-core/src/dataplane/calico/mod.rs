//! Calico's Felix, which enforces policies in iptables chains or in an nftables table of its own.

use super::{DataPlane, Meaning, NodeView, Problem, Remedy};
use crate::{
    case::Case,
    journey::{Journey, needs::Need, rules::NamedRule},
};

/// Of its iptables chains, and of its nftables table.
const PREFIX: &str = "cali";

pub struct Calico;

impl DataPlane for Calico {
    fn name(&self) -> &'static str {
        "Calico"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        node.rule_is_under(PREFIX) || is_unknown_interface(node)
    }

    fn needs(&self) -> &'static [Need] {
        &[Need::DroppingRule]
    }

    fn meaning(&self, node: &NodeView, _: &Journey) -> Option<Meaning> {
        if is_unknown_interface(node) {
            return Some(Meaning::PodNotProgrammed);
        }
        node.rule_is_under(PREFIX).then_some(Meaning::Policy)
    }

    fn remedy(&self, _: &Case, _: &NodeView, problem: &Problem) -> Option<Remedy> {
        matches!(problem, Problem::PodNotProgrammed).then(|| Remedy {
            detail: format!("{} has not set up a pod's device", self.name()),
            ..Remedy::advice("Read the log of calico-node there, and restart it.")
        })
    }
}

/// Felix drops all traffic of a pod that it has not set up yet.
fn is_unknown_interface(node: &NodeView) -> bool {
    node.rule.as_ref().and_then(NamedRule::terms).is_some_and(|terms| terms.comment == "Unknown interface")
}
