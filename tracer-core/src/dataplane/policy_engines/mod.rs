//! Policy engines of which only the names of their chains are known.

use super::{DataPlane, Job, Meaning, NodeView};
use crate::journey::Journey;

/// Those of Weave and of Azure.
const PREFIXES: [&str; 2] = ["WEAVE-NPC", "AZURE-NPM"];

pub struct PolicyEngines;

impl DataPlane for PolicyEngines {
    fn name(&self) -> &'static str {
        "the CNI's policy engine"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        node.is_stopped_by(self)
    }

    fn does(&self, _: &NodeView, job: Job) -> bool {
        job == Job::Policies
    }

    fn writes(&self, _: &str, chain: &str) -> bool {
        PREFIXES.iter().any(|prefix| chain.starts_with(prefix))
    }

    fn meaning(&self, _: &NodeView, _: &Journey) -> Option<Meaning> {
        Some(Meaning::Policy)
    }
}
