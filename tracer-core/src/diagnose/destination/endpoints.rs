//! A Service's endpoints: whether it has any, and whether they are the pods that they are listed as.

use std::net::IpAddr;

use crate::{
    case::Case,
    diagnose::{Key, owners},
    journey::{Journey, Origin},
    model::{Aim, Endpoint, Pod, Query, Service, ServicePort, Statement, TrafficPolicy},
    recording::Mode,
};

pub struct NoEndpoints<'a> {
    pub service: &'a Service,
    pub port: &'a ServicePort,
    pub reason: Reason<'a>,
}

pub enum Reason<'a> {
    /// IPv4 and IPv6 are kept apart.
    OnlyOtherFamily {
        lacks_ipv6: bool,
    },
    NoneInRules,
    NoSelector,
    EndpointsUnready,
    PodsUnread,
    NoPodSelected {
        nearest: Option<&'a Pod>,
    },
    /// The selector fits its template, and it has no pods, or only ones that are terminating.
    WorkloadWithoutPods(&'a Statement),
    PodsUnready(Vec<&'a Pod>),
    /// A ready pod is selected, and has no port of the targetPort's name.
    UnknownPortName(&'a Pod, &'a str),
    /// A ready pod is selected, and still no slice lists it.
    Unlisted(&'a Pod),
}

impl NoEndpoints<'_> {
    /// Most reasons hold for all of a Service's ports alike.
    pub fn identity(&self) -> Key {
        let detail = match self.reason {
            Reason::OnlyOtherFamily { lacks_ipv6 } => Some(usize::from(lacks_ipv6)),
            Reason::UnknownPortName(..) => Some(self.port.index),
            _ => None,
        };
        Key::of((self.service.full_name(), std::mem::discriminant(&self.reason), detail))
    }
}

/// The Service's ports that have nowhere to send a connection.
pub fn all_empty<'a>(case: &'a Case<'a>) -> Vec<NoEndpoints<'a>> {
    let Some(service) = case.service().filter(|service| !service.from_rules) else { return Vec::new() };
    service.ports.iter().filter_map(|port| of_port(case, service, port)).collect()
}

/// The port that this probe was for, if it has no endpoint in the probe's IP version.
pub fn empty_for<'a>(case: &'a Case<'a>, journey: &Journey) -> Option<NoEndpoints<'a>> {
    let (service, port) = case.port(journey)?;
    // Without the API, the traced nodes' having no endpoint says nothing of the others.
    if service.from_rules && service.internal_policy == TrafficPolicy::Local {
        return None;
    }
    let ipv6 = journey.probe.to.is_ipv6();
    let lacks_family =
        journey.probe.aim.is_frontend() && port.serving().all(|each| each.address.is_ipv6() != ipv6);
    let reason = Reason::OnlyOtherFamily { lacks_ipv6: ipv6 };
    of_port(case, service, port).or(lacks_family.then_some(NoEndpoints { service, port, reason }))
}

fn of_port<'a>(case: &'a Case<'a>, service: &'a Service, port: &'a ServicePort) -> Option<NoEndpoints<'a>> {
    if port.serving().next().is_some() {
        return None;
    }
    let nearby = || case.cluster().pods.iter().filter(|pod| pod.namespace == service.namespace);
    let selected = selected_by(case, service);
    let workloads = case.recording.statements_on(&owners::workloads(service));
    let workload = workloads.into_iter().flatten().max_by_key(|each| each.replicas != Some(0));
    let reason = match selected[..] {
        _ if service.from_rules => Reason::NoneInRules,
        _ if service.selector.is_empty() => Reason::NoSelector,
        _ if let Some(workload) = workload.filter(|_| selected.iter().all(|pod| pod.is_terminating())) => {
            Reason::WorkloadWithoutPods(workload)
        }
        [] if !port.endpoints.is_empty() => Reason::EndpointsUnready,
        [] if case.cluster().lacks("pods") => Reason::PodsUnread,
        [] => Reason::NoPodSelected {
            nearest: nearby().max_by(|one, other| service.likeness(one).total_cmp(&service.likeness(other))),
        },
        _ if selected.iter().all(|pod| pod.unready.is_some()) => Reason::PodsUnready(selected),
        [pod, ..] => {
            let is_declared =
                |name: &str| pod.ports.iter().any(|own| own.name == name && own.protocol == port.protocol);
            let name = port
                .target
                .as_deref()
                .filter(|target| target.parse::<u16>().is_err() && !is_declared(target));
            name.map_or(Reason::Unlisted(pod), |name| Reason::UnknownPortName(pod, name))
        }
    };
    Some(NoEndpoints { service, port, reason })
}

/// What the pods that keep the Service empty listen on, to hold their readiness probes against.
pub fn queries<'a>(case: &Case<'a>) -> Option<(&'a str, Query)> {
    let service = case.service().filter(|service| service.lacks_endpoints())?;
    let pod = owners::worst_of(&selected_by(case, service))?;
    let owner = case.recording.owner(*pod.addresses.first()?)?;
    Some((owner.name, Query::Listeners(owner.netns.id)))
}

