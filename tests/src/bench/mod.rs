//! The benchmark. Rivals take turns within one run, and each figure is a median with its range.

mod api_load;
mod commands;
mod distant;
mod large_check;
mod memory;
mod monitor;
mod observers;
mod overhead;
mod owners;
pub mod replay;
mod time_to_answer;
mod tracers;

use std::{
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context as _, Result};
use clap::{Args, ValueEnum};

use crate::lab::Lab;

#[derive(Args)]
pub struct Bench {
    /// The default is all
    parts: Vec<Part>,
    /// How often each figure is measured. Overhead, which is the noisiest, three times as often
    #[arg(long, default_value_t = 9, value_parser = clap::value_parser!(u16).range(1..1000))]
    rounds: u16,
    /// How long the flood lasts under which memory is measured
    #[arg(long, default_value_t = 60)]
    flood_seconds: u64,
    /// How long pods and rules come and go under a monitor
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..=1440))]
    churn_minutes: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Attach,
    Trace,
    Commands,
    CommandsOnMany,
    Distant,
    Overhead,
    Observers,
    Monitor,
    Churn,
    Memory,
    Pods,
    Services,
    Check,
    LargeCheck,
    Nodes,
    Api,
    Owners,
    Replay,
}

impl Bench {
    pub fn run(&self) -> Result<()> {
        let (parts, rounds) =
            (if self.parts.is_empty() { Part::value_variants() } else { &self.parts }, self.rounds);
        parts.iter().try_for_each(|part| match part {
            Part::Trace => time_to_answer::three_nodes(rounds),
            Part::Attach => tracers::time_to_attach(rounds),
            Part::Commands => commands::run(3, rounds),
            Part::CommandsOnMany => commands::run(20, rounds),
            Part::Distant => distant::run(rounds),
            Part::LargeCheck => large_check::run(rounds),
            Part::Api => api_load::run(),
            Part::Owners => owners::run(rounds),

            Part::Overhead => overhead::run(rounds),
            Part::Observers => observers::run(rounds),
            Part::Monitor => monitor::busy_node(rounds),
            Part::Churn => monitor::churn(Duration::from_mins(self.churn_minutes)),
            Part::Memory => memory::run(Duration::from_secs(self.flood_seconds)),
            Part::Pods => time_to_answer::many_pods(rounds),
            Part::Services => time_to_answer::many_services(rounds),
            Part::Check => time_to_answer::check(rounds),
            Part::Nodes => time_to_answer::many_nodes(rounds),
            Part::Replay => replay::run(rounds),
        })
    }
}

fn median(values: &[f64]) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    f64::midpoint(sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2])
}

/// Of the two runs of each round.
fn ratios(these: &[f64], those: &[f64]) -> Vec<f64> {
    these.iter().zip(those).map(|(this, that)| this / that).collect()
}

enum Target {
    AtMost(f64),
    AtLeast(f64),
    Between(f64, f64),
    None,
}

fn report(measure: &str, values: &[f64], unit: &str, target: &Target) {
    let (middle, digits) = (median(values), if [" s", " times"].contains(&unit) { 2 } else { 1 });
    let (least, most) =
        values.iter().fold((f64::MAX, f64::MIN), |(least, most), &each| (least.min(each), most.max(each)));
    let verdict = match *target {
        Target::AtMost(limit) => Some((limit.to_string(), middle <= limit)),
        Target::AtLeast(limit) => Some((limit.to_string(), middle >= limit)),
        Target::Between(low, high) => Some((format!("{low} to {high}"), (low..=high).contains(&middle))),
        Target::None => None,
    };
    let verdict = verdict.map_or(String::new(), |(limit, is_met)| {
        format!("target {limit}{unit}: {}", if is_met { "met" } else { "MISSED" })
    });
    let figure = format!("{middle:.digits$}{unit} ({least:.digits$} to {most:.digits$})");
    println!("{measure:<58} {figure:<30} {verdict}");
}

/// The release that times are held against.
fn baseline() -> Result<PathBuf> {
    Ok(std::env::var_os("NETTRACE_BASELINE").context("NETTRACE_BASELINE names no older nettrace")?.into())
}

/// From the outside client, with that program installed on the nodes, so that it is not sent to them.
fn installed(lab: &Lab, program: &Path, arguments: &str) -> Command {
    let mut command = lab.command_of(program, &lab.netns("client"), arguments);
    command.args(["--via", &lab.via(), "--agent-path"]).arg(program);
    command
}

/// A field of `/proc/PID/status` or of a descriptor's `fdinfo`.
fn field(text: &str, name: &str) -> Option<f64> {
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}
