//! Why a failure has no cause. Failures with equal reasons are told as one.

use std::{
    hash::Hash,
    net::{IpAddr, SocketAddr},
};

use crate::{
    case::{Case, routing},
    diagnose::{
        Key,
        filter::{firewall, policy},
        socket,
    },
    journey::{HopKind, Journey, Origin, Outcome},
    model::{IcmpError, SocketEnd, Symptom},
    path::reads,
};

#[derive(PartialEq, Eq, Hash)]
pub enum Reason<'a> {
    NotSent {
        node: &'a str,
        error: &'a str,
    },
    StillUnderWay {
        node: &'a str,
    },
    QueryUnanswered {
        server: SocketAddr,
    },
    AnsweredTooLate,
    EventsLost,
    /// The probes have themselves counted against the limit that dropped them.
    RateLimited {
        node: &'a str,
        rule: &'a str,
    },
    /// A policy may have asked for the drop, and this kept it from being checked.
    PolicyUnread {
        node: &'a str,
        why: String,
    },
    /// An outside client hears nothing from a private address.
    PrivateAddress,
    /// With where and how it ended.
    NodesUnread(Key),
    LastSeen {
        node: &'a str,
        device: Option<&'a str>,
        pod: Option<String>,
        /// The TC programs there, by name and id.
        programs: Vec<String>,
        is_reduced: bool,
        response: Option<Response<'a>>,
    },
    Left {
        node: &'a str,
        toward: NextHost<'a>,
        response: Option<Response<'a>>,
    },
    RealTraffic(RealTraffic<'a>),
}

#[derive(PartialEq, Eq, Hash)]
pub enum RealTraffic<'a> {
    Reset {
        server: SocketAddr,
        first_seen_on: &'a str,
    },
    /// The server has no such connection, and this node translates it.
    Forgotten {
        server: SocketAddr,
        translator: &'a str,
    },
    LostIfLarge {
        node: &'a str,
    },
    Unanswered {
        server: SocketAddr,
        end: Key,
    },
    NodesUnread(Key),
    NoRuleMatched(Key),
}

/// What a packet left for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum NextHost<'a> {
    Blind(&'a str),
    Untraced(&'a str),
    BehindWireguard(&'a str),
    NotWatching(&'a str),
    NoNode { to: IpAddr, gateway: Option<IpAddr> },
}

/// What came back to the client.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Response<'a> {
    Icmp { from: IpAddr, kind: u8, code: u8 },
    Refused,
    Error(&'a str),
}

impl<'a> Reason<'a> {
    pub fn of(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Self {
        if let Some(why) = policy::unread(case, journey) {
            return Self::PolicyUnread { node: journey.end().node, why };
        }
        if let Some(limit) = firewall::limit_used_up(case, journey) {
            return Self::RateLimited { node: journey.end().node, rule: &limit.rule };
        }
        if let Origin::Seen(symptom) = journey.origin() {
            return Self::RealTraffic(of_real_traffic(journey, symptom));
        }
        let (end, recording) = (journey.end(), case.recording);
        let node = end.node;
        let is_unwatched = recording.hosts.get(node).is_some_and(|host| host.attachments.is_empty());
        match journey.socket_end() {
            Some(SocketEnd::NotSent(error)) => Self::NotSent { node, error },
            None => Self::StillUnderWay { node },
            _ if journey.outcome == Outcome::Unanswered => {
                Self::QueryUnanswered { server: journey.destination() }
            }
            _ if journey.is_answered_too_late() => Self::AnsweredTooLate,
            _ if recording.lost_events() > 0 => Self::EventsLost,
            _ if journey.outcome == Outcome::Lost && case.may_lack_a_way(journey) => Self::PrivateAddress,
            _ if !reads::are_read(journey) => Self::NodesUnread(end_of(journey)),
            _ if journey.leaves_host(end) || (is_unwatched && end.kind == HopKind::Send) => {
                Self::Left { node, toward: next_host(case, journey), response: response(journey) }
            }
            _ => Self::LastSeen {
                node,
                device: end.device,
                pod: case.pod_at(node, end.netns),
                programs: case.programs_at(end).iter().map(ToString::to_string).collect(),
                is_reduced: recording.is_reduced(node),
                response: response(journey),
            },
        }
    }
}

fn of_real_traffic<'a>(journey: &'a Journey<'a>, symptom: Symptom) -> RealTraffic<'a> {
    let (server, end) = (journey.probe.to, end_of(journey));
    match symptom {
        Symptom::Reset if let Some(hop) = socket::translator(journey) => {
            RealTraffic::Forgotten { server, translator: hop.node }
        }
        Symptom::Reset => RealTraffic::Reset { server, first_seen_on: journey.hops[0].node },
        Symptom::LostIfLarge => RealTraffic::LostIfLarge { node: journey.end().node },
        Symptom::Unanswered => RealTraffic::Unanswered { server, end },
        _ if !reads::are_read(journey) => RealTraffic::NodesUnread(end),
        Symptom::Dropped | Symptom::Ignored | Symptom::Lost | Symptom::Strayed => {
            RealTraffic::NoRuleMatched(end)
        }
    }
}

/// The same for packets of one flow that end at one place, in one way.
fn end_of(journey: &Journey) -> Key {
    let end = journey.end();
    let place = (end.node, end.netns, end.device);
    match (end.kind, journey.socket_end()) {
        (HopKind::Send, Some(SocketEnd::Failed(error))) => Key::of((place, journey.probe.to, error)),
        (kind, _) => {
            let drop_info = journey.drop().map(|(_, drop_info)| drop_info);
            Key::of((place, end.packet.outer(), kind == HopKind::Transmit, drop_info))
        }
    }
}

fn response<'a>(journey: &Journey<'a>) -> Option<Response<'a>> {
    match (journey.icmp(), journey.socket_end()) {
        (Some(IcmpError { from, kind, code, .. }), _) => Some(Response::Icmp { from, kind, code }),
        (None, Some(SocketEnd::Refused)) => Some(Response::Refused),
        (None, Some(SocketEnd::Failed(error))) => Some(Response::Error(error)),
        _ => None,
    }
}

fn next_host<'a>(case: &Case<'a>, journey: &Journey) -> NextHost<'a> {
    let (end, recording) = (journey.end(), case.recording);
    let to = end.packet.outer().destination.ip();
    let gateway = routing::next_hop(journey, end).map(|(next, _)| next).filter(|&next| next != to);
    match case.node_of(to).or_else(|| case.node_of(gateway?)).filter(|&next| next != end.node) {
        Some(next) if recording.hosts.get(next).is_some_and(|host| host.blind.is_some()) => {
            NextHost::Blind(next)
        }
        Some(next) if recording.host(next).is_none() => NextHost::Untraced(next),
        Some(next) if journey.enters_wireguard(end) && recording.saw_everything(next) => {
            NextHost::BehindWireguard(next)
        }
        Some(next) => NextHost::NotWatching(next),
        None => NextHost::NoNode { to, gateway },
    }
}
