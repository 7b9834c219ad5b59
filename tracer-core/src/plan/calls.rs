//! Real requests: to the address that each client calls, to each server behind it, and again where one stalls.

use std::{net::SocketAddr, time::Duration};

use itertools::Itertools as _;

use super::{Round, UNSENT, names};
use crate::{
    dns::clients::files_of,
    journey::{self, Journey},
    model::{
        Aim, Cluster, Followed, Goal, HttpRequest, Leg, Probe, ProbeId, Protocol, Purpose, Service,
        ServicePort, Source, SourceKind, Style, Url,
    },
    protocol::Request,
    recording::{Part, Recording, Role, Setup},
};

/// Of those that `--from` did not name.
const MAX_DEFAULT_CLIENTS: usize = 3;
const MAX_FRONT_REQUESTS: usize = 32;
const MAX_BACKEND_REQUESTS: usize = 16;
/// How many stalled requests are tried with smaller segments.
const MAX_REPEATED: usize = 2;
/// Its packets are far below the 576 bytes that every IPv4 path should carry, since not every one does.
const SMALLEST_MSS: u32 = 256;
const LARGER_MSS: [u32; 7] = [536, 1000, 1160, 1240, 1320, 1360, 1400];

/// A further part of a trace. `number` counts those that are opened together.
pub fn part(
    recording: &Recording,
    (setup, cluster): (&Setup, &Cluster),
    number: usize,
    (goal, service): (Goal, Option<Service>),
    sources: Vec<Source>,
) -> Part {
    names::part(recording.sealed.len() + number, goal, service, sources, setup, cluster)
}

pub struct Planned {
    pub parts: Vec<Part>,
    pub requests: Vec<(Probe, HttpRequest)>,
    /// The addresses whose real traffic bears on them.
    pub followed: Vec<Followed>,
}

/// Who is given the query and the headers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    /// The address that the client calls. No pod is trusted with them unless the user named it: its owner can
    /// read its traffic, and decides what a name resolves to in it.
    Front,
    /// Also each backend and each pod of a controller, and the pods that nettrace chose as sources.
    Everyone,
}

/// Along the paths whose handshake has worked. `model` is the request to the front.
pub fn first(recording: &Recording, model: &HttpRequest, audience: Audience) -> Planned {
    let is_guarded = audience == Audience::Front && model.private.has_secrets();
    let mut planned = Planned { parts: Vec::new(), requests: Vec::new(), followed: Vec::new() };
    let (mut clients, mut backends): (Vec<Source>, Vec<SocketAddr>) = Default::default();
    for case in recording.cases() {
        let Some(setup) = &case.setup else { continue };
        let front = match (case.role(), &setup.subject.goal) {
            (None, Goal::Address { to, .. }) => Some(*to),
            (Some(Role::Backend(_)), _) => None,
            _ => continue,
        };
        let journeys = journey::all(case);
        let passed = journeys.iter().filter(|each| {
            // A client's own proxy takes any call, and may know another way.
            let has_proxy = sends_as_proxy(recording, &each.probe.source);
            (each.outcome.is_success() || (has_proxy && Some(each.probe.as_called().to) == front))
                && !each.is_padded()
                && !each.probe.aim.is_auxiliary()
        });
        let passed = passed.sorted_by_key(|each| each.probe.source.kind != SourceKind::Pod).collect_vec();
        let index = u32::try_from(recording.sealed.len() + planned.parts.len()).unwrap_or(u32::MAX);
        let mut own = Vec::new();
        for journey in passed
            .iter()
            .filter(|each| Some(each.probe.as_called().to) == front)
            .unique_by(|each| &each.probe.source)
        {
            let source = &journey.probe.source;
            let has_room =
                source.requested || clients.contains(source) || clients.len() < MAX_DEFAULT_CLIENTS;
            let is_trusted = !is_guarded || source.requested || source.kind != SourceKind::Pod;
            if is_trusted && has_room && planned.requests.len() + own.len() < MAX_FRONT_REQUESTS {
                clients.extend((!clients.contains(source)).then(|| source.clone()));
                own.push(request(journey, index, model.clone(), setup));
            }
        }
        // A controller's own pods, and a forward proxy's, are not the servers.
        let has_servers = front.is_none() || (recording.steps.routing.is_none() && !model.is_proxied);
        for journey in passed.iter().filter(|each| each.probe.aim == Aim::Endpoint && has_servers) {
            if !backends.contains(&journey.probe.to) && backends.len() < MAX_BACKEND_REQUESTS {
                backends.push(journey.probe.to);
                own.push(request(journey, index, to_backend(model, setup, journey, front.is_none()), setup));
            }
        }
        if front.is_some() && !own.is_empty() {
            own.extend(to_replicas(recording, setup, &own[0]));
        }
        let endpoints = setup.subject.service.iter().flat_map(Service::endpoints).map(|each| each.address);
        planned
            .followed
            .extend(front.into_iter().chain(endpoints).map(|to| Followed::Port(Protocol::Tcp, to)));
        if !own.is_empty() {
            let (subject, sources) = (setup.subject.clone(), setup.sources.clone());
            let command = setup.command.clone();
            planned.parts.push(Part {
                index,
                subject,
                sources,
                command,
                is_thorough: false,
                packets: 0,
                clashes: 0,
                excerpt: None,
            });
            planned.requests.extend(own);
        }
    }
    if is_guarded {
        for (_, request) in planned.requests.iter_mut().filter(|(_, each)| each.purpose != Purpose::Front) {
            *request = request.clone().without_secrets();
        }
    }
    planned
}

