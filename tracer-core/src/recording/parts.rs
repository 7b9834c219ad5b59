//! A check or a watch is many small cases, and so are the steps of a request. Each is cut out as a recording of its own, so that one
//! planner and one set of rules serve them and a single trace.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::Arc,
};

use itertools::Itertools as _;
use serde::{Deserialize, Serialize};

use super::{Excerpt, HostRecord, Mode, Observation, Recording, Setup, packing};
use crate::model::{
    Cluster, DnsFailure, DropInfo, Period, Point, ProxyRules, Query, RuleHit, Source, Stream, Subject,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub index: u32,
    /// With only as much of the cluster as bears on it.
    pub subject: Subject,
    /// In a check: which of the cluster bears on it. The subject's own cluster then has only its gaps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub excerpt: Option<Excerpt>,
    pub sources: Vec<Source>,
    /// The command that traces this part alone.
    pub command: String,
    /// In a check: it gets all the probes that `svc` would send.
    #[serde(default)]
    pub is_thorough: bool,
    /// In a watch: how many such packets there had been when it was opened.
    #[serde(default)]
    pub packets: u64,
    /// How many connections conntrack had refused on that node in the seconds before.
    #[serde(default)]
    pub clashes: u64,
}

/// A watch's counts so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub seconds: f64,
    /// The part of that time in which only drops and connections were counted.
    #[serde(default)]
    pub resting_seconds: f64,
    /// The packets whose way was followed, and how many they stand for.
    pub followed: u64,
    pub packets: u64,
    /// Those of the followed that were seen to get through.
    pub arrived: u64,
    pub by_part: BTreeMap<u32, Count>,
    /// Frees that are no loss to anyone.
    pub housekeeping: u64,
    /// Drops and losses that have no part.
    pub undiagnosed: u64,
    /// Drops of packets that are neither TCP nor UDP, by node.
    pub unparsed: Vec<(String, DropInfo, u64)>,
    pub resets_by_clients: u64,
    pub lost_events: u64,
    /// Addresses that did not fit into the agents' tables.
    pub unfollowed: usize,
    /// Answers that reached clients with another code than NOERROR: errors first, then the most frequent.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub dns_failures: Vec<(DnsFailure, Count)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub backends: Vec<(SocketAddr, BackendCount)>,
}

/// What a watch saw of one of a Service's endpoints.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BackendCount {
    /// Those that it accepted.
    pub connections: u64,
    /// Datagrams, and segments with data.
    pub packets_in: u64,
    pub packets_out: u64,
    pub dropped: u64,
    pub is_estimate: bool,
    /// Several clients have sent it data since it last sent any.
    pub is_silent: bool,
    /// Connections through the Service that their clients reset at this address.
    #[serde(default)]
    pub untranslated: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Count {
    pub packets: u64,
    /// Scaled up from a sample.
    pub is_estimate: bool,
    /// For a loss between two nodes: all packets that took that way.
    pub out_of: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub period: Option<Period>,
}

impl Recording {
    pub fn mode(&self) -> Mode {
        self.setup.as_ref().map_or(Mode::Trace, |setup| setup.mode)
    }

    /// With those of sealed parts.
    pub fn probes_sent(&self) -> impl Iterator<Item = &crate::model::Probe> + Clone {
        self.probe_records().map(|record| &record.probe)
    }

    /// With those of sealed parts.
    pub fn probe_records(&self) -> impl Iterator<Item = &super::ProbeRecord> + Clone {
        self.sealed
            .iter()
            .flat_map(|each| each.sealed.iter().chain([each]))
            .chain([self])
            .flat_map(|each| each.probes.values())
            .map(Arc::as_ref)
    }

    /// In a check: how many Services are done.
    pub fn sealed_services(&self) -> usize {
        let check = self.outer.as_deref().unwrap_or(self);
        check.sealed.iter().filter_map(|part| part.part.as_ref()?.subject.service.as_ref()).count()
    }

    pub const fn has_open_parts(&self) -> bool {
        !self.open.is_empty()
    }

    pub fn is_open(&self, part: u32) -> bool {
        self.open.iter().any(|each| each.index == part)
    }

    /// As they stand now.
    pub fn open_parts(&self) -> Vec<Self> {
        self.each_open_part().collect()
    }

    /// The same, one at a time.
    pub(crate) fn each_open_part(&self) -> impl Iterator<Item = Self> {
        self.cut_out().map(Self::with_own_surroundings)
    }

    /// The open parts, each still with the cluster and the Service rules that all share.
    fn cut_out(&self) -> impl Iterator<Item = Self> {
        let mut probes = self.probes.iter().into_group_map_by(|(_, record)| record.probe.part);
        let mut observations =
            self.observations.iter().into_group_map_by(|(_, each)| each.record().probe.part);
        let cut_out = move |part: &Arc<Part>| {
            let own = probes.remove(&Some(part.index)).unwrap_or_default();
            let seen = observations.remove(&Some(part.index)).unwrap_or_default();
            Self {
                setup: self.setup.as_ref().map(|whole| Setup {
                    subject: part.subject.clone(),
                    sources: part.sources.clone(),
                    command: part.command.clone(),
                    kubectl: whole.kubectl.clone(),
                    via: whole.via.clone(),
                    workload: None,
                    ..*whole
                }),
                hosts: self.hosts.clone(),
                probes: own.into_iter().map(|(&id, record)| (id, record.clone())).collect(),
                observations: seen.into_iter().map(|(&id, each)| (id, each.clone())).collect(),
                finished: true,
                changes: self.changes.clone(),
                rules_traced_in: self.rules_traced_in.clone(),
                rules_of_many: self.rules_of_many.clone(),
                shared_cluster: self.shared_cluster.clone(),
                part: Some(part.clone()),
                dns: self.dns.clone(),
                steps: self.steps.clone(),
                cni: self.cni.clone(),
                statements: self.statements.clone(),
                repeats: self.repeats.clone(),
                ..Self::default()
            }
        };
        self.open.iter().map(cut_out)
    }

