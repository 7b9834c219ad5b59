//! A firewall rule or a chain's policy dropped the packet.

use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools as _;

use super::Explanation;
use super::{Case, Cause, CauseRule, Endings, Hypothesis, Note, Of};
use crate::{
    case::rate_limits,
    case::{clients, pod_ranges, routing::pod_network_node},
    dataplane::{NodeView, Problem},
    diagnose::egress_proxy,
    journey::{Hop, Origin},
    journey::{
        Journey,
        needs::{Need, twin_table},
        rules::{self, NamedRule},
    },
    model::{Aim, Leg, RateLimit},
    model::{Backend, Position},
    ruleset::{Action, Terms},
    words::list,
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::Firewall), Endings::NETFILTER, |case, journey| {
    if limit_used_up(case, journey).is_some() {
        return Some(Explanation::Undecided);
    }
    if let Some(root) = sent_astray(case, journey) {
        return Some(root.into());
    }
    if let Some(note) = only_through_node_ports(case, journey) {
        return Some(note);
    }
    Some(egress_proxy::mention(journey, detect(case, journey)?.describe(case, journey)).into())
})
.needs(&[Need::DroppingRule, Need::Networks, Need::TwinTable, Need::HttpProxies]);

/// The rate limit that dropped a probe, if other probes that it let pass have counted against it.
pub fn limit_used_up<'a>(case: &Case<'a>, journey: &Journey) -> Option<&'a RateLimit> {
    let (recording, end) = (case.recording, journey.end());
    let rule = rules::rule_behind(recording, end).filter(|_| journey.origin() == Origin::Sent)?;
    let refusal = (rule.hit.chain.clone(), rule.text());
    let has_counted = |limit: &RateLimit, other: &Journey| {
        let is_alike = |hop: &Hop| {
            hop.node == end.node
                && (!limit.is_per_source || hop.packet.flow.source.ip() == end.packet.flow.source.ip())
        };
        other.outcome.is_success()
            && rate_limits::applies(recording, (end.node, limit), other.probe)
            && other.leg(Leg::Request).any(is_alike)
    };
    let own = rate_limits::all(recording).into_iter().filter(|&(node, limit)| {
        node == end.node
            && limit.refusal == refusal
            && rate_limits::applies(recording, (node, limit), journey.probe)
    });
    own.map(|(_, limit)| limit).find(|limit| case.journeys.iter().any(|other| has_counted(limit, other)))
}

/// A rule admits the named pod by its address, and not by the node's address that it has through a NodePort.
fn only_through_node_ports(case: &Case, journey: &Journey) -> Option<Explanation> {
    let probe = journey.probe;
    if !probe.source.requested || !clients::is_pods_node_port_call(case, journey) {
        return None;
    }
    let rule = rules::rule_behind(case.recording, journey.end())?;
    let passes_as_itself = case.journeys.iter().any(|other| {
        other.probe.source == probe.source
            && other.probe.aim == Aim::ClusterIp
            && other.destination() == journey.destination()
            && other.outcome.is_success()
    });
    let summary = format!(
        "{} gets through by the ClusterIP. Through other nodes' NodePorts it is masqueraded, and {} drops that ({rule}). Outside clients of those NodePorts are dropped too.",
        probe.source.label(),
        journey.end().node
    );
    (passes_as_itself && clients::single(case, journey).is_err())
        .then(|| Explanation::by_design(Cause::Firewall, rule.identity(), Note::new("firewall", summary)))
}

/// A node is right to drop, as invalid, what another should not have sent it.
fn sent_astray<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Hypothesis> {
    let rule = super::invalid_packets::detect(case, journey)?;
    let request = super::misrouted::explain(case, journey).filter(|_| journey.ended_in_transit());
    request.or_else(|| {
        Some(super::asymmetric_route::through_other_node(case, journey)?.evidence([rule.to_string()]))
    })
}

struct RuleDrop<'a> {
    rule: NamedRule<'a>,
    uncovered: Option<UncoveredPod>,
    /// The other engine, if it too has rules in a table of this name. Each tool shows only its own.
    twin: Option<Backend>,
}

/// A pod that none of the chain's accepted ranges holds.
struct UncoveredPod {
    pod: IpAddr,
    accepted: Vec<IpNet>,
    /// What the cluster takes for its pod range, if that misses the pod too.
    cluster_range: Option<IpNet>,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey) -> Option<RuleDrop<'a>> {
    let hop = journey.end();
    let rule = rules::rule_behind(case.recording, hop)?;
    let ends = [hop.packet.flow.destination.ip(), hop.packet.flow.source.ip()];
    let pod =
        ends.into_iter().find(|&end| hop.packet.tunnel.is_none() && pod_network_node(case, end).is_some());
    let uncovered = pod.and_then(|pod| {
        let accepted = ranges_that_miss(&rule, pod)?;
        Some(UncoveredPod { pod, cluster_range: cluster_range(case, hop.node, pod, &accepted), accepted })
    });
    let twin = twin_table(journey)
        .and_then(|table| case.recording.listing(hop.node, rule.hit.netns, &table, ""))
        .filter(|twin| twin.chains.iter().any(|chain| !chain.rules.is_empty()));
    Some(RuleDrop { rule, uncovered, twin: twin.map(|twin| twin.backend) })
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

impl RuleDrop<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let (rule, hop) = (&self.rule, journey.end());
        let (traffic, place, chain) = (case.traffic_at(hop), case.inside(hop), &rule.hit.chain);
        let engine = format!("{}, table {}", rule.backend(), rule.table());
        let what = match (rule.position, rule.action()) {
            (Position::Policy, _) => format!(
                "the firewall{place} drops {traffic}. No rule in chain {chain} accepts them, and it has {} \
                 ({engine}).",
                rule.text()
            ),
            (_, Some(Action::Reject)) => format!(
                "a firewall rule{place} in chain {chain} rejects {traffic} ({engine}). The client's error, \
                 such as \"no route to host\" or \"connection refused\", comes from that rule: this is not \
                 a routing fault."
            ),
            _ => format!("a firewall rule{place} in chain {chain} drops {traffic} ({engine})."),
        };
        let uncovered = self.uncovered.as_ref().map(|UncoveredPod { pod, accepted, .. }| {
            format!("The rules that accept by address cover {}, and the pod is {pod}.", list(accepted))
        });
        let split = self.twin.map(|twin| {
            format!(
                "Rules are loaded in both {} and {twin}. The kernel runs both, so what one accepts the \
                 other can still drop.",
                rule.backend()
            )
        });
        let mut remedy = NodeView::at_end_of(journey).remedy(case, &Problem::FirewallDrop(journey, rule));

        if let Some(UncoveredPod { pod, cluster_range: Some(range), .. }) = self.uncovered {
            let lasting = format!(
                "The cluster's pod range is {range}, but the CNI hands out {}. Move the CNI's pool into the \
                 cluster's range and recreate the pods. Until then, use this workaround. ",
                pod_ranges::actual_range(case, pod)
            );
            remedy.advice.insert_str(0, &lasting);
        }
        Hypothesis::on(hop.node, Cause::Firewall, [what].into_iter().chain(uncovered).chain(split).join(" "))
            .key(rule.identity())
            .evidence([rule.to_string(), case.describe_end(journey)])
            .remedy(case, remedy)
    }
}
