//! The ARP or ND table has no room. Such a node can neither send to a new neighbour nor answer one.

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::{neighbours, routing::sysctl},
    journey::{Journey, needs::Need},
    model::NeighbourTable,
};

pub const RULE: CauseRule =
    CauseRule::new(Of(Cause::NeighbourTableFull), Endings::ON_A_HOST, |case, journey| {
        Some(detect(case, journey)?.describe(case, journey).into())
    })
    .needs(&[Need::Networks]);

const ROOMY_LIMIT: u64 = 8192;

struct FullTable<'a> {
    node: &'a str,
    table: &'a NeighbourTable,
    was_seen: bool,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<FullTable<'a>> {
    let end = journey.end();
    let was_seen = journey.drop().is_some_and(|(_, drop_info)| {
        drop_info.is(&["NEIGH_CREATEFAIL"], &["ip_finish_output2", "ip6_finish_output2"])
    });
    let (node, ipv6) = if was_seen {
        (end.node, end.packet.outer().destination.is_ipv6())
    } else {
        let (next, device) = neighbours::failed_to_resolve(case, journey)?;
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
    (table.overflows > 0 && (table.entries >= table.limit || was_seen)).then_some(FullTable {
        node,
        table,
        was_seen,
    })
}

impl FullTable<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let &Self { node, table, was_seen } = self;
        let (name, family) = if table.ipv6 { ("IPv6 neighbour", "ipv6") } else { ("ARP", "ipv4") };
        let setting = |level: u8| format!("net/{family}/neigh/default/gc_thresh{level}");
        let limit = (4 * u64::from(table.limit)).max(ROOMY_LIMIT);
        Hypothesis::on(
            node,
            Cause::NeighbourTableFull,
            format!(
                "the {name} table is full, so the kernel drops packets for any neighbour that is not in it."
            ),
        )
        .key(table.ipv6)
        .evidence([
            format!(
                "{node} and its pods have {} entries, and {} is {}",
                table.entries,
                setting(3).replace('/', "."),
                table.limit
            ),
            case.describe_end(journey),
        ])
        .observed_if(was_seen)
        .advice("Raise the limits, and keep them in /etc/sysctl.d. All pods of a node share the one table.")
        .run(case, [sysctl(&setting(3), limit), sysctl(&setting(2), limit / 2)])
    }
}
