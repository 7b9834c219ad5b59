//! The kernel's own routing, NAT and filtering. Every node has it, and it answers what no other data plane does.

mod firewall;
pub mod openings;

use super::{DataPlane, Meaning, NodeView, Problem, Remedy};
use crate::{
    case::Case,
    journey::{Hop, Journey, needs::Need},
};

pub struct Linux;

impl DataPlane for Linux {
    fn name(&self) -> &'static str {
        "Linux"
    }

    fn is_on(&self, _: &NodeView) -> bool {
        true
    }

    fn needs(&self) -> &'static [Need] {
        &[Need::DroppingRule, Need::LastLegacyTable, Need::Networks, Need::Routes, Need::Daemons]
    }

    fn backend_choice<'j, 'a>(&self, journey: &'j Journey<'a>) -> Option<&'j Hop<'a>> {
        journey.last_dnat()
    }

    /// The kernel does not say which TC filter or queue's reader dropped a packet, or why.
    fn meaning(&self, _: &NodeView, journey: &Journey) -> Option<Meaning> {
        let (_, drop_info) = journey.drop()?;
        (drop_info.at_tc_ingress()
            || drop_info.at_tc_egress()
            || drop_info.at_netkit()
            || drop_info.at_queue())
        .then_some(Meaning::PossiblyPolicy)
    }

    fn remedy(&self, case: &Case, _: &NodeView, problem: &Problem) -> Option<Remedy> {
        match problem {
            Problem::FirewallDrop(journey, rule) => Some(firewall::remedy(case, journey, rule)),
            Problem::SharedTunnelAddress => Some(Remedy::advice(
                "Tell the CNI which device to use (flannel: --iface; Calico: IP_AUTODETECTION_METHOD) and \
                 restart its agents.",
            )),
            _ => None,
        }
    }
}
