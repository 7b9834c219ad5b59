//! Diagnoses of recordings taken in the lab. They need neither root nor a kernel.

use std::{collections::HashSet, sync::Arc};

use clap::ValueEnum as _;
use itertools::Itertools as _;

use super::{Diagnosis, Verdict};
use crate::{
    diagnose::{Cause, Certainty},
    journey::{self, Journey},
    model::{Hook, Leg, Point, ProbeId, Sighting},
    protocol::Report,
    recording::{self, Entry, Mode, Recording},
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
        for finding in answer.findings() {
            let is_located = finding.certainty == Certainty::Located;
            assert_eq!(finding.candidates.is_empty(), !is_located, "{name}: {finding:#?}");
        }
        found.extend(answer.findings().iter().map(|finding| finding.cause));
        let text =
            anstream::adapter::strip_str(&report::terminal::render(&answer.page(false), 110)).to_string();
        insta::with_settings!({snapshot_path => "../../samples/answers", prepend_module_to_snapshot => false, omit_expression => true}, {
            insta::assert_snapshot!(name, text);
        });
    }
    for cause in Cause::value_variants() {
        assert!(found.contains(cause), "no sample shows {cause:?}");
    }
}

/// Its causes, and whether it calls the target healthy.
fn claims(recording: &Recording) -> HashSet<String> {
    let diagnosis = Diagnosis::of(recording).unwrap();
    // Only a watching node shows that a padded probe arrived.
    let is_hedged = diagnosis.notes.iter().any(|note| note.summary.contains("full-size packets"));
    let health = (diagnosis.verdict == Verdict::Healthy && !is_hedged).then(|| "healthy".to_owned());
    // That one claims no more than the drop that was seen.
    let causes =
        diagnosis.findings.iter().map(|finding| finding.cause).filter(|&cause| cause != Cause::KernelDrop);
    causes.map(Cause::code).chain(health).collect()
}

