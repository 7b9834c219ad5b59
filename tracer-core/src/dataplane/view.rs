//! One node's data planes, asked as one.

use std::net::{IpAddr, SocketAddr};

use itertools::Itertools as _;

use super::{
    Agent, AgentState, Announced, DEFAULT_PROXY, DataPlane, Job, Meaning, PLANES, Problem, Remedy,
    RouteSource,
};
use crate::{
    case::Case,
    journey::{
        Hop, Journey,
        needs::Need,
        rules::{self, NamedRule},
    },
    model::{Daemon, Fact, Host, ObjectKind, Protocol, ProxiedFrontend, Query, RuleHit, ServicePort, Source},
    recording::Recording,
};

/// What is known of one node.
pub struct NodeView<'a> {
    pub recording: &'a Recording,
    pub name: &'a str,
    /// The rule that ended the journey in question here. Some data planes show in nothing but their chains' names.
    pub rule: Option<NamedRule<'a>>,
}

impl<'a> NodeView<'a> {
    pub const fn of(recording: &'a Recording, name: &'a str) -> Self {
        Self { recording, name, rule: None }
    }

    pub fn at_end_of(journey: &Journey<'a>) -> Self {
        let (recording, end) = (journey.recording, journey.end());
        Self { recording, name: end.node, rule: rules::rule_behind(recording, end) }
    }

    pub fn on_way_of(journey: &Journey<'a>, name: &'a str) -> Self {
        if journey.end().node == name { Self::at_end_of(journey) } else { Self::of(journey.recording, name) }
    }

