//! Everything that one trace learnt. A live trace and `explain` build it from the same entries.

mod file;
mod lookups;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::SocketAddr,
};

use serde::{Deserialize, Serialize};

pub use self::file::{Writer, read};
use crate::{
    model::{
        Attachment, Fact, Flow, Host, Leg, NetnsId, Probe, ProbeId, Query, RuleHit, Sighting, SocketEnd,
        Source, Subject,
    },
    protocol::{Report, Request},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Entry {
    Setup(Box<Setup>),
    Request {
        host: String,
        request: Request,
    },
    Report {
        host: String,
        report: Report,
    },
    /// This host's agent did not start, or stopped answering.
    Blind {
        host: String,
        reason: String,
    },
    /// The last entry of a trace that was not cut short.
    Finished,
}

/// What was asked for, once the target is resolved and the agents have answered.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    pub subject: Subject,
    pub sources: Vec<Source>,
    pub options: Options,
    /// The command line that names the same target, for advice on what to run next.
    pub command: String,
    /// `kubectl`, with the flags that pick the same cluster.
    pub kubectl: String,
    /// The prefix that started the agents.
    pub via: Option<String>,
    #[serde(default)]
    pub agent_pods: AgentPods,
}

/// Whether agents ran in pods, or could have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AgentPods {
    #[default]
    Unavailable,
    /// The user may launch them, and did not.
    Allowed,
    Standing,
    Launched,
}

impl Setup {
    /// The flags that reached other nodes, each after a space. `None` if only this node was traced.
    pub fn reach(&self) -> Option<String> {
        match (&self.via, self.agent_pods) {
            (Some(via), _) => Some(format!(" --via {}", crate::words::quote(via))),
            (_, AgentPods::Launched) => Some(" --launch".to_owned()),
            (_, AgentPods::Standing) => Some(String::new()),
            (_, AgentPods::Allowed | AgentPods::Unavailable) => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[expect(clippy::struct_excessive_bools, reason = "one for each flag")]
pub struct Options {
    pub tag: u16,
    pub connect: bool,
    pub udp: bool,
    pub rule_trace: bool,
    pub full_size: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Recording {
    pub setup: Option<Setup>,
    pub hosts: BTreeMap<String, HostRecord>,
    pub probes: BTreeMap<ProbeId, ProbeRecord>,
    pub finished: bool,
}

#[derive(Clone, Debug, Default)]
pub struct HostRecord {
    /// `None` if its agent never answered.
    pub host: Option<Host>,
    pub blind: Option<String>,
    pub attachments: Vec<Attachment>,
    pub rules_traced_in: BTreeSet<NetnsId>,
    pub cleaned: Vec<String>,
    pub lost_events: u64,
    /// `None` for a question that is not answered yet.
    pub facts: BTreeMap<Query, Option<Fact>>,
    pub hits: HashMap<(NetnsId, Flow), Vec<RuleHit>>,
    /// Probes are out, and it has not yet confirmed that it reported all it saw of them.
    pub unflushed: bool,
}

#[derive(Clone, Debug)]
pub struct ProbeRecord {
    pub probe: Probe,
    pub from: Option<SocketAddr>,
    pub sent_ns: u64,
    pub closed: Option<(SocketEnd, u64)>,
    /// With the host that saw each.
    pub sightings: Vec<(String, Sighting)>,
}

impl ProbeRecord {
    /// The kernel takes an echoed datagram for a request wherever NAT gives it a tuple that no hook saw on the way there.
    fn recognise_replies(&mut self, first: usize) {
        for (_, Sighting { packet, .. }) in &mut self.sightings[first..] {
            if packet.leg == Leg::Request && Some(packet.flow.destination) == self.from {
                packet.leg = Leg::Reply;
            }
        }
    }
}

/// Far more than a packet and its retransmissions cause. Past this, a routing loop adds nothing.
const MAX_SIGHTINGS: usize = 2000;

impl Recording {
    pub fn apply(&mut self, entry: Entry) {
        match entry {
            Entry::Setup(setup) => self.setup = Some(*setup),
            Entry::Request { host, request } => self.apply_request(host, request),
            Entry::Report { host, report } => self.apply_report(host, report),
            Entry::Blind { host, reason } => {
                self.hosts.entry(host).or_default().blind.get_or_insert(reason);
            }
            Entry::Finished => self.finished = true,
        }
    }

    fn apply_request(&mut self, host: String, request: Request) {
        let record = self.hosts.entry(host).or_default();
        match request {
            Request::Ask(queries) => record.facts.extend(queries.into_iter().map(|query| (query, None))),
            Request::TraceRules(netns) => {
                record.rules_traced_in.insert(netns);
            }
            Request::Probe(probes) => {
                for probe in probes {
                    let record =
                        ProbeRecord { probe, from: None, sent_ns: 0, closed: None, sightings: Vec::new() };
                    self.probes.insert(record.probe.id, record);
                }
                self.hosts.values_mut().for_each(|record| record.unflushed = true);
            }
            Request::Arm(_)
            | Request::WatchPods(_)
            | Request::Clean
            | Request::End(_)
            | Request::Flush
            | Request::Leave => {}
        }
    }

    fn apply_report(&mut self, host: String, report: Report) {
        let record = self.hosts.entry(host.clone()).or_default();
        match report {
            Report::Hello(hello) => record.host = Some(*hello),
            Report::Failed(reason) => record.blind = Some(reason),
            Report::Attached(attachments) => record.attachments.extend(attachments),
            Report::Cleaned(removed) => record.cleaned.extend(removed),
            Report::Flushed { lost } => (record.lost_events, record.unflushed) = (lost, false),
            Report::Facts(facts) => {
                record.facts.extend(facts.into_iter().map(|(query, fact)| (query, Some(fact))));
            }
            Report::Matched(hit) => record.hits.entry((hit.netns, hit.flow)).or_default().push(*hit),
            Report::Sent { probe, from, at_ns } => {
                if let Some(probe) = self.probes.get_mut(&probe) {
                    (probe.from, probe.sent_ns) = (from, at_ns);
                    probe.recognise_replies(0);
                }
            }
            Report::Closed { probe, end, at_ns } => {
                if let Some(probe) = self.probes.get_mut(&probe) {
                    probe.closed = Some((end, at_ns));
                }
            }
            // Other traffic matches the tag now and then, but hardly ever a whole identity.
            Report::Seen(sighting) => {
                if let Some(probe) = self.probes.get_mut(&sighting.probe)
                    && probe.sightings.len() < MAX_SIGHTINGS
                {
                    probe.sightings.push((host, *sighting));
                    probe.recognise_replies(probe.sightings.len() - 1);
                }
            }
            Report::Log(_) => {}
        }
    }
}
