//! The answer as JUnit XML: a test case for the target, or for each part of a check.

use itertools::Itertools as _;
use maud::html;

use super::Answer;
use crate::{
    explain::{Finding, Note, Verdict},
    words::printable,
};

enum Outcome<'a> {
    Passed,
    Failed(&'a [Finding]),
    Unclear(&'a [Note]),
    Skipped,
}

pub fn render(answer: &Answer) -> String {
    let results = answer.results().into_iter().map(|result| {
        let outcome = match result.verdict {
            None => Outcome::Skipped,
            Some(Verdict::Healthy) => Outcome::Passed,
            Some(Verdict::Broken) => Outcome::Failed(result.findings),
            Some(Verdict::Inconclusive) => Outcome::Unclear(result.doubts),
        };
        (result.name, outcome)
    });
    let mut cases = results.collect_vec();
    // A check that was cut short has no part that says so.
    if let Answer::Digest(digest) = answer
        && digest.verdict == Verdict::Inconclusive
    {
        cases.push(("the whole check".to_owned(), Outcome::Unclear(&digest.doubts)));
    }
    let number = |is: fn(&Outcome) -> bool| cases.iter().filter(|(_, outcome)| is(outcome)).count();
    let suite = html! {
        testsuite name="nettrace" tests=(cases.len())
            failures=(number(|each| matches!(each, Outcome::Failed(_))))
            errors=(number(|each| matches!(each, Outcome::Unclear(_))))
            skipped=(number(|each| matches!(each, Outcome::Skipped)))
            time=[answer.recording().run.as_ref().map(|run| format!("{:.3}", run.seconds))] {
            @for (name, outcome) in &cases {
                "\n" testcase classname="nettrace" name=(text(name)) {
                    @match outcome {
                        Outcome::Passed => {}
                        Outcome::Skipped => { skipped message="not probed" {} }
                        Outcome::Failed(findings) => {
                            failure type=(findings[0].cause.code()) message=(text(&findings[0].summary)) {
                                @for line in findings.iter().flat_map(lines) { (text(&line)) "\n" }
                            }
                        }
                        Outcome::Unclear(doubts) => {
                            error type="inconclusive" message=(text(&doubts[0].summary)) {
                                @for doubt in *doubts { (text(&doubt.summary)) "\n" }
                            }
                        }
                    }
                }
            }
            "\n"
        }
    };
    format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>{}</testsuites>\n", suite.into_string())
}

/// XML has no way to write these two, or most controls.
fn text(text: &str) -> String {
    printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

fn lines(finding: &Finding) -> Vec<String> {
    let cause = format!("Cause: {} [{}]", finding.summary, finding.cause.code());
    let evidence = finding.evidence.iter().map(|line| format!("- {line}"));
    [cause]
        .into_iter()
        .chain(evidence)
        .chain(format!("Fix: {}", finding.fix()).lines().map(str::to_owned))
        .collect()
}
