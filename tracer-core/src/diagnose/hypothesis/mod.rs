//! What a rule makes of one failed probe.

pub mod merge;

use std::hash::{DefaultHasher, Hash, Hasher as _};

use itertools::Itertools as _;

use super::{
    Cause,
    finding::{Basis, Note},
    fix_command::{self, FixCommand},
};
use crate::{
    case::{Case, proposal::Proposal},
    dataplane::{Job, NodeView, Owned, Remedy},
    journey::Journey,
    model::ProbeId,
};

pub enum Explanation {
    Fault(Box<Hypothesis>),
    ByDesign(ByDesign),
    /// The rule knows the mechanism and not the cause, and a later rule would only name a symptom.
    Undecided,
}

impl From<Hypothesis> for Explanation {
    fn from(hypothesis: Hypothesis) -> Self {
        Self::Fault(Box::new(hypothesis))
    }
}

impl Explanation {
    pub fn fault(self) -> Option<Box<Hypothesis>> {
        if let Self::Fault(hypothesis) = self { Some(hypothesis) } else { None }
    }

    /// Those with the same code and key are told once.
    pub fn by_design(cause: Cause, key: impl Hash, note: Note) -> Self {
        Self::ByDesign(ByDesign { cause, key: Key::of((note.code, key)), note })
    }
}

/// A failure that is meant to happen.
pub struct ByDesign {
    /// What it would be otherwise.
    pub cause: Cause,
    pub key: Key,
    pub note: Note,
}

/// The data that tells one fault from another of its kind, hashed so that any rule's fits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(u64);

