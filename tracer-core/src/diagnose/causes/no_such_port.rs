//! In its nftables and IPVS modes, kube-proxy turns away what no Service has asked for.

use super::{Case, Cause, Explanation, Hypothesis};
use crate::{
    journey::{Journey, rules},
    model::Aim,
};

const CHAINS: [&str; 2] = ["cluster-ips-check", "KUBE-IPVS-FILTER"];

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let rule = rules::rule_behind(case.recording, journey.drop()?.0)?;
    if journey.probe.aim != Aim::Address || !CHAINS.contains(&rule.hit.chain.as_str()) {
        return None;
    }
    let (protocol, to) = (journey.probe.protocol, journey.probe.to);
    Hypothesis::elsewhere(
        Cause::NotListening,
        format!("No Service has {protocol} {to}, so kube-proxy turns its packets away."),
    )
    .evidence([rule.to_string()])
    .advice(format!(
        "Call the Service's port, and not its targetPort. `nettrace svc {}` finds the Service.",
        to.ip()
    ))
    .found()
}
