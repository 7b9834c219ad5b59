//! Whether a change bears on the step at which an episode's packets failed. Nearness in time alone does not make it.

use std::net::IpAddr;

use super::{
    episodes::Episode,
    evidence::{Diagnosed, DroppingRule},
};
use crate::{
    dataplane::routine_writer,
    diagnose::Cause,
    model::{Changed, LinkChange},
};

/// Which way a change can have worked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effect {
    Breaks,
    Mends,
    Either,
}

impl Effect {
    const fn breaks_if(is_harmful: bool) -> Self {
        if is_harmful { Self::Breaks } else { Self::Mends }
    }
}

/// For a change on one of the finding's nodes.
pub fn on(episode: &Episode, change: &Changed) -> Option<Effect> {
    let Some(Diagnosed::Fault(finding, rule)) = &episode.diagnosed else { return None };
    if let Some(rule) = rule {
        return on_rule(rule, change);
    }
    let ends = || {
        let of_counts = episode
            .counts()
            .flat_map(|count| count.servers().map(|server| server.ip()).chain(count.ends.client));
        of_counts.collect::<Vec<IpAddr>>()
    };
    let is_named = |name: &str| {
        let sentences = finding.evidence.iter().chain([&finding.summary]);
        sentences
            .flat_map(|text| text.split([' ', ',', ':', '(', ')']))
            .any(|word| word.trim_end_matches('.') == name)
    };
    let is_of_the_way = is_of_the_way(finding.cause);
    match change {
        Changed::Route { route, .. }
            if is_of_the_way && ends().iter().any(|end| route.prefix.contains(end)) =>
        {
            Some(Effect::Either)
        }
        Changed::RoutingRule { rule, .. }
            if is_of_the_way && ends().iter().any(|end| rule.to.is_none_or(|to| to.contains(end))) =>
        {
            Some(Effect::Either)
        }
        Changed::Address { device, .. } if is_of_the_way && is_named(device) => Some(Effect::Either),
        Changed::Link { device, change } if is_of_the_way && is_named(device) => Some(match change {
            LinkChange::Down | LinkChange::CarrierLost | LinkChange::Removed => Effect::Breaks,
            LinkChange::Up | LinkChange::CarrierGained => Effect::Mends,
            _ => Effect::Either,
        }),
        Changed::Setting { name, to, .. } => on_setting(finding.cause, name, *to),
        _ => None,
    }
}

const fn is_of_the_way(cause: Cause) -> bool {
    matches!(
        cause,
        Cause::AsymmetricRoute
            | Cause::CidrOverlap
            | Cause::LinkDown
            | Cause::LinkMisconfigured
            | Cause::LostBetweenNodes
            | Cause::Misrouted
            | Cause::Mtu
            | Cause::NeighbourUnreachable
            | Cause::NoRoute
            | Cause::OverlayMisconfigured
            | Cause::RpFilter
    )
}

fn on_setting(cause: Cause, name: &str, value: u64) -> Option<Effect> {
    match cause {
        Cause::ForwardingOff if name.ends_with("forward") || name.ends_with("forwarding") => {
            Some(Effect::breaks_if(value == 0))
        }
        Cause::RpFilter if name.ends_with("rp_filter") => Some(Effect::Either),
        Cause::ConntrackFull if name.ends_with("nf_conntrack_max") => Some(Effect::Either),
        Cause::BridgeNetfilterOff if name.contains("bridge-nf-call") => Some(Effect::breaks_if(value == 0)),
        _ => None,
    }
}

/// Another rule of the same chain may have kept packets from a policy. It is not known to have matched them.
fn on_rule(dropping: &DroppingRule, change: &Changed) -> Option<Effect> {
    match change {
        Changed::Rule { table, chain, text, is_added }
            if (table, chain) == (&dropping.table, &dropping.chain) =>
        {
            match &dropping.text {
                Some(own) => (own == text).then_some(Effect::breaks_if(*is_added)),
                None => text.to_lowercase().contains("accept").then_some(Effect::breaks_if(!*is_added)),
            }
        }
        Changed::ChainPolicy { table, chain, policy }
            if (table, chain) == (&dropping.table, &dropping.chain) && dropping.text.is_none() =>
        {
            Some(Effect::breaks_if(policy.eq_ignore_ascii_case("drop")))
        }
        Changed::InTable { table, name } if *table == dropping.table => {
            let uses_set = dropping.text.as_ref().is_some_and(|text| text.contains(&format!("@{name}")));
            (*name == dropping.chain || uses_set).then_some(Effect::Either)
        }
        Changed::RulesOf(writer) => {
            (routine_writer(&dropping.table.name, &dropping.chain) == Some(writer)).then_some(Effect::Either)
        }
        _ => None,
    }
}
