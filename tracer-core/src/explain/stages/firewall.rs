//! Drops by a firewall's rule or policy.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools as _;

use crate::{
    case::{Case, pod_ranges, routing::pod_network_node},
    dataplane::{NodeView, Problem},
    diagnose::filter::{firewall::Unnamed, later_packets::OneWay},
    explain::Words,
    journey::{Hop, HopKind, Journey, needs::twin_table, netfilter_hook, rules::NamedRule},
    model::{Backend, KernelCheck, Leg, Listing, Position, Table},
    ruleset::{Action, Terms},
    words::{list, quote},
};

const MAX_SUSPECTS: usize = 5;

pub fn named_rule(case: &Case, journey: &Journey, rule: &NamedRule) -> Words {
    let hop = journey.end();
    let traffic = case.traffic_at(hop);
    let place = case.inside(hop);
    let chain = &rule.hit.chain;
    let engine = format!("{}, table {}", rule.backend(), rule.table());
    let what = match (rule.position, rule.action()) {
        (Position::Policy, _) => {
            format!(
                "the firewall{place} drops {traffic}. No rule in chain {chain} accepts them, and it has {} ({engine}).",
                rule.text()
            )
        }
        (_, Some(Action::Reject)) => format!(
            "a firewall rule{place} in chain {chain} rejects {traffic} ({engine}). The client's error, such as \"no route \
             to host\" or \"connection refused\", comes from that rule: this is not a routing fault."
        ),
        _ => format!("a firewall rule{place} in chain {chain} drops {traffic} ({engine})."),
    };
    let mut sentences = vec![what];
    let mut remedy = NodeView::at_end_of(journey).remedy(case, &Problem::FirewallDrop(journey, rule));
    if let Some((pod, accepted)) = uncovered_pod(case, hop, rule) {
        sentences.push(format!(
            "The rules that accept by address cover {}, and the pod is {pod}.",
            list(&accepted)
        ));
        if let Some(range) = cluster_range(case, hop.node, pod, &accepted) {
            remedy.advice = format!(
                "The cluster's pod range is {range}, but the CNI hands out {}. Move the CNI's pool into the cluster's \
                 range and recreate the pods. Until then, use this workaround. {}",
                pod_ranges::actual_range(case, pod),
                remedy.advice
            );
        }
    }
    sentences.extend(two_engines(case, journey, rule));
    Words::on(hop.node, sentences.join(" ")).evidence([rule.to_string()]).remedy(case, remedy)
}

/// A hint, if the other engine too has rules in a table of this name. Each tool shows only its own.
fn two_engines(case: &Case, journey: &Journey, rule: &NamedRule) -> Option<String> {
    let twin = case.recording.listing(journey.end().node, rule.hit.netns, &twin_table(journey)?, "")?;
    twin.chains.iter().any(|chain| !chain.rules.is_empty()).then(|| {
        format!(
            "Rules are loaded in both {} and {}. The kernel runs both, so what one accepts the other can still drop.",
            rule.backend(),
            twin.backend
        )
    })
}

/// The packet's pod and the ranges that the rule's chain accepts, if a catch-all dropped it and none of those holds the pod.
fn uncovered_pod(case: &Case, hop: &Hop, rule: &NamedRule) -> Option<(IpAddr, Vec<IpNet>)> {
    let ends = [hop.packet.flow.destination.ip(), hop.packet.flow.source.ip()];
    let pod =
        ends.into_iter().find(|&end| hop.packet.tunnel.is_none() && pod_network_node(case, end).is_some())?;
    let accepted = rules_below(rule.listing?, &rule.hit.chain)
        .into_iter()
        .map(|(_, text)| Terms::of(text))
        .filter(|terms| terms.action() == Some(Action::Accept))
        .flat_map(|terms| terms.ranges().collect_vec())
        .filter(|range| {
            range.prefix_len() < range.max_prefix_len() && range.addr().is_ipv6() == pod.is_ipv6()
        })
        .unique()
        .collect_vec();
    let is_catch_all = rule.terms().is_none_or(|terms| terms.ranges().next().is_none());
    (is_catch_all && !accepted.is_empty() && !accepted.iter().any(|range| range.contains(&pod)))
        .then_some((pod, accepted))
}

