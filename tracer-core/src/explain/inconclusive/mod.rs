//! What to say when we cannot tell: where the packet was last seen, what we could not see, and what
//! to run next.

mod commands;
mod reason;
mod wording;

use itertools::Itertools as _;

pub use self::commands::{again, follow, watch};
use self::reason::Reason;
use super::Note;
use crate::{
    case::Case,
    diagnose::{Key, WayPart},
    journey::{Journey, Origin},
    words::count,
};

const MAX_UNCLEAR: usize = 3;
pub const CODE: &str = "inconclusive";

/// The failures that have no cause for one and the same reason.
pub struct Unexplained {
    pub key: Key,
    pub note: Note,
    pub suggests_launch: bool,
}

pub fn about(case: &Case, unexplained: &[&Journey]) -> Vec<Unexplained> {
    let reasons = unexplained.iter().map(|&journey| (Reason::of(case, journey), journey)).collect_vec();
    let group = |reason: &Reason| {
        let alike =
            reasons.iter().filter(|(each, _)| each == reason).map(|&(_, journey)| journey).collect_vec();
        let example = *alike.iter().find(|journey| journey.dnat().is_some()).unwrap_or(&alike[0]);
        let why = wording::why(case, example, reason);
        let summary = match example.origin() {
            Origin::Sent => {
                format!("{} failed, and nettrace could not see why. {why}", count(alike.len(), "probe"))
            }
            Origin::Seen(_) => why,
        };
        let summary = [summary].into_iter().chain(super::comparison::of(case, example)).join(" ");
        let next = Some(commands::next(case, example, reason));
        Unexplained {
            key: Key::of(reason),
            note: Note { next, probe: Some(example.probe.id), ..Note::new(CODE, summary) }
                .leaving_untested(WayPart::Path, true),
            suggests_launch: commands::suggests_launch(case, reason),
        }
    };
    reasons.iter().map(|(reason, _)| reason).unique().take(MAX_UNCLEAR).map(group).collect()
}
