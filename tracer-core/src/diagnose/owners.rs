//! Who owns the stage at which a call fails: the objects and components that are worth asking.

use itertools::Itertools as _;

use super::{
    Conclusion, Divergence, Mechanism,
    application::{CallFault, http::is_controller, mesh},
    connections::ConnectionFault,
    destination::{
        DestinationFault,
        endpoints::{Reason, selected_by},
    },
    filter::{FilterFault, policy::PolicyFault},
    loss::LossFault,
    resolve::{LookupFault, unknown_name::Unknown},
    socket::SocketFault,
};
use crate::{
    case::Case,
    dataplane::{NodeView, is_default_proxys_pod},
    dns::servers::Server,
    journey::Journey,
    model::{IngressName, ObjectName, Pod, Policy, Readiness, RoutedBackend, Routing, Service, Topic},
    path::{Fetch, LaterSteps},
};

const MAX_POLICIES: usize = 2;

pub fn of(conclusion: &Conclusion) -> Vec<Topic> {
    let Conclusion { case, blame, .. } = conclusion;
    if !blame.is_fault() {
        return Vec::new();
    }
    let mut topics = match &conclusion.mechanism {
        Mechanism::Lookup(_, LookupFault::Server(_, fault)) if fault.interception.is_some() => Vec::new(),
        Mechanism::Lookup(_, LookupFault::Server(check, _) | LookupFault::Upstream(check, ..)) => {
            Vec::from_iter(dns_server(&check.server))
        }
        Mechanism::Lookup(_, LookupFault::UnknownName(_, Unknown::EmptyHeadless(service))) => {
            vec![worst_of(&selected_by(case, service)).map_or_else(|| workloads(service), Topic::pod)]
        }
        Mechanism::Destination(fault) => of_destination(case, fault),
        Mechanism::Packet(journey, divergence) => of_packet(case, journey, divergence),
        Mechanism::Loss(LossFault::At(lossy, Some(divergence))) => of_packet(case, lossy.example, divergence),
        Mechanism::Call(steps, fault) => of_call(steps, fault),
        Mechanism::Connections(ConnectionFault::NotAccepting(_, backlog)) => {
            Vec::from_iter(case.cluster().pod_with(backlog.server.ip()).map(Topic::pod))
        }
        Mechanism::Lookup(..) | Mechanism::Loss(_) | Mechanism::Shares(_) | Mechanism::Connections(_) => {
            Vec::new()
        }
    };
    topics.extend(blame.node.and_then(|node| agent(conclusion, node)));
    topics.extend(blame.node.iter().chain(&blame.involved).find_map(|node| unready_node(case, node)));
    topics
}

pub fn dns_server(server: &Server) -> Option<Topic> {
    let (namespace, name) = server.pod.as_ref()?.split_once('/')?;
    Some(Topic::pod_named(namespace, name))
}

pub fn workloads(service: &Service) -> Topic {
    Topic::Workloads { namespace: service.namespace.clone(), selector: service.selector.clone() }
}

/// The pod that has answered a request, or the only one that may have.
fn server<'a>(steps: &LaterSteps<'a>, fetch: &Fetch<'a>) -> Option<&'a Pod> {
    let cluster = fetch.case.cluster();
    let only_controller = || match &steps.record().routing.as_ref()?.controller[..] {
        [(name, _)] if is_controller(steps, fetch) => cluster.pod_named(name),
        _ => None,
    };
    cluster.pod_with(fetch.server().ip()).or_else(only_controller)
}

/// Of the pods that are not ready, the one that says most.
pub fn worst_of<'a>(pods: &[&'a Pod]) -> Option<&'a Pod> {
    pods.iter().copied().min_by_key(|pod| (pod.is_terminating(), pod.last_exit.is_none()))
}

fn unready_node(case: &Case, name: &str) -> Option<Topic> {
    let node = case.cluster().node(name).filter(|node| node.readiness != Readiness::Ready)?;
    Some(Topic::Status(ObjectName::new("node", None, &node.name)))
}

fn agent(Conclusion { case, blame, mechanism, .. }: &Conclusion, node: &str) -> Option<Topic> {
    let pods = case.recording.cni.pods.get(node).filter(|_| blame.cause.involves_an_agent())?;
    // Where the CNI stands in for kube-proxy, the Services are its job too.
    let has_proxy_rules = case.recording.proxy_rules(node).is_some_and(|rules| !rules.backends.is_empty());
    let view = NodeView::of(case.recording, node);
    let is_others = |journey: &Journey| {
        journey.rewritten_in_connect().is_some() || view.has_other_sender(journey.destination())
    };
    let is_replaced = matches!(mechanism, Mechanism::Packet(journey, _) if is_others(journey))
        || (!has_proxy_rules && !view.opaque_balancers().is_empty());
    let is_default_proxys = blame.cause.is_kube_proxys() && !is_replaced;
    let able = pods.iter().filter(|pod| is_default_proxys || !is_default_proxys_pod(&pod.labels));
    let pod = able.min_by_key(|pod| (!is_default_proxys_pod(&pod.labels), pod.unready.is_none()))?;
    Some(Topic::pod_named(&pod.namespace, &pod.name))
}

fn service_name(service: &Service) -> ObjectName {
    ObjectName::new("service", Some(&service.namespace), &service.name)
}

fn field(service: &Service, key: &str) -> Topic {
    Topic::Field(service_name(service), key.to_owned())
}

fn policies(policies: &[&Policy]) -> Vec<Topic> {
    let names =
        policies.iter().map(|each| ObjectName::new("networkpolicy", Some(&each.namespace), &each.name));
    names.take(MAX_POLICIES).map(|name| Topic::Field(name, String::new())).collect()
}

