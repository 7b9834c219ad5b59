//! What keeps one part's probes from settling its question.

use std::{collections::HashSet, net::SocketAddr};

use itertools::{Either, Itertools as _};

use super::{Gap, GapKind, lookups};
use crate::{
    case::{Case, rate_limits},
    diagnose::{Cause, PartConclusions},
    journey::Journey,
    model::{Aim, Pod, Source, SourceKind},
    path::{
        data_rules,
        proxies::{self, Application},
    },
    recording::Role,
};

/// `disturbed` are the failures that met a change, each with a clause that names it.
pub fn of_part<'a>(
    concluded: &PartConclusions<'a>,
    disturbed: Vec<(String, &'a Journey<'a>)>,
) -> Vec<Gap<'a>> {
    let case = &concluded.part.case;
    let mut kinds = Vec::from_iter(resent(case));
    kinds.extend(skipped_node_port(case));
    kinds.extend(hidden_by_proxies(case));
    let (changes, journeys): (Vec<String>, Vec<&Journey>) = disturbed.into_iter().unzip();
    kinds.extend(changes.into_iter().next().map(|change| GapKind::Disturbed { change, journeys }));
    if !concluded.has_fault() {
        kinds.extend(lookups::error_for_probe(case).map(GapKind::Lookup));
        let too_big = case
            .journeys
            .iter()
            .find(|each| each.is_padded() && each.was_told_too_big() && each.calls_own_address());
        kinds.extend(too_big.map(GapKind::TooBigForOwnCall));
        if kinds.is_empty() && !concluded.is_unclear() {
            kinds.extend(no_proof(concluded));
        }
    }
    kinds.into_iter().map(|kind| kind.required(case)).collect()
}

fn resent<'a>(case: &'a Case<'a>) -> Option<GapKind<'a>> {
    let journeys = case.journeys.iter().filter(|journey| journey.second_draw().is_some()).collect_vec();
    Some(GapKind::Resent { node: journeys.first()?.second_draw()?, journeys })
}

/// Only a TCP probe that stops at the handshake can be sent again past such a program.
fn skipped_node_port<'a>(case: &'a Case<'a>) -> Option<GapKind<'a>> {
    let example =
        case.journeys.iter().find(|journey| journey.outcome.is_success() && journey.skipped_node_port())?;
    (!case.setup.sources.iter().any(Source::is_outside)).then_some(GapKind::NodePortSkipped(example))
}

/// A real request that is answered settles both kinds.
fn hidden_by_proxies<'a>(case: &'a Case<'a>) -> impl Iterator<Item = GapKind<'a>> {
    let handshakes =
        || case.journeys.iter().filter(|each| each.is_handshake() && !case.recording.steps.sends_requests());
    let at_client =
        handshakes().find_map(|journey| Some(GapKind::ProxyHidesWay(journey, journey.taken_at_source()?)));
    let at_server = handshakes().find_map(|journey| {
        let (redirect, application) = proxies::application(journey)?;
        let is_doubtful = matches!(application, Application::OnLoopback | Application::Unknown);
        is_doubtful.then_some(GapKind::ProxyHidesServer(journey, redirect, application))
    });
    at_client.into_iter().chain(at_server)
}

/// `None` if a probe shows that the part's target works, or a later step is to.
fn no_proof<'a>(concluded: &PartConclusions<'a>) -> Option<GapKind<'a>> {
    let case = &concluded.part.case;
    if case.is_about_name() || case.recording.steps.no_agents.is_some() {
        return None;
    }
    if !case.recording.finished {
        return Some(GapKind::CutShort);
    }
    let is_policy_isolated =
        concluded.conclusions.iter().any(|each| each.blame.cause == Cause::NetworkPolicy);
    let repeats = concluded.part.measurement.repeats.iter().map(|each| &each.journey);
    let is_proven =
        case.journeys.iter().chain(repeats).any(|journey| proves_health(journey, is_policy_isolated))
            || (is_policy_isolated && matches!(case.recording.role(), Some(Role::Pair(_))));
    (!is_proven && !is_left_to_steps(case)).then_some(GapKind::NoProof { is_policy_isolated })
}

/// NetworkPolicies never keep a pod from its own node or from itself, so those prove nothing.
pub fn proves_health(journey: &Journey, is_policy_isolated: bool) -> bool {
    let source = &journey.probe.source;
    let last = journey.last_of_request();
    let is_always_let_in = journey.arrived()
        && source.host == last.node
        && (source.kind == SourceKind::Node || source.netns == last.netns);
    journey.outcome.is_success()
        && !journey.is_padded()
        && journey.probe.aim != Aim::Unlisted
        && !journey.probe.aim.is_auxiliary()
        && !(is_policy_isolated && (is_always_let_in || matches!(journey.probe.aim, Aim::Kubelet(_))))
}

