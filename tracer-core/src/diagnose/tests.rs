//! Diagnoses of recordings taken in the lab. They need neither root nor a kernel.

use std::collections::HashSet;

use clap::ValueEnum as _;
use itertools::Itertools as _;

use super::{Diagnosis, Verdict, finding::Cause};
use crate::{
    recording::{self, Entry, Recording},
    report::{self, Answer},
};

fn samples() -> impl Iterator<Item = (String, Recording)> {
    crate::samples::all().map(|(name, text)| (name, recording::format::read(text.as_bytes()).unwrap()))
}

#[test]
fn each_cause_has_a_sample_that_reads_as_before_and_an_entry_in_the_manual() {
    let mut found = HashSet::new();
    for (name, recording) in samples() {
        let answer = Answer::of(&recording).unwrap();
        found.extend(answer.findings().iter().map(|finding| finding.cause));
        let text =
            anstream::adapter::strip_str(&report::terminal::render(&answer.page(false), 110)).to_string();
        insta::with_settings!({snapshot_path => "../../samples/answers", prepend_module_to_snapshot => false, omit_expression => true}, {
            insta::assert_snapshot!(name, text);
        });
    }
    for cause in Cause::value_variants() {
        assert!(found.contains(cause), "no sample shows {cause:?}");
        let heading = format!("\n### {}\n", cause.code());
        assert!(include_str!("../../../docs/causes.md").contains(&heading), "the manual lacks {cause:?}");
    }
}

#[test]
fn a_node_that_went_blind_costs_certainty_and_adds_no_cause() {
    let claims = |recording: &Recording| -> HashSet<String> {
        let diagnosis = Diagnosis::of(recording).unwrap();
        // Only a watching node shows that a padded probe arrived.
        let is_hedged = diagnosis.notes.iter().any(|note| note.summary.contains("full-size packets"));
        let health = (diagnosis.verdict == Verdict::Healthy && !is_hedged).then(|| "healthy".to_owned());
        // That one claims no more than the drop that was seen.
        let causes = diagnosis
            .findings
            .iter()
            .map(|finding| finding.cause)
            .filter(|&cause| cause != Cause::KernelDrop);
        causes.map(Cause::code).chain(health).collect()
    };
    let mut wrong = Vec::new();
    for (name, whole) in samples().filter(|(_, sample)| sample.sealed.is_empty()) {
        let right = claims(&whole);
        for hosts in whole.hosts.keys().powerset() {
            let mut recording = whole.clone();
            for &host in &hosts {
                recording
                    .probes
                    .values_mut()
                    .map(std::sync::Arc::make_mut)
                    .for_each(|probe| probe.sightings.retain(|(by, _)| by != host));
                recording.apply(Entry::Blind { host: host.clone(), reason: "its agent stopped".to_owned() });
            }
            wrong.extend(
                claims(&recording)
                    .difference(&right)
                    .map(|cause| format!("{name} without {hosts:?}: {cause:?}")),
            );
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}
