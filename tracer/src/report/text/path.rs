//! One probe's way, hop by hop.

use itertools::Itertools as _;

use super::page::{Cell, Page};
use crate::{
    diagnose::Case,
    journey::{Hop, HopKind, Journey, Outcome, rules},
    model::{Aim, Leg, LinkRole, SocketEnd},
    report::{BAD, FAINT, GOOD, PLAIN, STRONG, UNSURE, hop},
};

pub fn write(page: &mut Page, case: &Case, journey: &Journey, every_hop: bool) {
    let probe = journey.probe;
    let target = match &probe.aim {
        Aim::NodePort(node) => format!("{node}:{}", probe.to.port()),
        _ => case.named(probe.to),
    };
    let size = if journey.is_padded() { format!(", {} bytes", journey.size()) } else { String::new() };
    page.gap();
    page.line(&[(STRONG, format!("{} -> {target}{size}", probe.source.short_label()))]);

    let shown = journey.hops.iter().filter(|hop| every_hop || is_telling(journey, hop)).collect_vec();
    let mut rows = Vec::new();
    for (index, hop) in shown.iter().enumerate() {
        let previous = index.checked_sub(1).map(|index| shown[index]);
        if previous.is_some_and(|previous| previous.packet.leg != hop.packet.leg) {
            rows.push(vec![(FAINT, if hop.packet.leg == Leg::Reply { "reply" } else { "error" }.to_owned())]);
        }
        rows.push(row(case, journey, hop, every_hop));
    }
    rows.extend(conclusion(journey).map(|(style, word, detail)| {
        vec![
            (PLAIN, probe.source.host.clone()),
            (PLAIN, "socket".to_owned()),
            (style, word.to_owned()),
            (PLAIN, detail),
        ]
    }));
    page.columns(&rows);
}

/// The hops that tell the story: changes to the packet, arrivals on a node, and the end.
fn is_telling(journey: &Journey, hop: &Hop) -> bool {
    let end = journey.end();
    let has_failed = !journey.outcome.is_success();
    if hop.packet.leg != Leg::Request && !(has_failed && hop.packet.leg == end.packet.leg) {
        return false;
    }
    let role = journey.link(hop).map(|link| link.role).filter(|_| journey.is_at_home(hop));
    match hop.kind {
        _ if has_failed && std::ptr::eq(hop, end) => true,
        HopKind::Send | HopKind::Translate(..) | HopKind::Encap | HopKind::Deliver => true,
        HopKind::Receive => {
            hop.packet.tunnel.is_none() && matches!(role, Some(LinkRole::Uplink | LinkRole::Tunnel))
        }
        _ => journey.enters_wireguard(hop),
    }
}

fn row(case: &Case, journey: &Journey, hop: &Hop, every_hop: bool) -> Vec<Cell> {
    let rule = rules::rule_behind(case.recording, hop);
    let pod = case.pod_at(hop.node, hop.netns);
    let place = match hop.kind {
        HopKind::Drop(_) if rule.is_some() => rule.as_ref().map(|rule| rule.hit.table.name.clone()),
        HopKind::Translate(..) => Some("nat".to_owned()),
        HopKind::Send | HopKind::Deliver => pod.is_none().then(|| "socket".to_owned()),
        _ => hop.device.map(str::to_owned),
    };
    let mut detail = hop::detail(case, journey, hop);
    if std::ptr::eq(hop, journey.end()) && journey.leaves_host(hop) && !journey.outcome.is_success() {
        detail = format!("toward {}, and was not seen again", case.named(hop.packet.outer().destination));
    }
    let mut remarks = Vec::new();
    if every_hop {
        // Only times on one node can be compared.
        let first =
            journey.hops.iter().find(|each| each.node == hop.node).map_or(hop.at_ns, |each| each.at_ns);
        remarks.push(format!("+{} us", hop.at_ns.saturating_sub(first) / 1000));
        remarks.extend(hop.seen_by.iter().map(ToString::to_string));
        match hop.kind {
            HopKind::Drop(freed) if rule.is_some() => detail = format!("{detail}: {freed}"),
            HopKind::Translate(..) => detail.extend(rule.map(|rule| format!(": {}", rule.text()))),
            _ => {}
        }
    }
    let style = if matches!(hop.kind, HopKind::Drop(_)) { BAD } else { PLAIN };
    let cells = [
        (PLAIN, hop.node.to_owned()),
        (PLAIN, pod.into_iter().chain(place).join(" ")),
        (style, hop::names(journey, hop).1.to_owned()),
    ];
    cells.into_iter().chain(every_hop.then(|| (FAINT, remarks.join(" ")))).chain([(PLAIN, detail)]).collect()
}

/// What the client made of it, where that adds to the hops.
fn conclusion(journey: &Journey) -> Option<(anstyle::Style, &'static str, String)> {
    let icmp = journey.icmp().map(|icmp| format!("ICMP {} from {}", icmp.meaning(), icmp.from));
    match journey.socket_end()? {
        SocketEnd::Answered { .. } => Some((
            GOOD,
            "answered",
            journey
                .round_trip()
                .map_or(String::new(), |time| format!("in {:.2} ms", time.as_secs_f64() * 1000.0)),
        )),
        SocketEnd::Refused => Some((BAD, "refused", icmp.unwrap_or_default())),
        SocketEnd::Failed(error) | SocketEnd::NotSent(error) => {
            Some((BAD, "failed", [error.clone()].into_iter().chain(icmp).join(": ")))
        }
        SocketEnd::Abandoned => matches!(journey.outcome, Outcome::Lost | Outcome::Unanswered)
            .then(|| (UNSURE, "no answer", icmp.unwrap_or_default())),
    }
}
