//! Holds a policy engine's drop against the policies in the API.
//!
//! To shut a client out is what policies are for. So it is a fault only where the user asked about that client, or the
//! policy is a mistake.

use super::FilterFault;
use crate::{
    case::{Case, clients},
    dataplane::{Decision, Enforced, Meaning, NodeView},
    diagnose::{Blame, Cause, Divergence, health::proves_health},
    journey::{Ending, Hop, HopKind, Journey, Translation, rules::NamedRule},
    model::{Aim, Goal, Leg, Pod, Policy, Service, SourceKind},
    policy::{
        Connection, Direction, Isolation,
        tiers::{Denial, Ruling},
    },
};

pub enum PolicyFault<'a> {
    /// The engine has not set the pod up.
    PodNotProgrammed,
    /// The engine drops what the policies in the API admit.
    OutOfDate,
    /// A policy that isolates a pod can admit no protocol without ports.
    NoPorts,
    /// No NetworkPolicy admits the connection.
    NotAdmitted { isolation: Isolation<'a>, connection: Connection, reason: Reason<'a> },
    /// A policy of a CNI's own kind denies it, or a cluster-wide one.
    Denied { denied: Box<Denied<'a>>, intent: Intent },
    /// No policy that was read explains it, and this kept another from being read.
    Unread { denying: Option<String>, why: String },
}

pub enum Reason<'a> {
    WrongPort(WrongPort<'a>),
    /// A policy admits the client, and this hop has replaced the client's address.
    Masqueraded(&'a Hop<'a>),
    Client(Intent),
}

/// Whether a client was meant to be shut out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    MeantToPass,
    /// Nobody gets in, so the policy can hardly be meant as it is.
    ClosedToAll,
    /// A pod calls a Service by its ClusterIP. Through a NodePort it has a node's address.
    PodAtNodePort,
    /// It is only a client that we picked.
    Sampled,
}

pub struct Denied<'a> {
    pub denial: Denial<'a>,
    pub question: crate::policy::question::Question<'a>,
    /// The policy selects the node, and not a pod.
    pub is_for_host: bool,
    /// A NetworkPolicy admits what this one denies.
    pub overrides: bool,
}

/// The policy lists the Service's port, where it needs the pod's.
pub struct WrongPort<'a> {
    pub policy: &'a Policy,
    pub direction: Direction,
    pub clause: usize,
    pub entry: usize,
    pub service: &'a Service,
    pub listed: u16,
    pub target: u16,
}

pub fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Divergence<'a>> {
    let node = NodeView::at_end_of(journey);
    let meanings = node.meanings(journey);
    let is_policy = meanings.contains(&Meaning::Policy);
    let may_be_policy =
        is_policy || meanings.iter().any(|each| matches!(each, Meaning::PossiblyPolicy | Meaning::Filter));
    let fault = if meanings.contains(&Meaning::PodNotProgrammed) {
        PolicyFault::PodNotProgrammed
    } else if journey.probe.protocol.has_ports() {
        let Decision { question, ruling, is_for_host, overrides } = node.decision(case, journey)?;
        match ruling {
            // A policy that nothing enforces does not explain some other rule's drop.
            Ruling::NotAdmitted(isolation)
                if may_be_policy || is_per_pod(case, journey, &node, &isolation) =>
            {
                let reason = why_not_admitted(case, journey, &isolation, question.connection);
                PolicyFault::NotAdmitted { isolation, connection: question.connection, reason }
            }
            Ruling::Denied(denial) if may_be_policy => {
                let denied = Box::new(Denied { denial, question, is_for_host, overrides });
                PolicyFault::Denied { intent: denied.intent(case, journey), denied }
            }
            Ruling::Allowed if is_policy => PolicyFault::OutOfDate,
            Ruling::Unknown(why) if is_policy => {
                let denying =
                    node.enforced(journey).into_iter().find(|each| each.has_denied).map(|each| each.name);
                let is_shut_out = denying.is_some() && (overrides || is_closed_to_all(case));
                if denying.is_none() && !deleted(case, journey, &node).is_empty() {
                    PolicyFault::OutOfDate
                } else if is_shut_out || is_for_host || journey.probe.source.requested {
                    PolicyFault::Unread { denying, why }
                } else {
                    return Some(Divergence::Undecided);
                }
            }
            Ruling::Unknown(_)
                if meanings == [Meaning::PossiblyPolicy] && is_likely_policy(case, journey, &node) =>
            {
                return Some(Divergence::Undecided);
            }
            _ => return None,
        }
    } else {
        is_policy.then_some(PolicyFault::NoPorts)?
    };
    Some(Divergence::Filter(FilterFault::Policy(fault)))
}

