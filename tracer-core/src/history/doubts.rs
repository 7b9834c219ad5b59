//! What keeps a timeline from being `healthy`, and what else its reader should know of the record.

use itertools::Itertools as _;

use super::{ChangeAt, Gap, Timeline};
use crate::{
    diagnose::WayPart,
    explain::Note,
    model::{FlowEvent, Focus, total},
    words::{count, length, list},
};

impl<'a> Timeline<'a> {
    pub(super) fn find_doubts(&self) -> Vec<Note> {
        let mut doubts = Vec::new();
        let unexplained = self.episodes.iter().filter(|episode| episode.finding().is_none()).count();
        if unexplained > 0 {
            doubts.push(format!(
                "The record shows no cause for {} of failures.",
                count(unexplained, "episode")
            ));
        }
        doubts.extend(self.describe_gaps());
        let reduced = self
            .recording
            .histories()
            .filter_map(|(node, history)| Some((history.reduced_because.as_ref()?, node)));
        for (why, nodes) in reduced.into_group_map().into_iter().sorted() {
            doubts
                .push(format!("On {}, drops and short connections went unseen, because {why}.", list(nodes)));
        }
        let coarse = self.recording.histories().flat_map(|(_, history)| &history.failures);
        if self.question.focus != Focus::Everything
            && self.episodes.is_empty()
            && coarse.filter(|count| count.event != FlowEvent::Unreplied).any(|count| {
                count.ends.server.is_none()
                    || (count.ends.client.is_none() && count.event != FlowEvent::Unaccepted)
            })
        {
            doubts.push("Some failures were too many to be counted by client and server, and may have been of this target.".to_owned());
        }
        doubts.extend(self.describe_refusals());
        if !self.recording.finished {
            doubts.push("The recording is cut short.".to_owned());
        }
        if doubts.is_empty() && self.episodes.is_empty() && self.working_connections == 0 {
            doubts.push("No connection of this target was seen to fail, and none to work.".to_owned());
        }
        doubts.into_iter().map(|why| Note::new("inconclusive", why)).collect()
    }

    /// Of routes that can refuse a call before it has a packet.
    fn describe_refusals(&self) -> Vec<String> {
        let standing = self.recording.histories().filter(|(_, history)| !history.refusals.is_empty());
        let standing = standing.map(|(node, history)| (list(&history.refusals), node)).into_group_map();
        let changed = self.changes().filter_map(|change| match change {
            ChangeAt::Node(node, own)
                if own.what.may_refuse_calls() && own.period.is_near(self.question.window, 0) =>
            {
                Some(node)
            }
            _ => None,
        });
        let changed =
            changed.filter(|node| !standing.values().flatten().contains(node)).unique().collect_vec();
        let mut doubts = standing
            .into_iter()
            .sorted()
            .map(|(refusals, nodes)| {
                format!("On {}, {refusals} can refuse a call before it has a packet.", list(nodes))
            })
            .collect_vec();
        if !changed.is_empty() {
            doubts.push(format!(
                "On {}, the routes changed in a way that can refuse a call before it has a packet.",
                list(changed)
            ));
        }
        doubts
    }

    fn describe_gaps(&self) -> Vec<String> {
        let reason = |gap: &Gap<'a>| self.recording.why_no_history(gap.node);
        let by_reason =
            self.gaps.iter().into_group_map_by(|gap| reason(gap)).into_iter().sorted_by_key(|(why, _)| *why);
        let described = by_reason.map(|(why, gaps)| {
            let nodes = list(gaps.iter().map(|gap| gap.node));
            let longest = gaps.iter().map(|gap| gap.period.length()).max().unwrap_or_default();
            match why {
                Some(why) => format!("Nothing is known of {nodes}: {why}."),
                None => format!(
                    "The record of {nodes} has {}. The longest is {}.",
                    count(gaps.len(), "gap"),
                    length(longest)
                ),
            }
        });
        described.collect()
    }

    pub(super) fn find_notes(&self) -> Vec<Note> {
        const SHOWN_CLOCK_ERROR_MS: u64 = 5000;
        let mut notes = vec![Note::not_tested(
            WayPart::Server,
            "A monitor does not read what connections carry, so DNS errors and HTTP errors are not in the record. Nor is a call that a route refused before it had a packet.",
        )];
        let uncounted = total(self.recording.histories().map(|(_, history)| history.uncounted));
        if uncounted > 0 {
            notes.push(Note::new(
                "lost-events",
                format!("{uncounted} connections or drops came too fast to be counted."),
            ));
        }
        for (node, history) in self
            .recording
            .histories()
            .filter(|(_, history)| history.clock_error_ms.unsigned_abs() >= SHOWN_CLOCK_ERROR_MS)
        {
            let (error, side) = (
                std::time::Duration::from_millis(history.clock_error_ms.unsigned_abs()),
                if history.clock_error_ms > 0 { "ahead of" } else { "behind" },
            );
            notes.push(Note::new(
                "clock",
                format!(
                    "The clock of {node} is {} {side} this machine's. Its times are corrected.",
                    length(error)
                ),
            ));
        }
        if !self.question.unread.is_empty() {
            notes.push(Note::new(
                "no-api",
                format!(
                    "The API's Events and changes are missing or incomplete: {}.",
                    self.question.unread.join("; ")
                ),
            ));
        }
        notes
    }
}
