//! What was found to work, which tells the reader where not to look.

use std::collections::HashSet;

use itertools::Itertools as _;
use maud::{Markup, html};

use super::section;
use crate::{
    case::Case,
    explain::{Diagnosis, Digest, PairState, PartResult, StepKind, StepOutcome, Verdict},
    journey::Journey,
    model::{Aim, ProbeId},
    report::{Answer, text},
    words::{count, list, printable},
};

pub fn draw(answer: &Answer) -> Markup {
    let lines = match answer {
        Answer::Single(diagnosis) => of_trace(diagnosis),
        Answer::Digest(digest) => of_check(digest),
    };
    let contents =
        html! { @if !lines.is_empty() { ul.works { @for line in &lines { li { (printable(line)) } } } } };
    section("healthy", "Found healthy", &contents)
}

fn sentence(start: &str, names: Vec<String>) -> Option<String> {
    (!names.is_empty()).then(|| format!("{start} {}.", list(names)))
}

fn of_trace(diagnosis: &Diagnosis) -> Vec<String> {
    let requests = diagnosis.requests();
    let first = diagnosis.parts().flat_map(|part| part.case.journeys.iter().map(|each| (&part.case, each)));
    let journeys = first.chain(diagnosis.repeats().map(|(case, repeat)| (case, &repeat.journey)));
    let journeys = journeys
        .filter(|(_, journey)| !journey.probe.aim.is_auxiliary() && !journey.probe.aim.is_way_back())
        .collect_vec();
    // A server can answer every handshake and still be the cause.
    let failed_steps = requests
        .iter()
        .flat_map(|each| &each.steps)
        .filter(|step| step.outcome == StepOutcome::Failed && !matches!(step.kind, StepKind::Connect(_)));
    let blamed: HashSet<&ProbeId> = (diagnosis.findings.iter().flat_map(|finding| &finding.probes))
        .chain(failed_steps.flat_map(|step| &step.probes))
        .collect();
    let is_fine = |journey: &Journey| journey.outcome.is_success() && !blamed.contains(&journey.probe.id);
    let all_fine = |name: &dyn Fn(&Case, &Journey) -> Option<String>| {
        let named =
            journeys.iter().filter_map(|&(case, journey)| Some((name(case, journey)?, is_fine(journey))));
        let groups =
            named.into_group_map().into_iter().filter(|(_, fine)| fine.iter().all(|&is_fine| is_fine));
        groups.map(|(name, _)| name).sorted().collect_vec()
    };
    let resolved = requests.iter().filter(|request| {
        matches!(request.steps[0].kind, StepKind::Resolve(_)) && request.steps[0].outcome == StepOutcome::Ok
    });
    let backend = |case: &Case, journey: &Journey| {
        (journey.probe.aim == Aim::Endpoint || journey.dnat().is_some())
            .then(|| case.named(journey.destination()))
    };
    let lines = [
        sentence(
            "The name resolves for",
            resolved.map(|request| text::requests::label(request.source)).collect(),
        ),
        sentence(
            "Every probe got through from",
            all_fine(&|_, journey| Some(text::requests::label(&journey.probe.source))),
        ),
        // The API server's own call is no probe, and may be all that fails.
        sentence("Every probe got through to", all_fine(&backend)).filter(|_| {
            diagnosis.case().recording.steps.dials.is_empty() || diagnosis.verdict == Verdict::Healthy
        }),
    ];
    lines.into_iter().flatten().collect()
}

fn of_check(digest: &Digest) -> Vec<String> {
    if digest.whole.setup.mode != crate::recording::Mode::Check {
        return Vec::new();
    }
    let healthy =
        digest.service_parts().filter(|part| part.verdict == Verdict::Healthy && !part.is_untested());
    let (services, pairs) = (healthy.map(PartResult::name).collect_vec(), digest.pairs());
    let working = pairs.values().filter(|&&state| state == PairState::Ok).count();
    let lines = [
        sentence(&format!("{}:", count(services.len(), "Service")), services),
        (working > 0)
            .then(|| format!("{working} of {} between nodes.", count(pairs.len(), "tested direction"))),
    ];
    lines.into_iter().flatten().collect()
}
