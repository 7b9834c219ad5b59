//! Second tries, after the nodes' state has been read.

use itertools::Itertools as _;

use super::{UNSENT, rule_traces};
use crate::{
    journey::{Ending, Journey},
    model::{Aim, Probe, SocketEnd, SocketError},
};

const MAX_PROBES: usize = 64;

/// For what failed at once, since a firewall that is being reloaded drops packets too. A slow failure needs none:
/// TCP or ARP has tried again by then. A loss between nodes gets repeats.
pub fn wanted(journeys: &[Journey]) -> Vec<Probe> {
    let failed = journeys.iter().filter(|journey| {
        journey.has_failed()
            && journey.ended_at_once()
            && !matches!(journey.ending(), Ending::Neighbour | Ending::BetweenNodes)
            && !journey.probe.is_confirmation()
            && journey.probe.aim != Aim::Tunnel
            && !rule_traces::needs_retry(journey)
    });
    // A probe of the Service may draw another backend the second time.
    let direct_first = failed.sorted_by_key(|journey| journey.probe.aim.is_frontend());
    let again = |journey: &Journey| Probe {
        id: UNSENT,
        replaces: None,
        confirms: Some(journey.probe.id),
        ..journey.probe.clone()
    };
    direct_first.unique_by(|journey| journey.manner()).take(MAX_PROBES).map(again).collect()
}

/// For a probe whose drop went unreported, if its socket or another probe shows that ARP gave up.
pub fn of_unreported_drops(journeys: &[Journey]) -> Vec<Probe> {
    let arp_gave_up = |journey: &Journey| {
        journey.socket_end().and_then(SocketEnd::error) == Some(SocketError::HostUnreachable)
            || journeys.iter().any(|other| other.lacked_neighbour_of(journey))
    };
    let unexplained = journeys.iter().filter(|journey| {
        journey.has_unreported_drop()
            && journey.probe.confirms.is_none()
            && rule_traces::can_be_retried(journey)
    });
    unexplained.filter(|journey| arp_gave_up(journey)).take(MAX_PROBES).map(rule_traces::retry_of).collect()
}
