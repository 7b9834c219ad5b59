//! The benchmark. Rivals take turns within one run, and each figure is a median with its range.

mod memory;
mod overhead;
pub mod replay;
mod start_to_exit;

use std::time::Duration;

use anyhow::Result;
use clap::{Args, ValueEnum};

#[derive(Args)]
pub struct Bench {
    /// The default is all
    parts: Vec<Part>,
    /// How often each figure is measured. Overhead, which is the noisiest, three times as often
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u16).range(1..1000))]
    rounds: u16,
    /// How long the flood lasts under which memory is measured
    #[arg(long, default_value_t = 600)]
    flood_seconds: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Trace,
    Dns,
    Request,
    Overhead,
    Memory,
    Pods,
    Services,
    Check,
    Nodes,
    Replay,
}

impl Bench {
    pub fn run(&self) -> Result<()> {
        let (parts, rounds) =
            (if self.parts.is_empty() { Part::value_variants() } else { &self.parts }, self.rounds);
        parts.iter().try_for_each(|part| match part {
            Part::Trace => start_to_exit::three_nodes(rounds),
            Part::Dns => start_to_exit::dns(rounds),
            Part::Request => start_to_exit::request(rounds),
            Part::Overhead => overhead::run(rounds),
            Part::Memory => memory::run(Duration::from_secs(self.flood_seconds)),
            Part::Pods => start_to_exit::many_pods(rounds),
            Part::Services => start_to_exit::many_services(rounds),
            Part::Check => start_to_exit::check(rounds),
            Part::Nodes => start_to_exit::many_nodes(rounds),
            Part::Replay => replay::run(rounds),
        })
    }
}

fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    f64::midpoint(sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2])
}

enum Target {
    AtMost(f64),
    AtLeast(f64),
    None,
}

fn report(measure: &str, values: &[f64], unit: &str, target: &Target) {
    let (middle, digits) = (median(values), if [" s", " times"].contains(&unit) { 2 } else { 1 });
    let (least, most) =
        values.iter().fold((f64::MAX, f64::MIN), |(least, most), &each| (least.min(each), most.max(each)));
    let verdict = match *target {
        Target::AtMost(limit) => {
            format!("target {limit}{unit}: {}", if middle <= limit { "met" } else { "MISSED" })
        }
        Target::AtLeast(limit) => {
            format!("target {limit}{unit}: {}", if middle >= limit { "met" } else { "MISSED" })
        }
        Target::None => String::new(),
    };
    let figure = format!("{middle:.digits$}{unit} ({least:.digits$} to {most:.digits$})");
    println!("{measure:<58} {figure:<30} {verdict}");
}

/// A field of `/proc/PID/status` or of a descriptor's `fdinfo`.
fn field(text: &str, name: &str) -> Option<f64> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}
