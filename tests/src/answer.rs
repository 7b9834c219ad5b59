//! What the built binary said, read as a script would read it.

use std::{
    net::IpAddr,
    process::{Command, Output},
};

use anyhow::{Context as _, Result, ensure};
use itertools::Itertools as _;
use serde::Deserialize;
use serde_json::Value;

#[derive(Debug, Deserialize)]
pub struct Answer {
    pub verdict: String,
    pub findings: Vec<Finding>,
    pub notes: Vec<Note>,
    #[serde(default)]
    pub untested: Vec<Value>,
    pub probes: Vec<Probe>,
    pub lost_events: u64,
    /// Of a watch.
    #[serde(default)]
    pub traffic: Value,
    /// Of `app`, and of a watch.
    #[serde(default)]
    pub dependencies: Vec<Dependency>,
    /// Of a check.
    #[serde(default)]
    pub services: Vec<Value>,
    #[serde(default)]
    pub pairs: Vec<Pair>,
    #[serde(default)]
    pub links: Vec<Tally>,
    #[serde(default)]
    pub backends: Vec<Tally>,
    pub version: Option<String>,
    pub started: Option<String>,
    pub seconds: Option<f64>,
    #[serde(default)]
    pub tested: Vec<String>,
    #[serde(default)]
    pub requests: Vec<Request>,
    /// Whether the question had `--from`.
    #[serde(skip)]
    pub is_client_named: bool,
}

