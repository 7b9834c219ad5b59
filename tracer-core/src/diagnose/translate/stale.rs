//! A node translates as the Service once was. The packet dies elsewhere, and the fault is that node's.

use std::net::SocketAddr;

use crate::{
    case::Case,
    dataplane::{Job, Meaning, NodeView, backend_choice},
    diagnose::{Blame, Cause},
    journey::rules,
    journey::{Ending, Journey, Origin, rules::NamedRule},
    model::{Aim, Leg, Protocol, RealServer, Service, ServicePort, TrackedFlow, TrafficPolicy},
};

/// A UDP client that keeps its port keeps its conntrack entry, and so a translation that no rule makes any more.
pub struct StaleEntry<'a> {
    pub service: &'a Service,
    pub node: &'a str,
    pub entry: &'a TrackedFlow,
    /// Where the node's rules lead now.
    pub backends: Vec<SocketAddr>,
}

pub fn conntrack_entry<'a>(case: &'a Case<'a>, journey: &Journey) -> Option<StaleEntry<'a>> {
    let ((service, port), flow) = (case.port(journey)?, journey.end().packet.flow);
    if flow.protocol != Protocol::Udp
        || journey.end().packet.leg != Leg::Request
        || port.may_use(flow.destination)
    {
        return None;
    }
    let (node, entry) = case.recording.tracked_flows().find(|(_, entry)| {
        entry.backend == flow.destination && [entry.client, entry.seen_as].contains(&flow.source)
    })?;
    // While the rules still lead there, a new entry would be as bad.
    let backends = NodeView::of(case.recording, node).backends(flow.protocol, entry.frontend)?;
    (!backends.is_empty() && !backends.contains(&entry.backend)).then_some(StaleEntry {
        service,
        node,
        entry,
        backends,
    })
}

/// A node's Service proxy has stopped following the Service.
pub struct Stale<'a> {
    pub service: &'a Service,
    pub port: &'a ServicePort,
    pub node: &'a str,
    pub state: State<'a>,
}

pub enum State<'a> {
    OldBackend {
        backend: SocketAddr,
        sender: Sender<'a>,
        /// With no API to ask: a node that has dropped that backend, and the one that answers it.
        better_informed: Option<(&'a str, SocketAddr)>,
        was_seen: bool,
    },
    NoBackends,
    LocalPodOverlooked,
}

/// What still sends to an old backend.
pub enum Sender<'a> {
    Rules,
    /// This rule, of a back end that the Service proxy no longer writes to.
    LeftOver(NamedRule<'a>),
    /// IPVS keeps it for clients that use a port again.
    KeptServer(&'a RealServer),
    /// A load balancer whose tables cannot be read.
    Opaque,
}

pub fn backend<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Stale<'a>> {
    let (service, port) = case.port(journey)?;
    if let Some(stale) = balanced_in_switch(case, journey, service, port) {
        return Some(stale);
    }
    let (translation, to) = (backend_choice(journey), journey.probe.to);
    let (node, backend) = match (&journey.probe.aim, translation) {
        (aim, Some(hop)) if aim.is_frontend() => (hop.node, hop.packet.flow.destination),
        (Aim::Unlisted, _) => (journey.probe.source.host.as_str(), to),
        // Without the API, every node's backends are probed from every node.
        // And a real packet may first be seen after its translation.
        (Aim::Endpoint, _) if service.from_rules || journey.origin() != Origin::Sent => {
            let mut nodes = case.recording.known_hosts().map(|(name, _)| name);
            (nodes.find(|name| NodeView::of(case.recording, name).sends_to(to) == Some(true))?, to)
        }
        _ => return refused_as_empty(case, journey, service, port),
    };
    // A NodePort may first be translated to the ClusterIP.
    if service.has_address(backend.ip()) && backend.port() == port.port && !port.may_use(backend) {
        return None;
    }
    let view = NodeView::of(case.recording, node);
    let sender = match view.sends_to(backend) {
        Some(true) if view.agent(Job::Services).is_some() => Sender::Rules,
        _ if journey.rewritten_in_connect().is_some() => Sender::Opaque,
        // Someone else's DNAT rule is not the Service proxy's fault.
        Some(false) => return None,
        // Only the hops show such a translation, and with some missing it may seem to lead anywhere.
        None if !view.opaque_balancers().is_empty() && case.recording.lost_events() > 0 => return None,
        None if !view.opaque_balancers().is_empty() => Sender::Opaque,
        _ => kept_for_reused_ports(&view, backend).map_or(Sender::Rules, Sender::KeptServer),
    };
    let sender = match left_over(case, journey, node, backend) {
        Some(rule) if matches!(sender, Sender::Rules) => Sender::LeftOver(rule),
        _ => sender,
    };
    let better_informed = if service.from_rules { Some(better_informed(case, port, backend)?) } else { None };
    // Only a Local policy sends to a terminating pod while others are ready.
    let is_local = [service.internal_policy, service.external_policy].contains(&TrafficPolicy::Local);
    let is_listed = port.serving().any(|each| each.address == backend) || (is_local && port.may_use(backend));
    let was_seen = translation.is_some() && !service.from_rules;
    let state = State::OldBackend { backend, sender, better_informed, was_seen };
    (service.from_rules || !is_listed).then_some(Stale { service, port, node, state })
}