/// The range that the cluster was told its pods are in, by its Service proxy or by the Node objects.
fn cluster_range(case: &Case, node: &str, pod: IpAddr, accepted: &[IpNet]) -> Option<IpNet> {
    let slices = || case.cluster().nodes.iter().flat_map(|node| &node.pod_ranges);
    let by_nodes = || {
        accepted.iter().copied().find(|range| {
            slices().any(|slice| range.contains(slice)) && !slices().any(|slice| slice.contains(&pod))
        })
    };
    pod_ranges::range_missing(case, node, pod).or_else(by_nodes)
}

/// The rules of a chain and of those that it leads to, each after its chain's name.
fn rules_below<'a>(listing: &'a Listing, start: &str) -> Vec<(&'a str, &'a str)> {
    let mut chains = Vec::from_iter(listing.chain(start));
    let mut rules = Vec::new();
    let mut next = 0;
    while let Some(&chain) = chains.get(next) {
        for rule in &chain.rules {
            rules.push((chain.name.as_str(), rule.text.as_str()));
            for called in Terms::of(&rule.text).jumps().filter_map(|name| listing.chain(name)) {
                if chains.iter().all(|known| known.name != called.name) {
                    chains.push(called);
                }
            }
        }
        next += 1;
    }
    rules
}

pub fn only_through_node_ports(journey: &Journey, rule: &NamedRule) -> Words {
    let summary = format!(
        "{} gets through by the ClusterIP. Through other nodes' NodePorts it is masqueraded, and {} drops that ({rule}). \
         Outside clients of those NodePorts are dropped too.",
        journey.probe.source.label(),
        journey.end().node
    );
    Words::note("firewall", summary)
}

pub fn invalid_packet(node: &str, rule: &NamedRule) -> Words {
    let summary = format!(
        "{node} drops packets that conntrack cannot fit into a connection ({rule}). A few are usual, and \
         TCP sends them again."
    );
    Words::note("invalid-packets", summary)
}

pub fn by_size(case: &Case, journey: &Journey, rule: &NamedRule) -> Words {
    let what = format!(
        "a firewall rule{} in chain {} drops full-size packets, so connections open and then stall.",
        case.inside(journey.end()),
        rule.hit.chain
    );
    Words::on(journey.end().node, what)
        .evidence([rule.to_string()])
        .advice("Remove that rule from the tool or file that manages the firewall, or lower the pods' MTU to what it allows.")
}

pub fn one_way(case: &Case, journey: &Journey, one_way: &OneWay) -> Words {
    let &OneWay { hop, ref hit, sender } = one_way;
    let (node, rule, flow) = (hop.node, NamedRule::of(case.recording, hop.node, hit), hop.packet.flow);
    let (client, server_node) = (flow.source.ip(), journey.last_of_request().node);
    let what = format!(
        "a firewall rule in chain {} drops every packet to {} after the SYN. Requests pass through {node} \
         and replies leave {server_node} by another way, so conntrack sees no handshake and calls them \
         invalid.",
        hit.chain,
        case.named(flow.destination)
    );
    let way = |leg| list(journey.leg(leg).map(|hop| hop.node));
    let words = match sender {
        Some(sender) => {
            let what =
                format!("packets for {} are routed through {node}, where {what}", flow.destination.ip());
            Words::on(sender.node, what).evidence(super::route::taken_at(case, journey, sender))
        }
        None => Words::on(node, what),
    };
    words
        .evidence([
            rule.to_string(),
            format!("the request passed {}, and the reply {}", way(Leg::Request), way(Leg::Reply)),
        ])
        .advice(format!(
            "Make both directions take one way: route {client}'s packets for {} straight to {server_node}, \
             or masquerade them on {node}. Connections still open, so only a client that sends data shows \
             the fault.",
            flow.destination.ip()
        ))
}

