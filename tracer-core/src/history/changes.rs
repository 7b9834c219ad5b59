//! Finds what has changed between two readings, keeps a list of changes within bounds, and words them.

use std::fmt;

use itertools::{EitherOrBoth, Itertools as _};

use crate::model::{
    Actor, Area, Chain, Changed, Engine, Link, LinkChange, LinkRole, NodeChange, RoutingRule, Table, total,
};

/// Of each area in one interval, so that a route that flaps leaves room for a rule.
pub const MOST_IN_AN_AREA: usize = 64;
/// Routine changes with more time between them are told apart.
const PAUSE_MS: u64 = 30_000;
const MAX_RULE_CHARACTERS: usize = 400;

/// `changes` are in the order of their times.
pub fn add(changes: &mut Vec<NodeChange>, mut change: NodeChange, most_in_an_area: usize) {
    let area = change.what.area();
    let is_full = changes.iter().filter(|each| each.what.area() == area).count() >= most_in_an_area;
    if is_full {
        (change.what, change.by) = (Changed::Many(area), None);
    }
    let is_folded =
        area == Area::Routine || matches!(change.what, Changed::Many(_) | Changed::InTable { .. });
    let is_alike = |each: &&mut NodeChange| {
        is_folded && each.what == change.what && (is_full || each.period.is_near(change.period, PAUSE_MS))
    };
    match changes.iter_mut().rfind(is_alike) {
        Some(earlier) => {
            earlier.period = earlier.period.joined(change.period);
            earlier.times = total([earlier.times, change.times]);
            earlier.by.take_if(|by| change.by.as_ref() != Some(by));
        }
        None => changes.push(change),
    }
}

/// What has become of one chain, with the handle of each rule. A chain that does not exist is an empty one.
pub fn of_chain(table: &Table, before: &Chain, after: &Chain) -> Vec<(Changed, Option<u64>)> {
    let chain = if after.name.is_empty() { &before.name } else { &after.name };
    let only_in = |own: &Chain, other: &Chain, is_added: bool| {
        let mut others = other.rules.iter().map(|rule| &rule.text).counts();
        let unmatched = own.rules.iter().filter(|rule| match others.get_mut(&rule.text) {
            Some(left @ 1..) => {
                *left -= 1;
                false
            }
            _ => true,
        });
        let changed = unmatched.map(|rule| {
            let text = shortened(&rule.text);
            (Changed::Rule { table: table.clone(), chain: chain.clone(), text, is_added }, rule.handle)
        });
        changed.collect_vec()
    };
    let former_policy = before.policy.as_deref().unwrap_or("accept");
    let policy = after.policy.clone().filter(|policy| !policy.eq_ignore_ascii_case(former_policy));
    let policy = policy
        .map(|policy| (Changed::ChainPolicy { table: table.clone(), chain: chain.clone(), policy }, None));
    [only_in(before, after, false), only_in(after, before, true), Vec::from_iter(policy)].concat()
}

/// What has become of a node's devices and their addresses.
pub fn of_links(before: &[Link], after: &[Link]) -> Vec<Changed> {
    let by_index = |links| <[Link]>::iter(links).sorted_by_key(|link| link.index);
    let pairs = by_index(before).merge_join_by(by_index(after), |old, new| old.index.cmp(&new.index));
    pairs.flat_map(|pair| of_link(&pair)).collect()
}

fn of_link(pair: &EitherOrBoth<&Link>) -> Vec<Changed> {
    let (old, new) = pair.clone().left_and_right();
    let device = &new.or(old).expect("it has one of the two").name;
    let is_pods = old.into_iter().chain(new).all(|link| link.role == LinkRole::PodPort);
    let changes = match *pair {
        EitherOrBoth::Both(old, new) => link_changes(old, new),
        EitherOrBoth::Left(_) => vec![LinkChange::Removed],
        EitherOrBoth::Right(_) => vec![LinkChange::Added],
    };
    let changes = changes.into_iter().map(|change| match change {
        // No CNI does these to a pod's port.
        LinkChange::Down | LinkChange::LeftBridge | LinkChange::Mtu { .. } => {
            Changed::Link { device: device.clone(), change }
        }
        _ if is_pods => Changed::PodWiring,
        _ => Changed::Link { device: device.clone(), change },
    });
    let addresses =
        |link: Option<&Link>| link.filter(|_| !is_pods).map_or(Vec::new(), |link| link.addresses.clone());
    let only_in = |own, other, is_added: bool| {
        let others = addresses(other);
        let own = addresses(own).into_iter().filter(move |address| !others.contains(address));
        own.map(move |address| Changed::Address { device: device.clone(), address, is_added })
    };
    changes.chain(only_in(old, new, false)).chain(only_in(new, old, true)).collect()
}

