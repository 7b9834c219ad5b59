//! The diagnosis of a trace that has steps: each part is diagnosed by itself, and the rules about names
//! have the first word on the queries.

use std::collections::HashSet;

use anyhow::Result;
use itertools::Itertools as _;

use super::{
    Case, Diagnosis, Note, Verdict,
    dns_step::{ConclusionKind, DnsStep},
    hypothesis::{Hypothesis, merge},
    inconclusive, notes,
};
use crate::{
    dns::survey::Survey,
    model::{Goal, ProbeId},
};

pub fn diagnose<'a>(whole: Case<'a>, survey: Survey<'a>) -> Result<Diagnosis<'a>> {
    let recording = whole.recording;
    let cases: Vec<Case> = recording.sealed.iter().map(Case::of).collect::<Result<_>>()?;
    let step = DnsStep { survey: &survey, whole: &whole, cases: &cases };
    let conclusions = step.conclusions();
    let settled = step.settled_probes(&conclusions);
    let parts = cases.iter().map(|case| Ok(Diagnosis::of_case(Case::of(case.recording)?, &settled)));
    let parts: Vec<Diagnosis> = parts.collect::<Result<_>>()?;
    let mut by_design: HashSet<ProbeId> = parts.iter().flat_map(|part| &part.by_design).copied().collect();

    let (mut hypotheses, mut doubts, mut remarks): (Vec<Hypothesis>, Vec<Note>, Vec<Note>) =
        Default::default();
    for conclusion in conclusions {
        match conclusion.kind {
            ConclusionKind::Fault(hypothesis) => {
                let explaining = conclusion.probes.iter().filter_map(|&id| step.journey(id));
                let mut explaining =
                    explaining.map(|(_, journey)| hypothesis.clone().explaining_query(journey)).peekable();
                hypotheses.extend(explaining.peek().is_none().then(|| *hypothesis.clone()));
                hypotheses.extend(explaining);
            }
            ConclusionKind::Unclear(note) => doubts.push(note),
            ConclusionKind::NoFault(note) => {
                by_design.extend(conclusion.probes);
                remarks.push(note);
            }
        }
    }
    hypotheses.extend(
        parts
            .iter()
            .flat_map(|part| &part.hypotheses)
            .map(|each| each.clone().evidence(each.probe.and_then(|id| step.describe_upstream(id)))),
    );
    let unproven = notes::names::unproven(&step, &by_design);

    let mut diagnosis = Diagnosis::of_case(whole, &settled);
    diagnosis.hypotheses.extend(hypotheses);
    diagnosis.findings = merge::by_fault(diagnosis.hypotheses.clone());
    // Where the Service's own probes and the queries fail alike, once is enough.
    let own: Vec<_> = diagnosis.unexplained.iter().map(|each| each.key).collect();
    for part in &parts {
        let is_repeat =
            |note: &&Note| part.unexplained.iter().any(|each| each.note == **note && own.contains(&each.key));
        doubts.extend(part.doubts.iter().filter(|note| !is_repeat(note)).cloned());
        remarks.extend(part.notes.iter().cloned());
    }
    diagnosis.doubts.extend(doubts.into_iter().unique_by(|note| note.summary.clone()));
    if diagnosis.findings.is_empty() && diagnosis.doubts.is_empty() {
        let has_port = matches!(diagnosis.case.setup.subject.goal, Goal::Name { port: Some(_), .. });
        let has_called = parts.iter().any(|part| !part.is_dns_step());
        let is_cut_short =
            (!recording.finished).then(|| inconclusive::nothing_proven(&diagnosis.case, false));
        let has_no_address = (has_port && !has_called).then(|| {
            Note::new(inconclusive::CODE, "The name resolves to no address that a client can call.")
        });
        diagnosis.doubts.extend(is_cut_short.or(unproven).or(has_no_address));
    }
    diagnosis.verdict = Verdict::of(&diagnosis.findings, &diagnosis.doubts);
    let intended = diagnosis.intended.iter().map(|reason| reason.note.clone());
    let all = intended.chain(remarks).chain(notes::names::about(&survey));
    let all = all.chain(notes::about(&diagnosis.case, diagnosis.verdict, &diagnosis.findings));
    diagnosis.notes = all.unique_by(|note| note.summary.clone()).collect();
    diagnosis.by_design.extend(by_design);
    (diagnosis.steps, diagnosis.survey) = (parts, Some(Box::new(survey)));
    Ok(diagnosis)
}

impl Diagnosis<'_> {
    /// Whether this part holds the queries, as opposed to the calls that follow them.
    #[doc(hidden)]
    pub const fn is_dns_step(&self) -> bool {
        matches!(self.case.setup.subject.goal, Goal::Name { .. })
    }
}