pub fn selected_by<'a>(case: &Case<'a>, service: &Service) -> Vec<&'a Pod> {
    let nearby = case.cluster().pods.iter().filter(|pod| pod.namespace == service.namespace);
    nearby.filter(|pod| differences(service, pod).is_empty()).collect()
}

/// The selector's labels that the pod lacks, each with the pod's own value.
pub fn differences<'a>(
    service: &'a Service,
    pod: &'a Pod,
) -> Vec<(&'a String, &'a String, Option<&'a String>)> {
    let labels = service.selector.iter().map(|(key, wanted)| (key, wanted, pod.labels.get(key)));
    labels.filter(|(_, wanted, own)| Some(*wanted) != *own).collect()
}

/// An EndpointSlice lists a pod at an address that the pod does not have.
pub struct StaleEndpoint<'a> {
    pub service: &'a Service,
    pub slice: Option<&'a str>,
    pub listed: &'a str,
    pub address: IpAddr,
    /// The pod that has the address now. `None` if nothing has.
    pub holder: Option<&'a Pod>,
}

pub fn all_stale<'a>(case: &'a Case<'a>) -> Vec<StaleEndpoint<'a>> {
    let ports = case.service().into_iter().flat_map(|service| &service.ports);
    ports.flat_map(ServicePort::serving).filter_map(|endpoint| taken_over(case, endpoint)).collect()
}

pub fn stale_for<'a>(case: &'a Case<'a>, journey: &Journey) -> Option<StaleEndpoint<'a>> {
    let (_, port) = case.port(journey)?;
    let endpoint = port.serving().find(|each| each.address == journey.destination())?;
    taken_over(case, endpoint)
        .or_else(|| deleted(case, endpoint).filter(|_| journey.origin() == Origin::Sent))
}

/// The address belongs to another pod, which the Service does not select.
fn taken_over<'a>(case: &'a Case<'a>, endpoint: &'a Endpoint) -> Option<StaleEndpoint<'a>> {
    let service = case.service().filter(|service| !service.from_rules)?;
    let listed = endpoint.pod.as_deref()?;
    let address = endpoint.address.ip();
    let mut holders =
        case.cluster().pods.iter().filter(|pod| !pod.host_network && pod.addresses.contains(&address));
    // A pod that is being deleted keeps its address in the API after it has given it up.
    let holder = holders.clone().find(|pod| pod.unready.is_none())?;
    let is_selected = !service.selector.is_empty()
        && holder.namespace == service.namespace
        && differences(service, holder).is_empty();
    let is_stale = !is_selected
        && !holders.any(|pod| pod.name == listed)
        && !case.cluster().lacks("pods")
        && case.recording.owner(address).is_some();
    is_stale.then_some(StaleEndpoint {
        service,
        slice: endpoint.slice.as_deref(),
        listed,
        address,
        holder: Some(holder),
    })
}

/// Neither the API nor the pod's node knows of the pod.
fn deleted<'a>(case: &'a Case<'a>, endpoint: &'a Endpoint) -> Option<StaleEndpoint<'a>> {
    let service = case.service().filter(|service| !service.from_rules)?;
    let listed = endpoint.pod.as_deref()?;
    let address = endpoint.address.ip();
    let is_known = case.cluster().pods.iter().any(|pod| pod.name == listed)
        || case.recording.owners(address).next().is_some();
    let has_looked = case.cluster().gaps.is_empty() && case.recording.is_live(endpoint.node.as_ref()?);
    (has_looked && !is_known).then_some(StaleEndpoint {
        service,
        slice: endpoint.slice.as_deref(),
        listed,
        address,
        holder: None,
    })
}

/// A Service that lists the nodes, for Prometheus to scrape, names ports that the kubelets of today keep closed.
///
/// Only in a check, since whoever names this Service is asking about its ports.
pub fn unused_port<'a>(case: &'a Case<'a>, journey: &Journey) -> Option<&'a ServicePort> {
    let (service, port) = case.port(journey).filter(|_| case.setup.mode == Mode::Check)?;
    let address = journey.probe.to.ip();
    if service.kind != "Headless"
        || !service.selector.is_empty()
        || case.cluster().nodes_with(address).next().is_none()
    {
        return None;
    }
    let answered =
        case.journeys.iter().filter(|each| each.probe.aim == Aim::Endpoint && each.outcome.is_success());
    let is_used = answered.clone().any(|each| each.probe.service_port == Some(port.index));
    let node_answers = answered.clone().any(|each| each.probe.to.ip() == address);
    (node_answers && !is_used).then_some(port)
}
