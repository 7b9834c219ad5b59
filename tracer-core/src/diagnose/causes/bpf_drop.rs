//! A BPF program dropped the packet, sent it astray, or refused the connection before there was one.

use itertools::Itertools as _;

use super::{Case, Cause, Explanation, Hypothesis};
use crate::{
    diagnose::{devices::Device, routing},
    journey::{HopKind, Journey, Outcome},
    model::{AttachedProgram, LinkRole, NetnsId, ProgramAttachment, Protocol, SocketEnd},
    words::{list, quote},
};

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    refused_in_connect(case, journey).or_else(|| dropped(case, journey))
}

/// A firewall's drop fails no TCP `connect()` this way: the kernel just sends again.
fn refused_in_connect(case: &Case, journey: &Journey) -> Option<Explanation> {
    let node = journey.end().node;
    let programs = &case.recording.host(node)?.connect_programs;
    let is_forbidden =
        matches!(journey.socket_end()?, SocketEnd::Failed(error) if error == "Operation not permitted");
    if !is_forbidden
        || programs.is_empty()
        || journey.hops.len() > 1
        || journey.probe.protocol != Protocol::Tcp
    {
        return None;
    }
    Hypothesis::on(node, Cause::BpfDrop, format!("a cgroup program refuses the connection in connect(), before there is a packet: {}.", list(programs)))
        .evidence([case.ending(journey)])
        .inferred()
        .advice("Ask whatever loaded that program: Cilium refuses a Service for which it knows no backend, as `cilium-dbg service list` shows.")
        .found()
}

/// Redirecting is what an eBPF data path does all day. It is a fault where the target leads nowhere.
pub fn redirected<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let end = journey.end();
    let entrance =
        journey.failing_leg().rfind(|hop| hop.kind == HopKind::Receive).filter(|hop| hop.is_beside(end))?;
    let (programs, device) = (case.programs_at(entrance), entrance.device?);
    let function = journey.drop().and_then(|(_, drop_info)| drop_info.function.as_deref());
    let whither = if function.is_some_and(|name| name.contains("redirect") || name.starts_with("__bpf_")) {
        "a device that cannot take them".to_owned()
    } else {
        let exit = journey
            .failing_leg()
            .rev()
            .take_while(|hop| hop.kind != HopKind::Receive)
            .filter(|hop| hop.kind == HopKind::Transmit)
            .last()?;
        let (link, (_, routed)) = (journey.link(exit)?, routing::next_hop(case, exit)?);
        let is_bridged = journey.link(entrance)?.bridge_port.is_some() && link.bridge_port.is_some();
        let leads_on = matches!(link.role, LinkRole::Uplink | LinkRole::Tunnel) || link.peer.is_some();
        (link.name != routed && !is_bridged && !leads_on).then(|| format!("{}, where they end", link.name))?
    };
    let removal = programs.iter().exactly_one().ok().and_then(|program| removal(program, device, "ingress"));
    let last_resort = if removal.is_some() { " If it is a leftover, remove it:" } else { "" };
    programs.first()?;
    Hypothesis::on(
        end.node,
        Cause::BpfDrop,
        format!(
            "a TC program on the ingress of {device} redirects the packets to {whither}: {}.",
            list(&programs)
        ),
    )
    .evidence([case.ending(journey)])
    .advice(format!("Restart whatever loaded that program, since it knows the wrong device.{last_resort}"))
    .run(removal.map(|command| case.command_in(end.node, end.netns, &command)))
    .found()
}

