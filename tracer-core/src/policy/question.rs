//! One connection as any kind of policy is asked about it, and the tests that those kinds share.

use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube_core::{Selector, SelectorExt as _};
use serde::Deserialize as _;
use serde_json::Value;

use super::{Connection, Direction};
use crate::model::{Cni, Labels, Pod};

/// `None` where it depends on something that was not read, such as a DNS name.
pub type Match = Option<bool>;

pub fn any(matches: impl IntoIterator<Item = Match>) -> Match {
    matches.into_iter().max_by_key(|each| (*each == Some(true), each.is_none())).unwrap_or(Some(false))
}

pub fn all(matches: impl IntoIterator<Item = Match>) -> Match {
    not(any(matches.into_iter().map(not)))
}

pub fn not(found: Match) -> Match {
    found.map(|is_so| !is_so)
}

/// What an address is to the cluster.
#[derive(Clone, Copy)]
pub enum Party<'a> {
    /// With its namespace's labels, if they were read.
    Pod(&'a Pod, Option<&'a Labels>),
    /// A pod's address, whose pod was not read.
    UnknownPod,
    Node(&'a str),
    Outside,
}

#[derive(Clone, Copy)]
pub struct Question<'a> {
    pub cni: &'a Cni,
    pub connection: Connection,
    pub direction: Direction,
    pub from: Party<'a>,
    pub to: Party<'a>,
    /// Where the policies are enforced.
    pub node: &'a str,
}

impl<'a> Question<'a> {
    /// The end that the policies select.
    pub fn subject(&self) -> Party<'a> {
        if self.direction == Direction::Ingress { self.to } else { self.from }
    }

    pub fn peer(&self) -> Party<'a> {
        if self.direction == Direction::Ingress { self.from } else { self.to }
    }

    pub fn peer_address(&self) -> IpAddr {
        if self.direction == Direction::Ingress { self.connection.from } else { self.connection.to }
    }

    /// `from` or `to`.
    pub fn peer_field(&self) -> &'static str {
        if self.direction == Direction::Ingress { "from" } else { "to" }
    }

    /// An absent protocol is any.
    pub fn has_protocol(&self, name: &Value) -> bool {
        name.as_str().is_none_or(|name| name.eq_ignore_ascii_case(self.connection.protocol.keyword()))
    }

    /// A number, as a number or as text, which `last` makes a range; or the name of one of the server's ports.
    pub fn has_port(&self, first: &Value, last: &Value) -> Match {
        let number = |value: &Value| value.as_u64().or_else(|| value.as_str()?.parse().ok());
        let Connection { protocol, port, .. } = self.connection;
        match (number(first), self.to) {
            (Some(first), _) => Some((first..=number(last).unwrap_or(0).max(first)).contains(&port.into())),
            (None, Party::Pod(pod, _)) => Some(
                pod.ports
                    .iter()
                    .any(|own| *first == *own.name && (own.protocol, own.port) == (protocol, port)),
            ),
            (None, Party::UnknownPod) => None,
            (None, Party::Node(_) | Party::Outside) => Some(false),
        }
    }
}

impl Party<'_> {
    /// By label selectors for the namespace and for the pod. An absent one selects all.
    pub fn is_pod_of(self, namespaces: &Value, pods: &Value) -> Match {
        match self {
            Self::Pod(pod, namespace) => all([
                if namespaces.is_null() {
                    Some(true)
                } else {
                    namespace.and_then(|own| selects(namespaces, own))
                },
                selects(pods, &pod.labels),
            ]),
            Self::UnknownPod => None,
            Self::Node(_) | Self::Outside => Some(false),
        }
    }

    /// For a selector of nodes, whose labels are not read.
    pub const fn may_be_node(self) -> Match {
        if matches!(self, Self::Node(_)) { None } else { Some(false) }
    }

    /// For a DNS name.
    pub const fn may_be_outside(self) -> Match {
        if matches!(self, Self::Outside) { None } else { Some(false) }
    }
}

pub fn selects(selector: &Value, labels: &Labels) -> Match {
    let selector = Option::<LabelSelector>::deserialize(selector).ok()?.unwrap_or_default();
    Some(Selector::try_from(selector).ok()?.matches(labels))
}

/// Nothing for what is no list.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> + Clone {
    list.as_array().into_iter().flatten()
}

/// An empty list matches everything.
pub fn any_or_empty<'v>(list: &'v Value, matches: impl Fn(&'v Value) -> Match) -> Match {
    if items(list).next().is_none() { Some(true) } else { any(items(list).map(matches)) }
}

/// A range, or one address.
pub fn holds(range: &Value, address: IpAddr) -> bool {
    let text = range.as_str().unwrap_or_default();
    text.parse::<IpNet>().map_or(text.parse() == Ok(address), |range| range.contains(&address))
}

/// An object with `cidr` and `except`.
pub fn block_holds(block: &Value, address: IpAddr) -> bool {
    holds(&block["cidr"], address) && !items(&block["except"]).any(|range| holds(range, address))
}

/// What a policy should name this pod by: its workload's selector, or failing that all its lasting labels.
pub fn workload_labels(cni: &Cni, pod: &Pod) -> Labels {
    let selector = cni.selectors.get(&pod.full_name()).map(lasting);
    selector.filter(|labels| !labels.is_empty()).unwrap_or_else(|| lasting_labels(pod))
}

pub fn lasting_labels(pod: &Pod) -> Labels {
    lasting(&pod.labels)
}

/// Without those that change with each rollout, or that Kubernetes sets for one pod or one zone. Cilium ignores some of those.
fn lasting(labels: &Labels) -> Labels {
    const OF_ONE_POD: [&str; 6] =
        ["-hash", "-generation", "/pod-name", "/pod-index", "-completion-index", "controller-uid"];
    let lasts = |(key, _): &(String, String)| {
        !OF_ONE_POD.iter().any(|end| key.ends_with(end)) && !key.starts_with("topology.kubernetes.io/")
    };
    labels.clone().into_iter().filter(lasts).collect()
}
