//! The answer for people: what was traced, the table, a path, the cause and the fix.

pub(super) mod dependencies;
pub mod digest;
pub mod follow;
pub(super) mod measurement;
mod names;
mod pairs;
pub(super) mod path;
pub(super) mod requests;
mod table;

use std::collections::HashSet;

use itertools::Itertools as _;

use super::{BAD, FAINT, GOOD, PLAIN, STRONG, UNSURE, page::Page};
use crate::{
    diagnose::Certainty,
    explain::{Diagnosis, Finding, Note, Tested, Verdict},
    journey::Journey,
    model::{Aim, Endpoint, Goal, Period, Probe, ProbeId, Protocol, Service, ServicePort, Style},
    path::TracePart,
    recording::{Mode, Recording, Setup},
    words::{count, instant, list},
};

pub fn answer(diagnosis: &Diagnosis, verbose: bool) -> Page {
    let case = diagnosis.case();
    let mut page = Page::default();
    heading(&mut page, case.recording, case.setup);
    tables(&mut page, diagnosis, verbose);
    let path = |page: &mut Page, probe: Option<_>| {
        probe
            .and_then(|id| diagnosis.trace.journey(id))
            .filter(|_| !verbose)
            .into_iter()
            .for_each(|(case, journey)| path::write(page, case, journey, false));
        page.gap();
    };

    for each in &diagnosis.findings {
        path(&mut page, each.probes.first().copied());
        finding(&mut page, each, affected_backends(diagnosis, each));
    }
    for doubt in &diagnosis.doubts {
        path(&mut page, doubt.probe.filter(|_| diagnosis.findings.is_empty()));
        note(&mut page, if diagnosis.findings.is_empty() { "Unclear" } else { "Also" }, doubt);
    }
    if diagnosis.verdict == Verdict::Healthy {
        path(&mut page, typical_probe(diagnosis));
        page.paragraph(GOOD.bold(), "Healthy", &why_healthy(diagnosis));
    }
    if !diagnosis.notes.is_empty() {
        page.gap();
    }
    let is_told = |note: &Note| diagnosis.verdict == Verdict::Healthy && limits_health(note);
    diagnosis.notes.iter().filter(|each| !is_told(each)).for_each(|each| note(&mut page, "Note", each));
    page
}

pub(super) fn tables(page: &mut Page, diagnosis: &Diagnosis, verbose: bool) {
    table::write(page, diagnosis, diagnosis.case());
    names::write(page, diagnosis, verbose);
    requests::write(page, diagnosis);
    table::write_behind(page, diagnosis);
    requests::write_backends(page, diagnosis);
    measurement::write(page, diagnosis.repeats(), verbose);
    for part in diagnosis.parts().filter(|_| verbose) {
        part.case.journeys.iter().for_each(|journey| path::write(page, &part.case, journey, true));
    }
}

fn passed<'d, 'a>(
    diagnosis: &'d Diagnosis<'a>,
) -> impl Iterator<Item = (&'d TracePart<'a>, &'d Journey<'a>)> {
    let journeys = diagnosis.parts().flat_map(|part| part.case.journeys.iter().map(move |each| (part, each)));
    journeys.filter(|(_, journey)| {
        journey.outcome.is_success() && !matches!(journey.probe.aim, Aim::Comparison | Aim::Traceroute)
    })
}

/// Of those that got through, the one whose path shows most.
pub(super) fn typical_probe(diagnosis: &Diagnosis) -> Option<ProbeId> {
    let slow = diagnosis.notes.iter().find_map(|note| note.probe);
    let typical =
        passed(diagnosis).filter(|(_, journey)| !journey.is_padded()).min_by_key(|(part, journey)| {
            (
                Some(journey.probe.id) != slow,
                part.is_dns_step(),
                journey.dns_reply().is_some_and(|reply| reply.records().is_empty()),
                journey.dnat().is_none(),
                journey.probe.source.host == journey.last_of_request().node,
            )
        });
    typical.map(|(_, journey)| journey.probe.id)
}

/// Whether it says that some clients fail, and so belongs in a healthy verdict's own line.
fn limits_health(note: &Note) -> bool {
    note.code == "no-local-endpoints"
}

pub(super) fn why_healthy(diagnosis: &Diagnosis) -> String {
    let case = diagnosis.case();
    let others = if diagnosis.by_design.is_empty() {
        String::new()
    } else {
        format!(", and {} stopped by design", diagnosis.by_design.len())
    };
    let dials = if case.recording.steps.dials.is_empty() { "" } else { ", as did the API server's own call" };
    let works =
        if matches!(case.setup.subject.goal, Goal::Name { port: None, .. }) { "resolves" } else { "answers" };
    let (passed, tested) =
        (count(passed(diagnosis).count(), "probe"), tested(&diagnosis.tested(), case.service()));
    let limits = diagnosis
        .notes
        .iter()
        .filter(|note| limits_health(note))
        .map(|note| format!(" {}", note.summary))
        .join("");
    format!(
        "{} {works}: {passed} got through{dials}{others}.{limits}{tested}",
        title_of(case.recording, case.setup)
    )
}

