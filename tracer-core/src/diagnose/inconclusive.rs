//! What to say when we cannot tell: where the packet was last seen, what we could not see, and what
//! to run next.

use itertools::Itertools as _;

use super::{Case, Note, routing};
use crate::{
    journey::{HopKind, Journey, Outcome},
    model::{SocketEnd, Symptom},
    plan::facts,
    recording::AgentPods,
    words::{count, list, quote},
};

const MAX_UNCLEAR: usize = 3;
pub const CODE: &str = "inconclusive";

pub fn about(case: &Case, unexplained: &[&Journey]) -> Vec<Note> {
    let described = unexplained.iter().map(|journey| (describe(case, journey), journey)).collect_vec();
    let kinds = described.iter().map(|((why, _), _)| why).unique().take(MAX_UNCLEAR);
    let note = |why: &String| {
        let alike = described.iter().filter(|((each, _), _)| each == why).collect_vec();
        let ((_, next), example) =
            alike.iter().find(|(_, journey)| journey.dnat().is_some()).unwrap_or(&alike[0]);
        if example.probe.symptom().is_some() {
            return Note { next: next.clone(), probe: Some(example.probe.id), ..Note::new(CODE, why) };
        }
        let summary = format!("{} failed, and the cause is out of sight. {why}", count(alike.len(), "probe"));
        Note { next: next.clone(), probe: Some(example.probe.id), ..Note::new(CODE, summary) }
    };
    kinds.map(note).chain(resent(case)).collect()
}

/// Each journey comes with the change that it met.
pub fn changed(case: &Case, disturbed: &[(String, &Journey)]) -> Option<Note> {
    let (change, example) = disturbed.first()?;
    let summary = format!(
        "{} failed while {change}. Trace again, or watch the real traffic.",
        count(disturbed.len(), "probe")
    );
    Some(Note { probe: Some(example.probe.id), ..Note::new(CODE, summary).next(again(case, "").trim_end()) })
}

fn resent(case: &Case) -> Option<Note> {
    let resent =
        case.journeys.iter().filter_map(|journey| Some((journey, journey.second_draw()?))).collect_vec();
    let (example, node) = resent.first()?;
    let summary = format!(
        "{} got through only when TCP sent again, so one backend may be out of reach. The first packet from {} ended on {node}, where a reduced trace shows no drops but the firewall's.",
        count(resent.len(), "probe"),
        example.probe.source.label()
    );
    Some(Note { probe: Some(example.probe.id), ..Note::new(CODE, summary) })
}

fn describe(case: &Case, journey: &Journey) -> (String, Option<String>) {
    let (end, recording) = (journey.end(), case.recording);
    let (node, to) = (end.node, end.packet.outer().destination.ip());
    if let Some(symptom) = journey.probe.symptom() {
        return of_real_traffic(case, journey, symptom);
    }
    match journey.socket_end() {
        Some(SocketEnd::NotSent(why)) => return (format!("{node} could not send them: {why}."), None),
        None => return (format!("The trace of {node} ends before their fate is known."), None),
        Some(_) if journey.outcome == Outcome::Unanswered => {
            return (
                format!(
                    "The query got to the socket of {}, and the DNS server did not answer. Read its log.",
                    case.named(journey.destination())
                ),
                None,
            );
        }
        Some(_) if journey.is_answered_too_late() => {
            return ("An answer came, after the socket had given up.".to_owned(), Some(again(case, "-v")));
        }
        Some(_) => {}
    }
    if recording.lost_events() > 0 {
        return (
            "Events were lost, so a packet that is not seen may not be lost.".to_owned(),
            Some(again(case, "--buffer 65536")),
        );
    }
    if !facts::are_read(journey) {
        return (format!("The trace ended before the nodes were read: {}.", case.ending(journey)), None);
    }
    let heard = match (journey.icmp(), journey.socket_end()) {
        (Some(icmp), _) => format!(" {} answered with ICMP {}.", icmp.from, icmp.meaning()),
        (None, Some(SocketEnd::Refused)) => {
            " The connection was refused, by the server's host or by a firewall.".to_owned()
        }
        (None, Some(SocketEnd::Failed(error))) => format!(" The socket said: {error}."),
        _ => String::new(),
    };
    let is_unwatched = recording.hosts.get(node).is_some_and(|host| host.attachments.is_empty());
    if !(journey.leaves_host(end) || (is_unwatched && end.kind == HopKind::Send)) {
        let place = end.device.map_or(String::new(), |device| format!(" at {device}"));
        let programs = case.programs_at(end);
        let taker = if programs.is_empty() {
            String::new()
        } else {
            format!(" The TC program {} gets them first there.", list(programs))
        };
        let seen = format!("They were last seen on {node}{place}{}", case.inside(end));
        if recording.is_reduced(node) {
            return (
                format!("{seen}, where a reduced trace shows no drops but the firewall's.{taker}{heard}"),
                None,
            );
        }
        return (format!("{seen}, with no drop reported.{taker}{heard}"), Some(again(case, "-v")));
    }

    let gateway = routing::next_hop(case, end).map(|(next, _)| next).filter(|&next| next != to);
    match case.node_of(to).or_else(|| case.node_of(gateway?)) {
        Some(next) if recording.hosts.get(next).is_some_and(|host| host.blind.is_some()) => (
            format!("They left {node} toward {next}, which is a blind spot.{heard}"),
            Some(follow(case, journey, Some(next))),
        ),
        Some(next) if recording.host(next).is_none() => (
            format!("They left {node} toward {next}, which was not traced.{heard}"),
            Some(follow(case, journey, Some(next))),
        ),
        Some(next) if journey.enters_wireguard(end) && recording.saw_everything(next) => (
            format!(
                "They went into WireGuard on {node} and did not come out on {next}, though the two ends' settings agree.{heard}"
            ),
            Some("wg show".to_owned()),
        ),
        Some(next) => (
            format!("They left {node} toward {next}, which could not watch for them.{heard}"),
            Some("nettrace doctor".to_owned()),
        ),
        None => {
            let through = gateway.map_or(String::new(), |gateway| format!(" through {gateway}"));
            let next = gateway.is_none().then(|| follow(case, journey, Some(&to.to_string())));
            (format!("They left {node} toward {to}{through}, where there is no agent.{heard}"), next)
        }
    }
}

