//! Padded probes. A SYN is small, and gets through paths that lose every full packet.

use itertools::Itertools as _;

use super::{UNSENT, breadth::Breadth};
use crate::{
    journey::{
        HopKind, Journey, Outcome,
        sizes::{self, Limit},
    },
    model::{Aim, Leg, Probe, SocketEnd, Source, SourceKind, Style},
    recording::{Recording, Setup},
};

/// Each source tries the way to this many hosts.
const MAX_HOSTS_PER_SOURCE: usize = 4;
/// One limit usually shows on many paths, and is measured on a few.
const MAX_SEARCHES: usize = 2;
const SIZES_PER_ROUND: u32 = 12;
/// Every IPv4 link must carry this much.
const SMALLEST: u32 = 576;

pub fn wanted(recording: &Recording, setup: &Setup, journeys: &[Journey]) -> Vec<Probe> {
    let breadth = Breadth::of(recording, setup, journeys);
    if !setup.options.full_size || breadth.is_narrow() {
        return Vec::new();
    }
    let crossing = journeys.iter().filter(|journey| {
        journey.outcome == Outcome::Ok
            && journey.probe.style != Style::Http
            && matches!(journey.probe.aim, Aim::Endpoint | Aim::Address | Aim::Kubelet(_) | Aim::Pair)
            && journey.probe.source.kind != SourceKind::Here
            && journey.hops.iter().any(|hop| journey.leaves_host(hop))
    });
    let far_host =
        |journey: &Journey<'_>| journey.arrived().then(|| journey.last_of_request().node.to_owned());
    let paths = crossing
        .filter(|journey| full_size(journey).is_some())
        .unique_by(|journey| (&journey.probe.source, far_host(journey), journey.probe.to.is_ipv6()));
    let mut tried = std::collections::HashMap::new();
    let paths = paths.filter(|journey| {
        *tried.entry(&journey.probe.source).and_modify(|count| *count += 1).or_insert(1)
            <= MAX_HOSTS_PER_SOURCE
    });
    let paths =
        paths.filter(|journey| journey.probe.aim == Aim::Pair || breadth.is_full_for(&journey.probe.source));
    let mut planned = paths.filter_map(both_ways).flatten().collect_vec();

    let paths = sizes::paths(journeys);
    let failing = paths.iter().filter(|path| path.full.outcome != Outcome::Ok);
    // Those under way keep their places.
    for path in failing
        .filter(|path| path.probes.len() > 1 || matches!(path.limit(), Limit::Below(_)))
        .take(MAX_SEARCHES)
    {
        let sizes = match path.limit() {
            // The full size goes again, so that one chance loss is not taken for a limit.
            Limit::Below(size) if path.probes.len() == 1 => {
                between(SMALLEST, size).chain([SMALLEST, size, size]).collect()
            }
            Limit::Between { passes, vanishes } => between(passes, vanishes).collect(),
            _ => Vec::new(),
        };
        planned.extend(sizes.into_iter().map(|size| Probe {
            id: UNSENT,
            style: Style::Padded(size),
            replaces: None,
            confirms: None,
            ..path.full.probe.clone()
        }));
    }
    planned
}

fn between(low: u32, high: u32) -> impl Iterator<Item = u32> {
    let steps =
        (1..=SIZES_PER_ROUND).map(move |step| low + high.saturating_sub(low) * step / (SIZES_PER_ROUND + 1));
    steps.filter(move |&size| size > low).dedup()
}

fn full_size(journey: &Journey) -> Option<u32> {
    match journey.socket_end()? {
        SocketEnd::Answered { full_size } => *full_size,
        _ if journey.probe.aim == Aim::Pair => smaller_mtu(journey),
        _ => None,
    }
}

/// A closed port agrees on no segment size. Each end would offer that of the device by which it sends.
fn smaller_mtu(journey: &Journey) -> Option<u32> {
    let mtu = |leg: Leg| Some(journey.link(journey.leg(leg).find(|hop| hop.kind == HopKind::Transmit)?)?.mtu);
    Some(mtu(Leg::Request)?.min(mtu(Leg::Reply)?))
}

/// The way back starts beside the server and aims at the port that the small probe has closed.
fn both_ways(journey: &Journey) -> Option<Vec<Probe>> {
    let there = Probe {
        id: UNSENT,
        style: Style::Padded(full_size(journey)?),
        replaces: None,
        confirms: None,
        ..journey.probe.clone()
    };
    let far = journey.last_of_request();
    // Two pods have a pair of their own for the other direction.
    let is_mirrored = journey.probe.aim == Aim::Pair && journey.probe.source.kind == SourceKind::Pod;
    let back = (journey.arrived() && !is_mirrored).then(|| {
        let (kind, name) = if journey.is_in_host_netns(far) {
            (SourceKind::Node, far.node.to_owned())
        } else {
            let address = journey.destination().ip();
            let pod =
                journey.recording.setup.as_ref().and_then(|setup| setup.subject.cluster.pod_with(address));
            (SourceKind::Pod, pod.map_or(address.to_string(), crate::model::Pod::full_name))
        };
        let source = Source { kind, name, host: far.node.to_owned(), netns: far.netns, requested: false };
        Probe { source, to: far.packet.flow.source, aim: Aim::WayBack, ..there.clone() }
    });
    Some([there].into_iter().chain(back).collect())
}
