//! The answer of `history`: episodes, changes and gaps, and what they allow as a verdict.

use std::{cmp::Reverse, net::IpAddr};

use anyhow::{Context as _, Result};
use itertools::Itertools as _;

use super::{
    bearing::{self, Effect},
    episodes::{self, Episode, Failure, SLACK_MS},
    evidence::{self, Diagnosed},
    loss,
    parties::{Parties, PodName},
    reading::LEAD_MS,
};
use crate::{
    diagnose::{Cause, Verdict},
    explain::Note,
    model::{
        ClusterChange, FlowCount, FlowEvent, Focus, HistoryQuestion, NodeChange, Period, Protocol, total,
    },
    recording::Recording,
    words::{count, list},
};

/// A running monitor has not yet written its last seconds.
pub(super) const UNWRITTEN_MS: u64 = 6000;
/// A change this long after the last failure may still have ended it, since clients pause between tries.
const AFTERMATH_MS: u64 = 60_000;

pub struct Timeline<'a> {
    pub recording: &'a Recording,
    pub question: &'a HistoryQuestion,
    pub episodes: Vec<Episode<'a>>,
    pub gaps: Vec<Gap<'a>>,
    pub verdict: Verdict,
    pub doubts: Vec<Note>,
    pub notes: Vec<Note>,
    /// Those of the focus that are known to have worked.
    pub working_connections: u64,
    pub(super) parties: Parties<'a>,
}

/// A time of which a node kept nothing.
pub struct Gap<'a> {
    pub node: &'a str,
    pub period: Period,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ChangeAt<'a> {
    Node(&'a str, &'a NodeChange),
    Cluster(&'a ClusterChange),
}

impl ChangeAt<'_> {
    pub const fn period(self) -> Period {
        match self {
            Self::Node(_, change) => change.period,
            Self::Cluster(change) => Period::at(change.time_ms),
        }
    }
}

impl<'a> Gap<'a> {
    /// Of every node that was asked.
    pub fn all(recording: &'a Recording, window: Period) -> Vec<Self> {
        let of_node = |node: &'a String| {
            let history = recording.histories().find(|(own, _)| own == node);
            let covered = history
                .into_iter()
                .flat_map(|(_, history)| &history.covered)
                .filter(|each| each.is_near(window, 0));
            let starts = std::iter::once(window.first_ms).chain(covered.clone().map(|each| each.last_ms));
            let has_record = covered.clone().next().is_some();
            let end = window.last_ms;
            let between = starts.zip(covered.map(|each| each.first_ms).chain([end]));
            let periods = between.filter(move |&(first, last)| {
                first.saturating_add(if last == end && has_record { UNWRITTEN_MS } else { 0 }) < last
            });
            periods.map(move |(first_ms, last_ms)| Self { node, period: Period { first_ms, last_ms } })
        };
        recording.hosts.keys().flat_map(of_node).collect()
    }
}

impl<'a> Timeline<'a> {
    pub fn of(recording: &'a Recording) -> Result<Self> {
        let question = recording.question.as_deref().context("the recording has no history")?;
        let mut timeline = Self {
            recording,
            question,
            episodes: Vec::new(),
            gaps: Gap::all(recording, question.window),
            verdict: Verdict::Inconclusive,
            doubts: Vec::new(),
            notes: Vec::new(),
            working_connections: 0,
            parties: Parties::of(recording.histories()),
        };
        let mut episodes = timeline.all_episodes();
        for episode in &mut episodes {
            if let Some(finding) = loss::between_nodes(&timeline, episode) {
                episode.diagnosed = Some(Diagnosed::Fault(Box::new(finding), None));
            }
        }
        timeline.episodes = episodes;
        timeline.working_connections = timeline.count_working();
        timeline.doubts = timeline.find_doubts();
        timeline.notes = timeline.find_notes();
        let has_fault = timeline.episodes.iter().any(|episode| episode.finding().is_some());
        timeline.verdict = Verdict::of(has_fault, !timeline.doubts.is_empty());
        Ok(timeline)
    }

