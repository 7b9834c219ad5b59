//! From journeys to an answer.
//!
//! Each failed probe is shown to the rules in `causes` that apply to its ending, roots before their
//! symptoms, and the first that recognises its mechanism explains it. Explanations of one fault are merged into one finding. A probe that no
//! rule recognises stays unexplained: a wrong cause is worse than none.

mod causes;
mod changes;
mod codes;
mod comparison;
mod digest;
mod dns_step;
mod egress_proxy;
pub(crate) mod finding;
mod fix_command;
#[cfg(test)]
mod fix_tests;
pub(crate) mod hypothesis;
mod inconclusive;
mod later_steps;
mod loss;
pub(crate) mod needs;
mod notes;
mod proxies;
mod requests;
pub(crate) mod roots;
mod rule;
mod slowness;
mod steps;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use anyhow::Result;
use itertools::Itertools as _;
use serde::Serialize;

pub(crate) use self::digest::PairState;
pub use self::{
    codes::Cause,
    digest::{Digest, PartResult},
    finding::{Finding, Note},
    notes::limits_of_view,
    requests::{ClientRequest, RequestStep, StepKind, StepOutcome, Tested},
};
use self::{
    hypothesis::{ByDesign, Explanation, Hypothesis, merge},
    inconclusive::Unexplained,
};
pub use crate::case::{Case, translator};
use crate::{
    dns::survey::Survey,
    journey::{
        Journey, Origin, Outcome,
        measurement::{Measurement, Repeat},
    },
    model::{Aim, Goal, ProbeId, SourceKind},
    recording::{Mode, Recording, Role},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Healthy,
    Broken,
    Inconclusive,
}

impl Verdict {
    const fn of(findings: &[Finding], inconclusive: &[Note]) -> Self {
        match (findings.is_empty(), inconclusive.is_empty()) {
            (false, _) => Self::Broken,
            (true, false) => Self::Inconclusive,
            (true, true) => Self::Healthy,
        }
    }

    pub const fn exit_status(self) -> u8 {
        match self {
            Self::Healthy => 0,
            Self::Broken => 1,
            Self::Inconclusive => 3,
        }
    }
}

pub struct Diagnosis<'a> {
    pub case: Case<'a>,
    pub verdict: Verdict,
    /// The one that explains most first.
    pub findings: Vec<Finding>,
    /// Why the verdict is not `healthy`, or may be incomplete.
    pub doubts: Vec<Note>,
    pub notes: Vec<Note>,
    /// Probes that failed because they are meant to.
    pub by_design: HashSet<ProbeId>,
    /// What the findings were merged from.
    pub(crate) hypotheses: Vec<Hypothesis>,
    /// What the first of the notes were worded from.
    intended: Vec<ByDesign>,
    /// What the first of `doubts` were worded from.
    unexplained: Vec<Unexplained>,
    /// Those of a request's steps. Their findings, doubts and notes are among this one's.
    pub(crate) steps: Vec<Diagnosis<'a>>,
    pub(crate) survey: Option<Box<Survey<'a>>>,
    pub(crate) measurement: Measurement<'a>,
}

impl<'a> Diagnosis<'a> {
    pub fn of(recording: &'a Recording) -> Result<Self> {
        let case = Case::of(recording)?;
        let mut diagnosis = match Survey::of(recording).filter(|_| recording.part.is_none()) {
            survey @ Some(_) => steps::diagnose(&case, survey),
            None if recording.part.is_none()
                && recording.mode() == Mode::Trace
                && (recording.steps.is_used() || !recording.sealed.is_empty()) =>
            {
                steps::diagnose(&case, None)
            }
            None => Ok(Self::of_case(case, &HashSet::new())),
        }?;
        if diagnosis.verdict == Verdict::Healthy && recording.mode() != Mode::Watch {
            let cases = || diagnosis.parts().map(|part| &part.case);
            let doubt = inconclusive::node_lost(&diagnosis.case)
                .or_else(|| cases().find_map(inconclusive::despite_success));
            diagnosis.doubts.extend(doubt);
            diagnosis.verdict = Verdict::of(&diagnosis.findings, &diagnosis.doubts);
        }
        Ok(diagnosis)
    }

