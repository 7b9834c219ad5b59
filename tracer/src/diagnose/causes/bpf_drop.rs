//! A TC or XDP program dropped the packet.

use itertools::Itertools as _;

use super::{Blame, Case, Cause, Explanation};
use crate::{
    journey::{Journey, Outcome},
    model::{AttachedProgram, ProgramAttachment},
    words::{list, quote},
};

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let end = journey.end();
    let (node, netns, device, is_xdp, egress) = match journey.drop() {
        Some((_, freed))
            if freed.because(&["XDP"]) || freed.function.iter().any(|name| name.contains("xdp")) =>
        {
            (end.node, end.netns, end.device?, true, false)
        }
        Some((_, freed)) if freed.because(&["TC_INGRESS"]) => {
            (end.node, end.netns, end.device?, false, false)
        }
        Some((_, freed)) if freed.because(&["TC_EGRESS"]) => (end.node, end.netns, end.device?, false, true),
        // A driver's XDP runs before the packet is received. It gives no reason, or frees no sk_buff at all.
        Some((_, freed)) if freed.reason.is_none() && !journey.failing_leg().nth_back(1)?.is_beside(end) => {
            (end.node, end.netns, end.device?, true, false)
        }
        None if journey.outcome == Outcome::Lost => {
            let (node, netns, link) =
                journey.next_device().filter(|(node, ..)| case.recording.saw_everything(node))?;
            (node, netns.id, link.name.as_str(), true, false)
        }
        _ => return None,
    };
    let attached = &case.recording.device_hooks(node, netns, device)?.programs;
    let programs = attached
        .iter()
        .filter(|each| each.egress == egress && (each.attachment == ProgramAttachment::Xdp) == is_xdp)
        .collect_vec();
    if programs.is_empty() {
        return None;
    }

    let direction = if egress { "egress" } else { "ingress" };
    let kind = if is_xdp { "an XDP" } else { "a TC" };
    let behind = case.recording.link(node, netns, device).and_then(|link| link.peer).unwrap_or(netns);
    let pod = case.pod_at(node, behind).map_or(String::new(), |pod| format!(" ({pod})"));
    let names = list(
        programs
            .iter()
            .map(|each| each.id.map_or(each.name.clone(), |id| format!("{} (id {id})", each.name))),
    );
    let removal = programs.iter().exactly_one().ok().and_then(|program| removal(program, device, direction));
    let advice = "Change that program's policy through whatever loaded it: for Cilium, `cilium-dbg monitor --type drop` gives its reason.";
    let last_resort = if removal.is_some() {
        " If it is a leftover, remove it. This lets through all that it stops:"
    } else {
        ""
    };
    Blame::on(
        node,
        Cause::BpfDrop,
        format!("{kind} program on the {direction} of {device}{pod} drops the packets: {names}."),
    )
    .evidence([case.ending(journey)])
    .observed_if(journey.drop().is_some())
    .advice(format!("{advice}{last_resort}"))
    .run(removal.map(|command| case.command_in(node, netns, &command)))
    .found()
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