/// "1 of 5 backends", if probes got through to all the others and this finding explains none of theirs.
pub(super) fn affected_backends(diagnosis: &Diagnosis, finding: &Finding) -> Option<String> {
    let explained = finding.probes.iter().filter_map(|&id| diagnosis.trace.journey(id)).collect_vec();
    let case = explained.first()?.0;
    let serving =
        || case.service().into_iter().flat_map(|service| &service.ports).flat_map(ServicePort::serving);
    let backend = |journey: &Journey| {
        serving().find(|each| each.address.ip() == journey.destination().ip()).map(Endpoint::backend)
    };
    let affected: HashSet<String> =
        explained.iter().map(|(_, journey)| backend(journey)).collect::<Option<_>>()?;
    let working = case.journeys.iter().filter(|journey| journey.outcome.is_success()).filter_map(backend);
    let working: HashSet<String> = working.filter(|each| !affected.contains(each)).collect();
    let all = serving().map(Endpoint::backend).unique().count();
    (!working.is_empty() && affected.len() + working.len() == all)
        .then(|| format!("{} of {all} backends", affected.len()))
}

impl Endpoint {
    /// The same for each of a pod's ports and addresses.
    fn backend(&self) -> String {
        self.pod.clone().unwrap_or_else(|| self.address.ip().to_string())
    }
}

/// A sentence after a space, or nothing.
fn tested(kinds: &[Tested], service: Option<&Service>) -> String {
    let limit = if kinds.contains(&Tested::Tcp)
        && !kinds.contains(&Tested::Http)
        && !service.is_some_and(Service::serves_dns)
    {
        ", but no request to the application"
    } else {
        ""
    };
    if kinds.is_empty() {
        String::new()
    } else {
        format!(" Tested: {}{limit}.", list(kinds.iter().map(|kind| kind.words())))
    }
}

pub fn plan(recording: &Recording, setup: &Setup, probes: &[Probe]) -> Page {
    let mut page = Page::default();
    heading(&mut page, recording, setup);
    page.gap();
    let rows = probes
        .iter()
        .dedup_by_with_count(|one, other| {
            (&one.source, one.to, one.protocol) == (&other.source, other.to, other.protocol)
        })
        .map(|(times, probe)| {
            let what = match probe.style {
                Style::Syn | Style::RawSyn | Style::Padded(_) | Style::Ttl(_) => "SYN",
                Style::Connect | Style::Http => "connection",
                Style::DnsQuery => "DNS request",
                Style::Datagram | Style::Observed(_) => "datagram",
            };
            let role = match probe.aim {
                Aim::NodePort(_) => "NodePort",
                _ => table::role(&probe.aim),
            };
            [probe.source.short_label(), format!("-> {}", probe.to), role.to_owned(), count(times, what)]
                .map(|text| (PLAIN, text))
                .to_vec()
        });
    page.columns(rows.collect_vec());
    page.gap();
    let more = if matches!(setup.subject.goal, Goal::Name { .. }) {
        "where the answers lead"
    } else {
        "to cover backends and try full-size packets"
    };
    let summary = format!(
        "Nothing was attached or sent. A trace would start with these {}, and add more {more}.",
        count(probes.len(), "probe")
    );
    page.paragraph(STRONG, "Dry run", &summary);
    for (name, why) in recording.hosts.iter().filter_map(|(name, host)| Some((name, host.blind.as_ref()?))) {
        page.paragraph(FAINT, "Note", &format!("{name} is a blind spot: {why}."));
    }
    page
}

/// The URL, if one was typed.
pub fn title_of(recording: &Recording, setup: &Setup) -> String {
    recording.steps.call.as_ref().map_or_else(|| title(setup), |call| call.url.to_string())
}

pub fn title(setup: &Setup) -> String {
    match (&setup.subject.goal, &setup.subject.service) {
        (Goal::Pod { pod, .. }, _) => format!("pod {}", pod.full_name()),
        (Goal::Node(name), _) => format!("the kubelet of {name}"),
        (Goal::Address { to, protocol }, _) => {
            format!("{to}{}", if *protocol == Protocol::Udp { "/udp" } else { "" })
        }
        (Goal::Name { name, port: None }, _) => name.to_string(),
        (Goal::Name { name, port: Some((protocol, port)) }, _) => {
            format!("{name}:{port}{}", if *protocol == Protocol::Udp { "/udp" } else { "" })
        }
        (Goal::Ingress(name), _) => name.to_string(),
        (Goal::Everything, _) if let Some(workload) = &setup.workload => workload.clone(),
        (Goal::Everything, _) if setup.mode == Mode::Watch => "all drops".to_owned(),
        (Goal::Everything, _) => "the whole cluster".to_owned(),
        (Goal::Service, service) => service.as_ref().map(Service::full_name).unwrap_or_default(),
    }
}

