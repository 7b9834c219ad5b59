//! Policy engines of which only the names of their chains or tables are known.

use super::{DataPlane, Meaning, NodeView};
use crate::journey::Journey;

/// Those of kube-router, Weave, Azure and kube-network-policies.
const PREFIXES: [&str; 6] = [
    "KUBE-POD-FW",
    "KUBE-NWPLCY",
    "WEAVE-NPC",
    "AZURE-NPM",
    "kube-network-policies",
    "kindnet-network-policies",
];

pub struct PolicyEngines;

impl DataPlane for PolicyEngines {
    fn name(&self) -> &'static str {
        "a policy engine"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        PREFIXES.iter().any(|prefix| node.rule_is_under(prefix))
    }

    fn meaning(&self, _: &NodeView, _: &Journey) -> Option<Meaning> {
        Some(Meaning::Policy)
    }
}
