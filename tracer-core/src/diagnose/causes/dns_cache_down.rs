//! A node-local DNS cache has died. Its address stays on the node, and so do the rules that keep its
//! packets from being translated, so the node itself refuses every query.

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Mechanism};
use crate::{
    journey::{Ending, Journey, needs::Need},
    model::{DNS_PORT, Link, LinkRole},
    words::quote,
};

pub const RULE: CauseRule =
    CauseRule::new(Mechanism::DnsCacheDown, Endings::Only(&[Ending::NoSocket]), |case, journey| {
        Some(describe(case, journey, detect(case, journey)?).into())
    })
    .needs(&[Need::Listeners]);

/// The device that holds the cache's address.
fn detect<'a>(case: &Case<'a>, journey: &Journey) -> Option<&'a Link> {
    let (hop, to) = (journey.last_of_request(), journey.destination());
    let device = case.recording.host(hop.node)?.netns.link_with(to.ip())?;
    let is_taken = case
        .recording
        .listeners(hop.node, hop.netns)?
        .iter()
        .any(|each| each.takes(journey.probe.protocol, to));
    // A cache's device has no network, only the addresses that it stands in for.
    let stands_in = device.role != LinkRole::Uplink
        && device.role != LinkRole::Tunnel
        && device.addresses.iter().all(|own| own.prefix_len() == own.max_prefix_len());
    (to.port() == DNS_PORT && journey.is_in_host_netns(hop) && stands_in && !is_taken).then_some(device)
}

fn describe(case: &Case, journey: &Journey, device: &Link) -> Hypothesis {
    let (node, address) = (journey.last_of_request().node, journey.destination().ip());
    let pod = case.cluster().dns_pod_on(node);
    let what = format!(
        "the node-local DNS cache is not running. Nothing listens on {address}:{DNS_PORT}, and the node \
         keeps that address on {}, so it refuses the queries itself.",
        device.name
    );
    let advice = match pod {
        Some(pod) => format!(
            "Get the cache's pod {} running again. `{}` says why it stopped.",
            pod.name,
            case.kubectl(&pod.namespace, &format!("logs --previous {}", quote(&pod.name)))
        ),
        None => "Get the cache's pod running on that node again. If the cache is gone for good, delete that \
                 device and its NOTRACK rules, and point the kubelet's clusterDNS at the cluster's DNS."
            .to_owned(),
    };
    let state = pod.and_then(|pod| Some(format!("pod {} is not ready: {}", pod.name, pod.unready.as_ref()?)));
    Hypothesis::on(node, Cause::NotListening, what)
        .key("DNS cache")
        .evidence([case.describe_end(journey)])
        .evidence(state)
        .advice(advice)
}
