//! The node drops what comes in on another device than it would answer by. That goes for ARP
//! requests too, so the sender may see only a neighbour that does not answer.

use std::net::IpAddr;

use super::{Case, Cause, Explanation, Hypothesis, neighbour_unreachable::failed_to_resolve};
use crate::{
    diagnose::routing::{self, sysctl},
    journey::Journey,
    model::NetnsId,
};

const STRICT: u64 = 1;
const LOOSE: u64 = 2;

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let (end, flow) = (journey.end(), journey.end().packet.outer());
    let was_seen =
        journey.drop().is_some_and(|(_, drop_info)| drop_info.is(&["IP_RPFILTER"], &["ip_rcv_finish_core"]));
    let hypothesis = if was_seen {
        refusal(
            case,
            end.node,
            end.netns,
            routing::arrival_device(journey, end)?,
            (flow.source.ip(), flow.destination.ip()),
        )?
    } else {
        let (next, device) = failed_to_resolve(case, journey)?;
        let asker = case
            .recording
            .link(end.node, end.netns, device)?
            .addresses
            .iter()
            .find(|own| own.contains(&next))?
            .addr();
        let owner = case.recording.owner(next)?;
        refusal(case, owner.name, owner.netns.id, &owner.netns.link_with(next)?.name, (asker, next))?
    };
    hypothesis.evidence([case.ending(journey)]).observed_if(was_seen).found()
}

fn refusal(
    case: &Case,
    node: &str,
    netns: NetnsId,
    arrival: &str,
    (from, to): (IpAddr, IpAddr),
) -> Option<Hypothesis> {
    let network = case.recording.network(node, netns).filter(|_| from.is_ipv4())?;
    let setting = format!("net/ipv4/conf/{arrival}/rp_filter");
    // The kernel goes by the higher of the two.
    let (own, general) = (network.setting(&setting)?, network.setting("net/ipv4/conf/all/rp_filter")?);
    let back = network.lookup(Some(to), from).usable()?;
    let departure = back.device.as_ref().filter(|device| *device != arrival && own.max(general) == STRICT)?;
    let what = format!(
        "the strict reverse-path check (rp_filter=1) drops packets from {from}: they come in on {arrival}, and the way back is through {departure}."
    );
    let hypothesis = Hypothesis::on(node, Cause::RpFilter, what)
        .key(format!("{arrival} {departure}"))
        .evidence([format!("on {node}, rp_filter is {own} for {arrival} and {general} for all; the route back is `{back}`")])
        .advice("Make both directions use one device. Or loosen the check on that device, which lets it take forged sources from any network that the node has a route to:")
        .run([case.command_in(node, netns, &sysctl(&setting, LOOSE))]);
    Some(hypothesis)
}