    /// `settled` are the probes that the rules about names have dealt with.
    fn of_case(case: Case<'a>, settled: &HashSet<ProbeId>) -> Self {
        let (recording, setup) = (case.recording, case.setup);
        // Whether a name works is for all its steps together to show.
        let is_about_name = matches!(setup.subject.goal, Goal::Name { .. }) && recording.dns.setup.is_some();
        let is_unused = is_about_name && case.journeys.iter().all(|each| settled.contains(&each.probe.id));
        let has_no_whole = setup.mode == Mode::Watch || is_unused || changes::is_replaced(&case);
        let mut hypotheses = if has_no_whole { Vec::new() } else { causes::of_the_whole(&case) };
        let (mut intended, mut by_design, mut unexplained) = (Vec::new(), HashSet::new(), Vec::new());
        let (mut changes, mut met_a_change) = (changes::of(&case), Vec::new());
        let measurement = Measurement::of(recording, &case.journeys);
        let measured = loss::conclude(&case, &measurement);
        hypotheses.extend(measured.hypotheses);
        // A tunnel's probes only serve to explain the ones that were lost in it.
        let failed =
            case.journeys.iter().filter(|journey| journey.has_failed() && journey.probe.aim != Aim::Tunnel);
        for journey in failed
            .filter(|journey| ![settled, &measured.settled].iter().any(|all| all.contains(&journey.probe.id)))
        {
            match (
                is_settled(journey).then(|| causes::explain(&case, journey)).flatten(),
                changes.remove(&journey.probe.id),
            ) {
                (Some(Explanation::ByDesign(reason)), _) => {
                    intended.push(reason);
                    by_design.insert(journey.probe.id);
                }
                (Some(Explanation::Fault(hypothesis)), None) => {
                    hypotheses.push(hypothesis.explaining(journey));
                }
                (None | Some(Explanation::Undecided), None) => unexplained.push(journey),
                (explanation, Some(change)) => met_a_change.push((journey, change, explanation)),
            }
        }
        // A fault that other probes prove is as good a cause for these.
        let mut disturbed = Vec::new();
        for (journey, change, explanation) in met_a_change {
            match explanation {
                Some(Explanation::Fault(hypothesis))
                    if hypotheses.iter().any(|proven| proven.is_like(&hypothesis)) =>
                {
                    hypotheses.push(hypothesis.explaining(journey));
                }
                _ => disturbed.push((change, journey)),
            }
        }
        let part = recording.part.as_ref().map(|part| part.index);
        let hypotheses = hypotheses
            .iter()
            .map(|hypothesis| hypothesis.or_its_root(&hypotheses).in_part(part))
            .collect_vec();
        let findings = merge::by_fault(hypotheses.clone());

        let unexplained = inconclusive::about(&case, &unexplained);
        let mut unclear = unexplained.iter().map(|each| each.note.clone()).collect_vec();
        unclear.extend(measured.doubts);
        unclear.extend(inconclusive::resent(&case));
        unclear.extend(inconclusive::skipped_node_ports(&case));
        unclear.extend(proxies::doubts(&case));
        unclear.extend(inconclusive::changed(&case, &disturbed));
        unclear.extend(notes::names::error_for_probe(&case).filter(|_| findings.is_empty()));
        let is_policy_isolated = intended.iter().any(|reason| reason.cause == Cause::NetworkPolicy);
        let repeats = measurement.repeats.iter().map(|each| &each.journey);
        let is_proven =
            case.journeys.iter().chain(repeats).any(|journey| proves_health(journey, is_policy_isolated))
                || (is_policy_isolated && matches!(recording.role(), Some(Role::Pair(_))));
        let is_left_to_steps = is_left_to_steps(&case);
        if findings.is_empty()
            && unclear.is_empty()
            && !(is_about_name || (is_proven || is_left_to_steps) && recording.finished)
        {
            unclear.push(inconclusive::nothing_proven(&case, is_policy_isolated));
        }
        let verdict = Verdict::of(&findings, &unclear);
        let intended = intended.into_iter().unique_by(|reason| reason.key).collect_vec();
        let notes = intended.iter().map(|reason| reason.note.clone());
        let notes = notes.chain(measured.notes).chain(notes::about(&case, verdict, &findings)).collect();
        let (steps, survey) = (Vec::new(), None);
        Self {
            case,
            verdict,
            findings,
            doubts: unclear,
            notes,
            by_design,
            hypotheses,
            intended,
            unexplained,
            steps,
            survey,
            measurement,
        }
    }

