//! Diagnoses of recordings taken in the lab. They need neither root nor a kernel.

use std::{collections::HashSet, fs::File, path::Path};

use clap::ValueEnum as _;
use flate2::read::GzDecoder;

use super::{Diagnosis, Verdict, finding::Cause};
use crate::{
    recording::{self, Entry, Recording},
    report,
};

/// Each sample's name, and its recording as it was written.
fn samples() -> impl Iterator<Item = (String, Recording)> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("samples/v1");
    std::fs::read_dir(directory).unwrap().map(|entry| {
        let path = entry.unwrap().path();
        let mut plain = tempfile::NamedTempFile::new().unwrap();
        std::io::copy(&mut GzDecoder::new(File::open(&path).unwrap()), &mut plain).unwrap();
        (path.file_prefix().unwrap().display().to_string(), recording::read(plain.path()).unwrap())
    })
}

#[test]
fn each_cause_has_a_sample_that_reads_as_before_and_an_entry_in_the_manual() {
    let mut found = HashSet::new();
    for (name, recording) in samples() {
        let diagnosis = Diagnosis::of(&recording).unwrap();
        found.extend(diagnosis.findings.iter().map(|finding| finding.cause));
        let text = anstream::adapter::strip_str(&report::text::answer(&diagnosis, false, 110)).to_string();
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
    for (name, mut recording) in samples() {
        let causes = |recording: &Recording| -> (HashSet<Cause>, Verdict) {
            let diagnosis = Diagnosis::of(recording).unwrap();
            (diagnosis.findings.iter().map(|finding| finding.cause).collect(), diagnosis.verdict)
        };
        let (right, _) = causes(&recording);
        for host in recording.hosts.keys().cloned().collect::<Vec<_>>() {
            recording.probes.values_mut().for_each(|probe| probe.sightings.retain(|(by, _)| *by != host));
            recording.apply(Entry::Blind { host: host.clone(), reason: "its agent stopped".to_owned() });
            let (found, verdict) = causes(&recording);
            assert!(found.is_subset(&right), "{name} without {host}: {found:?}");
            assert_ne!(verdict, Verdict::Healthy, "{name} without {host}");
        }
    }
}
