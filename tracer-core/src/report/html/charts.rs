//! The pictures of a request's steps, of the pairs of nodes, and of loss.

use itertools::Itertools as _;
use maud::{Markup, html};

use super::section;
use crate::{
    explain::{ClientRequest, Diagnosis, Digest, PairState, RequestStep, StepOutcome},
    journey::measurement::Tally,
    report::{Answer, text},
    words::{list, percent, printable, time},
};

/// Past this the picture is too large to read, and the JSON has every pair.
const MOST_NODES: usize = 64;
const MOST_BARS: usize = 40;

pub fn draw(answer: &Answer) -> Markup {
    let (first, tables) = match answer {
        Answer::Single(diagnosis) => (
            section("steps", "The request, step by step", &requests(diagnosis)),
            text::measurement::tables(diagnosis.repeats()),
        ),
        Answer::Digest(digest) => (
            section("pairs", "From node to node", &matrix(digest)),
            text::measurement::tables(digest.repeats()),
        ),
    };
    let loss = html! {
        @if let Some((tables, limit)) = tables {
            @for (title, rows) in tables.iter().filter(|(_, rows)| !rows.is_empty()) { (bars(title, rows, limit)) }
        }
    };
    html! { (first) (section("loss", "Loss and delay", &loss)) }
}

/// Clients whose steps end alike share a picture.
fn requests(diagnosis: &Diagnosis) -> Markup {
    let all = diagnosis.requests();
    let shown = all.iter().filter(|request| request.is_clients && request.steps.len() > 1).collect_vec();
    let course = |request: &ClientRequest| {
        let steps = request.steps.iter().map(|step| (step.kind.word(), step.outcome, step.detail.clone()));
        (request.to.clone(), steps.collect_vec())
    };
    html! {
        @for request in shown.iter().unique_by(|request| course(request)) {
            @let alike = shown.iter().filter(|other| course(other) == course(request));
            p.strong { (printable(&list(alike.map(|each| text::requests::label(each.source))))) " → " (printable(&request.to)) }
            ol.steps { @for each in &request.steps { (step(each)) } }
        }
    }
}

fn step(step: &RequestStep) -> Markup {
    let (class, outcome) = match step.outcome {
        StepOutcome::Ok => ("good", "✓ ok"),
        StepOutcome::Failed => ("bad", "✗ failed"),
        StepOutcome::NotTried => ("faint", "not tried"),
    };
    html! {
        li class=(class) {
            b { (step.kind.word()) } " " (outcome)
            @if let Some(took) = step.time { span.faint { " " (time(took)) } }
            p { (printable(&step.detail)) }
        }
    }
}

fn matrix(digest: &Digest) -> Markup {
    let pairs = digest.pairs();
    let is_ok = |node: &str| {
        pairs.iter().all(|(&(from, to), &state)| state == PairState::Ok || ![from, to].contains(&node))
    };
    let nodes = pairs.keys().flat_map(|&(from, to)| [from, to]).sorted().dedup().collect_vec();
    let left_out = nodes.len().saturating_sub(MOST_NODES);
    let nodes = nodes
        .into_iter()
        .sorted_by_cached_key(|node| left_out > 0 && is_ok(node))
        .take(MOST_NODES)
        .collect_vec();
    let look = |state: PairState| match state {
        PairState::Ok => ("good", "✓"),
        PairState::Failed => ("bad", "✗"),
        PairState::Unclear => ("unsure", "?"),
        PairState::Isolated => ("faint", "P"),
    };
    html! {
        @if !nodes.is_empty() {
            div.wide { table.matrix {
                tr { th { "from \\ to" } @for number in 1..=nodes.len() { th { (number) } } }
                @for (number, &from) in (1..).zip(&nodes) {
                    tr {
                        th { (number) " " (printable(from)) }
                        @for &to in &nodes {
                            @if let Some(&state) = pairs.get(&(from, to)) {
                                td class=(look(state).0) title=(printable(&format!("{from} to {to}: {}", state.word()))) { (look(state).1) }
                            } @else { td {} }
                        }
                    }
                }
            } }
            p.faint {
                "✓ works, ✗ fails, ? fails for an unknown reason, P stopped by a network policy. An empty cell was not probed."
                @if left_out > 0 { " " (left_out) " more nodes are in the JSON answer." }
            }
        }
    }
}

/// The longest bar is the worst loss, or twice the limit.
fn bars(title: &str, rows: &[(String, Tally)], limit: f64) -> Markup {
    let scale = rows.iter().map(|(_, tally)| tally.loss()).fold((2.0 * limit).max(0.01), f64::max);
    let along = |loss: f64| format!("{:.1}%", 100.0 * loss / scale);
    html! {
        h3 { "For each " (title) }
        @for (name, tally) in rows.iter().take(MOST_BARS) {
            @let class = match tally.lost { 0 => "good", _ if tally.loss() > limit => "bad", _ => "unsure" };
            div.bar {
                span { (printable(name)) }
                svg class=(class) height="14" role="img" aria-label={(percent(tally.loss())) " lost"} {
                    rect.lane width="100%" height="14" rx="3" {}
                    rect width=(along(tally.loss())) height="14" rx="3" {}
                    line x1=(along(limit)) x2=(along(limit)) y2="14" {}
                }
                span {
                    span class=(class) { (tally.lost) " of " (tally.sent) " lost (" (percent(tally.loss())) ")" }
                    @if let Some((median, slow)) = tally.percentile(50).zip(tally.percentile(99)) {
                        span.faint { ", median " (time(median)) ", p99 " (time(slow)) }
                    }
                }
            }
        }
        p.faint {
            "The line marks the limit of " (percent(limit)) "."
            @if rows.len() > MOST_BARS { " " (rows.len() - MOST_BARS) " more, which lose no more, are in the JSON answer." }
        }
    }
}
