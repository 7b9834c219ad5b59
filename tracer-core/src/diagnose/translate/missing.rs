//! A packet for the Service passed a node that should have translated it, and was not translated.

use itertools::Itertools as _;

use crate::{
    case::Case,
    dataplane::{NodeView, ServiceRules},
    diagnose::suspects::{self, Suspect},
    journey::{Ending, Hop, HopKind, Journey, Outcome, Translation},
    model::{Aim, AttachedProgram, Leg, Service},
    ruleset::Rewrite,
};

pub struct Untranslated<'a> {
    pub service: &'a Service,
    pub node: &'a str,

    pub reason: Reason<'a>,
}

pub enum Reason<'a> {
    LeftToProxy(&'a str),
    UnregisteredAddress,
    /// These handle Services here, and cannot be read.
    Opaque {
        balancers: Vec<String>,
        programs: Vec<&'a AttachedProgram>,
    },
    /// The node has the rule, and these exempt some packets from NAT.
    PerhapsExempt(Vec<Suspect<'a>>),
    NotProgrammed {
        found: Option<ServiceRules>,
        in_place_on: Vec<&'a str>,
        is_proxy_running: bool,
    },
}

pub fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Untranslated<'a>> {
    let service = case.service()?;
    let node = node_that_failed_to_translate(case, journey)?;
    let found = rules_on(case, journey, node);
    let lacks_rule = found.is_some_and(|found| found != ServiceRules::Unreached);
    let others = case.recording.known_hosts().map(|(name, _)| name).filter(|&name| name != node);
    let in_place_on =
        others.filter(|name| rules_on(case, journey, name) == Some(ServiceRules::Unreached)).collect_vec();
    let view = NodeView::of(case.recording, node);
    let is_proxy_running = !in_place_on.is_empty() || view.frontends().is_some();

    let has_left = matches!(journey.probe.aim, Aim::ClusterIp | Aim::External)
        && journey.leg(Leg::Request).any(|hop| hop.node == node && journey.is_departure(hop));
    // A node that may have missed the DNAT may also have missed the packet's way to a pod that refused it.
    let was_refused =
        journey.outcome == Outcome::Refused && (case.recording.saw_everything(node) || lacks_rule);
    // Whatever stopped it, it could not have got through.
    let was_dropped = lacks_rule && is_proxy_running && journey.ending() == Ending::Netfilter;
    if !(has_left || (journey.end().node == node && (was_refused || was_dropped))) {
        return None;
    }

    let is_registered =
        case.cluster().node(node).is_none_or(|node| node.addresses.contains(&journey.probe.to.ip()));
    let balancers = view.opaque_balancers();
    let programs = journey
        .leg(Leg::Request)
        .filter(|hop| hop.node == node)
        .flat_map(|hop| case.programs_at(hop))
        .collect_vec();
    let is_replaced = !balancers.is_empty() || !programs.is_empty();
    let reason = if let Some(proxy) = &service.other_proxy {
        Reason::LeftToProxy(proxy)
    } else if matches!(journey.probe.aim, Aim::NodePort(_)) && !is_registered && !lacks_rule {
        Reason::UnregisteredAddress
    } else if is_replaced && !is_proxy_running {
        Reason::Opaque { balancers, programs }
    } else if let Some(hop) = passed_by(case, journey)
        && let exemptions = exemptions(case, journey, hop)
        && !exemptions.is_empty()
    {
        Reason::PerhapsExempt(exemptions)
    } else {
        Reason::NotProgrammed { found, in_place_on, is_proxy_running }
    };
    Some(Untranslated { service, node, reason })
}

fn exemptions<'a>(case: &Case<'a>, journey: &Journey, hop: &Hop<'a>) -> Vec<Suspect<'a>> {
    let mut exemptions = suspects::rewriting(case, hop, Rewrite::Tracking);
    // The Service proxy may leave a node's address out by itself.
    if !matches!(journey.probe.aim, Aim::NodePort(_)) {
        exemptions.extend(suspects::ahead_of_service_rules(case, journey, hop));
    }
    exemptions
}

fn node_that_failed_to_translate<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<&'a str> {
    let was_translated =
        journey.hops.iter().any(|hop| matches!(hop.kind, HopKind::Translate(Translation::Dnat, _)));
    case.entry_node(journey).filter(|_| !was_translated)
}

/// The packet's first hop on a node that has a rule for it, if it was not translated all the same.
pub fn passed_by<'j, 'a>(case: &Case<'a>, journey: &'j Journey<'a>) -> Option<&'j Hop<'a>> {
    let node = node_that_failed_to_translate(case, journey)?;
    rules_on(case, journey, node).filter(|&found| found == ServiceRules::Unreached)?;
    journey.leg(Leg::Request).find(|hop| hop.node == node && journey.is_in_host_netns(hop))
}

/// `None` if they could not be read.
fn rules_on(case: &Case, journey: &Journey, node: &str) -> Option<ServiceRules> {
    match NodeView::of(case.recording, node).frontends() {
        Some(all) if all.iter().any(|each| each.serves(journey.probe.protocol, journey.probe.to)) => {
            Some(ServiceRules::Unreached)
        }
        Some(_) => Some(ServiceRules::OnlyForOthers),
        None => case.recording.proxy_rules(node).map(|_| ServiceRules::NoneAtAll),
    }
}
