//! Open vSwitch, under OVN, Antrea or Weave. Its flows are not read.

use super::{DataPlane, Meaning, NodeView, Problem, Remedy};
use crate::{case::Case, journey::Journey, words::quote};

pub struct OpenVswitch;

impl DataPlane for OpenVswitch {
    fn name(&self) -> &'static str {
        "Open vSwitch"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        node.host().is_some_and(|host| host.host_netns().links.iter().any(|link| link.switch_port.is_some()))
    }

    fn opaque_balancers(&self, _: &NodeView) -> Vec<String> {
        vec![self.name().to_owned()]
    }

    fn meaning(&self, _: &NodeView, journey: &Journey) -> Option<Meaning> {
        journey.ended_in_switch().map(|_| Meaning::PossiblyPolicy)
    }

    fn remedy(&self, _: &Case, _: &NodeView, problem: &Problem) -> Option<Remedy> {
        let Problem::SwitchDrop(hop) = problem else { return None };
        let (port, flow) = (hop.device?, hop.packet.outer());
        let (family, fields) = if flow.source.is_ipv6() { ("6", "ipv6") } else { ("", "nw") };
        let protocol = flow.protocol.keyword();
        let packet = format!(
            "in_port={port},{protocol}{family},{fields}_src={},{fields}_dst={},{protocol}_dst={}",
            flow.source.ip(),
            flow.destination.ip(),
            flow.destination.port()
        );
        let replay = format!(
            "ovs-appctl ofproto/trace \"$(ovs-vsctl port-to-br {})\" {}",
            quote(port),
            quote(&packet)
        );
        let advice = format!(
            "Mend the flows through whatever writes them, such as OVN, Antrea or Weave. `{replay}` names the flow that decides."
        );
        Some(Remedy { detail: format!("the {} datapath", self.name()), ..Remedy::advice(advice) })
    }
}
