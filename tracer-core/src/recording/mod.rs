//! Everything that one trace learnt. A live trace and `explain` build it from the same entries.

mod connections;
mod dns;
pub mod format;
mod lookups;
mod observation;
mod packing;
mod parts;
mod progress;
mod repeats;
mod sharing;
mod statements;
mod steps;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

pub use self::{
    connections::ConnectionRecord,
    dns::DnsRecord,
    lookups::Owner,
    observation::{Call, Observation},
    parts::{BackendCount, Count, Counts, Part},
    progress::{Found, Inquiry, Progress, Step},
    repeats::{Limits, RepeatRecord},
    sharing::{Excerpt, Repeated, SharedPods},
    steps::{NoAgents, Role, StepEntry, StepRecord},
};
use crate::{
    model::{
        Attachment, Change, Cluster, Cni, Connections, DNS_PORT, DnsSetup, Fact, Flow, HistoryQuestion, Host,
        Leg, NetnsId, Peer, Pod, Probe, ProbeId, Protocol, ProxyRules, Query, Reading, RuleHit,
        ServiceSelector, Sighting, SocketEnd, Source, Style, Subject, Topic,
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
    /// A check or a watch turns to these parts.
    Open(Vec<Part>),
    /// How format version 2 holds an [`Observation`].
    Observed(Box<ProbeRecord>),
    /// The open parts are done. They keep the nodes' state as it is now, and later ones read it afresh.
    Seal,
    Counts(Box<Counts>),
    /// The API was read again after a failure, and differs so.
    Changed(Vec<Change>),
    /// The open parts, or those that open next, resolve these names.
    Dns(Box<DnsSetup>),
    /// The last entry but for [`Self::Finished`], where the run was not cut short.
    Ran(Run),
    /// The last entry of a trace that was not cut short.
    Finished,
    /// The real packet that an open part is about.
    Observation(Box<Observation>),
    Step(Box<StepEntry>),
    Cni(Box<Cni>),
    Limits(Limits),
    /// Comes before the request that sends it.
    Repeat {
        id: ProbeId,
        of: ProbeId,
    },
    /// A check or `app` turns to a whole trace, with steps of its own. The entries up to [`Self::EndTrace`] are that trace's.
    BeginTrace {
        title: String,
        setup: Box<Setup>,
    },
    EndTrace,
    /// This host's agent runs on another machine, so nothing that it has said counts.
    Refused(String),
    /// More of the pods that a check's parts refer to by their [`Excerpt`].
    Pods(Vec<Pod>),
    Repeated(Repeated),
    /// The steps before it are done, or had nothing to do.
    Begin(Step),
    Found(Box<(Inquiry, Found)>),
    /// What the owners of the failing stages say.
    Statements(Vec<(Topic, Reading)>),
    /// This host's sums so far, in place of its earlier ones.
    Connections(String, Box<Connections>),
    Peers(Vec<(IpAddr, Peer)>),
    Question(Box<HistoryQuestion>),
}

/// Which release ran, when, and for how long.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub version: String,
    /// In RFC 3339.
    pub started: String,
    pub seconds: f64,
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
    #[serde(default)]
    pub mode: Mode,
    /// For `app`: whose calls are observed, as it was typed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workload: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Trace,
    /// Each Service is a [`Part`].
    Check,
    /// Each kind of failure of real traffic is a [`Part`].
    Watch,
    /// Each dependency that fails gets a whole trace.
    App,
}