/// Whether the steps that follow are to show that the target works, or this part only holds their experiments.
fn is_left_to_steps(case: &Case) -> bool {
    let steps = &case.recording.steps;
    if case.recording.part.is_some() {
        return case.recording.role() == Some(&Role::Http) && !steps.sends_requests();
    }
    let has_steps = steps.call.is_some()
        || steps.routing.is_some()
        || !steps.roles.is_empty()
        || !steps.untested.is_empty();
    !steps.dials.is_empty() || (case.journeys.is_empty() && has_steps)
}

/// The node that is broken is the one least likely to run an agent, or to keep one running.
pub fn blind_nodes<'a>(case: &'a Case<'a>) -> Option<Gap<'a>> {
    let has_named_clients = case.setup.sources.iter().any(|source| source.requested);
    let blind = case.recording.hosts.iter().filter(|(name, host)| host.blind.is_some() && case.is_node(name));
    let (never_started, lost): (Vec<&str>, Vec<&str>) = blind.partition_map(|(name, host)| {
        if host.attachments.is_empty() { Either::Left(name.as_str()) } else { Either::Right(name.as_str()) }
    });
    if !lost.is_empty() {
        return Some(GapKind::AgentsLost(lost).required(case));
    }
    (!never_started.is_empty() && !has_named_clients)
        .then(|| GapKind::AgentsNeverStarted(never_started).required(case))
}

/// The API lists ready pods on a node, and none of its namespaces has their addresses, so no probe started in a pod
/// there. Where no node's pods are seen, or the user has named the clients, that says nothing of this node.
pub fn unseen_clients<'a>(case: &'a Case<'a>) -> Option<GapKind<'a>> {
    let service = case.service()?;
    let sources = &case.setup.sources;
    let pods = sources.iter().filter(|source| source.kind == SourceKind::Pod).collect_vec();
    if pods.is_empty() || sources.iter().any(|source| source.requested) {
        return None;
    }
    let servers =
        service.endpoints().filter_map(|each| case.recording.owner(each.address.ip())).collect_vec();
    let clients = pods.iter().filter(|pod| !servers.iter().any(|server| server.is(&pod.host, pod.netns)));
    let tested: HashSet<&String> = clients.map(|pod| &pod.host).collect();
    let mut elsewhere =
        case.cluster().pods.iter().filter(|pod| pod.node.as_ref().is_some_and(|node| !tested.contains(node)));
    elsewhere.find(|pod| is_missing_from_its_node(case, pod)).map(GapKind::UnseenClient)
}

fn is_missing_from_its_node(case: &Case, pod: &Pod) -> bool {
    let node = pod.node.as_deref().filter(|node| case.recording.is_live(node));
    let Some(host) = node.and_then(|node| case.recording.host(node)) else { return false };
    let is_running = !pod.host_network && pod.unready.is_none() && !pod.addresses.is_empty();
    is_running && pod.addresses.iter().all(|&address| host.pod_with(address).is_none())
}

/// Too few probes fitted under a firewall's limit to reach every endpoint.
pub fn held_back<'a>(case: &'a Case<'a>) -> Option<GapKind<'a>> {
    let (node, limit) = rate_limits::reached(case.recording)?;
    let is_reached = |to: SocketAddr| {
        case.journeys.iter().any(|each| each.outcome.is_success() && each.destination() == to)
    };
    let probed = case.journeys.iter().filter_map(|journey| case.port(journey));
    let endpoint =
        probed.flat_map(|(_, port)| port.serving()).map(|each| each.address).find(|&to| !is_reached(to))?;
    Some(GapKind::HeldBack { endpoint, node, limit })
}

/// A rule on the way may stop what follows a handshake that passed.
pub fn untested_data<'a>(case: &'a Case<'a>) -> Option<Gap<'a>> {
    let ahead = case
        .journeys
        .iter()
        .flat_map(|journey| data_rules::ahead_of(journey).map(move |(hop, rule)| (journey, hop, rule)));
    let (journey, hop, rule) = ahead.min_by_key(|(.., rule)| !data_rules::is_aimed_at_the_call(rule))?;
    Some(Gap {
        case,
        kind: GapKind::DataUntested(journey, hop, rule),
        is_required: data_rules::is_aimed_at_the_call(rule),
    })
}
