//! The answer of a check or a watch: its parts' diagnoses, with each fault told once.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};
use itertools::Itertools as _;

use super::{Case, Diagnosis, Finding, Note, Verdict, doubts, finding, notes};
use crate::{
    journey::Journey,
    model::{Goal, ProbeId, Service, Symptom},
    recording::{Count, Mode, Recording},
    words::{count, list, packets},
};

const MAX_DOUBTS: usize = 5;

pub struct Digest<'a> {
    /// Has no journeys.
    pub whole: Case<'a>,
    pub parts: BTreeMap<u32, Diagnosis<'a>>,
    pub verdict: Verdict,
    pub findings: Vec<Finding>,
    pub doubts: Vec<Note>,
    pub notes: Vec<Note>,
}

impl<'a> Digest<'a> {
    pub fn of(recording: &'a Recording) -> Result<Self> {
        let setup = recording.setup.as_ref().context("the recording ends before its trace began")?;
        let diagnose =
            |part: &'a Recording| Ok((part.part.as_ref().map_or(0, |part| part.index), Diagnosis::of(part)?));
        let parts: BTreeMap<u32, Diagnosis> = recording.sealed.iter().map(diagnose).collect::<Result<_>>()?;
        let blames = parts.values().flat_map(|part| part.blames.iter().cloned()).collect();
        let whole = Case { recording, setup, journeys: Vec::new() };
        let mut digest = Self {
            notes: notes::sight(&whole),
            findings: if setup.mode == Mode::Check {
                finding::merge_by_node(blames)
            } else {
                finding::merge(blames)
            },
            whole,
            parts,
            verdict: Verdict::Inconclusive,
            doubts: Vec::new(),
        };
        if setup.mode == Mode::Check {
            digest.findings.sort_by_key(|finding| std::cmp::Reverse(finding.parts.len()));
            digest.conclude_check();
        } else {
            let mut findings = std::mem::take(&mut digest.findings);
            findings.sort_by_key(|finding| std::cmp::Reverse(digest.count(&finding.parts).packets));
            digest.findings = findings;
            digest.conclude_watch();
        }
        if !recording.finished && digest.findings.is_empty() {
            digest.doubts.push(Note::new(
                doubts::CODE,
                "It was stopped, or ran out of time or of probes, before all was looked at.",
            ));
        }
        digest.verdict = Verdict::of(&digest.findings, &digest.doubts);
        Ok(digest)
    }

    pub fn journey(&self, id: ProbeId) -> Option<(&Case<'a>, &Journey<'a>)> {
        self.parts.values().find_map(|part| Some((&part.case, part.case.journey(id)?)))
    }

    pub fn services(&self, parts: &[u32]) -> Vec<String> {
        parts
            .iter()
            .filter_map(|part| self.parts[part].case.service())
            .map(Service::full_name)
            .sorted()
            .dedup()
            .collect()
    }

    /// In a watch. A packet that strayed or got no answer may be among the dropped too, so those are not added up.
    pub fn count(&self, parts: &[u32]) -> Count {
        let counts = parts
            .iter()
            .filter_map(|part| Some((self.symptom(*part), *self.whole.recording.counts.by_part.get(part)?)));
        let (strayed, ended): (Vec<_>, Vec<_>) =
            counts.partition(|(symptom, _)| matches!(symptom, Some(Symptom::Strayed | Symptom::Unanswered)));
        let sum = |counts: Vec<(Option<Symptom>, Count)>| Count {
            packets: counts.iter().map(|(_, count)| count.packets).sum(),
            is_estimate: counts.iter().any(|(_, count)| count.is_estimate),
            out_of: counts.iter().map(|(_, count)| count.out_of).sum::<Option<u64>>().filter(|&all| all > 0),
        };
        std::cmp::max_by_key(sum(strayed), sum(ended), |count| count.packets)
    }

    fn symptom(&self, part: u32) -> Option<Symptom> {
        self.parts[&part].case.journeys.first()?.probe.symptom()
    }

    /// In a check: nothing was sent to it, and the API shows no fault.
    pub fn is_untested(part: &Diagnosis) -> bool {
        part.case.journeys.is_empty() && part.findings.is_empty()
    }

    fn conclude_check(&mut self) {
        let name = |part: &Diagnosis| part.case.service().map(Service::full_name).unwrap_or_default();
        let (untested, tested): (Vec<_>, Vec<_>) =
            self.parts.values().partition(|part| Self::is_untested(part));
        let unclear = tested.iter().filter(|part| part.verdict == Verdict::Inconclusive).collect_vec();
        let mut doubts = (unclear.iter().take(MAX_DOUBTS))
            .map(|part| Note {
                summary: format!("{}: {}", name(part), part.doubts[0].summary),
                ..part.doubts[0].clone()
            })
            .collect_vec();
        if let Some(rest) = unclear.get(MAX_DOUBTS..).filter(|rest| !rest.is_empty()) {
            doubts.push(Note::new(
                doubts::CODE,
                format!("As unclear: {}.", list(rest.iter().map(|part| name(part)))),
            ));
        }
        if tested.is_empty() {
            doubts.push(Note::new(doubts::CODE, "No Service could be probed."));
        }
        let by_code = tested
            .iter()
            .flat_map(|part| part.notes.iter().map(move |note| (note.code, (part, note))))
            .into_group_map();
        let notes = by_code.into_iter().sorted_by_key(|(code, _)| *code).map(|(code, alike)| {
            let (part, first) = alike[0];
            let others = alike.iter().map(|(part, _)| name(part)).unique().count() - 1;
            let more = if others == 0 {
                String::new()
            } else {
                format!(" The like holds for {}.", count(others, "more Service"))
            };
            Note::new(code, format!("{}: {}{more}", name(part), first.summary))
        });
        let mut notes = notes.collect_vec();
        if !untested.is_empty() {
            let names = list(untested.iter().map(|part| name(part)));
            notes.push(Note::new("not-tested", format!("Not probed, as DNS aliases or for want of a TCP or DNS port (--udp adds other UDP ports): {names}.")));
        }
        let untraced = self
            .whole
            .cluster()
            .nodes
            .iter()
            .filter(|node| !self.whole.recording.hosts.contains_key(&node.name));
        let untraced = untraced.map(|node| &node.name).collect_vec();
        if !untraced.is_empty() {
            notes.push(Note::new(
                "not-tested",
                format!("Not tested: traffic that starts on {}.", list(untraced)),
            ));
        }
        self.notes.extend(notes);
        self.doubts = doubts;
    }

    fn conclude_watch(&mut self) {
        let counts = &self.whole.recording.counts;
        let counted = |notes: fn(&Diagnosis) -> Vec<Note>| {
            let unexplained = self.parts.iter().filter(|(_, part)| part.findings.is_empty());
            let all = unexplained
                .flat_map(|(&index, part)| notes(part).into_iter().map(move |note| (note, index)))
                .collect_vec();
            let distinct = all.iter().unique_by(|(note, _)| &note.summary).take(MAX_DOUBTS);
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
            doubts.push(Note::new(doubts::CODE, why));
        }
        let hosts = self.whole.recording.hosts.iter();
        let dim =
            hosts.filter(|(_, host)| host.cannot_tell_drops_apart()).map(|(name, _)| name).collect_vec();
        if !dim.is_empty() {
            let why = "the kernel gives no reasons, and kernel.kptr_restrict hides its functions";
            doubts.push(Note::new(doubts::CODE, format!("Drops on {} go unseen: {why}.", list(dim))));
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
            .map(|(node, freed, number)| format!("{number} on {node} ({freed})"))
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
