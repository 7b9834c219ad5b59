use std::{io::BufReader, net::SocketAddr, sync::Arc};

use flate2::bufread::GzDecoder;
use itertools::Itertools as _;
use jiff::Zoned;
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::{
    Timeline,
    changes::{self, MOST_IN_AN_AREA},
    counts,
    metrics::Metrics,
    parties::PodName,
    segment,
    window::{self, TypedWindow},
};
use crate::{
    diagnose::Verdict,
    model::{
        Area, Changed, Ends, Fact, FlowCount, FlowEvent, Holder, Interval, NodeChange, Period, Protocol,
    },
    recording::{
        Recording,
        format::{self, gzipped},
    },
    report::history::HistoryAnswer,
};

fn called(client: u32, server: u32, port: u16) -> FlowCount {
    let server = SocketAddr::from((server.to_be_bytes(), port));
    FlowCount::new(Ends::between(client.to_be_bytes().into(), server, Protocol::Tcp), FlowEvent::Called, 1)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 64, ..ProptestConfig::default() })]

    #[test]
    fn coarser_counts_fit_and_keep_their_total(ends in vec((0_u32..40, 0_u32..40, 0_u16..3), 0..400), most in 16_usize..100) {
        let all = ends.iter().map(|&(client, server, port)| called(client, server, port)).collect_vec();
        let bounded = counts::bounded(all, most);
        prop_assert!(bounded.len() <= most);
        prop_assert_eq!(bounded.iter().map(|each| each.times).sum::<u64>(), ends.len() as u64);
    }

    #[test]
    fn a_damaged_file_gives_only_what_was_written(place in 0_usize..400, flipped in 1_u8..) {
        let written = [1, 2].map(|id| Interval { id, traffic: vec![called(1, 2, 80)], ..Interval::default() });
        let mut bytes = [segment::header(), segment::member(&written[0]), segment::member(&written[1])].concat();
        let place = place % bytes.len();
        bytes[place] ^= flipped;
        prop_assert!(written.starts_with(&segment::read(&bytes).unwrap().collect_vec()));
    }
}

#[test]
fn a_scan_and_a_flood_leave_other_calls_as_they_are() {
    let (scan, flood) =
        ((0..5000).map(|port| called(1, 2, port)), (10..5000).map(|client| called(client, 3, 80)));
    let bounded = counts::bounded(scan.chain(flood).chain([called(4, 5, 443)]).collect(), 256);
    assert!(bounded.contains(&called(4, 5, 443)));
}

