//! A TC program sent the packet to a device that leads nowhere. Redirecting as such is no fault.

use itertools::Itertools as _;

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Mechanism};
use crate::{
    case::routing,
    journey::{Ending, HopKind, Journey, needs::Need},
    model::{AttachedProgram, LinkRole},
    words::list,
};

pub const RULE: CauseRule =
    CauseRule::new(Mechanism::Redirect, Endings::Except(&[Ending::Netfilter]), |case, journey| {
        Some(detect(case, journey)?.describe(case, journey).into())
    })
    .needs(&[Need::EntryDevice, Need::Networks]);

struct Redirect<'a> {
    device: &'a str,
    programs: Vec<&'a AttachedProgram>,
    /// `None` for one that could not take the packet.
    target: Option<&'a str>,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Redirect<'a>> {
    let end = journey.end();
    let entrance =
        journey.failing_leg().rfind(|hop| hop.kind == HopKind::Receive).filter(|hop| hop.is_beside(end))?;
    let (programs, device) = (case.programs_at(entrance), entrance.device?);
    let function = journey.drop().and_then(|(_, drop_info)| drop_info.function.as_deref());
    let target = if function.is_some_and(|name| name.contains("redirect") || name.starts_with("__bpf_")) {
        None
    } else {
        let exit = journey
            .failing_leg()
            .rev()
            .take_while(|hop| hop.kind != HopKind::Receive)
            .filter(|hop| hop.kind == HopKind::Transmit)
            .last()?;
        let (link, (_, routed)) = (journey.link(exit)?, routing::next_hop(journey, exit)?);
        let is_bridged = journey.link(entrance)?.bridge_port.is_some() && link.bridge_port.is_some();
        let leads_on = matches!(link.role, LinkRole::Uplink | LinkRole::Tunnel) || link.peer.is_some();
        Some((link.name != routed && !is_bridged && !leads_on).then_some(link.name.as_str())?)
    };
    (!programs.is_empty()).then_some(Redirect { device, programs, target })
}

impl Redirect<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let (end, device) = (journey.end(), self.device);
        let target = self
            .target
            .map_or("a device that cannot take them".to_owned(), |name| format!("{name}, where they end"));
        let removal = super::bpf_drop::removal(&self.programs, device)
            .map(|command| command.inside(case, end.node, end.netns));
        let what = format!(
            "a TC program on the ingress of {device} redirects the packets to {target}: {}.",
            list(&self.programs)
        );
        Hypothesis::on(end.node, Cause::BpfDrop, what)
            .key((
                "redirect",
                device,
                self.target,
                self.programs.iter().map(|each| (&each.name, each.id)).collect_vec(),
            ))
            .evidence([case.describe_end(journey)])
            .advice("That program redirects to the wrong device. Restart whatever loaded it.")
            .stopgap(case, "If it is a leftover, remove it:", removal)
    }
}
