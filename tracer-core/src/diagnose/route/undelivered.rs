//! A node lacks the tunnel or the route that its CNI should have given it.

use std::net::IpAddr;

use super::RouteFault;
use crate::{
    case::Case,
    dataplane::{Job, NodeView, RouteSource},
    diagnose::{Blame, Cause, Divergence, Likeness, tunnel::TunnelFault},
    journey::{Ending, Hop, Journey},
    model::{Aim, BGP_PORT, MAIN_TABLE, Route},
    path::expected_routes,
};

pub struct Undelivered<'a> {
    pub node: &'a str,
    /// The node that has the pod.
    pub peer: &'a str,
    pub to: IpAddr,
    pub taken: Option<&'a Route>,
    pub failure: Failure,
    /// A probe of BGP's port that found nothing listening, on the node at fault.
    pub refused: Option<&'a Journey<'a>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    /// The node's agent writes such routes itself.
    Unwritten,
    /// The peer's BGP speaker is down.
    Unannounced,
    Unlearnt,
}

pub fn check<'a>(
    case: &'a Case<'a>,
    journey: &'a Journey<'a>,
    hop: &'a Hop<'a>,
    peer: &'a str,
) -> Option<Divergence<'a>> {
    let node = hop.node;
    let to = hop.packet.flow.destination.ip();
    let taken = journey.lookup(hop, false)?.usable();
    // The main table is asked, since another that took the packet first is not the CNI's doing.
    let has_route = case.network(hop)?.covering(MAIN_TABLE, to).any(|route| !route.is_default());
    let is_stopped = journey.ending() == Ending::Netfilter && journey.end().node == node;
    if has_route
        || hop.packet.tunnel.is_some()
        || is_stopped
        || journey.probe.aim == Aim::Tunnel
        || !case.is_node(node)
    {
        return None;
    }
    if let Some(device) = expected_routes::missing_tunnel(case, node, to) {
        return Some(Divergence::Tunnel(TunnelFault::NoDevice { node, device }));
    }
    let undelivered = Undelivered { node, peer, to, taken, failure: Failure::Unwritten, refused: None };
    match NodeView::of(case.recording, node).route_source(&NodeView::of(case.recording, peer), to)? {
        RouteSource::Bgp => Some(over_bgp(case, &undelivered).unwrap_or(Divergence::Undecided)),
        RouteSource::Agent if expected_routes::to_pod(case, node, to).is_some() => None,
        RouteSource::Agent => Some(Divergence::Route(RouteFault::Undelivered(undelivered))),
    }
}

/// Either node can open the session, so a blocked port is the cause only if it is blocked both ways.
///
/// `None` with neither a sign of a dead speaker nor an open port: the session may be blocked where nothing watched.
fn over_bgp<'a>(case: &'a Case<'a>, undelivered: &Undelivered<'a>) -> Option<Divergence<'a>> {
    let &Undelivered { node, peer, .. } = undelivered;
    let to_peer = bgp_probe(case, node, peer);
    let to_node = bgp_probe(case, peer, node);
    let probes = [to_peer, to_node];
    if probes
        .iter()
        .all(|each| each.is_some_and(|each| each.has_failed() && each.ending() != Ending::NoSocket))
    {
        return Divergence::of_witness(case, to_peer?, Likeness::BgpPort { node, peer });
    }
    let is_peer_down = is_speaker_down(case, peer, to_peer);
    let is_node_down = is_speaker_down(case, node, to_node);
    let is_open = probes.iter().flatten().any(|each| each.outcome.is_success());
    let (failure, probe) = if is_peer_down && !is_node_down {
        (Failure::Unannounced, to_peer)
    } else {
        (Failure::Unlearnt, to_node)
    };
    let refused = probe.filter(|each| each.ending() == Ending::NoSocket);
    (is_open || is_peer_down || is_node_down).then_some(Divergence::Route(RouteFault::Undelivered(
        Undelivered { failure, refused, ..*undelivered },
    )))
}

fn bgp_probe<'a>(case: &'a Case<'a>, from: &str, to: &str) -> Option<&'a Journey<'a>> {
    case.journeys.iter().find(|each| {
        let probe = each.probe;
        probe.aim == Aim::Tunnel
            && probe.to.port() == BGP_PORT
            && probe.source.host == from
            && case.node_of(probe.to.ip()) == Some(to)
    })
}

fn is_speaker_down(case: &Case, node: &str, probe: Option<&Journey>) -> bool {
    probe.is_some_and(|each| each.ending() == Ending::NoSocket)
        || NodeView::of(case.recording, node).agent(Job::Routes).is_some_and(|agent| agent.is_down())
}

impl<'a> Undelivered<'a> {
    pub const fn node_at_fault(&self) -> &'a str {
        if matches!(self.failure, Failure::Unannounced) { self.peer } else { self.node }
    }

    pub fn blame(&self) -> Blame<'a> {
        let is_over_bgp = self.failure != Failure::Unwritten;
        Blame::on(self.node_at_fault(), Cause::CniAgent).key(("route", is_over_bgp)).observed_if(!is_over_bgp)
    }
}
