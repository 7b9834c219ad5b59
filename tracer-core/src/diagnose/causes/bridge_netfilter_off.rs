//! Client and backend share a bridge. The reply crosses it without meeting conntrack, and comes
//! back from an address that the client never called.

use super::{Case, Cause, Explanation, Hypothesis};
use crate::{diagnose::routing::sysctl, journey::Journey, model::Leg};

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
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
    let (state, load) = match case.recording.host_network(node)?.setting(setting) {
        None => {
            ("the br_netfilter module is not loaded".to_owned(), Some("modprobe br_netfilter".to_owned()))
        }
        Some(0) => (format!("{} is 0", setting.replace('/', ".")), None),
        Some(_) => return None,
    };
    let what = format!(
        "traffic across the bridge {bridge} skips conntrack, because {state}. A pod that calls a Service gets the reply of a backend on the same node untranslated."
    );
    Hypothesis::on(node, Cause::BridgeNetfilterOff, what)
        .evidence([format!(
            "{} called {to}, and the reply came back untranslated, from {}",
            journey.probe.source.label(),
            reply.packet.flow.source
        )])
        .advice("Turn it on, and keep it on through /etc/modules-load.d and /etc/sysctl.d.")
        .run(load.into_iter().chain([sysctl(setting, 1)]))
        .found()
}
