//! The rules that let the dropped traffic through, in the syntax of the table that dropped it.

use std::net::IpAddr;

use itertools::Itertools as _;

use super::openings::{self, Clients, Opening};
use crate::{
    case::{
        Case,
        proposal::{Edits, Proposal},
    },
    dataplane::Remedy,
    journey::{Journey, rules::NamedRule},
    model::{Backend, Listing, Position, Protocol},
    words::quote,
};

pub fn remedy(case: &Case, journey: &Journey, rule: &NamedRule) -> Remedy {
    let how = match (rule.position, journey.is_egress()) {
        (Position::Policy, true) => "Let this outgoing traffic pass",
        (Position::Policy, false) => "Accept this traffic",
        (_, true) => {
            "If that rule is deliberate, it is its author's to change. If the client should get out, let its \
             outgoing traffic pass ahead of the rule"
        }
        (_, false) => {
            "If that rule is deliberate, it is its author's to change. Otherwise remove it, or accept this \
             traffic ahead of it"
        }
    };
    let advice = format!(
        "{how}, and make the same change in the tool or file that manages the firewall, so that it lasts."
    );
    let openings = match openings::of(case, journey, rule) {
        Ok(openings) => openings,
        Err(why) => return Remedy::withheld(advice, why),
    };
    let hop = journey.end();
    let commands = openings.into_iter().filter_map(|opening| {
        let run = command(rule, &opening)?;
        let proposal = Proposal::opening(Edits::Chain(rule.hit.clone()), run, opening.opens);
        Some(proposal.inside(case, hop.node, hop.netns))
    });
    Remedy { commands: commands.collect(), ..Remedy::advice(advice) }
}

fn command(rule: &NamedRule, opening: &Opening) -> Option<String> {
    let listing = rule.listing?;
    if listing.backend == Backend::Nftables {
        nft_command(rule, listing, opening)
    } else {
        Some(iptables_command(rule, listing, opening))
    }
}

/// Whether only the fact of a translation tells the NodePort's clients from those that call the pod itself.
fn needs_dnat_state(opening: &Opening) -> bool {
    opening.port.is_some_and(|(_, port)| opening.clients == Clients::Calling(None, port))
}

fn nft_command(rule: &NamedRule, listing: &Listing, opening: &Opening) -> Option<String> {
    let (table, chain) = (&rule.hit.table, &rule.hit.chain);
    let is_plain = [&table.name, chain].iter().all(|name| quote(name) == **name);
    // iptables cannot read its own table any more once nft has added a rule to it.
    let is_iptables_own = table.is_named_as_iptables()
        && ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"]
            .iter()
            .any(|name| listing.chain(name).is_some());
    if !is_plain || is_iptables_own {
        return None;
    }
    let place = format!("{} {} {chain}", quote(&table.family), table.name);
    let mut words = vec![match rule.position {
        Position::Handle(handle) => format!("nft insert rule {place} position {handle}"),
        Position::Number(_) | Position::Policy => format!("nft add rule {place}"),
    }];
    let family = |address: IpAddr| if address.is_ipv6() { "ip6" } else { "ip" };
    let [client_field, server_field, port_field] =
        if opening.replies { ["daddr", "saddr", "sport"] } else { ["saddr", "daddr", "dport"] };
    if let Clients::Ranges(ranges) = &opening.clients {
        let set = match &ranges[..] {
            [only] => only.to_string(),
            _ => format!("'{{ {} }}'", ranges.iter().join(", ")),
        };
        words.push(format!("{} {client_field} {set}", family(ranges.first()?.addr())));
    }
    words.extend(opening.server.map(|server| format!("{} {server_field} {server}", family(server.addr()))));
    words.extend(opening.port.map(|(protocol, port)| match protocol {
        Protocol::Ipip => format!("meta l4proto {}", protocol.keyword()),
        _ => format!("{} {port_field} {port}", protocol.keyword()),
    }));
    if opening.replies && openings::has_conntrack(rule) {
        words.push("ct state established,related".to_owned());
    }
    if needs_dnat_state(opening) {
        words.push("ct status dnat".to_owned());
    }
    match opening.clients {
        Clients::OriginalSource(client) => {
            words.push(format!("ct original {} saddr {client}", family(client)));
        }
        Clients::Calling(address, port) => {
            words.extend(address.map(|address| format!("ct original {} daddr {address}", family(address))));
            words.push(format!("ct original proto-dst {port}"));
        }
        Clients::Ranges(_) | Clients::Anyone => {}
    }
    Some(format!("{} accept", words.join(" ")))
}

fn iptables_command(rule: &NamedRule, listing: &Listing, opening: &Opening) -> String {
    let (table, chain) = (&rule.hit.table.name, quote(&rule.hit.chain));
    let mut words = vec![quote(&listing.program)];
    if table != "filter" {
        words.push(format!("-t {}", quote(table)));
    }
    words.push(rule.rule().map_or(format!("-A {chain}"), |(number, _)| format!("-I {chain} {number}")));
    let [client_flag, server_flag, port_flag] =
        if opening.replies { ["-d", "-s", "--sport"] } else { ["-s", "-d", "--dport"] };
    if let Clients::Ranges(ranges) = &opening.clients {
        words.push(format!("{client_flag} {}", ranges.iter().join(",")));
    }
    words.extend(opening.server.map(|server| format!("{server_flag} {server}")));
    words.extend(opening.port.map(|(protocol, port)| match protocol {
        Protocol::Ipip => format!("-p {}", protocol.keyword()),
        _ => format!("-p {} {port_flag} {port}", protocol.keyword()),
    }));
    let mut conntrack = Vec::new();
    if opening.replies && openings::has_conntrack(rule) {
        conntrack.push("--ctstate ESTABLISHED,RELATED".to_owned());
    }
    match opening.clients {
        Clients::OriginalSource(client) => conntrack.push(format!("--ctorigsrc {client}")),
        Clients::Calling(address, port) => {
            conntrack.extend(address.map(|address| format!("--ctorigdst {address}")));
            conntrack.push(format!("--ctorigdstport {port}"));
        }
        Clients::Ranges(_) | Clients::Anyone => {}
    }
    if !conntrack.is_empty() {
        words.push(format!("-m conntrack {}", conntrack.join(" ")));
    }
    // The states of one match are alternatives, so this one needs a match of its own.
    if needs_dnat_state(opening) {
        words.push("-m conntrack --ctstate DNAT".to_owned());
    }
    format!("{} -j ACCEPT", words.join(" "))
}
