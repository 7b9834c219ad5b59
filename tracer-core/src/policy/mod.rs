//! What the NetworkPolicy objects mean for one connection.

pub(crate) mod admin;
pub mod file;
pub(crate) mod question;
pub(crate) mod tiers;

use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::{
    api::networking::v1::{NetworkPolicyPeer, NetworkPolicyPort},
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube_core::{Selector, SelectorExt as _};

use crate::model::{Cluster, Labels, Pod, Policy, Protocol, is_private};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    /// As the field in a policy is named.
    pub const fn field(self) -> &'static str {
        match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
        }
    }
}

/// A connection as policies see it, which is after DNAT.
#[derive(Clone, Copy)]
pub struct Connection {
    pub from: IpAddr,
    pub to: IpAddr,
    pub protocol: Protocol,
    pub port: u16,
}

/// One entry of a policy's `ingress` or `egress` list.
pub struct Clause<'a> {
    pub policy: &'a Policy,
    pub index: usize,
    peers: &'a [NetworkPolicyPeer],
    pub ports: &'a [NetworkPolicyPort],
}

/// The policies that isolate one end of a connection.
pub struct Isolation<'a> {
    cluster: &'a Cluster,
    pub connection: Connection,
    pub direction: Direction,
    pub pod: &'a Pod,
    pub policies: Vec<&'a Policy>,
    /// The CNI lets no `ipBlock` match this peer.
    ignores_blocks: bool,
}

impl<'a> Isolation<'a> {
    /// `None` if that end is no pod, or no policy selects it.
    pub fn of(cluster: &'a Cluster, connection: Connection, direction: Direction) -> Option<Self> {
        let pod = cluster.pod_with(if direction == Direction::Ingress {
            connection.to
        } else {
            connection.from
        })?;
        let isolates = |policy: &&Policy| {
            let types = policy.spec.policy_types.as_deref().unwrap_or_default();
            policy.namespace == pod.namespace
                && types.iter().any(|each| each.eq_ignore_ascii_case(direction.field()))
                && selects(policy.spec.pod_selector.as_ref(), &pod.labels)
        };
        let policies: Vec<&Policy> = cluster.policies.iter().filter(isolates).collect();
        (!policies.is_empty()).then_some(Self {
            cluster,
            connection,
            direction,
            pod,
            policies,
            ignores_blocks: false,
        })
    }

    pub(crate) fn ignoring_blocks(self, ignores_blocks: bool) -> Self {
        Self { ignores_blocks, ..self }
    }

    pub(crate) const fn ignores_blocks(&self) -> bool {
        self.ignores_blocks
    }

    pub fn admits(&self) -> bool {
        self.clauses().iter().any(|clause| self.admits_peer(clause) && self.admits_port(clause))
    }

    /// Whether it admits nothing, however the pods and namespaces that were not read may be labelled.
    pub fn surely_denies(&self) -> bool {
        let Connection { from, to, .. } = self.connection;
        let address = if self.direction == Direction::Ingress { from } else { to };
        let pod = self.cluster.pod_with(address);
        let is_unread = |peer: &NetworkPolicyPeer| match pod {
            Some(pod) => {
                let wants_labels =
                    peer.namespace_selector.as_ref().is_some_and(|own| *own != LabelSelector::default());
                wants_labels && !self.cluster.namespace_labels.contains_key(&pod.namespace)
            }
            None => peer.ip_block.is_none() && is_private(address),
        };
        let names_port = |entry: &NetworkPolicyPort| matches!(entry.port, Some(IntOrString::String(_)));
        let may_admit = |clause: &Clause| {
            (self.admits_peer(clause) || clause.peers.iter().any(is_unread))
                && (self.admits_port(clause) || (pod.is_none() && clause.ports.iter().any(names_port)))
        };
        !self.clauses().iter().any(may_admit)
    }

    pub fn clauses(&self) -> Vec<Clause<'a>> {
        let of_policy = |&policy: &&'a Policy| {
            let lists: Vec<_> = match self.direction {
                Direction::Ingress => {
                    policy.spec.ingress.iter().flatten().map(|rule| (&rule.from, &rule.ports)).collect()
                }
                Direction::Egress => {
                    policy.spec.egress.iter().flatten().map(|rule| (&rule.to, &rule.ports)).collect()
                }
            };
            lists.into_iter().enumerate().map(move |(index, (peers, ports))| Clause {
                policy,
                index,
                peers: peers.as_deref().unwrap_or_default(),
                ports: ports.as_deref().unwrap_or_default(),
            })
        };
        self.policies.iter().flat_map(of_policy).collect()
    }

    pub fn admits_peer(&self, clause: &Clause) -> bool {
        let address =
            if self.direction == Direction::Ingress { self.connection.from } else { self.connection.to };
        let holds = |range: &String| range.parse::<IpNet>().is_ok_and(|range| range.contains(&address));
        let matches = |peer: &NetworkPolicyPeer| match (&peer.ip_block, self.cluster.pod_with(address)) {
            (Some(block), _) => {
                !self.ignores_blocks && holds(&block.cidr) && !block.except.iter().flatten().any(holds)
            }
            (None, None) => false,
            (None, Some(pod)) => {
                let in_namespace = peer.namespace_selector.as_ref().map_or(
                    pod.namespace == clause.policy.namespace,
                    |selector| {
                        selects(
                            Some(selector),
                            self.cluster.namespace_labels.get(&pod.namespace).unwrap_or(&Labels::new()),
                        )
                    },
                );
                in_namespace && selects(peer.pod_selector.as_ref(), &pod.labels)
            }
        };
        clause.peers.is_empty() || clause.peers.iter().any(matches)
    }

    pub fn admits_port(&self, clause: &Clause) -> bool {
        clause.ports.is_empty() || clause.ports.iter().any(|entry| self.covers(entry, self.connection.port))
    }

    pub fn covers(&self, entry: &NetworkPolicyPort, port: u16) -> bool {
        let protocol = self.connection.protocol;
        let is_port = match &entry.port {
            None => true,
            Some(IntOrString::Int(first)) => {
                (*first..=entry.end_port.unwrap_or(*first)).contains(&port.into())
            }
            Some(IntOrString::String(name)) => {
                (self.cluster.pod_with(self.connection.to).into_iter().flat_map(|pod| &pod.ports))
                    .any(|own| own.name == *name && own.port == port && own.protocol == protocol)
            }
        };
        is_port && Protocol::named(entry.protocol.as_deref().unwrap_or("TCP")) == Some(protocol)
    }
}

/// An absent selector selects everything.
fn selects(selector: Option<&LabelSelector>, labels: &Labels) -> bool {
    selector.is_none_or(|selector| {
        // A check asks this for each policy and each probe, and the conversion copies the selector.
        if selector.match_expressions.is_none() {
            return selector.match_labels.iter().flatten().all(|(key, value)| labels.get(key) == Some(value));
        }
        Selector::try_from(selector.clone()).is_ok_and(|selector| selector.matches(labels))
    })
}