#[derive(Debug, Deserialize)]
pub struct Dependency {
    pub to: String,
    pub state: String,
    pub connections: u64,
    pub failed: u64,
    pub round_trip_ms: Option<f64>,
    pub processes: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub struct Pair {
    pub from: String,
    pub to: String,
    pub state: String,
}

/// Of a link, or of a backend.
#[derive(Debug, Deserialize)]
pub struct Tally {
    #[serde(default)]
    pub from: String,
    #[serde(alias = "address")]
    pub to: String,
    pub sent: u32,
    pub lost: u32,
    pub round_trip_ms: Value,
}

#[derive(Debug, Deserialize)]
pub struct Request {
    pub from: String,
    pub to: String,
    pub steps: Vec<Step>,
}

#[derive(Debug, Deserialize)]
pub struct Step {
    pub kind: String,
    pub outcome: String,
    pub detail: Option<String>,
    /// Indexes into the answer's.
    pub probes: Vec<usize>,
    #[serde(default)]
    pub addresses: Vec<IpAddr>,
    #[serde(default)]
    pub tries: Vec<Try>,
    pub seconds: Option<f64>,
    pub status: Option<u16>,
    pub bytes: Option<u64>,
    pub version: Option<String>,
    pub answered_by: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct Try {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub server: String,
    pub code: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct Finding {
    pub cause: String,
    pub certainty: String,
    pub candidates: Vec<Value>,
    pub node: Option<String>,
    pub nodes: Vec<String>,
    pub summary: String,
    pub evidence: Vec<String>,
    pub fix: String,
    pub commands: Vec<FixCommand>,
    pub basis: String,
    #[serde(default)]
    pub services: Vec<String>,
    #[serde(default)]
    pub packets: u64,
    pub out_of: Option<u64>,
    pub first_seen: Option<String>,
    pub last_seen: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct FixCommand {
    pub node: Option<String>,
    pub run: String,
    pub opens: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct Note {
    pub code: String,
    pub summary: String,
    pub next: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct Probe {
    pub from: String,
    pub to: String,
    pub protocol: String,
    pub aim: String,
    pub outcome: String,
    pub size: Option<u32>,
    pub cause: Option<String>,
    pub hops: Vec<Value>,
}

impl Probe {
    /// The kinds of hop on one leg, in order.
    pub fn kinds(&self, leg: &str) -> Vec<&str> {
        self.hops.iter().filter(|hop| hop["leg"] == leg).filter_map(|hop| hop["kind"].as_str()).collect()
    }
}

impl Finding {
    pub fn is_located(&self) -> bool {
        self.certainty == "located"
    }

    /// Whether its commands add to a firewall or a policy.
    pub fn changes_a_filter(&self) -> bool {
        ["firewall", "network-policy"].contains(&self.cause.as_str()) && !self.commands.is_empty()
    }

    pub fn text(&self) -> String {
        format!("{}\n{}\n{}", self.summary, self.evidence.join("\n"), self.fix)
    }
}

pub struct Run {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    pub fn of(command: &mut Command) -> Result<Self> {
        Self::from_output(command.output()?)
    }

    pub fn from_output(output: Output) -> Result<Self> {
        Ok(Self {
            status: output.status.code(),
            stdout: String::from_utf8(output.stdout)?,
            stderr: String::from_utf8(output.stderr)?,
        })
    }

    /// Checks that it could not trace, and said all of these things.
    pub fn refused(&self, words: &[&str]) -> Result<()> {
        ensure!(
            self.status == Some(2) && self.stdout.is_empty(),
            "it did not refuse: {:?} {}{}",
            self.status,
            self.stdout,
            self.stderr
        );
        contains(&self.stderr, words)
    }
}

pub fn contains(text: &str, words: &[impl AsRef<str>]) -> Result<()> {
    words.iter().try_for_each(|word| {
        ensure!(text.contains(word.as_ref()), "{:?} is not in:\n{text}", word.as_ref());
        Ok(())
    })
}

impl Answer {
    /// Also checks what must hold of every answer.
    pub fn of(command: &mut Command) -> Result<Self> {
        let is_client_named = command.get_args().any(|argument| argument == "--from");
        Ok(Self { is_client_named, ..Self::from_run(&Run::of(command.args(["-o", "json"]))?)? })
    }

    pub fn from_run(run: &Run) -> Result<Self> {
        let answer: Self = serde_json::from_str(&run.stdout)
            .with_context(|| format!("no answer ({:?}): {}", run.status, run.stderr))?;
        let status =
            ["healthy", "broken", "", "inconclusive"].iter().position(|verdict| *verdict == answer.verdict);
        ensure!(
            run.status == status.and_then(|status| status.try_into().ok()),
            "{} came with the status {:?}",
            answer.verdict,
            run.status
        );
        ensure!((answer.verdict == "broken") != answer.findings.is_empty(), "{}", answer.digest());
        ensure!(
            answer
                .findings
                .iter()
                .all(|finding| !finding.evidence.is_empty() || finding.cause == "no-endpoints"),
            "{}",
            answer.digest()
        );
        ensure!(answer.findings.iter().all(|finding| !finding.fix.is_empty()), "{}", answer.digest());
        for finding in answer.findings.iter().filter(|finding| finding.is_located()) {
            ensure!(finding.commands.is_empty() && !finding.candidates.is_empty(), "{}", answer.digest());
        }
        let nexts = answer.notes.iter().filter_map(|note| note.next.as_deref());
        let text = [answer.digest().as_str()].into_iter().chain(nexts).join("\n");
        let mut commands = text.split(['`', '\n']).filter(|piece| piece.starts_with("kubectl "));
        let sends_away =
            commands.any(|command| command.split(' ').any(|word| ["describe", "logs"].contains(&word)));
        ensure!(!sends_away, "it leaves to the user what it could have read: {text}");
        Ok(answer)
    }

    /// Each finding as `CAUSE on NODE`, after `located` unless it is proven. With no finding, the verdict.
    pub fn headline(&self) -> String {
        if self.findings.is_empty() {
            return self.verdict.clone();
        }
        let findings = self.findings.iter().map(|finding| {
            let certainty = if finding.is_located() { "located " } else { "" };
            match finding.node {
                Some(_) => {
                    format!("{certainty}{} on {}", finding.cause, finding.nodes.iter().sorted().join(" and "))
                }
                None => format!("{certainty}{}", finding.cause),
            }
        });
        itertools::join(findings, ", ")
    }

    pub fn digest(&self) -> String {
        let findings = self
            .findings
            .iter()
            .map(|finding| format!("\n[{} on {:?}] {}", finding.cause, finding.nodes, finding.text()));
        let notes = self.notes.iter().map(|note| format!("\n({}) {}", note.code, note.summary));
        format!("{}{}", self.verdict, findings.chain(notes).collect::<String>())
    }

    pub fn is(self, verdict: &str) -> Result<Self> {
        ensure!(self.verdict == verdict, "expected {verdict}, got {}", self.digest());
        Ok(self)
    }

    pub fn note(&self, code: &str) -> Result<&Note> {
        self.notes
            .iter()
            .find(|note| note.code == code)
            .with_context(|| format!("no note {code} in {}", self.digest()))
    }

    /// The one finding, which must have this cause and account for every failed probe.
    pub fn only(&self, cause: &str) -> Result<&Finding> {
        let is_alone =
            matches!(&self.findings[..], [only] if only.cause == cause) && self.note("inconclusive").is_err();
        ensure!(is_alone, "expected only {cause}, got {}", self.digest());
        Ok(&self.findings[0])
    }

    pub fn blames_nothing(&self) -> Result<()> {
        ensure!(self.findings.is_empty(), "expected no finding, got {}", self.digest());
        Ok(())
    }

    pub fn probe(&self, from: &str, aim: &str) -> Result<&Probe> {
        let found =
            self.probes.iter().find(|probe| probe.from == from && probe.aim == aim && probe.size.is_none());
        found.with_context(|| format!("no {aim} probe from {from}"))
    }

    /// The first request's step of this kind, among those to this target.
    pub fn step(&self, to: &str, kind: &str) -> Result<&Step> {
        let mut steps =
            self.requests.iter().filter(|request| request.to == to).flat_map(|request| &request.steps);
        steps
            .find(|step| step.kind == kind)
            .with_context(|| format!("no {kind} step to {to} in {:#?}", self.requests))
    }

    /// Each as `TO STATE`, in the order of the alphabet.
    pub fn states(&self) -> Vec<String> {
        self.dependencies.iter().map(|each| format!("{} {}", each.to, each.state)).sorted().collect()
    }

    pub fn hops(&self) -> impl Iterator<Item = &Value> {
        self.probes.iter().flat_map(|probe| &probe.hops)
    }
}