/// `lessen` gives each way in which a trace could have learnt less, with a name for it.
fn expect_no_new_claims(lessen: impl Fn(&str, &Recording) -> Vec<(String, Recording)>) {
    let mut wrong: Vec<String> = Vec::new();
    for (name, text) in crate::samples::all() {
        let whole = recording::format::read(text.as_bytes()).unwrap();
        if whole.mode() == Mode::Trace {
            let right = claims(&whole);
            for (how, recording) in lessen(&text, &whole) {
                wrong.extend(
                    claims(&recording).difference(&right).map(|claim| format!("{name} {how}: {claim}")),
                );
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

fn keeping(whole: &Recording, mut keep: impl FnMut(&(String, Sighting)) -> bool) -> Recording {
    let mut recording = whole.clone();
    recording.probes.values_mut().map(Arc::make_mut).for_each(|probe| probe.sightings.retain(&mut keep));
    recording
}

#[test]
fn a_node_that_went_blind_costs_certainty_and_adds_no_cause() {
    expect_no_new_claims(|_, whole| {
        let without = |hosts: Vec<&String>| {
            let mut recording = keeping(whole, |(by, _)| !hosts.contains(&by));
            for &host in &hosts {
                recording.apply(Entry::Blind { host: host.clone(), reason: "its agent stopped".to_owned() });
            }
            (format!("without {hosts:?}"), recording)
        };
        whole.hosts.keys().powerset().map(without).collect()
    });
}

#[test]
fn a_lost_event_is_never_read_as_a_lost_packet() {
    expect_no_new_claims(|_, whole| {
        let losing = |(host, percent): (&String, u8)| {
            let mut random = fastrand::Rng::with_seed(percent.into());
            let mut recording = keeping(whole, |(by, _)| by != host || random.u8(..100) >= percent);
            recording.apply(Entry::Report { host: host.clone(), report: Report::Flushed { lost: 1 } });
            (format!("with {percent}% lost on {host}"), recording)
        };
        itertools::iproduct!(whole.hosts.keys(), [10, 50, 90, 100]).map(losing).collect()
    });
}

#[test]
fn a_recording_that_is_cut_anywhere_is_read_up_to_there_and_adds_no_cause() {
    expect_no_new_claims(|text, _| {
        let (mut recording, mut cuts) = (Recording::default(), Vec::new());
        let lines = text.lines().skip(1).collect_vec();
        for (number, line) in lines[..lines.len() - 1].iter().enumerate() {
            let entry: Entry = serde_json::from_str(line).unwrap();
            let is_answer = matches!(&entry, Entry::Report { report, .. } if report.is_answer());
            recording.apply(entry);
            if recording.setup.is_some() && (is_answer || number % 200 == 0) {
                cuts.push((format!("cut after line {}", number + 2), recording.clone()));
            }
        }
        let in_a_line = recording::format::read(&text.as_bytes()[..text.len() - 3]).unwrap();
        assert!(!in_a_line.finished && in_a_line.probes == recording.probes);
        cuts
    });
}

#[test]
fn a_retransmission_that_takes_one_more_step_hides_no_drop() {
    const SECOND: u64 = 1_000_000_000;
    let (_, mut recording) = samples().find(|(name, _)| name == "bpf-drop-tc-on-tunnel").unwrap();
    for probe in recording.probes.values_mut().map(Arc::make_mut) {
        let is_drop = |(_, each): &&(String, Sighting)| matches!(&each.point, Point::Drop(drop_info) if drop_info.at_tc_ingress());
        let Some((host, drop)) = probe.sightings.iter().find(is_drop).cloned() else { continue };
        let extra = Sighting { point: Point::Confirm, at_ns: drop.at_ns + SECOND, ..drop.clone() };
        let again = Sighting { at_ns: drop.at_ns + SECOND + 1, ..drop };
        probe.sightings.extend([(host.clone(), extra), (host, again)]);
    }
    let diagnosis = Diagnosis::of(&recording).unwrap();
    assert!(diagnosis.findings[0].cause == Cause::BpfDrop && diagnosis.doubts.is_empty());
}

#[test]
fn a_probe_that_draws_the_same_port_and_goes_elsewhere_hides_no_traced_translation() {
    let has_traced_translation = |journey: &Journey| {
        journey
            .dnat()
            .is_some_and(|hop| hop.seen_by == [Hook::RuleTrace] && hop.node != journey.probe.source.host)
    };
    let mut checked = 0;
    for (name, mut recording) in samples() {
        let found = journey::all(&recording).into_iter().find(has_traced_translation);
        let Some(id) = found.map(|journey| journey.probe.id) else { continue };
        let mut later = recording.probes[&id].as_ref().clone();
        later.probe.id = ProbeId(u32::MAX);
        later.sightings.clear();
        recording.probes.insert(later.probe.id, Arc::new(later));
        assert!(has_traced_translation(&Journey::of(&recording, &recording.probes[&id])), "{name}");
        checked += 1;
    }
    assert!(checked > 0, "no sample has such a translation");
}

#[test]
fn a_reply_that_leaves_after_its_probe_has_given_up_is_not_called_lost() {
    const MINUTE: u64 = 60_000_000_000;
    let (_, mut recording) = samples().find(|(name, _)| name == "firewall-reply").unwrap();
    for probe in recording.probes.values_mut().map(Arc::make_mut) {
        let is_reply = |sighting: &Sighting| sighting.packet.leg == Leg::Reply;
        let has_drop =
            probe.sightings.iter().any(|(_, each)| is_reply(each) && matches!(each.point, Point::Drop(_)));
        let Some((server, _)) = probe.sightings.iter().find(|(_, each)| has_drop && is_reply(each)).cloned()
        else {
            continue;
        };
        probe.sightings.retain(|(host, each)| {
            !is_reply(each) || (*host == server && !matches!(each.point, Point::Drop(_)))
        });
        probe
            .sightings
            .iter_mut()
            .filter(|(_, each)| is_reply(each))
            .for_each(|(_, each)| each.at_ns += MINUTE);
    }
    let diagnosis = Diagnosis::of(&recording).unwrap();
    assert_eq!(diagnosis.verdict, Verdict::Inconclusive, "{:#?}", diagnosis.findings);
}
