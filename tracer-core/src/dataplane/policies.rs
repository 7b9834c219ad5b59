//! What all the policies that a node enforces say about a packet that it dropped.

use std::net::IpAddr;

use regex::Regex;

use super::NodeView;
use crate::{
    case::Case,
    journey::Journey,
    model::{CniObject, Flow, Listed, ObjectKind, Policy},
    policy::{
        Connection, Direction, Isolation, admin,
        question::{Party, Question},
        tiers::{self, Ruling},
    },
};

#[derive(Clone, Copy, Default)]
pub struct PolicyKinds {
    /// If the API lacks one, the data plane keeps its policies elsewhere.
    pub required: &'static [&'static ObjectKind],
    pub optional: &'static [&'static ObjectKind],
    /// It can enforce Kubernetes' cluster-wide policies.
    pub has_admin: bool,
}

impl PolicyKinds {
    pub fn all(self) -> impl Iterator<Item = &'static ObjectKind> {
        let admin = admin::KINDS.into_iter().filter(move |_| self.has_admin);
        self.required.iter().chain(self.optional).copied().chain(admin)
    }
}

pub struct Decision<'a> {
    pub question: Question<'a>,
    pub ruling: Ruling<'a>,
    /// The policies select the node, and not a pod.
    pub is_for_host: bool,
    /// A NetworkPolicy admits what another kind denies.
    pub overrides: bool,
}

/// A policy that a node's rules name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Enforced {
    pub name: String,
    /// Its namespace, if it is a NetworkPolicy.
    pub network_policy_in: Option<String>,
    /// One of its own rules dropped the packet.
    pub has_denied: bool,
}

/// A rule that lists the names which a pod may look up.
pub struct NameRule<'a> {
    pub kind: &'static ObjectKind,
    pub object: &'a CniObject,
    /// The JSON pointer to its list.
    pub pointer: String,
    /// A star stands for any part of one label, `**.` for several labels, and a lone star for every name.
    pub patterns: Vec<&'a str>,
}

impl NameRule<'_> {
    pub fn title(&self) -> String {
        format!("{} {}", self.kind.title, self.object.full_name())
    }

    pub fn allows(&self, name: &str) -> bool {
        self.patterns.iter().any(|pattern| {
            let escaped = regex::escape(pattern.trim_end_matches('.'));
            let expression = escaped.replace(r"\*\*\.", r"(?:[^.]+\.)+").replace(r"\*", "[^.]*");
            pattern.chars().all(|c| c == '*')
                || Regex::new(&format!(r"(?i)^{expression}\.?$")).map_or(true, |each| each.is_match(name))
        })
    }
}

