//! The reference CNI plugins. They run once for each pod, and nothing writes their rules again.

use super::{DataPlane, NodeView, Problem, Remedy};
use crate::{
    case::Case,
    case::proposal::{Edits, Proposal},
    journey::rules::NamedRule,
    words::quote,
};

/// portmap has one such chain for each pod.
const HOST_PORT_CHAINS: &str = "CNI-DN-";

pub struct CniPlugins;

impl DataPlane for CniPlugins {
    fn name(&self) -> &'static str {
        "the CNI plugins"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        node.rule.as_ref().is_some_and(is_portmaps)
    }

    fn remedy(&self, _: &Case, _: &NodeView, problem: &Problem) -> Option<Remedy> {
        let Problem::StaleHostPort(rule) = problem else { return None };
        let run = format!("{} -t nat -F {}", quote(&rule.listing?.program), quote(&rule.hit.chain));
        Some(Remedy {
            commands: vec![Proposal::repair(Edits::Chain(rule.hit.clone()), run)],
            ..Remedy::advice(
                "The portmap plugin was not told when that pod went, so its rules still come first. Empty \
                 that pod's chain, and read the container runtime's log for failed tear-downs:",
            )
        })
    }
}

fn is_portmaps(rule: &NamedRule) -> bool {
    rule.hit.chain.starts_with(HOST_PORT_CHAINS)
}
