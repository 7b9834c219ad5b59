//! Two new connections claimed one tuple, and conntrack dropped the first packet of the later one.

use super::{Case, Cause, CauseRule, Endings, Hypothesis, Of, SEEN_FAILURES};
use crate::{
    journey::{HopKind, Journey, Translation, needs::Need, rules},
    model::{Host, KernelCheck, Leg, PacketKind},
    words::packets,
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::ConntrackClash), Endings::NETFILTER, |case, journey| {
    let was_traced = rules::are_traced(case.recording, journey.end().node);
    Some(describe(case, journey, detect(case, journey)?).observed_if(was_traced).into())
})
.origins(SEEN_FAILURES)
.needs(&[Need::DroppingRule]);

pub const OF_A_PROBE: CauseRule =
    CauseRule::new(Of(Cause::ConntrackClash), Endings::NETFILTER, |case, journey| {
        let was_refused = case.stopped_by(journey) == Some(&KernelCheck::ConntrackInsert);
        let evidence = format!("conntrack on {} refused to add the connection", journey.end().node);
        was_refused.then(|| describe(case, journey, evidence).into())
    });

/// The evidence, for real packets.
fn detect(case: &Case, journey: &Journey) -> Option<String> {
    let hop = Some(journey.end()).filter(|hop| journey.is_in_host_netns(hop))?;
    let (part, kind) = (case.recording.part.as_ref()?, hop.sighting?.sample?.kind);
    let may_be_first = hop.is_plain_request() && matches!(kind, PacketKind::Opening | PacketKind::Datagram);
    // The counter must account for these drops, and not merely have moved.
    let is_counted = part.clashes > 0 && part.clashes >= part.packets / 2;
    if !may_be_first || !is_counted || rules::rule_behind(case.recording, hop).is_some() {
        return None;
    }
    let drops = packets(part.packets, false);
    Some(format!(
        "insert_failed on {} grew by {} while {drops} were dropped in this way",
        hop.node, part.clashes
    ))
}

fn describe(case: &Case, journey: &Journey, evidence: String) -> Hypothesis {
    let hop = journey.end();
    let is_nodes = |host: &Host| host.netns.has(hop.packet.flow.source.ip());
    let is_masqueraded = case.recording.host(hop.node).is_some_and(is_nodes)
        || journey
            .leg(Leg::Request)
            .any(|each| matches!(each.kind, HopKind::Translate(Translation::Snat, _)));
    let advice = if is_masqueraded {
        "Source NAT finds no free port, or picks one that another connection takes at the same moment. Give \
         the SNAT or MASQUERADE rule the whole port range and --random-fully, or more addresses, and make \
         the clients reuse their connections."
    } else {
        "Two packets from one port started a connection at the same moment, as a resolver's A and AAAA \
         queries do. Set `options single-request-reopen` in the pods' dnsConfig, or run NodeLocal DNSCache."
    };
    let what = format!(
        "new connections to {} clash in conntrack: their addresses and ports are taken, so their first \
         packet is dropped. The client stalls until it sends again, after 1 s for TCP and 5 s for DNS.",
        case.named(hop.packet.flow.destination)
    );
    Hypothesis::on(hop.node, Cause::ConntrackClash, what)
        .key(is_masqueraded)
        .evidence([evidence, case.describe_end(journey)])
        .advice(advice)
}
