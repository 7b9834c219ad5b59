//! Whether the devices where a packet ended were in a state to hand it on.

pub mod bridge;
pub mod checksum;
pub mod forwarding;
pub mod link;
mod needed;

use itertools::Itertools as _;

use self::{
    bridge::UntrackedBridge,
    checksum::BadChecksum,
    forwarding::{ForwardingOff, Redirect, Redirector},
    link::Defect,
};
use super::{
    Blame, Cause, Divergence, Likeness, route,
    suspects::{self, Suspect, SuspectKind},
    tunnel,
};
use crate::{
    case::{Case, devices::Device},
    dataplane::{Meaning, NodeView, Problem},
    journey::{Ending, Hop, HopKind, Journey},
    model::{DropInfo, Link},
    ruleset::Rewrite,
};

pub enum DeviceFault<'a> {
    BadChecksum(BadChecksum<'a>),
    /// A device that the packet needed is in no state to hand it on.
    Defective(Device<'a>, Defect<'a>),
    /// It entered a virtual switch at this hop, and did not come out. `is_filtered` if a flow of the switch drops it.
    InSwitch {
        entrance: &'a Hop<'a>,
        is_filtered: bool,
    },
    Redirected(Redirect<'a>),
    ForwardingOff(ForwardingOff),
    UntrackedBridge(UntrackedBridge<'a>),
    /// A bridge sends nothing out of the port that it came in on, unless this port says so.
    HairpinOff(&'a Link),
    /// It had too little TTL from this hop on, and was in no loop. With what sets a TTL there.
    LowTtl(&'a Hop<'a>, Vec<Suspect<'a>>),
    /// The device's queueing discipline discarded it.
    Qdisc,
    /// Another node sent it at this hop, to a MAC that is not this node's. Any node is right to discard that.
    StrayFrame {
        sent: &'a Hop<'a>,
        drop_info: &'a DropInfo,
        suspects: Vec<Suspect<'a>>,
    },
    /// It went no further, with no drop, at a device where these are not as usual.
    Vanished(Vec<Suspect<'a>>),
    /// The socket gave this error before there was a packet, in a namespace where these are not as usual.
    NeverSent(&'a str, Vec<Suspect<'a>>),
    /// Any other drop, for which there is only the kernel's own reason.
    Other(&'a DropInfo, Vec<Suspect<'a>>),
}

/// In the order in which a node handles a packet.
pub fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Divergence<'a>> {
    // A packet that another network's route has drawn never needed the device at fault.
    let defective =
        || link::defective(case, journey).filter(|_| !route::is_drawn_by_another_network(case, journey));
    if let Some(fault) = checksum::check(case, journey)
        .map(DeviceFault::BadChecksum)
        .or_else(|| defective().map(|(device, defect)| DeviceFault::Defective(device, defect)))
    {
        return Some(Divergence::Device(fault));
    }
    in_switch(case, journey).or_else(|| tunnel::check_devices(case, journey)).or_else(|| {
        forwarding::redirected(case, journey)
            .map(DeviceFault::Redirected)
            .or_else(|| forwarding::turned_off(case, journey).map(DeviceFault::ForwardingOff))
            .or_else(|| bridge::untracked(case, journey).map(DeviceFault::UntrackedBridge))
            .or_else(|| bridge::port_without_hairpin(case, journey).map(DeviceFault::HairpinOff))
            .or_else(|| low_ttl(case, journey))
            .map(Divergence::Device)
    })
}

pub fn check_uplinks<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<DeviceFault<'a>> {
    link::misaddressed_uplink(case, journey).map(|(uplink, defect)| DeviceFault::Defective(uplink, defect))
}

fn low_ttl<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<DeviceFault<'a>> {
    forwarding::low_ttl(journey)
        .map(|hop| DeviceFault::LowTtl(hop, suspects::rewriting(case, hop, Rewrite::Ttl)))
}

fn in_switch<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Divergence<'a>> {
    if !matches!(journey.ending(), Ending::Switch | Ending::Netfilter) {
        return None;
    }
    let witness = replayed_like(case, journey).unwrap_or(journey);
    let entrance = witness.ended_in_switch().filter(|hop| hop.device.is_some())?;
    let is_filtered =
        NodeView::of(case.recording, entrance.node).meanings(witness).contains(&Meaning::Filter);
    Some(
        Divergence::Device(DeviceFault::InSwitch { entrance, is_filtered })
            .witnessed_by(witness, Likeness::SamePlace),
    )
}

/// Some packets cannot be replayed, such as a pod's to itself. A filter that stops others on the same switch, on their way
/// to the same port, speaks for them.
fn replayed_like<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<&'a Journey<'a>> {
    let view = NodeView::of(case.recording, journey.ended_in_switch()?.node);
    let is_alike = |each: &&'a Journey<'a>| {
        each.destination() == journey.destination()
            && each.ended_in_switch().is_some_and(|hop| hop.node == view.name)
            && view.meanings(each).contains(&Meaning::Filter)
    };
    case.journeys.iter().find(is_alike).filter(|_| view.meanings(journey) == [Meaning::PossiblyPolicy])
}

/// For a full-size probe on a path that carries at most `passes` bytes: what sets that limit.
pub fn check_size<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>, passes: u32) -> Option<DeviceFault<'a>> {
    let by_qdisc = other_drop(case, journey).filter(|fault| matches!(fault, DeviceFault::Qdisc));
    by_qdisc.or_else(|| low_ttl(case, journey)).or_else(|| {
        link::too_narrow(case, journey, passes).map(|(device, defect)| DeviceFault::Defective(device, defect))
    })
}

