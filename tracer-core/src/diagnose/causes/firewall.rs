//! A firewall rule or a chain's policy dropped the packet.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools as _;

use super::{Case, Cause, Explanation, Hypothesis, cidr_mismatch, firewall_fix};
use crate::{
    diagnose::{Note, routing::pod_network_node},
    journey::{
        Hop, HopKind, Journey, netfilter_hook,
        rules::{self, NamedRule},
    },
    model::{Fact, Hook, Leg, Position, Protocol, SourceKind},
    plan::facts::twin_table,
    ruleset::{Action, Terms},
    words::list,
};

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let (hop, _) = journey.drop().filter(|(_, drop_info)| drop_info.by_netfilter())?;
    let Some(rule) = rules::rule_behind(case.recording, hop) else { return unnamed(case, journey, hop) };
    if journey.probe.symptom().is_some()
        && rule.terms().is_some_and(|terms| terms.has("INVALID") || terms.has("invalid"))
    {
        let summary = format!(
            "{} drops packets that conntrack cannot fit into a connection ({rule}). A few are usual, and TCP sends them again.",
            hop.node
        );
        return Some(Explanation::ByDesign(Note::new("invalid-packets", summary)));
    }
    let (victims, place, chain) = (victims(case, hop), case.inside(hop), &rule.hit.chain);
    let engine = format!("{}, table {}", rule.backend(), rule.table());
    let mut what = match (rule.position, rule.action()) {
        (Position::Policy, _) => format!(
            "the firewall{place} drops {victims}. No rule in chain {chain} accepts them, and it has {} ({engine}).",
            rule.text()
        ),
        (_, Some(Action::Reject)) => format!(
            "a firewall rule{place} in chain {chain} rejects {victims} ({engine}). The client's error, such as \"no route to host\" \
             or \"connection refused\", comes from that rule: this is not a routing fault."
        ),
        _ => format!("a firewall rule{place} in chain {chain} drops {victims} ({engine})."),
    };

    let pod = [hop.packet.flow.destination.ip(), hop.packet.flow.source.ip()]
        .into_iter()
        .find(|&end| pod_network_node(case, end).is_some());
    let pod = pod.filter(|_| hop.packet.tunnel.is_none());
    let mut lasting = String::new();
    if let Some((pod, covered)) = pod.and_then(|pod| Some((pod, ranges_that_miss(&rule, pod)?))) {
        what = format!(
            "{what} The rules that accept by address cover {}, and the pod is {pod}.",
            list(&covered)
        );
        if let Some(range) = cluster_range(case, hop.node, pod, &covered) {
            lasting = format!(
                "The cluster's pod range is {range}, but the CNI hands out {}. Move the CNI's pool into the cluster's range and recreate the pods. The rest is a stopgap. ",
                cidr_mismatch::actual_range(case, pod)
            );
        }
    }
    let split = split(case, journey, &rule);
    let hypothesis = Hypothesis::on(hop.node, Cause::Firewall, [what].into_iter().chain(split).join(" "))
        .key(format!("{rule}"))
        .evidence([rule.to_string(), case.ending(journey)]);
    firewall_fix::add_to(hypothesis, &lasting, case, journey, &rule).found()
}

fn victims(case: &Case, hop: &Hop) -> String {
    match (hop.packet.tunnel, hop.packet.leg) {
        (Some(tunnel), _) => format!("the overlay's outer packets ({tunnel})"),
        (None, Leg::Reply) => format!("replies from {}", case.named(hop.packet.flow.source)),
        (None, _) => format!("packets to {}", case.named(hop.packet.flow.destination)),
    }
}

/// The address ranges that the chain and those below it accept, if none holds the pod.
fn ranges_that_miss(rule: &NamedRule, pod: IpAddr) -> Option<Vec<IpNet>> {
    let listing = rule.listing?;
    let mut names = vec![rule.hit.chain.clone()];
    let mut ranges = Vec::new();
    for next in 0.. {
        let Some(name) = names.get(next) else { break };
        for terms in
            listing.chain(name).into_iter().flat_map(|chain| &chain.rules).map(|rule| Terms::of(&rule.text))
        {
            let accepted = terms.ranges().filter(|range| {
                range.prefix_len() < range.max_prefix_len() && range.addr().is_ipv6() == pod.is_ipv6()
            });
            ranges.extend(accepted.filter(|_| terms.action() == Some(Action::Accept)));
            names.extend(terms.jumps().map(str::to_owned).filter(|name| !names.contains(name)).collect_vec());
        }
    }
    let is_catch_all = rule.terms().is_none_or(|terms| terms.ranges().next().is_none());
    (is_catch_all && !ranges.is_empty() && !ranges.iter().any(|range| range.contains(&pod)))
        .then(|| ranges.into_iter().unique().collect())
}