impl<'a> NodeView<'a> {
    /// Those that may apply to this query.
    pub fn name_rules(&self, case: &Case<'a>, journey: &Journey<'a>) -> Vec<NameRule<'a>> {
        let question = self.question(case, journey.last_of_request().packet.flow, Direction::Egress);
        self.planes().flat_map(|plane| plane.name_rules(&question)).collect()
    }

    fn question(&self, case: &Case<'a>, flow: Flow, direction: Direction) -> Question<'a> {
        let (from, to) = (flow.source.ip(), flow.destination.ip());
        Question {
            cni: &self.recording.cni,
            connection: Connection { from, to, protocol: flow.protocol, port: flow.destination.port() },
            direction,
            from: party(case, from),
            to: party(case, to),
            node: self.name,
        }
    }

    /// `None` if neither end is one that this node enforces policies for.
    pub fn decision(&self, case: &Case<'a>, journey: &Journey<'a>) -> Option<Decision<'a>> {
        let ingress = self.question(case, journey.end().packet.outer(), Direction::Ingress);
        let Connection { from, to, .. } = ingress.connection;
        if let Some(decision) = self.planes().find_map(|plane| plane.host_decision(self, journey, ingress)) {
            return Some(decision);
        }
        let questions = [(ingress, to), (Question { direction: Direction::Egress, ..ingress }, from)];
        let is_local = |(question, address): &(Question, IpAddr)| {
            matches!(question.subject(), Party::Pod(..) | Party::UnknownPod)
                && case.node_of(*address) == Some(self.name)
                && journey.end().is_plain_request()
        };
        let decisions =
            questions.into_iter().filter(is_local).map(|(question, _)| self.decide(case, question));
        decisions.min_by_key(|decision| match decision.ruling {
            Ruling::NotAdmitted(_) | Ruling::Denied(_) => 0,
            Ruling::Unknown(_) => 1,
            Ruling::Allowed => 2,
        })
    }

    fn decide(&self, case: &Case<'a>, question: Question<'a>) -> Decision<'a> {
        let ignores_blocks = self.planes().any(|plane| plane.ignores_blocks(&question));
        let isolation = Isolation::of(case.cluster(), question.connection, question.direction)
            .map(|isolation| isolation.ignoring_blocks(ignores_blocks));
        let overrides = isolation.as_ref().is_some_and(Isolation::admits);
        let mut policies: Vec<_> = self.planes().flat_map(|plane| plane.policies(&question)).collect();
        if self.planes().any(|plane| plane.policy_kinds().has_admin) {
            policies.extend(admin::applied(&question));
        }
        let ruling = match tiers::decide(policies, isolation) {
            Ruling::Allowed => self.gap(case, &question).map_or(Ruling::Allowed, Ruling::Unknown),
            ruling => ruling,
        };
        Decision { question, ruling, is_for_host: false, overrides }
    }

    /// Why a policy that denies may have gone unread.
    fn gap(&self, case: &Case, question: &Question) -> Option<String> {
        let cluster = case.cluster();
        if cluster.context.is_none() {
            return Some("the API was not read".to_owned());
        }
        let Party::Pod(pod, _) = question.subject() else {
            return Some("the pod could not be read".to_owned());
        };
        let own = |all: &[Policy]| {
            all.iter().filter(|each| each.namespace == pod.namespace).cloned().collect::<Vec<_>>()
        };
        let is_other_namespace = case.service().is_none_or(|service| service.namespace != pod.namespace);
        if question.cni.is_one_namespace && is_other_namespace {
            return Some(format!("the NetworkPolicies of namespace {} could not be read", pod.namespace));
        }
        self.unread_kind().or_else(|| match &question.cni.policies {
            Some(later) if own(later) == own(&cluster.policies) => None,
            Some(_) => Some("the NetworkPolicies changed during the trace".to_owned()),
            None => Some("the NetworkPolicies could not be read after the probes".to_owned()),
        })
    }

    /// As a clause.
    pub(super) fn unread_kind(&self) -> Option<String> {
        self.planes().find_map(|plane| {
            let (kinds, name) = (plane.policy_kinds(), plane.name());
            kinds.all().find_map(|kind| match self.recording.cni.listed(kind) {
                Some(Listed::Unreadable(why)) => Some(why.clone()),
                Some(Listed::NotInstalled) if kinds.required.contains(&kind) => {
                    Some(format!("{name} does not keep its policies in {}", kind.resource()))
                }
                None => Some(format!("{name}'s own kinds of policy were not read")),
                Some(_) => None,
            })
        })
    }

    pub fn enforced(&self, journey: &Journey) -> Vec<Enforced> {
        self.planes().flat_map(|plane| plane.enforced(self, journey)).collect()
    }
}

fn party<'a>(case: &Case<'a>, address: IpAddr) -> Party<'a> {
    let (cluster, owner) = (case.cluster(), case.recording.owner(address));
    if let Some(pod) = cluster.pod_with(address) {
        let labels = [&case.recording.cni.namespace_labels, &cluster.namespace_labels];
        return Party::Pod(pod, labels.into_iter().find_map(|all| all.get(&pod.namespace)));
    }
    let registered = cluster.nodes_with(address).next().map(|node| node.name.as_str());
    let traced = owner.filter(|owner| !owner.is_pod() && case.is_node(owner.name)).map(|owner| owner.name);
    match registered.or(traced) {
        Some(node) => Party::Node(node),
        None if case.node_of(address).is_some_and(|node| case.is_node(node)) => Party::UnknownPod,
        None => Party::Outside,
    }
}
