//! kube-proxy, in its iptables, nftables and IPVS modes. [`crate::ruleset::proxy`] parses its rules.

mod remedies;

use super::{Agent, DataPlane, Meaning, NodeView, Problem, Remedy, agent::K3S};
use crate::{
    case::Case,
    journey::{Journey, needs::Need},
    model::ProxiedFrontend,
};

/// The chains that drop packets on purpose.
const CHAINS: [(&str, Meaning); 3] = [
    ("cluster-ips-check", Meaning::NoSuchPort),
    ("KUBE-IPVS-FILTER", Meaning::NoSuchPort),
    // In IPVS mode a node's own packets are turned away after their translation.
    ("KUBE-IPVS-OUT-FILTER", Meaning::NodeOutsideSourceRanges),
];

const AGENT: Agent = Agent {
    built_into: &[K3S[0], K3S[1], K3S[2], "kubelite"],
    ..Agent::new("kube-proxy", &[("k8s-app", "kube-proxy"), ("component", "kube-proxy")], &["kube-proxy"])
};

pub struct KubeProxy;

impl DataPlane for KubeProxy {
    fn name(&self) -> &'static str {
        "kube-proxy"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        self.frontends(node).is_some() || meaning_of_chain(node).is_some()
    }

    fn agent(&self) -> Option<&'static Agent> {
        Some(&AGENT)
    }

    fn writes(&self, table: &str, chain: &str) -> bool {
        table == "kube-proxy" || chain.starts_with("KUBE-")
    }

    fn needs(&self) -> &'static [Need] {
        &[Need::DroppingRule]
    }

    fn frontends<'a>(&self, node: &NodeView<'a>) -> Option<&'a [ProxiedFrontend]> {
        let rules = node.recording.proxy_rules(node.name)?;
        (!rules.backends.is_empty()).then_some(&rules.frontends)
    }

    fn meaning(&self, node: &NodeView, _: &Journey) -> Option<Meaning> {
        meaning_of_chain(node)
    }

    fn remedy(&self, case: &Case, node: &NodeView, problem: &Problem) -> Option<Remedy> {
        remedies::of(case, node.name, problem)
    }
}

fn meaning_of_chain(node: &NodeView) -> Option<Meaning> {
    let chain = &node.rule.as_ref()?.hit.chain;
    CHAINS.iter().find(|(name, _)| name == chain).map(|&(_, meaning)| meaning)
}
