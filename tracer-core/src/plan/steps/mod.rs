//! The steps of a trace, in the order in which a client's call meets them.
//!
//! A step is written as if all that it reads were at hand. Where the recording lacks something, `?` returns the actions
//! that get it, and the step is planned again once they are done.

mod api_server;
mod behind;
mod certificates;
mod connections;
mod drops;
mod forward_proxy;
mod greetings;
mod inquiries;
mod names;
mod owners;
mod requests;
#[cfg(test)]
mod tests;
mod without_agents;

use std::time::Duration;

pub use self::drops::Caller;
use super::{Action, Hooks, TraceTask, action::live_hosts, rounds, unasked};
use crate::{
    diagnose::Conclusions,
    model::{DnsSetup, Goal, Protocol, Query},
    path::Trace,
    recording::{Entry, Part, Recording, Setup, Step},
};

pub const OF_A_TRACE: [Step; 19] = [
    Step::ForwardProxy,
    Step::Arm,
    Step::Target,
    Step::Resolve,
    Step::Connect,
    Step::Behind,
    Step::Request,
    Step::RepeatRequest,
    Step::RequestDrops,
    Step::OtherPath,
    Step::Greeting,
    Step::Dial,
    Step::DialDrops,
    Step::Certificate,
    Step::Connections,
    Step::Owners,
    Step::Leads,
    Step::OwnersOfLeads,
    Step::Finish,
];

/// For a dependency that fails. Its agents are attached already, and its address is the one that the client calls.
pub const OF_A_DEPENDENCY: [Step; 6] =
    [Step::Target, Step::Resolve, Step::Connect, Step::Behind, Step::Connections, Step::Owners];
/// A probe leaves up to 20 events on a node.
const FEW_PROBES: usize = 160;

/// The actions that get what a step needs to know.
struct Missing(Vec<Action>);

type Planned<T = Vec<Action>> = Result<T, Missing>;

struct Planner<'a> {
    task: &'a TraceTask,
    recording: &'a Recording,
    setup: &'a Setup,
    time_left: Duration,
}

/// Those of the first step that has any, among the `steps` after the one that was last begun.
pub fn next(task: &TraceTask, steps: &[Step], recording: &Recording, time_left: Duration) -> Vec<Action> {
    let Some(setup) = &recording.setup else { return Vec::new() };
    let planner = Planner { task, recording, setup, time_left };
    let begun =
        steps.iter().position(|&step| Some(step) == recording.progress.step).map_or(0, |last| last + 1);
    let actions = steps[begun..].iter().find_map(|&step| match planner.plan(step) {
        Ok(actions) if actions.is_empty() => None,
        Ok(actions) => Some([Action::Record(Entry::Begin(step))].into_iter().chain(actions).collect()),
        Err(Missing(actions)) => Some(actions),
    });
    actions.unwrap_or_default()
}

impl Planner<'_> {
    fn plan(&self, step: Step) -> Planned {
        let has_agents = live_hosts(self.recording).next().is_some();
        match step {
            Step::ForwardProxy => self.turn_to_forward_proxy(),
            Step::Finish => Ok(vec![Action::Finish]),
            Step::Resolve if has_agents && self.task.is_dry_run && self.is_about_name() => {
                self.open_lookups()
            }
            _ if self.task.is_dry_run => Ok(Vec::new()),
            Step::Behind if !has_agents => self.read_the_way(),
            Step::Owners => self.ask_owners(),
            _ if !has_agents => Ok(Vec::new()),
            Step::Arm => self.arm(),
            Step::Target if self.is_about_name() => Ok(Vec::new()),
            Step::Target => Ok(vec![Action::WatchPods, Action::Probe(self.time_left)]),
            Step::Resolve => self.open_lookups().map(|opening| self.then_probe(opening)),
            Step::Connect => self.connect(),
            Step::Behind => self.go_behind(),
            Step::Request => Ok(self.request()),
            Step::RepeatRequest => self.repeat_stalled_requests(),
            Step::RequestDrops => Ok(self.diagnose_drops(Caller::Proxies)),
            Step::Greeting => Ok(self.await_greetings()),
            Step::Dial => Ok(self.dial()),
            Step::DialDrops => Ok(self.diagnose_drops(Caller::ApiServer)),
            Step::Certificate => Ok(self.check_certificates()),
            Step::OtherPath => Ok(self.request_other_path()),
            Step::Connections => self.read_connections(),
            Step::Leads => self.follow_leads(),
            Step::OwnersOfLeads => self.ask_owners_of_leads(),
            Step::Batch(_) | Step::Trace(_) => Ok(Vec::new()),
        }
    }

    /// The sources' resolver files are read while the agents attach.
    fn arm(&self) -> Planned {
        let dials = match self.planned_dials() {
            Ok(dials) => dials,
            Err(error) => return Ok(vec![Action::Refuse(error.to_string())]),
        };
        let dns = self.names_to_resolve()?;
        let probes = rounds::first_probes(self.recording);
        let follows_real_traffic = self.task.request.is_some() || !dials.is_empty();
        let has_datagrams = dns.is_some() || probes.iter().any(|probe| probe.protocol == Protocol::Udp);
        let hooks = Hooks {
            names: dns.iter().flat_map(DnsSetup::all_names).map(|each| each.name.clone()).collect(),
            follows_real_traffic,
            has_few_events: !follows_real_traffic && !self.is_about_name() && probes.len() <= FEW_PROBES,
            ..Hooks::of(self.recording).with_datagrams_if(has_datagrams)
        };
        let files = dns.iter().flat_map(|dns| self.resolver_queries(dns));
        Ok(vec![Action::Send(unasked(self.recording, files)), Action::Arm(hooks)])
    }

    const fn is_about_name(&self) -> bool {
        matches!(self.setup.subject.goal, Goal::Name { .. })
    }

    /// Whether the steps so far have shown a fault.
    fn has_cause(&self) -> bool {
        Trace::of(self.recording)
            .is_ok_and(|trace| Conclusions::of(&trace).iter().any(|each| each.blame.is_fault()))
    }

    /// For one answer of an agent, of the API or of a server.
    fn wait_timeout(&self) -> Duration {
        self.task.timeout / 4
    }

    /// For what a step needs before it can begin.
    fn preparation_timeout(&self) -> Duration {
        (self.time_left / 2).max(self.wait_timeout())
    }

    /// Has the nodes' rules for their Services read, and then opens and probes the parts.
    fn probe_parts(&self, parts: Vec<Part>) -> Vec<Action> {
        if parts.is_empty() {
            return Vec::new();
        }
        let rules = Query::rules_of(parts.iter().filter_map(|part| part.subject.service.as_ref()));
        let mut opening = Vec::from_iter(rules.map(|query| Action::ask_all(self.recording, &query)));
        opening
            .extend([Action::AwaitAnswers(self.preparation_timeout()), Action::Record(Entry::Open(parts))]);
        self.then_probe(opening)
    }

    /// Probes the parts that these actions open, if there are any actions.
    fn then_probe(&self, mut opening: Vec<Action>) -> Vec<Action> {
        // Too little time to wait for a silent probe would blame the network for our hurry.
        let time = self.time_left.max(self.task.timeout / 2);
        if !opening.is_empty() {
            opening.extend([Action::WatchPods, Action::Probe(time), Action::Record(Entry::Seal)]);
        }
        opening
    }

    /// Ends the parts of real connections, which get no probes.
    fn explain_and_seal(&self) -> [Action; 2] {
        [Action::ReadFacts(self.wait_timeout()), Action::Record(Entry::Seal)]
    }
}