#[test]
fn a_later_version_is_refused_by_name() {
    let header = gzipped(br#"{"format":"nettrace-history","version":2}"#);
    assert!(segment::read(&header).err().unwrap().to_string().contains("up to version 1"));
}

#[test]
fn a_setting_that_flaps_leaves_room_for_other_changes() {
    let mut all = Vec::new();
    let flaps = (0..1000).map(|to| Changed::Setting { name: "flapping".to_owned(), from: 0, to });
    for (time_ms, what) in (0..).zip(flaps.chain([Changed::PodWiring, Changed::PodWiring])) {
        changes::add(&mut all, NodeChange::at(time_ms, what, None), MOST_IN_AN_AREA);
    }
    let folded = all[MOST_IN_AN_AREA..].iter().map(|each| (each.what.clone(), each.times)).collect_vec();
    assert_eq!(folded, [(Changed::Many(Area::Settings), 936), (Changed::PodWiring, 2)]);
}

#[test]
fn a_workload_is_told_from_its_pods_name() {
    for (name, workload, shown) in [
        ("checkout-7d9c5b8f6d-x2x4z", "checkout", "deploy/shop/checkout"),
        ("agent-x2x4z", "agent", "pod/shop/agent-x2x4z"),
        ("backup-29845672-x2x4z", "backup", "pod/shop/backup-29845672-x2x4z"),
        ("db-0", "db", "pod/shop/db-0"),
        ("redis-cache", "redis-cache", "pod/shop/redis-cache"),
    ] {
        let pod = PodName { namespace: "shop", name };
        assert_eq!((pod.workload(), pod.to_string().as_str()), (workload, shown));
    }
}

#[test]
fn metrics_have_a_bounded_number_of_series() {
    let mut metrics = Metrics::default();
    for client in 0..3000_u32 {
        let holders = [(client.to_be_bytes().into(), Holder::Pod(format!("shop/app{client}")))].into();
        metrics.add_interval(&Interval {
            holders,
            traffic: vec![called(client, 0, 80)],
            ..Interval::default()
        });
    }
    let text = metrics.render();
    assert_eq!(text.matches("nettrace_connections_total{").count(), 201);
    assert!(text.contains("{namespace=\"other\",workload=\"other\"} 2800\n"), "{text}");
}

/// The day after the clocks went back there.
fn read(since: &str, at: Option<&str>) -> Result<[String; 2], String> {
    let now: Zoned = "2026-10-26T09:00+01:00[Europe/Berlin]".parse().unwrap();
    let Period { first_ms, last_ms } =
        TypedWindow { since, until: None, at }.read(&now).map_err(|error| format!("{error:#}"))?;
    Ok([first_ms, last_ms].map(|time_ms| window::shown(time_ms, now.time_zone())))
}

#[test]
fn times_are_read_in_the_users_zone() {
    for (typed, meant) in [
        ("2h", "2026-10-26 07:00:00"),
        (" 90 min ago", "2026-10-26 07:30:00"),
        ("03:12", "2026-10-26 03:12:00"),
        ("3:12:30", "2026-10-26 03:12:30"),
        ("23:00", "2026-10-25 23:00:00"),
        ("2026-10-24", "2026-10-24 00:00:00"),
        ("2026-10-24 03:12", "2026-10-24 03:12:00"),
        ("2026-10-24T03:12:00Z", "2026-10-24 05:12:00"),
        ("2026-10-25 02:30+01:00", "2026-10-25 02:30:00"),
    ] {
        assert_eq!(read(typed, None).unwrap()[0], meant, "{typed}");
    }
    assert_eq!(read("2h", Some("03:12")).unwrap(), ["2026-10-26 03:02:00", "2026-10-26 03:22:00"]);
    assert_eq!(read("2h", Some("08:55")).unwrap()[1], "2026-10-26 09:00:00");
}

#[test]
fn a_time_that_is_ambiguous_or_to_come_is_refused() {
    for (typed, words) in
        [("2026-10-25 02:30", "the clocks changed"), ("2026-10-27", "in the future"), ("312", "such as 2h")]
    {
        let error = read(typed, None).unwrap_err();
        assert!(error.contains(words), "{error}");
    }
}

/// Recorded in the lab, while a rule came and went.
fn passing_rule() -> Recording {
    let bytes = include_bytes!("../../samples/history/passing-rule.ntr.gz");
    format::read(BufReader::new(GzDecoder::new(&bytes[..]))).unwrap()
}

#[test]
fn a_stored_history_keeps_its_answer() {
    let recording = passing_rule();
    let json = HistoryAnswer::of(&recording).unwrap().json();
    let [episode] = &json["findings"].as_array().unwrap()[..] else { panic!("{json:#}") };
    assert_eq!((&episode["cause"], &episode["connections"]), (&"firewall".into(), &8.into()));
    assert_eq!(episode["began_with"]["by"], "iptables-nft (pid 24110)");
    assert_eq!(episode["ended_with"]["time"], "2027-01-04T04:10:15Z");
}

#[test]
fn failures_without_their_evidence_have_no_cause() {
    let mut recording = passing_rule();
    for fact in Arc::make_mut(&mut recording.hosts)
        .values_mut()
        .flat_map(|record| record.facts.values_mut().flatten())
    {
        if let Fact::History(history) = fact {
            Arc::make_mut(history).evidence.clear();
        }
    }
    let timeline = Timeline::of(&recording).unwrap();
    assert!(!timeline.episodes.is_empty());
    assert_eq!(timeline.verdict, Verdict::Inconclusive);
}
