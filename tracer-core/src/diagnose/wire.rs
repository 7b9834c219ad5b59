//! A packet left its host in good order, and was not seen again.

use std::{collections::HashSet, net::IpAddr};

use itertools::Itertools as _;

use super::{Blame, Cause};
use crate::{
    case::{Case, routing},
    journey::{
        Ending, HopKind, Journey, Outcome,
        sizes::{self, Limit},
    },
    model::{Aim, IcmpError, Leg, Link, LinkRole, Network, Probe, Protocol, Route, SourceKind, Style},
    recording::Mode,
};

pub enum WireFault<'a> {
    Asymmetric(Asymmetry<'a>),
    /// It left the cluster with this pod's own address, and the pod's node gets an answer.
    Unmasqueraded(IpAddr),
    BlockedOutside(Block),
    LostBetweenNodes(Loss<'a>),
    /// No port of the address that it was sent to can be reached, and this probe of another address of that node arrived.
    UnreachableAddress(Loss<'a>, &'a Journey<'a>),
    BlackHole(BlackHole<'a>),
    /// Real clients acknowledge what follows a gap of full segments, which is never filled.
    LargeRepliesLost,
}

pub fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<WireFault<'a>> {
    let asymmetric = || asymmetry(case, journey).map(WireFault::Asymmetric);
    let lost = || {
        let loss = between_nodes(case, journey)?;
        Some(match works_at_another_address(case, journey, loss.receiver) {
            Some(experiment) => WireFault::UnreachableAddress(loss, experiment),
            None => WireFault::LostBetweenNodes(loss),
        })
    };
    match journey.ending() {
        Ending::BetweenNodes => asymmetric().or_else(lost),
        Ending::Unknown => lost(),
        Ending::LeftCluster => asymmetric().or_else(|| outside(case, journey)),
        _ => None,
    }
}

pub fn check_large_replies<'a>(journey: &Journey) -> Option<WireFault<'a>> {
    (journey.ending() == Ending::LeftCluster).then_some(WireFault::LargeRepliesLost)
}

/// The same call from the pod's node tells a wrong source from a blocked way.
fn outside<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<WireFault<'a>> {
    let node_gets_through = journey.nodes_own(&case.journeys).is_some_and(|own| own.outcome.is_success());
    match kept_address(journey) {
        Some(pod) if node_gets_through => Some(WireFault::Unmasqueraded(pod)),
        _ => block(case, journey).map(WireFault::BlockedOutside),
    }
}

/// The pod's address, if the packet left with it and nothing at all came back.
pub fn kept_address(journey: &Journey) -> Option<IpAddr> {
    let from = journey.end().packet.flow.source.ip();
    let is_silent = journey.is_unanswered_outside()
        && journey.icmp().is_none()
        && journey.outcome == crate::journey::Outcome::Lost;
    journey.recording.owner(from).filter(|owner| owner.is_pod() && is_silent).map(|_| from)
}

/// A request came in by one card, and its reply left by another.
pub struct Asymmetry<'a> {
    pub arrival: &'a Link,
    pub departure: &'a str,
    pub taken: &'a Route,
    pub network: &'a Network,
}

fn asymmetry<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Asymmetry<'a>> {
    let end = Some(journey.end()).filter(|end| {
        end.packet.leg == Leg::Reply && end.packet.tunnel.is_none() && journey.is_departure(end)
    })?;
    let taken = routing::route_taken(journey, end)?;
    let arrivals = journey.leg(Leg::Request).filter(|hop| hop.is_beside(end) && hop.kind == HopKind::Receive);
    // A bond's members and a VLAN's parent see the packet too, and have no address.
    let arrival = arrivals.filter_map(|hop| journey.link(hop)).rfind(|link| !link.addresses.is_empty())?;
    let departure = taken
        .device
        .as_deref()
        .filter(|&device| device != arrival.name && arrival.role == LinkRole::Uplink)?;
    let left_by_it = journey.leg(Leg::Reply).any(|hop| hop.is_beside(end) && hop.device == Some(departure));
    left_by_it.then_some(Asymmetry { arrival, departure, taken, network: case.network(end)? })
}