    /// Gives a part that was cut out its own piece of the cluster, and its own Service's rules.
    pub(super) fn with_own_surroundings(mut self) -> Self {
        let Some(part) = self.part.clone() else { return self };
        self.rules_of_many = Arc::new(self.rules_for(&part));
        if let (Some(excerpt), Some(shared), Some(setup)) =
            (&part.excerpt, &self.shared_cluster, &mut self.setup)
        {
            setup.subject.cluster = Cluster { gaps: part.subject.cluster.gaps.clone(), ..excerpt.of(shared) };
        }
        self
    }

    fn rules_for(&self, part: &Part) -> BTreeMap<String, Arc<ProxyRules>> {
        let Some(service) = &part.subject.service else { return BTreeMap::new() };
        let narrowed = |all: &ProxyRules| {
            let own = all
                .frontends
                .iter()
                .filter(|each| each.name == service.name && each.namespace == service.namespace);
            let frontends = own.cloned().collect_vec();
            let dnat_rules =
                all.dnat_rules.iter().filter(|rule| frontends.iter().any(|each| rule.is_for(each)));
            ProxyRules {
                backends: all.backends.clone(),
                dnat_rules: dnat_rules.cloned().collect(),
                frontends,
                pod_ranges: all.pod_ranges.clone(),
                other_services: Vec::new(),
            }
        };
        // Most nodes share their rules with others.
        let mut done: HashMap<*const ProxyRules, Arc<ProxyRules>> = HashMap::new();
        let mut own = BTreeMap::new();
        for (host, all) in self.rules_of_many.iter() {
            let rules = done.entry(Arc::as_ptr(all)).or_insert_with(|| Arc::new(narrowed(all)));
            own.insert(host.clone(), rules.clone());
        }
        own
    }

    pub(super) fn begin_trace(&mut self, title: String, setup: Setup) {
        self.end_trace(false);
        let outer = std::mem::take(self);
        (self.setup, self.title, self.hosts) = (Some(setup), Some(title), outer.hosts.clone());
        self.rules_of_many.clone_from(&outer.rules_of_many);
        self.rules_traced_in = outer.rules_traced_in.clone();
        self.outer = Some(Box::new(outer));
    }

    /// One that was cut short is left out.
    pub(super) fn end_trace(&mut self, is_finished: bool) {
        let Some(outer) = self.outer.take() else { return };
        let inner = std::mem::replace(self, *outer);
        self.hosts = inner.hosts.clone();
        self.rules_traced_in = inner.rules_traced_in.clone();
        self.sealed.extend(is_finished.then_some(Self { finished: true, ..inner }));
    }

    /// The probes of the check that this trace is inside.
    pub(crate) fn earlier_probes(&self) -> usize {
        self.outer.as_ref().map_or(0, |outer| outer.probes_sent().count())
    }

    /// A measurement is made across parts, so those with repeats stay as they are.
    fn packed_parts(&self) -> Vec<Self> {
        let hosts = Arc::new(packing::without_hits(&self.hosts));
        let pack = |part: Self| {
            let has_repeats = part.probes.keys().any(|&id| self.repeats.is_repeat(id));
            if has_repeats { part.with_own_surroundings() } else { part.pack(hosts.clone()) }
        };
        self.cut_out().map(pack).collect()
    }

    pub(super) fn seal(&mut self) {
        if let Some(earlier) = self.sealed.last().filter(|earlier| earlier.cni == self.cni) {
            self.cni = earlier.cni.clone();
        }
        let parts = if self.mode() == Mode::Check { self.packed_parts() } else { self.open_parts() };
        self.sealed.extend(parts);
        self.open.clear();
        self.observations.clear();
        // The steps of one request follow each other within moments, and share what was read.
        if self.mode() == Mode::Trace {
            return self.probes.retain(|_, record| record.probe.part.is_none());
        }
        self.probes.clear();
        (self.changes, self.cni, self.statements) = Default::default();
        let afresh = |record: &HostRecord| HostRecord {
            host: record.host.clone(),
            blind: record.blind.clone(),
            attachments: record.attachments.clone(),
            lost_events: record.lost_events,
            facts: [Query::Containers, Query::RateLimits]
                .into_iter()
                .filter_map(|query| record.facts.get(&query).cloned().map(|fact| (query, fact)))
                .collect(),
            ..HostRecord::default()
        };
        self.hosts =
            Arc::new(self.hosts.iter().map(|(name, record)| (name.clone(), afresh(record))).collect());
    }

    /// The rules are traced only after a packet was dropped, so its successors speak for it.
    pub(super) fn credit_to_observed(&mut self, host: String, hit: &RuleHit) {
        let drops = self.observations().flat_map(Observation::sightings).filter(|(by, each)| {
            *by == host && each.netns == hit.netns && matches!(each.point, Point::Drop(_))
        });
        let flows = drops.filter(|(_, each)| Stream::of(&each.packet).covers(hit.flow));
        let flows = flows.map(|(_, each)| each.packet.outer()).unique().collect_vec();
        let record = self.host_mut(host);
        for flow in flows {
            let (hit, hits) =
                (RuleHit { flow, ..hit.clone() }, record.hits.entry((hit.netns, flow)).or_default());
            hits.retain(|earlier| *earlier != hit);
            hits.push(hit);
        }
    }
}
