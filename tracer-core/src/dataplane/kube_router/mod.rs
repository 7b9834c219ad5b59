//! kube-router: a policy controller, which k3s has built in, and BGP between the nodes.

use std::net::IpAddr;

use super::{Agent, DataPlane, Enforced, Job, Meaning, NodeView, RouteSource, agent::K3S};
use crate::journey::{Journey, rules::NamedRule};

const AGENT: Agent = Agent {
    built_into: &K3S,
    bgp_speakers: &["kube-router"],
    ..Agent::new("kube-router", &[("k8s-app", "kube-router")], &["kube-router"])
};
const POLICY_CHAINS: [&str; 2] = ["KUBE-POD-FW-", "KUBE-NWPLCY-"];
/// It makes this bridge only where it wires and routes the pods too.
const BRIDGE: &str = "kube-bridge";

pub struct KubeRouter;

impl DataPlane for KubeRouter {
    fn name(&self) -> &'static str {
        "kube-router"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        node.is_stopped_by(self) || node.runs(&AGENT)
    }

    fn agent(&self) -> Option<&'static Agent> {
        Some(&AGENT)
    }

    fn does(&self, node: &NodeView, job: Job) -> bool {
        let has_bridge = node.host().is_some_and(|host| host.netns.link(BRIDGE).is_some());
        job == Job::Policies || (job == Job::Routes && has_bridge && node.runs(&AGENT))
    }

    fn writes(&self, _: &str, chain: &str) -> bool {
        is_for_policies(chain) || chain.starts_with("KUBE-ROUTER-")
    }

    fn meaning(&self, node: &NodeView, _: &Journey) -> Option<Meaning> {
        let rule = node.rule.as_ref().filter(|rule| is_for_policies(&rule.hit.chain))?;
        rule.terms().is_none_or(|terms| !terms.has("INVALID")).then_some(Meaning::Policy)
    }

    /// The comments name a policy without its namespace, and the last rule names that of the pod.
    fn enforced(&self, node: &NodeView, journey: &Journey) -> Vec<Enforced> {
        let last = node.rule.as_ref().and_then(NamedRule::terms);
        let Some((_, namespace)) = last.as_ref().and_then(|terms| terms.comment.split_once("namespace: "))
        else {
            return Vec::new();
        };
        let own = node
            .hits(journey)
            .iter()
            .filter(|hit| node.rule.as_ref().is_some_and(|rule| rule.hit.chain == hit.chain));
        let named = |hit| {
            let terms = NamedRule::of(node.recording, node.name, hit).terms()?;
            let name = terms.comment.strip_prefix("run through nw policy ")?.to_owned();
            Some(Enforced { name, network_policy_in: Some(namespace.to_owned()), has_denied: false })
        };
        own.filter_map(named).collect()
    }

    fn route_source(&self, node: &NodeView, _: &NodeView, _: IpAddr) -> Option<RouteSource> {
        self.does(node, Job::Routes).then_some(RouteSource::Bgp)
    }
}

fn is_for_policies(chain: &str) -> bool {
    POLICY_CHAINS.iter().any(|prefix| chain.starts_with(prefix))
}
