//! Connections that a pod's own firewall hands to a proxy in that pod, as every mesh's does.
//!
//! On the way out the packets show it. On the way in, no tracepoint lies between the redirect and the
//! proxy's socket, so the pod's conntrack entry and its listeners tell.

use std::net::SocketAddr;

use super::{Hop, HopKind, Journey, Translation};
use crate::{
    model::{Aim, Fact, Flow, Leg, NetnsId, Protocol, Query, Table},
    recording::Recording,
    ruleset::Terms,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Redirect<'a> {
    pub node: &'a str,
    pub netns: NetnsId,
    pub called: SocketAddr,
    pub proxy: SocketAddr,
    pub is_outbound: bool,
}

impl<'a> Journey<'a> {
    /// Of a connection, as its hops show it.
    pub(crate) fn seen_redirect(&self) -> Option<Redirect<'a>> {
        self.redirect_of_any_protocol().filter(|_| self.probe.protocol == Protocol::Tcp)
    }

    /// A mesh may take a pod's lookups too.
    pub(crate) fn redirect_of_any_protocol(&self) -> Option<Redirect<'a>> {
        self.hops.windows(2).find_map(|pair| {
            let (previous, hop) = (&pair[0], &pair[1]);
            let HopKind::Translate(Translation::Dnat, before) = hop.kind else { return None };
            let (called, proxy) = (before.destination, hop.packet.flow.destination);
            let netns = self.recording.host(hop.node)?.netns(hop.netns)?;
            let is_outbound = hop.is_beside(&self.hops[0])
                && self.hops[0].kind == HopKind::Send
                && proxy.ip().is_loopback()
                && !called.ip().is_loopback()
                && self.rewritten_in_connect().is_none();
            let is_inbound = !self.is_in_host_netns(hop)
                && netns.has(called.ip())
                && (proxy.ip().is_loopback() || netns.has(proxy.ip()));
            (previous.is_beside(hop) && (is_outbound || is_inbound)).then_some(Redirect {
                node: hop.node,
                netns: hop.netns,
                called,
                proxy,
                is_outbound,
            })
        })
    }

    /// The client's own proxy took it.
    pub(crate) fn taken_at_source(&self) -> Option<Redirect<'a>> {
        self.seen_redirect().filter(|redirect| redirect.is_outbound && self.outcome.is_success())
    }

    /// Where a SYN that was answered came into its pod.
    pub(crate) fn pod_arrival(&self) -> Option<&Hop<'a>> {
        let last = self.last_of_request();
        let is_answered =
            self.outcome.is_success() && !self.is_padded() && self.probe.protocol == Protocol::Tcp;
        let mut hops =
            self.leg(Leg::Request).filter(|hop| hop.kind == HopKind::Receive && hop.is_beside(last));
        let is_in_pod = self.arrived() && !self.is_in_host_netns(last) && self.taken_at_source().is_none();
        hops.next_back().filter(|_| is_answered && is_in_pod)
    }

    /// If this hop is at the end of a mesh's tunnel, where the proxy listens without a redirect.
    pub(crate) fn mesh_tunnel(&self, hop: &Hop<'a>) -> Option<Redirect<'a>> {
        let Aim::Mesh { server: called, .. } = self.probe.aim else { return None };
        let is_there = self.recording.host(hop.node)?.netns(hop.netns)?.has(called.ip());
        is_there.then_some(Redirect {
            node: hop.node,
            netns: hop.netns,
            called,
            proxy: self.probe.to,
            is_outbound: false,
        })
    }

    /// Of this connection, or of another to the same port of that pod.
    pub(crate) fn taken_at_destination(&self) -> Option<Redirect<'a>> {
        let hop = self.pod_arrival()?;
        let (node, netns, called) = (hop.node, hop.netns, hop.packet.flow.destination);
        if let Some(tunnel) = self.mesh_tunnel(hop) {
            return Some(tunnel);
        }
        let own = self.recording.host(node)?.netns(netns)?;
        let tracked = || {
            let proxy = self.recording.hosts.get(node)?.facts.iter().find_map(|entry| match entry {
                (
                    Query::Translation { netns: at, flow: Flow { destination, .. } },
                    Some(Fact::Translation(to)),
                ) if (*at, *destination) == (netns, called) && *to != called => Some(*to),
                _ => None,
            });
            // A pod that holds a virtual machine translates to that machine.
            proxy.filter(|proxy| proxy.ip().is_loopback() || own.has(proxy.ip()))
        };
        // TPROXY leaves the packet as it is.
        let transparent = || {
            let rules = rules_in(self.recording, node, netns);
            let port = rules.map(|(_, text)| Terms::of(text)).find_map(|terms| terms.tproxy_port())?;
            Some(SocketAddr::new(called.ip(), port))
        };
        let proxy =
            self.seen_redirect().map(|redirect| redirect.proxy).or_else(tracked).or_else(transparent)?;
        Some(Redirect { node, netns, called, proxy, is_outbound: false })
    }
}

/// Those that can hold a redirect.
pub fn tables<'a>(
    recording: &'a Recording,
    node: &str,
    netns: NetnsId,
) -> impl Iterator<Item = &'a Table> + use<'a> {
    const MAX_TABLES: usize = 6;
    let tables = recording.tables(node, netns).iter();
    tables
        .filter(|table| !table.is_named_as_iptables() || ["nat", "mangle"].contains(&table.name.as_str()))
        .take(MAX_TABLES)
}

pub fn queries(recording: &Recording, node: &str, netns: NetnsId) -> Vec<Query> {
    tables(recording, node, netns)
        .map(|table| Query::Rules { netns, table: table.clone(), chain: None })
        .collect()
}

/// Each rule's text, with its place in words.
pub fn rules_in<'a>(
    recording: &'a Recording,
    node: &'a str,
    netns: NetnsId,
) -> impl Iterator<Item = (String, &'a str)> {
    let listings = tables(recording, node, netns)
        .filter_map(move |table| Some((table, recording.listing(node, netns, table, "")?)));
    listings.flat_map(|(table, listing)| {
        listing.chains.iter().flat_map(move |chain| {
            let place = format!("{}, table {}, chain {}", listing.backend, table.name, chain.name);
            chain.rules.iter().map(move |rule| (place.clone(), rule.text.as_str()))
        })
    })
}

impl Redirect<'_> {
    /// The rule in words, and whether it takes every port.
    pub fn rule(&self, recording: &Recording) -> Option<(String, bool)> {
        rules_in(recording, self.node, self.netns).find_map(|(place, text)| {
            let terms = Terms::of(text);
            let port = terms.redirect_port().or_else(|| terms.tproxy_port())?;
            (port == self.proxy.port())
                .then(|| (format!("{place}: {text}"), terms.destination_port().is_none()))
        })
    }

    /// "port 15001 (envoy)".
    pub fn proxy_in_words(&self, recording: &Recording) -> String {
        let mut listeners = recording.listeners(self.node, self.netns).into_iter().flatten();
        let process = listeners
            .find(|each| each.takes(Protocol::Tcp, self.proxy))
            .and_then(|each| each.process.as_ref());
        format!(
            "port {}{}",
            self.proxy.port(),
            process.map_or(String::new(), |process| format!(" ({})", process.name))
        )
    }
}
