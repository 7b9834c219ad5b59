//! Who reaches what: one row for each source, one column for each address.

use std::collections::HashSet;

use itertools::Itertools as _;

use crate::{
    case::Case,
    explain::Diagnosis,
    journey::{Journey, Outcome},
    model::{Aim, Goal, Protocol, Source},
    recording::Role,
    report::{
        BAD, FAINT, GOOD, PLAIN, STRONG, UNSURE,
        page::{Cell, Page},
    },
    words::list,
};

/// More addresses of one kind than this share a column.
const MAX_ALIKE_COLUMNS: usize = 3;
/// In a longer table, rows that say the same are shown as one.
const MAX_PLAIN_ROWS: usize = 8;

pub const fn role(aim: &Aim) -> &'static str {
    match aim {
        Aim::ClusterIp => "ClusterIP",
        Aim::NodePort(_) => "NodePorts",
        Aim::External => "external",
        Aim::Endpoint => "endpoint",
        Aim::Unlisted => "unlisted",
        Aim::HostPort => "hostPort",
        Aim::Kubelet(_) => "kubelet",
        Aim::Address => "address",
        Aim::WayBack | Aim::Reply(_) => "way back",
        Aim::Tunnel => "tunnel",
        Aim::Comparison => "comparison",
        Aim::Traceroute => "traceroute",
        Aim::Control => "control",
        Aim::Pair => "node pair",
        Aim::Mesh { .. } => "mesh tunnel",
    }
}

/// Those of the parts that are neither a lookup nor the client's own call.
pub fn write_behind(page: &mut Page, diagnosis: &Diagnosis) {
    let is_named = matches!(diagnosis.case().setup.subject.goal, Goal::Name { .. });
    for part in diagnosis.parts().skip(1).filter(|part| !part.case.journeys.is_empty()) {
        let service = part
            .case
            .service()
            .map(|service| format!("Service {}  ->  {}", service.full_name(), super::endpoints(service)));
        let heading = match (part.case.recording.role(), service) {
            (Some(Role::Backend(object)), Some(service)) => format!("{object}  ->  {service}"),
            (Some(Role::BehindBalancer(name)), Some(service)) => {
                format!("load balancer {name}  ->  {service}")
            }
            (Some(Role::Lead(pod)), _) => {
                format!("the call that fails for pod {pod}  ->  {}", super::title(part.case.setup))
            }
            (None, _) if !is_named && !part.is_dns_step() => {
                format!("load balancer {}", super::title(part.case.setup))
            }
            _ => continue,
        };
        page.gap();
        page.line(&[(STRONG, heading)]);
        write(page, diagnosis, &part.case);
    }
}

/// One table for each of a Service's ports and IP versions.
pub fn write(page: &mut Page, diagnosis: &Diagnosis, case: &Case) {
    let key = |journey: &Journey| {
        (journey.probe.service_port, journey.probe.service_port.is_some() && journey.probe.to.is_ipv6())
    };
    let shown = || {
        case.journeys
            .iter()
            .filter(|journey| !journey.probe.aim.is_way_back() && !journey.probe.aim.is_auxiliary())
    };
    let keys = shown().map(key).sorted().dedup().collect_vec();
    for &(port, ipv6) in &keys {
        page.gap();
        if let Some(port) = case.service().and_then(|service| service.port(port)).filter(|_| keys.len() > 1) {
            page.line(&[(STRONG, format!("  port {port}{}", if ipv6 { ", IPv6" } else { "" }))]);
        }
        page.columns(rows(
            diagnosis,
            case,
            &shown().filter(|journey| key(journey) == (port, ipv6)).collect_vec(),
        ));
    }
}

