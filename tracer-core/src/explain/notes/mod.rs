//! What is worth knowing but is no fault: what is so by design, and what was not tested.

pub mod names;
mod service;
pub mod steps;
mod untested;
mod visibility;

use super::{Finding, Note, Verdict};
use crate::{
    case::Case,
    diagnose::{Cause, destination::nodes},
    model::{Flow, Goal, SourceKind},
    path::{LaterSteps, Trace, TracePart},
    policy::{Connection, Direction, Isolation},
    words::{list, quote},
};

pub use self::{
    untested::untested_udp_ports,
    visibility::{limits_of_view, visibility},
};

/// Those of the steps first, and then those of the target.
pub fn of_trace(
    trace: &Trace,
    later_steps: Option<&LaterSteps>,
    verdict: Verdict,
    findings: &[Finding],
) -> Vec<Note> {
    let is_slow = findings.iter().any(|finding| finding.cause == Cause::Slow);
    let of_part = |part: &TracePart| {
        [super::slowness::of_repeats(part, is_slow), about(&part.case, verdict, findings)].concat()
    };
    let of_names = trace.survey.iter().flat_map(|survey| names::about(survey));
    let of_later_steps = later_steps.into_iter().flat_map(steps::about);
    trace
        .steps
        .iter()
        .flat_map(of_part)
        .chain(of_names)
        .chain(of_later_steps)
        .chain(of_part(&trace.whole))
        .chain(super::past::onset(trace.whole.case.recording).filter(|_| !findings.is_empty()))
        .collect()
}

fn about(case: &Case, verdict: Verdict, findings: &[Finding]) -> Vec<Note> {
    let is_found = |cause| findings.iter().any(|finding| finding.cause == cause);
    // What holds for a whole check or watch is said once, by its digest.
    let is_part = case.recording.part.is_some();
    let mut notes = if is_part { Vec::new() } else { visibility(case) };
    // Repeats show it better.
    let is_measured = case.recording.probes.keys().any(|&id| case.recording.repeats.is_repeat(id));
    notes.extend((!is_measured).then(|| super::slowness::note(case)).flatten());
    if case.setup.mode == crate::recording::Mode::Trace {
        notes.extend(super::proxies::notes(case));
        notes.extend(untested::large_replies(case).into_iter().chain(untested::forwarded_clients(case)));
    }
    if is_part {
        return notes;
    }
    if !is_found(Cause::WrongNodeAddress) {
        notes.extend(nodes::duplicates(case).into_iter().map(|(address, nodes)| {
            let names = list(nodes.iter().map(|node| &node.name));
            Note::new(
                "wrong-node-address",
                format!(
                    "{names} all registered the address {address}, which breaks logs, exec and port-forward."
                ),
            )
            .next(format!("nettrace node {}", quote(&nodes[nodes.len() - 1].name)))
        }));
    }
    if let Some(service) = case.service() {
        notes.extend(service::pod_range(case, service).filter(|_| !is_found(Cause::CidrMismatch)));
        notes.extend(service::outdated_rules(case, service).filter(|_| !is_found(Cause::StaleServiceRules)));
        notes.extend(service::endpoints(service).into_iter().filter(|_| !is_found(Cause::NoEndpoints)));
        notes.extend(service.ports.iter().filter_map(|port| service::coverage(case, port, verdict)));
        notes.extend(service::proxy_url(service).filter(|_| {
            verdict == Verdict::Healthy
                && (service.serves_dns() || case.setup.options.is_proxy_url)
                && case.setup.subject.goal == Goal::Service
                && case.recording.part.is_none()
                && case.recording.title.is_none()
        }));
    }
    notes.extend(unenforced_policy(case));
    notes.extend(host_ports(case));
    notes.extend(untested::note(case, findings).filter(|_| case.recording.steps.no_agents.is_none()));
    notes
}

/// A probe from another node got into a pod whose NetworkPolicies do not admit it.
fn unenforced_policy(case: &Case) -> Option<Note> {
    // CNIs differ on what they let in from nodes.
    let from_pods = case.journeys.iter().filter(|journey| {
        journey.outcome.is_success() && journey.arrived() && journey.probe.source.kind == SourceKind::Pod
    });
    from_pods.into_iter().find_map(|journey| {
        let last = journey.last_of_request();
        let Flow { protocol, source, destination } = last.packet.flow;
        let client = case.cluster().pod_with(source.ip()).filter(|_| journey.hops[0].node != last.node)?;
        let connection = Connection { from: source.ip(), to: destination.ip(), protocol, port: destination.port() };
        let isolation = Isolation::of(case.cluster(), connection, Direction::Ingress).filter(|isolation| !isolation.admits())?;
        let summary = format!(
            "Traffic passes that NetworkPolicy {} forbids: pod {} reaches {}. Either nothing enforces NetworkPolicies on {}, \
             or a policy of another kind comes first.",
            list(crate::diagnose::filter::policy::policy_names(&isolation)),
            client.name,
            case.named(destination),
            last.node
        );
        Some(Note::new("policy-not-enforced", summary))
    })
}

fn host_ports(case: &Case) -> Option<Note> {
    let pods = match &case.setup.subject.goal {
        Goal::Pod { pod, .. } => vec![&**pod],
        _ => case
            .service()?
            .endpoints()
            .filter_map(|endpoint| case.cluster().pod_with(endpoint.address.ip()))
            .collect(),
    };
    let (ports, nodes): (Vec<u16>, Vec<&String>) = pods
        .iter()
        .flat_map(|pod| pod.ports.iter().filter_map(|port| Some((port.host_port?, pod.node.as_ref()?))))
        .unzip();
    let summary = format!(
        "hostPort {} exists only where the pod runs, on {}. Other nodes refuse it by design.",
        list(&ports),
        list(nodes)
    );
    (!ports.is_empty()).then(|| Note::new("host-port", summary))
}
