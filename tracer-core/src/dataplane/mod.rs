//! What handles packets on a node: the kernel itself, a Service proxy, a policy engine, a switch.
//!
//! A node has several. The rules know none of them by name. They ask a [`NodeView`], which asks each data plane
//! that it detects there, the most specific first. To add one, implement [`DataPlane`] in a folder
//! of its own, and list it in [`PLANES`].

mod calico;
mod ebpf;
mod firewalld;
mod kube_proxy;
mod linux;
mod open_vswitch;
mod policy_engines;
mod remedy;
#[cfg(test)]
mod tests;
mod view;

pub use self::{
    remedy::{Problem, Remedy, ServiceRules},
    view::{NodeView, backend_choice, backends_of},
};
use crate::{
    case::Case,
    journey::{Hop, Journey, needs::Need},
    model::ProxiedFrontend,
};

const PLANES: &[&dyn DataPlane] = &[
    &calico::Calico,
    &policy_engines::PolicyEngines,
    &firewalld::Firewalld,
    &kube_proxy::KubeProxy,
    &ebpf::Ebpf,
    &open_vswitch::OpenVswitch,
    &linux::Linux,
];

/// Kubernetes' own. It is taken to be the one that should handle Services, where no other is found to.
pub const DEFAULT_PROXY: &dyn DataPlane = &kube_proxy::KubeProxy;

/// Every method is pure, and `None` leaves the question to the node's other data planes.
pub trait DataPlane {
    fn name(&self) -> &'static str;

    fn is_on(&self, node: &NodeView) -> bool;

    /// What it must have read about a journey that failed on its node.
    fn needs(&self) -> &'static [Need] {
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

    fn remedy(&self, _case: &Case, _node: &NodeView, _problem: &Problem) -> Option<Remedy> {
        None
    }
}

/// Why a data plane ended a journey.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Meaning {
    /// It enforces a policy, which need not be a NetworkPolicy.
    Policy,
    /// It gives no reason, and policies are among the things that it can enforce.
    PossiblyPolicy,
    /// It has not set up the pod.
    PodNotProgrammed,
    /// The address is a Service's, and the port is not.
    NoSuchPort,
    /// The Service's `loadBalancerSourceRanges` leave out the node itself.
    NodeOutsideSourceRanges,
}