fn of_destination(case: &Case, fault: &DestinationFault) -> Vec<Topic> {
    let of_pod = |pod: &Pod| {
        let node = pod.node.as_ref().and_then(|node| unready_node(case, node));
        [Topic::pod(pod)].into_iter().chain(node).collect()
    };
    match fault {
        DestinationFault::NoEndpoints(empty) => match &empty.reason {
            Reason::NoPodSelected { .. } => vec![workloads(empty.service), field(empty.service, "selector")],
            Reason::WorkloadWithoutPods(_) => vec![workloads(empty.service)],
            Reason::PodsUnready(pods) => match worst_of(pods) {
                Some(pod) if !pod.is_terminating() => of_pod(pod),
                _ => vec![workloads(empty.service)],
            },
            Reason::UnknownPortName(..) => vec![field(empty.service, "ports")],
            Reason::Unlisted(_) => vec![Topic::ControllerManager],
            _ => Vec::new(),
        },
        DestinationFault::StaleEndpoint(stale) if !stale.service.selector.is_empty() => {
            vec![Topic::ControllerManager]
        }
        DestinationFault::NoSuchPort { service, .. } => vec![field(service, "ports")],
        DestinationFault::NotRunning(pod) => of_pod(pod),
        DestinationFault::NotAdmitted(isolation) => policies(&isolation.policies),
        DestinationFault::NotAnnounced { service, .. } => {
            vec![Topic::Status(service_name(service)), Topic::Speakers]
        }
        DestinationFault::DeadDnsCache { node, .. } => {
            Vec::from_iter(case.cluster().dns_pod_on(node).map(Topic::pod))
        }
        _ => Vec::new(),
    }
}

fn of_packet(case: &Case, journey: &Journey, divergence: &Divergence) -> Vec<Topic> {
    match divergence {
        Divergence::Destination(fault) => of_destination(case, fault),
        Divergence::Socket(fault) => of_socket(case, journey, fault),
        Divergence::Filter(FilterFault::Policy(PolicyFault::NotAdmitted { isolation, .. })) => {
            policies(&isolation.policies)
        }
        Divergence::Witnessed { witness, divergence, .. } => of_packet(case, witness, divergence),
        _ => Vec::new(),
    }
}

fn of_socket(case: &Case, journey: &Journey, fault: &SocketFault) -> Vec<Topic> {
    let cluster = case.cluster();
    let server = cluster.pod_with(journey.destination().ip());
    match fault {
        SocketFault::NoProxy(redirect) => {
            let client = || cluster.pod_with(journey.hops[0].packet.flow.source.ip());
            let pod = if redirect.is_outbound { client() } else { cluster.pod_with(redirect.called.ip()) };
            Vec::from_iter(pod.and_then(Topic::proxy_of))
        }
        // A ready pod that listens elsewhere may be sent to the wrong port.
        SocketFault::NotListening([_, ..]) if let Some(pod) = server.filter(|pod| pod.unready.is_none()) => {
            let service = case.service().filter(|service| !service.from_rules);
            [Topic::pod(pod)].into_iter().chain(service.map(|service| field(service, "ports"))).collect()
        }
        SocketFault::OwnAddress | SocketFault::Forgotten { .. } => Vec::new(),
        _ => Vec::from_iter(server.map(Topic::pod)),
    }
}

fn of_call(steps: &LaterSteps, fault: &CallFault) -> Vec<Topic> {
    match fault {
        CallFault::MissingBackend(backend) => vec![Topic::Field(route(&backend.object), String::new())],
        CallFault::RefusedRoute(rule) => vec![Topic::Field(route(&rule.object), String::new())],
        CallFault::Http(fetch, _) | CallFault::Tls(fetch, _) => {
            let routing = steps.record().routing.as_ref().filter(|_| is_controller(steps, fetch));
            let proxies = mesh::proxies(steps, fetch).into_iter().map(|proxy| proxy.topic);
            let answering = of_request(steps, fetch).into_iter().chain(proxies).unique();
            answering.chain(routing.into_iter().flat_map(annotated)).collect()
        }
        CallFault::Mesh(_, proxy) => vec![proxy.topic.clone()],
        CallFault::Greeting(withheld) => {
            let server = steps.whole.cluster().pod_with(withheld.proxies[0].called.ip());
            Vec::from_iter(server.and_then(Topic::proxy_of))
        }
        _ => Vec::new(),
    }
}

fn route(object: &IngressName) -> ObjectName {
    ObjectName::new(object.kind.resource(), Some(&object.namespace), &object.name)
}

/// A controller takes settings from a route, and from its backend's Service.
fn annotated(routing: &Routing) -> Vec<Topic> {
    let Some(RoutedBackend { object, backend, .. }) = routing.backends.first() else { return Vec::new() };
    let service = ObjectName::new("service", Some(&backend.namespace), &backend.service);
    [route(object), service].map(Topic::Annotations).into()
}

/// The pod that a probe got to, if its failure has no cause.
pub fn of_unexplained(case: &Case, journey: &Journey) -> Option<Topic> {
    case.cluster().pod_with(journey.destination().ip()).filter(|_| journey.arrived()).map(Topic::pod)
}

/// Whoever has answered: the client's own sidecar, or else the server.
pub fn of_request(steps: &LaterSteps, fetch: &Fetch) -> Option<Topic> {
    if fetch.journey.taken_at_source().is_some() {
        let client = fetch.case.cluster().pod_named(&fetch.journey.probe.source.name);
        return client.and_then(Topic::proxy_of);
    }
    server(steps, fetch).map(Topic::pod)
}