    /// They are joined before they are picked, since a drop may show only an address that the focus does not know.
    fn all_episodes(&self) -> Vec<Episode<'a>> {
        let diagnosed =
            self.recording.histories().map(|(_, history)| evidence::of_node(history)).collect_vec();
        let failures = self.recording.histories().zip(&diagnosed).flat_map(|((node, history), diagnosed)| {
            history.failures.iter().filter(|count| count.event != FlowEvent::Unreplied).filter_map(
                move |count| {
                    Some((
                        Failure { node, count, period: count.period? },
                        count.evidence.and_then(|id| diagnosed.get(&id)),
                    ))
                },
            )
        });
        let mut episodes = episodes::all(failures.collect(), &self.parties);
        episodes.retain(|episode| {
            episode.failures.iter().any(|each| self.is_in_focus(each.node, each.count, each.period))
        });
        episodes
    }

    fn is_in_focus(&self, node: &str, count: &FlowCount, period: Period) -> bool {
        let servers = || count.servers().map(|server| server.ip());
        let ends = || servers().chain(count.ends.client);
        let pod = |address: IpAddr| self.parties.pod(address, period);
        match &self.question.focus {
            Focus::Everything => true,
            Focus::Node(name) => {
                node == name || ends().any(|end| self.parties.node(end, period) == Some(name))
            }
            Focus::Pods { namespace, name, .. } => ends().filter_map(pod).any(|pod| {
                namespace.as_ref().is_none_or(|own| own == pod.namespace)
                    && [pod.name, pod.workload()].contains(&name.as_str())
            }),
            Focus::Address { address, port: None } => ends().contains(address),
            &Focus::Address { address, port: Some(port) } => {
                count.servers().contains(&(address, port).into())
            }
            Focus::Service { namespace, addresses, workloads, .. } => {
                servers().any(|server| match pod(server) {
                    Some(pod) => {
                        pod.namespace == namespace && workloads.iter().any(|own| own == pod.workload())
                    }
                    None => addresses.contains(&server),
                })
            }
        }
    }

    /// Each connection between two nodes is counted at both ends, so the larger sum stands.
    fn count_working(&self) -> u64 {
        let of_end = |event: FlowEvent| {
            let counts = self
                .recording
                .histories()
                .flat_map(|(node, history)| history.traffic.iter().map(move |count| (node, count)));
            let own = counts.filter(|(node, count)| {
                (count.event, count.ends.protocol) == (event, Protocol::Tcp)
                    && self.is_in_focus(node, count, count.period.unwrap_or(self.question.window))
            });
            total(own.map(|(_, count)| count.times))
        };
        of_end(FlowEvent::Called).max(of_end(FlowEvent::Accepted))
    }

    /// All that were read, also from shortly before the time asked about.
    pub fn changes(&self) -> impl Iterator<Item = ChangeAt<'a>> + use<'a> {
        let of_nodes = self
            .recording
            .histories()
            .flat_map(|(node, history)| history.changes.iter().map(move |each| ChangeAt::Node(node, each)));
        of_nodes.chain(self.question.cluster_changes.iter().map(ChangeAt::Cluster))
    }

    /// The last one before it that bears on the failing step.
    pub fn began_with(&self, episode: &Episode) -> Option<ChangeAt<'a>> {
        let start = episode.period.first_ms;
        let before = Period { first_ms: start.saturating_sub(LEAD_MS), last_ms: start };
        // A change that is only polled for is noticed late.
        let candidates = self.changes().filter(|change| change.period().is_near(before, SLACK_MS));
        let bearing = candidates.filter_map(|change| Some((change, self.effect(episode, change)?)));
        let harmful = bearing.filter(|&(_, effect)| effect != Effect::Mends);
        let nearest = harmful.min_by_key(|&(change, effect)| {
            let time = change.period().first_ms;
            (effect != Effect::Breaks, time > start, time.abs_diff(start))
        });
        nearest.map(|(change, _)| change)
    }

    /// The first one after its last failure that bears on the failing step.
    pub fn ended_with(&self, episode: &Episode) -> Option<ChangeAt<'a>> {
        let end = episode.period.last_ms;
        let after = Period {
            first_ms: end.saturating_sub(SLACK_MS).max(episode.period.first_ms),
            last_ms: end.saturating_add(AFTERMATH_MS),
        };
        let beginning = self.began_with(episode);
        let candidates = self.changes().filter(|&change| {
            Period::at(change.period().last_ms).is_near(after, 0) && Some(change) != beginning
        });
        let helpful = candidates
            .filter(|&change| self.effect(episode, change).is_some_and(|effect| effect != Effect::Breaks));
        helpful.min_by_key(|change| change.period().last_ms.abs_diff(end))
    }

    fn effect(&self, episode: &Episode, change: ChangeAt) -> Option<Effect> {
        let finding = episode.finding()?;
        match change {
            ChangeAt::Node(node, change) => {
                let is_there = node == episode.node()
                    || (finding.cause == Cause::LostBetweenNodes
                        && finding.nodes.iter().any(|own| own == node));
                bearing::on(episode, &change.what).filter(|_| is_there)
            }
            ChangeAt::Cluster(change) => {
                let is_policy = finding.cause == Cause::NetworkPolicy
                    && change.kind == "NetworkPolicy"
                    && change.event.is_none();
                (is_policy
                    && self.pods(episode).any(|pod| change.namespace.as_deref() == Some(pod.namespace)))
                .then_some(Effect::Breaks)
            }
        }
    }

    /// Whether it is about a pod, a workload, a Service or a node that has a part in an episode.
    pub fn is_related(&self, change: &ClusterChange) -> bool {
        let is_named = |namespace: &str, name: &str| {
            change.namespace.as_deref() == Some(namespace) && change.name == name
        };
        let near = self
            .episodes
            .iter()
            .filter(|episode| episode.period.is_near(Period::at(change.time_ms), LEAD_MS));
        near.into_iter().any(|episode| {
            self.pods(episode)
                .any(|pod| is_named(pod.namespace, pod.name) || is_named(pod.namespace, pod.workload()))
                || (change.kind == "NetworkPolicy"
                    && self.pods(episode).any(|pod| change.namespace.as_deref() == Some(pod.namespace)))
                || (change.kind == "Node" && episode.failures.iter().any(|each| each.node == change.name))
                || (change.kind == "Service"
                    && self.services(episode).any(|name| {
                        *name
                            == format!("{}.{}", change.name, change.namespace.as_deref().unwrap_or_default())
                    }))
        })
    }

    fn pods<'e>(&'e self, episode: &'e Episode) -> impl Iterator<Item = PodName<'a>> + 'e {
        episode.failures.iter().flat_map(move |each| {
            let ends = each.count.servers().map(|server| server.ip()).chain(each.count.ends.client);
            ends.filter_map(move |end| self.parties.pod(end, each.period))
        })
    }

    fn services<'e>(&'e self, episode: &'e Episode) -> impl Iterator<Item = &'a String> + 'e {
        episode.counts().filter_map(|count| self.question.services.get(&count.ends.server?.ip()))
    }

    /// Those that fared worst first. Where a client's own node has counted its failures, it goes by that name.
    pub fn clients(&self, episode: &Episode) -> Vec<String> {
        let has_sockets = |node: &str| {
            episode.failures.iter().any(|each| each.node == node && each.count.event != FlowEvent::Dropped)
        };
        let is_masqueraded = |each: &Failure, client: IpAddr| {
            let node = self.parties.node(client, each.period);
            each.count.event == FlowEvent::Dropped
                && node.is_some_and(|node| {
                    self.parties.is_nodes_own(client, node, each.period) && has_sockets(node)
                })
        };
        let named = by_size(episode).filter_map(|each| match each.count.ends.client {
            Some(client) => (!is_masqueraded(each, client)).then(|| self.parties.name(client, each.period)),
            None if each.count.event == FlowEvent::Unroutable => Some(format!("node/{}", each.node)),
            None => (each.count.event != FlowEvent::Unaccepted).then(|| "many clients".to_owned()),
        });
        named.unique().collect()
    }

    /// As their clients call them, where that is known.
    pub fn servers(&self, episode: &Episode) -> Vec<String> {
        let is_backend = |each: &Failure| {
            episode.counts().any(|count| count.backend.is_some() && count.backend == each.count.ends.server)
        };
        let named = by_size(episode).filter(|each| !is_backend(each)).map(|each| {
            let Some(server) = each.count.ends.server else {
                let is_unknown = each.count.event == FlowEvent::Unroutable;
                return if is_unknown { "unknown addresses" } else { "many servers" }.to_owned();
            };
            let name = self
                .question
                .services
                .get(&server.ip())
                .cloned()
                .unwrap_or_else(|| self.parties.name(server.ip(), each.period));
            let suffix = if each.count.ends.protocol == Protocol::Udp { "/udp" } else { "" };
            if name.parse::<IpAddr>().is_ok() {
                format!("{server}{suffix}")
            } else {
                format!("{name}:{}{suffix}", server.port())
            }
        });
        named.unique().collect()
    }

    /// "212 connections from deploy/shop/checkout to db.shop:5432".
    pub fn calls(&self, episode: &Episode) -> String {
        let amount = match episode.failed_connections() {
            0 => count(episode.dropped_packets(), "packet"),
            connections => count(connections, "connection"),
        };
        let clients = self.clients(episode);
        let from = if clients.is_empty() { String::new() } else { format!(" from {}", list(clients)) };
        format!("{amount}{from} to {}", list(self.servers(episode)))
    }

    /// Whether the record ends before it does.
    pub const fn is_ongoing(&self, episode: &Episode) -> bool {
        episode.period.last_ms.saturating_add(2 * UNWRITTEN_MS) >= self.question.window.last_ms
    }

    /// Why it has no finding, as a sentence.
    pub fn why_unexplained(episode: &Episode) -> String {
        match &episode.diagnosed {
            Some(Diagnosed::Unclear(doubt)) if !doubt.is_empty() => doubt.clone(),
            _ if episode.counts().all(|count| count.event == FlowEvent::Unroutable) => {
                "The node had no route for them, and the kernel does not say where they were to go."
                    .to_owned()
            }
            _ if episode.dropped_packets() > 0 => "No evidence was kept or read for these drops.".to_owned(),
            _ => "No node that was read has a drop of their packets.".to_owned(),
        }
    }
}

fn by_size<'e, 'a>(episode: &'e Episode<'a>) -> impl Iterator<Item = &'e Failure<'a>> {
    episode
        .failures
        .iter()
        .sorted_by_key(|each| (each.count.event == FlowEvent::Dropped, Reverse(each.count.times)))
}
