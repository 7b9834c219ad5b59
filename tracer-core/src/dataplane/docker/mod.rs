//! Docker, which rewrites all its chains but `DOCKER-USER`.

use super::{DataPlane, NodeView, Problem, Remedy};
use crate::case::Case;

pub struct Docker;

impl DataPlane for Docker {
    fn name(&self) -> &'static str {
        "Docker"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        node.is_stopped_by(self)
    }

    fn writes(&self, _: &str, chain: &str) -> bool {
        chain.starts_with("DOCKER") && chain != "DOCKER-USER"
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