fn rows(diagnosis: &Diagnosis, case: &Case, journeys: &[&Journey]) -> Vec<Vec<Cell>> {
    let alike = journeys
        .iter()
        .filter(|each| !each.is_padded())
        .map(|each| (role(&each.probe.aim), each.probe.to, each.probe.protocol))
        .unique()
        .counts_by(|(role, ..)| role);
    let column = |journey: &Journey| {
        let (probe, role) = (journey.probe, role(&journey.probe.aim));
        let protocol =
            if probe.protocol == Protocol::Udp && probe.service_port.is_none() { "/udp" } else { "" };
        match (&probe.aim, alike.get(role).copied().unwrap_or(0)) {
            _ if journey.is_padded() => "full size".to_owned(),
            (Aim::Endpoint, count) if count > MAX_ALIKE_COLUMNS => format!("{count} endpoints"),
            (Aim::NodePort(node), ..=MAX_ALIKE_COLUMNS) => format!("{node}:{}", probe.to.port()),
            (Aim::Endpoint, 2..) if probe.service_port.is_some() => {
                case.pod_name(probe.to.ip()).map_or(probe.to.to_string(), str::to_owned)
            }
            (Aim::Address | Aim::Unlisted | Aim::External, ..=MAX_ALIKE_COLUMNS)
            | (_, 2..=MAX_ALIKE_COLUMNS) => format!("{}{protocol}", probe.to),
            _ => role.to_owned(),
        }
    };
    let order = |journey: &&&Journey| {
        (journey.is_padded(), !journey.probe.aim.is_frontend(), matches!(journey.probe.aim, Aim::Kubelet(_)))
    };
    let columns = journeys.iter().sorted_by_key(order).map(|journey| column(journey)).unique().collect_vec();
    let by_place =
        journeys.iter().copied().into_group_map_by(|journey| (&journey.probe.source, column(journey)));

    let probing: HashSet<&Source> = journeys.iter().map(|journey| &journey.probe.source).collect();
    let sources = case.setup.sources.iter().filter(|source| probing.contains(source)).collect_vec();
    let with_times = sources.len() <= MAX_PLAIN_ROWS;
    let rows = sources.into_iter().map(|source| {
        let cells = columns.iter().map(|name| {
            by_place
                .get(&(source, name.clone()))
                .map_or((FAINT, "-".to_owned()), |own| cell(diagnosis, own, with_times))
        });
        let label = super::requests::label(source);
        (label, cells.collect_vec())
    });
    let rows = rows.collect_vec();
    let distinct = rows.iter().enumerate().filter(|(index, (_, cells))| {
        with_times || !rows[..*index].iter().any(|(_, earlier)| earlier == cells)
    });
    let body = distinct.map(|(_, (label, cells))| {
        let same = rows.iter().filter(|(_, other)| other == cells).map(|(label, _)| label).collect_vec();
        let label = match same.len() {
            _ if with_times => label.clone(),
            ..=2 => list(same),
            count => format!("{label} and {} more", count - 1),
        };
        [(PLAIN, label)].into_iter().chain(cells.iter().cloned()).collect()
    });
    let head =
        ["from".to_owned()].into_iter().chain(columns.iter().cloned()).map(|name| (FAINT, name)).collect();
    [head].into_iter().chain(body).collect()
}

fn cell(diagnosis: &Diagnosis, journeys: &[&Journey], with_time: bool) -> Cell {
    if journeys[0].is_padded() {
        return padded_cell(diagnosis, journeys);
    }
    let failed = journeys.iter().filter(|journey| journey.has_failed()).collect_vec();
    let error = journeys.iter().find_map(|journey| journey.dns_reply().filter(|reply| reply.is_error()));
    if let Some(reply) = error.filter(|_| failed.is_empty()) {
        return (UNSURE, reply.to_string());
    }
    let Some(worst) = failed.iter().min_by_key(|journey| diagnosis.by_design.contains(&journey.probe.id))
    else {
        let time = journeys.iter().filter_map(|journey| journey.round_trip()).min().filter(|_| with_time);
        let time =
            time.map_or(String::new(), |time| format!(" {:.1} ms", (time.as_secs_f64() * 1000.0).max(0.1)));
        return (GOOD, format!("{}{time}", journeys[0].outcome.word()));
    };
    let share = if failed.len() < journeys.len() {
        format!("{}/{} ", failed.len(), journeys.len())
    } else {
        String::new()
    };
    match worst.outcome {
        _ if diagnosis.by_design.contains(&worst.probe.id) => (FAINT, format!("{share}by design")),
        Outcome::Lost | Outcome::NotSent | Outcome::Unanswered => {
            (UNSURE, format!("{share}{}", worst.outcome.word()))
        }
        outcome => (BAD, format!("{share}{}", outcome.word())),
    }
}

fn padded_cell(diagnosis: &Diagnosis, journeys: &[&Journey]) -> Cell {
    let is_blamed = |journey: &&Journey| {
        diagnosis.findings.iter().any(|finding| finding.probes.contains(&journey.probe.id))
    };
    if journeys.iter().any(is_blamed) {
        (BAD, "lost".to_owned())
    } else if journeys.iter().all(|journey| journey.outcome == Outcome::Ok || journey.was_told_too_big()) {
        (
            GOOD,
            if journeys.iter().all(|journey| journey.is_egress()) { "ok one way" } else { "ok" }.to_owned(),
        )
    } else {
        (FAINT, "unclear".to_owned())
    }
}
