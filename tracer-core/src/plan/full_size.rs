//! Padded probes. A SYN is small, and gets through paths that lose every full packet.

use std::{collections::HashMap, iter::repeat_n};

use itertools::Itertools as _;

use super::{UNSENT, breadth::Breadth};
use crate::{
    journey::{
        HopKind, Journey, Outcome,
        sizes::{self, Limit, SizedPath},
    },
    model::{Aim, Leg, Pod, Probe, SocketEnd, Source, SourceKind, Style},
    recording::{Recording, Setup},
};

/// Each source tries this many hosts directly, and as many of the Service's own addresses.
const MAX_PATHS_PER_SOURCE: usize = 5;
/// One limit usually shows on many paths, and is measured on a few.
const MAX_SEARCHES: usize = 2;
const FURTHER_DRAWS: usize = 8;
const SIZES_PER_ROUND: u32 = 12;
/// Every IPv4 link must carry this much.
const SMALLEST: u32 = 576;

pub fn wanted(recording: &Recording, setup: &Setup, journeys: &[Journey]) -> Vec<Probe> {
    let breadth = Breadth::of(recording, setup, journeys);
    if !setup.options.full_size || breadth.is_narrow() {
        return Vec::new();
    }
    let working = journeys.iter().filter(|journey| {
        can_be_padded(journey)
            && (journey.probe.aim == Aim::Pair || breadth.is_full_for(&journey.probe.source))
    });
    let direct = working.clone().filter(|journey| is_direct(journey)).unique_by(|journey| {
        let far_host = journey.arrived().then(|| journey.last_of_request().node);
        (&journey.probe.source, far_host, journey.probe.to.is_ipv6())
    });
    let translated = working
        .filter(|journey| is_translated(journey))
        .unique_by(|journey| (&journey.probe.source, journey.probe.to));

    // A direct path is the better one to measure, since each probe of a Service draws its backend anew.
    let paths = first_of_each_source(direct).chain(first_of_each_source(translated));
    let mut of_backends = HashMap::new();
    let full_sized = paths.filter_map(|journey| {
        // Through a Service, the size must suit whichever backend is drawn.
        let port = journey.probe.service_port.filter(|_| !is_direct(journey));
        let limit = *of_backends.entry(port).or_insert_with(|| smallest_backend_mtu(recording, setup, port));
        Some(both_ways(journey, agreed_size(journey)?.min(limit.unwrap_or(u32::MAX))))
    });
    let mut sized = sizes::paths(journeys);
    sized.retain(|path| at_mtu_of_route(path.full).is_none());
    full_sized
        .flatten()
        .chain(journeys.iter().filter_map(at_mtu_of_route))
        .chain(further_draws(&sized))
        .chain(searches(&sized))
        .collect()
}

fn can_be_padded(journey: &Journey) -> bool {
    journey.outcome == Outcome::Ok
        && journey.probe.style != Style::Http
        && journey.probe.source.kind != SourceKind::Here
        && journey.hops.iter().any(|hop| journey.leaves_host(hop) || !hop.is_beside(&journey.hops[0]))
        && agreed_size(journey).is_some()
}

const fn is_direct(journey: &Journey) -> bool {
    matches!(journey.probe.aim, Aim::Endpoint | Aim::Address | Aim::Kubelet(_) | Aim::Pair | Aim::Mesh { .. })
}

/// A padded probe comes from a raw socket, which no load balancer in `connect()` translates.
fn is_translated(journey: &Journey) -> bool {
    journey.probe.aim.is_frontend() && journey.dnat().is_some() && journey.rewritten_in_connect().is_none()
}

fn first_of_each_source<'j, 'a: 'j>(
    paths: impl Iterator<Item = &'j Journey<'a>>,
) -> impl Iterator<Item = &'j Journey<'a>> {
    let mut taken: HashMap<&Source, usize> = HashMap::new();
    paths.filter(move |journey| {
        let count = taken.entry(&journey.probe.source).or_default();
        *count += 1;
        *count <= MAX_PATHS_PER_SOURCE
    })
}

fn smallest_backend_mtu(recording: &Recording, setup: &Setup, port: Option<usize>) -> Option<u32> {
    let backends = setup.subject.service.as_ref()?.port(port)?.serving().map(|backend| backend.address.ip());
    backends.filter_map(|address| Some(recording.owner(address)?.netns.link_with(address)?.mtu)).min()
}

