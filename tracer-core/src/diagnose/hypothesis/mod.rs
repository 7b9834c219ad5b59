//! What a rule makes of one failed probe.

pub mod merge;

use crate::{journey::Journey, model::ProbeId};
use itertools::Itertools as _;

use super::{
    Cause,
    finding::{Basis, FixCommand, Note},
};

pub enum Explanation {
    Fault(Box<Hypothesis>),
    ByDesign(Note),
}

/// One rule's account of one probe.
#[derive(Clone)]
pub struct Hypothesis {
    cause: Cause,
    key: String,
    /// Stands in for the key where several faults are to be told as one.
    group: Option<String>,
    part: Option<u32>,
    node: Option<String>,
    involved: Vec<String>,
    what: String,
    evidence: Vec<String>,
    advice: String,
    /// Who gains access to what through the commands.
    exposed: Vec<(String, String)>,
    commands: Vec<FixCommand>,
    basis: Basis,
    probe: Option<(ProbeId, usize)>,
    /// Faults of which this would be a symptom, if other probes prove them.
    roots: Vec<Self>,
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
            key: what.clone(),
            group: None,
            part: None,
            node: None,
            involved,
            what,
            evidence,
            advice: String::new(),
            exposed: Vec::new(),
            commands,
            basis: Basis::Observed,
            probe: None,
            roots: Vec::new(),
        }
    }

    /// Hypotheses with the same cause and key are one fault. The default key is the wording.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: key.into(), ..self }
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

    pub fn opening(mut self, what: String, to_whom: String) -> Self {
        self.exposed.push((to_whom, what));
        self
    }

    /// Commands for the node that is blamed.
    pub fn run(self, commands: impl IntoIterator<Item = String>) -> Self {
        let node = self.node.clone();
        self.run_on(node.as_deref(), commands)
    }

    pub fn run_on(mut self, node: Option<&str>, commands: impl IntoIterator<Item = String>) -> Self {
        self.commands
            .extend(commands.into_iter().map(|run| FixCommand { node: node.map(str::to_owned), run }));
        self
    }

    pub fn observed_if(self, was_seen: bool) -> Self {
        Self { basis: if was_seen { Basis::Observed } else { Basis::Inferred }, ..self }
    }

    pub fn inferred(self) -> Self {
        self.observed_if(false)
    }

    pub fn yielding_to(self, roots: Vec<Self>) -> Self {
        Self { roots, ..self }
    }

    /// The first of its roots that is among `proven`, in its place.
    pub fn or_its_root(&self, proven: &[Self]) -> Self {
        let root = self.roots.iter().find(|root| proven.iter().any(|each| each.is_like(root)));
        // It shows less of that fault than the probes that met it.
        root.map_or_else(
            || self.clone(),
            |root| Self { probe: self.probe.map(|(id, _)| (id, 0)), ..root.clone() },
        )
    }

    /// A translated probe shows more of the story, and a longer path more again.
    pub fn explaining(self, journey: &Journey) -> Self {
        let nodes = journey.hops.iter().map(|hop| hop.node).unique().count();
        let weight = 4 * usize::from(journey.dnat().is_some())
            + 4 * usize::from(journey.probe.aim.is_frontend())
            + nodes.min(3);
        Self { probe: Some((journey.probe.id, weight)), ..self }
    }

    pub fn in_part(self, part: Option<u32>) -> Self {
        Self { part, ..self }
    }

    pub fn is_like(&self, other: &Self) -> bool {
        (self.cause, &self.key, &self.node) == (other.cause, &other.key, &other.node)
    }

    fn fault(&self) -> (Cause, String) {
        (self.cause, self.group.as_ref().unwrap_or(&self.key).clone())
    }

    #[expect(clippy::unnecessary_wraps, reason = "it ends every rule, and rules return options")]
    pub fn found(self) -> Option<Explanation> {
        Some(Explanation::Fault(Box::new(self)))
    }
}
