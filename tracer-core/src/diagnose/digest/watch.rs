//! The doubts and notes of a watch.

use crate::diagnose::{Diagnosis, Note, inconclusive};
use crate::{
    model::{Goal, Symptom},
    words::{list, packets},
};
use itertools::Itertools as _;

use super::{Digest, MAX_UNCLEAR};

impl Digest<'_> {
    pub(super) fn conclude_watch(&mut self) {
        let counts = &self.whole.recording.counts;
        let counted = |notes: fn(&Diagnosis) -> Vec<Note>| {
            let unexplained = self.parts.iter().filter(|(_, part)| part.findings.is_empty());
            let all = unexplained
                .flat_map(|(&index, part)| notes(part).into_iter().map(move |note| (note, index)))
                .collect_vec();
            let distinct = all.iter().unique_by(|(note, _)| &note.summary).take(MAX_UNCLEAR);
            let with_count = |(note, _): &(Note, u32)| {
                let count = self.count(
                    &all.iter()
                        .filter(|(each, _)| each.summary == note.summary)
                        .map(|(_, part)| *part)
                        .collect_vec(),
                );
                Note {
                    summary: format!("{} ({})", note.summary, packets(count.packets, count.is_estimate)),
                    ..note.clone()
                }
            };
            distinct.map(with_count).collect_vec()
        };
        // A packet that strays for no reason of the Service's was sent there on purpose.
        let mut doubts = counted(|part| {
            let has_failed =
                part.case.journeys.iter().any(|each| each.probe.symptom() != Some(Symptom::Strayed));
            if has_failed && part.by_design.is_empty() { part.doubts.clone() } else { Vec::new() }
        });
        let mut notes = counted(|part| part.notes.clone());

        if counts.arrived == 0 && self.findings.is_empty() && doubts.is_empty() {
            let why = match counts.followed {
                _ if self.whole.setup.subject.goal == Goal::Everything => {
                    "No fault showed in the drops. That does not prove that any one Service answers."
                }
                0 => "No traffic of this target came by.",
                _ => "Packets came by, and no datagram or data was seen to arrive or to be answered.",
            };
            doubts.push(Note::new(inconclusive::CODE, why));
        }
        let hosts = self.whole.recording.hosts.iter();
        let dim =
            hosts.filter(|(_, host)| host.cannot_tell_drops_apart()).map(|(name, _)| name).collect_vec();
        if !dim.is_empty() {
            let why = "the kernel gives no reasons, and kernel.kptr_restrict hides its functions";
            doubts.push(Note::new(inconclusive::CODE, format!("Drops on {} go unseen: {why}.", list(dim))));
        }
        let note = |code, number: u64, what: &str| {
            (number > 0).then(|| Note::new(code, format!("{}{what}", packets(number, false))))
        };
        notes.extend(note("undiagnosed", counts.undiagnosed, " went missing or got dropped with no diagnosis: too few to tell, or past the limits. A narrower target helps."));
        notes.extend(note(
            "client-resets",
            counts.resets_by_clients,
            " from clients reset open connections, as health checks often do.",
        ));
        let unparsed = counts
            .unparsed
            .iter()
            .map(|(node, drop_info, number)| format!("{number} on {node} ({drop_info})"))
            .collect_vec();
        notes.extend((!unparsed.is_empty()).then(|| {
            Note::new(
                "other-protocols",
                format!(
                    "Drops of ICMP, later fragments and other protocols are only counted: {}.",
                    list(unparsed)
                ),
            )
        }));
        notes.extend((counts.unfollowed > 0).then(|| {
            Note::new(
                "not-tested",
                format!(
                    "{} of the target's addresses are past the limit, and were not watched.",
                    counts.unfollowed
                ),
            )
        }));
        self.notes.extend(notes);
        self.doubts = doubts;
    }
}
