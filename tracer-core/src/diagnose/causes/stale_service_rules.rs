//! A node's Service proxy has stopped following the Service. The packet dies elsewhere, but the fault
//! is on the node that translated it.

use std::net::SocketAddr;

use super::{Case, Cause, CauseRule, Endings, FAILURES_AND_STRAYS, Hypothesis, Of};
use crate::{
    dataplane::{Job, Meaning, NodeView, Problem, backend_choice},
    journey::rules::{self, NamedRule},
    journey::{Ending, Journey, Origin},
    model::{Aim, RealServer, Service, ServicePort, TrafficPolicy},
    words::{count, list},
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::StaleServiceRules), Endings::ANY, |case, journey| {
    Some(detect(case, journey)?.describe(case, journey).into())
})
.origins(FAILURES_AND_STRAYS);

struct Stale<'a> {
    service: &'a Service,
    port: &'a ServicePort,
    node: &'a str,
    state: State<'a>,
}

enum State<'a> {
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
enum Sender<'a> {
    Rules,
    /// IPVS keeps it for clients that use a port again.
    KeptServer(&'a RealServer),
    /// A load balancer whose tables cannot be read.
    Opaque,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Stale<'a>> {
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
    case: &Case<'a>,
    journey: &Journey<'a>,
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
    case: &Case<'a>,
    journey: &Journey<'a>,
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
    case: &Case<'a>,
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
    case: &Case<'a>,
    journey: &Journey<'a>,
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

impl Stale<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let (node, name) = (NodeView::of(case.recording, self.node), self.service.full_name());
        let outdated = format!("{}'s rules are out of date: they", node.service_proxy());
        let fault = |what: String| Hypothesis::on(self.node, Cause::StaleServiceRules, what);
        let listed =
            format!("the API lists {}", list(self.port.serving().map(|each| case.named(each.address))));
        let hypothesis = match self.state {
            State::OldBackend { backend, ref sender, better_informed, was_seen } => {
                let stale = |what: &str| {
                    fault(format!("{what} {name} to {backend}, which is no longer its endpoint."))
                };
                let hypothesis = match sender {
                    Sender::Rules if let Some(rule) = left_over(case, journey, self.node, backend) => {
                        let tool = rule.backend();
                        stale(&format!(
                            "kube-proxy has rules in two back ends. Those in {tool} are left over from an \
                             earlier mode, come first, and send"
                        ))
                        .key("left over")
                        .advice(format!(
                            "A restart does not remove them. Delete the KUBE- chains of {tool}, and the \
                             rules that jump to them, or reboot the node."
                        ))
                    }
                    Sender::Rules => {
                        let (what, remedy) = node.stale_sender(case, backend);
                        stale(&what).remedy(case, remedy)
                    }
                    Sender::KeptServer(real) => {
                        stale("a client that uses a source port again makes IPVS send")
                            .key("reused ports")
                            .evidence([format!(
                                "IPVS keeps the real server {backend} with weight {} for {}, and \
                                 net.ipv4.vs.conn_reuse_mode is 0",
                                real.weight,
                                count(real.connections as usize, "connection")
                            )])
                            .remedy(case, node.remedy(case, &Problem::ReusedPorts))
                    }
                    Sender::Opaque => stale(&format!("{} still sends", list(node.opaque_balancers())))
                        .key("another data path")
                        .advice(
                            "The CNI's agent there has stopped following the Service. Read its log, and \
                             restart it.",
                        ),
                };
                let current = better_informed.map_or(listed, |(other, to)| {
                    format!("{other} sends it to {to} instead, and gets an answer")
                });
                hypothesis.evidence(case.translation(journey)).evidence([current]).observed_if(was_seen)
            }
            State::NoBackends => {
                let current = if self.service.from_rules {
                    "other nodes have endpoints for it".to_owned()
                } else {
                    listed
                };
                fault(format!("{outdated} refuse connections to {name} as having no endpoints."))
                    .remedy(case, node.remedy(case, &Problem::StaleServiceRules))
                    .evidence([current])
            }
            State::LocalPodOverlooked => {
                let remedy = node.remedy(case, &Problem::LocalPodOverlooked);
                let what = format!(
                    "{outdated} drop connections to {name} as having no pod on this node. {}",
                    remedy.detail
                );
                fault(what).remedy(case, remedy).evidence([listed])
            }
        };
        hypothesis.evidence([case.describe_end(journey)]).evidence(node.evidence(journey))
    }
}
