//! What handles packets on a node: the kernel itself, a Service proxy, a policy engine, a switch.
//!
//! A node has several. The rules know none of them by name. They ask a `NodeView`, which asks each data plane
//! that it detects there, the most specific first. To add one, implement `DataPlane` in a folder
//! of its own, and list it in `PLANES`.

mod agent;
mod antrea;
mod aws;
mod calico;
pub mod cilium;
mod cni_plugins;
mod docker;
mod ebpf;
mod firewalld;
mod flannel;
pub mod infrastructure;
pub mod ingress_controllers;
mod kindnet;
mod kube_proxy;
mod kube_router;
mod linux;
pub mod open_vswitch;
pub mod ovn;
mod owners;
mod policies;
mod policy_engines;
#[cfg(test)]
mod policy_tests;
mod remedy;
#[cfg(test)]
mod tests;
mod ufw;
mod view;

use std::net::IpAddr;

use itertools::Itertools as _;

pub(crate) use self::{
    agent::{Agent, AgentState, Job},
    owners::{Owned, owner_of},
    policies::{Decision, Enforced, NameRule, PolicyKinds},
    remedy::{Problem, Remedy, ServiceRules},
    view::{NodeView, backend_choice},
};
pub use self::{owners::routine_writer, view::backends_of};
use crate::{
    case::Case,
    journey::{Hop, Journey, needs::Need},
    model::{AttachedProgram, Labels, ObjectKind, ProxiedFrontend, Query, RuleHit},
    policy::{question::Question, tiers::Applied},
};

const PLANES: &[&dyn DataPlane] = &[
    &flannel::Flannel,
    &calico::Calico,
    &kube_router::KubeRouter,
    &kindnet::Kindnet,
    &aws::VpcCni,
    &policy_engines::PolicyEngines,
    &cni_plugins::CniPlugins,
    &docker::Docker,
    &firewalld::Firewalld,
    &ufw::Ufw,
    &kube_proxy::KubeProxy,
    &cilium::Cilium,
    &ebpf::Ebpf,
    &antrea::Antrea,
    &ovn::Ovn,
    &open_vswitch::OpenVswitch,
    &linux::Linux,
];

/// Kubernetes' own. It is taken to be the one that should handle Services, where no other is found to.
pub(crate) const DEFAULT_PROXY: &dyn DataPlane = &kube_proxy::KubeProxy;

/// Every method is pure, and `None` leaves the question to the node's other data planes.
pub(crate) trait DataPlane {
    fn name(&self) -> &'static str;

    fn is_on(&self, node: &NodeView) -> bool;

    /// The daemon that programs it on each node.
    fn agent(&self) -> Option<&'static Agent> {
        None
    }

    fn does(&self, _node: &NodeView, _job: Job) -> bool {
        false
    }

    /// Whether it writes that chain, so that an edit would not last.
    fn writes(&self, _table: &str, _chain: &str) -> bool {
        false
    }

    /// Whether its rules change only when someone tells it to change them.
    fn is_set_by_hand(&self) -> bool {
        false
    }

    /// The same for the chain of a rule that a packet met.
    fn owns(&self, hit: &RuleHit) -> bool {
        self.writes(&hit.table.name, &hit.chain)
    }

    /// Whether it loads that program, on whichever node.
    fn owns_program(&self, _program: &AttachedProgram) -> bool {
        false
    }

    /// Whether it makes the device of this name, and keeps its settings and entries. Tunnels need not be named.
    fn owns_device(&self, _name: &str) -> bool {
        false
    }

    /// Whether it sets root qdiscs of this kind.
    fn owns_qdisc(&self, _kind: &str) -> bool {
        false
    }

    /// What it must have read about a journey that failed on its node.
    fn needs(&self) -> &'static [Need] {
        &[]
    }

    /// Its own questions about a failed journey that passed its node, each with the host to ask.
    fn queries<'a>(&self, _node: &NodeView<'a>, _journey: &Journey<'a>) -> Vec<(&'a str, Query)> {
        Vec::new()
    }

    /// The kinds of object that hold its settings.
    fn setting_kinds(&self) -> &'static [&'static ObjectKind] {
        &[]
    }

    /// The keys of a Node's annotations that it reads.
    fn annotations(&self) -> &'static [&'static str] {
        &[]
    }

    /// The traced Services' frontends as it has programmed them, each with its backends.
    fn frontends<'a>(&self, _node: &NodeView<'a>) -> Option<&'a [ProxiedFrontend]> {
        None
    }

    /// Its parts that can translate Services with tables that cannot be read, in words.
    fn opaque_balancers(&self, _node: &NodeView) -> Vec<String> {
        Vec::new()
    }

    /// The translation by which it chose a Service's backend. There may be others before it.
    fn backend_choice<'j, 'a>(&self, _journey: &'j Journey<'a>) -> Option<&'j Hop<'a>> {
        None
    }

    /// What it means that the journey ended as it did on this node.
    fn meaning(&self, _node: &NodeView, _journey: &Journey) -> Option<Meaning> {
        None
    }

    /// What its own tables say of the journey's end, as lines of evidence.
    fn evidence(&self, _node: &NodeView, _journey: &Journey) -> Vec<String> {
        Vec::new()
    }

    /// The kinds of policy that it enforces besides NetworkPolicies.
    fn policy_kinds(&self) -> PolicyKinds {
        PolicyKinds::default()
    }

    /// Those of its policies that may select the pod in question.
    fn policies<'a>(&self, _question: &Question<'a>) -> Vec<Applied<'a>> {
        Vec::new()
    }

    /// Its rules about the names that the client of this DNS query may look up.
    fn name_rules<'a>(&self, _question: &Question<'a>) -> Vec<NameRule<'a>> {
        Vec::new()
    }

    /// Whether an `ipBlock` never matches this question's peer.
    fn ignores_blocks(&self, _question: &Question) -> bool {
        false
    }

    /// For a drop by its policies for the node itself. `question` is about ingress.
    fn host_decision<'a>(
        &self,
        _node: &NodeView<'a>,
        _journey: &Journey,
        _question: Question<'a>,
    ) -> Option<Decision<'a>> {
        None
    }

    /// The policies that the packet met, as the node's own rules name them.
    fn enforced(&self, _node: &NodeView, _journey: &Journey) -> Vec<Enforced> {
        Vec::new()
    }

    /// The address at which it tells other nodes to reach this one.
    fn announced_address(&self, _node: &NodeView, _ipv6: bool) -> Option<Announced> {
        None
    }

    /// How the node should have got a route to this pod of another node. `None` if the default route may do.
    fn route_source(&self, _node: &NodeView, _peer: &NodeView, _pod: IpAddr) -> Option<RouteSource> {
        None
    }

    fn remedy(&self, _case: &Case, _node: &NodeView, _problem: &Problem) -> Option<Remedy> {
        None
    }
}