impl Mode {
    /// Whether it is about real traffic, and takes as long as it is told to.
    pub const fn observes(self) -> bool {
        matches!(self, Self::Watch | Self::App)
    }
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
    /// `None` for a UDP port that the user has not allowed us to send to.
    pub(crate) fn probe_style(&self, protocol: Protocol, port: u16) -> Option<Style> {
        match protocol {
            Protocol::Tcp => Some(if self.options.connect { Style::Connect } else { Style::Syn }),
            Protocol::Udp if port == DNS_PORT => Some(Style::DnsQuery),
            Protocol::Udp => self.options.udp.then_some(Style::Datagram),
            Protocol::Ipip | Protocol::Icmp | Protocol::Arp | Protocol::Other => None,
        }
    }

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
    /// The target was typed as a URL of the API server's proxy.
    #[serde(default)]
    pub is_proxy_url: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Recording {
    pub setup: Option<Setup>,
    pub hosts: Arc<BTreeMap<String, HostRecord>>,
    /// Without those of sealed parts.
    pub probes: BTreeMap<ProbeId, Arc<ProbeRecord>>,
    /// The real packets, likewise.
    observations: BTreeMap<ProbeId, Arc<Observation>>,
    pub finished: bool,
    pub changes: Arc<Vec<Change>>,
    pub rules_traced_in: TracedNamespaces,
    /// Each node's rules for many Services at once. A part has only its own.
    rules_of_many: Arc<BTreeMap<String, Arc<ProxyRules>>>,
    /// What the parts' excerpts are taken from.
    shared_cluster: Option<Arc<Cluster>>,
    readings: sharing::Readings,
    /// For a sealed part of a check: what its probes met.
    packed: Option<packing::Packed>,
    open: Vec<Arc<Part>>,
    /// Each reads as a trace of its own, once it is unpacked.
    pub sealed: Vec<Recording>,
    /// What this is a part of a check or a watch for.
    pub part: Option<Arc<Part>>,
    pub counts: Counts,
    pub connections: ConnectionRecord,
    /// Only `history` has one. Its nodes' answers are facts.
    pub question: Option<Arc<HistoryQuestion>>,
    pub dns: Arc<DnsRecord>,
    pub run: Option<Run>,
    pub steps: Arc<StepRecord>,
    pub cni: Arc<Cni>,
    pub statements: Arc<Vec<(Topic, Reading)>>,
    pub repeats: Arc<RepeatRecord>,
    pub progress: Progress,
    /// For a whole trace inside a check: what it tests.
    pub title: Option<String>,
    /// The check, while such a trace is under way.
    outer: Option<Box<Recording>>,
}

/// The namespaces, with their hosts, whose agents have been asked to trace the firewall rules that probes meet.
pub type TracedNamespaces = Arc<BTreeSet<(String, NetnsId)>>;

#[derive(Clone, Debug, Default)]
pub struct HostRecord {
    /// `None` if its agent never answered.
    pub host: Option<Arc<Host>>,
    pub blind: Option<String>,
    pub attachments: Vec<Attachment>,
    pub cleaned: Vec<String>,
    pub lost_events: u64,
    /// `None` for a question that is not answered yet.
    pub facts: BTreeMap<Query, Option<Fact>>,
    pub hits: HashMap<(NetnsId, Flow), Vec<RuleHit>>,
    /// Probes are out, and it has not yet confirmed that it reported all it saw of them.
    pub unflushed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProbeRecord {
    pub probe: Probe,
    pub from: Option<SocketAddr>,
    pub sent_ns: u64,
    pub closed: Option<(SocketEnd, u64)>,
    /// With the host that saw each.
    pub sightings: Vec<(String, Sighting)>,
    /// When it was sent.
    #[serde(skip)]
    pub rules_traced_in: TracedNamespaces,
}

impl ProbeRecord {
    fn new(probe: Probe, rules_traced_in: TracedNamespaces) -> Self {
        Self { probe, from: None, sent_ns: 0, closed: None, sightings: Vec::new(), rules_traced_in }
    }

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
                self.host_mut(host).blind.get_or_insert(reason);
            }
            Entry::Refused(host) => {
                Arc::make_mut(&mut self.rules_of_many).remove(&host);
                let record = self.host_mut(host);
                *record = HostRecord { blind: record.blind.take(), ..HostRecord::default() };
            }
            Entry::Open(parts) => self.open.extend(parts.into_iter().map(Arc::new)),
            Entry::Observed(record) => {
                if let Some(observation) = Observation::migrated(*record) {
                    self.add_observation(observation);
                }
            }
            Entry::Observation(observation) => self.add_observation(*observation),
            Entry::Seal => self.seal(),
            Entry::Counts(counts) => self.counts = *counts,
            Entry::Changed(changes) => Arc::make_mut(&mut self.changes).extend(changes),
            Entry::Dns(setup) => Arc::make_mut(&mut self.dns).setup = Some(*setup),
            Entry::Step(entry) => Arc::make_mut(&mut self.steps).apply(*entry),
            Entry::Cni(cni) => self.add_cni(cni.into()),
            Entry::Pods(pods) => self.add_shared_pods(pods),
            Entry::Repeated(repeated) => self.apply_repeated(repeated),
            Entry::Limits(limits) => Arc::make_mut(&mut self.repeats).limits = limits,
            Entry::Repeat { id, of } => drop(Arc::make_mut(&mut self.repeats).originals.insert(id, of)),
            Entry::BeginTrace { title, setup } => self.begin_trace(title, *setup),
            Entry::EndTrace => self.end_trace(true),
            Entry::Begin(step) => self.progress.step = Some(step),
            Entry::Found(inquiry) => self.progress.inquiries.push(*inquiry),
            Entry::Statements(readings) => self.add_statements(readings),
            Entry::Connections(host, sums) => drop(self.connections.by_host.insert(host, Arc::from(sums))),
            Entry::Peers(peers) => self.connections.peers.extend(peers),
            Entry::Question(question) => self.question = Some(question.into()),
            Entry::Ran(run) => self.run = Some(run),
            Entry::Finished => self.finished = true,
        }
    }

    /// The entries that begin another recording, with the same setup and the same agents.
    pub fn opening(&self) -> Vec<Entry> {
        let mut entries = Vec::from_iter(self.setup.clone().map(|setup| Entry::Setup(Box::new(setup))));
        for (host, record) in self.hosts.iter() {
            let hello = record.host.as_deref().map(|own| Report::Hello(Box::new(own.clone())));
            let reports = hello.into_iter().chain([Report::Attached(record.attachments.clone())]);
            entries.extend(reports.map(|report| Entry::Report { host: host.clone(), report }));
            entries.extend(record.blind.clone().map(|reason| Entry::Blind { host: host.clone(), reason }));
        }
        entries
    }

    fn add_observation(&mut self, observation: Observation) {
        self.observations.insert(observation.record().probe.id, Arc::new(observation));
    }

    /// Without those of sealed parts.
    pub fn observations(&self) -> impl Iterator<Item = &Observation> {
        self.observations.values().map(Arc::as_ref)
    }

    fn host_mut(&mut self, host: String) -> &mut HostRecord {
        Arc::make_mut(&mut self.hosts).entry(host).or_default()
    }

    fn probe_mut(&mut self, probe: ProbeId) -> Option<&mut ProbeRecord> {
        self.probes.get_mut(&probe).map(Arc::make_mut)
    }

    fn apply_request(&mut self, host: String, request: Request) {
        if let Request::Resolve(queries) = &request {
            let questions = queries.iter().map(|(probe, question)| (probe.id, question.clone()));
            Arc::make_mut(&mut self.dns).questions.extend(questions);
        }
        match &request {
            Request::Fetch(requests) => {
                let requests = requests.iter().map(|(probe, request)| (probe.id, request.clone()));
                Arc::make_mut(&mut self.steps).requests.extend(requests);
            }
            &Request::SendAsProxy(netns, proxy) => {
                Arc::make_mut(&mut self.steps).as_proxy.insert((host.clone(), netns), proxy);
            }
            Request::Arm(arming) if arming.rule_trace => {
                let own = self.host(&host).map(|known| (host.clone(), known.netns.id));
                Arc::make_mut(&mut self.rules_traced_in).extend(own);
            }
            &Request::TraceRules(netns) => {
                Arc::make_mut(&mut self.rules_traced_in).insert((host.clone(), netns));
            }
            Request::TraceStreams(_) => {
                Arc::make_mut(&mut self.rules_traced_in).retain(|(own, _)| *own != host);
            }
            _ => {}
        }
        let record = self.host_mut(host);
        match request {
            Request::Ask(queries) => {
                record.facts.extend(
                    queries.into_iter().filter(|query| !is_for_many(query)).map(|query| (query, None)),
                );
            }
            Request::Probe(_) | Request::Resolve(_) | Request::Fetch(_) => {
                // Once is enough for a round, which can have thousands of these requests. Only a host that has flushed gets one.
                if !record.unflushed {
                    for record in Arc::make_mut(&mut self.hosts).values_mut() {
                        record.unflushed = true;
                    }
                }
                for probe in request.probes().into_iter().cloned() {
                    let record = ProbeRecord::new(probe, self.rules_traced_in.clone());
                    self.probes.insert(record.probe.id, Arc::new(record));
                }
            }
            Request::Lease(_)
            | Request::Arm(_)
            | Request::TraceRules(_)
            | Request::WatchPods(_)
            | Request::AttachKprobes
            | Request::FollowNewFlows(_)
            | Request::SendAsProxy(..)
            | Request::Clean
            | Request::End(_)
            | Request::Flush
            | Request::Follow(_)
            | Request::Poll(_)
            | Request::Recall(_)
            | Request::Observe(..)
            | Request::Sweep
            | Request::CloseInterval(_)
            | Request::FollowPackets(_)
            | Request::TraceStreams(_)
            | Request::Leave => {}
        }
    }

    fn apply_report(&mut self, host: String, report: Report) {
        match report {
            Report::Hello(hello) => self.host_mut(host).host = Some(hello.into()),
            Report::Failed(reason) => self.host_mut(host).blind = Some(reason),
            Report::Attached(attachments) => {
                let known = &mut self.host_mut(host).attachments;
                // A watch traces the rules again and again.
                known.retain(|each| !attachments.contains(each) && !each.awaits_its_turn());
                known.extend(attachments);
            }
            Report::Cleaned(removed) => self.host_mut(host).cleaned.extend(removed),
            Report::Flushed { lost } => {
                let record = self.host_mut(host);
                (record.lost_events, record.unflushed) = (lost, false);
            }
            Report::Facts(facts) => {
                for (query, fact) in facts {
                    self.note_fact(&query, &fact);
                    match fact {
                        Fact::ProxyRules(rules) if is_for_many(&query) => {
                            Arc::make_mut(&mut self.rules_of_many).insert(host.clone(), Arc::new(rules));
                        }
                        _ if is_for_many(&query) => {
                            Arc::make_mut(&mut self.rules_of_many).remove(&host);
                        }
                        fact => drop(self.host_mut(host.clone()).facts.insert(query, Some(fact))),
                    }
                }
            }
            Report::Matched(hit) if self.mode() == Mode::Watch => self.credit_to_observed(host, &hit),
            Report::Matched(hit) => {
                self.host_mut(host).hits.entry((hit.netns, hit.flow)).or_default().push(*hit);
            }
            Report::Sent { probe, from, at_ns } => {
                if let Some(probe) = self.probe_mut(probe).filter(|record| record.probe.source.host == host) {
                    (probe.from, probe.sent_ns) = (from, at_ns);
                    probe.recognise_replies(0);
                }
            }
            Report::Closed { probe, end, at_ns } => {
                if let Some(probe) = self.probe_mut(probe).filter(|record| record.probe.source.host == host) {
                    probe.closed = Some((end, at_ns));
                }
            }
            Report::Resolved { probe, answer } => {
                if self.probes.get(&probe).is_some_and(|record| record.probe.source.host == host) {
                    Arc::make_mut(&mut self.dns).answers.insert(probe, answer);
                }
            }
            Report::Fetched { probe, result } => {
                if self.probes.get(&probe).is_some_and(|record| record.probe.source.host == host) {
                    Arc::make_mut(&mut self.steps).results.insert(probe, *result);
                }
            }
            Report::Seen(sighting) if sighting.sample.is_some() => {
                Arc::make_mut(&mut self.steps).add_traffic(host, *sighting);
            }
            Report::NewFlow(flow) => Arc::make_mut(&mut self.dns).add_new_flow(host, flow),
            // Other traffic matches the tag now and then, but hardly ever a whole identity.
            Report::Seen(sighting) => {
                let id = sighting.probe;
                let is_query =
                    sighting.packet.flow.protocol == Protocol::Udp && self.dns.questions.contains_key(&id);
                if let Some(probe) = self.probe_mut(id)
                    && probe.sightings.len() < MAX_SIGHTINGS
                {
                    probe.sightings.push((host.clone(), *sighting));
                    probe.recognise_replies(probe.sightings.len() - 1);
                }
                if is_query {
                    self.forget_other_queries(id, &host);
                }
            }
            Report::Polled(_) | Report::Log(_) => {}
        }
    }
}

const fn is_for_many(query: &Query) -> bool {
    matches!(query, Query::ProxyRules(ServiceSelector::Many(_)))
}
