//! The facts that would explain the journeys so far. Only what the packets touched is read.

use crate::{
    journey::{HopKind, Journey, rules},
    model::{Engine, Query, Table},
    recording::{Mode, Recording},
};

/// Besides the nodes on a failing path, so that there is something to compare with.
const NODES_TO_COMPARE: usize = 4;
/// Naming a translation's rule runs a program on the node, so past this many probes only failed ones get it.
const NAMED_IN_FULL: usize = 256;
const NAMED_ON_MANY_NODES: usize = 32;

pub fn wanted<'a>(recording: &'a Recording, journeys: &[Journey<'a>]) -> Vec<(&'a str, Query)> {
    let mut wanted = Vec::new();
    let named = if super::is_large(recording) { NAMED_ON_MANY_NODES } else { NAMED_IN_FULL };
    for (index, journey) in journeys.iter().filter(|journey| !journey.is_padded()).enumerate() {
        let is_shown = recording.mode() == Mode::Trace && (index < named || journey.has_failed());
        for hop in journey.hops.iter().filter(|hop| is_shown || matches!(hop.kind, HopKind::Drop(_))) {
            wanted.extend(rules::queries(recording, hop).into_iter().map(|query| (hop.node, query)));
        }
        if journey.has_failed() {
            about_failure(journey, &mut wanted);
        }
    }
    wanted
}

/// Whether the nodes' state that bears on a failure has been read. Without it, a symptom would pass for the cause.
pub fn are_read(journey: &Journey) -> bool {
    let (recording, mut wanted) = (journey.recording, Vec::new());
    about_failure(journey, &mut wanted);
    let mut needed =
        wanted.iter().filter(|(host, query)| matches!(query, Query::Network(_)) && recording.is_live(host));
    needed.all(|(host, query)| recording.fact(host, query).is_some())
}

fn about_failure<'a>(journey: &Journey<'a>, wanted: &mut Vec<(&'a str, Query)>) {
    let (recording, end) = (journey.recording, journey.end());
    let heading = [end.packet.flow.destination.ip(), end.packet.outer().destination.ip()];
    let on_path = journey
        .hops
        .iter()
        .map(|hop| hop.node)
        .chain(heading.into_iter().filter_map(|to| Some(recording.owner(to)?.name)));
    for name in on_path.chain(recording.known_hosts().map(|(name, _)| name).take(NODES_TO_COMPARE)) {
        wanted.extend(recording.host(name).map(|host| (name, Query::Network(host.host_netns().id))));
    }
    wanted.push((end.node, Query::Network(end.netns)));

    if journey.arrived() {
        let last = journey.last_of_request();
        wanted.push((last.node, Query::Listeners(last.netns)));
    }
    wanted.extend(
        journey
            .last_legacy_hit()
            .map(|hit| (end.node, Query::Rules { netns: hit.netns, table: hit.table.clone(), chain: None })),
    );
    if !journey.dropped_by_netfilter() {
        // A TC program there may have sent it astray.
        let entrance =
            journey.failing_leg().rfind(|hop| hop.kind == HopKind::Receive && journey.is_in_host_netns(hop));
        wanted.extend(entrance.and_then(|hop| {
            Some((hop.node, Query::Device { netns: hop.netns, name: hop.device?.to_owned() }))
        }));
    }
    if journey.dropped_by_netfilter() {
        wanted.extend(
            twin_table(journey)
                .map(|table| (end.node, Query::Rules { netns: end.netns, table, chain: None })),
        );
    } else if matches!(end.kind, HopKind::Drop(_) | HopKind::Receive) {
        wanted.extend(
            end.device.map(|name| (end.node, Query::Device { netns: end.netns, name: name.to_owned() })),
        );
    } else if let Some((host, netns, link)) =
        journey.next_device().filter(|(.., link)| link.xdp_program.is_some())
    {
        wanted.push((host, Query::Device { netns: netns.id, name: link.name.clone() }));
    }
}

/// The other engine's table of the same name as the one that dropped the packet, if both are loaded.
pub fn twin_table(journey: &Journey) -> Option<Table> {
    let end = journey.end();
    let table = &rules::rule_behind(journey.recording, end)?.hit.table;
    let twin = Table {
        engine: if table.engine == Engine::Nft { Engine::Legacy } else { Engine::Nft },
        ..table.clone()
    };
    journey.recording.network(end.node, end.netns)?.firewall_tables.contains(&twin).then_some(twin)
}
