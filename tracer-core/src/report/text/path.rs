//! One probe's way, hop by hop.

use itertools::Itertools as _;

use crate::{
    case::Case,
    dns::exchange::Reply,
    journey::{Hop, HopKind, Journey, Origin, Outcome, rules, timing::Lapse},
    model::{Aim, Leg, LinkRole, SocketEnd, Symptom},
    report::{
        BAD, FAINT, GOOD, PLAIN, STRONG, UNSURE, hop,
        page::{Cell, Page, PathRow, RowRole},
    },
    words::time,
};

pub fn write(page: &mut Page, case: &Case, journey: &Journey, every_hop: bool) {
    let probe = journey.probe;
    let target = match &probe.aim {
        Aim::NodePort(node) => format!("{node}:{}", probe.to.port()),
        _ => case.named(probe.to),
    };
    let size = if journey.is_padded() { format!(", {} bytes", journey.size()) } else { String::new() };
    page.gap();
    let title = match journey.hops[0].packet.leg {
        Leg::Request => format!("{} -> {target}{size}", probe.source.short_label()),
        Leg::Reply | Leg::Error => format!("{target} -> {}", probe.source.short_label()),
    };
    page.line(&[(STRONG, title)]);

    let shown = journey.hops.iter().positions(|hop| every_hop || is_telling(journey, hop)).collect_vec();
    let failing = match journey.origin() {
        Origin::Seen(Symptom::Reset) => Some(&journey.hops[0]),
        _ => Some(journey.end()).filter(|_| !journey.outcome.is_success()),
    };
    let remark = |cells| PathRow { cells, role: RowRole::Remark };
    let mut rows = Vec::new();
    for (previous, &index) in std::iter::once(None).chain(shown.iter().copied().map(Some)).zip(&shown) {
        let hop = &journey.hops[index];
        if previous.is_some_and(|previous| journey.hops[previous].packet.leg != hop.packet.leg) {
            rows.push(remark(vec![(
                FAINT,
                if hop.packet.leg == Leg::Reply { "reply" } else { "error" }.to_owned(),
            )]));
        }
        let lapse = previous.and_then(|previous| journey.lapse(previous, index));
        let role = if failing.is_some_and(|end| std::ptr::eq(end, hop)) {
            RowRole::FailingHop
        } else {
            RowRole::Hop
        };
        rows.push(PathRow { cells: row(case, journey, hop, lapse, every_hop), role });
    }
    rows.extend(conclusion(journey).map(|(style, word, detail)| {
        let place = [probe.source.host.clone(), "socket".to_owned()].map(|text| (PLAIN, text));
        remark(
            place
                .into_iter()
                .chain([(style, word.to_owned()), (PLAIN, String::new()), (PLAIN, detail)])
                .collect(),
        )
    }));
    page.path(rows);
}

/// The hops that tell the story: changes to the packet, arrivals on a node, and the end.
pub fn is_telling(journey: &Journey, hop: &Hop) -> bool {
    let end = journey.end();
    let (has_failed, first) = (!journey.outcome.is_success(), &journey.hops[0]);
    if hop.packet.leg != first.packet.leg && !(has_failed && hop.packet.leg == end.packet.leg) {
        return false;
    }
    let role = journey.link(hop).map(|link| link.role).filter(|_| journey.is_in_host_netns(hop));
    match hop.kind {
        _ if std::ptr::eq(hop, first) || (has_failed && std::ptr::eq(hop, end)) => true,
        HopKind::Send | HopKind::Translate(..) | HopKind::Encap | HopKind::Deliver => true,
        HopKind::Receive => {
            hop.packet.tunnel.is_none() && matches!(role, Some(LinkRole::Uplink | LinkRole::Tunnel))
        }
        _ => journey.enters_wireguard(hop),
    }
}

pub fn row(case: &Case, journey: &Journey, hop: &Hop, lapse: Option<Lapse>, every_hop: bool) -> Vec<Cell> {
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
    if journey.origin() != Origin::Sent && std::ptr::eq(hop, &raw const journey.hops[0]) {
        detail = format!("{} {detail}", hop.packet.flow);
    }
    let mut remarks = match lapse {
        Some(Lapse::OnOneNode(duration)) if !duration.is_zero() => vec![format!("+{}", time(duration))],
        Some(Lapse::ThereAndBack(duration)) => vec![format!("{} rtt", time(duration))],
        _ => Vec::new(),
    };
    if every_hop {
        remarks.extend(hop.seen_by.iter().map(ToString::to_string));
        match hop.kind {
            HopKind::Drop(drop_info) if rule.is_some() => detail = format!("{detail}: {drop_info}"),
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
    cells.into_iter().chain([(FAINT, remarks.join(" ")), (PLAIN, detail)]).collect()
}

/// What the client made of it, where that adds to the hops.
fn conclusion(journey: &Journey) -> Option<(anstyle::Style, &'static str, String)> {
    let icmp = journey.icmp().map(|icmp| format!("ICMP {} from {}", icmp.meaning(), icmp.from));
    match journey.socket_end()? {
        SocketEnd::Answered { .. } => {
            let reply = journey.dns_reply().filter(|reply| journey.question().is_some() || reply.is_error());
            let time = journey.round_trip().map(|time| format!("in {:.2} ms", time.as_secs_f64() * 1000.0));
            let style = if reply.is_some_and(Reply::is_error) { BAD } else { GOOD };
            Some((style, "answered", reply.map(|reply| reply.to_string()).into_iter().chain(time).join(" ")))
        }
        SocketEnd::Refused => Some((BAD, "refused", icmp.unwrap_or_default())),
        SocketEnd::Failed(error) | SocketEnd::NotSent(error) => {
            Some((BAD, "failed", [error.clone()].into_iter().chain(icmp).join(": ")))
        }
        SocketEnd::Abandoned => matches!(journey.outcome, Outcome::Lost | Outcome::Unanswered)
            .then(|| (UNSURE, "no answer", icmp.unwrap_or_default())),
    }
}