/// A router refused the packet, or was the last to be heard from.
pub enum Block {
    Refused(IcmpError),
    /// The routers that answered a rising TTL, in order.
    Silent(Vec<IpAddr>),
}

fn block(case: &Case, journey: &Journey) -> Option<Block> {
    let (end, to) = (journey.end(), journey.destination().ip());
    let route = routing::route_taken(journey, end).filter(|_| journey.is_unanswered_outside())?;
    // Without the list of nodes, a route of its own may lead to another node's pods.
    let may_lead_to_pods = route.gateway.is_some_and(|gateway| {
        journey.is_known(gateway)
            || (case.cluster().nodes.is_empty() && !route.is_default() && !case.has_no_kubernetes())
    });
    if may_lead_to_pods || case.service().is_some_and(|service| service.from_rules) {
        return None;
    }
    if let Some(icmp) = journey.icmp() {
        // That is how a host says that nothing takes datagrams there.
        let is_closed_port =
            icmp.from == to && icmp.is_port_unreachable() && journey.probe.protocol == Protocol::Udp;
        return (!is_closed_port && !icmp.is_too_big() && !journey.is_known(icmp.from))
            .then_some(Block::Refused(icmp));
    }
    let is_alike = |own: &Journey| own.outcome == Outcome::Lost;
    journey.nodes_own(&case.journeys).filter(|own| is_alike(own) && is_alike(journey))?;
    let tries = case
        .journeys
        .iter()
        .filter(|each| matches!(each.probe.style, Style::Ttl(_)) && each.probe.to == journey.destination());
    let by_node = tries.into_group_map_by(|each| each.hops[0].node);
    let tries = by_node.get(end.node).or_else(|| by_node.get(by_node.keys().min()?))?;
    let answers = tries.iter().filter_map(|each| each.icmp().filter(IcmpError::is_time_exceeded));
    let routers = answers.map(|icmp| icmp.from).dedup().collect_vec();
    // If one of these got through, the loss comes and goes.
    (!routers.is_empty() && !tries.iter().any(|each| each.outcome.is_success()))
        .then_some(Block::Silent(routers))
}

impl Block {
    pub fn router(&self) -> IpAddr {
        match self {
            Self::Refused(icmp) => icmp.from,
            Self::Silent(routers) => routers[routers.len() - 1],
        }
    }
}

/// One node sent the packet and the next never saw it, though it was watching and lost no events.
pub struct Loss<'a> {
    pub receiver: &'a str,
    /// What a firewall between the two would go by.
    pub port: u16,
    pub carries_pod_address: bool,
    pub is_outsiders: bool,
}

pub fn between_nodes<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Loss<'a>> {
    let (end, recording) = (journey.end(), case.recording);
    let flow = end.packet.outer();
    // An outside client has no hooks, but its socket did send.
    let is_outsiders = journey.probe.source.kind == SourceKind::Here
        && end.kind == HopKind::Send
        && journey.record.from.is_some();
    let has_left = (journey.is_departure(end) && recording.saw_everything(end.node))
        || (is_outsiders && journey.outcome == Outcome::Lost && !case.may_lack_a_way(journey));
    let receiver = recording
        .owner(flow.destination.ip())
        .filter(|owner| owner.name != end.node && recording.saw_everything(owner.name))?
        .name;
    let is_reply = end.packet.leg == Leg::Reply && end.packet.tunnel.is_none();
    let port = if is_reply { flow.source.port() } else { flow.destination.port() };
    let carries_pod_address = end.packet.tunnel.is_none()
        && [flow.source.ip(), flow.destination.ip()]
            .into_iter()
            .any(|address| recording.owner(address).is_some_and(|owner| owner.is_pod()));
    has_left.then_some(Loss { receiver, port, carries_pod_address, is_outsiders })
}

