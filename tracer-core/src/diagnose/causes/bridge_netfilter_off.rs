//! Client and backend share a bridge. The reply crosses it without meeting conntrack, and comes
//! back from an address that the client never called.

use std::net::SocketAddr;

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::proposal::{Edits, Proposal},
    case::routing::sysctl,
    journey::{Journey, needs::Need},
    model::Leg,
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::BridgeNetfilterOff), Endings::ANY, |case, journey| {
    Some(detect(case, journey)?.describe(case, journey).into())
})
.needs(&[Need::Networks]);

struct UntrackedBridge<'a> {
    node: &'a str,
    bridge: &'a str,
    setting: &'static str,
    is_module_loaded: bool,
    reply_from: SocketAddr,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<UntrackedBridge<'a>> {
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

impl UntrackedBridge<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let (&Self { node, bridge, setting, is_module_loaded, reply_from }, to) = (self, journey.probe.to);
        let (state, load) = if is_module_loaded {
            (format!("{} is 0", setting.replace('/', ".")), None)
        } else {
            ("the br_netfilter module is not loaded".to_owned(), Some("modprobe br_netfilter".to_owned()))
        };
        let what = format!(
            "traffic across the bridge {bridge} skips conntrack, because {state}. A pod that calls a \
             Service gets the reply of a backend on the same node untranslated."
        );
        Hypothesis::on(node, Cause::BridgeNetfilterOff, what)
            .key((bridge, is_module_loaded.then_some(setting)))
            .evidence([format!(
                "{} called {to}, and the reply came back untranslated, from {}",
                journey.probe.source.label(),
                reply_from
            )])
            .advice("Turn it on, and keep it on through /etc/modules-load.d and /etc/sysctl.d.")
            .run(
                case,
                load.map(|run| Proposal::repair(Edits::Setting, run)).into_iter().chain([sysctl(setting, 1)]),
            )
    }
}