/// A host's call to its own address does not adapt to a narrower path. If there is one, the call must draw that backend.
fn further_draws(paths: &[SizedPath]) -> Vec<Probe> {
    let has_narrower_path = |path: &SizedPath| {
        let mut others =
            paths.iter().filter(|other| other.full.probe.service_port == path.full.probe.service_port);
        others.any(|other| other.full.size() < path.full.size() || other.full.was_told_too_big())
    };
    let own_calls = paths.iter().filter(|path| path.full.calls_own_address() && has_narrower_path(path));
    own_calls.flat_map(|path| repeat_n(padded(path.full.probe, path.full.size()), FURTHER_DRAWS)).collect()
}

/// The largest packet that a connection on this path would send.
fn agreed_size(journey: &Journey) -> Option<u32> {
    match journey.socket_end()? {
        SocketEnd::Answered { full_size } => *full_size,
        _ if journey.probe.aim == Aim::Pair && !journey.is_padded() => smaller_mtu(journey),
        _ => None,
    }
}

/// A closed port agrees on no segment size. Each end would offer that of the device by which it sends.
fn smaller_mtu(journey: &Journey) -> Option<u32> {
    let mtu = |leg: Leg| Some(journey.link(journey.leg(leg).find(|hop| hop.kind == HopKind::Transmit)?)?.mtu);
    Some(mtu(Leg::Request)?.min(mtu(Leg::Reply)?))
}

/// In place of one that never left its socket. A CNI may set its MTU on routes, and leave the devices' larger.
fn at_mtu_of_route(journey: &Journey) -> Option<Probe> {
    let (probe, source) = (journey.probe, &journey.probe.source);
    if !journey.is_too_long_to_send() {
        return None;
    }
    let route =
        journey.recording.network(&source.host, source.netns)?.lookup(None, probe.to.ip()).usable()?;
    let mtu = route.mtu.filter(|&mtu| mtu < journey.size())?;
    Some(Probe { replaces: Some(probe.id), ..padded(probe, mtu) })
}

fn padded(probe: &Probe, size: u32) -> Probe {
    Probe { id: UNSENT, style: Style::Padded(size), replaces: None, confirms: None, ..probe.clone() }
}

fn both_ways(journey: &Journey, size: u32) -> impl Iterator<Item = Probe> + use<> {
    let back = way_back(journey).map(|probe| padded(&probe, size));
    [padded(journey.probe, size)].into_iter().chain(back)
}

/// It starts beside the server, and aims at the port that the small probe has closed. Conntrack remembers that
/// connection for ten seconds, so a packet from the server's port is translated and filtered as a reply is.
fn way_back(journey: &Journey) -> Option<Probe> {
    let far = Some(journey.last_of_request()).filter(|_| journey.arrived())?;
    let server = far.packet.flow.destination;
    let aim = match journey.probe.aim {
        // Two pods have a pair of their own for the other direction.
        Aim::Pair if journey.probe.source.kind == SourceKind::Pod => return None,
        // Conntrack forgets a refused connection at once.
        Aim::Pair => Aim::WayBack,
        _ if server.ip().is_loopback() => return None,
        _ => Aim::Reply(server),
    };
    let (kind, name) = if journey.is_in_host_netns(far) {
        (SourceKind::Node, far.node.to_owned())
    } else {
        let pod = journey.recording.setup.as_ref()?.subject.cluster.pod_with(server.ip());
        (SourceKind::Pod, pod.map_or(server.ip().to_string(), Pod::full_name))
    };
    let source = Source { kind, name, host: far.node.to_owned(), netns: far.netns, requested: false };
    Some(Probe { source, to: far.packet.flow.source, aim, ..journey.probe.clone() })
}

/// Smaller sizes on the paths that lose the full one, to find the largest that passes.
fn searches(paths: &[SizedPath]) -> Vec<Probe> {
    let is_under_way = |path: &SizedPath| path.probes.iter().any(|probe| probe.size() < path.full.size());
    // Those under way keep their places.
    let failing = paths.iter().filter(|path| is_under_way(path) || matches!(path.limit(), Limit::Below(_)));
    let measured = failing.sorted_by_key(|path| !is_under_way(path));
    let mut planned = Vec::new();
    for path in measured.take(MAX_SEARCHES) {
        let sizes = match path.limit() {
            // The full size goes again, so that one chance loss is not taken for a limit.
            Limit::Below(size) if !is_under_way(path) => {
                between(SMALLEST, size).chain([SMALLEST, size, size]).collect()
            }
            Limit::Between { passes, vanishes } => between(passes, vanishes).collect(),
            _ => Vec::new(),
        };
        planned.extend(sizes.into_iter().map(|size| padded(path.full.probe, size)));
    }
    planned
}

fn between(low: u32, high: u32) -> impl Iterator<Item = u32> {
    let steps =
        (1..=SIZES_PER_ROUND).map(move |step| low + high.saturating_sub(low) * step / (SIZES_PER_ROUND + 1));
    steps.filter(move |&size| size > low).dedup()
}
