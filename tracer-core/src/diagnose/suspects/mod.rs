//! The settings and rules that may have decided a step, where the trace does not say which did.

mod rewriting;

use std::collections::BTreeMap;

use itertools::Itertools as _;

pub use self::rewriting::{ahead_of_service_rules, first_nat_chain_queries, rewriting, rewriting_queries};
use super::Key;
use crate::{
    case::{Case, devices::Device},
    journey::{Ending, Journey},
    model::{Fact, NetnsId, Qdisc, Query, StaticPort, Table},
    path::deciding_state,
    ruleset::{Action, Terms},
};

const MAX_SUSPECTS: usize = 4;
/// The kernel counts in these, or derives them from the machine's size or the device's MTU.
const NOT_CHOSEN: [&str; 10] = [
    "_count",
    "_buckets",
    "_mem",
    "_max",
    "_max_orphans",
    "_max_tw_buckets",
    "_max_syn_backlog",
    "_entries",
    "/mtu",
    "/max_size",
];

pub struct Suspect<'a> {
    pub node: &'a str,
    pub netns: NetnsId,
    pub kind: SuspectKind<'a>,
}

pub enum SuspectKind<'a> {
    /// It differs from `usual`, which all its siblings have, or else a new device would.
    Setting { path: &'a str, value: &'a str, usual: &'a str, is_default: bool },
    /// A flag of a bridge's port that holds frames back, as `bridge link set` takes it.
    PortFlag { port: &'a str, flag: &'a str },
    /// The bridge sends the frames for a pod's MAC to this port, which is not that pod's.
    StaticPort(&'a StaticPort),
    /// The device's root qdisc, which has dropped packets or holds some.
    Queue { device: &'a str, qdisc: &'a Qdisc },
    /// A rule that no trace shows. `None` stands for the chain's policy.
    Rule { table: &'a Table, chain: &'a str, text: Option<&'a str> },
}

/// Rules and queues first, then the devices' own settings, then their namespaces'.
pub fn of<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Vec<Suspect<'a>> {
    let devices = deciding_state::devices(case, journey);
    let namespaces = devices.iter().copied().unique_by(|&(node, netns, _)| (node, netns.id)).collect_vec();
    let rules = namespaces.iter().flat_map(|&device| dropping_rules(case, device));
    let flags = devices.iter().flat_map(|&device| port_flags(device));
    let queues = devices.iter().filter_map(|&device| dropping_queue(case, device));
    let scopes = [Scope::Device, Scope::Namespace];
    let for_arp = (journey.ending() == Ending::Neighbour).then_some(Scope::Arp);
    let settings = scopes.into_iter().chain(for_arp).cartesian_product(&devices);
    let settings = settings.flat_map(|(scope, &device)| odd_settings(case, device, scope));
    rules
        .chain(flags)
        .chain(misleading_port(case, journey))
        .chain(queues)
        .chain(settings)
        .unique_by(Suspect::identity)
        .take(MAX_SUSPECTS)
        .collect()
}

impl Suspect<'_> {
    pub fn identity(&self) -> Key {
        match self.kind {
            SuspectKind::Setting { path, .. } => Key::of((self.node, self.netns, path)),
            SuspectKind::PortFlag { port, flag } => Key::of((self.node, port, flag)),
            SuspectKind::StaticPort(entry) => Key::of((self.node, &entry.mac)),
            SuspectKind::Queue { device, .. } => Key::of((self.node, self.netns, device)),
            SuspectKind::Rule { table, chain, text } => Key::of((self.node, self.netns, table, chain, text)),
        }
    }

    /// Whether it is a rule that drops all ARP, and so needs no further proof.
    pub fn drops_all_arp(&self, case: &Case) -> bool {
        let SuspectKind::Rule { table, chain, text } = self.kind else { return false };
        let chain =
            case.recording.listing(self.node, self.netns, table, "").and_then(|listing| listing.chain(chain));
        let is_first = chain.is_some_and(|chain| {
            chain.policy.is_some() && chain.rules.first().map(|rule| rule.text.as_str()) == text
        });
        table.family == "arp" && is_first && matches!(text, None | Some("drop" | "counter drop"))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    Device,
    Namespace,
    /// Those that keep the device from answering ARP, against the defaults. One that was changed on every node differs from no sibling's.
    Arp,
}

fn settings<'a>(
    case: &Case<'a>,
    node: &str,
    netns: NetnsId,
    device: Option<&str>,
) -> Option<&'a BTreeMap<String, String>> {
    let query = Query::Settings { netns, device: device.map(str::to_owned) };
    if let Fact::Settings(settings) = case.recording.fact(node, &query)? { Some(settings) } else { None }
}