pub(super) fn heading(page: &mut Page, recording: &Recording, setup: &Setup) {
    let subject = &setup.subject;
    let about = match (&subject.goal, &subject.service) {
        (Goal::Pod { pod, .. }, _) if pod.addresses.is_empty() => "has no address".to_owned(),
        (Goal::Pod { pod, .. }, _) => {
            format!("{} on {}", list(&pod.addresses), pod.node.as_deref().unwrap_or("no node"))
        }
        (Goal::Node(name), _) => subject
            .cluster
            .node(name)
            .and_then(|node| {
                Some(std::net::SocketAddr::new(*node.addresses.first()?, node.kubelet_port).to_string())
            })
            .unwrap_or_default(),
        (Goal::Address { .. } | Goal::Ingress(_), Some(service)) => {
            format!("Service {}  ->  {}", service.full_name(), endpoints(service))
        }
        (Goal::Service, Some(service)) if !service.missed_by.is_empty() => "does not exist".to_owned(),
        (Goal::Service, Some(service)) => {
            format!("{}  {}  ->  {}", service.kind, frontends(service), endpoints(service))
        }
        (_, None) | (Goal::Everything | Goal::Name { .. }, _) => String::new(),
    };
    page.line(&[(STRONG, title_of(recording, setup)), (PLAIN, format!("  {about}"))]);
    where_from(page, recording, setup);
}

fn where_from(page: &mut Page, recording: &Recording, setup: &Setup) {
    let subject = &setup.subject;
    let agents = recording.known_hosts().map(|(name, _)| name).collect_vec();
    let context = match &subject.cluster.context {
        Some(context) => format!("context {context}; "),
        None if crate::case::has_no_kubernetes(recording, &subject.cluster) => String::new(),
        None => "no API; ".to_owned(),
    };
    page.line(&[(
        FAINT,
        format!(
            "{context}{}",
            if agents.is_empty() {
                "no agents".to_owned()
            } else {
                format!("{} on {}", if setup.mode.observes() { "watched" } else { "traced" }, list(agents))
            }
        ),
    )]);
}

fn frontends(service: &Service) -> String {
    match (&service.ports[..], &service.cluster_ips[..]) {
        ([port], [address, ..]) => {
            let protocol = if port.protocol == Protocol::Udp { "/UDP" } else { "" };
            let node_port = port.node_port.map_or(String::new(), |port| format!(", node port {port}"));
            format!("{}{protocol}{node_port}", std::net::SocketAddr::new(*address, port.port))
        }
        (ports, addresses) => {
            addresses.iter().map(ToString::to_string).chain([format!("port {}", list(ports))]).join(", ")
        }
    }
}

pub fn endpoints(service: &Service) -> String {
    let serving = service.ports.iter().flat_map(crate::model::ServicePort::serving);
    let serving = serving.unique_by(|endpoint| endpoint.backend()).collect_vec();
    match serving[..] {
        [] => "no endpoints".to_owned(),
        [only] => {
            let address = if service.ports.len() == 1 {
                only.address.to_string()
            } else {
                only.address.ip().to_string()
            };
            only.pod
                .iter()
                .cloned()
                .chain([address])
                .chain(only.node.iter().map(|node| format!("on {node}")))
                .join(" ")
        }
        _ => count(serving.len(), "endpoint"),
    }
}

fn finding(page: &mut Page, finding: &Finding, affected: Option<String>) {
    let label = match finding.certainty {
        Certainty::Proven => "Cause",
        Certainty::Located => "Located",
    };
    page.paragraph(BAD, label, &format!("{} [{}]", finding.summary, finding.cause.code()));
    if let Some(affected) = affected {
        page.paragraph(STRONG, "Affects", &affected);
    }
    if let Some(period) = finding.period {
        page.paragraph(STRONG, "When", &period_in_words(period));
    }
    for (index, line) in finding.evidence.iter().enumerate() {
        page.paragraph(STRONG, if index == 0 { "Evidence" } else { "" }, &format!("- {line}"));
    }
    for (index, candidate) in finding.candidates.iter().enumerate() {
        page.paragraph(UNSURE, if index == 0 { "Could be" } else { "" }, &format!("- {candidate}"));
    }
    match finding.certainty {
        Certainty::Proven => page.paragraph(GOOD.bold(), "Fix", &finding.advice),
        Certainty::Located if finding.advice.is_empty() => {}
        Certainty::Located => page.paragraph(STRONG, "Hint", &finding.advice),
    }
    for (heading, commands) in finding.command_groups() {
        if let Some(heading) = heading {
            page.paragraph(PLAIN, "", &heading);
        }
        for command in commands {
            page.command(command);
        }
    }
}

pub(super) fn period_in_words(period: Period) -> String {
    let (first, last) = (instant(period.first_ms), instant(period.last_ms));
    if first == last { first } else { format!("{first} to {last}") }
}

pub(super) fn note(page: &mut Page, label: &str, note: &Note) {
    page.paragraph(if label == "Note" { FAINT } else { UNSURE }, label, &note.summary);
    if let Some(command) = &note.next {
        page.paragraph(PLAIN, "", "To find out more:");
        page.command(command);
    }
}