/// Why a drop that a policy may have asked for has no cause, as a clause.
pub fn unread<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<String> {
    let Ruling::Unknown(why) = NodeView::at_end_of(journey).decision(case, journey)?.ruling else {
        return None;
    };
    let is_filtered =
        matches!(journey.ending(), Ending::Netfilter | Ending::Program | Ending::Queue | Ending::Switch);
    (is_filtered && !check(case, journey)?.is_decided()).then_some(why)
}

fn why_not_admitted<'a>(
    case: &'a Case<'a>,
    journey: &'a Journey<'a>,
    isolation: &Isolation<'a>,
    connection: Connection,
) -> Reason<'a> {
    if let Some(wrong) = wrong_port(case, journey, isolation, connection) {
        Reason::WrongPort(wrong)
    } else if let Some(hop) = masqueraded(case, journey, isolation, connection) {
        Reason::Masqueraded(hop)
    } else if clients::is_pods_node_port_call(case, journey) {
        Reason::Client(Intent::PodAtNodePort)
    } else if journey.probe.source.requested {
        Reason::Client(Intent::MeantToPass)
    } else {
        Reason::Client(Intent::Sampled)
    }
}

fn wrong_port<'a>(
    case: &'a Case<'a>,
    journey: &Journey,
    isolation: &Isolation<'a>,
    connection: Connection,
) -> Option<WrongPort<'a>> {
    let is_tunnel = matches!(journey.probe.aim, Aim::Mesh { .. });
    let (service, port) =
        case.port(journey).filter(|(_, port)| port.port != connection.port && !is_tunnel)?;
    let clauses = isolation.clauses();
    let is_open_to_someone = clauses.iter().any(|clause| isolation.admits_port(clause));
    let (clause, entry) =
        clauses.iter().filter(|clause| !isolation.admits_port(clause)).find_map(|clause| {
            let entry = clause
                .ports
                .iter()
                .position(|entry| entry.end_port.is_none() && isolation.covers(entry, port.port))?;
            // For egress, port 80 to anywhere is no sign that this Service was meant.
            let is_meant = isolation.admits_peer(clause)
                || (isolation.direction == Direction::Ingress && !is_open_to_someone);
            (is_meant && (isolation.direction == Direction::Ingress || journey.probe.source.requested))
                .then_some((clause, entry))
        })?;
    Some(WrongPort {
        policy: clause.policy,
        direction: isolation.direction,
        clause: clause.index,
        entry,
        service,
        listed: port.port,
        target: connection.port,
    })
}

fn masqueraded<'a>(
    case: &Case,
    journey: &'a Journey<'a>,
    isolation: &Isolation,
    connection: Connection,
) -> Option<&'a Hop<'a>> {
    let source = &journey.probe.source;
    let client = journey.hops[0].packet.flow.source.ip();
    let hop =
        journey.leg(Leg::Request).find(|hop| matches!(hop.kind, HopKind::Translate(Translation::Snat, _)))?;
    let is_admitted =
        Isolation::of(case.cluster(), Connection { from: client, ..connection }, Direction::Ingress)?
            .admits();
    let is_asked_about =
        source.requested && (source.kind != SourceKind::Pod || case.setup.subject.goal != Goal::Service);
    let should_keep_address = is_inside_call(journey) || (is_asked_about && source.kind != SourceKind::Node);
    (isolation.direction == Direction::Ingress
        && is_admitted
        && client != connection.to
        && should_keep_address)
        .then_some(hop)
}

/// Whether a pod called by a way on which pods keep their addresses.
pub fn is_inside_call(journey: &Journey) -> bool {
    journey.probe.source.kind == SourceKind::Pod
        && matches!(journey.probe.aim, Aim::ClusterIp | Aim::Endpoint)
}

impl Denied<'_> {
    fn intent(&self, case: &Case, journey: &Journey) -> Intent {
        let is_named = journey.probe.source.requested;
        if is_named
            && clients::is_pods_node_port_call(case, journey)
            && clients::single(case, journey).is_err()
        {
            Intent::PodAtNodePort
        } else if is_named || self.overrides || self.is_for_host {
            Intent::MeantToPass
        } else if self.question.direction == Direction::Ingress
            && !self.denial.is_open_to_others
            && is_closed_to_all(case)
        {
            Intent::ClosedToAll
        } else {
            Intent::Sampled
        }
    }
}

