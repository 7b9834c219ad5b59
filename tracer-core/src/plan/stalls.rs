//! What can be found out while probes that have stopped moving are waited for, so that one wait serves all.

use std::time::Duration;

use itertools::Itertools as _;

use super::{Round, controls, experiments, names, open_cases, rounds, rule_traces};
use crate::{
    journey::{self, Journey},
    model::{Aim, ProbeId},
    recording::Recording,
};

/// For how long a probe has not moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Stall {
    /// Longer than a way between nodes takes, as a rule.
    Brief,
    /// Longer than most ways across the internet take.
    Long,
    /// There is still time to trace the rules before TCP sends again.
    BeforeResending,
}

impl Stall {
    pub const ALL: [Self; 3] = [Self::Brief, Self::Long, Self::BeforeResending];

    pub const fn duration(self) -> Duration {
        Duration::from_millis(match self {
            Self::Brief => 15,
            Self::Long => 200,
            Self::BeforeResending => 500,
        })
    }

    /// What to send for the probes that have just been still for so long.
    pub fn round(self, recording: &Recording, stalled: &[ProbeId]) -> Round {
        match self {
            Self::Brief => controls::requests(recording, stalled),
            Self::Long => [names::ahead(recording, stalled), experiments_ahead(recording, stalled)].concat(),
            Self::BeforeResending => rule_traces::where_stalled(recording, stalled.iter().copied()),
        }
    }
}

pub(super) fn journeys<'a>(recording: &'a Recording, ids: &[ProbeId]) -> impl Iterator<Item = Journey<'a>> {
    ids.iter().filter_map(|id| recording.probes.get(id)).map(|record| Journey::of(recording, record))
}

/// Those that would follow if the probes never got an answer from outside.
fn experiments_ahead(recording: &Recording, stalled: &[ProbeId]) -> Round {
    let has_left = journeys(recording, stalled).any(|each| each.is_unanswered_outside());
    let Some(setup) = recording.setup.as_ref().filter(|_| has_left) else { return Vec::new() };
    let parts = recording.open_parts();
    let cases = open_cases(recording, &parts);
    let of_case = |case: &&Recording| {
        let mut journeys = journey::all(case);
        journeys.retain(|each| !each.has_failed() || stalled.contains(&each.probe.id));
        rounds::in_part(case, experiments::outside(case, &journeys))
    };
    rounds::send(recording, &cases, setup, cases.iter().flat_map(of_case))
}

/// Those of the probes that were sent ahead which nothing needs, now that all others have ended.
pub fn needless(recording: &Recording, ahead: &[ProbeId]) -> Vec<ProbeId> {
    let (all, queries) = (journey::all(recording), names::needed(recording));
    let failed = all.iter().filter(|each| each.has_failed()).map(Journey::destination).collect_vec();
    let is_needed = |each: &Journey| match each.probe.aim {
        Aim::Control => false,
        Aim::Comparison | Aim::Traceroute => failed.contains(&each.probe.to),
        _ => queries.contains(&each.probe.id),
    };
    journeys(recording, ahead).filter(|each| !is_needed(each)).map(|each| each.probe.id).collect()
}
