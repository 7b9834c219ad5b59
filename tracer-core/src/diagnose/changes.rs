//! Failures that met a change: a pod on its way out, a reload, a Service proxy a moment behind. What the
//! nodes and the API said of such a probe's path was not so when it passed, and must not be taken for the cause.

use std::collections::HashMap;

use itertools::Itertools as _;

use crate::{
    case::Case,
    dataplane::NodeView,
    journey::{Journey, rules},
    model::{LinkRole, NetnsId, Position, ProbeId, TrafficPolicy},
    recording::Mode,
    ruleset::Action,
};

/// For each probe that met one, a clause that names the change.
pub fn of(case: &Case) -> HashMap<ProbeId, String> {
    if case.setup.mode == Mode::Watch {
        return HashMap::new();
    }
    let retried = case.journeys.iter().filter_map(|second| {
        let first = case.journey(second.probe.confirms?)?;
        Some((first.manner(), between_tries(case, first, second)?))
    });
    let retried: HashMap<_, String> = retried.collect();
    let change = |journey: &Journey| {
        let change = in_the_api(case, journey)
            .or_else(|| in_proxy_rules(case, journey))
            .or_else(|| in_devices(case, journey))
            .or_else(|| retried.get(&journey.manner()).cloned())
            .or_else(|| in_the_firewall(case, journey));
        Some((journey.probe.id, change?))
    };
    case.journeys.iter().filter(|journey| journey.has_failed()).filter_map(change).collect()
}

pub fn is_replaced(case: &Case) -> bool {
    let name = case.setup.subject.full_name();
    case.recording
        .changes
        .iter()
        .any(|change| change.endpoint.is_none() && Some(&change.object) == name.as_ref())
}

fn in_the_api(case: &Case, journey: &Journey) -> Option<String> {
    let name = case.setup.subject.full_name()?;
    // Under a Local policy, one endpoint decides whether a node answers at all.
    let is_turned_away = journey.probe.aim.is_frontend()
        && journey.dnat().is_none()
        && case.service().is_some_and(|service| {
            [service.internal_policy, service.external_policy].contains(&TrafficPolicy::Local)
        });
    let mut changes = case.recording.changes.iter().filter(|change| change.object == name);
    changes.find_map(|change| match change.endpoint {
        None => Some(format!("{name} changed")),
        Some(endpoint) => (endpoint == journey.destination() || is_turned_away)
            .then(|| format!("the endpoints of {name} changed")),
    })
}

fn in_proxy_rules(case: &Case, journey: &Journey) -> Option<String> {
    let node = case.entry_node(journey).unwrap_or(&journey.probe.source.host);
    case.recording.hosts.get(node)?.has_rewritten_proxy_rules().then(|| {
        format!(
            "{} on {node} rewrote the Service's rules",
            NodeView::of(case.recording, node).service_proxy()
        )
    })
}

fn in_devices(case: &Case, journey: &Journey) -> Option<String> {
    let (recording, source) = (case.recording, &journey.probe.source);
    let server = recording.owner(journey.destination().ip()).map(|owner| (owner.name, owner.netns.id));
    let ends: Vec<(&str, NetnsId)> =
        server.into_iter().chain([(source.host.as_str(), source.netns)]).collect();
    let is_needed = |node: &str, netns: NetnsId, name: &str| {
        let Some(host) = recording.host(node) else { return false };
        let mut ports = ends.iter().filter(|(own, _)| *own == node).filter_map(|&(_, pod)| host.port_of(pod));
        netns != host.netns.id
            || journey.hops.iter().any(|hop| hop.node == node && hop.device == Some(name))
            || ports.any(|port| {
                port.name == name || port.bridge_port.as_ref().is_some_and(|port| port.bridge == name)
            })
            || host
                .netns
                .link(name)
                .is_some_and(|link| matches!(link.role, LinkRole::Uplink | LinkRole::Tunnel))
    };
    let on_path = journey.hops.iter().map(|hop| (hop.node, hop.netns)).chain(ends.iter().copied());
    let host_namespaces =
        on_path.clone().filter_map(|(node, _)| Some((node, recording.host(node)?.netns.id)));
    host_namespaces.chain(on_path).unique().find_map(|(node, netns)| {
        let name = recording
            .network(node, netns)?
            .changed_devices
            .iter()
            .find(|name| is_needed(node, netns, name))?;
        Some(format!("the device {name} on {node} came, went or changed its state"))
    })
}

fn between_tries(case: &Case, first: &Journey, second: &Journey) -> Option<String> {
    let node = first.end().node;
    let was_untranslated = first.dnat().is_none() && case.recording.saw_everything(node);
    if second.outcome.is_success() && (second.destination() == first.destination() || was_untranslated) {
        return Some(format!(
            "something changed, or the fault comes and goes: {}, and a second try got through",
            case.describe_end(first)
        ));
    }
    let rule = |journey: &Journey| {
        let hit = rules::prime_suspect(case.recording, journey.drop()?.0)?.hit;
        Some((hit.table.clone(), hit.chain.clone(), hit.position, hit.number))
    };
    let is_another_rule = second.manner() == first.manner()
        && case.recording.lost_events() == 0
        && rule(first)? != rule(second)?;
    is_another_rule.then(|| rewritten(node))
}

/// The rule that gave the verdict was gone when the table was listed.
fn in_the_firewall(case: &Case, journey: &Journey) -> Option<String> {
    let (hop, _) = journey.drop()?;
    let rule = rules::prime_suspect(case.recording, hop)
        .filter(|rule| rule.hit.verdict.is_some() && rule.listing.is_some())?;
    let is_gone = match rule.position {
        Position::Policy => rule.action().is_none(),
        _ => rule.terms().is_none_or(|terms| terms.action() == Some(Action::Accept) && !terms.has("vmap")),
    };
    is_gone.then(|| rewritten(hop.node))
}

fn rewritten(node: &str) -> String {
    format!("the firewall on {node} was rewritten")
}
