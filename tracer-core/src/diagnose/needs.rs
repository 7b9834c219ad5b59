//! What must be read from the nodes before a failure can be explained.

use std::collections::BTreeSet;

use super::causes;
use crate::{
    dataplane::NodeView,
    journey::{Journey, needs::Need},
};

/// Those of the rules that apply to it, and of the data planes where it ended.
pub fn of(journey: &Journey) -> BTreeSet<Need> {
    let of_rules = causes::applying_to(journey).flat_map(|rule| rule.needs);
    of_rules.copied().chain(NodeView::at_end_of(journey).needs()).collect()
}

/// Whether the nodes' state that bears on a failure has been read. Without it, a symptom would pass for the cause.
pub fn are_read(journey: &Journey) -> bool {
    let recording = journey.recording;
    let required = of(journey).into_iter().filter(|need| need.is_required());
    required
        .flat_map(|need| need.queries(journey))
        .all(|(host, query)| !recording.is_live(host) || recording.fact(host, &query).is_some())
}
