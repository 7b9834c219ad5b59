//! The node took in a packet for someone else, and is not set to forward it.

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::proposal::Opens,
    case::routing::{arrival_device, sysctl},
    journey::{HopKind, Journey, needs::Need},
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::ForwardingOff), Endings::ON_A_HOST, |case, journey| {
    Some(detect(case, journey)?.describe(case, journey).into())
})
.needs(&[Need::Networks]);

const GENERAL: &str = "net/ipv4/ip_forward";

struct ForwardingOff {
    setting: String,
}

fn detect(case: &Case, journey: &Journey) -> Option<ForwardingOff> {
    let end = journey.end();
    let (to, network) = (end.packet.flow.destination.ip(), case.network(end)?);
    let arrival = arrival_device(journey, end)?;
    let went_on = journey
        .failing_leg()
        .rev()
        .take_while(|hop| hop.kind != HopKind::Receive)
        .any(|hop| hop.kind == HopKind::Transmit);
    // A pod is meant to forward only what comes in by a device of its own making, such as a VPN's.
    let netns = case.recording.host(end.node)?.netns(end.netns)?;
    let is_router = journey.is_in_host_netns(end)
        || netns.link(arrival)?.addresses.first().is_some_and(|own| case.is_secondary(own.addr()));
    if !is_router || went_on || end.packet.tunnel.is_some() || netns.has(to) {
        return None;
    }
    // For IPv4 the arrival device's setting decides, and the general one only sets them all.
    let deciding = if to.is_ipv6() {
        "net/ipv6/conf/all/forwarding".to_owned()
    } else {
        format!("net/ipv4/conf/{arrival}/forwarding")
    };
    let is_forced =
        to.is_ipv6() && network.setting(&format!("net/ipv6/conf/{arrival}/force_forwarding")) == Some(1);
    if network.setting(&deciding)? != 0 || is_forced {
        return None;
    }
    let is_general = to.is_ipv4() && network.setting(GENERAL) == Some(0);
    Some(ForwardingOff { setting: if is_general { GENERAL.to_owned() } else { deciding } })
}

impl ForwardingOff {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let (setting, end) = (&self.setting, journey.end());
        if let Some(pod) = case.pod_at(end.node, end.netns) {
            let what = format!(
                "forwarding is off in {pod} ({} is 0), so it discards the packets that it should pass on.",
                setting.replace('/', ".")
            );
            return Hypothesis::on(end.node, Cause::ForwardingOff, what)
                .key((setting, end.netns))
                .evidence([case.describe_end(journey)])
                .advice(
                    "Turn it on in the pod's securityContext.sysctls or an init container. Until the pod is \
                     recreated:",
                )
                .run(
                    case,
                    [sysctl(setting, 1)
                        .which_opens(Opens::new(
                            "the networks that the pod can reach",
                            "any host that routes through it",
                        ))
                        .inside(case, end.node, end.netns)],
                );
        }
        let what = format!(
            "forwarding is off ({} is 0), so the node discards packets for pods and other nodes.",
            setting.replace('/', ".")
        );
        Hypothesis::on(journey.end().node, Cause::ForwardingOff, what)
            .key(setting)
            .evidence([case.describe_end(journey)])
            .observed_if(journey.drop().is_some())
            .advice("Turn it on, and remove whatever in /etc/sysctl.conf or /etc/sysctl.d turns it off.")
            .run(
                case,
                [sysctl(setting, 1).which_opens(Opens::new(
                    "the pods and the node's other networks",
                    "any host that routes through it",
                ))],
            )
    }
}
