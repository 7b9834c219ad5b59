//! A trace's whole answer: the verdict, the findings, what stays unclear, and the notes.

use std::collections::HashSet;

use anyhow::Result;
use itertools::Itertools as _;

use super::{
    Account, Finding, Note, gaps,
    inconclusive::{self, Unexplained},
    merge, notes, quotes, stages,
};
use crate::{
    case::Case,
    diagnose::{Conclusion, Conclusions, Key, Mechanism, PartConclusions, Standing, Verdict},
    journey::measurement::Repeat,
    model::ProbeId,
    path::{Trace, TracePart},
    recording::Recording,
};

pub struct Diagnosis<'a> {
    pub trace: Trace<'a>,
    pub verdict: Verdict,
    /// The one that explains most first.
    pub findings: Vec<Finding>,
    /// Why the verdict is not `healthy`, or may be incomplete.
    pub doubts: Vec<Note>,
    pub notes: Vec<Note>,
    /// Probes that failed because they are meant to.
    pub by_design: HashSet<ProbeId>,
    /// What the findings were merged from.
    pub(super) accounts: Vec<Account>,
    /// The notes on failures that are meant to happen. Equal keys are one reason.
    pub(super) intended: Vec<(Key, Note)>,
    pub(super) unexplained: Vec<Unexplained>,
}

/// The conclusions in words, sorted by their standing.
#[derive(Default)]
struct Draft {
    accounts: Vec<Account>,
    doubts: Vec<Note>,
    intended: Vec<(Key, Note)>,
    harmless: Vec<Note>,
    unexplained: Vec<Unexplained>,
}

impl<'a> Diagnosis<'a> {
    pub fn of(recording: &'a Recording) -> Result<Self> {
        let trace = Trace::of(recording)?;
        let conclusions = Conclusions::of(&trace);
        let mut draft = Draft::default();
        draft.add_packets(&trace, &conclusions.packets[0]);
        conclusions.lookups.iter().chain(&conclusions.calls).for_each(|each| draft.add(&trace, each));
        conclusions.packets[1..].iter().for_each(|part| draft.add_packets(&trace, part));

        let later_steps = trace.later_steps(conclusions.packets.iter().any(PartConclusions::has_fault));
        let mut findings = merge::by_fault(draft.accounts.clone());
        for (steps, finding) in later_steps.iter().cycle().zip(&mut findings) {
            finding.evidence.extend(notes::steps::context(steps, finding));
        }
        let mut doubts = draft.doubts.into_iter().unique_by(|note| note.summary.clone()).collect_vec();
        // One reason for the verdict is enough.
        let mut not_tested = Vec::new();
        let described = conclusions.gaps.iter().map(|gap| (gap, gaps::describe(gap)));
        for (gap, note) in described.unique_by(|(_, note)| note.summary.clone()) {
            if gap.is_required && findings.is_empty() && doubts.is_empty() {
                doubts.push(note);
            } else {
                not_tested.push(Note { code: "not-tested", next: None, probe: None, ..note });
            }
        }
        let verdict = conclusions.verdict();
        let by_design = conclusions.by_design();

        let intended = draft.intended.into_iter().unique_by(|(key, _)| *key).collect_vec();
        let notes = intended.iter().map(|(_, note)| note.clone()).chain(draft.harmless).chain(not_tested);
        let notes = notes.chain(notes::of_trace(&trace, later_steps.as_ref(), verdict, &findings));
        let notes = notes.unique_by(|note| note.summary.clone()).collect();
        let Draft { accounts, unexplained, .. } = draft;
        Ok(Self { trace, verdict, findings, doubts, notes, by_design, accounts, intended, unexplained })
    }

    /// The target's own.
    pub const fn case(&self) -> &Case<'a> {
        &self.trace.whole.case
    }

    pub fn parts(&self) -> impl Iterator<Item = &TracePart<'a>> + Clone {
        self.trace.parts()
    }

    pub(crate) fn repeats(&self) -> impl Iterator<Item = (&Case<'a>, &Repeat<'a>)> + Clone {
        self.parts().flat_map(|part| part.measurement.repeats.iter().map(|repeat| (&part.case, repeat)))
    }

    /// Whether a packet was lost track of at a node where `--launch` would start an agent.
    pub fn suggests_launch(&self) -> bool {
        self.unexplained.iter().any(|each| each.suggests_launch)
    }
}

impl Draft {
    fn add(&mut self, trace: &Trace, conclusion: &Conclusion) {
        let words = stages::describe(trace, conclusion);
        match conclusion.blame.standing {
            Standing::Fault(certainty) => {
                self.accounts.extend(Account::all_of(trace, conclusion, certainty, words));
            }
            Standing::Intended => {
                let note = words.into_note();
                match conclusion.mechanism {
                    Mechanism::Packet(..) => {
                        self.intended.push((Key::of((note.code, conclusion.blame.key)), note));
                    }
                    _ => self.harmless.push(note),
                }
            }
            Standing::Harmless => self.harmless.push(words.into_note()),
            Standing::Unclear => {
                self.doubts.push(Note { probe: conclusion.probes.first().copied(), ..words.into_note() });
            }
        }
    }

    fn add_packets(&mut self, trace: &Trace, concluded: &PartConclusions) {
        let case = &concluded.part.case;
        for each in inconclusive::about(case, &concluded.unexplained) {
            // Where the Service's own probes and the queries fail alike, once is enough.
            if !self.unexplained.iter().any(|told| told.key == each.key) {
                let example = each.note.probe.and_then(|id| case.journey(id));
                let more =
                    example.map(|journey| quotes::of_unexplained(trace, case, journey)).unwrap_or_default();
                self.doubts.push(Note { summary: each.note.summary.clone() + &more, ..each.note.clone() });
                self.unexplained.push(each);
            }
        }
        concluded.conclusions.iter().for_each(|each| self.add(trace, each));
        self.doubts.extend(concluded.gaps.iter().map(gaps::describe));
    }
}
