//! A TC or XDP program dropped the packet.

use itertools::Itertools as _;

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::proposal::{Edits, Opens, Proposal},
    case::{devices::Device, neighbours},
    dataplane::{NodeView, Problem, Remedy},
    journey::{Ending, Journey, Outcome, needs::Need},
    model::{AttachedProgram, NetnsId},
    words::list,
};

pub const RULE: CauseRule =
    CauseRule::new(Of(Cause::BpfDrop), Endings::Except(&[Ending::Netfilter]), |case, journey| {
        Some(detect(case, journey)?.describe(case, journey).into())
    })
    .needs(&[Need::LastDevice]);

/// The programs of a netkit device are part of it, and cannot be listed as filters are.
pub const ON_NETKIT: CauseRule =
    CauseRule::new(Of(Cause::BpfDrop), Endings::Only(&[Ending::Program]), |case, journey| {
        let (hop, _) = journey.drop().filter(|(_, drop_info)| drop_info.at_netkit())?;
        let view = NodeView::at_end_of(journey);
        let what = format!(
            "the program of a pod's netkit device drops {}{}.",
            case.traffic_at(hop),
            case.inside(hop)
        );
        let advice =
            Some(view.remedy(case, &Problem::ProgramDrop(&[])).advice).filter(|advice| !advice.is_empty());
        let hypothesis = Hypothesis::on(hop.node, Cause::BpfDrop, what)
            .key("netkit")
            .evidence([case.describe_end(journey)].into_iter().chain(view.evidence(journey)))
            .advice(advice.unwrap_or_else(|| "Ask the CNI that made that device for its reason.".to_owned()));
        Some(hypothesis.into())
    });

/// No hook follows ARP, so only a drop of another packet shows that a program drops that too.
pub const OF_NEIGHBOUR_DISCOVERY: CauseRule =
    CauseRule::unproven(Of(Cause::BpfDrop), Endings::ON_A_HOST, |case, journey| {
        let programs = before_neighbour(case, journey).unwrap_or_default();
        programs.iter().map(|each| each.describe(case, journey).inferred()).collect()
    })
    .needs(&[Need::Networks]);

/// A place where programs are attached.
#[derive(Clone, Copy)]
struct AttachPoint<'a> {
    node: &'a str,
    netns: NetnsId,
    device: &'a str,
    is_xdp: bool,
    egress: bool,
}

struct Programs<'a> {
    at: AttachPoint<'a>,
    programs: Vec<&'a AttachedProgram>,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Programs<'a>> {
    let end = journey.end();
    let (node, netns, device, is_xdp, egress) = match journey.drop() {
        Some((_, drop_info)) if drop_info.at_netkit() || drop_info.at_queue() => return None,
        Some((_, drop_info)) if drop_info.at_xdp() => (end.node, end.netns, end.device?, true, false),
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
    programs_at(case, AttachPoint { node, netns, device, is_xdp, egress })
}

fn before_neighbour<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Vec<Programs<'a>>> {
    let (next, device) = neighbours::failed_to_resolve(case, journey)?;
    case.recording.owner(next)?;
    let points = |(node, netns, link): Device<'a>| {
        [(true, false), (false, false), (false, true)].map(|(is_xdp, egress)| AttachPoint {
            node,
            netns: netns.id,
            device: &link.name,
            is_xdp,
            egress,
        })
    };
    let crossed = neighbours::devices_between(case, journey, next, device).into_iter().flat_map(points);
    Some(crossed.filter_map(|at| programs_at(case, at)).collect())
}

fn programs_at<'a>(case: &Case<'a>, at: AttachPoint<'a>) -> Option<Programs<'a>> {
    let programs =
        case.recording.device_hooks(at.node, at.netns, at.device)?.sole_filters(at.is_xdp, at.egress);
    (!programs.is_empty()).then_some(Programs { at, programs })
}

impl Programs<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let AttachPoint { node, netns, device, is_xdp, egress } = self.at;
        let direction = if egress { "egress" } else { "ingress" };
        let kind = if is_xdp { "an XDP" } else { "a TC" };
        let behind = case.recording.link(node, netns, device).and_then(|link| link.peer).unwrap_or(netns);
        let pod = case.pod_at(node, behind);
        let place = pod.as_ref().map_or(String::new(), |pod| format!(" ({pod})"));
        let view = NodeView::of(case.recording, node);
        let Remedy { advice, .. } = view.remedy(case, &Problem::ProgramDrop(&self.programs));
        let removal = removal(&self.programs, device).map(|command| command.inside(case, node, netns));
        let what = format!(
            "{kind} program on the {direction} of {device}{place} drops the packets: {}.",
            list(&self.programs)
        );
        Hypothesis::on(node, Cause::BpfDrop, what)
            .key((
                is_xdp,
                egress,
                device,
                pod,
                self.programs.iter().map(|each| (&each.name, each.id)).collect_vec(),
            ))
            .evidence([case.describe_end(journey)])
            .evidence(view.evidence(journey))
            .observed_if(journey.drop().is_some())
            .advice(advice)
            .stopgap(case, "If it is a leftover, remove it:", removal)
    }
}

/// The command that takes a hook's only program off.
pub(super) fn removal(programs: &[&AttachedProgram], device: &str) -> Option<Proposal> {
    let program = *programs.iter().exactly_one().ok()?;
    let opens = Opens::new(format!("whatever {} stops at {device}", program.name), "any sender");
    Some(Proposal::opening(Edits::Program(program.clone()), program.removal(device)?, opens))
}
