//! firewalld rewrites its rules and may own their table, so a fix goes through it.

use ipnet::IpNet;
use itertools::Itertools as _;

use super::{DataPlane, NodeView, Problem, Remedy, linux::firewall};
use crate::{
    case::{Case, pod_ranges::actual_range},
    journey::{Journey, rules::NamedRule},
    model::{Protocol, Query, RuleHit},
    words::{list, quote},
};

const TABLE: &str = "firewalld";
/// With its iptables back end.
const DISPATCHER: &str = "INPUT_ZONES";

pub struct Firewalld;

impl DataPlane for Firewalld {
    fn name(&self) -> &'static str {
        "firewalld"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        let is_its_own = |rule: &NamedRule| {
            let is_last =
                rule.rule().zip(rule.chain()).is_some_and(|((number, _), chain)| number == chain.rules.len());
            let is_final_reject = is_last && ["INPUT", "FORWARD"].contains(&rule.hit.chain.as_str());
            (is_final_reject || zone_of(rule.hit).is_some())
                && rule.listing.is_some_and(|listing| listing.chain(DISPATCHER).is_some())
        };
        node.is_stopped_by(self) || node.rule.as_ref().is_some_and(is_its_own)
    }

    fn owns(&self, hit: &RuleHit) -> bool {
        hit.table.name == TABLE
    }

    /// A tunnel's way back meets the other nodes' firewalld, though no probe has got that far.
    fn queries<'a>(&self, node: &NodeView<'a>, _: &Journey<'a>) -> Vec<(&'a str, Query)> {
        node.peers().filter_map(|peer| Some((peer.name, Query::Tables(peer.host()?.netns.id)))).collect()
    }

    /// Its zones open ports for input, and forward only for sources that they trust.
    fn remedy(&self, case: &Case, node: &NodeView, problem: &Problem) -> Option<Remedy> {
        let Problem::FirewallDrop(journey, rule) = problem else { return None };
        if rule.hit.chain.ends_with("_deny") || rule.hit.chain.ends_with("_pre") || journey.ended_in_output()
        {
            return Some(Remedy::advice(
                "That is a rich rule or a policy, and no open port overrides it. `firewall-cmd \
                 --list-all-zones` and `--list-all-policies` show it.",
            ));
        }
        let flow = journey.end().packet.outer();
        let zone = node.hits(journey).iter().rev().find_map(zone_of);
        let (in_zone, clients) = zone.map_or((String::new(), "the default zone".to_owned()), |zone| {
            (format!("--zone={} ", quote(zone)), format!("the zone {zone}"))
        });
        let (opened, settings) = if journey.ended_in_transit() {
            let pods = actual_range(case, flow.destination.ip());
            let from_pods = case.pod_name(flow.source.ip()).map(|_| actual_range(case, flow.source.ip()));
            let source = Some(IpNet::from(flow.source.ip())).filter(|source| !pods.contains(source));
            let ranges =
                from_pods.map_or_else(|| [pods].into_iter().chain(source).collect(), |own| vec![own]);
            let settings =
                ranges.iter().map(|range| format!("--zone=trusted --add-source={range}")).collect();
            (format!("trusts all traffic from {}", list(ranges)), settings)
        } else if flow.protocol == Protocol::Ipip {
            (
                format!("opens IPIP to all of {clients}"),
                vec![format!("{in_zone}--add-protocol={}", flow.protocol.keyword())],
            )
        } else {
            let port = format!("{}/{}", flow.destination.port(), flow.protocol.keyword());
            (format!("opens {port} to all of {clients}"), vec![format!("{in_zone}--add-port={port}")])
        };
        // A reload would flush other programs' iptables rules too.
        let commands = itertools::iproduct!(settings, ["", "--permanent "]);
        let commands =
            commands.map(|(setting, lasting)| format!("firewall-cmd {lasting}{setting}")).collect_vec();
        let is_for_all = firewall::is_between_nodes(journey) || journey.ended_in_transit();
        let peers = node.peers().filter(|peer| is_for_all && peer.has_table(&[TABLE]));
        let everywhere = if is_for_all { " on every node that has it" } else { "" };
        Some(Remedy {
            elsewhere: peers.map(|peer| peer.name.to_owned()).cartesian_product(commands.clone()).collect(),
            commands,
            ..Remedy::advice(format!(
                "Let it through firewalld{everywhere}, now and after its next start. This {opened}."
            ))
        })
    }
}

/// From a chain such as `filter_IN_public_allow`.
fn zone_of(hit: &RuleHit) -> Option<&str> {
    let own = hit
        .chain
        .trim_start_matches("filter_")
        .strip_prefix("IN_")
        .filter(|own| !own.starts_with("policy_"))?;
    let suffixes = ["_pre", "_log", "_deny", "_allow", "_post"];
    Some(suffixes.into_iter().find_map(|suffix| own.strip_suffix(suffix)).unwrap_or(own))
}
