//! Calico. Felix enforces its policies, in iptables chains, in an nftables table of its own or with BPF programs.

mod chains;
mod network;
mod policies;
mod selector;

use std::net::IpAddr;

use super::{
    Agent, Announced, DataPlane, Decision, Enforced, Job, Meaning, NodeView, PolicyKinds, Problem, Remedy,
    RouteSource,
};
use crate::{
    case::Case,
    journey::{Journey, needs::Need},
    model::{AttachedProgram, ObjectKind},
    policy::{question::Question, tiers::Applied},
};

const API: (&str, &str) = ("crd.projectcalico.org", "v1");
const AGENT: Agent = Agent {
    bgp_speakers: &["bird", "bird6"],
    ..Agent::new(
        "calico-node",
        &[("k8s-app", "calico-node"), ("k8s-app", "canal")],
        &["calico-node", "calico-felix"],
    )
};

pub struct Calico;

impl DataPlane for Calico {
    fn name(&self) -> &'static str {
        "Calico"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        node.is_stopped_by(self) || node.runs(&AGENT) || network::has_address(node)
    }

    fn agent(&self) -> Option<&'static Agent> {
        Some(&AGENT)
    }

    /// Beside flannel or a cloud's CNI it enforces policies only, and keeps no address for the node.
    fn does(&self, node: &NodeView, job: Job) -> bool {
        job == Job::Policies || (job == Job::Routes && network::has_address(node))
    }

    fn writes(&self, table: &str, chain: &str) -> bool {
        table == "calico" || chain.starts_with("cali-")
    }

    fn owns_program(&self, program: &AttachedProgram) -> bool {
        program.name.starts_with("cali")
    }

    fn owns_device(&self, name: &str) -> bool {
        name.starts_with("cali") || name.ends_with(".calico")
    }

    fn needs(&self) -> &'static [Need] {
        &[Need::DroppingRule]
    }

    fn setting_kinds(&self) -> &'static [&'static ObjectKind] {
        &[&network::POOLS, &network::BGP_SETTINGS]
    }

    fn annotations(&self) -> &'static [&'static str] {
        &network::ADDRESSES
    }

    fn meaning(&self, node: &NodeView, _: &Journey) -> Option<Meaning> {
        chains::meaning(node.rule.as_ref().filter(|rule| self.owns(rule.hit))?)
    }

    fn policy_kinds(&self) -> PolicyKinds {
        policies::KINDS
    }

    fn policies<'a>(&self, question: &Question<'a>) -> Vec<Applied<'a>> {
        policies::for_pod(question)
    }

    fn host_decision<'a>(
        &self,
        node: &NodeView<'a>,
        journey: &Journey,
        question: Question<'a>,
    ) -> Option<Decision<'a>> {
        let chain = chains::of_host_endpoint(node, journey)
            .filter(|_| self.meaning(node, journey) == Some(Meaning::Policy))?;
        Some(policies::for_host(node, &chain, question))
    }

    fn enforced(&self, node: &NodeView, journey: &Journey) -> Vec<Enforced> {
        chains::enforced(node, journey)
    }

    fn announced_address(&self, node: &NodeView, ipv6: bool) -> Option<Announced> {
        network::announced_address(node, ipv6)
    }

    fn route_source(&self, node: &NodeView, peer: &NodeView, pod: IpAddr) -> Option<RouteSource> {
        network::route_source(node, peer, pod)
    }

    fn remedy(&self, case: &Case, node: &NodeView, problem: &Problem) -> Option<Remedy> {
        match *problem {
            Problem::WrongAnnouncedAddress(right) => Some(network::correct_address(case, node, right)),
            Problem::Unmasqueraded { pod, to } => network::masquerade(case, node, pod, to),
            Problem::ProgramDrop(programs) if programs.iter().any(|each| self.owns_program(each)) => {
                Some(Remedy::advice(
                    "That is Calico's data path, so leave it in place. `calico-node -bpf counters dump` in \
                     its pod there gives the reason.",
                ))
            }
            _ => None,
        }
    }
}
