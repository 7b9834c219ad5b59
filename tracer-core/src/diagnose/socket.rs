//! What a packet met at the end of its way: no socket, a full queue, a dead proxy, or a server that resets or ignores it.

use super::{Blame, Cause, Divergence};
use crate::{
    case::Case,
    journey::{Ending, Hop, HopKind, Journey, Outcome, redirects::Redirect, rules},
    model::{Aim, KernelCheck, Leg, LinkRole, Listener, MeshTunnel, Protocol},
    packets,
    path::proxies::{self, Application},
};

pub const ESTABLISHED_TIMEOUT: &str = "net/netfilter/nf_conntrack_tcp_timeout_established";
/// Linux waits this many seconds before its first keep-alive.
const KEEP_ALIVE: u64 = 7200;

pub enum SocketFault<'a> {
    /// These are the sockets of that namespace, and none takes it.
    NotListening(&'a [Listener]),
    /// A pod's call to its own address passes by the redirect that every other client meets.
    OwnAddress,
    /// The server has stopped calling `accept()`.
    FullQueue { listener: &'a Listener, was_seen: bool },
    /// A pod's firewall redirects connections to a proxy that is not there.
    NoProxy(Redirect<'a>),
    /// A proxy in the pod takes every connection, and the application behind it does not listen.
    NothingBehindProxy(Redirect<'a>),
    /// A backend takes requests and sends nothing back, while others of its Service answer.
    Silent,
    /// A reset in the server's name ended a connection that neither side had begun to close.
    Reset { first: &'a Hop<'a>, sender: ResetSender<'a> },
    /// This hop's node forgot an idle connection and translated it anew, so the server did not know it.
    Forgotten { hop: &'a Hop<'a>, seconds: u64 },
}

#[derive(Clone, Copy)]
pub enum ResetSender<'a> {
    Server,
    Middlebox { servers_node: &'a str },
    Outside,
}

pub fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<SocketFault<'a>> {
    let ending = journey.ending();
    if ending == Ending::NoSocket
        && let Some(redirect) = redirect_without_socket(case, journey)
    {
        return Some(SocketFault::NoProxy(redirect));
    }
    let hop = Some(journey.last_of_request()).filter(|_| journey.arrived())?;
    let listeners = case.recording.listeners(hop.node, hop.netns)?;
    let taking = listeners.iter().filter(|each| each.takes(journey.probe.protocol, journey.destination()));
    match taking.max_by_key(|each| each.queued) {
        Some(listener) => full_queue(case, journey, listener),
        None if journey.outcome != Outcome::Refused
            || !matches!(ending, Ending::NoSocket | Ending::Switch) =>
        {
            None
        }
        None if skips_own_proxy(case, journey) => Some(SocketFault::OwnAddress),
        None => Some(SocketFault::NotListening(listeners)),
    }
}

/// Older kernels report no drop for it, so the queue's length or a kprobe is what tells.
fn full_queue<'a>(
    case: &'a Case<'a>,
    journey: &'a Journey<'a>,
    listener: &'a Listener,
) -> Option<SocketFault<'a>> {
    if journey.probe.protocol != Protocol::Tcp || journey.leg(Leg::Reply).next().is_some() {
        return None;
    }
    let drop_info = journey.drop().map(|(_, drop_info)| drop_info);
    let was_seen = drop_info.is_some_and(|drop_info| drop_info.because(&["TCP_LISTEN_OVERFLOW"]))
        || case.stopped_by(journey) == Some(&KernelCheck::AcceptQueue);
    // The kernel lets a queue grow one past its limit.
    let is_full = listener.queued > listener.queue_limit;
    let has_reason = drop_info.is_some_and(|drop_info| drop_info.reason.is_some());
    (was_seen || (is_full && !has_reason)).then_some(SocketFault::FullQueue { listener, was_seen })
}

fn skips_own_proxy(case: &Case, journey: &Journey) -> bool {
    !journey.probe.source.requested
        && journey.probe.aim == Aim::Endpoint
        && journey.hops.iter().all(|hop| hop.is_beside(&journey.hops[0]))
        && !journey.is_in_host_netns(journey.end())
        && case
            .journeys
            .iter()
            .any(|each| each.probe.to == journey.probe.to && each.outcome.is_success() && !each.is_padded())
}

fn ended_in_pod<'a>(journey: &'a Journey<'a>) -> Option<&'a Hop<'a>> {
    Some(journey.end()).filter(|end| !journey.is_in_host_netns(end) && end.is_plain_request())
}

/// Whether the pod in which it ended shares its proxy with the other pods of its node.
fn has_node_proxy(journey: &Journey) -> bool {
    let (end, setup) = (journey.end(), journey.recording.setup.as_ref());
    let netns = journey.recording.host(end.node).and_then(|host| host.netns(end.netns));
    let pod =
        netns.and_then(|netns| netns.addresses().find_map(|own| setup?.subject.cluster.pod_with(own.addr())));
    pod.is_some_and(|pod| pod.tunnel == Some(MeshTunnel::Ambient))
}

fn redirect_without_socket<'a>(case: &Case, journey: &'a Journey<'a>) -> Option<Redirect<'a>> {
    let end = ended_in_pod(journey)?;
    let redirect = journey.redirect_of_any_protocol().or_else(|| journey.mesh_tunnel(end))?;
    let listeners = case.recording.listeners(redirect.node, redirect.netns)?;
    (!listeners.iter().any(|each| each.takes(journey.probe.protocol, redirect.proxy))).then_some(redirect)
}

