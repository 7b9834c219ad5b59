//! One file for each cause. A rule returns `None` unless it sees its own mechanism at work.

mod bad_checksum;
mod bpf_drop;
mod bridge_netfilter_off;
pub mod cidr_mismatch;
mod cidr_overlap;
mod connection_reset;
mod conntrack_clash;
mod conntrack_full;
mod firewall;
mod firewall_fix;
mod forwarding_off;
mod hairpin_off;
mod kernel_drop;
mod link_down;
mod listen_queue_full;
mod lost_between_nodes;
mod misrouted;
mod missing_service_rules;
mod mtu;
mod neighbour_table_full;
mod neighbour_unreachable;
mod network_policy;
mod no_endpoints;
mod no_local_endpoints;
mod no_route;
mod no_such_port;
mod not_listening;
mod open_vswitch;
mod overlay_misconfigured;
mod rp_filter;
mod source_ranges;
mod stale_conntrack;
mod stale_service_rules;
mod wireguard;
pub mod wrong_node_address;

use super::{
    Case, Cause,
    hypothesis::{Explanation, Hypothesis},
};
use crate::{journey::Journey, model::Symptom};

type Rule = for<'a> fn(&Case<'a>, &Journey<'a>) -> Option<Explanation>;

/// Roots come before their symptoms. A packet sent to a stale endpoint dies of ARP, and one on a
/// device that is down is misrouted: the earlier rule gets the blame.
const RULES: &[Rule] = &[
    // Sent to the wrong place, or to none.
    wrong_node_address::explain,
    no_endpoints::explain,
    no_local_endpoints::explain,
    no_such_port::explain,
    source_ranges::explain,
    stale_conntrack::explain,
    stale_service_rules::explain,
    missing_service_rules::explain,
    stale_conntrack::to_a_former_endpoint,
    cidr_mismatch::explain,
    // No room for it.
    conntrack_full::explain,
    conntrack_clash::explain,
    neighbour_table_full::explain,
    // Stopped on purpose.
    network_policy::explain,
    firewall::explain,
    bpf_drop::explain,
    // Got there, and was not taken.
    not_listening::explain,
    listen_queue_full::explain,
    // The way is broken.
    bad_checksum::explain,
    cidr_overlap::explain,
    link_down::explain,
    open_vswitch::explain,
    bpf_drop::redirected,
    forwarding_off::explain,
    bridge_netfilter_off::explain,
    hairpin_off::explain,
    misrouted::explain,
    no_route::explain,
    rp_filter::explain,
    overlay_misconfigured::explain,
    wireguard::explain,
    neighbour_unreachable::explain,
    lost_between_nodes::explain,
    kernel_drop::explain,
];

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let rules: &[Rule] = match journey.probe.symptom() {
        None | Some(Symptom::Dropped | Symptom::Lost | Symptom::Unanswered) => RULES,
        // These packets were not seen to die, so only what sent them astray can be blamed.
        Some(Symptom::Strayed) => {
            &[stale_conntrack::explain, stale_service_rules::explain, missing_service_rules::explain]
        }
        Some(Symptom::Reset) => &[connection_reset::explain],
        Some(Symptom::LostIfLarge) => &[],
    };
    rules.iter().find_map(|rule| rule(case, journey))
}

/// Faults that no single probe shows: those in the API alone, and those that take many probes.
pub fn of_the_whole(case: &Case) -> Vec<Hypothesis> {
    [wrong_node_address::in_the_api(case), no_endpoints::in_the_api(case), mtu::on_any_path(case)].concat()
}
