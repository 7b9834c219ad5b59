//! Open vSwitch, under OVN, Antrea or Weave. The node's own tools replay a packet that did not come out.

pub mod replay;

use super::{DataPlane, Meaning, NodeView, Problem, Remedy};
use crate::{
    case::Case,
    journey::Journey,
    model::{Fact, Query, SwitchEntrance, SwitchPacket, SwitchVerdict},
    words::quote,
};

pub(super) struct OpenVswitch;

impl DataPlane for OpenVswitch {
    fn name(&self) -> &'static str {
        "Open vSwitch"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        node.host().is_some_and(|host| host.netns.links.iter().any(|link| link.switch_port.is_some()))
    }

    fn queries<'a>(&self, node: &NodeView<'a>, journey: &Journey<'a>) -> Vec<(&'a str, Query)> {
        let sender = replay::sender(journey).map(Query::Network);
        let queries = sender.into_iter().chain(replay::packet(journey).map(Query::SwitchReplay));
        queries.filter(|_| journey.end().node == node.name).map(|query| (node.name, query)).collect()
    }

    fn opaque_balancers(&self, _: &NodeView) -> Vec<String> {
        vec![self.name().to_owned()]
    }

    fn meaning(&self, _: &NodeView, journey: &Journey) -> Option<Meaning> {
        journey.ended_in_switch().map(|_| Meaning::PossiblyPolicy)
    }

    fn evidence(&self, node: &NodeView, journey: &Journey) -> Vec<String> {
        let line = match answer(node, journey) {
            Some(Fact::SwitchVerdict(Some(found))) => format!(
                "replayed on {}, it is dropped by this flow of {}: {}",
                node.name, found.bridge, found.flow
            ),
            Some(Fact::Unknown(why)) => format!("it could not be replayed on {}: {why}", node.name),
            _ => return Vec::new(),
        };
        vec![line]
    }

    fn remedy(&self, _: &Case, _: &NodeView, problem: &Problem) -> Option<Remedy> {
        let Problem::SwitchDrop(journey) = problem else { return None };
        let replay = replay::packet(journey).and_then(|packet| match &packet.entrance {
            SwitchEntrance::Port { name, .. } => Some((quote(name), quote(&replay::argument(name, &packet)))),
            SwitchEntrance::Tunnel { .. } => None,
        });
        let how = replay.map_or(
            "`ovs-appctl dpctl/dump-flows` shows what the switch does with it.".to_owned(),
            |(port, packet)| {
                format!(
                    "`ovs-appctl ofproto/trace \"$(ovs-vsctl port-to-br {port})\" {packet}` shows each flow \
                     that it meets."
                )
            },
        );
        let advice =
            format!("Correct the flows through whatever writes them, such as OVN, Antrea or Weave. {how}");
        Some(Remedy { detail: format!("the {} datapath", self.name()), ..Remedy::advice(advice) })
    }
}

fn answer<'a>(node: &NodeView<'a>, journey: &Journey) -> Option<&'a Fact> {
    let packet: SwitchPacket = replay::packet(journey)?;
    node.recording.fact(node.name, &Query::SwitchReplay(packet))
}

pub(super) fn verdict<'a>(node: &NodeView<'a>, journey: &Journey) -> Option<&'a SwitchVerdict> {
    if let Fact::SwitchVerdict(verdict) = answer(node, journey)? { verdict.as_deref() } else { None }
}
