//! Joins the sightings of one probe, from all nodes, into the list of its hops.
//!
//! Nodes' clocks are never compared. Sightings are ordered by time within a node, and nodes by what
//! left one and reached the next. Translations and tunnels are read off the headers before and
//! after, so they show with or without kprobes.

mod copies;
mod data_paths;
mod ending;
mod hops;
pub(crate) mod losses;
pub mod measurement;
pub(crate) mod needs;
mod order;
pub(crate) mod real_connections;
pub(crate) mod redirects;
mod retries;
mod rewrites;
pub(crate) mod routes;
pub mod rules;
pub mod sizes;
#[cfg(test)]
mod tests;
pub mod timing;
mod unseen;
mod wait_timeout;

use std::{collections::HashSet, net::SocketAddr, time::Duration};

pub use self::ending::{Ending, Recipient};
pub use self::{
    copies::never_fatal,
    hops::{Hop, HopKind, Translation, netfilter_hook},
};
use crate::{
    dns::exchange::Reply,
    model::{
        Aim, DropInfo, IcmpError, KernelCheck, Leg, Link, LinkRole, Netns, NetnsId, Probe, ProbeId, Question,
        SocketEnd, Style, Symptom,
    },
    recording::{Observation, ProbeRecord, Recording},
};

/// TCP sends a SYN again after a second.
pub const BEFORE_RESENDING_NS: u64 = 900_000_000;

pub struct Journey<'a> {
    pub recording: &'a Recording,
    pub record: &'a ProbeRecord,
    /// For a real packet, only its ends and its aim mean anything: see [`Self::origin`].
    pub probe: &'a Probe,
    /// The request's, then the reply's, then any ICMP error's. Never empty.
    pub hops: Vec<Hop<'a>>,
    pub outcome: Outcome,
}

/// Whose packet a journey is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// A probe of ours.
    Sent,
    /// A real packet, with the reason that it was kept.
    Seen(Symptom),
}

impl Origin {
    const fn of(record: &ProbeRecord) -> Self {
        if let Style::Observed(symptom) = record.probe.style { Self::Seen(symptom) } else { Self::Sent }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Outcome {
    Ok,
    /// A datagram got to its socket, and no more is asked of it.
    Reached,
    /// A DNS query got to its socket, and no answer came out.
    Unanswered,
    Refused,
    Dropped,
    /// The socket got an error, and no drop was seen.
    Failed,
    Lost,
    NotSent,
}

impl Outcome {
    pub const fn is_success(self) -> bool {
        matches!(self, Self::Ok | Self::Reached)
    }

    pub const fn word(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Reached => "reached",
            Self::Unanswered => "unanswered",
            Self::Refused => "refused",
            Self::Dropped => "dropped",
            Self::Failed => "failed",
            Self::Lost => "lost",
            Self::NotSent => "not-sent",
        }
    }
}

/// The journey of every probe that no later one replaces, and of every real packet, by id. Repeats are
/// in [`measurement`], and controls only serve the planner.
pub fn all(recording: &Recording) -> Vec<Journey<'_>> {
    let successors = recording.probes.values().filter(|record| record.probe.retried().is_none());
    let replaced: HashSet<ProbeId> = successors.filter_map(|record| record.probe.replaces).collect();
    let current = recording.probes.values().filter(|record| {
        record.probe.aim != Aim::Control
            && !replaced.contains(&record.probe.id)
            && !recording.repeats.is_repeat(record.probe.id)
    });
    // An agent that stopped with a probe out has not tested that path.
    let is_tested = |journey: &Journey| {
        let source = recording.hosts.get(&journey.probe.source.host);
        journey.socket_end().is_some()
            || journey.drop().is_some()
            || source.is_none_or(|host| host.blind.is_none())
    };
    let mut sent = current.map(|record| Journey::of(recording, record)).filter(is_tested).collect();
    retries::keep_most_telling(&mut sent);
    let seen = recording.observations().map(|observation| Journey::seen(recording, observation));
    itertools::Itertools::merge_by(sent.into_iter(), seen, |one, other| one.probe.id <= other.probe.id)
        .collect()
}

impl<'a> Journey<'a> {
    pub fn of(recording: &'a Recording, record: &'a ProbeRecord) -> Self {
        let mut legs =
            [Leg::Request, Leg::Reply, Leg::Error].map(|leg| order::visits(recording, record, leg));
        copies::discard_harmless_frees(record, &mut legs);
        let hops = match Origin::of(record) {
            Origin::Sent => hops::of_probe(record, &legs),
            Origin::Seen(_) => hops::of_real_packet(record, &legs),
        };
        let mut journey = Self { recording, record, probe: &record.probe, hops, outcome: Outcome::Lost };
        journey.add_unseen();
        journey.outcome = journey.find_outcome();
        if let Some(index) = journey.redrawn_at() {
            journey.hops.truncate(index);
            journey.outcome = Outcome::Lost;
        }
        journey
    }

