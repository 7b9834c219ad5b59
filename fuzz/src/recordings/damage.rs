//! Damages the lab's sample recordings, value by value.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::{LazyLock, OnceLock},
};

use flate2::read::GzDecoder;
use itertools::Itertools as _;
use nettrace_core::{protocol::frame, recording::format, report::Answer};
use serde_json::{Value, json};

const MAX_EDITS: usize = 8;
const MAX_RULE_HITS: usize = 60;

static SAMPLES: LazyLock<Vec<(PathBuf, OnceLock<Vec<Value>>)>> = LazyLock::new(|| {
    let directory = |version: u32| {
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../tracer-core/samples/v{version}"))
    };
    let files = (1..=format::VERSION).flat_map(|version| directory(version).read_dir().unwrap());
    files.map(|file| file.unwrap().path()).sorted().map(|path| (path, OnceLock::new())).collect()
});

/// With only the first probe and those that best show each finding, to be quick.
fn shortened(path: &Path) -> Vec<Value> {
    let text = io::read_to_string(GzDecoder::new(File::open(path).unwrap())).unwrap();
    let recording = format::read(text.as_bytes()).unwrap();
    let answer = Answer::of(&recording).unwrap();
    let telling = answer.findings().iter().flat_map(|finding| finding.probes.iter().take(2));
    let kept: Vec<Value> = telling.chain(recording.probes.keys().take(1)).map(|id| json!(id)).collect();

    let mut lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let mut hits = 0;
    lines.retain_mut(|line| {
        if let Some(Value::Array(probes)) = line.pointer_mut("/request/request/probe") {
            probes.retain(|probe| kept.contains(&probe["id"]));
        }
        let report = &line["report"]["report"];
        let is_hit = report["matched"].is_object();
        let is_irrelevant = is_hit && report["matched"]["verdict"] != "drop";
        hits += usize::from(is_irrelevant);
        let mut about = ["sent", "seen", "closed"].iter().filter_map(|kind| report[kind].get("probe"));
        about.all(|probe| kept.contains(probe)) && !(is_irrelevant && hits > MAX_RULE_HITS)
    });
    lines
}

/// The recipe's first byte picks the sample, and each five after it make one edit.
pub fn sample(recipe: &[u8]) -> Vec<u8> {
    let (&choice, edits) = recipe.split_first().unwrap_or((&0, &[]));
    let (path, lines) = &SAMPLES[usize::from(choice) % SAMPLES.len()];
    let mut lines = Value::Array(lines.get_or_init(|| shortened(path)).clone());
    for &[line, high, low, kind, other] in edits.as_chunks::<5>().0.iter().take(MAX_EDITS) {
        let count = lines.as_array().map_or(1, Vec::len);
        let Some(line) = lines.get_mut(usize::from(line) * count / 256) else { continue };
        let places = places(line, "");
        let place = &places[usize::from(u16::from_be_bytes([high, low])) % places.len()];
        let field = place.rsplit('/').next();
        let alike = places.iter().filter(|each| each.rsplit('/').next() == field).collect_vec();
        let twin = line.pointer(alike[usize::from(other) % alike.len()]).cloned().unwrap_or_default();
        match (kind % 4, line.pointer_mut(place)) {
            (0, _) => edit(&mut lines, kind / 4, other),
            (1, Some(value)) => *value = twin,
            (_, Some(value)) => edit(value, kind / 4, other),
            (_, None) => {}
        }
    }
    lines.as_array().into_iter().flatten().flat_map(frame).collect()
}

/// As JSON pointers.
fn places(value: &Value, own: &str) -> Vec<String> {
    let inner: Vec<(String, &Value)> = match value {
        Value::Array(items) => {
            items.iter().enumerate().map(|(index, item)| (index.to_string(), item)).collect()
        }
        Value::Object(fields) => {
            fields.iter().map(|(name, field)| (name.replace('/', "~1"), field)).collect()
        }
        _ => Vec::new(),
    };
    inner
        .into_iter()
        .flat_map(|(step, value)| places(value, &format!("{own}/{step}")))
        .chain([own.to_owned()])
        .collect()
}

fn edit(value: &mut Value, kind: u8, other: u8) {
    let pick = |choices: &[Value]| choices[usize::from(other) % choices.len()].clone();
    match value {
        Value::Array(items) if !items.is_empty() => {
            let index = usize::from(other) * items.len() / 256;
            match kind % 4 {
                0 => drop(items.remove(index)),
                1 => items.push(items[index].clone()),
                2 => items.truncate(index),
                _ => items[index..].rotate_left(1),
            }
        }
        Value::Bool(flag) => *flag = !*flag,
        Value::Number(_) => {
            *value = pick(&[0, 1, 255, 65_535, u32::MAX.into(), u64::MAX].map(|number: u64| json!(number)));
        }
        Value::String(_) if kind.is_multiple_of(2) => {
            let texts = [
                "",
                "\u{1b}[2J\u{9b}\u{202e}é",
                "nuc1",
                "eth0",
                "0.0.0.0",
                "::",
                "0.0.0.0/0",
                "::/0",
                "[::1]:1",
                "reply",
                "error",
                "udp",
            ];
            *value = pick(&texts.map(|text| json!(text)));
        }
        _ => *value = Value::Null,
    }
}
