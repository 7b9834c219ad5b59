//! A check: every pair of nodes and every Service, some at a time, and then a few whole traces.

pub mod pairs;
mod parts;
mod services;
mod traces;

use std::time::Duration;

pub use self::parts::{Inventory, OutsideHost, Scalable, Settings, cut};
use self::traces::InnerTrace;
use super::{Action, Hooks, action::live_hosts, owners, rounds};
use crate::{
    model::Query,
    quoting::Mask,
    recording::{Entry, Part, Recording, Step},
};

/// With a few probes each from every node, about as many as an agent sends in one round.
const AT_ONCE: usize = 64;
const OWNERS_TIME: Duration = Duration::from_secs(2);

pub struct CheckTask {
    parts: Vec<Part>,
    traces: Vec<InnerTrace>,
    has_datagrams: bool,
    timeout: Duration,
    is_dry_run: bool,
}

impl CheckTask {
    /// A check that runs out of time, agents or probes ends without [`Action::Finish`].
    pub(super) fn next(&self, recording: &Recording, time_left: Duration) -> Vec<Action> {
        if let Some(title) = &recording.title {
            let trace = self.traces.iter().find(|trace| trace.title == *title);
            return trace.map(|trace| trace.next(recording)).unwrap_or_default();
        }
        if recording.has_open_parts() {
            // Services that got no probe must not pass for ones that need none.
            let is_complete = !self.is_dry_run && !rounds::is_exhausted(recording);
            return if is_complete { self.seal(recording) } else { Vec::new() };
        }
        let Some(step) = self.step_after(recording.progress.step) else { return Vec::new() };
        // Too little time to wait for a silent probe would blame the network for our hurry.
        let can_probe = time_left >= self.timeout / 10 && live_hosts(recording).next().is_some();
        let is_read_only = recording.steps.no_agents.is_some();
        let actions = match step {
            Step::Arm if self.is_dry_run => vec![Action::Record(Entry::Open(self.parts.clone()))],
            _ if self.is_dry_run => return Vec::new(),
            Step::Arm | Step::Trace(_) if is_read_only => Vec::new(),
            Step::Batch(index) if is_read_only => vec![self.open(index)],
            Step::Arm => self.arm(recording),
            Step::Batch(index) if can_probe => vec![self.open(index), Action::Probe(time_left)],
            Step::Trace(index) if !time_left.is_zero() => self.traces[index].begin(recording),
            Step::Finish => vec![Action::Finish],
            _ => return Vec::new(),
        };
        [Action::Record(Entry::Begin(step))].into_iter().chain(actions).collect()
    }

    fn open(&self, batch: usize) -> Action {
        Action::Record(Entry::Open(self.parts.iter().skip(batch * AT_ONCE).take(AT_ONCE).cloned().collect()))
    }

    fn seal(&self, recording: &Recording) -> Vec<Action> {
        let questions = Some(owners::questions(recording)).filter(|questions| !questions.is_empty());
        let asking = questions
            .map(|questions| Action::AskOwners(questions, Mask::default(), OWNERS_TIME.min(self.timeout)));
        asking.into_iter().chain([Action::Record(Entry::Seal)]).collect()
    }

    fn step_after(&self, last: Option<Step>) -> Option<Step> {
        let batches = (0..self.parts.len().div_ceil(AT_ONCE)).map(Step::Batch);
        let traces = (0..self.traces.len()).map(Step::Trace);
        let mut steps = [Step::Arm].into_iter().chain(batches).chain(traces).chain([Step::Finish]);
        if last.is_some() {
            steps.find(|&step| Some(step) == last);
        }
        steps.next()
    }

    fn arm(&self, recording: &Recording) -> Vec<Action> {
        let names: Vec<String> = self.traces.iter().flat_map(InnerTrace::names).collect();
        let has_datagrams = self.has_datagrams || !names.is_empty();
        let hooks = Hooks {
            names,
            follows_real_traffic: self.traces.iter().any(InnerTrace::follows_real_traffic),
            ..Hooks::of(recording).with_datagrams_if(has_datagrams)
        };
        let rules = Query::rules_of(self.parts.iter().filter_map(|part| part.subject.service.as_ref()));
        rules
            .map(|query| Action::ask_all(recording, &query))
            .into_iter()
            .chain([Action::Arm(hooks)])
            .collect()
    }

    pub fn service_count(&self) -> usize {
        self.parts.iter().filter(|part| part.subject.service.is_some()).count()
    }
}
