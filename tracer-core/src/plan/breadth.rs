//! Which sources get every probe. On a few nodes all do. On many, or in a check, the rest try only
//! what is their own: their node's rules. So probes grow with nodes plus endpoints, never their product.

use std::collections::HashSet;

use itertools::Itertools as _;

use crate::{
    journey::Journey,
    model::Source,
    recording::{Mode, Recording, Setup},
};

const SAMPLED_NODES: usize = 4;
/// Besides the sample, this many nodes whose probes have failed.
const WIDENED_NODES: usize = 8;

pub fn is_large(recording: &Recording) -> bool {
    recording.is_large()
}

/// The hosts whose sources get every probe. `None` for all.
pub struct Breadth<'a>(Option<HashSet<&'a str>>);

impl<'a> Breadth<'a> {
    pub fn of(recording: &Recording, setup: &'a Setup, journeys: &[Journey<'a>]) -> Self {
        if recording.part.as_ref().is_some_and(|part| !part.is_thorough) {
            return Self(Some(HashSet::new()));
        }
        let sample = setup.sources.iter().map(|source| source.host.as_str()).unique().take(SAMPLED_NODES);
        // In the order in which they were sent, so that those under way keep their places.
        let failed = journeys.iter().filter(|journey| journey.has_failed() && setup.mode == Mode::Trace);
        let widened = failed.map(|journey| journey.probe.source.host.as_str()).unique().take(WIDENED_NODES);
        Self(is_large(recording).then(|| sample.chain(widened).collect()))
    }

    pub fn is_narrow(&self) -> bool {
        self.0.as_ref().is_some_and(HashSet::is_empty)
    }

    pub fn is_full_for(&self, source: &Source) -> bool {
        self.0.as_ref().is_none_or(|hosts| {
            hosts.contains(source.host.as_str()) || (source.requested && !hosts.is_empty())
        })
    }
}
