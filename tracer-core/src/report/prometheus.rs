//! The answer in Prometheus' text format. Every metric is a gauge, and none has a timestamp, which a textfile may not.

use std::fmt::Write as _;

use itertools::Itertools as _;

use super::Answer;
use crate::{
    explain::{PairState, Verdict},
    journey::measurement::{Tally, by_backend, by_link},
    words::label,
};

/// Its labels, already written out, and its value.
type Sample = (String, f64);

fn ends(from: &str, to: &str) -> String {
    format!("{},{}", label("from", from), label("to", to))
}

fn gauge(text: &mut String, name: &str, help: &str, samples: impl IntoIterator<Item = Sample>) {
    for (index, (labels, value)) in samples.into_iter().unique_by(|(labels, _)| labels.clone()).enumerate() {
        if index == 0 {
            let _ = writeln!(text, "# HELP nettrace_{name} {help}\n# TYPE nettrace_{name} gauge");
        }
        let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
        let _ = writeln!(text, "nettrace_{name}{labels} {value}");
    }
}

pub fn render(answer: &Answer) -> String {
    let (mut text, results) = (String::new(), answer.results());
    let verdicts =
        [("healthy", Verdict::Healthy), ("broken", Verdict::Broken), ("inconclusive", Verdict::Inconclusive)];
    let verdicts =
        verdicts.map(|(word, verdict)| (label("verdict", word), (answer.verdict() == verdict).into()));
    gauge(&mut text, "verdict", "1 for the verdict of the run.", verdicts);
    let seconds = answer.recording().run.iter().map(|run| (String::new(), run.seconds));
    gauge(&mut text, "duration_seconds", "How long the run took.", seconds);
    let targets = results
        .iter()
        .filter_map(|each| Some((label("target", &each.name), (each.verdict? == Verdict::Healthy).into())));
    gauge(&mut text, "target_healthy", "1 if healthy, 0 if broken or inconclusive.", targets);
    let findings = results.iter().flat_map(|result| {
        result.findings.iter().map(move |each| {
            (format!("{},{}", label("target", &result.name), label("cause", &each.cause.code())), 1.0)
        })
    });
    gauge(&mut text, "finding", "1 for each cause that was found for a target.", findings);
    if let Answer::Digest(digest) = answer {
        let tested = digest.pairs().into_iter().filter(|(_, state)| *state != PairState::Isolated);
        let pairs = tested.map(|((from, to), state)| (ends(from, to), (state == PairState::Ok).into()));
        gauge(&mut text, "pair_healthy", "1 if the pod network leads from one node to the other.", pairs);
    }
    let repeats = answer.repeats();
    let links =
        by_link(repeats.iter().copied()).into_iter().map(|((from, to), tally)| (ends(from, to), tally));
    tallies(&mut text, "link", &links.collect_vec());
    let backends = by_backend(repeats)
        .into_iter()
        .map(|(address, tally)| (label("address", &address.to_string()), tally));
    tallies(&mut text, "backend", &backends.collect_vec());
    text
}

fn tallies(text: &mut String, kind: &str, all: &[(String, Tally)]) {
    let each = |value: fn(&Tally) -> u32| {
        all.iter().map(move |(labels, tally)| (labels.clone(), value(tally).into()))
    };
    gauge(text, &format!("{kind}_probes_sent"), "Repeats that were sent.", each(|tally| tally.sent));
    gauge(text, &format!("{kind}_probes_lost"), "Repeats that were lost.", each(|tally| tally.lost));
    let times = itertools::iproduct!(all, [50, 90, 99]).filter_map(|((labels, tally), percent)| {
        Some((format!("{labels},percentile=\"{percent}\""), tally.percentile(percent)?.as_secs_f64()))
    });
    gauge(text, &format!("{kind}_round_trip_seconds"), "Percentiles of the round trip.", times);
}
