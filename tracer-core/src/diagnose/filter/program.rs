//! A drop by a TC, XDP, netkit or cgroup program.

use itertools::Itertools as _;

use super::FilterFault;
use crate::{
    case::Case,
    diagnose::Key,
    journey::{Journey, Outcome},
    model::{AttachedProgram, NetnsId},
};

/// A place where programs are attached.
#[derive(Clone, Copy)]
pub struct AttachPoint<'a> {
    pub node: &'a str,
    pub netns: NetnsId,
    pub device: &'a str,
    pub is_xdp: bool,
    pub egress: bool,
}

pub struct Programs<'a> {
    pub at: AttachPoint<'a>,
    pub programs: Vec<&'a AttachedProgram>,
}

impl Programs<'_> {
    /// The pod that the device is in, or leads to.
    pub fn pod(&self, case: &Case) -> Option<String> {
        let AttachPoint { node, netns, device, .. } = self.at;
        let behind = case.recording.link(node, netns, device).and_then(|link| link.peer);
        case.pod_at(node, behind.unwrap_or(netns))
    }

    pub fn identity(&self, case: &Case) -> Key {
        let programs = self.programs.iter().map(|each| (&each.name, each.id)).collect_vec();
        Key::of((self.at.is_xdp, self.at.egress, self.at.device, self.pod(case), programs))
    }
}

pub fn check<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<FilterFault<'a>> {
    if journey.drop().is_some_and(|(_, drop_info)| drop_info.at_netkit()) {
        return Some(FilterFault::Netkit);
    }
    if journey.was_refused_in_connect() {
        // A route or a routing rule gives the same errors.
        let is_routable = journey.lookup(journey.end(), true).is_none_or(|lookup| lookup.usable().is_some());
        let programs = &case.recording.host(journey.end().node)?.connect_programs;
        return is_routable.then_some(FilterFault::RefusedInConnect(programs));
    }
    at_the_end(case, journey).map(FilterFault::Programs)
}

/// The programs at the hook where the packet ended, if nothing else there can drop.
pub fn at_the_end<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Programs<'a>> {
    let at = attach_point(case, journey)?;
    let programs =
        case.recording.device_hooks(at.node, at.netns, at.device)?.sole_filters(at.is_xdp, at.egress);
    (!programs.is_empty()).then_some(Programs { at, programs })
}

fn attach_point<'a>(case: &Case, journey: &'a Journey<'a>) -> Option<AttachPoint<'a>> {
    let Some((hop, drop_info)) = journey.drop() else {
        // A driver's XDP runs before the packet is received, and may free no sk_buff at all.
        let (node, netns, link) = journey.next_device().filter(|_| journey.outcome == Outcome::Lost)?;
        let at = AttachPoint { node, netns: netns.id, device: &link.name, is_xdp: true, egress: false };
        return case.recording.saw_everything(node).then_some(at);
    };
    let at =
        AttachPoint { node: hop.node, netns: hop.netns, device: hop.device?, is_xdp: false, egress: false };
    if drop_info.at_tc_ingress() || drop_info.at_tc_egress() {
        return Some(AttachPoint { egress: drop_info.at_tc_egress(), ..at });
    }
    // Or it gives no reason.
    let died_on_arrival = drop_info.reason.is_none()
        && !drop_info.at_queue()
        && journey.failing_leg().nth_back(1).is_some_and(|before| !before.is_beside(hop));
    (drop_info.at_xdp() || died_on_arrival).then_some(AttachPoint { is_xdp: true, ..at })
}