/// A packet that stopped inside a node which would have shown its next step, where something is not as usual.
pub fn vanished<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<DeviceFault<'a>> {
    let end = journey.end();
    if let Some(error) = journey.error_without_packet() {
        let suspects = suspects::of(case, journey);
        return (!suspects.is_empty()).then_some(DeviceFault::NeverSent(error, suspects));
    }
    let has_stopped = journey.has_unreported_drop() && matches!(end.kind, HopKind::Transmit | HopKind::Flood);
    let mut suspects = has_stopped.then(|| suspects::of(case, journey))?;
    // Nodes differ in many harmless settings, and nothing else speaks for this place.
    suspects.retain(|suspect| !matches!(suspect.kind, SuspectKind::Setting { .. }));
    (!suspects.is_empty()).then_some(DeviceFault::Vanished(suspects))
}

/// A drop that no decision accounts for.
pub fn other_drop<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<DeviceFault<'a>> {
    let (hop, drop_info) =
        journey.drop().filter(|_| !matches!(journey.ending(), Ending::Queue | Ending::Delivered(_)))?;
    // Without a reason this may be a copy's end, and the packet's own unseen.
    if drop_info.reason.is_none() && !case.recording.saw_everything(hop.node) {
        return None;
    }
    let was_on_its_way_out =
        journey.failing_leg().nth_back(1).is_some_and(|hop| hop.kind == HopKind::Transmit);
    let is_by_qdisc = drop_info.by_qdisc() && (drop_info.reason.is_some() || was_on_its_way_out);
    let netns = case.recording.host(hop.node).and_then(|host| host.netns(hop.netns));
    // A device without a carrier is given a qdisc that drops everything.
    let dead = netns.zip(journey.link(hop)).filter(|(_, link)| is_by_qdisc && !link.carrier);
    Some(if let Some((netns, link)) = dead {
        DeviceFault::Defective((hop.node, netns, link), Defect::NoCarrier)
    } else if is_by_qdisc {
        DeviceFault::Qdisc
    } else if let Some(sent) = link::sender_of_stray_frame(journey).filter(|sent| sent.node != hop.node) {
        DeviceFault::StrayFrame { sent, drop_info, suspects: suspects::of(case, journey) }
    } else {
        DeviceFault::Other(drop_info, suspects::of(case, journey))
    })
}

impl<'a> DeviceFault<'a> {
    pub fn blame(&self, case: &Case, journey: &'a Journey<'a>) -> Blame<'a> {
        let end = journey.end();
        let was_dropped = journey.drop().is_some();
        let pod = || case.pod_at(end.node, end.netns);
        match self {
            Self::BadChecksum(bad) => {
                Blame::on(bad.sender, Cause::BadChecksum).key(bad.device).observed_if(bad.was_seen)
            }
            Self::Defective((node, netns, link), defect) => {
                let cause = match defect {
                    Defect::Down | Defect::NoCarrier => Cause::LinkDown,
                    Defect::SmallMtu(_) => Cause::Mtu,
                    _ => Cause::LinkMisconfigured,
                };
                let pod = case.pod_at(node, link.peer.unwrap_or(netns.id));
                Blame::on(node, cause).key((&link.name, pod, std::mem::discriminant(defect))).inferred()
            }
            Self::InSwitch { entrance, is_filtered: true } => {
                let filter = NodeView::of(case.recording, entrance.node)
                    .remedy(case, &Problem::SwitchDrop(journey))
                    .detail;
                Blame::on(entrance.node, Cause::Firewall).key(filter)
            }
            Self::InSwitch { entrance, is_filtered: false } => {
                Blame::on(entrance.node, Cause::KernelDrop).key("switch").observed_if(was_dropped).located()
            }
            Self::Redirected(Redirect { device, author: Redirector::Programs(programs), target }) => {
                let programs = programs.iter().map(|each| (&each.name, each.id)).collect_vec();
                Blame::on(end.node, Cause::BpfDrop).key(("redirect", device, target, programs))
            }
            Self::Redirected(Redirect { device, target, .. }) => {
                Blame::on(end.node, Cause::Misrouted).key((device, target))
            }
            Self::Vanished(_) => {
                Blame::on(end.node, Cause::KernelDrop).key(("vanished", pod())).inferred().located()
            }
            Self::NeverSent(..) => {
                Blame::on(end.node, Cause::KernelDrop).key(("never sent", pod())).located()
            }
            Self::ForwardingOff(off) => {
                Blame::on(end.node, Cause::ForwardingOff).key((&off.setting, pod())).observed_if(was_dropped)
            }
            Self::UntrackedBridge(bridge) => Blame::on(bridge.node, Cause::BridgeNetfilterOff)
                .key((bridge.bridge, bridge.is_module_loaded.then_some(bridge.setting))),
            Self::HairpinOff(_) => Blame::on(end.node, Cause::HairpinOff).observed_if(was_dropped),
            Self::LowTtl(hop, _) => Blame::on(hop.node, Cause::KernelDrop).key("ttl"),
            Self::Qdisc => Blame::on(end.node, Cause::KernelDrop).key((end.device, pod())),
            Self::StrayFrame { sent, .. } => Blame::elsewhere(Cause::KernelDrop)
                .key("stray frame")
                .involving([sent.node, end.node])
                .located(),
            Self::Other(drop_info, _) => Blame::on(end.node, Cause::KernelDrop)
                .key((pod(), drop_info))
                // That no rule did it follows only from the silence of the rule trace.
                .observed_if(!drop_info.by_netfilter())
                .located(),
        }
    }
}
