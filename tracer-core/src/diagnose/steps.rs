//! The diagnosis of a trace that has steps: each part is diagnosed by itself, and the rules about names
//! have the first word on the queries.

use std::collections::HashSet;

use anyhow::Result;
use itertools::Itertools as _;

use super::{
    Case, Diagnosis, Note, Verdict, causes,
    dns_step::{ConclusionKind, DnsStep},
    hypothesis::{Hypothesis, merge},
    inconclusive,
    later_steps::LaterSteps,
    notes,
};
use crate::{
    dns::survey::Survey,
    model::{Goal, ProbeId, Purpose},
};

pub fn diagnose<'a>(whole: &Case<'a>, survey: Option<Survey<'a>>) -> Result<Diagnosis<'a>> {
    let recording = whole.recording;
    let cases: Vec<Case> = recording.sealed.iter().map(Case::of).collect::<Result<_>>()?;
    let step = survey.as_ref().map(|survey| DnsStep { survey, whole, cases: &cases });
    let mut conclusions = step.as_ref().map(DnsStep::conclusions).unwrap_or_default();
    let mut settled = step.as_ref().map(|step| step.settled_probes(&conclusions)).unwrap_or_default();
    settled.extend(led_elsewhere_by_a_proxy(&cases, whole));
    let parts = cases.iter().map(|case| Ok(Diagnosis::of_case(Case::of(case.recording)?, &settled)));
    let parts: Vec<Diagnosis> = parts.collect::<Result<_>>()?;
    let mut diagnosis = Diagnosis::of_case(Case::of(recording)?, &settled);
    let has_cause = parts.iter().chain([&diagnosis]).any(|each| !each.findings.is_empty());
    let later = LaterSteps { whole, parts: &parts, has_cause };
    conclusions.extend(causes::of_steps(&later));

    let mut by_design: HashSet<ProbeId> = parts.iter().flat_map(|part| &part.by_design).copied().collect();

    let (mut hypotheses, mut doubts, mut remarks): (Vec<Hypothesis>, Vec<Note>, Vec<Note>) =
        Default::default();
    for conclusion in conclusions {
        match conclusion.kind {
            ConclusionKind::Fault(hypothesis) => {
                let explaining = conclusion
                    .probes
                    .iter()
                    .filter_map(|&id| cases.iter().find_map(|case| case.journey_or_successor(id)));
                let mut explaining =
                    explaining.map(|journey| hypothesis.clone().explaining_query(journey)).peekable();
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
        parts.iter().flat_map(|part| &part.hypotheses).map(|each| {
            each.clone().evidence(each.probe.and_then(|id| step.as_ref()?.describe_upstream(id)))
        }),
    );
    let unproven = step.as_ref().and_then(|step| notes::names::unproven(step, &by_design));
    let untested = notes::steps::untested(&later);
    diagnosis.hypotheses.extend(hypotheses);
    diagnosis.findings = merge::by_fault(diagnosis.hypotheses.clone());
    for finding in &mut diagnosis.findings {
        finding.evidence.extend(notes::steps::context(&later, finding));
    }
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
        diagnosis.doubts.extend(is_cut_short.or(unproven).or(has_no_address).or(untested));
    }
    diagnosis.verdict = Verdict::of(&diagnosis.findings, &diagnosis.doubts);
    let intended = diagnosis.intended.iter().map(|reason| reason.note.clone());
    let all = intended
        .chain(remarks)
        .chain(survey.iter().flat_map(notes::names::about))
        .chain(notes::steps::about(&later));
    let all = all.chain(notes::about(&diagnosis.case, diagnosis.verdict, &diagnosis.findings));
    let all =
        all.chain(diagnosis.notes.iter().filter(|note| super::loss::CODES.contains(&note.code)).cloned());
    diagnosis.notes = all.unique_by(|note| note.summary.clone()).collect();
    diagnosis.by_design.extend(by_design);
    (diagnosis.steps, diagnosis.survey) = (parts, survey.map(Box::new));
    Ok(diagnosis)
}

/// A mesh may send a call through a gateway of its own. If the real request got its answer, the direct way
/// that the probes took is not the client's.
fn led_elsewhere_by_a_proxy(cases: &[Case], whole: &Case) -> Vec<ProbeId> {
    let steps = &whole.recording.steps;
    let journeys = || cases.iter().chain([whole]).flat_map(|case| &case.journeys);
    let is_answered = |id: &ProbeId| {
        steps.requests.get(id).is_some_and(|request| request.purpose == Purpose::Front)
            && steps.results.get(id).is_some_and(|result| result.status.is_some_and(|status| status < 500))
    };
    let answered = journeys()
        .filter(|each| is_answered(&each.probe.id) && each.taken_at_source().is_some())
        .map(|each| (&each.probe.source, each.probe.to))
        .collect_vec();
    let direct =
        journeys().filter(|each| each.is_egress() && answered.contains(&(&each.probe.source, each.probe.to)));
    direct.map(|each| each.probe.id).collect()
}

impl Diagnosis<'_> {
    /// Whether this part holds the queries, as opposed to the calls that follow them.
    pub const fn is_dns_step(&self) -> bool {
        matches!(self.case.setup.subject.goal, Goal::Name { .. })
    }
}
