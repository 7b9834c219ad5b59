//! The answer as one page that needs nothing else. It has no script, and maud escapes all text.

mod blocks;
mod charts;
mod dependencies;
mod healthy;
mod picture;
mod timeline;

use maud::{DOCTYPE, Markup, PreEscaped, html};

pub(super) use self::timeline::render as of_timeline;

use super::{
    Answer,
    page::{Block, Page},
    text,
};
use crate::{
    case::Case,
    diagnose::{Basis, Certainty},
    explain::{Finding, Note, Verdict},
    model::ProbeId,
    words::{count, list, printable},
};

/// The same blocks as on a terminal, in the same order.
pub fn render(page: &Page) -> String {
    let (title, about) = blocks::heading(page);
    document(
        &title,
        &html! { h1 { (title) } (about) (blocks::draw(page.blocks.get(1..).unwrap_or_default())) },
    )
}

/// The verdict and the causes first, then what shows them.
pub fn of_answer(answer: &Answer, verbose: bool) -> String {
    let (whole, doubts, notes) = match answer {
        Answer::Single(diagnosis) => (diagnosis.case(), &diagnosis.doubts, &diagnosis.notes),
        Answer::Digest(digest) => (&digest.whole, &digest.doubts, &digest.notes),
    };
    let (mut heading, mut tables) = (Page::default(), Page::default());
    text::heading(&mut heading, whole.recording, whole.setup);
    match answer {
        Answer::Single(diagnosis) => text::tables(&mut tables, diagnosis, verbose),
        Answer::Digest(digest) => text::digest::tables(&mut tables, digest),
    }
    let (title, about) = blocks::heading(&heading);
    let (class, verdict) = badge(answer.verdict());
    let findings = || (1..).zip(answer.findings());
    let body = html! {
        header class={"verdict " (class)} {
            h1 { span.badge { (verdict) } " " (title) }
            @if !answer.findings().is_empty() {
                ol { @for (number, finding) in findings() {
                    li { a href={"#finding-" (number)} { (finding.cause.code()) } ": " (prose(&finding.summary)) }
                } }
            } @else if let Some(doubt) = doubts.first() {
                p { (prose(&doubt.summary)) }
            }
            @match answer {
                Answer::Single(diagnosis) => @if diagnosis.verdict == Verdict::Healthy {
                    p { (printable(&text::why_healthy(diagnosis))) }
                },
                Answer::Digest(digest) => p { (printable(&text::digest::totals(digest))) },
            }
        }
        (about)
        (run(whole))
        (dependencies::draw(whole))
        @for (number, each) in findings() { (finding(answer, number, each, verbose)) }
        @if !doubts.is_empty() {
            (section("unexplained", "What could not be explained", &html! {
                @for doubt in doubts { (note(doubt)) (path(answer, doubt.probe, verbose)) }
            }))
        }
        (charts::draw(answer))
        (healthy::draw(answer))
        @if let (Answer::Single(diagnosis), Verdict::Healthy) = (answer, answer.verdict()) {
            (section("path", "One probe's path", &path(answer, text::typical_probe(diagnosis), verbose)))
        }
        (section("results", "All results", &blocks::draw(&tables.blocks)))
        (section("notes", "Notes", &html! { @for each in notes { (note(each)) } }))
    };
    document(&title, &body)
}

/// Its class and its word.
const fn badge(verdict: Verdict) -> (&'static str, &'static str) {
    match verdict {
        Verdict::Healthy => ("good", "Healthy"),
        Verdict::Broken => ("bad", "Broken"),
        Verdict::Inconclusive => ("unsure", "Inconclusive"),
    }
}

fn document(title: &str, body: &Markup) -> String {
    let document = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "nettrace: " (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body { (body) }
        }
    };
    document.into_string()
}

/// Nothing, if it has no contents.
fn section(id: &str, title: &str, contents: &Markup) -> Markup {
    html! { @if !contents.0.is_empty() { section id=(id) { h2 { a href={"#" (id)} { (title) } } (contents) } } }
}

/// What stands between backticks is a command or a setting.
fn prose(text: &str) -> Markup {
    html! {
        @for (index, part) in printable(text).split('`').enumerate() {
            @if index % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

fn run(whole: &Case) -> Markup {
    let (recording, setup) = (whole.recording, whole.setup);
    let nodes = recording.known_hosts().map(|(name, _)| name);
    let command = format!("{}{}", setup.command, setup.reach().unwrap_or_default());
    html! {
        dl {
            @if let Some(run) = &recording.run {
                dt { "When" } dd { (printable(&run.started)) ", for " (format!("{:.1} s", run.seconds)) }
                dt { "Version" } dd { "nettrace " (printable(&run.version)) }
            }
            dt { "Command" } dd { code { (printable(&command)) } }
            @if let Some(context) = &setup.subject.cluster.context { dt { "Context" } dd { (printable(context)) } }
            dt { "Nodes" } dd { (printable(&list(nodes))) }
        }
    }
}

fn name(finding: &Finding) -> String {
    let place = if finding.node.is_some() { format!(" on {}", list(&finding.nodes)) } else { String::new() };
    printable(&format!("{}{place}", finding.cause.code()))
}

fn finding(answer: &Answer, number: usize, finding: &Finding, verbose: bool) -> Markup {
    let affected = match answer {
        Answer::Single(diagnosis) => text::affected_backends(diagnosis, finding)
            .or_else(|| Some(count(finding.probes.len(), "probe")).filter(|_| !finding.probes.is_empty())),
        Answer::Digest(digest) => text::digest::affected(digest, finding),
    };
    let basis = match finding.basis {
        Basis::Observed => "Observed",
        Basis::Inferred => "Inferred from the state of a node or the API",
    };
    let contents = html! {
        p { (prose(&finding.summary)) }
        p.tags { @if let Some(affected) = affected { span { "Affects " (printable(&affected)) } } @if let Some(period) = finding.period { span { (text::period_in_words(period)) } }
            span { (basis) } }
        @match finding.certainty {
            Certainty::Proven => h3 { "Fix" },
            Certainty::Located => {
                h3 { "Could be" }
                ul { @for candidate in &finding.candidates { li { (prose(&candidate.to_string())) } } }
            }
        }
        p { (prose(&finding.advice)) }
        @for (heading, commands) in finding.command_groups() {
            @if let Some(heading) = heading { p { (printable(&heading)) } }
            @for command in commands { pre { (printable(command)) } }
        }
        h3 { "Evidence" }
        ul { @for line in &finding.evidence { li { (prose(line)) } } }
        (path(answer, finding.probes.first().copied(), verbose))
    };
    section(&format!("finding-{number}"), &format!("Cause {number}: {}", name(finding)), &contents)
}

fn note(note: &Note) -> Markup {
    html! {
        p { (prose(&note.summary)) }
        @if let Some(command) = &note.next { p { "To find out more:" } pre { (printable(command)) } }
    }
}

fn path(answer: &Answer, probe: Option<ProbeId>, verbose: bool) -> Markup {
    let mut page = Page::default();
    if let Some(id) = probe {
        answer.with_journey(id, |case, journey| text::path::write(&mut page, case, journey, verbose));
    }
    page.blocks.retain(|block| !matches!(block, Block::Gap));
    blocks::draw(&page.blocks)
}
