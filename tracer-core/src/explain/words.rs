//! One conclusion in words, with its fix.

use anyhow::Result;
use itertools::Itertools as _;

use super::{Candidate, FixCommand, Note, fix_command, inconclusive};
use crate::{
    case::{Case, proposal::Proposal},
    dataplane::{AgentState, Job, NodeView, Owned, Remedy},
};

#[derive(Clone, Default)]
pub struct Words {
    /// Where its commands are run, unless they say otherwise.
    node: Option<String>,
    pub what: String,
    pub evidence: Vec<String>,
    pub advice: String,
    pub commands: Vec<FixCommand>,
    /// Why a command is not printed, each in sentences.
    pub withheld: Vec<String>,
    pub candidates: Vec<Candidate>,
    /// It shows more of the fault than other probes' words, and so speaks for them.
    pub speaks_for_others: bool,
    /// For a conclusion that is no fault. The default is `inconclusive`.
    note_code: Option<&'static str>,
    next: Option<String>,
}

impl Words {
    /// For a fault on a node. `what` continues the sentence "On <nodes>, …".
    pub fn on(node: &str, what: impl Into<String>) -> Self {
        Self { node: Some(node.to_owned()), ..Self::new(what) }
    }

    /// `what` is one or more whole sentences.
    pub fn new(what: impl Into<String>) -> Self {
        Self { what: what.into(), ..Self::default() }
    }

    pub fn note(code: &'static str, summary: impl Into<String>) -> Self {
        Self { note_code: Some(code), ..Self::new(summary) }
    }

    /// A command that would find out more.
    pub fn next(self, command: impl Into<String>) -> Self {
        Self { next: Some(command.into()), ..self }
    }

    pub fn into_note(self) -> Note {
        Note { next: self.next, ..Note::new(self.note_code.unwrap_or(inconclusive::CODE), self.what) }
    }

    pub fn evidence(mut self, lines: impl IntoIterator<Item = String>) -> Self {
        self.evidence.extend(lines);
        self
    }

    pub fn advice(self, advice: impl Into<String>) -> Self {
        Self { advice: advice.into(), ..self }
    }

    pub fn advising_first(self, sentences: &str) -> Self {
        let advice = format!("{sentences} {}", self.advice).trim_end().to_owned();
        Self { advice, speaks_for_others: true, ..self }
    }

    /// For a located fault: a cause that still fits, and the check that tells it from the others.
    pub fn could_be(mut self, cause: impl Into<String>, check: impl Into<String>) -> Self {
        self.candidates.push(Candidate { cause: cause.into(), check: check.into() });
        self
    }

    /// Takes a data plane's evidence, advice and commands.
    pub fn remedy(mut self, case: &Case, remedy: Remedy) -> Self {
        self.withheld.extend(remedy.withheld);
        self.evidence(remedy.evidence).advice(remedy.advice).run(case, remedy.commands)
    }

    fn routing_agent<'a>(&'a self, case: &Case<'a>) -> Option<AgentState<'a>> {
        NodeView::of(case.recording, self.node.as_ref()?).agent(Job::Routes)
    }

    /// For routes and tunnel entries, which the CNI's agent writes. A restart of that agent lasts longer than a
    /// correction by hand.
    pub fn or_by_its_agent(mut self, case: &Case) -> Self {
        let Some(agent) = self.routing_agent(case) else { return self };
        let name = agent.name;
        let mut restart = agent.restart(case);
        if agent.is_down() {
            self.what = format!("{name} is not working, and {}", self.what);
        }
        if !restart.commands.is_empty() {
            self.commands.clear();
            self.withheld.clear();
            restart.advice = format!("{name} writes this. {}", restart.advice);
        } else if !self.commands.is_empty() {
            restart.advice.push_str(" Until then, correct it by hand:");
        }
        self.remedy(case, restart)
    }

    /// Where a command was withheld because the CNI's agent writes that thing, a restart of the agent takes its place.
    pub fn or_by_a_restart(mut self, case: &Case) -> Self {
        let Some(agent) = self.routing_agent(case).filter(|_| !self.withheld.is_empty()) else { return self };
        let mut restart = agent.restart(case);
        let reasons = self.withheld.drain(..).unique().join(" ");
        restart.advice =
            format!("{}. {reasons} {}", self.advice.trim_end_matches([':', '.']), restart.advice);
        self.remedy(case, restart)
    }

    /// Adds the commands that pass the check, and for each of the others, the reason.
    pub fn run(mut self, case: &Case, proposals: impl IntoIterator<Item = Proposal>) -> Self {
        for proposal in proposals {
            match fix_command::check(case, self.node.as_deref(), proposal) {
                Ok(command) => self.commands.push(command),
                Err(Owned { thing, owner }) => {
                    self.withheld.push(format!(
                        "No command edits {thing}, because {owner} owns it and would undo that."
                    ));
                }
            }
        }
        self
    }

    /// The same, for a way out that the advice mentions, with `lead`, only if there are commands for it.
    pub fn stopgap(self, case: &Case, lead: &str, proposals: impl IntoIterator<Item = Proposal>) -> Self {
        let before = self.commands.len();
        let mut words = self.run(case, proposals);
        if words.commands.len() > before {
            words.advice = format!("{} {lead}", words.advice);
        }
        words
    }

    /// Adds a command, or the sentences that say why there is none.
    pub fn run_or_explain(mut self, case: &Case, proposal: Result<Proposal, String>) -> Self {
        match proposal {
            Ok(proposal) => return self.run(case, [proposal]),
            Err(why) => self.withheld.push(why),
        }
        self
    }
}
