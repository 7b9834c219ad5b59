//! Docker, which rewrites all its chains but `DOCKER-USER`.

use super::{DataPlane, NodeView, Problem, Remedy};
use crate::{case::Case, model::RuleHit};

pub struct Docker;

impl DataPlane for Docker {
    fn name(&self) -> &'static str {
        "Docker"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        node.is_stopped_by(self)
    }

    fn owns(&self, hit: &RuleHit) -> bool {
        hit.chain.starts_with("DOCKER") && hit.chain != "DOCKER-USER"
    }

    fn remedy(&self, _: &Case, _: &NodeView, problem: &Problem) -> Option<Remedy> {
        matches!(problem, Problem::FirewallDrop(..)).then(|| {
            Remedy::advice(
                "Docker keeps its networks apart, and lets in only published ports. Publish the port, or \
                 join both containers to one network with `docker network connect`, which opens all \
                 their ports to each other.",
            )
        })
    }
}
