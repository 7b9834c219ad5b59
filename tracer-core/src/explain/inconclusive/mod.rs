//! What to say when we cannot tell: where the packet was last seen, what we could not see, and what
//! to run next.

mod commands;
mod reason;
mod stand_ins;
mod wording;

use std::{collections::HashSet, net::SocketAddr};

use itertools::{Either, Itertools as _};

use self::reason::Reason;
use super::{Note, notes, proxies};
use crate::{
    case::Case,
    diagnose::{Cause, Key, PartConclusions, proves_health},
    journey::{Journey, Origin},
    model::{Goal, ProbeId},
    path::{Trace, TracePart},
    recording::{Mode, Role},
    words::{count, list, quote},
};

pub use self::commands::{again, follow};

const MAX_UNCLEAR: usize = 3;
pub const CODE: &str = "inconclusive";

/// The failures that have no cause for one and the same reason.
pub struct Unexplained {
    pub key: Key,
    pub note: Note,
    pub suggests_launch: bool,
}

pub fn about(case: &Case, unexplained: &[&Journey]) -> Vec<Unexplained> {
    let reasons = unexplained.iter().map(|&journey| (Reason::of(case, journey), journey)).collect_vec();
    let group = |reason: &Reason| {
        let alike =
            reasons.iter().filter(|(each, _)| each == reason).map(|&(_, journey)| journey).collect_vec();
        let example = *alike.iter().find(|journey| journey.dnat().is_some()).unwrap_or(&alike[0]);
        let why = wording::why(case, example, reason);
        let summary = match example.origin() {
            Origin::Sent => {
                format!("{} failed, and nettrace could not see why. {why}", count(alike.len(), "probe"))
            }
            Origin::Seen(_) => why,
        };
        let summary = [summary].into_iter().chain(super::comparison::of(case, example)).join(" ");
        let next = Some(commands::next(case, example, reason));
        Unexplained {
            key: Key::of(reason),
            note: Note { next, probe: Some(example.probe.id), ..Note::new(CODE, summary) },
            suggests_launch: commands::suggests_launch(case, reason),
        }
    };
    reasons.iter().map(|(reason, _)| reason).unique().take(MAX_UNCLEAR).map(group).collect()
}

/// What keeps one part's probes from settling its question, besides those that failed for no known reason.
pub fn of_probes(concluded: &PartConclusions) -> Vec<Note> {
    let case = &concluded.part.case;
    let mut doubts = Vec::from_iter(resent(case));
    doubts.extend(skipped_node_ports(case));
    doubts.extend(proxies::doubts(case));
    doubts.extend(changed(case, &concluded.disturbed));
    doubts.extend(notes::names::error_for_probe(case).filter(|_| !concluded.has_fault()));
    doubts
}

/// For a part in which nothing is wrong: `None` if a probe shows that its target works, or a later step is to.
pub fn no_probe_proves_health(concluded: &PartConclusions) -> Option<Note> {
    let TracePart { case, measurement } = concluded.part;
    let is_policy_isolated =
        concluded.conclusions.iter().any(|each| each.blame.cause == Cause::NetworkPolicy);
    let repeats = measurement.repeats.iter().map(|each| &each.journey);
    let is_proven =
        case.journeys.iter().chain(repeats).any(|journey| proves_health(journey, is_policy_isolated))
            || (is_policy_isolated && matches!(case.recording.role(), Some(Role::Pair(_))));
    let is_settled =
        case.is_about_name() || ((is_proven || is_left_to_steps(case)) && case.recording.finished);
    (!is_settled).then(|| nothing_proven(case, is_policy_isolated))
}

/// Whether the steps that follow are to show that the target works.
fn is_left_to_steps(case: &Case) -> bool {
    let steps = &case.recording.steps;
    let has_steps = steps.call.is_some()
        || steps.routing.is_some()
        || !steps.roles.is_empty()
        || !steps.untested.is_empty();
    case.recording.part.is_none() && (!steps.dials.is_empty() || (case.journeys.is_empty() && has_steps))
}

/// For a trace in which nothing is wrong or unclear: the first part of the client's way that was not shown to work.
pub fn health_unproven(trace: &Trace, by_design: &HashSet<ProbeId>) -> Option<Note> {
    let whole = &trace.whole.case;
    let of_steps = trace.later_steps(false).and_then(|steps| {
        let has_port = matches!(whole.setup.subject.goal, Goal::Name { port: Some(_), .. });
        let has_no_address = has_port && trace.steps.iter().all(TracePart::is_dns_step);
        (!whole.recording.finished)
            .then(|| nothing_proven(whole, false))
            .or_else(|| notes::names::unproven(&trace.dns_step()?, by_design))
            .or_else(|| {
                has_no_address
                    .then(|| Note::new(CODE, "The name resolves to no address that a client can call."))
            })
            .or_else(|| notes::steps::untested(&steps))
    });
    if whole.setup.mode == Mode::Watch {
        return of_steps;
    }
    of_steps
        .or_else(|| blind_nodes(whole))
        .or_else(|| trace.parts().find_map(|part| despite_success(&part.case)))
}