/// A TPROXY rule drops what no socket takes.
pub fn tproxy_without_socket<'a>(case: &Case, journey: &'a Journey<'a>) -> Option<Redirect<'a>> {
    let end = ended_in_pod(journey)?;
    let port = rules::prime_suspect(case.recording, end)?.terms()?.tproxy_port()?;
    let called = end.packet.flow.destination;
    Some(Redirect {
        node: end.node,
        netns: end.netns,
        called,
        proxy: (called.ip(), port).into(),
        is_outbound: false,
    })
}

/// For a probe that a proxy has answered.
pub fn check_behind_proxy<'a>(journey: &'a Journey<'a>) -> Option<SocketFault<'a>> {
    let (redirect, application) = proxies::application(journey)?;
    (application == Application::Absent).then_some(SocketFault::NothingBehindProxy(redirect))
}

/// For a real reset: who sent it, and whether a node gave the server cause to.
pub fn check_reset<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Divergence<'a>> {
    if let Some(hop) = translator(journey) {
        let timeout = case.network(hop).and_then(|network| network.setting(ESTABLISHED_TIMEOUT));
        return Some(match timeout {
            Some(seconds) if seconds < KEEP_ALIVE => {
                Divergence::Socket(SocketFault::Forgotten { hop, seconds })
            }
            _ => Divergence::Undecided,
        });
    }
    let first = journey.leg(Leg::Reply).next()?;
    let server = first.packet.flow.source.ip();
    let came_in = first.kind == HopKind::Receive
        && journey.link(first).is_some_and(|link| link.role == LinkRole::Uplink);
    let sender = match case.recording.owner(server) {
        Some(owner) if owner.is(first.node, first.netns) => ResetSender::Server,
        Some(owner) if came_in && owner.name != first.node && case.recording.saw_everything(owner.name) => {
            ResetSender::Middlebox { servers_node: owner.name }
        }
        None if came_in && case.node_of(server).is_none() => ResetSender::Outside,
        _ => return None,
    };
    Some(Divergence::Socket(SocketFault::Reset { first, sender }))
}

/// Where the connection is translated, if the server reset it for want of a socket.
pub fn translator<'a>(journey: &'a Journey<'a>) -> Option<&'a Hop<'a>> {
    let first = &journey.hops[0];
    let is_servers = journey
        .recording
        .owner(first.packet.flow.source.ip())
        .is_some_and(|owner| owner.netns.id == first.netns);
    let has_no_socket = is_servers && packets::lacks_ack(&first.sighting?.capture) == Some(true);
    // No hook shows a reply being translated back for a node's own client.
    let is_for_a_service =
        journey.recording.setup.as_ref().is_some_and(|setup| setup.subject.service.is_some());
    let for_nodes_own = journey.hops.last().filter(|hop| is_for_a_service && journey.is_in_host_netns(hop));
    journey
        .hops
        .iter()
        .rfind(|hop| matches!(hop.kind, HopKind::Translate(..)))
        .or(for_nodes_own)
        .filter(|_| has_no_socket)
}

impl<'a> SocketFault<'a> {
    pub fn blame(&self, journey: &'a Journey<'a>) -> Blame<'a> {
        let node = journey.last_of_request().node;
        let protocol = journey.probe.protocol;
        let to = journey.destination();
        match *self {
            Self::NotListening(listeners) => {
                let has_port = listeners
                    .iter()
                    .any(|each| each.protocol == protocol && each.address.port() == to.port());
                Blame::on(node, Cause::NotListening)
                    .key((protocol, to.port(), has_port))
                    .of_server((protocol, to))
            }
            Self::OwnAddress => Blame::intended(Cause::NotListening).key(journey.probe.to),
            Self::FullQueue { was_seen, .. } => {
                Blame::on(node, Cause::ListenQueueFull).key(to.port()).of_server(to).observed_if(was_seen)
            }
            Self::NoProxy(redirect) if has_node_proxy(journey) => Blame::on(redirect.node, Cause::Sidecar),
            Self::NoProxy(redirect) => Blame::on(redirect.node, Cause::Sidecar)
                .key((redirect.is_outbound, redirect.proxy.port()))
                .of_server((redirect.node, redirect.netns)),
            Self::NothingBehindProxy(Redirect { node, called, .. }) => Blame::on(node, Cause::NotListening)
                .key((protocol, called.port(), false))
                .of_server((protocol, called))
                .inferred(),
            Self::Silent => Blame::on(journey.end().node, Cause::SilentBackend).key(to).of_server(to),
            Self::Reset { first, sender } => {
                let server = first.packet.flow.source;
                let outside_server =
                    Blame::elsewhere(Cause::ConnectionReset).involving([first.node]).located();
                match sender {
                    ResetSender::Server => {
                        Blame::on(first.node, Cause::ConnectionReset).key(server.port()).located()
                    }
                    ResetSender::Middlebox { servers_node } => {
                        outside_server.key("between").involving([servers_node])
                    }
                    ResetSender::Outside => outside_server.key(server),
                }
            }
            Self::Forgotten { hop, .. } => Blame::on(hop.node, Cause::ConntrackExpired).inferred(),
        }
    }
}
