//! A journey as a list of decisions, in the order in which they are questioned.

use itertools::Itertools as _;

use crate::{
    case::routing,
    journey::{Hop, HopKind, Journey},
    model::Leg,
};

/// What is decided about a packet. Within one network namespace, this is their order.
///
/// A firewall's or a socket's verdict comes before the routes, since the kernel has said what it did there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Whether the called address is the server's, and the server's alone.
    Destination,
    /// Whether the nodes on its way have their own addresses.
    Address,
    /// Which backend a Service's address is translated to.
    Translate,
    /// Whether a firewall, a policy or a program lets it pass.
    Filter,
    /// Whether a socket takes it.
    Socket,
    /// Whether the devices hand it on.
    Device,
    /// Which route it takes.
    Route,
    /// Whether the routes let it pass at all.
    Forward,
    /// Which node a tunnel sends it to.
    Tunnel,
    /// Which MAC its frame is sent to.
    Neighbour,
    /// Whether it gets to the next host.
    Wire,
}

#[derive(Clone, Copy)]
pub struct Decision<'a> {
    pub stage: Stage,
    /// The hop that shows the packet as it was then.
    pub hop: &'a Hop<'a>,
}

/// The stages that a packet has passed once it is seen again, and so can have failed only where it ended.
const AT_THE_END: [Stage; 6] =
    [Stage::Filter, Stage::Socket, Stage::Device, Stage::Forward, Stage::Neighbour, Stage::Wire];

/// The decisions that can have made this journey fail, in path order.
///
/// If a reply failed, its request has arrived, and only that request's destination and translation are in question.
pub fn decisions<'a>(journey: &'a Journey<'a>) -> Vec<Decision<'a>> {
    let first = &journey.hops[0];
    let on_first_node = journey.leg(Leg::Request).find(|hop| journey.is_in_host_netns(hop));
    let sending_pod = journey.failing_leg().next().filter(|hop| !journey.is_in_host_netns(hop));
    let routed = routing::routed_at(journey);
    let sent = journey.failing_leg().filter(|hop| hop.kind == HopKind::Transmit);

    let mut decisions = vec![
        Decision { stage: Stage::Destination, hop: first },
        Decision { stage: Stage::Address, hop: first },
        Decision { stage: Stage::Translate, hop: on_first_node.unwrap_or(first) },
    ];
    decisions.extend(sending_pod.iter().chain(&routed).map(|hop| Decision { stage: Stage::Route, hop }));
    decisions.extend(routed.iter().map(|hop| Decision { stage: Stage::Tunnel, hop }));
    decisions.extend(
        sent.filter(|hop| !std::ptr::eq(*hop, journey.end()))
            .map(|hop| Decision { stage: Stage::Neighbour, hop }),
    );
    decisions.extend(AT_THE_END.map(|stage| Decision { stage, hop: journey.end() }));
    decisions.sort_by_cached_key(|decision| (namespaces_before(journey, decision.hop), decision.stage));
    decisions
}

/// How often the packet had moved to another namespace, or turned from request to reply, before this hop.
fn namespaces_before(journey: &Journey, hop: &Hop) -> usize {
    let earlier = journey.hops.iter().take_while_inclusive(|each| !std::ptr::eq(*each, hop));
    earlier.map(|each| (each.node, each.netns, each.packet.leg)).dedup().count() - 1
}
