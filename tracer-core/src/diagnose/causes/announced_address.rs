//! A node's CNI tells the other nodes an address at which they cannot reach it, or from which it does not send.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Mechanism};
use crate::{
    case::routing,
    dataplane::{Announced, Meaning, NodeView, Problem},
    journey::{Journey, needs::Need},
    model::LinkRole,
    words::list,
};

pub const RULE: CauseRule = CauseRule::new(Mechanism::AnnouncedAddress, Endings::ANY, |case, journey| {
    Some(detect(case, journey)?.describe(case, journey).into())
})
.needs(&[Need::DroppingRule, Need::Networks]);

struct WrongAddress<'a> {
    node: &'a str,
    cni: &'static str,
    announced: Announced,
    /// The address that its tunnel's packets came from.
    sends_from: Option<IpAddr>,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<WrongAddress<'a>> {
    as_sender(case, journey).or_else(|| as_receiver(case, journey))
}

fn as_sender<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<WrongAddress<'a>> {
    let (view, from) = (NodeView::at_end_of(journey), journey.end().packet.tunnel?.flow.source.ip());
    let node = case
        .recording
        .owner(from)
        .filter(|_| view.meanings(journey).contains(&Meaning::UnknownTunnelSender))?
        .name;
    // The rule that dropped it shows which CNI the sender has.
    let (cni, announced) = NodeView { name: node, ..view }.announced_address(from.is_ipv6())?;
    (announced.address != from).then_some(WrongAddress { node, cni, announced, sends_from: Some(from) })
}

fn as_receiver<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<WrongAddress<'a>> {
    let hop = *routing::routed_at(journey).last()?;
    let node =
        routing::pod_network_node(case, hop.packet.flow.destination.ip()).filter(|&node| node != hop.node)?;
    let used = match hop.packet.tunnel {
        Some(tunnel) => tunnel.flow.destination.ip(),
        None => journey.lookup(hop, false)?.usable()?.gateway?,
    };
    let (cni, announced) = NodeView::of(case.recording, node).announced_address(used.is_ipv6())?;
    let is_wrong = match case.recording.host(node)?.netns.link_with(used) {
        None => !announced.may_be_public,
        Some(link) => {
            case.recording.owners(used).count() > 1
                || (link.role != LinkRole::Uplink && !is_registered(case, node, used))
        }
    };
    let has_arrived = journey.end().node == node;
    (announced.address == used && is_wrong && !has_arrived).then_some(WrongAddress {
        node,
        cni,
        announced,
        sends_from: None,
    })
}

fn is_registered(case: &Case, node: &str, address: IpAddr) -> bool {
    case.cluster().node(node).is_some_and(|node| node.addresses.contains(&address))
}

impl WrongAddress<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let &Self { node, cni, announced: Announced { address, setting, .. }, sends_from } = self;
        let own: Vec<IpNet> =
            case.recording.host(node).into_iter().flat_map(|host| host.netns.addresses()).collect();
        let is_right = |each: &&IpNet| {
            let is_its_alone =
                case.recording.owners(each.addr()).count() == 1 && each.addr().is_ipv6() == address.is_ipv6();
            is_its_alone
                && sends_from.map_or(is_registered(case, node, each.addr()), |from| from == each.addr())
        };
        let right = own.iter().find(is_right).copied();
        let effect = match sends_from {
            Some(from) => format!("Its tunnel's packets come from {from}, so the others drop them"),
            None => "The others send its pods' traffic there, and it does not arrive".to_owned(),
        };
        let view = NodeView { name: node, ..NodeView::at_end_of(journey) };
        Hypothesis::on(
            node,
            Cause::WrongNodeAddress,
            format!("{cni} has taken {address} for the node's address. {effect}."),
        )
        .key((cni, node))
        .evidence([
            format!("the Node's annotation {setting} says {address}, and {node} has {}", list(own)),
            case.describe_end(journey),
        ])
        .remedy(case, view.remedy(case, &Problem::WrongAnnouncedAddress(right)))
    }
}