/// The experiment that reached the receiver at another address, if several ports of this one were tried and none was reached.
fn works_at_another_address<'a>(
    case: &'a Case<'a>,
    journey: &Journey,
    receiver: &str,
) -> Option<&'a Journey<'a>> {
    let sender = journey.end().node;
    let used = journey.end().packet.outer().destination.ip();
    let experiment = case.journeys.iter().find(|each| {
        each.probe.aim == Aim::Comparison
            && each.hops[0].node == sender
            && each.last_of_request().node == receiver
    })?;
    let mut ports = HashSet::new();
    for each in &case.journeys {
        let mut sent_there = each.hops.iter().filter(|hop| hop.packet.outer().destination.ip() == used);
        let Some(departure) = sent_there.find(|hop| hop.node == sender && each.is_departure(hop)) else {
            continue;
        };
        if sent_there.any(|hop| hop.node == receiver) {
            return None;
        }
        ports.insert(departure.packet.outer().destination.port());
    }
    (ports.len() > 1).then_some(experiment)
}

/// Small packets pass and large ones vanish, with no ICMP error to tell the sender.
pub struct BlackHole<'a> {
    /// The largest size that the narrowest path carries.
    pub passes: u32,
    /// The full-size probes of all paths that lose them.
    pub lost: Vec<&'a Journey<'a>>,
}

/// With the full-size probe of the narrowest path.
pub fn black_hole<'a>(case: &'a Case<'a>) -> Option<(&'a Journey<'a>, BlackHole<'a>)> {
    let paths = sizes::paths(&case.journeys);
    let measured = paths.iter().filter_map(|path| match path.limit() {
        Limit::Between { passes, vanishes } => Some((path.full, passes, vanishes)),
        _ => None,
    });
    // A search that was cut short understates what passes.
    let (narrowest, passes, _) = measured.min_by_key(|&(.., vanishes)| vanishes)?;
    let failing = paths.iter().filter(|path| matches!(path.limit(), Limit::Below(_) | Limit::Between { .. }));
    Some((narrowest, BlackHole { passes, lost: failing.map(|path| path.full).collect() }))
}

impl<'a> WireFault<'a> {
    pub fn blame(&self, case: &'a Case<'a>, journey: &'a Journey<'a>) -> Blame<'a> {
        let end = journey.end();
        let Probe { source, to: called, .. } = journey.probe;
        let to = journey.destination();
        match self {
            Self::Asymmetric(way) => {
                Blame::on(end.node, Cause::AsymmetricRoute).key((&way.arrival.name, way.departure))
            }
            Self::Unmasqueraded(_) => Blame::on(end.node, Cause::NoMasquerade).key(to.ip()),
            Self::BlockedOutside(block) => Blame::elsewhere(Cause::BlockedOutside)
                .key((block.router(), to))
                .involving([end.node])
                .observed_if(matches!(block, Block::Refused(_)))
                .located(),
            Self::LostBetweenNodes(loss) => Blame::elsewhere(Cause::LostBetweenNodes)
                .key((!loss.carries_pod_address).then_some((end.packet.outer().protocol, loss.port)))
                .involving([end.node, loss.receiver])
                .observed_if(!loss.is_outsiders)
                .located(),
            Self::UnreachableAddress(loss, _) => {
                Blame::on(loss.receiver, Cause::WrongNodeAddress).key(end.packet.outer().destination.ip())
            }
            Self::BlackHole(hole) => {
                // A check meets one limit on many paths.
                let path = (case.setup.mode != Mode::Check).then_some((source, called));
                Blame::elsewhere(Cause::Mtu)
                    .key((path, hole.passes, journey.size()))
                    .involving([source.host.as_str()])
                    .involving(case.node_of(called.ip()))
            }
            Self::LargeRepliesLost => {
                Blame::elsewhere(Cause::Mtu).key(("replies", to)).involving([end.node]).inferred()
            }
        }
    }
}