/// Why a data plane ended a journey.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Meaning {
    /// It enforces a policy, which need not be a NetworkPolicy.
    Policy,
    /// It gives no reason, and policies are among the things that it can enforce.
    PossiblyPolicy,
    /// It has a reason of its own, which is no policy.
    NoPolicy,
    /// A filter that someone wrote into it directly.
    Filter,
    /// It has not set up the pod.
    PodNotProgrammed,
    /// It takes tunnel packets only from the nodes' announced addresses.
    UnknownTunnelSender,
    /// The address is a Service's, and the port is not.
    NoSuchPort,
    /// The Service's `loadBalancerSourceRanges` leave out the node itself.
    NodeOutsideSourceRanges,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Announced {
    pub address: IpAddr,
    /// Where it is kept.
    pub setting: &'static str,
    /// It may be a NAT's address, and so on none of the node's devices.
    pub may_be_public: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RouteSource {
    /// The node's own agent writes it.
    Agent,
    /// The pod's node announces it to this one.
    Bgp,
}

fn agents() -> impl Iterator<Item = &'static Agent> {
    PLANES.iter().filter_map(|plane| plane.agent())
}

/// Whether any data plane writes this chain.
pub fn is_generated(table: &str, chain: &str) -> bool {
    PLANES.iter().any(|plane| plane.writes(table, chain))
}

/// As the kernel names them.
pub fn process_names() -> Vec<&'static str> {
    let own = agents().flat_map(|agent| [agent.processes, agent.built_into, agent.bgp_speakers]);
    own.flatten().copied().unique().collect()
}

/// Whether a process of this name opens a published port only to reserve it.
pub(crate) fn only_reserves_ports(process: &str) -> bool {
    const PREFIXES: [&str; 8] =
        ["docker", "conmon", "crio", "containerd", "kube", "k3s", "rootless", "podman"];
    PREFIXES.iter().any(|prefix| process.starts_with(prefix))
}

pub fn is_agents_pod(labels: &Labels) -> bool {
    agents().any(|agent| agent.has_labels(labels))
}

pub(crate) fn is_default_proxys_pod(labels: &Labels) -> bool {
    DEFAULT_PROXY.agent().is_some_and(|agent| agent.has_labels(labels))
}

pub fn is_wanted_annotation(key: &str) -> bool {
    PLANES.iter().any(|plane| plane.annotations().contains(&key))
}

/// Every kind of object that some data plane reads.
pub fn object_kinds() -> Vec<&'static ObjectKind> {
    let of_plane =
        |plane: &&dyn DataPlane| plane.policy_kinds().all().chain(plane.setting_kinds().iter().copied());
    PLANES.iter().flat_map(of_plane).chain(crate::policy::admin::KINDS).unique().collect()
}

/// Those of them that are policies.
pub fn policy_kinds() -> Vec<&'static ObjectKind> {
    let of_planes = PLANES.iter().flat_map(|plane| plane.policy_kinds().all());
    of_planes
        .chain(crate::policy::admin::KINDS)
        .filter(|kind| kind.plural.ends_with("policies"))
        .unique()
        .collect()
}
