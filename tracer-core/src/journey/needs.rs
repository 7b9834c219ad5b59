//! The facts that a stage or a data plane can ask for about a failed journey. Only what it touched is read.

use super::{Ending, HopKind, Journey, redirects, rules};
use crate::{
    dns::clients::files_of,
    model::{Engine, KernelCheck, NetnsId, Query, Table, Url},
    recording::Recording,
};

/// Besides the nodes on a failing path, so that there is something to compare with.
const NODES_TO_COMPARE: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// The firewall table that holds the rule that dropped it.
    DroppingRule,
    /// Routes, neighbours and settings: where it ended, of the nodes on its way, and of a few others.
    Networks,
    /// The same of the namespace that sent the failing packet.
    SendersNetwork,
    /// The sockets of the namespace that it got to.
    Listeners,
    /// On a reduced node, the legacy table that it was last seen in. Only its text shows a drop.
    LastLegacyTable,
    /// The other engine's table of the same name as the one that dropped it.
    TwinTable,
    /// The programs on the device by which it last entered a node.
    EntryDevice,
    /// The programs and queue of the device where it ended, or that should have received it next.
    LastDevice,
    /// The rules of the pod that redirected it.
    RedirectRules,
    /// Which program changes the firewall of the node that it left.
    FirewallProgram,
    /// The forward proxies of its client and of the container runtime, if it was for an outside address.
    HttpProxies,
    /// The kernel's own look-up, where routing rules select on a mark or a device.
    Routes,
    /// The CNI's processes on the nodes of its way, and on the one that it was for.
    Daemons,
    /// The NFQUEUEs of the namespace where it ended.
    Queues,
    /// The table whose chain kprobes saw drop it.
    DroppingTable,
}

impl Need {
    /// Whether a symptom would pass for the cause without it. Without the others, a stage only finds nothing.
    pub const fn is_required(self) -> bool {
        matches!(self, Self::Networks)
    }

    /// With the host to ask.
    pub fn queries<'a>(self, journey: &Journey<'a>) -> Vec<(&'a str, Query)> {
        let end = journey.end();
        let whole_table = |netns, table: Table| (end.node, Query::Rules { netns, table, chain: None });
        let query = match self {
            Self::Networks => return networks(journey),
            Self::Routes => return journey.route_queries(),
            Self::Daemons => {
                return journey.nodes_involved().into_iter().map(|node| (node, Query::Daemons)).collect();
            }
            Self::SendersNetwork => {
                journey.failing_leg().next().map(|hop| (hop.node, Query::Network(hop.netns)))
            }
            Self::Queues => Some((end.node, Query::Queues(end.netns))),
            Self::DroppingTable => match journey.stopped_by() {
                Some(KernelCheck::Nftables(Some((table, _)))) => Some(whole_table(end.netns, table.clone())),
                _ => None,
            },
            Self::RedirectRules => {
                let Some(at) = journey.seen_redirect() else { return Vec::new() };
                let rules = redirects::queries(journey.recording, at.node, at.netns);
                return rules
                    .into_iter()
                    .chain([Query::Tables(at.netns)])
                    .map(|query| (at.node, query))
                    .collect();
            }
            Self::FirewallProgram => return firewall_program(journey.recording, end.node, end.netns),
            Self::HttpProxies => {
                let queries = http_proxies(journey).into_iter().flatten();
                return queries.map(|query| (journey.probe.source.host.as_str(), query)).collect();
            }
            Self::DroppingRule => {
                let queries = journey.drop().map(|(hop, _)| rules::queries(journey.recording, hop));
                return queries.into_iter().flatten().map(|query| (end.node, query)).collect();
            }
            Self::Listeners => {
                let last = journey.last_of_request();
                journey.arrived().then_some((last.node, Query::Listeners(last.netns)))
            }
            Self::LastLegacyTable => {
                journey.last_legacy_hit().map(|hit| whole_table(hit.netns, hit.table.clone()))
            }
            Self::TwinTable => twin_table(journey).map(|table| whole_table(end.netns, table)),
            // No device has a say in what netfilter drops.
            Self::EntryDevice | Self::LastDevice if journey.ending() == Ending::Netfilter => None,
            Self::EntryDevice => entry_device(journey),
            Self::LastDevice => last_device(journey),
        };
        query.into_iter().collect()
    }
}

impl<'a> Journey<'a> {
    /// Those on its way, and those that it was heading for.
    pub(crate) fn nodes_involved(&self) -> Vec<&'a str> {
        let end = self.end();
        let heading = [end.packet.flow.destination.ip(), end.packet.outer().destination.ip()];
        let ahead = heading.into_iter().filter_map(|to| Some(self.recording.owner(to)?.name));
        itertools::Itertools::unique(self.hops.iter().map(|hop| hop.node).chain(ahead)).collect()
    }
}

fn networks<'a>(journey: &Journey<'a>) -> Vec<(&'a str, Query)> {
    let (recording, end) = (journey.recording, journey.end());

    let others = recording.known_hosts().map(|(name, _)| name).take(NODES_TO_COMPARE);
    let nodes = journey.nodes_involved().into_iter().chain(others);
    nodes
        .filter_map(|name| Some((name, Query::Network(recording.host(name)?.netns.id))))
        .chain([(end.node, Query::Network(end.netns))])
        .collect()
}

fn entry_device<'a>(journey: &Journey<'a>) -> Option<(&'a str, Query)> {
    let hop = journey.failing_leg().rfind(|hop| hop.is_entrance() && journey.is_in_host_netns(hop))?;
    Some((hop.node, Query::Device { netns: hop.netns, name: hop.device?.to_owned() }))
}

fn last_device<'a>(journey: &Journey<'a>) -> Option<(&'a str, Query)> {
    let end = journey.end();
    if matches!(end.kind, HopKind::Drop(_) | HopKind::Receive) {
        return Some((end.node, Query::Device { netns: end.netns, name: end.device?.to_owned() }));
    }
    let (host, netns, link) = journey.next_device().filter(|(.., link)| link.xdp_program.is_some())?;
    Some((host, Query::Device { netns: netns.id, name: link.name.clone() }))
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

pub fn firewall_program<'a>(recording: &Recording, node: &'a str, netns: NetnsId) -> Vec<(&'a str, Query)> {
    let tables = recording
        .tables(node, netns)
        .iter()
        .filter(|table| table.is_named_as_iptables() && table.name == "nat");
    let chain =
        |table: &Table| Query::Rules { netns, table: table.clone(), chain: Some("POSTROUTING".to_owned()) };
    tables.map(chain).chain([Query::Tables(netns)]).map(|query| (node, query)).collect()
}

/// Of the client, and of the runtime. `None` unless a pod or container called an outside address.
pub fn http_proxies(journey: &Journey) -> Option<[Query; 2]> {
    let (recording, source, to) = (journey.recording, &journey.probe.source, journey.destination());
    let name = recording.dns.setup.as_ref().and_then(|dns| dns.names.first()).map(|name| name.name.clone());
    let is_tls = recording.steps.call.as_ref().map_or(to.port() != 80, |call| call.url.is_tls);
    let url = Url {
        is_tls,
        host: name.unwrap_or_else(|| to.ip().to_string()),
        port: to.port(),
        path: String::new(),
    };
    let files = files_of(&recording.setup.as_ref()?.subject.cluster, source);
    let is_egress =
        journey.is_egress() && !journey.is_in_host_netns(&journey.hops[0]) && journey.question().is_none();
    is_egress.then(|| [Some((source.netns, files)), None].map(|of| Query::HttpProxy { of, url: url.clone() }))
}
