use std::path::Path;

use itertools::Itertools as _;
use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::RngSeed,
};

use super::*;

/// One of the target's seeds, with a few bytes changed, removed or repeated, and perhaps cut short.
fn damaged(target: &str) -> impl Strategy<Value = Vec<u8>> + use<> {
    let files = Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds").join(target).read_dir().unwrap();
    let seeds: Vec<Vec<u8>> =
        files.map(|file| std::fs::read(file.unwrap().path()).unwrap()).sorted().collect();
    (select(seeds), vec(any::<(Index, u8, u8)>(), 0..4)).prop_map(|(mut bytes, edits)| {
        for (place, kind, byte) in edits {
            let Some(index) = (!bytes.is_empty()).then(|| place.index(bytes.len())) else { break };
            match kind % 8 {
                0 => bytes.truncate(index),
                1 => drop(bytes.drain(index..=index)),
                2 => bytes.extend_from_within(index..),
                3 => bytes.insert(index, b"\"'\\/:.[]{} \n"[usize::from(byte) % 12]),
                _ => bytes[index] = byte,
            }
        }
        bytes
    })
}

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn of_dns(input in damaged("dns")) {
        dns::check(&input);
    }

    #[test]
    fn of_frames(input in damaged("frames")) {
        frames::check(&input);
    }

    #[test]
    fn of_packets(input in damaged("packets")) {
        packets::check(&input);
    }

    #[test]
    fn of_rule_text(input in damaged("rule_text")) {
        rule_text::check(&input);
    }

    #[test]
    fn of_targets(input in damaged("targets")) {
        targets::check(&input);
    }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn of_recordings(input in prop_oneof![1 => damaged("recordings"), 4 => vec(any::<u8>(), 6..22)]) {
        recordings::check(&input);
    }
}