fn odd_settings<'a>(
    case: &'a Case<'a>,
    device @ (node, netns, link): Device<'a>,
    scope: Scope,
) -> Vec<Suspect<'a>> {
    let is_default = scope == Scope::Arp;
    let models = if is_default {
        vec![(node, netns.id, deciding_state::NEW_DEVICE)]
    } else {
        let siblings = deciding_state::siblings(case, device).into_iter();
        siblings.map(|(node, netns, link)| (node, netns.id, link.name.as_str())).collect()
    };
    let read = |node: &str, netns: NetnsId, name: &str| {
        settings(case, node, netns, (scope != Scope::Namespace).then_some(name))
    };
    let own = read(node, netns.id, &link.name).into_iter().flatten();
    own.filter(|(path, _)| !NOT_CHOSEN.iter().any(|ending| path.ends_with(ending)))
        .filter(|(path, _)| {
            scope != Scope::Arp || path.ends_with("/arp_ignore") || path.ends_with("/arp_filter")
        })
        .filter_map(|(path, value)| {
            let values = models.iter().filter_map(|&(node, netns, name)| {
                read(node, netns, name)?.get(&path.replace(&format!("/{}/", link.name), &format!("/{name}/")))
            });
            let usual = values.into_iter().all_equal_value().ok().filter(|&usual| usual != value)?;
            Some(Suspect {
                node,
                netns: netns.id,
                kind: SuspectKind::Setting { path, value, usual, is_default },
            })
        })
        .collect()
}

fn port_flags((node, netns, link): Device<'_>) -> impl Iterator<Item = Suspect<'_>> {
    let flags = link.bridge_port.iter().flat_map(|port| &port.restrictions);
    flags.map(move |flag| Suspect {
        node,
        netns: netns.id,
        kind: SuspectKind::PortFlag { port: &link.name, flag },
    })
}

fn misleading_port<'a>(case: &'a Case<'a>, journey: &Journey<'a>) -> Option<Suspect<'a>> {
    let end = journey.end();
    let host = case.recording.host(end.node)?;
    let to = end.packet.flow.destination.ip();
    let pod = host.pod_with(to)?;
    let (mac, port) = (pod.link_with(to)?.mac.as_ref()?, host.port_of(pod.id)?);
    let mut entries = case.recording.host_network(end.node)?.static_ports.iter();
    let entry = entries.find(|entry| entry.mac == *mac && entry.port != port.name)?;
    Some(Suspect { node: end.node, netns: host.netns.id, kind: SuspectKind::StaticPort(entry) })
}

fn dropping_queue<'a>(case: &'a Case<'a>, (node, netns, link): Device<'a>) -> Option<Suspect<'a>> {
    let qdisc = case
        .recording
        .qdisc(node, netns.id, &link.name)
        .filter(|qdisc| qdisc.drops > 0 || qdisc.waiting > 0)?;
    Some(Suspect { node, netns: netns.id, kind: SuspectKind::Queue { device: &link.name, qdisc } })
}

fn dropping_rules<'a>(case: &'a Case<'a>, device @ (node, netns, _): Device<'a>) -> Vec<Suspect<'a>> {
    let tables = deciding_state::tables_below_ip(case, device);
    rules_where(case, (node, netns.id), tables, |text| Terms::of(text).action() == Some(Action::Drop))
}

/// A chain's policy counts as a last rule.
fn rules_where<'a>(
    case: &Case<'a>,
    (node, netns): (&'a str, NetnsId),
    tables: impl Iterator<Item = &'a Table>,
    is_suspect: impl Fn(&str) -> bool,
) -> Vec<Suspect<'a>> {
    let mut suspects = Vec::new();
    for table in tables {
        for chain in
            case.recording.listing(node, netns, table, "").into_iter().flat_map(|listing| &listing.chains)
        {
            let rules = chain.rules.iter().map(|rule| rule.text.as_str()).filter(|text| is_suspect(text));
            let policy = chain.policy.as_deref().is_some_and(&is_suspect).then_some(None);
            let kinds = rules.map(Some).chain(policy).map(|text| SuspectKind::Rule {
                table,
                chain: &chain.name,
                text,
            });
            suspects.extend(kinds.map(|kind| Suspect { node, netns, kind }));
        }
    }
    suspects
}