fn of_real_traffic(case: &Case, journey: &Journey, symptom: Symptom) -> (String, Option<String>) {
    let (end, server) = (journey.end(), case.named(journey.probe.to));
    let what = match symptom {
        Symptom::Reset => format!(
            "Open connections are reset in the name of {server}, from out of sight. The reset was first seen on {}.",
            journey.hops[0].node
        ),
        Symptom::LostIfLarge => format!(
            "Large packets leave {} and do not arrive, and only smaller ones do. A trace measures the largest that passes.",
            end.node
        ),
        Symptom::Unanswered => format!(
            "New connections to {server} get no SYN-ACK from it, and no drop was seen: {}.",
            case.ending(journey)
        ),
        _ if !facts::are_read(journey) => {
            format!("The watch ended before the nodes were read: {}.", case.ending(journey))
        }
        Symptom::Dropped | Symptom::Lost | Symptom::Strayed => {
            format!("The cause is out of sight: {}.", case.ending(journey))
        }
    };
    (what, Some(again(case, "-v")))
}

fn again(case: &Case, flags: &str) -> String {
    let command = &case.setup.command;
    match case.setup.reach() {
        Some(reach) => format!("{command}{reach} --nodes {} {flags}", traced(case).join(",")),
        None => format!("sudo {command} {flags}"),
    }
}

fn traced(case: &Case<'_>) -> Vec<String> {
    case.recording.hosts.keys().filter(|name| case.is_node(name)).map(|name| quote(name)).collect()
}

/// The command that adds the next node, and the one that the packet is finally for.
fn follow(case: &Case, journey: &Journey, next: Option<&str>) -> String {
    let behind = case
        .port(journey)
        .into_iter()
        .flat_map(|(_, port)| port.serving())
        .filter_map(|endpoint| endpoint.node.as_deref());
    let others =
        next.into_iter().chain(case.node_of(journey.destination().ip())).chain(behind.take(3)).map(quote);
    let nodes = traced(case).into_iter().chain(others).unique().join(",");
    // Pods are no way to a machine that is no node, or to one where they have just failed.
    let takes_pods = next
        .is_some_and(|next| case.cluster().node(next).is_some() && !case.recording.hosts.contains_key(next));
    let reach = match (&case.setup.via, case.setup.agent_pods) {
        (None, AgentPods::Allowed | AgentPods::Launched) if takes_pods => " --launch".to_owned(),
        (None, AgentPods::Standing) if takes_pods => String::new(),
        (via, _) => format!(" --via {}", quote(via.as_deref().unwrap_or("ssh {node} sudo"))),
    };
    format!("{}{reach} --nodes {nodes}", case.setup.command)
}

/// No probe failed for a reason unknown, and none shows that the target works.
pub fn nothing_proven(case: &Case, is_policy_isolated: bool) -> Note {
    let command = &case.setup.command;
    let udp_ports = super::notes::untested_udp_ports(case);
    if !case.recording.finished {
        Note::new(CODE, "The recording was cut short before the trace ended.")
    } else if is_policy_isolated {
        Note::new(CODE, "Only the pod's own node got through, which NetworkPolicies always allow. Probe from a client that they admit.")
            .next(format!("{command} --from pod/NAMESPACE/NAME"))
    } else if !case.journeys.is_empty() {
        Note::new(
            CODE,
            "No probe got through, though each failed by design. Trace from a node that runs one of the pods.",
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