    /// This one and those of its steps. Each has journeys of its own.
    pub fn parts(&self) -> impl Iterator<Item = &Self> + Clone {
        std::iter::once(self).chain(&self.steps)
    }

    pub(crate) fn repeats(&self) -> impl Iterator<Item = (&Case<'a>, &Repeat<'a>)> + Clone {
        self.parts().flat_map(|part| part.measurement.repeats.iter().map(|repeat| (&part.case, repeat)))
    }

    /// That of the probe that replaces it, if one does.
    pub fn journey(&self, id: ProbeId) -> Option<(&Case<'a>, &Journey<'a>)> {
        self.parts().find_map(|part| Some((&part.case, part.case.journey_or_successor(id)?)))
    }

    /// Whether a packet was lost track of at a node where `--launch` would start an agent.
    pub fn suggests_launch(&self) -> bool {
        self.parts().flat_map(|part| &part.unexplained).any(|each| each.suggests_launch)
    }
}

/// Whether the steps that follow are to show that the target works.
fn is_left_to_steps(case: &Case) -> bool {
    let steps = &case.recording.steps;
    let has_steps = steps.call.is_some()
        || steps.routing.is_some()
        || !steps.roles.is_empty()
        || !steps.untested.is_empty();
    case.recording.part.is_none() && (!steps.dials.is_empty() || (case.journeys.is_empty() && has_steps))
}

/// Whether no rule explains this failure, or one only infers its cause.
pub(crate) fn is_unproven<'a>(case: &Case<'a>, journey: &Journey<'a>) -> bool {
    is_settled(journey)
        && causes::explain(case, journey)
            .is_none_or(|explanation| explanation.fault().is_some_and(|fault| fault.is_inferred()))
}

/// Whether enough is known of a failure to look for its cause.
fn is_settled(journey: &Journey) -> bool {
    // Otherwise it may not have got anywhere yet, or have gone on unreported.
    let is_over = journey.socket_end().is_some() || journey.origin() != Origin::Sent;
    let has_ended = journey.drop().is_some() || (is_over && journey.recording.lost_events() == 0);
    has_ended
        && journey.outcome != Outcome::NotSent
        && !journey.is_answered_too_late()
        && needs::are_read(journey)
}

/// NetworkPolicies never keep a pod from its own node or from itself, so those prove nothing.
pub(crate) fn proves_health(journey: &Journey, is_policy_isolated: bool) -> bool {
    let (source, last) = (&journey.probe.source, journey.last_of_request());
    let is_always_let_in = journey.arrived()
        && source.host == last.node
        && (source.kind == SourceKind::Node || source.netns == last.netns);
    journey.outcome.is_success()
        && !journey.is_padded()
        && journey.probe.aim != Aim::Unlisted
        && !journey.probe.aim.is_auxiliary()
        && !(is_policy_isolated && (is_always_let_in || matches!(journey.probe.aim, Aim::Kubelet(_))))
}
