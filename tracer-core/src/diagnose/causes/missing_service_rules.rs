//! A packet for the Service passed a node that should have translated it, and was not.

use super::{Case, Cause, Explanation, Hypothesis, stale_service_rules::restart_command};
use crate::{
    journey::{HopKind, Journey, Outcome, Translation},
    model::{Aim, Host, Leg},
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
    let hypothesis = Hypothesis::on(
        node,
        Cause::MissingServiceRules,
        format!("nothing translates the addresses of Service {} to a pod's.", service.full_name()),
    )
    .evidence([seen]);
    if let Some(proxy) = &service.other_proxy {
        return hypothesis
            .evidence([format!("the label service.kubernetes.io/service-proxy-name={proxy} tells kube-proxy to leave it alone")])
            .advice(format!("Get the proxy {proxy} running there, or remove that label."))
            .found();
    }
    let is_registered = case.cluster().node(node).is_none_or(|node| node.addresses.contains(&to.ip()));
    if matches!(journey.probe.aim, Aim::NodePort(_)) && !is_registered && has_rule(node) != Some(false) {
        return hypothesis
            .evidence([format!("{} is not the address that {node} has registered", to.ip())])
            .advice("Call the registered address, or add this one's range to kube-proxy's nodePortAddresses. In nftables mode the default is the registered address alone.")
            .found();
    }
    let replacements = replacements(case, journey, node);
    if !proxy_is_known && !replacements.is_empty() {
        let handler = list(replacements);
        return hypothesis
            .evidence([format!("Services on {node} are left to {handler}, whose tables cannot be read")])
            .advice("That data path does not know the Service. Read the log of the CNI's agent there, and restart it.")
            .found();
    }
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
    let hypothesis = hypothesis
        .evidence(state)
        .evidence((!others.is_empty()).then(|| format!("the rules are in place on {}", list(&others))));
    if proxy_is_known {
        let advice = "kube-proxy there has not written its rules, or something has flushed them. Read its log, and restart it:";
        return hypothesis.advice(advice).run_on(None, [restart_command(case, node)]).found();
    }
    let pods = case.kubectl("kube-system", "get pods -o wide");
    hypothesis
        .advice(format!(
            "Get kube-proxy running there, or whatever replaces it in this cluster. `{pods}` shows its state."
        ))
        .found()
}

/// What the packet met on this node that can do kube-proxy's job.
fn replacements(case: &Case, journey: &Journey, node: &str) -> Vec<String> {
    let programs =
        journey.leg(Leg::Request).filter(|hop| hop.node == node).flat_map(|hop| case.programs_at(hop));
    let others = case.recording.host(node).into_iter().flat_map(Host::other_data_paths);
    others.chain(programs.map(|program| format!("the TC program {program}"))).collect()
}
