//! The connection tracking table has no room for the packet's connection.

use super::{Case, Cause, Explanation, Hypothesis};
use crate::{
    diagnose::routing::sysctl,
    journey::{Journey, rules},
};

const LIMIT: &str = "net/netfilter/nf_conntrack_max";
/// What kube-proxy sets on the smallest node.
const USUAL_LIMIT: u64 = 131_072;

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let (hop, _) = journey.drop().filter(|(_, drop_info)| drop_info.by_netfilter())?;
    let network = case.network(hop)?;
    let (count, limit) = (network.setting("net/netfilter/nf_conntrack_count")?, network.setting(LIMIT)?);
    // Some entries have expired since the drop. A limit of zero is none.
    if limit == 0 || count < limit - limit / 50 || rules::rule_behind(case.recording, hop).is_some() {
        return None;
    }
    let place = case.inside(hop);
    Hypothesis::on(hop.node, Cause::ConntrackFull, format!("the conntrack table{place} is full, so the kernel drops packets that start a connection."))
        .evidence([format!("{} has {count} entries{place}, and net.netfilter.nf_conntrack_max is {limit}", hop.node), case.ending(journey)])
        .observed_if(rules::are_traced(case.recording, hop.node))
        .advice("Raise the limit, and kube-proxy's conntrack.maxPerCore too, or its next start sets the old one. Each entry takes about 300 bytes. `conntrack -L` shows who fills the table.")
        .run([sysctl(LIMIT, limit.saturating_mul(2).max(USUAL_LIMIT))])
        .found()
}