fn link_changes(old: &Link, new: &Link) -> Vec<LinkChange> {
    let state = if old.up != new.up {
        Some(if new.up { LinkChange::Up } else { LinkChange::Down })
    } else if old.carrier != new.carrier && new.role != LinkRole::Bridge {
        // A bridge's carrier only follows its ports.
        Some(if new.carrier { LinkChange::CarrierGained } else { LinkChange::CarrierLost })
    } else {
        None
    };
    let mtu = (old.mtu != new.mtu).then_some(LinkChange::Mtu { from: old.mtu, to: new.mtu });
    let bridge = match (&old.bridge_port, &new.bridge_port) {
        (None, Some(_)) => Some(LinkChange::JoinedBridge),
        (Some(_), None) => Some(LinkChange::LeftBridge),
        _ => None,
    };
    [state, mtu, bridge].into_iter().flatten().collect()
}

/// A rule's text as a change holds it.
pub(super) fn shortened(rule: &str) -> String {
    rule.chars().take(MAX_RULE_CHARACTERS).collect()
}

impl fmt::Display for Actor {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let origin = self.started_by.as_ref().map_or(String::new(), |name| format!(", from {name}"));
        write!(out, "{} (pid {}{origin})", self.name, self.pid)
    }
}

/// As a clause, without who made it.
impl fmt::Display for Changed {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = |is_added: bool| if is_added { "added" } else { "removed" };
        match self {
            Self::Rule { table, chain, text, is_added } => {
                write!(out, "{} the rule {chain} {text} ({})", verb(*is_added), in_words(table))
            }
            Self::ChainPolicy { table, chain, policy } => {
                write!(out, "set the policy of {chain} to {policy} ({})", in_words(table))
            }
            Self::InTable { table, name } if name.is_empty() => write!(out, "changed {}", in_words(table)),
            Self::InTable { table, name } => write!(out, "changed {name} ({})", in_words(table)),
            Self::Route { route, is_added } => write!(out, "{} the route {route}", verb(*is_added)),
            Self::RoutingRule { rule, is_added } => {
                write!(out, "{} the routing rule {}", verb(*is_added), routing_rule(rule))
            }
            Self::Address { device, address, is_added } => {
                write!(out, "{} the address {address} on {device}", verb(*is_added))
            }
            Self::Link { device, change } => match change {
                LinkChange::Added => write!(out, "added the device {device}"),
                LinkChange::Removed => write!(out, "removed the device {device}"),
                LinkChange::Up => write!(out, "set {device} up"),
                LinkChange::Down => write!(out, "set {device} down"),
                LinkChange::CarrierGained => write!(out, "{device} got its carrier"),
                LinkChange::CarrierLost => write!(out, "{device} lost its carrier"),
                LinkChange::Mtu { from, to } => write!(out, "set the MTU of {device} from {from} to {to}"),
                LinkChange::JoinedBridge => write!(out, "made {device} a port of a bridge"),
                LinkChange::LeftBridge => write!(out, "took {device} out of its bridge"),
            },
            Self::Setting { name, from, to } => {
                write!(out, "set {} from {from} to {to}", name.replace('/', "."))
            }
            Self::RulesOf(writer) => write!(out, "changed the rules of {writer}"),
            Self::PodWiring => out.write_str("pods' ports or their routes changed"),
            Self::Clock { stepped_ms } => write!(out, "the clock stepped by {:+} s", stepped_ms / 1000),
            Self::Many(area) => {
                let what = match area {
                    Area::Firewall => "firewall rules",
                    Area::Routing => "routes",
                    Area::Devices => "devices and addresses",
                    Area::Settings => "settings",
                    Area::Routine => "the rules and ports of Services and pods",
                };
                write!(out, "more changes to {what} than could be kept")
            }
        }
    }
}

fn in_words(table: &Table) -> String {
    let legacy = if table.engine == Engine::Legacy { "legacy " } else { "" };
    format!("{legacy}table {} {}", table.family, table.name)
}

pub(super) fn routing_rule(rule: &RoutingRule) -> String {
    let words = [
        Some(format!("{}:", rule.priority)),
        Some(rule.from.map_or("from all".to_owned(), |from| format!("from {from}"))),
        rule.to.map(|to| format!("to {to}")),
        rule.conditional.then(|| "(and further conditions)".to_owned()),
        Some(rule.action.keyword().map_or_else(|| format!("lookup {}", rule.table), str::to_owned)),
    ];
    words.into_iter().flatten().join(" ")
}
