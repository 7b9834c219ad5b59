//! Commands that add a rule to a node, in the tool that its other rules are written with.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{
    Case,
    proposal::{Edits, Opens, Proposal},
};
use crate::{
    model::{Backend, Engine},
    words::quote,
};

enum Tool {
    Iptables(String),
    Nft,
}

/// `None` where the node's tables are not known, or packets may pass them by.
fn tool(case: &Case, node: &str, address: IpAddr) -> Option<Tool> {
    let (recording, family) = (case.recording, if address.is_ipv6() { "ip6" } else { "ip" });
    let netns = recording.host(node).filter(|host| host.other_data_paths().is_empty())?.netns.id;
    let tables = recording.tables(node, netns);
    let listings = tables.iter().filter(|table| table.family == family && table.name == "nat");
    let listing = listings
        .filter_map(|table| recording.listing(node, netns, table, "POSTROUTING"))
        .find(|each| each.backend != Backend::Nftables);
    match listing {
        Some(listing) => Some(Tool::Iptables(quote(&listing.program))),
        None => tables
            .iter()
            .any(|table| table.engine == Engine::Nft && !table.is_named_as_iptables())
            .then_some(Tool::Nft),
    }
}

fn nft(table: &str, address: IpAddr, chains: &[(&str, &str, String)]) -> String {
    let family = if address.is_ipv6() { "ip6" } else { "ip" };
    let chains = chains.iter().map(|(hook, kind, rule)| {
        let priority = if *kind == "nat" { "srcnat" } else { "mangle" };
        format!("chain {hook} {{ type {kind} hook {hook} priority {priority}; {family} {rule}; }};")
    });
    format!("nft 'table {family} {table} {{ {} }}'", itertools::join(chains, " "))
}

pub fn masquerade(case: &Case, node: &str, pods: IpNet, to: IpAddr) -> Option<Proposal> {
    let run = match tool(case, node, to)? {
        Tool::Iptables(program) => format!("{program} -t nat -I POSTROUTING -s {pods} -d {to} -j MASQUERADE"),
        Tool::Nft => {
            let family = if to.is_ipv6() { "ip6" } else { "ip" };
            nft(
                "egress-snat",
                to,
                &[("postrouting", "nat", format!("saddr {pods} {family} daddr {to} masquerade"))],
            )
        }
    };
    Some(Proposal::opening(Edits::Addition, run, Opens::new(format!("every port of {to}"), pods.to_string())))
}

/// In both directions, since each end sends by the size that the other announces.
pub fn clamp_mss(case: &Case, node: &str, server: IpAddr, mss: u32) -> Vec<Proposal> {
    let commands: Vec<String> = match tool(case, node, server) {
        None => Vec::new(),
        Some(Tool::Iptables(program)) => [("POSTROUTING", "-d"), ("PREROUTING", "-s")]
            .map(|(chain, side)| {
                format!(
                    "{program} -t mangle -I {chain} {side} {server} -p tcp --tcp-flags SYN,RST SYN -j \
                     TCPMSS --set-mss {mss}"
                )
            })
            .into(),
        Some(Tool::Nft) => {
            let rule = |side: &str| format!("{side} {server} tcp flags syn tcp option maxseg size set {mss}");
            vec![nft(
                "mss-clamp",
                server,
                &[("postrouting", "filter", rule("daddr")), ("prerouting", "filter", rule("saddr"))],
            )]
        }
    };
    commands.into_iter().map(|run| Proposal::addition(run).on(node)).collect()
}