/// Only kprobes see a switch translate a packet. Without them, its balancer's table says where it would have gone.
fn balanced_in_switch<'a>(
    case: &'a Case<'a>,
    journey: &'a Journey<'a>,
    service: &'a Service,
    port: &'a ServicePort,
) -> Option<Stale<'a>> {
    let node = journey.ended_in_switch().filter(|_| !service.from_rules)?.node;
    let view = NodeView::of(case.recording, node);
    let is_filtered =
        view.meanings(journey).iter().any(|each| matches!(each, Meaning::Filter | Meaning::Policy));
    let frontends = view.frontends().filter(|_| !is_filtered)?.iter();
    let backend = *frontends
        .filter(|each| each.serves(journey.probe.protocol, journey.destination()))
        .flat_map(|each| &each.backends)
        .find(|&&backend| !port.may_use(backend))?;
    let state = State::OldBackend { backend, sender: Sender::Rules, better_informed: None, was_seen: false };
    Some(Stale { service, port, node, state })
}

/// The rule that chose the backend, if another set of the node's rules for that address is up to date.
fn left_over<'a>(
    case: &'a Case<'a>,
    journey: &'a Journey<'a>,
    node: &str,
    backend: SocketAddr,
) -> Option<NamedRule<'a>> {
    let (rules, (_, port)) =
        (case.recording.proxy_rules(node).filter(|rules| rules.backends.len() > 1)?, case.port(journey)?);
    let mut used = rules
        .frontends
        .iter()
        .filter(|each| each.serves(journey.probe.protocol, journey.probe.to))
        .flat_map(|each| &each.backends);
    rules::rule_behind(case.recording, journey.dnat()?)
        .filter(|_| used.any(|&other| other != backend && port.may_use(other)))
}

fn kept_for_reused_ports<'a>(node: &NodeView<'a>, backend: SocketAddr) -> Option<&'a RealServer> {
    let servers = node.frontends()?.iter().filter_map(|frontend| frontend.ipvs.as_ref());
    servers.filter_map(|server| server.real_server(backend)).find(|real| real.gets_reused_ports)
}

fn better_informed<'a>(
    case: &'a Case<'a>,
    port: &ServicePort,
    backend: SocketAddr,
) -> Option<(&'a str, SocketAddr)> {
    // Under a Local policy and under topology hints, nodes differ on purpose.
    let is_alive = case.recording.owner(backend.ip()).is_some_and(|owner| owner.is_pod())
        || case.journeys.iter().any(|each| each.destination() == backend && each.outcome.is_success());
    if is_alive || case.service()?.internal_policy == TrafficPolicy::Local {
        return None;
    }
    case.journeys
        .iter()
        .filter(|each| each.outcome.is_success() && each.probe.service_port == Some(port.index))
        .find_map(|each| {
            let hop = each
                .dnat()
                .filter(|hop| NodeView::of(case.recording, hop.node).sends_to(backend) == Some(false))?;
            Some((hop.node, hop.packet.flow.destination))
        })
}

/// The node still believes that the Service has no endpoints.
fn refused_as_empty<'a>(
    case: &'a Case<'a>,
    journey: &'a Journey<'a>,
    service: &'a Service,
    port: &'a ServicePort,
) -> Option<Stale<'a>> {
    let node = case.entry_node(journey).filter(|_| {
        journey.dnat().is_none() && matches!(journey.ending(), Ending::Netfilter | Ending::Program)
    })?;
    let frontends = NodeView::of(case.recording, node).frontends()?.iter();
    let frontends: Vec<_> =
        frontends.filter(|each| each.serves(journey.probe.protocol, journey.probe.to)).collect();
    let overlooks_its_pod = !service.from_rules
        && frontends.iter().any(|frontend| frontend.local_only && frontend.backends.is_empty())
        && port.serving().any(|endpoint| endpoint.node.as_deref() == Some(node));
    let is_empty = !frontends.is_empty() && frontends.iter().all(|frontend| frontend.backends.is_empty());
    let state =
        if overlooks_its_pod { State::LocalPodOverlooked } else { is_empty.then_some(State::NoBackends)? };
    Some(Stale { service, port, node, state })
}

impl<'a> Stale<'a> {
    pub fn blame(&self) -> Blame<'a> {
        let blame = Blame::on(self.node, Cause::StaleServiceRules);
        match &self.state {
            State::OldBackend { sender: Sender::Rules, was_seen, .. } => blame.observed_if(*was_seen),
            State::OldBackend { sender, was_seen, .. } => {
                blame.key(std::mem::discriminant(sender)).observed_if(*was_seen)
            }
            State::NoBackends | State::LocalPodOverlooked => blame,
        }
    }
}
