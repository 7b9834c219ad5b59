//! Requests, step by step: those that begin with no lookup, and those that were put to each backend.

use itertools::Itertools as _;

use crate::{
    explain::{ClientRequest, Diagnosis, RequestStep, StepKind, StepOutcome},
    model::Source,
    report::{
        BAD, FAINT, GOOD, PLAIN, STRONG,
        page::{Cell, Page},
    },
    words::time,
};

/// "pod shop-0 on nuc1".
pub fn label(source: &Source) -> String {
    match source.name.split_once('/') {
        Some((_, pod)) => format!("pod {pod} on {}", source.host),
        None => source.short_label(),
    }
}

fn outcome(step: &RequestStep) -> Cell {
    let (style, word) = match step.outcome {
        StepOutcome::Ok => (GOOD, "ok"),
        StepOutcome::Failed => (BAD, "failed"),
        StepOutcome::NotTried => (FAINT, "not tried"),
    };
    (style, word.to_owned())
}

fn is_real(request: &ClientRequest) -> bool {
    request.steps.iter().any(|step| matches!(step.kind, StepKind::Http(Some(_))))
}

/// Only a real request has its times shown, so that other sources that fare alike can share their lines.
pub fn rows(request: &ClientRequest) -> Vec<Vec<Cell>> {
    let row = |step: &RequestStep| {
        let took = is_real(request).then(|| (FAINT, step.time.map(time).unwrap_or_default()));
        [(PLAIN, step.kind.word().to_owned()), outcome(step)]
            .into_iter()
            .chain(took)
            .chain([(PLAIN, step.detail.clone())])
            .collect()
    };
    request.steps.iter().map(row).collect()
}

pub fn write(page: &mut Page, diagnosis: &Diagnosis) {
    let requests = if diagnosis.case().recording.steps.is_used() { diagnosis.requests() } else { Vec::new() };
    // A handshake alone is in the table already.
    let is_shown = |request: &&ClientRequest| {
        let is_in_table = request.steps.len() == 1 && diagnosis.case().setup.sources.contains(request.source);
        request.is_clients && !is_in_table && !matches!(request.steps[0].kind, StepKind::Resolve(_))
    };
    let blocks = requests
        .iter()
        .filter(is_shown)
        .map(|request| ((&request.to, rows(request)), label(request.source)))
        .collect_vec();
    for (index, (block @ (to, rows), _)) in blocks.iter().enumerate() {
        if !blocks[..index].iter().any(|(earlier, _)| earlier == block) {
            let sources = blocks.iter().filter(|(other, _)| other == block).map(|(_, label)| label);
            page.gap();
            page.line(&[(STRONG, format!("{} -> {to}", crate::words::list(sources)))]);
            page.columns(rows.clone());
        }
    }
}

pub fn write_backends(page: &mut Page, diagnosis: &Diagnosis) {
    let requests =
        if diagnosis.case().recording.steps.sends_requests() { diagnosis.requests() } else { Vec::new() };
    let row = |request: &ClientRequest| {
        let step = request.steps.iter().rfind(|step| step.outcome != StepOutcome::NotTried)?;
        let (case, journey) = diagnosis.trace.journey(*step.probes.first()?)?;
        let took = step.time.map(time).unwrap_or_default();
        Some(vec![
            (PLAIN, case.named(journey.probe.to)),
            (PLAIN, label(request.source)),
            outcome(step),
            (FAINT, took),
            (PLAIN, step.detail.clone()),
        ])
    };
    let rows = requests
        .iter()
        .filter(|request| !request.is_clients && is_real(request))
        .filter_map(row)
        .collect_vec();
    if !rows.is_empty() {
        page.gap();
        let head = ["backend", "asked directly by", "http", "time", "answer"]
            .map(|name| (FAINT, name.to_owned()))
            .to_vec();
        page.columns([head].into_iter().chain(rows).collect());
    }
}
