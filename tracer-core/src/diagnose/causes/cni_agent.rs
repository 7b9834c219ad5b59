//! A node lacks the tunnel or the route that its CNI should have given it, and no other node's routes show how to
//! put that back by hand.

use std::net::IpAddr;

use super::{Case, Cause, CauseRule, Endings, Explanation, Hypothesis, Of};
use crate::{
    case::routing,
    dataplane::{Job, Meaning, NodeView, RouteSource},
    journey::{Ending, Hop, Journey, needs::Need},
    model::{Aim, BGP_PORT, Route},
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::CniAgent), Endings::ANY, |case, journey| {
    Some(detect(case, journey)?.describe(case, journey).map_or(Explanation::Undecided, Explanation::from))
})
.needs(&[Need::Networks]);

/// `what` continues a sentence that begins with the agent's name.
pub fn blame(case: &Case, node: &NodeView, job: Job, what: &str) -> Hypothesis {
    let agent = node.agent(job);
    let name = agent.as_ref().map_or("the CNI's agent", |agent| agent.name);
    let hypothesis = Hypothesis::on(node.name, Cause::CniAgent, format!("{name} {what}"));
    match agent {
        Some(agent) => hypothesis.remedy(case, agent.restart(case)),
        None => hypothesis.advice("Read the log of the CNI's agent there, and restart it."),
    }
}

enum Lack<'a> {
    Tunnel {
        node: &'a str,
        device: &'a str,
    },
    Route {
        node: &'a str,
        peer: &'a str,
        to: IpAddr,
        taken: Option<&'a Route>,
        source: RouteSource,
    },
    /// The node does not know another's address as a node's.
    Peer {
        node: &'a str,
        peer: &'a str,
    },
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Lack<'a>> {
    if journey.probe.aim == Aim::Tunnel {
        return None;
    }
    let stays = routing::routed_at(journey);
    let on_the_way = stays.iter().enumerate().find_map(|(index, hop)| {
        let peer = routing::pod_network_node(case, hop.packet.flow.destination.ip())?;
        let got_there = stays[index..].iter().any(|later| later.node == peer);
        route(case, journey, hop, peer).filter(|_| !got_there && case.is_node(hop.node))
    });
    on_the_way.or_else(|| at_far_end(case, journey))
}

fn route<'a>(case: &Case<'a>, journey: &Journey<'a>, hop: &Hop<'a>, peer: &'a str) -> Option<Lack<'a>> {
    let (node, to) = (hop.node, hop.packet.flow.destination.ip());
    let taken = journey.lookup(hop, false)?.usable();
    // The main table is asked, since another that took the packet first is not the CNI's doing.
    let has_route =
        case.network(hop)?.covering(crate::model::MAIN_TABLE, to).any(|route| !route.is_default());
    let is_stopped = journey.ending() == Ending::Netfilter && journey.end().node == node;
    if has_route || hop.packet.tunnel.is_some() || is_stopped {
        return None;
    }
    if let Some(device) = routing::missing_tunnel(case, node, to) {
        return Some(Lack::Tunnel { node, device });
    }
    let [own, other] = [node, peer].map(|name| NodeView::of(case.recording, name));
    let source = own.route_source(&other, to)?;
    (source == RouteSource::Bgp || routing::expected_route(case, node, to).is_none()).then_some(Lack::Route {
        node,
        peer,
        to,
        taken,
        source,
    })
}

fn at_far_end<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Lack<'a>> {
    let (end, view) = (journey.end(), NodeView::at_end_of(journey));
    let tunnel =
        end.packet.tunnel.filter(|tunnel| case.node_of(tunnel.flow.destination.ip()) == Some(end.node))?;
    let sender = case.recording.owner(tunnel.flow.source.ip())?;
    if view.meanings(journey).contains(&Meaning::UnknownTunnelSender) {
        let (_, announced) =
            NodeView::of(case.recording, sender.name).announced_address(tunnel.flow.source.is_ipv6())?;
        return (announced.address == tunnel.flow.source.ip())
            .then_some(Lack::Peer { node: end.node, peer: sender.name });
    }
    let device = &sender.netns.links.iter().find(|link| link.unwraps(&tunnel))?.name;
    let has_any = view
        .host()?
        .netns
        .links
        .iter()
        .any(|link| link.encapsulation == Some(tunnel.kind) || link.name == *device);
    (!has_any && journey.ending() != Ending::Netfilter).then_some(Lack::Tunnel { node: end.node, device })
}