    pub fn seen(recording: &'a Recording, observation: &'a Observation) -> Self {
        Self::of(recording, observation.record())
    }

    /// Where a SYN that was sent again drew another backend. The first vanished on the node, and its fate is the probe's.
    fn redrawn_at(&self) -> Option<usize> {
        let first = self.dnat().filter(|_| {
            self.origin() == Origin::Sent && self.outcome == Outcome::Ok && self.drop().is_none()
        })?;
        let is_redraw = |hop: &Hop| {
            matches!(hop.kind, HopKind::Translate(Translation::Dnat, before) if before == first.packet.flow)
                && hop.is_beside(first)
                && hop.at_ns.saturating_sub(first.at_ns) > BEFORE_RESENDING_NS
        };
        self.hops.iter().position(is_redraw).filter(|_| self.recording.saw_everything(first.node))
    }

    fn find_outcome(&self) -> Outcome {
        let replied = self.leg(Leg::Reply).next().is_some();
        let delivered = self.leg(Leg::Request).any(|hop| hop.kind == HopKind::Deliver);
        match (self.socket_end(), self.drop(), self.probe.style) {
            (Some(SocketEnd::NotSent(_)), ..) => Outcome::NotSent,
            (Some(SocketEnd::Answered { .. }), ..) => Outcome::Ok,
            // All that a padded probe asks is whether its size gets there.
            (.., Style::Padded(_)) if replied || (self.arrived() && !self.dropped_by_netfilter()) => {
                Outcome::Ok
            }
            // A client's own firewall has no reason to take a new connection.
            _ if self.probe.aim == Aim::WayBack && self.arrived() => Outcome::Ok,
            (.., Style::RawSyn)
                if self.leg(Leg::Reply).any(|hop| hop.packet.reset) && self.drop().is_none() =>
            {
                Outcome::Refused
            }
            (.., Style::RawSyn)
                if self.leg(Leg::Reply).any(|hop| !hop.packet.reset && hop.is_beside(&self.hops[0])) =>
            {
                Outcome::Ok
            }
            (Some(SocketEnd::Refused), None, _) if self.probe.aim == Aim::Pair && self.got_to_its_node() => {
                Outcome::Ok
            }
            // The far end's own firewall is no part of the way between two nodes.
            (_, Some((hop, _)), _)
                if self.probe.aim == Aim::Pair && self.arrived() && hop.is_plain_request() =>
            {
                Outcome::Reached
            }
            // WireGuard discards what it cannot read.
            (.., Style::Datagram)
                if self.probe.aim == Aim::Tunnel && self.arrived() && !self.dropped_by_netfilter() =>
            {
                Outcome::Reached
            }
            (_, Some((hop, drop_info)), _) if drop_info.for_want_of_a_socket() && hop.is_plain_request() => {
                Outcome::Refused
            }
            (_, Some(_), _) => Outcome::Dropped,
            (Some(SocketEnd::Refused), ..) => Outcome::Refused,
            (Some(SocketEnd::Failed(_)), ..) => Outcome::Failed,
            (.., Style::Datagram) if !replied && (delivered || self.must_have_been_delivered()) => {
                Outcome::Reached
            }
            (.., Style::DnsQuery) if !replied && delivered => Outcome::Unanswered,
            _ => Outcome::Lost,
        }
    }

    /// A reduced trace may not see into the pod.
    fn got_to_its_node(&self) -> bool {
        self.recording
            .owner(self.destination().ip())
            .is_some_and(|owner| owner.name == self.last_of_request().node)
    }

    /// Where no hook shows delivery: it got to its namespace, and a drop would have been seen.
    fn must_have_been_delivered(&self) -> bool {
        let host = self.recording.hosts.get(self.end().node);
        self.arrived() && host.is_some_and(|host| host.saw_everything() && !host.sees_udp_delivery())
    }

    pub const fn origin(&self) -> Origin {
        Origin::of(self.record)
    }

