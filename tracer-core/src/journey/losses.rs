//! Where a probe first lost a packet. A retransmission can hide that from its hops, so this counts the sightings.

use std::net::SocketAddr;

use itertools::Itertools as _;

use super::{BEFORE_RESENDING_NS, Ending, Hop, Journey, Origin, Outcome, copies, order::step};
use crate::model::{DropInfo, Leg, NetnsId, Point, Sighting};

/// On a slow path TCP sends again, and the far end discards the copy.
const DUPLICATES: [&str; 5] =
    ["TCP_INVALID_SYN", "TCP_INVALID_SEQUENCE", "TCP_OLD_SEQUENCE", "TCP_OLD_DATA", "TCP_OLD_ACK"];

/// The receiver finds these, and the link has caused them.
const DAMAGE: [&str; 5] = ["IP_CSUM", "IP_INHDR", "SKB_CSUM", "TCP_CSUM", "UDP_CSUM"];

/// From one node to another.
pub type Direction<'a> = (&'a str, &'a str);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place<'a> {
    /// It left one node, and the next never saw it, or got it damaged.
    Link(Direction<'a>),
    Qdisc {
        node: &'a str,
        netns: NetnsId,
        device: &'a str,
    },
    /// Any other drop.
    Node(&'a str, &'a DropInfo),
    /// It arrived, and was not answered.
    Server(SocketAddr),
    /// It left this node for a host that has no agent.
    Beyond(&'a str),
    Unknown,
}

impl Place<'_> {
    /// Such places lose packets by chance, where a rule would lose all of a kind.
    pub const fn is_on_the_way(self) -> bool {
        matches!(self, Self::Link(_) | Self::Qdisc { .. } | Self::Beyond(_))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Loss<'a> {
    pub place: Place<'a>,
    /// The link that it counts for. That includes the qdisc of the sender's uplink.
    pub link: Option<Direction<'a>>,
}

/// The last hop on one node, and the first on the next if it got there.
struct Crossing<'j, 'a> {
    direction: Direction<'a>,
    left: &'j Hop<'a>,
    came: Option<&'j Hop<'a>>,
}

/// The reset with which a probe's socket closes.
fn is_closing(sighting: &Sighting) -> bool {
    sighting.packet.leg == Leg::Request && sighting.packet.reset
}

impl<'a> Journey<'a> {
    fn crossings(&self) -> Vec<Crossing<'_, 'a>> {
        let seen = self.hops.iter().filter(|hop| hop.sighting.is_some() && hop.packet.leg != Leg::Error);
        let steps = seen
            .tuple_windows()
            .filter(|(one, next)| one.node != next.node && one.packet.leg == next.packet.leg);
        let made =
            steps.map(|(left, came)| Crossing { direction: (left.node, came.node), left, came: Some(came) });
        let last = self.failing_leg().rfind(|hop| self.is_departure(hop) && hop.node == self.end().node);
        let begun = last.filter(|_| !self.outcome.is_success()).and_then(|left| {
            let owner = self.recording.owner(left.packet.outer().destination.ip())?;
            (owner.name != left.node).then_some(Crossing {
                direction: (left.node, owner.name),
                left,
                came: None,
            })
        });
        made.chain(begun).collect()
    }

    /// The links that its first packet and the reply to that were sent over.
    pub(crate) fn links(&self, loss: Option<Loss<'a>>) -> Vec<Direction<'a>> {
        let all = self.crossings().into_iter().map(|crossing| crossing.direction);
        all.take_while_inclusive(|&link| Some(link) != loss.and_then(|loss| loss.link)).collect()
    }

    fn times_seen(&self, hop: &Hop) -> usize {
        let is_alike = |(node, each): &&(String, Sighting)| {
            node == hop.node
                && !is_closing(each)
                && hop.sighting.is_some_and(|first| step(first) == step(each))
        };
        self.record.sightings.iter().filter(is_alike).count()
    }

    /// One that the hops leave out because a later packet got past.
    fn any_drop(&self) -> Option<(&'a str, &'a Sighting, &'a DropInfo)> {
        self.record.sightings.iter().filter(|(_, each)| !is_closing(each)).find_map(|(node, each)| {
            let Point::Drop(drop_info) = &each.point else { return None };
            let is_fatal = (copies::is_final(drop_info) || drop_info.by_qdisc())
                && !(copies::never_fatal(drop_info)
                    || drop_info.for_want_of_a_socket()
                    || drop_info.because(&DUPLICATES));
            is_fatal.then_some((node.as_str(), each, drop_info))
        })
    }

    /// `None` if its first packet did all that was asked of it.
    pub(crate) fn first_loss(&self) -> Option<Loss<'a>> {
        let is_late = self.round_trip().is_some_and(|time| time.as_nanos() >= BEFORE_RESENDING_NS.into());
        let has_passed = self.outcome.is_success();
        if (has_passed && !is_late) || self.outcome == Outcome::NotSent || self.origin() != Origin::Sent {
            return None;
        }
        let is_short =
            |each: &Crossing| each.came.is_none_or(|came| self.times_seen(each.left) > self.times_seen(came));
        let link = self.crossings().into_iter().find(is_short).map(|crossing| crossing.direction);
        let is_watched = |&(from, to): &Direction| {
            self.recording.saw_everything(from) && self.recording.saw_everything(to)
        };
        if let Some((node, ..)) = self.any_drop().filter(|(.., drop_info)| drop_info.because(&DAMAGE))
            && let Some(crossing) = self.crossings().into_iter().find(|each| each.direction.1 == node)
        {
            return Some(Loss { place: Place::Link(crossing.direction), link: Some(crossing.direction) });
        }
        let place = match (self.any_drop(), link.filter(is_watched)) {
            (Some((node, at, drop_info)), _) => match at.device.as_deref().filter(|_| drop_info.by_qdisc()) {
                Some(device) => Place::Qdisc { node, netns: at.netns, device },
                None => Place::Node(node, drop_info),
            },
            (None, Some(link)) => Place::Link(link),
            (None, None) => return self.unseen_loss().map(|place| Loss { place, link: None }),
        };
        Some(Loss { place, link: link.filter(|_| place.is_on_the_way()) })
    }

    fn unseen_loss(&self) -> Option<Place<'a>> {
        let last = self.last_of_request();
        let has_left = self.is_departure(last);
        if self.outcome.is_success() {
            // An answer that is only slow follows the first packet, however many were sent meanwhile.
            let replies =
                self.leg(Leg::Reply).find(|hop| hop.sighting.is_some()).map_or(0, |hop| self.times_seen(hop));
            let is_prompt =
                self.round_trip()?.subsec_millis() < 300 && self.recording.saw_everything(last.node);
            return (has_left && is_prompt && self.times_seen(last) > replies)
                .then_some(Place::Beyond(last.node));
        }
        Some(match self.ending() {
            Ending::LeftCluster | Ending::BetweenNodes
                if has_left && self.end().packet.leg == Leg::Request =>
            {
                Place::Beyond(last.node)
            }
            _ if self.arrived() && self.end().is_plain_request() => Place::Server(self.destination()),
            _ => Place::Unknown,
        })
    }
}