impl Lack<'_> {
    fn describe<'a>(&self, case: &Case<'a>, journey: &Journey<'a>) -> Option<Hypothesis> {
        let on =
            |node: &str, what: String| blame(case, &NodeView::of(case.recording, node), Job::Routes, &what);
        let hypothesis = match *self {
            Self::Tunnel { node, device } => on(
                node,
                format!(
                    "has not made the tunnel device {device}, which the other nodes use for the pods' \
                     traffic."
                ),
            )
            .key("tunnel"),
            Self::Peer { node, peer } => on(
                node,
                format!("is out of date: it does not know {peer} as a node, and drops its tunnel's packets."),
            )
            .key("peer"),
            Self::Route { node, peer, to, taken, source } => {
                let instead =
                    taken.map_or(String::new(), |route| format!(", and sends its packets by `{route}`"));
                let seen =
                    format!("{node} has no route to {to}{}, which is on {peer}{instead}", case.whose(to));
                match source {
                    RouteSource::Agent => {
                        on(node, format!("has not written the route to the pods on {peer}.")).key("route")
                    }
                    RouteSource::Bgp => undelivered(case, node, peer)?,
                }
                .evidence([seen])
            }
        };
        Some(hypothesis.evidence([case.describe_end(journey)]))
    }
}

/// Either node can open the session, so a blocked port is the cause only if it is blocked both ways.
fn undelivered(case: &Case, node: &str, peer: &str) -> Option<Hypothesis> {
    let probe = |from: &str, to: &str| {
        case.journeys.iter().find(|each| {
            let probe = each.probe;
            (&probe.aim, probe.to.port(), probe.source.host.as_str()) == (&Aim::Tunnel, BGP_PORT, from)
                && case.node_of(probe.to.ip()) == Some(to)
        })
    };
    let (there, back) = (probe(node, peer), probe(peer, node));
    let is_blocked = |each: Option<&Journey>| {
        each.is_some_and(|each| each.has_failed() && each.ending() != Ending::NoSocket)
    };
    if is_blocked(there) && is_blocked(back) {
        let mut blocked = super::explain(case, there?)?.fault()?;
        blocked.what += " That port is BGP's, so the nodes have not learned the routes to each other's pods.";
        let role = format!(
            "port {BGP_PORT} is BGP's, by which {node} should learn the routes to the pods on {peer}"
        );
        return Some(blocked.evidence([role]).inferred());
    }
    let is_down = |name: &str, toward: Option<&Journey>| {
        toward.is_some_and(|each| each.ending() == Ending::NoSocket)
            || NodeView::of(case.recording, name).agent(Job::Routes).is_some_and(|agent| agent.is_down())
    };
    let on = |name: &str, what: String| blame(case, &NodeView::of(case.recording, name), Job::Routes, &what);
    let (at_fault, hypothesis) = if is_down(peer, there) && !is_down(node, back) {
        (there, on(peer, format!("does not announce its pods' routes over BGP, so {node} has none.")))
    } else {
        (back, on(node, format!("has not got the route to the pods on {peer} over BGP.")))
    };
    let refusal = at_fault
        .filter(|each| each.ending() == Ending::NoSocket)
        .map(|each| format!("nothing listens on {}, BGP's port", each.probe.to));
    // With neither a sign of a dead agent nor an open port, the session may be blocked where nothing watched.
    let is_open = [there, back].into_iter().flatten().any(|each| each.outcome.is_success());
    (is_open || is_down(peer, there) || is_down(node, back))
        .then(|| hypothesis.key("bgp").evidence(refusal).inferred())
}