/// A request through a controller's Service meets only one of its pods, so each also asks itself.
fn to_replicas(
    recording: &Recording,
    setup: &Setup,
    (probe, request): &(Probe, HttpRequest),
) -> Vec<(Probe, HttpRequest)> {
    let controller = recording.steps.routing.as_ref().map_or(&[][..], |routing| &routing.controller);
    let port = setup
        .subject
        .service
        .as_ref()
        .and_then(|service| service.port(probe.service_port))
        .filter(|_| controller.len() > 1 && !request.is_proxied);
    let ask = |to: SocketAddr| {
        let (owner, pod) =
            (recording.owner(to.ip())?, setup.subject.cluster.pod_with(to.ip()).filter(|pod| !pod.meshed)?);
        let source = super::sources::pod_source(owner.name, owner.netns, pod.full_name());
        let request = HttpRequest {
            purpose: Purpose::Backend,
            checks_certificate: false,
            files: files_of(&setup.subject.cluster, &source),
            ..request.clone()
        };
        Some((Probe { source, to, aim: Aim::Endpoint, ..probe.clone() }, request))
    };
    port.into_iter()
        .flat_map(ServicePort::serving)
        .filter_map(|endpoint| ask(endpoint.address))
        .take(MAX_BACKEND_REQUESTS)
        .collect()
}

fn sends_as_proxy(recording: &Recording, source: &Source) -> bool {
    recording.steps.as_proxy.contains_key(&(source.host.clone(), source.netns))
}

fn request(journey: &Journey, part: u32, request: HttpRequest, setup: &Setup) -> (Probe, HttpRequest) {
    let probe = Probe {
        id: UNSENT,
        style: Style::Http,
        replaces: None,
        confirms: None,
        part: Some(part),
        ..journey.probe.as_called()
    };
    let files = files_of(&setup.subject.cluster, &probe.source);
    (probe, HttpRequest { files, ..request })
}

/// A controller ends TLS, and speaks it to a backend only where the port says so.
fn to_backend(
    model: &HttpRequest,
    setup: &Setup,
    journey: &Journey,
    is_from_controller: bool,
) -> HttpRequest {
    let request = HttpRequest { purpose: Purpose::Backend, is_proxied: false, ..model.clone() };
    if !is_from_controller {
        return request;
    }
    let port = setup.subject.service.as_ref().and_then(|service| service.port(journey.probe.service_port));
    let is_tls = port.is_some_and(|port| port.port == 443 || port.name.starts_with("https"));
    let port = if model.url.is_tls == is_tls {
        model.url.port
    } else if is_tls {
        443
    } else {
        80
    };
    HttpRequest { url: Url { is_tls, port, ..model.url.clone() }, checks_certificate: false, ..request }
}

/// A reply that comes only in small segments is lost for its size. Once one has come so, more sizes are
/// tried, and the usual one again, so that a server that stalls now and then is not taken for that.
pub fn repeats(recording: &Recording, wait: Duration) -> Vec<(Probe, HttpRequest)> {
    let steps = &recording.steps;
    let sent = || {
        steps.requests.iter().filter_map(|(id, request)| Some((&recording.probes.get(id)?.probe, request)))
    };
    let stalled = sent().filter(|(probe, request)| {
        // A proxy in the pod would take the small size, and send on with its own.
        let is_direct = !sends_as_proxy(recording, &probe.source);
        matches!(request.purpose, Purpose::Front | Purpose::Backend)
            && is_direct
            && steps.results.get(&probe.id).is_some_and(crate::model::HttpResult::has_stalled)
    });
    // An address that stands for several servers may lead to another one next time.
    let stalled = stalled.filter(|(probe, _)| {
        let journey = Journey::of(recording, &recording.probes[&probe.id]);
        journey.leg(Leg::Request).all(|hop| hop.packet.flow.destination == probe.to)
    });
    let again = |(probe, request): (&Probe, &HttpRequest)| {
        let of: ProbeId = probe.id;
        let earlier =
            sent().filter(|(_, each)| matches!(each.purpose, Purpose::Repeat { of: own, .. } if own == of));
        let sizes = match earlier.map(|(probe, _)| steps.results.get(&probe.id)).collect_vec()[..] {
            [] => vec![Some(SMALLEST_MSS)],
            [Some(result)] if result.failure.is_none() => {
                LARGER_MSS.map(Some).into_iter().chain([None]).collect()
            }
            _ => Vec::new(),
        };
        let repeat = |mss: Option<u32>| {
            (
                Probe { id: UNSENT, ..probe.clone() },
                HttpRequest { purpose: Purpose::Repeat { of, mss }, wait, ..request.clone() },
            )
        };
        sizes.into_iter().map(repeat).collect_vec()
    };
    stalled.unique_by(|(probe, _)| probe.to).take(MAX_REPEATED).flat_map(again).collect()
}

/// Gives each its identity.
pub fn round(recording: &Recording, requests: Vec<(Probe, HttpRequest)>) -> Round {
    let tag = tracer_ebpf::identity::Tag::new(recording.setup.as_ref().map_or(0, |setup| setup.options.tag));
    let serials = super::unused_serials(recording);
    let numbered = requests.into_iter().zip(serials).map(|((probe, request), serial)| {
        (probe.source.host.clone(), (Probe { id: ProbeId(tag.probe(serial)), ..probe }, request))
    });
    let by_host = numbered.into_group_map().into_iter().sorted_by(|one, other| one.0.cmp(&other.0));
    by_host.map(|(host, requests)| (host, Request::Fetch(requests))).collect()
}