/// Its data plane has policies of its own, or with no API at all, a sampled pod's probe was stopped.
fn is_likely_policy(case: &Case, journey: &Journey, node: &NodeView) -> bool {
    let source = &journey.probe.source;
    node.policy_kinds().next().is_some()
        || (case.service().is_some_and(|service| service.from_rules)
            && source.kind == SourceKind::Pod
            && !source.requested)
}

fn is_per_pod(case: &Case, journey: &Journey, node: &NodeView, isolation: &Isolation) -> bool {
    let is_unnamed = journey.ending() == Ending::Netfilter;
    node.rule.as_ref().map_or(is_unnamed, |rule| is_reached_per_pod(case, journey.end(), rule, isolation.pod))
}

/// Whether a rule that names the pod's address or port led to the chain that dropped it.
fn is_reached_per_pod(case: &Case, hop: &Hop, rule: &NamedRule, pod: &Pod) -> bool {
    let host = case.recording.host(hop.node);
    let port = host.and_then(|host| host.port_of(host.pod_with(*pod.addresses.first()?)?.id));
    let hits = case.recording.hits(hop.node, hop.netns, hop.packet.flow).iter();
    let hits = hits.filter(|hit| hit.table == rule.hit.table && hit.chain != rule.hit.chain);
    hits.filter_map(|hit| NamedRule::of(case.recording, hop.node, hit).terms()).any(|terms| {
        let names_address = terms.ranges().any(|range| pod.addresses.iter().any(|&own| range == own.into()));
        terms.action().is_none() && (names_address || port.is_some_and(|port| terms.has(&port.name)))
    })
}

/// The NetworkPolicies that the node's rules name, and the API does not have.
pub fn deleted(case: &Case, journey: &Journey, node: &NodeView) -> Vec<String> {
    let cluster = case.cluster();
    let is_listed = cluster.context.is_some() && !cluster.lacks("networkpolicies");
    let gone = |each: Enforced| {
        let namespace = each.network_policy_in.filter(|_| is_listed)?;
        let mut known = cluster.policies.iter().chain(case.recording.cni.policies.iter().flatten());
        (!known.any(|own| (&own.namespace, &own.name) == (&namespace, &each.name)))
            .then(|| format!("{namespace}/{}", each.name))
    };
    node.enforced(journey).into_iter().filter_map(gone).collect()
}

/// No probe got through, but those that policies always allow.
fn is_closed_to_all(case: &Case) -> bool {
    case.setup.mode != crate::recording::Mode::Watch
        && case.journeys.iter().all(|each| each.probe.aim != Aim::Pair)
        && !case.journeys.iter().any(|each| proves_health(each, true))
}

pub fn policy_names(isolation: &Isolation) -> Vec<String> {
    isolation.policies.iter().map(|policy| format!("{}/{}", policy.namespace, policy.name)).collect()
}

impl<'a> PolicyFault<'a> {
    pub fn blame(&self, journey: &'a Journey<'a>) -> Blame<'a> {
        let node = journey.end().node;
        let fault = Blame::elsewhere(Cause::NetworkPolicy).involving([node]);
        let intended = Blame::intended(Cause::NetworkPolicy);
        match self {
            Self::PodNotProgrammed => Blame::on(node, Cause::CniAgent).key("pod not programmed"),
            Self::OutOfDate => Blame::on(node, Cause::CniAgent).key("policies"),
            Self::NoPorts => intended.key("no ports"),
            Self::NotAdmitted { isolation, connection, reason } => {
                let policies = policy_names(isolation);
                match reason {
                    Reason::WrongPort(WrongPort { policy, service, listed, target, .. }) => {
                        fault.key((&policy.namespace, &policy.name, &service.name, listed, target))
                    }
                    Reason::Masqueraded(hop) => fault.key(("masqueraded", policies)).involving([hop.node]),
                    Reason::Client(Intent::MeantToPass | Intent::ClosedToAll) => fault.key(policies),
                    Reason::Client(Intent::PodAtNodePort) => intended.key(("node ports", policies)),
                    Reason::Client(Intent::Sampled) => {
                        let client =
                            (isolation.direction == Direction::Egress).then_some(&isolation.pod.name);
                        intended.key((policies, client, connection.port))
                    }
                }
            }
            Self::Denied { denied, intent } => {
                let title = denied.denial.policy.title();
                match intent {
                    Intent::MeantToPass | Intent::ClosedToAll => fault.key(title),
                    Intent::PodAtNodePort => intended.key(("node ports", title)),
                    Intent::Sampled => intended.key((title, denied.question.connection.port)),
                }
            }
            Self::Unread { denying, .. } => fault.key(denying).inferred().located(),
        }
    }
}
