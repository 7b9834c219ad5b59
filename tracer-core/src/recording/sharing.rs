//! What many parts of a check have in common is recorded, and held in memory, once.

use std::{collections::HashMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Entry, Mode, Part, Recording, is_for_many};
use crate::{
    model::{Cluster, Cni, Fact, Listing, Pod, Query, ServiceSelector},
    protocol::{Report, Request},
};

/// Keeps an entry well below the longest line that is read.
const PODS_PER_ENTRY: usize = 1000;

/// The piece of the check's cluster that bears on one part. Policies and namespaces follow from the pods.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Excerpt {
    /// Positions among the pods of [`Entry::Pods`].
    pods: Vec<usize>,
    nodes: Vec<String>,
}

/// The pods that a check's parts refer to.
#[derive(Default)]
pub struct SharedPods {
    pods: Vec<Pod>,
    /// A pod may have changed between two lists, so a name can have several.
    by_name: HashMap<String, Vec<usize>>,
}

impl SharedPods {
    /// Replaces the part's own copy of the cluster by an [`Excerpt`].
    pub fn share(&mut self, mut part: Part) -> Part {
        let Cluster { pods, nodes, gaps, .. } = std::mem::take(&mut part.subject.cluster);
        part.subject.cluster.gaps = gaps;
        part.excerpt = Some(Excerpt {
            pods: pods.into_iter().map(|pod| self.position(pod)).collect(),
            nodes: nodes.iter().map(|node| node.name.clone()).collect(),
        });
        // Collected in place, it would keep the room that the pods took.
        part.excerpt.iter_mut().for_each(|excerpt| excerpt.pods.shrink_to_fit());
        part
    }

    fn position(&mut self, pod: Pod) -> usize {
        let namesakes = self.by_name.entry(pod.full_name()).or_default();
        if let Some(&known) = namesakes.iter().find(|&&position| self.pods[position] == pod) {
            return known;
        }
        namesakes.push(self.pods.len());
        self.pods.push(pod);
        self.pods.len() - 1
    }

    /// To be recorded before the parts are opened.
    pub fn entries(&self) -> impl Iterator<Item = Entry> {
        self.pods.chunks(PODS_PER_ENTRY).map(|pods| Entry::Pods(pods.to_vec()))
    }
}

impl Excerpt {
    /// `shared` has the pods of [`Entry::Pods`].
    pub(super) fn of(&self, shared: &Cluster) -> Cluster {
        let pods = self.pods.iter().filter_map(|&position| shared.pods.get(position)).cloned().collect();
        shared.narrowed(pods, self.nodes.iter().map(String::as_str))
    }
}

/// Stands for a large reading that gave what an earlier one did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Repeated {
    /// With its position among the whole tables that the check has recorded.
    Table { host: String, query: Query, position: usize },
    /// The host has the same rules for the check's Services as that one.
    ProxyRules { host: String, like: String },
    /// The policies and the CNI's objects are as they were last recorded.
    Cni,
}

/// The readings that [`Repeated`] refers to.
#[derive(Clone, Debug, Default)]
pub(super) struct Readings {
    tables: Vec<Arc<Listing>>,
    cni: Option<Arc<Cni>>,
}

impl Recording {
    pub(super) fn add_shared_pods(&mut self, pods: Vec<Pod>) {
        let Some(setup) = &self.setup else { return };
        let shared = self
            .shared_cluster
            .get_or_insert_with(|| Arc::new(Cluster { pods: Vec::new(), ..setup.subject.cluster.clone() }));
        Arc::make_mut(shared).pods.extend(pods);
    }

    /// The entries to record in place of this one. In a check, they repeat nothing large.
    pub fn abridged(&self, entry: Entry) -> Vec<Entry> {
        match entry {
            _ if self.mode() != Mode::Check => vec![entry],
            Entry::Cni(cni) if self.readings.cni.as_deref() == Some(&cni) => {
                vec![Entry::Repeated(Repeated::Cni)]
            }
            Entry::Request { host, request: Request::Ask(queries) } => {
                let request = Request::Ask(queries.into_iter().map(without_names).collect());
                vec![Entry::Request { host, request }]
            }
            Entry::Report { host, report: Report::Facts(facts) } => {
                let (mut new, mut entries) = (Vec::new(), Vec::new());
                for (query, fact) in facts {
                    match self.earlier_reading(&host, &query, &fact) {
                        Some(repeated) => entries.push(Entry::Repeated(repeated)),
                        None => new.push((without_names(query), fact)),
                    }
                }
                entries.push(Entry::Report { host, report: Report::Facts(new) });
                entries
            }
            entry => vec![entry],
        }
    }

    fn earlier_reading(&self, host: &str, query: &Query, fact: &Fact) -> Option<Repeated> {
        match fact {
            Fact::Rules(listing) => {
                let position = self.readings.tables.iter().position(|earlier| earlier == listing)?;
                Some(Repeated::Table { host: host.to_owned(), query: query.clone(), position })
            }
            Fact::ProxyRules(rules) if is_for_many(query) => {
                let (like, _) = self.rules_of_many.iter().find(|(_, earlier)| ***earlier == *rules)?;
                Some(Repeated::ProxyRules { host: host.to_owned(), like: like.clone() })
            }
            _ => None,
        }
    }

    pub(super) fn note_fact(&mut self, query: &Query, fact: &Fact) {
        if let (Mode::Check, Query::Rules { chain: None, .. }, Fact::Rules(listing)) =
            (self.mode(), query, fact)
        {
            self.readings.tables.push(listing.clone());
        }
    }

    pub(super) fn add_cni(&mut self, cni: Arc<Cni>) {
        if cni.policies.is_some() || !cni.objects.is_empty() {
            self.readings.cni = Some(cni.clone());
        }
        if *self.cni == Cni::default() {
            self.cni = cni;
        } else {
            Arc::make_mut(&mut self.cni).extend(Arc::unwrap_or_clone(cni));
        }
    }

    pub(super) fn apply_repeated(&mut self, repeated: Repeated) {
        match repeated {
            Repeated::Table { host, query, position } => {
                let fact = self.readings.tables.get(position).cloned().map(Fact::Rules);
                self.host_mut(host).facts.insert(query, fact);
            }
            Repeated::ProxyRules { host, like } => {
                let rules = self.rules_of_many.get(&like).cloned();
                Arc::make_mut(&mut self.rules_of_many).extend(rules.map(|rules| (host, rules)));
            }
            Repeated::Cni => {
                if let Some(cni) = self.readings.cni.clone() {
                    self.add_cni(cni);
                }
            }
        }
    }
}

/// Every node is asked about every Service, and the parts name those already.
fn without_names(query: Query) -> Query {
    if is_for_many(&query) { Query::ProxyRules(ServiceSelector::Many(Vec::new())) } else { query }
}