pub fn chain(case: &Case, journey: &Journey, check: &KernelCheck) -> Words {
    let hop = journey.end();
    let legacy_chain =
        |hook: u32, program: &str| format!("chain {} of {program}", netfilter_hook(hook).to_uppercase());
    let mut suspects = Vec::new();
    let (chain, lister) = match *check {
        KernelCheck::Nftables(Some((ref table, ref chain))) => {
            let listing = case.recording.listing(hop.node, hop.netns, table, "");
            suspects.extend(listing.into_iter().flat_map(|listing| drops_below(listing, chain)));
            (format!("chain {chain} of table {} {}", table.family, table.name), command_for(table, listing))
        }
        KernelCheck::IptablesLegacy { hook } => {
            let program =
                if hop.packet.outer().source.is_ipv6() { "ip6tables-legacy" } else { "iptables-legacy" };
            (legacy_chain(hook, program), format!("{program}-save -c"))
        }
        KernelCheck::EbtablesLegacy { hook } => {
            (legacy_chain(hook, "ebtables-legacy"), "ebtables-legacy-save".to_owned())
        }
        _ => ("an nftables chain".to_owned(), "nft list ruleset".to_owned()),
    };
    Words::on(hop.node, format!("the firewall{} drops {} in {chain}.", case.inside(hop), case.traffic_at(hop)))
        .evidence(suspects.into_iter().take(MAX_SUSPECTS).map(|rule| format!("it can drop by {rule}")))
        .could_be(
            "A rule in that chain or in one that it jumps to, or the chain's policy.",
            format!("`{lister}` lists them. Remove the rule that drops this traffic, or accept the traffic ahead of it."),
        )
}

fn command_for(table: &Table, listing: Option<&Listing>) -> String {
    match listing.filter(|listing| listing.backend != Backend::Nftables) {
        Some(listing) => format!("{} -t {} -vnL", listing.program, table.name),
        None => format!("nft --handle list table {} {}", table.family, quote(&table.name)),
    }
}

/// Its policy if that is to drop, and the rules that drop in it and in the chains that it leads to.
fn drops_below(listing: &Listing, start: &str) -> Vec<String> {
    let policy = listing
        .chain(start)
        .and_then(|chain| chain.policy.as_ref())
        .filter(|policy| policy.eq_ignore_ascii_case("drop"));
    let rules = rules_below(listing, start)
        .into_iter()
        .filter(|(_, text)| matches!(Terms::of(text).action(), Some(Action::Drop | Action::Reject)))
        .map(|(chain, text)| format!("{chain}: {text}"));
    policy.map(|policy| format!("{start}: policy {policy}")).into_iter().chain(rules).collect()
}

pub fn unnamed(case: &Case, journey: &Journey, unnamed: &Unnamed) -> Words {
    let hop = journey.end();
    let why = match *unnamed {
        Unnamed::Failed(error) => error,
        Unnamed::TraceOff => "--no-rule-trace was given",
        Unnamed::NotDroppedAgain => "no such packet was dropped again while the rules were traced",
        Unnamed::UnmarkedReply => "the rules cannot be traced for this kind of reply",
        Unnamed::EventsLost => "events were lost",
    };
    let hook = journey
        .failing_leg()
        .rev()
        .find_map(|each| if let HopKind::Netfilter(hook) = each.kind { Some(hook) } else { None });
    let place = hook.map_or(String::new(), |hook| format!(" in the {} hook", netfilter_hook(hook)));
    let what = format!(
        "the firewall{} drops {}{place}. The rule could not be named: {why}.",
        case.inside(hop),
        case.traffic_at(hop)
    );
    Words::on(hop.node, what)
        .could_be(
            "A DROP or REJECT rule, or a chain's policy.",
            "Its counter grows as a client retries, in `iptables-save -c`, `iptables-legacy-save -c` or `nft list ruleset`.",
        )
        .could_be(
            "Conntrack or NAT, which drop a packet whose ports clash with an older entry.",
            "`drop` or `insert_failed` grows in `conntrack -S`.",
        )
}
