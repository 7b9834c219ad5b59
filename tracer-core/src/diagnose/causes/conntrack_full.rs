//! The connection tracking table has no room for the packet's connection.

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of};
use crate::{
    case::routing::sysctl,
    dataplane::{NodeView, Problem},
    journey::{Journey, needs::Need, rules},
    model::KernelCheck,
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::ConntrackFull), Endings::NETFILTER, |case, journey| {
    Some(detect(case, journey)?.describe(case, journey).into())
})
.needs(&[Need::DroppingRule, Need::Networks]);

const LIMIT: &str = "net/netfilter/nf_conntrack_max";
/// What the smallest node of a cluster usually has.
const USUAL_LIMIT: u64 = 131_072;

struct FullTable {
    count: u64,
    limit: u64,
    was_seen: bool,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<FullTable> {
    let (hop, check) = (journey.end(), case.stopped_by(journey));
    if check.is_some_and(|check| *check != KernelCheck::Conntrack) {
        return None;
    }
    let was_seen = check.is_some() || journey.was_traced_at(hop);
    let network = case.network(hop)?;
    let (count, limit) = (network.setting("net/netfilter/nf_conntrack_count")?, network.setting(LIMIT)?);
    // Some entries have expired since the drop. A limit of zero is none.
    let is_full = limit != 0 && count >= limit - limit / 50;
    (is_full && rules::rule_behind(case.recording, hop).is_none()).then_some(FullTable {
        count,
        limit,
        was_seen,
    })
}

impl FullTable {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let (&Self { count, limit, was_seen }, hop) = (self, journey.end());
        let (node, place) = (hop.node, case.inside(hop));
        let raise = NodeView::of(case.recording, node).remedy(case, &Problem::ConntrackFull).advice;
        let what = format!(
            "the conntrack table{place} is full, so the kernel drops packets that start a connection."
        );
        let entries =
            format!("{node} has {count} entries{place}, and net.netfilter.nf_conntrack_max is {limit}");
        Hypothesis::on(node, Cause::ConntrackFull, what)
            .key(case.pod_at(node, hop.netns))
            .evidence([entries, case.describe_end(journey)])
            .observed_if(was_seen)
            .advice(format!(
                "{raise} Each entry takes about 300 bytes. `conntrack -L` shows who fills the table."
            ))
            .run(case, [sysctl(LIMIT, limit.saturating_mul(2).max(USUAL_LIMIT))])
    }
}
