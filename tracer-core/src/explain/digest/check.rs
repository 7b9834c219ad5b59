//! What a check leaves unclear, and its notes.

use itertools::{Either, Itertools as _};

use super::{Digest, MAX_UNCLEAR, PartResult};
use crate::{
    diagnose::{WayPart, health},
    explain::{Note, Verdict, gaps, inconclusive},
    recording::Role,
    words::{count, list},
};

impl<'a> Digest<'a> {
    pub(crate) fn service_parts(&self) -> impl Iterator<Item = &PartResult<'a>> + Clone {
        self.parts.values().filter(|part| part.service().is_some() && part.recording.title.is_none())
    }

    pub(super) fn conclude_check(&mut self) {
        if let Some(gap) = health::no_agents(&self.whole) {
            let reason = gaps::describe(&gap);
            return self.doubts.push(reason);
        }
        let (untested, tested): (Vec<_>, Vec<_>) = self.parts.values().partition(|part| part.is_untested());
        let unclear = tested.iter().filter(|part| part.verdict == Verdict::Inconclusive).collect_vec();
        let mut reasons = (unclear.iter().take(MAX_UNCLEAR))
            .map(|part| Note {
                summary: format!("{}: {}", part.name(), part.doubts[0].summary),
                ..part.doubts[0].clone()
            })
            .collect_vec();
        if let Some(rest) = unclear.get(MAX_UNCLEAR..).filter(|rest| !rest.is_empty()) {
            reasons.push(Note::new(
                inconclusive::CODE,
                format!("As unclear: {}.", list(rest.iter().map(|part| part.name()))),
            ));
        }
        reasons.extend(
            health::blind_nodes(&self.whole)
                .filter(|_| self.findings.is_empty() && unclear.is_empty())
                .as_ref()
                .map(gaps::describe),
        );
        if tested.is_empty() {
            reasons.push(Note::new(inconclusive::CODE, "No Service could be probed."));
        }
        let by_code = tested
            .iter()
            .flat_map(|part| part.notes.iter().map(move |note| (note.code, (part, note))))
            .filter(|(_, (_, note))| !self.notes.contains(note))
            .into_group_map();
        let notes = by_code.into_iter().sorted_by_key(|(code, _)| *code).map(|(code, alike)| {
            let (part, first) = alike[0];
            let others = alike.iter().map(|(part, _)| part.name()).unique().count() - 1;
            let more = if others == 0 {
                String::new()
            } else {
                format!(
                    " {} the same note.",
                    count(others, "more target") + if others == 1 { " has" } else { " have" }
                )
            };
            Note {
                untested: first.untested.clone(),
                ..Note::new(code, format!("{}: {}{more}", part.name(), first.summary))
            }
        });
        let mut notes = notes.collect_vec();
        let idle = |part: &PartResult| match part.recording.role() {
            Some(Role::ScaledToZero(workload)) => Some(format!("{} ({workload})", part.name())),
            _ => None,
        };
        let (traces, untested): (Vec<_>, Vec<_>) =
            untested.into_iter().partition(|part| part.recording.title.is_some());
        let unmade = |part: &PartResult| {
            Some(format!("Not tested: {}. {}", part.name(), part.doubts.first()?.summary))
        };
        notes.extend(traces.into_iter().filter_map(unmade).map(|what| Note::not_tested(WayPart::Path, what)));
        let (idle, untested): (Vec<_>, Vec<_>) =
            untested.into_iter().partition_map(|part| idle(part).map_or(Either::Right(part), Either::Left));
        if !idle.is_empty() {
            notes.push(Note::new(
                "scaled-to-zero",
                format!("Scaled to zero, and so not probed: {}.", list(idle)),
            ));
        }
        notes.extend(
            self.whole.recording.steps.unchecked.iter().map(|what| Note::not_tested(WayPart::Path, what)),
        );
        if !untested.is_empty() {
            let names = list(untested.iter().map(|part| part.name()));
            notes.push(Note::not_tested(
                WayPart::Path,
                format!(
                    "Not probed: {names}. A check leaves out DNS aliases, endpoints at public addresses, \
                     and without --udp, UDP ports other than DNS. `nettrace svc NAME` traces one."
                ),
            ));
        }
        let untraced = self
            .whole
            .cluster()
            .nodes
            .iter()
            .filter(|node| !self.whole.recording.hosts.contains_key(&node.name));
        let untraced = untraced.map(|node| &node.name).collect_vec();
        if !untraced.is_empty() {
            notes.push(Note::not_tested(
                WayPart::Client,
                format!("Not tested: traffic that starts on {}.", list(untraced)),
            ));
        }
        self.notes.extend(notes);
        self.doubts = reasons;
    }
}