/// The range that the cluster was told its pods are in, by kube-proxy or by the Node objects.
fn cluster_range(case: &Case, node: &str, pod: IpAddr, accepted: &[IpNet]) -> Option<IpNet> {
    let slices = || case.cluster().nodes.iter().flat_map(|node| &node.pod_ranges);
    let by_nodes = || {
        accepted.iter().copied().find(|range| {
            slices().any(|slice| range.contains(slice)) && !slices().any(|slice| slice.contains(&pod))
        })
    };
    cidr_mismatch::range_missing(case, node, pod).or_else(by_nodes)
}

/// Both engines have rules in a table of this name, and each tool shows only its own.
fn split(case: &Case, journey: &Journey, rule: &NamedRule) -> Option<String> {
    let twin = case.recording.listing(journey.end().node, rule.hit.netns, &twin_table(journey)?, "")?;
    twin.chains.iter().any(|chain| !chain.rules.is_empty()).then(|| {
        format!("Rules are loaded in both {} and {}. The kernel runs both, so what one accepts the other can still drop.", rule.backend(), twin.backend)
    })
}

/// Without a rule trace, the firewall is blamed only where netfilter's other reasons are ruled out.
fn unnamed(case: &Case, journey: &Journey, hop: &Hop) -> Option<Explanation> {
    let host = case.recording.hosts.get(hop.node)?;
    let failure = host
        .attachments
        .iter()
        .filter(|each| each.hook == Hook::RuleTrace)
        .find_map(|each| each.failure.clone());
    let is_untraced_reply = hop.packet.leg == Leg::Reply
        && (journey.probe.source.kind == SourceKind::Here
            || hop.packet.reset
            || hop.packet.flow.protocol == Protocol::Udp);
    let unreadable = rules::queries(case.recording, hop).iter().find_map(|query| {
        match case.recording.fact(hop.node, query) {
            Some(Fact::Unknown(why)) => Some(why.clone()),
            _ => None,
        }
    });
    let why = match failure.or(unreadable) {
        Some(failure) => failure,
        None if !case.setup.options.rule_trace => "--no-rule-trace was given".to_owned(),
        None if journey.probe.symptom().is_some() => {
            "no such packet was dropped again while the rules were traced".to_owned()
        }
        None if is_untraced_reply => "this kind of reply carries no mark for the rule trace".to_owned(),
        None if host.lost_events > 0 => "events were lost".to_owned(),
        None => return None,
    };
    let network = case.network(hop)?;
    let (count, limit) = (
        network.setting("net/netfilter/nf_conntrack_count"),
        network.setting("net/netfilter/nf_conntrack_max"),
    );
    let is_nearly_full = count.zip(limit).is_some_and(|(count, limit)| count >= limit - limit / 10);
    let flow = hop.packet.outer();
    if is_nearly_full
        || network.firewall_tables.is_empty()
        || network.lookup(Some(flow.source.ip()), flow.destination.ip()).usable().is_none()
    {
        return None;
    }
    let hook = journey
        .failing_leg()
        .rev()
        .find_map(|each| if let HopKind::Netfilter(hook) = each.kind { Some(hook) } else { None });
    let place = hook.map_or(String::new(), |hook| format!(" in the {} hook", netfilter_hook(hook)));
    Hypothesis::on(hop.node, Cause::Firewall, format!("the firewall{} drops {}{place}. The rule could not be named: {why}.", case.inside(hop), victims(case, hop)))
        .key("unnamed")
        .evidence([case.ending(journey)])
        .inferred()
        .advice("Find the DROP or REJECT whose counter grows as a client retries, in `iptables-save -c`, `iptables-legacy-save -c` or `nft list ruleset`, and accept this traffic ahead of it.")
        .found()
}