    /// `None` for a probe that asks no real name. A retry that failed stands for its original's question.
    pub(crate) fn question(&self) -> Option<&'a Question> {
        let original = self.probe.retried().filter(|_| self.has_failed());
        self.recording.dns.questions.get(&original.unwrap_or(self.probe.id))
    }

    /// Whether its socket closed before TCP would have sent again.
    pub(crate) fn ended_at_once(&self) -> bool {
        let closed = self.record.closed.as_ref();
        closed.is_some_and(|(_, at_ns)| at_ns.saturating_sub(self.record.sent_ns) < BEFORE_RESENDING_NS)
    }

    pub(crate) fn dns_reply(&self) -> Option<Reply<'a>> {
        self.recording.dns.answers.get(&self.probe.id).map(Reply::Answer)
    }

    pub fn socket_end(&self) -> Option<&'a SocketEnd> {
        self.record.closed.as_ref().map(|(end, _)| end)
    }

    pub fn leg(&self, leg: Leg) -> impl DoubleEndedIterator<Item = &Hop<'a>> {
        self.hops.iter().filter(move |hop| hop.packet.leg == leg)
    }

    pub fn drop(&self) -> Option<(&Hop<'a>, &'a DropInfo)> {
        self.hops.iter().find_map(|hop| {
            if let HopKind::Drop(drop_info) = hop.kind { Some((hop, drop_info)) } else { None }
        })
    }

    pub(crate) fn stopped_by(&self) -> Option<&'a KernelCheck> {
        let is_its_end = |check: &&KernelCheck| match check {
            KernelCheck::AcceptQueue => self.leg(Leg::Reply).next().is_none(),
            _ => self.dropped_by_netfilter(),
        };
        self.hops.iter().rev().filter_map(|hop| hop.sighting?.stopped_by.as_deref()).find(is_its_end)
    }

    pub fn dropped_by_netfilter(&self) -> bool {
        self.drop().is_some_and(|(_, drop_info)| drop_info.by_netfilter())
    }

    /// The right reply came for a probe's socket that had given up, for a reason that lies elsewhere.
    pub fn is_answered_too_late(&self) -> bool {
        let (first, is_ours) = (&self.hops[0], self.origin() == Origin::Sent);
        self.drop().is_some_and(|(hop, drop_info)| {
            let (sent, got) = (first.packet.flow, hop.packet.flow);
            let is_the_reply = (got.source, got.destination) == (sent.destination, sent.source);
            is_ours && drop_info.for_want_of_a_socket() && hop.is_beside(first) && is_the_reply
        }) || self.is_answered_after_closing()
    }

    /// The server took as long as the probe waited, so the nodes on the way back may have reported before the reply came.
    fn is_answered_after_closing(&self) -> bool {
        let last = self.last_of_request();
        let reply = self.leg(Leg::Reply).next().filter(|reply| reply.is_beside(last));
        let is_open = self.has_failed() && self.drop().is_none() && self.origin() == Origin::Sent;
        reply.zip(self.record.closed.as_ref()).filter(|_| is_open).is_some_and(|(reply, (_, closed_ns))| {
            let waited = closed_ns.saturating_sub(self.record.sent_ns);
            self.end().node != self.probe.source.host
                && reply.at_ns.saturating_sub(last.at_ns) >= waited / 10 * 9
        })
    }

    pub fn last_of_request(&self) -> &Hop<'a> {
        self.leg(Leg::Request).next_back().unwrap_or(&self.hops[0])
    }

    /// Where it died, or was last seen. A reset is the request's failure, not the reply's.
    pub fn end(&self) -> &Hop<'a> {
        let reply =
            self.leg(Leg::Reply).next_back().filter(|hop| !hop.packet.reset || self.probe.aim == Aim::Pair);
        self.drop().map(|(hop, _)| hop).or(reply).unwrap_or_else(|| self.last_of_request())
    }

    /// The hops of the leg that [`Self::end`] is on.
    pub fn failing_leg(&self) -> impl DoubleEndedIterator<Item = &Hop<'a>> {
        self.leg(self.end().packet.leg)
    }

    /// Where the request was going, after all translation.
    pub fn destination(&self) -> SocketAddr {
        self.last_of_request().packet.flow.destination
    }

    /// The request's, after all translation.
    pub(crate) fn last_source_port(&self) -> u16 {
        self.last_of_request().packet.flow.source.port()
    }

    /// Whether the request got to the namespace that has its destination address.
    pub fn arrived(&self) -> bool {
        let (last, to) = (self.last_of_request(), self.destination().ip());
        // A TC program can put a packet straight into a pod, past the tracepoint.
        let came_in = !last.is_beside(&self.hops[0])
            || (self.origin() != Origin::Sent && last.packet.leg == Leg::Request)
            || self.leg(Leg::Request).any(|hop| hop.kind == HopKind::Receive && hop.is_beside(last));
        let netns = self.recording.host(last.node).and_then(|host| host.netns(last.netns));
        came_in
            && last.packet.tunnel.is_none()
            && (to.is_loopback() || netns.is_some_and(|netns| netns.has(to)))
    }

    /// Where a DNS query was answered in its server's name, by a proxy on a node before that server.
    pub(crate) fn answered_on_the_way(&self) -> Option<&Hop<'a>> {
        let (last, server) = (self.last_of_request(), self.recording.owner(self.destination().ip())?);
        let is_before_server = !server.is(last.node, last.netns) && self.is_in_host_netns(last);
        (is_before_server && last.kind == HopKind::Deliver && self.dns_reply().is_some()).then_some(last)
    }

    /// Whether it ended in a namespace that it was only passing through.
    pub(crate) fn ended_in_transit(&self) -> bool {
        let end = self.end();
        let netns = self.recording.host(end.node).and_then(|host| host.netns(end.netns));
        self.failing_leg().any(|hop| hop.kind == HopKind::Receive && hop.is_beside(end))
            && end.packet.tunnel.is_none()
            && !netns.is_some_and(|netns| netns.has(end.packet.flow.destination.ip()))
    }

    /// Whether it ended in the namespace that made the packet, or its tunnel's outer one.
    pub(crate) fn ended_in_output(&self) -> bool {
        let end = self.end();
        let netns = self.recording.host(end.node).and_then(|host| host.netns(end.netns));
        let is_own = |address: SocketAddr| netns.is_some_and(|netns| netns.has(address.ip()));
        !self.ended_in_transit()
            && is_own(end.packet.outer().source)
            && !is_own(end.packet.outer().destination)
    }

    /// The translation of the probed address by a node, as opposed to one inside a pod.
    pub fn dnat(&self) -> Option<&Hop<'a>> {
        self.hops.iter().find(|hop| {
            matches!(hop.kind, HopKind::Translate(Translation::Dnat, before) if before.destination == self.probe.to)
                && self.is_in_host_netns(hop)
        })
    }

    /// The one after it, where that leads on from the Service's own ClusterIP, as OVN's NodePorts do.
    pub(crate) fn last_dnat(&self) -> Option<&Hop<'a>> {
        let first = self.dnat()?;
        let between = first.packet.flow.destination;
        let service = self.recording.setup.as_ref().and_then(|setup| setup.subject.service.as_ref());
        let leads_on = |hop: &&Hop| {
            matches!(hop.kind, HopKind::Translate(Translation::Dnat, before) if before.destination == between)
                && service.is_some_and(|service| service.has_address(between.ip()))
        };
        self.hops.iter().find(leads_on).or(Some(first))
    }

    pub fn is_in_host_netns(&self, hop: &Hop) -> bool {
        self.recording.host(hop.node).is_some_and(|host| host.netns.id == hop.netns)
    }

    pub fn link(&self, hop: &Hop) -> Option<&'a Link> {
        self.recording.link(hop.node, hop.netns, hop.device?)
    }

    /// The device by which the packet came into the hop's namespace.
    pub fn in_device(&self, hop: &Hop) -> Option<&'a str> {
        // The kernel updates the index only after the hooks that show an arrival.
        let index = hop.sighting?.ingress.filter(|_| hop.kind != HopKind::Receive)?.get();
        let links = &self.recording.host(hop.node)?.netns(hop.netns)?.links;
        links.iter().find(|link| link.index == index).map(|link| link.name.as_str())
    }

    /// Whether this hop is the packet leaving its host.
    pub fn is_departure(&self, hop: &Hop) -> bool {
        hop.kind == HopKind::Transmit
            && self.is_in_host_netns(hop)
            && self.link(hop).is_some_and(|link| link.role == LinkRole::Uplink)
    }

    /// The device that should have received the packet next, with its host and namespace.
    pub fn next_device(&self) -> Option<(&'a str, &'a Netns, &'a Link)> {
        let end = self.end();
        let host = self.recording.host(end.node).filter(|_| end.kind == HopKind::Transmit)?;
        if !self.is_in_host_netns(end) {
            return Some((end.node, &host.netns, host.port_of(end.netns)?));
        }
        if let Some(pod) = self.link(end)?.peer.and_then(|peer| host.netns(peer)) {
            return Some((end.node, pod, pod.links.iter().find(|link| link.mac.is_some())?));
        }
        let to = end.packet.outer().destination.ip();
        let owner =
            self.recording.owner(to).filter(|owner| self.is_departure(end) && owner.name != end.node)?;
        let host_netns = &owner.host.netns;
        let uplink = host_netns.link_with(to).filter(|link| link.role == LinkRole::Uplink);
        Some((owner.name, host_netns, uplink.or_else(|| host_netns.links_as(LinkRole::Uplink).next())?))
    }

    pub fn icmp(&self) -> Option<IcmpError> {
        self.hops.iter().find_map(|hop| hop.packet.icmp)
    }

    pub fn round_trip(&self) -> Option<Duration> {
        let source = (self.origin() == Origin::Sent).then_some(&self.probe.source)?;
        let reply = self
            .leg(Leg::Reply)
            .find(|hop| hop.node == source.host && hop.netns == source.netns && hop.kind == HopKind::Receive);
        let closed = self.record.closed.as_ref().filter(|(end, _)| matches!(end, SocketEnd::Answered { .. }));
        let at_ns = reply.map(|hop| hop.at_ns).or(closed.map(|(_, at_ns)| *at_ns))?;
        Some(Duration::from_nanos(at_ns.saturating_sub(self.record.sent_ns)))
    }

    /// Whether the request left for an address outside the cluster, and no reply came back.
    pub(crate) fn is_unanswered_outside(&self) -> bool {
        self.ending() == Ending::LeftCluster
            && self.end().is_plain_request()
            && matches!(self.outcome, Outcome::Lost | Outcome::Failed | Outcome::Refused)
            && !matches!(self.probe.aim, Aim::Tunnel | Aim::WayBack | Aim::Reply(_))
            && !(self.probe.aim == Aim::ClusterIp && self.dnat().is_none())
    }

    /// The same call from the namespace of the node where this one ended.
    pub(crate) fn nodes_own<'j>(&self, journeys: &'j [Self]) -> Option<&'j Self> {
        journeys.iter().find(|each| {
            let first = &each.hops[0];
            first.node == self.end().node
                && each.is_in_host_netns(first)
                && (each.probe.protocol, each.destination()) == (self.probe.protocol, self.destination())
                && !matches!(each.probe.style, Style::Padded(_) | Style::Ttl(_))
        })
    }

    /// Where a node translated an address of its own that the user has named.
    pub(crate) fn translated_from_node(&self) -> Option<&Hop<'a>> {
        let is_named = self
            .recording
            .setup
            .as_ref()
            .is_some_and(|setup| matches!(setup.subject.goal, crate::model::Goal::Address { .. }));
        self.dnat().filter(|hop| {
            is_named && self.recording.host(hop.node).is_some_and(|host| host.netns.has(self.probe.to.ip()))
        })
    }

    /// For an answered SYN, the nodes that forwarded it and did not see the answer, with the rules that it met there.
    pub(crate) fn one_way_stays(&self) -> Vec<(&Hop<'a>, &'a [crate::model::RuleHit])> {
        if self.outcome != Outcome::Ok
            || self.probe.protocol != crate::model::Protocol::Tcp
            || self.is_padded()
            || self.origin() != Origin::Sent
        {
            return Vec::new();
        }
        let is_bypassed = |hop: &&Hop| {
            hop.kind == HopKind::Receive
                && hop.packet.tunnel.is_none()
                && self.is_in_host_netns(hop)
                && ![self.hops[0].node, self.last_of_request().node].contains(&hop.node)
                && self.recording.saw_everything(hop.node)
                && !self.leg(Leg::Reply).any(|reply| reply.node == hop.node)
        };
        self.leg(Leg::Request)
            .filter(is_bypassed)
            .map(|hop| (hop, self.recording.hits(hop.node, hop.netns, hop.packet.flow)))
            .collect()
    }

    /// Failures that share this are taken to be one.
    pub fn manner(&self) -> (&'a str, NetnsId, Outcome, SocketAddr) {
        (self.end().node, self.end().netns, self.outcome, self.destination())
    }

    /// Whether it is a TCP probe that asks for no more than a connection.
    pub(crate) fn is_handshake(&self) -> bool {
        matches!(self.probe.style, Style::Syn | Style::Connect) && self.question().is_none()
    }

    /// Padded probes are evaluated together, by [`sizes`].
    pub const fn is_padded(&self) -> bool {
        matches!(self.probe.style, Style::Padded(_))
    }

    pub fn has_failed(&self) -> bool {
        !self.outcome.is_success()
            && !self.is_padded()
            && !matches!(self.probe.aim, Aim::Comparison | Aim::Traceroute)
    }
}
