//! Prints a watch as it goes: text, JSON lines, or nothing until the one JSON document at the end.

use std::{collections::HashSet, process::ExitCode};

use anyhow::{Context as _, Result};
use itertools::Itertools as _;
use nettrace_core::{
    explain::{Digest, Finding, Identity},
    model::Service,
    recording::Recording,
    report::{Answer, json, page::Page, terminal, text},
};
use serde_json::{Value, json};

use super::output;
use crate::{
    files::Exports,
    flags::{Flags, Format},
    run::observe::watch::Printer,
};

pub struct WatchPrinter {
    format: Format,
    verbose: bool,
    is_read: bool,
    /// The findings that have been printed.
    told: HashSet<Identity>,
    last_counts: String,
}

impl WatchPrinter {
    pub fn new(flags: &Flags) -> Self {
        Self {
            format: flags.output,
            verbose: flags.verbose,
            is_read: true,
            told: HashSet::new(),
            last_counts: String::new(),
        }
    }

    fn say(&mut self, page: &Page, event: &str, fields: &Value) -> Result<()> {
        let line = match self.format {
            Format::Text => terminal::render(page, output::width()),
            Format::Jsonl => json_line(event, fields),
            Format::Json | Format::Junit | Format::Prometheus => return Ok(()),
        };
        self.is_read &= output::print_if_read(&line)?;
        Ok(())
    }

    fn is_told(&self, finding: &Finding) -> bool {
        self.told.contains(&finding.identity)
    }

    pub fn conclude(mut self, recording: &Recording, exports: Exports) -> Result<ExitCode> {
        let digest = Digest::of(recording)?;
        let fields = json::digest(&digest, self.verbose);
        if self.format == Format::Json {
            output::print(&json::document(&fields))?;
        }
        let mut page = Page::default();
        page.line(&[]);
        text::digest::summary(&mut page, &digest, self.verbose, |finding| self.is_told(finding));
        self.say(&page, "summary", &fields)?;
        let answer = Answer::Digest(digest);
        exports.write(&answer, self.verbose)?;
        Ok(ExitCode::from(answer.verdict().exit_status()))
    }
}

impl Printer for WatchPrinter {
    fn is_read(&self) -> bool {
        self.is_read
    }

    fn opening(&mut self, recording: &Recording, is_timed: bool) -> Result<()> {
        let setup = recording.setup.as_ref().context("there is no target")?;
        let nodes = recording
            .known_hosts()
            .map(|(name, _)| name)
            .filter(|name| recording.is_live(name))
            .collect_vec();
        if self.format == Format::Json {
            anstream::eprintln!("watching {}", nettrace_core::words::printable(&text::title(setup)));
        }
        let fields = json!({"target": text::title(setup), "nodes": nodes});
        self.say(&text::digest::opening(recording, setup, is_timed), "watching", &fields)
    }

    fn endpoints(&mut self, seconds: f64, service: Option<&Service>) -> Result<()> {
        let Some(service) = service else { return Ok(()) };
        let serving = service
            .ports
            .iter()
            .flat_map(|port| port.serving().map(|endpoint| endpoint.address))
            .collect_vec();
        let page = text::digest::news(
            seconds,
            &format!("{} has changed, and now leads to {}.", service.full_name(), text::endpoints(service)),
        );
        self.say(&page, "endpoints", &json!({"seconds": seconds, "endpoints": serving}))
    }

    fn findings(&mut self, recording: &Recording, with_counts: bool) -> Result<()> {
        let (digest, seconds) = (Digest::of(recording)?, recording.counts.seconds);
        for finding in digest.findings.iter().filter(|finding| !self.is_told(finding)).collect_vec() {
            let mut page = Page::default();
            page.line(&[]);
            page.blocks.extend(text::digest::news(seconds, "A new cause:").blocks);
            text::digest::finding(&mut page, &digest, finding, self.verbose);
            page.gap();
            self.say(
                &page,
                "finding",
                &json!({"seconds": seconds, "finding": json::digest_finding(&digest, finding)}),
            )?;
            self.told.insert(finding.identity);
        }
        let counts = text::digest::running_counts(&digest);
        if with_counts && (self.format == Format::Jsonl || counts != self.last_counts) {
            let brief = |finding: &Finding| json!({"cause": finding.cause, "nodes": finding.nodes, "packets": digest.count(&finding.parts).packets});
            let fields = json!({"seconds": seconds, "findings": digest.findings.iter().map(brief).collect_vec(), "traffic": json::traffic(&recording.counts)});
            self.say(&text::digest::news(seconds, &counts), "counts", &fields)?;
            self.last_counts = counts;
        }
        Ok(())
    }
}

fn json_line(event: &str, fields: &Value) -> String {
    let mut line = json!({"schema": json::SCHEMA, "event": event});
    for (name, value) in fields.as_object().into_iter().flatten() {
        line[name] = value.clone();
    }
    json::line(&line)
}
