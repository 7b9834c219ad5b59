//! A packet for the Service passed a node that should have translated it, and was not.

use super::{Blame, Case, Cause, Explanation, stale_service_rules::restart_command};
use crate::{
    journey::{HopKind, Journey, Outcome, Translation},
    model::{Aim, Leg},
    words::list,
};

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let (service, node) = (case.service()?, case.entry_node(journey)?);
    if journey.hops.iter().any(|hop| matches!(hop.kind, HopKind::Translate(Translation::Dnat, _))) {
        return None;
    }
    let has_rule = |node: &str| case.frontends(node, journey).map(|frontends| !frontends.is_empty());
    let others: Vec<&str> = case
        .recording
        .known_hosts()
        .map(|(name, _)| name)
        .filter(|&name| name != node && has_rule(name) == Some(true))
        .collect();
    let proxy_is_known = !others.is_empty()
        || case.recording.proxy_rules(node).is_some_and(|rules| !rules.backends.is_empty());

    let left = journey.leg(Leg::Request).find(|hop| hop.node == node && journey.is_departure(hop));
    let to = journey.probe.to;
    let seen = match (&journey.probe.aim, left) {
        (Aim::ClusterIp | Aim::External, Some(hop)) => format!(
            "the packet for {to} left {node} untranslated, through {}",
            hop.device.unwrap_or_default()
        ),
        // A node that may have missed the DNAT may also have missed the packet's way to a pod that refused it.
        _ if journey.outcome == Outcome::Refused
            && journey.end().node == node
            && (case.recording.saw_everything(node) || has_rule(node) == Some(false)) =>
        {
            format!("the packet for {to} stayed untranslated, and {node} itself refused it")
        }
        // Whatever stopped it, it could not have got through.
        _ if has_rule(node) == Some(false)
            && proxy_is_known
            && journey.dropped_by_netfilter()
            && journey.end().node == node =>
        {
            case.ending(journey)
        }
        _ => return None,
    };
    let state = match has_rule(node) {
        Some(true) => Some(format!(
            "{node} has a rule for it, which the packet never reached: a jump to kube-proxy's chains is gone, or nodePortAddresses leaves this address out"
        )),
        Some(false) if case.recording.proxy_rules(node)?.backends.is_empty() => {
            Some(format!("{node} has no kube-proxy rules at all"))
        }
        Some(false) => Some(format!("{node} has kube-proxy rules, but none for it")),
        None => None,
    };
    let blame = Blame::on(
        node,
        Cause::MissingServiceRules,
        format!("nothing translates the addresses of Service {} to a pod's.", service.full_name()),
    )
    .evidence([seen].into_iter().chain(state))
    .evidence((!others.is_empty()).then(|| format!("the rules are in place on {}", list(&others))));
    if proxy_is_known {
        let advice = "kube-proxy there has not written its rules, or something has flushed them. Read its log, and restart it:";
        return blame.advice(advice).run_on(None, [restart_command(case, node)]).found();
    }
    let pods = case.kubectl("kube-system", "get pods -o wide");
    blame
        .advice(format!(
            "Get kube-proxy running there, or whatever replaces it in this cluster. `{pods}` shows its state."
        ))
        .found()
}