fn dropped<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let end = journey.end();
    let (node, netns, device, is_xdp, egress) = match journey.drop() {
        Some((_, drop_info))
            if drop_info.because(&["XDP"]) || drop_info.function.iter().any(|name| name.contains("xdp")) =>
        {
            (end.node, end.netns, end.device?, true, false)
        }
        Some((_, drop_info)) if drop_info.at_tc_ingress() => (end.node, end.netns, end.device?, false, false),
        Some((_, drop_info)) if drop_info.at_tc_egress() => (end.node, end.netns, end.device?, false, true),
        // A driver's XDP runs before the packet is received. It gives no reason, or frees no sk_buff at all.
        Some((_, drop_info))
            if drop_info.reason.is_none() && !journey.failing_leg().nth_back(1)?.is_beside(end) =>
        {
            (end.node, end.netns, end.device?, true, false)
        }
        None if journey.outcome == Outcome::Lost => {
            let (node, netns, link) =
                journey.next_device().filter(|(node, ..)| case.recording.saw_everything(node))?;
            (node, netns.id, link.name.as_str(), true, false)
        }
        _ => return None,
    };
    by_programs(case, journey, AttachPoint { node, netns, device, is_xdp, egress })?
        .observed_if(journey.drop().is_some())
        .found()
}

/// The programs on a device, any of which may have dropped a packet that no hook follows, such as ARP.
pub fn suspects(case: &Case, journey: &Journey, (node, netns, link): Device) -> Vec<Hypothesis> {
    let hook = |(is_xdp, egress)| AttachPoint { node, netns: netns.id, device: &link.name, is_xdp, egress };
    let hooks = [(true, false), (false, false), (false, true)].map(hook);
    hooks.into_iter().filter_map(|hook| Some(by_programs(case, journey, hook)?.inferred())).collect()
}

/// A place where programs are attached.
#[derive(Clone, Copy)]
struct AttachPoint<'a> {
    node: &'a str,
    netns: NetnsId,
    device: &'a str,
    is_xdp: bool,
    egress: bool,
}

fn by_programs(case: &Case, journey: &Journey, hook: AttachPoint) -> Option<Hypothesis> {
    let AttachPoint { node, netns, device, is_xdp, egress } = hook;
    let hooks = case.recording.device_hooks(node, netns, device)?;
    let programs = hooks
        .programs
        .iter()
        .filter(|each| each.egress == egress && (each.attachment == ProgramAttachment::Xdp) == is_xdp)
        .collect_vec();
    // The kernel does not say which of several kinds of filter it was.
    if programs.is_empty() || (!is_xdp && hooks.has_other_filters[usize::from(egress)]) {
        return None;
    }

    let direction = if egress { "egress" } else { "ingress" };
    let kind = if is_xdp { "an XDP" } else { "a TC" };
    let behind = case.recording.link(node, netns, device).and_then(|link| link.peer).unwrap_or(netns);
    let pod = case.pod_at(node, behind).map_or(String::new(), |pod| format!(" ({pod})"));
    let names = list(&programs);
    let removal = programs.iter().exactly_one().ok().and_then(|program| removal(program, device, direction));
    let advice = "Change that program's policy through whatever loaded it: for Cilium, `cilium-dbg monitor --type drop` gives its reason.";
    let last_resort = if removal.is_some() {
        " If it is a leftover, remove it. This lets through all that it stops:"
    } else {
        ""
    };
    let what = format!("{kind} program on the {direction} of {device}{pod} drops the packets: {names}.");
    let hypothesis = Hypothesis::on(node, Cause::BpfDrop, what)
        .evidence([case.ending(journey)])
        .advice(format!("{advice}{last_resort}"));
    Some(hypothesis.run(removal.map(|command| case.command_in(node, netns, &command))))
}

/// A tcx program is held by its loader's link, and no command takes it off.
fn removal(program: &AttachedProgram, device: &str, direction: &str) -> Option<String> {
    let device = quote(device);
    match program.attachment {
        ProgramAttachment::Filter { priority, handle } => {
            Some(format!("tc filter del dev {device} {direction} pref {priority} handle {handle} bpf"))
        }
        ProgramAttachment::Xdp => Some(format!(
            "sh -c {}",
            quote(&format!("ip link set dev {device} xdpgeneric off; ip link set dev {device} xdp off"))
        )),
        ProgramAttachment::Tcx => None,
    }
}
