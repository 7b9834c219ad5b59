//! How a journey ended, from its hops and its socket alone. Why it ended so is for the diagnosis to say.

use super::{HopKind, Journey, Outcome, Translation};
use crate::model::{DropInfo, Leg, Protocol, SocketEnd, SocketError};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ending {
    /// A socket took it. That includes a query that was then left unanswered.
    Delivered(Recipient),
    /// A firewall rule, a chain's policy or conntrack dropped it.
    Netfilter,
    /// A TC filter or an XDP program dropped it, or a cgroup program refused the `connect()`.
    Program,
    /// A program that reads an NFQUEUE dropped it, or there was none.
    Queue,
    /// It went into Open vSwitch and did not come out.
    Switch,
    NoRoute,
    /// The next hop's link-layer address was not found.
    Neighbour,
    NoSocket,
    /// Any other drop.
    Kernel,
    /// It left one host for another of the cluster or of the trace, and was not seen again.
    BetweenNodes,
    /// It left for an address that is neither.
    LeftCluster,
    Unknown,
}

/// Whose socket took a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Recipient {
    Application,
    /// Such as a mesh's sidecar, which accepts a connection whether or not the application would.
    Proxy,
    /// The far end was not traced.
    Unknown,
}

impl Journey<'_> {
    pub fn ending(&self) -> Ending {
        match self.drop() {
            _ if self.outcome.is_success() => Ending::Delivered(self.recipient()),
            Some((_, drop_info)) if drop_info.at_queue() => Ending::Queue,
            Some((_, drop_info)) if drop_info.by_netfilter() => Ending::Netfilter,
            _ if self.ended_in_switch().is_some() => Ending::Switch,
            Some((_, drop_info)) => of_drop(drop_info),
            None => self.ending_without_drop(),
        }
    }

    /// As opposed to on a wire.
    pub(crate) fn ended_on_a_host(&self) -> bool {
        !matches!(self.ending(), Ending::BetweenNodes | Ending::LeftCluster)
    }

    fn ending_without_drop(&self) -> Ending {
        let end = self.end();
        match end.kind {
            _ if self.outcome == Outcome::Refused && self.arrived() && end.is_plain_request() => {
                Ending::NoSocket
            }
            _ if self.was_refused_in_connect() => Ending::Program,
            HopKind::Deliver => Ending::Delivered(self.recipient()),
            HopKind::NoRoute => Ending::NoRoute,
            HopKind::Send if self.socket_error() == Some(SocketError::NetworkUnreachable) => Ending::NoRoute,
            HopKind::NeighbourWait | HopKind::NeighbourFailed => Ending::Neighbour,
            _ if !self.leaves_host(end) => Ending::Unknown,
            _ if self.is_bound_for_a_known_host() => Ending::BetweenNodes,
            _ => Ending::LeftCluster,
        }
    }

    fn socket_error(&self) -> Option<SocketError> {
        self.socket_end().and_then(SocketEnd::error)
    }

    /// The socket's error, if that came before it had an address to send from.
    pub(crate) fn error_without_packet(&self) -> Option<&str> {
        match (self.end().kind, self.record.from, self.socket_end()?) {
            (HopKind::Send, None, SocketEnd::Failed(error)) => Some(error),
            _ => None,
        }
    }

    /// A firewall's drop fails no TCP `connect()` this way: the kernel just sends again.
    pub(crate) fn was_refused_in_connect(&self) -> bool {
        let is_refusal = match self.socket_error() {
            Some(SocketError::NotPermitted) => true,
            // ARP and a router's ICMP give this error too, but only once there is a packet.
            Some(SocketError::HostUnreachable) => {
                self.record.from.is_none() && self.recording.saw_everything(self.end().node)
            }
            _ => false,
        };
        is_refusal
            && self.hops.len() == 1
            && self.probe.protocol == Protocol::Tcp
            && self.recording.host(self.end().node).is_some_and(|host| !host.connect_programs.is_empty())
    }

    /// Whether a traced host's own client sent it to an address that is neither a traced host's nor the cluster's.
    pub(crate) fn is_egress(&self) -> bool {
        let (first, to) = (&self.hops[0], self.destination().ip());
        let is_frontend = self.probe.aim.is_frontend() && self.dnat().is_none();
        // Without the API, an address that a Service leads to may be a pod's on another node.
        let may_be_pod = self
            .recording
            .setup
            .as_ref()
            .and_then(|setup| setup.subject.service.as_ref())
            .is_some_and(|service| service.from_rules);
        first.is_plain_request()
            && self
                .recording
                .owner(first.packet.flow.source.ip())
                .is_some_and(|owner| owner.name == first.node)
            && !(to.is_loopback() || is_frontend || may_be_pod || self.is_known(to))
    }

    fn is_bound_for_a_known_host(&self) -> bool {
        self.is_known(self.end().packet.outer().destination.ip())
    }

    /// Whether it is a traced host's or the cluster's.
    pub(crate) fn is_known(&self, to: std::net::IpAddr) -> bool {
        self.recording.owners(to).next().is_some()
            || self.recording.setup.as_ref().is_some_and(|setup| {
                let cluster = &setup.subject.cluster;
                let mut pod_ranges = cluster.nodes.iter().flat_map(|node| &node.pod_ranges);
                cluster.nodes_with(to).next().is_some()
                    || cluster.pod_with(to).is_some()
                    || pod_ranges.any(|range| range.contains(&to))
            })
    }

    fn recipient(&self) -> Recipient {
        let last = self.last_of_request();
        let is_redirected_in_pod = !self.is_in_host_netns(last)
            && self.leg(Leg::Request).any(|hop| {
                matches!(hop.kind, HopKind::Translate(Translation::Dnat, _)) && hop.is_beside(last)
            });
        let cluster = self.recording.setup.as_ref().map(|setup| &setup.subject.cluster);
        let is_meshed = cluster
            .and_then(|cluster| cluster.pod_with(self.destination().ip()))
            .is_some_and(|pod| pod.meshed);
        // In the client's own pod, a translation that leads elsewhere is only a load balancer's.
        let is_intercepted = is_redirected_in_pod && self.destination().ip().is_loopback();
        if is_meshed
            || is_intercepted
            || self.taken_at_destination().is_some()
            || (is_redirected_in_pod && !last.is_beside(&self.hops[0]))
        {
            Recipient::Proxy
        } else if self.arrived() {
            Recipient::Application
        } else {
            Recipient::Unknown
        }
    }
}

fn of_drop(drop_info: &DropInfo) -> Ending {
    if drop_info.at_xdp() || drop_info.at_tc_ingress() || drop_info.at_tc_egress() || drop_info.at_netkit() {
        Ending::Program
    } else if drop_info.for_want_of_a_neighbour() {
        Ending::Neighbour
    } else if drop_info.for_want_of_a_socket() {
        Ending::NoSocket
    } else if drop_info.is(&["IP_INNOROUTES", "IP_OUTNOROUTES"], &["ip_error", "ip6_pkt_drop"]) {
        Ending::NoRoute
    } else {
        Ending::Kernel
    }
}
