//! The node drops what comes in on another device than it would answer by. That goes for ARP
//! requests too, so the sender may see only a neighbour that does not answer.

use std::net::IpAddr;

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::proposal::Opens,
    case::{
        neighbours,
        routing::{arrival_device, sysctl},
    },
    journey::{Journey, needs::Need},
    model::{NetnsId, Route},
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::RpFilter), Endings::ON_A_HOST, |case, journey| {
    Some(detect(case, journey)?.describe(case, journey).into())
})
.needs(&[Need::Networks]);

const STRICT: u64 = 1;
const LOOSE: u64 = 2;

struct Asymmetry<'a> {
    node: &'a str,
    netns: NetnsId,
    from: IpAddr,
    arrival: &'a str,
    departure: &'a str,
    back: &'a Route,
    /// The setting for that device, and for all.
    values: (u64, u64),
    was_seen: bool,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Asymmetry<'a>> {
    let (end, flow) = (journey.end(), journey.end().packet.outer());
    let was_seen =
        journey.drop().is_some_and(|(_, drop_info)| drop_info.is(&["IP_RPFILTER"], &["ip_rcv_finish_core"]));
    let (node, netns, arrival, from, to) = if was_seen {
        (end.node, end.netns, arrival_device(journey, end)?, flow.source.ip(), flow.destination.ip())
    } else {
        let (next, device) = neighbours::failed_to_resolve(case, journey)?;
        let asker = case
            .recording
            .link(end.node, end.netns, device)?
            .addresses
            .iter()
            .find(|own| own.contains(&next))?
            .addr();
        let owner = case.recording.owner(next)?;
        (owner.name, owner.netns.id, owner.netns.link_with(next)?.name.as_str(), asker, next)
    };
    let network = case.recording.network(node, netns).filter(|_| from.is_ipv4())?;
    // The kernel goes by the higher of the two.
    let (own, general) = (network.setting(&setting(arrival))?, network.setting(&setting("all"))?);
    let back = network.lookup(Some(to), from).usable()?;
    let departure = back.device.as_ref().filter(|device| *device != arrival && own.max(general) == STRICT)?;
    Some(Asymmetry { node, netns, from, arrival, departure, back, values: (own, general), was_seen })
}

fn setting(device: &str) -> String {
    format!("net/ipv4/conf/{device}/rp_filter")
}

impl Asymmetry<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let &Self { node, netns, from, arrival, departure, back, values: (own, general), was_seen } = self;
        let what = format!(
            "the strict reverse-path check (rp_filter=1) drops packets from {from}: they come in on \
             {arrival}, and the way back is through {departure}."
        );
        Hypothesis::on(node, Cause::RpFilter, what)
            .key((arrival, departure))
            .evidence([format!(
                "on {node}, rp_filter is {own} for {arrival} and {general} for all; the route back is \
                 `{back}`"
            )])
            .evidence([case.describe_end(journey)])
            .observed_if(was_seen)
            .advice("Make both directions use one device. Or loosen the check on that device:")
            .run(
                case,
                [sysctl(&setting(arrival), LOOSE)
                    .which_opens(Opens::new(
                        format!("the device {arrival}"),
                        "senders that forge an address which the node has a route to",
                    ))
                    .inside(case, node, netns)],
            )
    }
}
