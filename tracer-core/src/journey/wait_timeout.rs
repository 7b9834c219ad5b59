//! How long a probe that has stopped moving is worth waiting for.

use std::time::Duration;

use super::{Journey, Outcome, copies};

/// For a copy of the packet to turn up, or a server to reply to a datagram.
const MOMENT: Duration = Duration::from_millis(150);
/// Padded probes follow a small one that worked, and nothing sends them again.
const PADDED: Duration = Duration::from_millis(300);
/// Longer than a round trip to another continent.
const FOR_A_ROUTER: Duration = Duration::from_millis(500);
/// TCP sends again after one second.
const ON_THE_WIRE: Duration = Duration::from_millis(1200);
/// A server may be waiting for its upstream. CoreDNS gives each two seconds.
const FOR_AN_ANSWER: Duration = Duration::from_millis(2200);
/// Inside a node it may be waiting for ARP, which the kernel gives three seconds.
const IN_A_NODE: Duration = Duration::from_millis(3500);

impl Journey<'_> {
    /// Counted from its latest hop. Zero once its outcome is known.
    pub fn wait_timeout(&self) -> Duration {
        match self.drop() {
            _ if self.socket_end().is_some() || self.outcome == Outcome::Ok => Duration::ZERO,
            Some((_, drop_info)) if copies::is_final(drop_info) => Duration::ZERO,
            Some(_) => MOMENT,
            None if matches!(self.outcome, Outcome::Reached | Outcome::Refused) => MOMENT,
            None if self.is_padded() && self.was_told_too_big() => Duration::ZERO,
            None if self.is_padded() => PADDED,
            None if self.probe.aim == crate::model::Aim::Traceroute => FOR_A_ROUTER,
            None if self.question().is_some() && (self.leaves_host(self.end()) || self.arrived()) => {
                FOR_AN_ANSWER
            }
            None if self.leaves_host(self.end()) || self.enters_switch(self.end()) => ON_THE_WIRE,
            None => IN_A_NODE,
        }
    }
}
