//! A Service sent a pod's packet back to that pod, and a bridge sends nothing out of the port that
//! it came in on unless told to.

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::proposal::{Edits, Proposal},
    journey::{HopKind, Journey},
    model::Link,
    words::quote,
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::HairpinOff), Endings::ANY, |case, journey| {
    Some(detect(case, journey)?.describe(case, journey).into())
});

struct HairpinOff<'a> {
    port: &'a Link,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<HairpinOff<'a>> {
    let (end, source) = (journey.end(), &journey.probe.source);
    let host = case
        .recording
        .host(journey.dnat()?.node)
        .filter(|_| end.node == source.host && journey.is_in_host_netns(end))?;
    let pod = host.pod_with(journey.destination().ip()).filter(|pod| pod.id == source.netns)?;
    let port =
        host.port_of(pod.id).filter(|port| port.bridge_port.as_ref().is_some_and(|port| !port.hairpin))?;
    // Where the node routed it instead, it left by the bridge's own device, and hairpin has no say. A bridged
    // packet passes that device too while its ARP entry is unconfirmed, and then dies at the port.
    let was_routed =
        journey.failing_leg().any(|hop| hop.kind == HopKind::Transmit && journey.is_in_host_netns(hop))
            && journey.drop().is_none_or(|(hop, _)| hop.device != Some(&port.name));
    (end.is_plain_request() && !was_routed).then_some(HairpinOff { port })
}

impl HairpinOff<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let (end, source, port) = (journey.end(), &journey.probe.source, self.port);
        let what = format!(
            "{} cannot reach itself through its Service: hairpin mode is off on its bridge port, {}. Other \
             clients are not affected.",
            source.label().replacen('/', " ", 1),
            port.name
        );
        Hypothesis::on(end.node, Cause::HairpinOff, what)
            .evidence(case.translation(journey))
            .evidence([case.describe_end(journey)])
            .observed_if(journey.drop().is_some())
            .advice(
                "Set \"hairpinMode\": true for the bridge plugin in /etc/cni/net.d, which covers new pods. \
                 For this one:",
            )
            .run(
                case,
                [Proposal::repair(
                    Edits::Device(port.name.clone()),
                    format!("bridge link set dev {} hairpin on", quote(&port.name)),
                )],
            )
    }
}
