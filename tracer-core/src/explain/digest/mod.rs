//! The answer of a check, a watch or `app`: its parts' diagnoses, with each fault told once.

mod app;
mod check;
mod connections;
mod pairs;
mod part;
mod watch;

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};
use itertools::Itertools as _;

use super::{Account, Diagnosis, Finding, Note, Tested, Verdict, inconclusive, merge, notes};
use crate::{
    case::Case,
    journey::{Journey, measurement::Repeat},
    model::{Period, ProbeId, Service, Symptom},
    recording::{Count, Mode, Observation, Recording},
};

pub use self::{pairs::PairState, part::PartResult};

const MAX_UNCLEAR: usize = 5;

pub struct Digest<'a> {
    /// Has no journeys.
    pub whole: Case<'a>,
    pub parts: BTreeMap<u32, PartResult<'a>>,
    pub verdict: Verdict,
    pub findings: Vec<Finding>,
    pub doubts: Vec<Note>,
    pub notes: Vec<Note>,
}

impl<'a> Digest<'a> {
    pub fn of(recording: &'a Recording) -> Result<Self> {
        let setup = recording.setup.as_ref().context("the recording ends before its trace began")?;
        let (mut parts, mut accounts) = (BTreeMap::new(), Vec::new());
        // A whole trace has no number, and goes last.
        let numbered = (1 << 31..).zip(&recording.sealed);
        let numbered =
            numbered.map(|(spare, each)| (each.part.as_ref().map_or(spare, |part| part.index), each));
        for (index, sealed) in numbered.collect::<BTreeMap<_, _>>() {
            let (part, own) = PartResult::of(sealed)?;
            let counted = recording.counts.by_part.get(&index).and_then(|count| count.period);
            accounts.extend(own.into_iter().map(|each| Account {
                part: Some(index),
                period: counted,
                ..each
            }));
            parts.insert(index, part);
        }
        let whole = Case { recording, setup, journeys: Vec::new() };
        let unexplained = if setup.mode.observes() {
            connections::add(recording, &mut parts, &mut accounts)?
        } else {
            Vec::new()
        };
        let mut digest = Self {
            notes: notes::visibility(&whole),
            findings: if setup.mode == Mode::Check {
                merge::by_node(accounts)
            } else {
                merge::by_fault(accounts)
            },
            whole,
            parts,
            verdict: Verdict::Inconclusive,
            doubts: Vec::new(),
        };
        match setup.mode {
            Mode::Check => {
                digest.findings.sort_by_key(|finding| std::cmp::Reverse(finding.parts.len()));
                digest.conclude_check();
            }
            Mode::App => digest.conclude_app(unexplained),
            Mode::Watch | Mode::Trace => {
                let mut findings = std::mem::take(&mut digest.findings);
                findings.sort_by_key(|finding| std::cmp::Reverse(digest.count(&finding.parts).packets));
                digest.findings = findings;
                digest.conclude_watch(unexplained);
            }
        }
        if !recording.finished && digest.findings.is_empty() {
            digest.doubts.push(Note::new(
                inconclusive::CODE,
                "The run was stopped, or ran out of time or probes, before it had tested everything. Raise \
                 --timeout, or narrow it down.",
            ));
        }
        digest.verdict = Verdict::of(!digest.findings.is_empty(), !digest.doubts.is_empty());
        Ok(digest)
    }

    /// Lends a probe's journey, if a part has it.
    pub fn with_journey(&self, id: ProbeId, read: impl FnOnce(&Case, &Journey)) {
        let has_it = |part: &&PartResult| match &part.diagnosis {
            Some(diagnosis) => diagnosis.trace.journey(id).is_some(),
            None => part.recording.probes.contains_key(&id),
        };
        let Some(part) = self.parts.values().find(has_it) else { return };
        part.with_diagnosis(|diagnosis| {
            if let Some((case, journey)) = diagnosis.trace.journey(id) {
                read(case, journey);
            }
        });
    }

    pub(crate) fn repeats(&self) -> impl Iterator<Item = (&Case<'a>, &Repeat<'a>)> + Clone {
        self.parts.values().filter_map(|part| part.diagnosis.as_deref()).flat_map(Diagnosis::repeats)
    }

    pub fn tested(&self) -> Vec<Tested> {
        self.parts.values().flat_map(|part| part.tested.iter().copied()).sorted().dedup().collect()
    }

    pub fn services(&self, parts: &[u32]) -> Vec<String> {
        parts
            .iter()
            .filter_map(|part| self.parts[part].service())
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
            period: Period::spanning(counts.iter().filter_map(|(_, count)| count.period)),
        };
        std::cmp::max_by_key(sum(strayed), sum(ended), |count| count.packets)
    }

    fn symptom(&self, part: u32) -> Option<Symptom> {
        self.parts[&part].recording.observations().next().map(Observation::symptom)
    }
}
