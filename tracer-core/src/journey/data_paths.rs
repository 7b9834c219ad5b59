//! The parts of a journey that pass through something other than the kernel's own routing and NAT.

use std::net::SocketAddr;

use super::{Hop, HopKind, Journey, Translation};
use crate::model::{Aim, Fact, Link, Protocol, Query, Style, SwitchPort, VirtualServer};

impl<'a> Journey<'a> {
    /// From here on the packet is encrypted, and cannot be seen until the far end unwraps it.
    pub fn enters_wireguard(&self, hop: &Hop) -> bool {
        hop.kind == HopKind::Transmit && self.link(hop).is_some_and(Link::is_wireguard)
    }

    pub fn leaves_wireguard(&self, hop: &Hop) -> bool {
        hop.kind == HopKind::Receive && self.link(hop).is_some_and(Link::is_wireguard)
    }

    /// The last that can be seen of a packet that is bound for another host.
    pub fn leaves_host(&self, hop: &Hop) -> bool {
        self.is_departure(hop) || self.enters_wireguard(hop)
    }

    fn last_at_a_device(&self) -> Option<&Hop<'a>> {
        self.failing_leg().rfind(|hop| matches!(hop.kind, HopKind::Receive | HopKind::Transmit))
    }

    /// Where it went into a WireGuard device, if it never came out of one.
    pub fn ended_in_wireguard(&self) -> Option<&Hop<'a>> {
        let last = self.last_at_a_device()?;
        self.enters_wireguard(last).then_some(last)
    }

    /// For each end of the WireGuard tunnel that it was lost in: the node, and where that sends the encrypted packets.
    pub(crate) fn wireguard_endpoints(&self) -> Vec<(&'a str, SocketAddr)> {
        let Some(hop) = self.ended_in_wireguard() else { return Vec::new() };
        let flow = hop.packet.outer();
        let far = self.recording.owner(flow.destination.ip()).map(|owner| (owner.name, flow.source.ip()));
        let endpoint = |(node, toward)| {
            let mut devices = self.recording.host_network(node)?.wireguard.iter();
            Some((node, devices.find_map(|device| device.peer_for(toward))?.endpoint?))
        };
        [(hop.node, flow.destination.ip())].into_iter().chain(far).filter_map(endpoint).collect()
    }

    pub fn enters_switch(&self, hop: &Hop) -> bool {
        matches!(
            (hop.kind, self.link(hop).and_then(|link| link.switch_port)),
            (HopKind::Receive, Some(SwitchPort::Attached)) | (HopKind::Transmit, Some(SwitchPort::Internal))
        )
    }

    /// Where it went into Open vSwitch, if it was seen not to come out. The switch reports few of its drops.
    pub fn ended_in_switch(&self) -> Option<&Hop<'a>> {
        let last = self.last_at_a_device()?;
        // A tunnel that the switch sends through is routed by the node.
        let is_wrapped = self.end().packet.tunnel.is_some() && last.packet.tunnel.is_none();
        (self.enters_switch(last) && !is_wrapped && self.recording.saw_everything(last.node)).then_some(last)
    }

    /// The virtual server that made this translation.
    pub fn virtual_server(&self, hop: &Hop) -> Option<&'a VirtualServer> {
        let HopKind::Translate(Translation::Dnat, before) = hop.kind else { return None };
        let frontends = self.recording.proxy_rules(hop.node)?.frontends.iter();
        frontends.filter(|each| each.serves(before.protocol, before.destination)).find_map(|each| {
            each.ipvs.as_ref().filter(|server| server.real_server(hop.packet.flow.destination).is_some())
        })
    }

    /// Whether a program in `connect()` chose a backend, so that nothing went to the other node's NodePort.
    pub(crate) fn skipped_node_port(&self) -> bool {
        matches!(&self.probe.aim, Aim::NodePort(node) if *node != self.probe.source.host)
            && self.rewritten_in_connect().is_some()
    }

    /// A translation that no hook saw the packet before, on a node with programs in `connect()`. With those programs.
    fn translation_at_socket(&self) -> Option<(&Hop<'a>, &'a [String])> {
        let hop =
            self.hops.get(1).filter(|hop| matches!(hop.kind, HopKind::Translate(Translation::Dnat, _)))?;
        let programs = &self.recording.host(hop.node)?.connect_programs;
        let has_connected = self.hops[0].kind == HopKind::Send && self.probe.style != Style::RawSyn;
        (has_connected && !programs.is_empty() && hop.is_beside(&self.hops[0])).then_some((hop, programs))
    }

    /// Whether both a program in `connect()` and the node's rules can have translated it, and no rule trace tells which.
    pub(super) fn may_be_rewritten_in_connect(&self) -> bool {
        self.translation_at_socket().is_some_and(|(hop, _)| {
            let rules = self.recording.proxy_rules(hop.node);
            rules.is_some_and(|rules| !rules.frontends.is_empty())
                && self.is_in_host_netns(hop)
                && self.is_untraced(hop)
        })
    }

    /// What tells those two apart for an answered probe: conntrack knows the address that was called only if the rules saw it.
    pub(crate) fn translation_query(&self) -> Option<(&'a str, Query)> {
        let sent = &self.hops[0];
        let is_tracked = self.outcome.is_success() && self.probe.protocol == Protocol::Tcp;
        (is_tracked && self.may_be_rewritten_in_connect())
            .then_some((sent.node, Query::Translation { netns: sent.netns, flow: sent.packet.flow }))
    }

    /// The translation that happened before there was a packet, and the programs that can have done it.
    pub fn rewritten_in_connect(&self) -> Option<(&Hop<'a>, &'a [String])> {
        let (hop, programs) = self.translation_at_socket()?;
        let is_the_nodes = if self.may_be_rewritten_in_connect() {
            // Unless conntrack says otherwise, the node's own rules are the likelier.
            let tracked =
                self.translation_query().and_then(|(node, query)| self.recording.fact(node, &query));
            !matches!(tracked, Some(Fact::Unknown(_)))
        } else {
            !self.recording.hits(hop.node, hop.netns, self.hops[0].packet.flow).is_empty()
        };
        (!is_the_nodes).then_some((hop, programs))
    }
}