/// Each journey comes with the change that it met.
fn changed(case: &Case, disturbed: &[(String, &Journey)]) -> Option<Note> {
    let (change, example) = disturbed.first()?;
    let summary = format!(
        "{} failed while {change}. Run it again, or watch the real traffic.",
        count(disturbed.len(), "probe")
    );
    Some(Note { probe: Some(example.probe.id), ..Note::new(CODE, summary).next(again(case, "").trim_end()) })
}

fn resent(case: &Case) -> Option<Note> {
    let resent =
        case.journeys.iter().filter_map(|journey| Some((journey, journey.second_draw()?))).collect_vec();
    let (example, node) = resent.first()?;
    let summary = format!(
        "{} got through only when TCP sent again, so one backend may be out of reach. The first packet from \
         {} ended on {node}, where nettrace cannot read kernel memory and so sees only the firewall's drops.",
        count(resent.len(), "probe"),
        example.probe.source.label()
    );
    Some(Note { probe: Some(example.probe.id), ..Note::new(CODE, summary) })
}

/// Only a TCP probe that stops at the handshake can be sent again past such a program.
fn skipped_node_ports(case: &Case) -> Option<Note> {
    let example =
        case.journeys.iter().find(|journey| journey.outcome.is_success() && journey.skipped_node_port())?;
    let summary = format!(
        "A socket load balancer on {} sent the probe for {} straight to a pod, so that NodePort was not \
         tested.",
        example.probe.source.host, example.probe.to
    );
    let next = format!("{} --from here", case.setup.command);
    let note = Note { probe: Some(example.probe.id), ..Note::new(CODE, summary).next(next) };
    Some(note).filter(|_| !case.setup.sources.iter().any(crate::model::Source::is_outside))
}

/// Why a trace in which nothing failed is not healthy.
fn despite_success(case: &Case) -> Option<Note> {
    held_back(case)
        .or_else(|| stand_ins::shadowed_server(case))
        .or_else(|| stand_ins::misplaced_node(case))
        .or_else(|| stand_ins::nested_network(case))
}

/// The node that is broken is the one least likely to run an agent, or to keep one running.
pub fn blind_nodes(case: &Case) -> Option<Note> {
    let has_named_clients = case.setup.sources.iter().any(|source| source.requested);
    let blind = case.recording.hosts.iter().filter(|(name, host)| host.blind.is_some() && case.is_node(name));
    let (never_started, lost): (Vec<&String>, Vec<&String>) = blind.partition_map(|(name, host)| {
        if host.attachments.is_empty() { Either::Left(name) } else { Either::Right(name) }
    });
    let (node, summary) = match (lost.first(), never_started.first()) {
        (Some(node), _) => (
            node,
            format!(
                "{} stopped answering during the trace, so its own probes have no result. It may be cut off.",
                list(&lost)
            ),
        ),
        (None, Some(node)) if !has_named_clients => (
            node,
            format!(
                "No probe failed, and the clients on {} were not tested, since no agent started there.",
                list(&never_started)
            ),
        ),
        _ => return None,
    };
    Some(Note::new(CODE, summary).next(format!("{} describe node {}", case.setup.kubectl, quote(node))))
}

/// Too few probes fitted under a firewall's limit to reach every endpoint.
fn held_back(case: &Case) -> Option<Note> {
    let (node, limit) = crate::case::rate_limits::reached(case.recording)?;
    let is_reached = |to: SocketAddr| {
        case.journeys.iter().any(|each| each.outcome.is_success() && each.destination() == to)
    };
    let probed = case.journeys.iter().filter_map(|journey| case.port(journey));
    let untested =
        probed.flat_map(|(_, port)| port.serving()).map(|each| each.address).find(|&to| !is_reached(to))?;
    let summary = format!(
        "No probe went to {}, because more probes would use up a rate limit of the firewall on {node} ({}).",
        case.named(untested),
        limit.rule
    );
    Some(Note::new(CODE, summary).next(commands::watch(case, untested)))
}

/// No probe failed for a reason unknown, and none shows that the target works.
fn nothing_proven(case: &Case, is_policy_isolated: bool) -> Note {
    let command = &case.setup.command;
    let udp_ports = super::notes::untested_udp_ports(case);
    if !case.recording.finished {
        Note::new(CODE, "The recording was cut short before the trace ended.")
    } else if is_policy_isolated {
        Note::new(
            CODE,
            "Only the pod's own node got through, which NetworkPolicies always allow. Probe from a client \
             that they admit.",
        )
        .next(format!("{command} --from pod/NAMESPACE/NAME"))
    } else if !case.journeys.is_empty() {
        Note::new(
            CODE,
            "No probe got through, but each was stopped by a policy that is meant to stop it. Trace from a \
             node that runs one of the pods.",
        )
    } else if !udp_ports.is_empty() {
        Note::new(
            CODE,
            format!("Nothing was sent: UDP port {} gets a datagram only if you allow it.", list(udp_ports)),
        )
        .next(again(case, "--udp"))
    } else {
        Note::new(CODE, "Nothing was sent: the target has no address that these sources are meant to reach.")
    }
}
