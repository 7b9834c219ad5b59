//! What a check tests by a whole trace: the pods' own lookups, and the API server's calls.

use itertools::Itertools as _;

use super::Settings;
use crate::{
    model::{ControlPlane, DnsSetup, Goal, Query, Source, SourceKind, Subject},
    names::Name,
    plan::{Action, TraceTask, names, sources, steps},
    recording::{Entry, Mode, Part, Recording, Setup, Step, StepEntry},
    target::Target,
};

/// As many as have their pods listed.
const MAX_RESOLVING_NODES: usize = 64;
const STEPS: [Step; 5] = [Step::Resolve, Step::Dial, Step::DialDrops, Step::Certificate, Step::Owners];

pub struct InnerTrace {
    pub title: String,
    setup: Setup,
    task: TraceTask,
    control_plane: Option<ControlPlane>,
}

impl InnerTrace {
    fn new(
        title: String,
        check: &Setup,
        subject: Subject,
        sources: Vec<Source>,
        target: &Target,
        settings: &Settings,
    ) -> Self {
        let setup = Setup {
            subject,
            sources,
            command: (settings.command)(target),
            mode: Mode::Trace,
            ..check.clone()
        };
        let task = TraceTask { timeout: settings.trace_timeout, ..TraceTask::default() };
        Self { title, setup, task, control_plane: None }
    }

    /// `None` if there is no pod to ask from.
    pub fn lookups(recording: &Recording, check: &Setup, dns: DnsSetup, settings: &Settings) -> Option<Self> {
        let name = dns.names.first()?.clone();
        let cluster = check.subject.cluster.clone();
        let mut sources = if settings.has_named_sources {
            check.sources.clone()
        } else {
            sources::resolving(recording, &cluster, &dns, &[], false, MAX_RESOLVING_NODES)
        };
        // A pod that has opted out of the cluster's DNS is right not to know its names.
        sources.retain(|source| source.kind == SourceKind::Pod && !names::has_own_dns(&cluster, source));
        if sources.is_empty() {
            return None;
        }
        let subject = Subject { goal: Goal::Name { name: name.clone(), port: None }, service: None, cluster };
        let mut trace =
            Self::new("the pods' look-ups".to_owned(), check, subject, sources, &Target::Dns(name), settings);
        trace.task.dns = Some(dns);
        Some(trace)
    }

    /// `None` unless that part's Service has an endpoint.
    pub fn api_call(
        check: &Setup,
        part: &Part,
        control_plane: ControlPlane,
        settings: &Settings,
    ) -> Option<Self> {
        let service = part.subject.service.as_ref().filter(|service| !service.lacks_endpoints())?;
        let title = format!("the API server's call to {}", service.full_name());
        let sources =
            part.sources.iter().filter(|source| source.kind == SourceKind::ApiServer).cloned().collect_vec();
        let trace = Self::new(
            title,
            check,
            part.subject.clone(),
            sources,
            &Target::Service(Name::of(service), None),
            settings,
        );
        Some(Self { control_plane: Some(control_plane), ..trace })
    }

    /// The API server dials only where no agent stands in for it.
    pub const fn follows_real_traffic(&self) -> bool {
        self.control_plane.is_some() && self.setup.sources.is_empty()
    }

    pub fn names(&self) -> Vec<String> {
        self.task.dns.iter().flat_map(DnsSetup::all_names).map(|each| each.name.clone()).collect()
    }

    pub fn begin(&self, recording: &Recording) -> Vec<Action> {
        let begin = Entry::BeginTrace { title: self.title.clone(), setup: Box::new(self.setup.clone()) };
        let rules = Query::rules_of(self.task.dns.iter().flat_map(|dns| &dns.services));
        let mut actions = vec![Action::Record(begin)];
        actions.extend(rules.map(|query| Action::ask_all(recording, &query)));
        actions.push(Action::AwaitAnswers(self.task.timeout));
        actions.extend(self.control_plane.clone().map(StepEntry::ControlPlane).map(Action::note));
        actions
    }

    /// It has all of one trace's time.
    pub fn next(&self, recording: &Recording) -> Vec<Action> {
        let actions = steps::next(&self.task, &STEPS, recording, self.task.timeout);
        if actions.is_empty() { vec![Action::Record(Entry::EndTrace)] } else { actions }
    }
}