impl Key {
    pub fn of(data: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        data.hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// One rule's account of one probe.
#[derive(Clone)]
pub struct Hypothesis {
    pub cause: Cause,
    key: Key,
    /// Stands in for the key where several faults are to be told as one.
    group: Option<Key>,
    /// The server or Service whose own fault this is, as opposed to a node's.
    server: Option<Key>,
    part: Option<u32>,
    pub node: Option<String>,
    involved: Vec<String>,
    pub what: String,
    evidence: Vec<String>,
    advice: String,
    commands: Vec<FixCommand>,
    /// Why a command is not printed, each in sentences.
    withheld: Vec<String>,
    basis: Basis,
    /// The one that it explains.
    pub probe: Option<ProbeId>,
    /// How much of the fault that probe's path shows.
    weight: usize,
    is_fuller: bool,
    /// Faults of which this would be a symptom, if other probes prove them.
    pub(super) unproven_roots: Vec<Self>,
}

impl Hypothesis {
    /// `what` continues the sentence "On <nodes>, …".
    pub fn on(node: &str, cause: Cause, what: impl Into<String>) -> Self {
        Self { node: Some(node.to_owned()), ..Self::elsewhere(cause, what) }
    }

    /// For a fault in an API object or between nodes. `what` is a whole sentence.
    pub fn elsewhere(cause: Cause, what: impl Into<String>) -> Self {
        let what = what.into();
        let (involved, evidence, commands) = (Vec::new(), Vec::new(), Vec::new());
        Self {
            cause,
            key: Key::of(()),
            group: None,
            server: None,
            part: None,
            node: None,
            involved,
            what,
            evidence,
            advice: String::new(),
            commands,
            withheld: Vec::new(),
            basis: Basis::Observed,
            probe: None,
            weight: 0,
            is_fuller: false,
            unproven_roots: Vec::new(),
        }
    }

    /// Hypotheses with the same cause and key are one fault. Without a key, all of one cause are.
    pub fn key(self, data: impl Hash) -> Self {
        Self { key: Key::of(data), ..self }
    }

    /// In a check, it is merged only with the faults of the same server, and not with all on its node.
    pub fn of_server(self, data: impl Hash) -> Self {
        Self { server: Some(Key::of(data)), ..self }
    }

    pub fn involving(mut self, nodes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.involved.extend(nodes.into_iter().map(Into::into));
        self
    }

    pub fn evidence(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        self.evidence.extend(lines);
        self
    }

    pub fn advice(self, advice: impl Into<String>) -> Self {
        Self { advice: advice.into(), ..self }
    }

    /// It shows more of the fault than other probes' accounts, and so speaks for them.
    pub fn advising_first(self, sentences: &str) -> Self {
        Self { advice: format!("{sentences} {}", self.advice), is_fuller: true, ..self }
    }

    /// Takes a data plane's evidence, advice and commands.
    pub fn remedy(mut self, case: &Case, remedy: Remedy) -> Self {
        self.withheld.extend(remedy.withheld);
        self.evidence(remedy.evidence).advice(remedy.advice).run(case, remedy.commands)
    }

    /// For routes and tunnel entries, which the CNI's agent writes. If that is down it is the cause, and
    /// wherever it can be restarted, that lasts longer than a correction by hand.
    pub fn or_by_its_agent(mut self, case: &Case) -> Self {
        let node = self.node.clone().unwrap_or_default();
        let Some(agent) = NodeView::of(case.recording, &node).agent(Job::Routes) else { return self };
        let mut restart = agent.restart(case);
        if agent.is_down() {
            (self.cause, self.key) = (Cause::CniAgent, Key::of(agent.name));
            self.what = format!("{} is not working, and {}", agent.name, self.what);
        }
        if !restart.commands.is_empty() {
            self.commands.clear();
            self.withheld.clear();
            restart.advice = format!("{} writes this. {}", agent.name, restart.advice);
        } else if !self.commands.is_empty() {
            restart.advice.push_str(" Until then, correct it by hand:");
        }
        self.remedy(case, restart)
    }

    /// Where a command was withheld because the CNI's agent writes that thing, a restart of the agent takes its place.
    pub fn or_by_a_restart(mut self, case: &Case) -> Self {
        let node = self.node.clone().unwrap_or_default();
        let agent = NodeView::of(case.recording, &node).agent(Job::Routes);
        let Some(agent) = agent.filter(|_| !self.withheld.is_empty()) else { return self };
        let mut restart = agent.restart(case);
        restart.advice = format!(
            "{}. {} {}",
            self.advice.trim_end_matches([':', '.']),
            self.withheld.iter().unique().join(" "),
            restart.advice
        );
        self.withheld.clear();
        self.remedy(case, restart)
    }

    /// Adds the commands that pass the check, and for each of the others, the reason.
    pub fn run(mut self, case: &Case, proposals: impl IntoIterator<Item = Proposal>) -> Self {
        for proposal in proposals {
            match fix_command::check(case, self.node.as_deref(), proposal) {
                Ok(command) => self.commands.push(command),
                Err(Owned { thing, owner }) => self
                    .withheld
                    .push(format!("No command edits {thing}, because {owner} owns it and would undo that.")),
            }
        }
        self
    }

    /// The same, for a way out that the advice mentions, with `lead`, only if there are commands for it.
    pub fn stopgap(self, case: &Case, lead: &str, proposals: impl IntoIterator<Item = Proposal>) -> Self {
        let before = self.commands.len();
        let mut hypothesis = self.run(case, proposals);
        if hypothesis.commands.len() > before {
            hypothesis.advice = format!("{} {lead}", hypothesis.advice);
        }
        hypothesis
    }

    /// Adds a command, or the sentences that say why there is none.
    pub fn run_or_explain(mut self, case: &Case, proposal: Result<Proposal, String>) -> Self {
        match proposal {
            Ok(proposal) => return self.run(case, [proposal]),
            Err(why) => self.withheld.push(why),
        }
        self
    }

    pub fn observed_if(self, was_seen: bool) -> Self {
        Self { basis: if was_seen { Basis::Observed } else { Basis::Inferred }, ..self }
    }

    pub fn inferred(self) -> Self {
        self.observed_if(false)
    }

    pub fn is_inferred(&self) -> bool {
        self.basis == Basis::Inferred
    }

    /// The first of its roots that is among `proven`, in its place.
    pub fn or_its_root(&self, proven: &[Self]) -> Self {
        let root = self.unproven_roots.iter().find(|root| proven.iter().any(|each| each.is_like(root)));
        // It shows less of that fault than the probes that met it.
        root.map_or_else(|| self.clone(), |root| Self { probe: self.probe, weight: 0, ..root.clone() })
    }

    /// A translated probe shows more of the fault, and a longer path more again.
    pub fn explaining(self, journey: &Journey) -> Self {
        let nodes = journey.hops.iter().map(|hop| hop.node).unique().count();
        let weight = 4 * usize::from(journey.dnat().is_some())
            + 4 * usize::from(journey.probe.aim.is_frontend())
            + nodes.min(3);
        Self { probe: Some(journey.probe.id), weight, ..self }
    }

    /// A query that died on its way shows more than one that was answered.
    pub fn explaining_query(self, journey: &Journey) -> Self {
        Self { probe: Some(journey.probe.id), weight: journey.has_failed().into(), ..self }
    }

    pub fn in_part(self, part: Option<u32>) -> Self {
        Self { part, ..self }
    }

    pub fn is_like(&self, other: &Self) -> bool {
        (self.cause, &self.key, &self.node) == (other.cause, &other.key, &other.node)
    }

    fn fault(&self) -> (Cause, Key) {
        (self.cause, self.group.unwrap_or(self.key))
    }
}
