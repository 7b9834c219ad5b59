//! A second try of what failed at once, after the nodes' state has been read. A firewall that is being
//! reloaded drops packets too. A slow failure needs none: TCP or ARP has tried again by then.

use itertools::Itertools as _;

use super::{UNSENT, rule_traces};
use crate::{
    journey::Journey,
    model::{Aim, Probe},
};

const MAX_PROBES: usize = 64;

pub fn wanted(journeys: &[Journey]) -> Vec<Probe> {
    let failed = journeys.iter().filter(|journey| {
        journey.has_failed()
            && journey.ended_at_once()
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
