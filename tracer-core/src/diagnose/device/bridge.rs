//! A bridge's settings for pods that call a Service whose backend is on the same bridge.

use std::net::SocketAddr;

use crate::{
    case::Case,
    journey::{HopKind, Journey},
    model::{Leg, Link},
};

/// The reply crosses the bridge without meeting conntrack, and comes back from an address that the client never called.
pub struct UntrackedBridge<'a> {
    pub node: &'a str,
    pub bridge: &'a str,
    pub setting: &'static str,
    pub is_module_loaded: bool,
    pub reply_from: SocketAddr,
}

pub fn untracked<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<UntrackedBridge<'a>> {
    let (node, to) = (journey.dnat()?.node, journey.probe.to);
    let reply = journey
        .leg(Leg::Reply)
        .rfind(|hop| hop.is_beside(&journey.hops[0]) && hop.packet.flow.source != to)?;
    let host = case.recording.host(node)?;
    let bridge = &host.port_of(reply.netns).filter(|_| reply.node == node)?.bridge_port.as_ref()?.bridge;
    let setting = if to.is_ipv6() {
        "net/bridge/bridge-nf-call-ip6tables"
    } else {
        "net/bridge/bridge-nf-call-iptables"
    };
    let value = case.recording.host_network(node)?.setting(setting);
    let (is_module_loaded, reply_from) = (value.is_some(), reply.packet.flow.source);
    value.is_none_or(|value| value == 0).then_some(UntrackedBridge {
        node,
        bridge,
        setting,
        is_module_loaded,
        reply_from,
    })
}

/// The port of a pod that a Service has sent its own packet back to, if hairpin mode is off there.
pub fn port_without_hairpin<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<&'a Link> {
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
    (end.is_plain_request() && !was_routed).then_some(port)
}
