//! What keeps a namespace from passing on a packet that is for someone else.

use itertools::Itertools as _;

use crate::{
    case::{
        Case,
        routing::{self, arrival_device},
    },
    diagnose::suspects::{self, Suspect},
    journey::{Ending, Hop, HopKind, Journey, Origin},
    model::{AttachedProgram, LinkRole},
    ruleset::Rewrite,
};

const GENERAL: &str = "net/ipv4/ip_forward";

pub struct ForwardingOff {
    pub setting: String,
}

pub fn turned_off(case: &Case, journey: &Journey) -> Option<ForwardingOff> {
    let end = Some(journey.end()).filter(|_| journey.ended_on_a_host())?;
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

/// Something has sent the packet to another device than the routes choose, and it was lost. To redirect is no fault as such.
pub struct Redirect<'a> {
    /// The one that received it.
    pub device: &'a str,
    pub author: Redirector<'a>,
    /// `None` for one that could not take the packet.
    pub target: Option<&'a str>,
}

pub enum Redirector<'a> {
    Programs(Vec<&'a AttachedProgram>),
    /// A TC filter that is no program.
    Filter,
    Rule(Suspect<'a>),
}

pub fn redirected<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Redirect<'a>> {
    let entrance = entrance(journey)?;
    let device = entrance.device?;
    let function = journey.drop().and_then(|(_, drop_info)| drop_info.function.as_deref());
    let has_failed = function.is_some_and(|name| name.contains("redirect") || name.starts_with("__bpf_"));
    let exit = if has_failed { None } else { Some(journey.link(unrouted_exit(journey)?)?) };
    // A data plane's programs hand packets to such devices as a matter of course.
    let leads_on = exit
        .is_some_and(|link| matches!(link.role, LinkRole::Uplink | LinkRole::Tunnel) || link.peer.is_some());

    let programs = case.programs_at(entrance);
    let hooks = case.recording.device_hooks(entrance.node, entrance.netns, device);
    let author = if !programs.is_empty() {
        (!leads_on).then_some(Redirector::Programs(programs))?
    } else if hooks.is_some_and(|hooks| hooks.has_other_filters[0]) && !leads_on {
        Redirector::Filter
    } else {
        Redirector::Rule(suspects::rewriting(case, entrance, Rewrite::Device).into_iter().exactly_one().ok()?)
    };
    Some(Redirect { device, author, target: exit.map(|link| link.name.as_str()) })
}

/// Where the packet came into the namespace in which it ended, unless a firewall dropped it.
fn entrance<'j, 'a>(journey: &'j Journey<'a>) -> Option<&'j Hop<'a>> {
    let entrance = journey.failing_leg().rfind(|hop| hop.is_entrance())?;
    (entrance.is_beside(journey.end()) && journey.ending() != Ending::Netfilter).then_some(entrance)
}

/// The hop at which it was first sent on from there, if neither the routes nor a bridge chose that device.
pub fn unrouted_exit<'j, 'a>(journey: &'j Journey<'a>) -> Option<&'j Hop<'a>> {
    let arrival = journey.link(entrance(journey)?)?;
    let since_entrance = journey.failing_leg().rev().take_while(|hop| !hop.is_entrance());
    let exit = since_entrance.filter(|hop| hop.kind == HopKind::Transmit).last()?;
    let link = journey.link(exit)?;
    let (_, routed) = routing::next_hop(journey, exit)?;
    let is_bridged = arrival.bridge_port.is_some() && link.bridge_port.is_some();
    (link.name != routed && !is_bridged).then_some(exit)
}

/// No system's default is near this.
const LOW: u8 = 4;

/// The first hop that shows too little TTL, if that has run out with no loop.
pub fn low_ttl<'j, 'a>(journey: &'j Journey<'a>) -> Option<&'j Hop<'a>> {
    let has_run_out = journey.icmp().is_some_and(|icmp| icmp.is_time_exceeded())
        || journey.drop().is_some_and(|(hop, drop_info)| {
            hop.packet.ttl <= 1 && drop_info.is(&["IP_INHDR"], &["ip_forward", "ip6_forward"])
        });
    let seen = || journey.failing_leg().filter(|hop| hop.sighting.is_some());
    // A watch may have kept only the last turn of a loop.
    let is_whole = journey.origin() == Origin::Sent;
    let is_at_sender = |hop: &Hop| {
        let owner = journey.recording.owner(hop.packet.flow.source.ip());
        owner.is_some_and(|owner| owner.is(hop.node, hop.netns))
    };
    let first = seen().next().filter(|hop| {
        hop.packet.ttl <= LOW
            && !hop.packet.flow.destination.ip().is_multicast()
            && hop.kind != HopKind::Receive
            && (is_whole || (hop.kind == HopKind::Transmit && is_at_sender(hop)))
    });
    let lowered = || {
        seen()
            .tuple_windows()
            .find(|(before, after)| {
                is_whole
                    && before.node == after.node
                    && after.packet.ttl <= LOW
                    && before.packet.ttl > after.packet.ttl + LOW
            })
            .map(|(_, after)| after)
    };
    first.or_else(lowered).filter(|_| has_run_out)
}