    pub fn host(&self) -> Option<&'a Host> {
        self.recording.host(self.name)
    }

    /// Whether the data plane owns the rule that ended the journey.
    pub(super) fn is_stopped_by(&self, plane: &dyn DataPlane) -> bool {
        self.rule.as_ref().is_some_and(|rule| plane.owns(rule.hit))
    }

    pub(super) fn annotation(&self, key: &str) -> Option<&'a str> {
        Some(self.recording.setup.as_ref()?.subject.cluster.node(self.name)?.annotations.get(key)?)
    }

    pub(super) fn process(&self, names: &[&str]) -> Option<&'a Daemon> {
        self.recording.daemons(self.name)?.iter().find(|each| names.contains(&each.name.as_str()))
    }

    /// Whether it has that agent's own process or pod.
    pub(super) fn runs(&self, agent: &Agent) -> bool {
        let mut pods = self.recording.cni.pods.get(self.name).into_iter().flatten();
        self.process(agent.processes).is_some() || pods.any(|pod| agent.has_labels(&pod.labels))
    }

    pub(super) fn has_table(&self, names: &[&str]) -> bool {
        let tables = self.host().map(|host| self.recording.tables(self.name, host.netns.id));
        tables.into_iter().flatten().any(|table| names.contains(&table.name.as_str()))
    }

    /// The rules that the journey's last packet met here.
    pub(super) fn hits(&self, journey: &Journey) -> &'a [RuleHit] {
        self.recording.hits(self.name, journey.end().netns, journey.end().packet.outer())
    }

    /// Some of the other nodes.
    pub(super) fn peers(&self) -> impl Iterator<Item = Self> {
        const MAX_PEERS: usize = 32;
        let others = self.recording.known_hosts().filter(|(name, _)| *name != self.name);
        others.take(MAX_PEERS).map(|(name, _)| Self::of(self.recording, name))
    }

    /// The addresses and ports at which the traced Service is called.
    pub(super) fn service_frontends(&self) -> Vec<(Protocol, SocketAddr)> {
        let subject = self.recording.setup.as_ref().map(|setup| &setup.subject);
        let Some((subject, service)) = subject.and_then(|subject| Some((subject, subject.service.as_ref()?)))
        else {
            return Vec::new();
        };
        let own = subject.cluster.node(self.name).map_or(&[][..], |node| &node.addresses);
        let of_port = |port| service.frontends(port, own).map(|to| (port.protocol, to));
        service.ports.iter().flat_map(of_port).collect()
    }

    pub(super) fn balancers(&self, query: &Query) -> Option<&'a [ProxiedFrontend]> {
        if let Fact::Balancers(found) = self.recording.fact(self.name, query)? { Some(found) } else { None }
    }

    pub(super) fn planes(&self) -> impl Iterator<Item = &'static dyn DataPlane> {
        PLANES.iter().copied().filter(|plane| plane.is_on(self))
    }

    pub fn needs(&self) -> impl Iterator<Item = Need> {
        self.planes().flat_map(DataPlane::needs).copied()
    }

    pub fn queries(&self, journey: &Journey<'a>) -> Vec<(&'a str, Query)> {
        self.planes().flat_map(|plane| plane.queries(self, journey)).collect()
    }

    pub fn setting_kinds(&self) -> impl Iterator<Item = &'static ObjectKind> {
        self.planes().flat_map(DataPlane::setting_kinds).copied()
    }

    pub fn policy_kinds(&self) -> impl Iterator<Item = &'static ObjectKind> {
        self.planes().flat_map(|plane| plane.policy_kinds().all())
    }

    pub fn agent(&self, job: Job) -> Option<AgentState<'a>> {
        let mut planes = self.planes().filter(|plane| plane.does(self, job));
        Some(AgentState::of(planes.find_map(DataPlane::agent)?, self))
    }

    /// Whether a CNI's BGP speaker runs here.
    pub fn speaks_bgp(&self) -> bool {
        self.planes().filter_map(DataPlane::agent).any(|agent| self.process(agent.bgp_speakers).is_some())
    }

    /// With the name of the data plane that announces it.
    pub fn announced_address(&self, ipv6: bool) -> Option<(&'static str, Announced)> {
        self.planes().find_map(|plane| Some((plane.name(), plane.announced_address(self, ipv6)?)))
    }

    pub fn route_source(&self, peer: &Self, pod: IpAddr) -> Option<RouteSource> {
        self.planes().find_map(|plane| plane.route_source(self, peer, pod))
    }

    pub fn evidence(&self, journey: &Journey) -> Vec<String> {
        // From the switch up to what programs it.
        let planes = self.planes().collect_vec();
        planes.into_iter().rev().flat_map(|plane| plane.evidence(self, journey)).collect()
    }

    /// `None` unless a data plane here handles Services, and its tables were read.
    pub fn frontends(&self) -> Option<&'a [ProxiedFrontend]> {
        PLANES.iter().find_map(|plane| plane.frontends(self).filter(|_| plane.is_on(self)))
    }

    pub fn backends(&self, protocol: Protocol, frontend: SocketAddr) -> Option<Vec<SocketAddr>> {
        let frontends = self.frontends()?.iter().filter(|each| each.serves(protocol, frontend));
        Some(frontends.flat_map(|each| each.backends.iter().copied()).unique().collect())
    }

    /// Whether any frontend here leads to this address.
    pub fn sends_to(&self, backend: SocketAddr) -> Option<bool> {
        self.frontends().map(|_| self.sender_to(backend).is_some())
    }

    /// Whether only another data plane than kube-proxy sends to this address, as one may for pods beside it.
    pub fn has_other_sender(&self, backend: SocketAddr) -> bool {
        self.other_sender(backend).is_some()
    }

    fn other_sender(&self, backend: SocketAddr) -> Option<(&'static dyn DataPlane, &'a ProxiedFrontend)> {
        self.sender_to(backend).filter(|(plane, _)| plane.name() != DEFAULT_PROXY.name())
    }

    fn sender_to(&self, backend: SocketAddr) -> Option<(&'static dyn DataPlane, &'a ProxiedFrontend)> {
        self.planes().find_map(|plane| {
            Some((
                plane,
                plane.frontends(self)?.iter().find(|frontend| frontend.backends.contains(&backend))?,
            ))
        })
    }

    /// What still sends to a former backend, in words, and how to bring that up to date.
    pub fn stale_sender(&self, case: &Case, backend: SocketAddr) -> (String, Remedy) {
        let Some((plane, frontend, agent)) =
            self.other_sender(backend).and_then(|(plane, frontend)| Some((plane, frontend, plane.agent()?)))
        else {
            let what = format!("{}'s rules are out of date: they still send", self.service_proxy());
            return (what, self.remedy(case, &Problem::StaleServiceRules));
        };
        let balancer = format!("{}'s load balancer {}", plane.name(), frontend.name);
        (
            format!("{} is out of date: it still sends", balancer.trim_end()),
            AgentState::of(agent, self).restart(case),
        )
    }

    /// The name of what handles Services here, or should.
    pub fn service_proxy(&self) -> &'static str {
        self.planes().find(|plane| plane.frontends(self).is_some()).unwrap_or(DEFAULT_PROXY).name()
    }

    pub fn opaque_balancers(&self) -> Vec<String> {
        self.planes().flat_map(|plane| plane.opaque_balancers(self)).collect()
    }

    pub fn meanings(&self, journey: &Journey) -> Vec<Meaning> {
        let mut meanings = self.planes().filter_map(|plane| plane.meaning(self, journey)).collect_vec();
        // A data plane that knows its reason outweighs the others' guess.
        if meanings.iter().any(|&each| each != Meaning::PossiblyPolicy) {
            meanings.retain(|&each| each != Meaning::PossiblyPolicy);
        }
        meanings
    }

    /// A Service proxy that is not running is not detected, and still has to say how to start it.
    pub fn remedy(&self, case: &Case, problem: &Problem) -> Remedy {
        let owner = match problem {
            Problem::FirewallDrop(_, rule) => PLANES.iter().find(|plane| plane.owns(rule.hit)),
            _ => None,
        };
        if let Some(owner) = owner {
            let name = owner.name();
            return owner.remedy(case, self, problem).unwrap_or_else(|| {
                Remedy::advice(format!(
                    "That chain belongs to {name}, which would undo an edit. Change the setting that makes \
                     it write this rule. If someone else added the rule, restarting {name} there removes it."
                ))
            });
        }
        let own = self.planes().find_map(|plane| plane.remedy(case, self, problem));
        own.or_else(|| self.restart_balancer(case, problem))
            .or_else(|| DEFAULT_PROXY.remedy(case, self, problem))
            .unwrap_or_default()
    }

    /// For a Service proxy that is part of a CNI's agent.
    fn restart_balancer(&self, case: &Case, problem: &Problem) -> Option<Remedy> {
        let is_behind = matches!(
            problem,
            Problem::StaleServiceRules | Problem::LocalPodOverlooked | Problem::MissingServiceRules { .. }
        );
        Some(self.agent(Job::Services).filter(|_| is_behind)?.restart(case))
    }
}

/// The translation that chose a Service's backend, on whichever node.
pub fn backend_choice<'j, 'a>(journey: &'j Journey<'a>) -> Option<&'j Hop<'a>> {
    PLANES.iter().find_map(|plane| {
        plane.backend_choice(journey).filter(|hop| plane.is_on(&NodeView::of(journey.recording, hop.node)))
    })
}

/// What the source's node would choose from for this frontend.
pub fn backends_of(
    recording: &Recording,
    source: &Source,
    port: &ServicePort,
    to: SocketAddr,
) -> Vec<SocketAddr> {
    NodeView::of(recording, &source.host).backends(port.protocol, to).unwrap_or_else(|| {
        port.serving()
            .map(|endpoint| endpoint.address)
            .filter(|address| address.is_ipv6() == to.is_ipv6())
            .collect()
    })
}
