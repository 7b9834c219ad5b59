//! Holds a failing path and its nodes against those that work, and says what differs.

use std::collections::BTreeSet;

use itertools::Itertools as _;

use crate::{
    case::Case,
    journey::{HopKind, Journey, Origin},
    model::{Aim, Leg, LinkRole, MAIN_TABLE},
    words::list,
};

/// A stateless firewall may let replies through only from here up.
const FIRST_EPHEMERAL_PORT: u16 = 32_768;
const MAX_DIFFERENCES: usize = 4;
/// Nodes of different sizes differ in the first two, and loopback is on no path between nodes.
const UNCOMPARED: [&str; 3] = ["nf_conntrack_count", "nf_conntrack_max", "/lo/"];

/// In sentences.
pub fn of(case: &Case, journey: &Journey) -> Vec<String> {
    let nodes = journey.nodes_involved().into_iter().filter(|node| case.is_node(node));
    paths(case, journey).into_iter().chain(nodes.filter_map(|node| of_node(case, node)).take(2)).collect()
}

fn paths(case: &Case, failed: &Journey) -> Option<String> {
    let passed = case.journeys.iter().filter(|each| {
        each.outcome.is_success()
            && !each.is_padded()
            && !matches!(each.probe.aim, Aim::Tunnel | Aim::Traceroute)
            && each.origin() == Origin::Sent
            && (each.probe.protocol, each.destination()) == (failed.probe.protocol, failed.destination())
    });
    let likeness = |each: &&Journey| {
        let (own, other) = (&failed.probe.source, &each.probe.source);
        let is_local = each.hops.iter().map(|hop| hop.node).all_equal();
        (
            !is_local,
            own == other,
            own.host == other.host,
            own.kind == other.kind,
            each.probe.to == failed.probe.to,
        )
    };
    let working = passed.max_by_key(likeness)?;
    let end = failed.end();
    let same_place = working.leg(end.packet.leg).rfind(|hop| {
        hop.is_beside(end) && (hop.kind == HopKind::Transmit) == (end.kind == HopKind::Transmit)
    });
    let differences = same_place.into_iter().flat_map(|hop| {
        let (own, other) = (end.packet.flow.source.ip(), hop.packet.flow.source.ip());
        let source = (end.packet.leg == Leg::Request && own != other)
            .then(|| format!("its source is {other} and not {own}"));
        let devices =
            end.device.zip(hop.device).filter(|(own, other)| own != other && end.kind == HopKind::Transmit);
        let ports = [end, hop].map(|each| each.packet.flow.source.port());
        let port = (end.packet.leg == Leg::Request
            && ports[0] < FIRST_EPHEMERAL_PORT
            && ports[1] >= FIRST_EPHEMERAL_PORT)
            .then(|| format!("its source port is in Linux's usual range, and {} is not", ports[0]));
        source
            .into_iter()
            .chain(port)
            .chain(devices.map(|(own, other)| format!("it leaves by {other} and not {own}")))
    });
    let differences = Some(differences.collect_vec()).filter(|all| !all.is_empty());
    Some(format!(
        "From {} to {} it works, by way of {}{}.",
        working.probe.source.label(),
        working.probe.to,
        list(working.leg(Leg::Request).map(|hop| hop.node)),
        differences.map_or(String::new(), |all| format!(": on {} {}", end.node, list(all)))
    ))
}

/// What this node has and no other that was read.
pub fn of_node(case: &Case, node: &str) -> Option<String> {
    let own = traits(case, node)?;
    let others =
        case.recording.known_hosts().map(|(name, _)| name).filter(|&name| name != node && case.is_node(name));
    let (names, others): (Vec<&str>, Vec<_>) =
        others.filter_map(|name| Some((name, traits(case, name)?))).unzip();
    // A device that only this node has, such as a pod's, has nothing to be held against.
    let is_odd = |(subject, words): &&(String, String)| {
        others.iter().all(|other| {
            !other.iter().any(|(_, theirs)| theirs == words)
                && other.iter().any(|(theirs, _)| theirs == subject || subject.is_empty())
        })
    };
    let odd = own.iter().filter(is_odd).map(|(_, words)| words).take(MAX_DIFFERENCES).collect_vec();
    (!names.is_empty() && !odd.is_empty())
        .then(|| format!("Unlike {}, {node} has {}.", list(names), list(odd)))
}

/// Each in words, after what it is a value of, if anything.
fn traits(case: &Case, node: &str) -> Option<BTreeSet<(String, String)>> {
    let (host, network) = (case.recording.host(node)?, case.recording.host_network(node)?);
    let settings =
        network.settings.iter().filter(|(path, _)| !UNCOMPARED.iter().any(|name| path.contains(name)));
    let settings =
        settings.map(|(path, value)| (path.clone(), format!("{}={value}", path.replace('/', "."))));
    let links = host.netns.links.iter().filter(|link| link.role != LinkRole::PodPort);
    let mtus = links.map(|link| (link.name.clone(), format!("the MTU {} on {}", link.mtu, link.name)));
    let is_pods =
        |range: Option<ipnet::IpNet>| range.is_some_and(|range| host.pod_with(range.addr()).is_some());
    let rules = network.rules.iter().filter(|rule| !is_pods(rule.from) && !is_pods(rule.to));
    let rules = rules.map(|rule| format!("a routing rule with priority {}", rule.priority));
    let tables = network
        .firewall_tables
        .iter()
        .map(|table| format!("the firewall table {} {}", table.family, table.name));
    let defaults = network.routes.iter().filter(|route| route.is_default() && route.table == MAIN_TABLE);
    let present = rules.chain(tables).chain(defaults.map(|route| format!("the route `{route}`")));
    Some(settings.chain(mtus).chain(present.map(|words| (String::new(), words))).collect())
}
