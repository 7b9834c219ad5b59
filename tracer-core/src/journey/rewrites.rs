//! Changes to a packet's addresses that no Service accounts for, and changes that were not undone.

use std::net::IpAddr;

use super::{Ending, Hop, HopKind, Journey, Origin, Translation, rules};
use crate::model::Leg;

impl<'a> Journey<'a> {
    /// The first hop at which a node replaced a pod's own address or port, or gave the request a source that no reply
    /// can come back to.
    pub(crate) fn odd_rewrite(&self) -> Option<&Hop<'a>> {
        self.leg(Leg::Request).filter(|hop| self.is_in_host_netns(hop)).find(|hop| match hop.kind {
            HopKind::Translate(Translation::Dnat, before) => self.is_pods(before.destination.ip()),
            HopKind::Translate(Translation::Snat, _) => self.has_failed() && self.gives_foreign_source(hop),
            _ => false,
        })
    }

    fn is_pods(&self, address: IpAddr) -> bool {
        self.recording.setup.as_ref().is_some_and(|setup| setup.subject.cluster.pod_with(address).is_some())
    }

    /// A network outside may route a whole pool to the node. Within its own subnets, the node must answer ARP for it.
    fn gives_foreign_source(&self, hop: &Hop) -> bool {
        let Some(host) = self.recording.host(hop.node) else { return false };
        let source = hop.packet.flow.source.ip();
        let must_have_it = self.is_pods(hop.packet.flow.destination.ip())
            || host.netns.addresses().any(|subnet| subnet.contains(&source));
        let has_reply =
            self.leg(Leg::Reply).any(|reply| reply.is_beside(hop) && reply.kind == HopKind::Receive);
        must_have_it && !has_reply && !host.namespaces().any(|netns| netns.has(source))
    }

    /// Where the client's own pod sent the request to an address that is not its own, in place of the one that was called.
    pub(crate) fn rewrite_in_client(&self) -> Option<&Hop<'a>> {
        let client = &self.hops[0];
        let pod = self.recording.host(client.node)?.pods.iter().find(|pod| pod.id == client.netns)?;
        self.leg(Leg::Request).take_while(|hop| hop.is_beside(client)).find(|hop| {
            let to = hop.packet.flow.destination.ip();
            matches!(hop.kind, HopKind::Translate(Translation::Dnat, _)) && !to.is_loopback() && !pod.has(to)
        })
    }

    /// Whether this hop's node has made itself the destination, as for a proxy of its own.
    pub(crate) fn is_redirected_to_node(&self, hop: &Hop) -> bool {
        let to = hop.packet.flow.destination.ip();
        to.is_loopback() || self.recording.host(hop.node).is_some_and(|host| host.netns.has(to))
    }

    /// Where a firewall took the reply to a probe for an invalid packet, though the request had passed there.
    pub(crate) fn reply_called_invalid(&self) -> Option<&Hop<'a>> {
        let end = self.end_of_reply()?;
        let rule = rules::rule_behind(self.recording, end)?.terms()?;
        let has_seen_request = self
            .leg(Leg::Request)
            .any(|hop| hop.is_beside(end) && hop.packet.flow.source == end.packet.flow.destination);
        (rule.names_invalid() && has_seen_request).then_some(end)
    }

    /// Where a reply that found no socket passed a node that had translated its request, and was not translated back.
    pub(crate) fn reply_left_translated(&self) -> Option<&Hop<'a>> {
        self.end_of_reply().filter(|_| self.ending() == Ending::NoSocket)?;
        let is_translation = |hop: &&Hop| matches!(hop.kind, HopKind::Translate(..));
        self.leg(Leg::Request).filter(is_translation).find_map(|translation| {
            let mut there = self.leg(Leg::Reply).filter(|hop| hop.is_beside(translation));
            let first = there.next()?;
            (!there.any(|hop| is_translation(&hop))).then_some(first)
        })
    }

    fn end_of_reply(&self) -> Option<&Hop<'a>> {
        Some(self.end()).filter(|end| {
            self.origin() == Origin::Sent && end.packet.leg == Leg::Reply && end.packet.tunnel.is_none()
        })
    }
}
