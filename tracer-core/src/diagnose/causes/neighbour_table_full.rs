//! The ARP or ND table has no room. Such a node can neither send to a new neighbour nor answer one.

use super::{Case, Cause, Explanation, Hypothesis, neighbour_unreachable::failed_to_resolve};
use crate::{diagnose::routing::sysctl, journey::Journey};

const ROOMY_LIMIT: u64 = 8192;

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let end = journey.end();
    let was_seen = journey.drop().is_some_and(|(_, drop_info)| {
        drop_info.is(&["NEIGH_CREATEFAIL"], &["ip_finish_output2", "ip6_finish_output2"])
    });
    let (node, ipv6) = if was_seen {
        (end.node, end.packet.outer().destination.is_ipv6())
    } else {
        let (next, device) = failed_to_resolve(case, journey)?;
        let owner = case
            .recording
            .owner(next)
            .filter(|owner| owner.netns.link_with(next).is_some_and(|link| link.carrier))?;
        case.recording.link(end.node, end.netns, device).filter(|link| link.carrier)?;
        (owner.name, next.is_ipv6())
    };
    let table =
        case.recording.host_network(node)?.neighbour_tables.iter().find(|table| table.ipv6 == ipv6)?;
    // Entries may have gone since a drop, which is proof enough by itself.
    if table.overflows == 0 || (table.entries < table.limit && !was_seen) {
        return None;
    }
    let (name, family) = if ipv6 { ("IPv6 neighbour", "ipv6") } else { ("ARP", "ipv4") };
    let setting = |level: u8| format!("net/{family}/neigh/default/gc_thresh{level}");
    let limit = (4 * u64::from(table.limit)).max(ROOMY_LIMIT);
    Hypothesis::on(
        node,
        Cause::NeighbourTableFull,
        format!("the {name} table is full, so the kernel drops packets for any neighbour that is not in it."),
    )
    .evidence([
        format!(
            "{node} and its pods have {} entries, and {} is {}",
            table.entries,
            setting(3).replace('/', "."),
            table.limit
        ),
        case.ending(journey),
    ])
    .observed_if(was_seen)
    .advice("Raise the limits, and keep them in /etc/sysctl.d. All pods of a node share the one table.")
    .run([sysctl(&setting(3), limit), sysctl(&setting(2), limit / 2)])
    .found()
}
