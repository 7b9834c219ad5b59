//! A failed probe, sent again with one thing changed, to split the causes that still fit.
//!
//! Each is a SYN that is never completed or a datagram that was allowed, so none reaches an application that the first did not.

use std::net::SocketAddr;

use itertools::Itertools as _;

use super::{UNSENT, sources};
use crate::{
    case::Case,
    diagnose::{
        destination::{DestinationFault, nodes},
        wire,
    },
    journey::{Journey, Outcome},
    model::{Aim, Probe, Protocol, Style},
    recording::{Mode, Recording},
};

const MAX_COMPARISONS: usize = 16;
const MAX_TRACEROUTES: usize = 3;
const MAX_TTL: u8 = 12;
const DRAWS_PER_ROUND: usize = 3;
const MAX_DRAWS: usize = 16;

struct Experiment<'a> {
    base: &'a Journey<'a>,
    varied: Varied,
}

#[derive(Clone, Copy)]
enum Varied {
    /// It is sent from the node where the first ended, and so has that node's address.
    Source,
    /// The same with this TTL, for a router to answer.
    Ttl(u8),
    /// The same to another address of the machine that the first was for.
    Address(SocketAddr),
}

pub fn wanted<'a>(case: &'a Case<'a>, journeys: &'a [Journey<'a>]) -> Vec<Probe> {
    if case.setup.mode == Mode::Watch {
        return Vec::new();
    }
    let other_addresses = failed(journeys)
        .flat_map(|base| other_addresses(case, journeys, base).into_iter().map(move |to| (base, to)))
        .unique_by(|&(base, to)| (base.end().node, to.ip()))
        .take(MAX_COMPARISONS)
        .filter_map(|(base, to)| Experiment { base, varied: Varied::Address(to) }.probe());
    outside(case.recording, journeys)
        .into_iter()
        .chain(other_addresses)
        .chain(other_ports(journeys))
        .collect()
}

fn failed<'a>(journeys: &'a [Journey<'a>]) -> impl Iterator<Item = &'a Journey<'a>> {
    journeys.iter().filter(|journey| journey.has_failed() && journey.question().is_none())
}

/// For the probes that left the cluster and got no answer.
pub(super) fn outside<'a>(case: &Recording, journeys: &'a [Journey<'a>]) -> Vec<Probe> {
    let outside =
        failed(journeys).filter(|journey| journey.is_unanswered_outside() && case.mode() != Mode::Watch);
    let outside = outside.unique_by(|journey| (journey.end().node, journey.destination())).collect_vec();

    let from_node = outside.iter().filter(|base| base.nodes_own(journeys).is_none());
    let from_node = from_node.take(MAX_COMPARISONS).map(|base| Experiment { base, varied: Varied::Source });
    let silent =
        outside.iter().filter(|base| is_silent_for_its_node_too(base, journeys)).take(MAX_TRACEROUTES);
    let rising_ttl =
        silent.flat_map(|base| (1..=MAX_TTL).map(|ttl| Experiment { base, varied: Varied::Ttl(ttl) }));
    from_node.chain(rising_ttl).filter_map(|experiment| experiment.probe()).collect()
}

/// Where a masquerade draws each source port, one probe tests one draw. A network may admit only the ports that
/// Linux's own sockets use, so a path is tried until a lower one has passed, or one has passed beside a failure.
fn other_ports(journeys: &[Journey]) -> Vec<Probe> {
    const FIRST_EPHEMERAL_PORT: u16 = 32_768;
    let drawn = journeys.iter().filter(|journey| {
        journey.probe.style == Style::Syn
            && journey.probe.aim == Aim::Address
            && journey.probe.confirms.is_none()
            && journey.is_egress()
            && journey.record.from.is_some_and(|own| own.port() != journey.last_source_port())
    });
    let mut planned = Vec::new();
    for first in
        drawn.clone().unique_by(|journey| (&journey.probe.source, journey.probe.to)).take(MAX_COMPARISONS)
    {
        let tries = drawn
            .clone()
            .filter(|each| (&each.probe.source, each.probe.to) == (&first.probe.source, first.probe.to));
        let (passed, failed): (Vec<&Journey>, Vec<&Journey>) =
            tries.partition(|each| each.outcome.is_success());
        let has_low_port = passed.iter().any(|each| each.last_source_port() < FIRST_EPHEMERAL_PORT);
        let total = match (passed.len(), failed.len()) {
            (sent, 0) if !has_low_port => (sent + DRAWS_PER_ROUND).min(MAX_DRAWS),
            // Each round of failures takes seconds.
            (0, _) if first.nodes_own(journeys).is_some_and(|own| own.outcome.is_success()) => MAX_DRAWS,
            _ => 0,
        };
        // The first is planned with the target's own.
        planned.extend(std::iter::repeat_n(
            Probe { id: UNSENT, ..first.probe.clone() },
            total.saturating_sub(1),
        ));
    }
    planned
}

fn is_silent_for_its_node_too(journey: &Journey, journeys: &[Journey]) -> bool {
    journey.outcome == Outcome::Lost
        && journey.icmp().is_none()
        && journey.probe.style != Style::Datagram
        && !journey.nodes_own(journeys).is_some_and(|own| own.outcome.is_success())
}

/// Where the address that the packet was sent to may be the wrong one for its machine.
fn other_addresses<'a>(
    case: &'a Case<'a>,
    journeys: &'a [Journey<'a>],
    journey: &'a Journey<'a>,
) -> Vec<SocketAddr> {
    if let Some(DestinationFault::OnSeveralNodes { server, to, .. }) =
        nodes::shared_endpoint(case, journeys, journey)
    {
        return nodes::own_addresses(case, server, to.ip())
            .map(|address| SocketAddr::new(address, to.port()))
            .collect();
    }
    let used = journey.end().packet.outer().destination.ip();
    let receiver =
        wire::between_nodes(case, journey).filter(|loss| !loss.carries_pod_address && !loss.is_outsiders);
    let others = receiver.into_iter().flat_map(|loss| nodes::own_addresses(case, loss.receiver, used));
    // Only its arrival matters, so it goes to a port on which nothing listens.
    others.map(|address| SocketAddr::new(address, super::check::pairs::PORT)).collect()
}

impl Experiment<'_> {
    fn probe(&self) -> Option<Probe> {
        let base = self.base;
        let node = base.end().node;
        let source = if base.is_in_host_netns(&base.hops[0]) && base.hops[0].node == node {
            base.probe.source.clone()
        } else {
            sources::node(node, base.recording.host(node)?, false)
        };
        let style = if base.probe.style == Style::Connect { Style::Syn } else { base.probe.style };
        let again = Probe {
            id: UNSENT,
            source,
            to: base.destination(),
            aim: Aim::Comparison,
            style,
            replaces: None,
            confirms: None,
            ..base.probe.clone()
        };
        Some(match self.varied {
            Varied::Source => again,
            Varied::Ttl(ttl) => Probe { aim: Aim::Traceroute, style: Style::Ttl(ttl), ..again },
            Varied::Address(to) => {
                Probe { to, protocol: Protocol::Tcp, style: Style::Syn, service_port: None, ..again }
            }
        })
    }
}
