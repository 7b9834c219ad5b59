//! What the planner can have done.

use std::{net::SocketAddr, time::Duration};

use itertools::Itertools as _;

use super::owners::Question;
use crate::{
    model::{Followed, Link, Query, SourceKind},
    protocol::Request,
    quoting::Mask,
    recording::{Entry, Inquiry, Recording, StepEntry},
};

/// Each request with its host.
pub type Round = Vec<(String, Request)>;

/// A duration is the longest that the action may take.
#[derive(Debug)]
pub enum Action {
    Record(Entry),
    /// It does not wait for the answers.
    Send(Round),
    /// An agent that still owes one then is given up.
    AwaitAnswers(Duration),
    /// Asks the API or this machine's resolver, and records what it finds.
    Inquire(Inquiry, Duration),
    /// Reads objects, Events and logs from the API, and records what may be quoted of them.
    AskOwners(Vec<Question>, Mask, Duration),
    /// Attaches the agents' hooks. `--timeout` runs from then on.
    Arm(Hooks),
    /// Gives reduced nodes programs on the ports of the pods that the first probes touch.
    WatchPods,
    /// Runs [`super::rounds`] until none is left, with the repeats and the second looks that they call for.
    Probe(Duration),
    /// The same for questions alone.
    ReadFacts(Duration),
    /// Has the agents report the real connections to these addresses.
    Follow(Vec<Followed>, Duration),
    /// Sends real requests, and waits for their results.
    Fetch(Round, Duration),
    /// Has the API server connect, and records how that ended.
    Dial(Vec<PlannedDial>, Duration),
    /// Ends a recording that was not cut short.
    Finish,
    /// Ends the command with this error.
    Refuse(String),
}

/// What the agents must be able to recognise.
#[derive(Debug, Default)]
#[expect(clippy::struct_excessive_bools, reason = "each holds apart from the others")]
pub struct Hooks {
    pub has_datagrams: bool,
    /// Those that probes will ask for.
    pub names: Vec<String>,
    pub follows_real_traffic: bool,
    pub has_outside_clients: bool,
    /// A small buffer holds all that the probes will cause.
    pub has_few_events: bool,
}

impl Hooks {
    /// What any probing of these nodes from these sources may need.
    pub fn of(recording: &Recording) -> Self {
        let mut sources = recording.setup.iter().flat_map(|setup| &setup.sources);
        let mut links = recording.known_hosts().flat_map(|(_, host)| &host.netns.links);
        Self {
            // A broken WireGuard tunnel is tested with datagrams.
            has_datagrams: links.any(Link::is_wireguard),
            has_outside_clients: sources.any(|source| source.kind == SourceKind::Here),
            ..Self::default()
        }
    }

    pub fn with_datagrams_if(self, are_sent: bool) -> Self {
        Self { has_datagrams: self.has_datagrams || are_sent, ..self }
    }
}

/// One of the API's proxy URLs, and where it leads.
#[derive(Debug)]
pub struct PlannedDial {
    pub resource: &'static str,
    pub namespace: Option<String>,
    /// As `[SCHEME:]NAME[:PORT]`.
    pub target: String,
    pub to: SocketAddr,
    pub service_port: Option<usize>,
}

impl Action {
    pub(super) fn note(entry: StepEntry) -> Self {
        Self::Record(Entry::Step(Box::new(entry)))
    }

    pub(super) fn ask_all(recording: &Recording, query: &Query) -> Self {
        let hosts = live_hosts(recording);
        Self::Send(hosts.map(|host| (host.clone(), Request::Ask(vec![query.clone()]))).collect())
    }
}

pub(super) fn live_hosts(recording: &Recording) -> impl Iterator<Item = &String> + Clone {
    recording.hosts.keys().filter(|host| recording.is_live(host))
}

/// For each live host, those of its queries that it has not been asked yet.
pub fn unasked(recording: &Recording, queries: impl IntoIterator<Item = (String, Query)>) -> Round {
    let is_new = |(host, query): &(String, Query)| {
        recording.is_live(host) && !recording.hosts[host].facts.contains_key(query)
    };
    let by_host = queries.into_iter().filter(is_new).unique().into_group_map();
    by_host.into_iter().sorted().map(|(host, queries)| (host, Request::Ask(queries))).collect()
}
