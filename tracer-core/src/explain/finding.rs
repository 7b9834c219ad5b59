//! What an answer is made of: findings and notes.

use std::fmt;

use itertools::Itertools as _;
use serde::Serialize;

use super::FixCommand;
use crate::{
    diagnose::{Basis, Cause, Certainty, Key, WayPart},
    model::{Period, ProbeId},
    words::list,
};

#[derive(Clone, Debug)]
pub struct Finding {
    pub cause: Cause,
    pub certainty: Certainty,
    /// Where the fix goes. `None` for a fault in an API object or between nodes.
    pub node: Option<String>,
    pub nodes: Vec<String>,
    pub summary: String,
    pub evidence: Vec<String>,
    /// For a located finding, the causes that still fit.
    pub candidates: Vec<Candidate>,
    /// A located finding may have none.
    pub advice: String,
    pub commands: Vec<FixCommand>,
    pub basis: Basis,
    /// Those that it explains, the one that shows most first.
    pub probes: Vec<ProbeId>,
    /// The parts of a check or a watch that it explains.
    pub parts: Vec<u32>,
    /// When real traffic failed so.
    pub period: Option<Period>,
    pub identity: Identity,
}

/// It is the same each time that a fault is diagnosed in one run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Identity(pub(super) Key);

#[derive(Clone, Debug, Serialize)]
pub struct Candidate {
    pub cause: String,
    /// What tells it from the others. It changes nothing.
    pub check: String,
}

impl fmt::Display for Candidate {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} To tell: {}", self.cause, self.check)
    }
}

impl Finding {
    /// All that it says to do, as plain lines.
    pub(crate) fn fix(&self) -> String {
        let candidates = self.candidates.iter().map(|candidate| format!("Could be: {candidate}"));
        let advice = Some(self.advice.clone()).filter(|advice| !advice.is_empty());
        candidates.chain(advice).chain(self.command_lines()).join("\n")
    }

    /// The same as [`Self::command_groups`], as plain lines with the commands indented.
    fn command_lines(&self) -> impl Iterator<Item = String> {
        self.command_groups().into_iter().flat_map(|(heading, runs)| {
            heading.into_iter().chain(runs.into_iter().map(|run| format!("  {run}")))
        })
    }

    /// The commands under headings such as "On a and b:". Nodes that need the same share one.
    pub fn command_groups(&self) -> Vec<(Option<String>, Vec<&str>)> {
        let of = |node: Option<&str>| {
            self.commands.iter().filter(|each| each.node() == node).map(FixCommand::run).collect_vec()
        };
        let nodes = self.commands.iter().map(FixCommand::node).unique().sorted().collect_vec();
        let groups = nodes
            .iter()
            .map(|&node| of(node))
            .unique_by(|runs| runs.iter().copied().sorted().collect_vec())
            .map(|runs| {
                let alike = nodes
                    .iter()
                    .filter(|&&node| of(node).into_iter().sorted().eq(runs.iter().copied().sorted()));
                let names = alike.flatten().collect_vec();
                let named = if names.len() > 2 { names.iter().join(", ") } else { list(&names) };
                ((!names.is_empty()).then(|| format!("On {named}:")), runs)
            });
        groups.collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Note {
    pub code: &'static str,
    pub summary: String,
    /// A command that would find out more.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
    /// A probe whose path shows it.
    #[serde(skip)]
    pub probe: Option<ProbeId>,
    #[serde(skip)]
    pub untested: Vec<Untested>,
}

/// A part of the client's way that was not shown to work.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Untested {
    pub part: WayPart,
    pub why: String,
    /// The verdict cannot be `healthy` without it.
    pub required: bool,
}

impl Note {
    pub fn new(code: &'static str, summary: impl Into<String>) -> Self {
        Self { code, summary: summary.into(), next: None, probe: None, untested: Vec::new() }
    }

    pub(crate) fn not_tested(part: WayPart, summary: impl Into<String>) -> Self {
        Self::new("not-tested", summary).leaving_untested(part, false)
    }

    /// Its summary says why that part was not shown to work.
    pub(crate) fn leaving_untested(mut self, part: WayPart, required: bool) -> Self {
        self.untested.push(Untested { part, why: self.summary.clone(), required });
        self
    }

    pub fn next(self, command: impl Into<String>) -> Self {
        Self { next: Some(command.into()), ..self }
    }
}
