//! A second try of what failed at once, after the nodes' state has been read. A firewall that is being
//! reloaded drops packets too. A slow failure needs none: TCP or ARP has tried again by then.

use itertools::Itertools as _;

use super::{UNSENT, met_firewall_in_a_pod};
use crate::{
    journey::{BEFORE_RESENDING_NS, Journey},
    model::{Aim, Probe},
};

const MAX_PROBES: usize = 64;

pub fn wanted(journeys: &[Journey]) -> Vec<Probe> {
    let was_quick = |journey: &Journey| {
        let record = journey.record;
        record
            .closed
            .as_ref()
            .is_some_and(|(_, at_ns)| at_ns.saturating_sub(record.sent_ns) < BEFORE_RESENDING_NS)
    };
    let failed = journeys.iter().filter(|journey| {
        journey.has_failed()
            && was_quick(journey)
            && journey.probe.confirms.is_none()
            && journey.probe.aim != Aim::Tunnel
            && !met_firewall_in_a_pod(journey)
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
