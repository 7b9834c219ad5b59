//! kindnet and kube-network-policies, which decide each new connection in a program that reads an NFQUEUE.

use std::net::IpAddr;

use super::{Agent, DataPlane, Job, Meaning, NodeView, PolicyKinds, RouteSource};
use crate::journey::{Ending, Journey};

const AGENT: Agent = Agent::new(
    "kindnet",
    &[("app", "kindnet"), ("k8s-app", "kindnet"), ("k8s-app", "kube-network-policies")],
    &["kindnetd"],
);
const TABLES: [&str; 2] = ["kindnet-network-policies", "kube-network-policies"];

pub struct Kindnet;

impl DataPlane for Kindnet {
    fn name(&self) -> &'static str {
        "kindnet"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        node.has_table(&TABLES) || node.runs(&AGENT)
    }

    fn agent(&self) -> Option<&'static Agent> {
        Some(&AGENT)
    }

    /// kube-network-policies alone leaves the routes to another CNI.
    fn does(&self, node: &NodeView, job: Job) -> bool {
        let is_cni = node.has_table(&TABLES[..1]) || node.process(AGENT.processes).is_some();
        job == Job::Policies || (job == Job::Routes && is_cni)
    }

    fn writes(&self, table: &str, _: &str) -> bool {
        TABLES.contains(&table)
    }

    fn meaning(&self, node: &NodeView, journey: &Journey) -> Option<Meaning> {
        let (_, drop_info) =
            journey.drop().filter(|_| journey.ending() == Ending::Queue && node.has_table(&TABLES))?;
        Some(if drop_info.for_want_of_a_queue() { Meaning::PodNotProgrammed } else { Meaning::Policy })
    }

    fn policy_kinds(&self) -> PolicyKinds {
        PolicyKinds { has_admin: true, ..PolicyKinds::default() }
    }

    fn route_source(&self, node: &NodeView, _: &NodeView, _: IpAddr) -> Option<RouteSource> {
        self.does(node, Job::Routes).then_some(RouteSource::Agent)
    }
}
