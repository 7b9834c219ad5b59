//! A node forgot an idle connection and translated its next packet anew, so the server did not know it.

use super::{Case, Cause, CauseRule, Endings, Explanation, Hypothesis, Of};
use crate::{
    case::routing::sysctl,
    journey::{Hop, HopKind, Journey, Origin, needs::Need},
    model::Symptom,
    packets,
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::ConntrackExpired), Endings::ANY, |case, journey| {
    let hop = translator(journey)?;
    let seconds = case
        .network(hop)
        .and_then(|network| network.setting(TIMEOUT))
        .filter(|&seconds| seconds < KEEP_ALIVE);
    Some(seconds.map_or(Explanation::Undecided, |seconds| describe(case, journey, hop, seconds).into()))
})
.origins(&[Origin::Seen(Symptom::Reset)])
.needs(&[Need::Networks]);

const TIMEOUT: &str = "net/netfilter/nf_conntrack_tcp_timeout_established";
/// Linux waits this many seconds before its first keep-alive.
const KEEP_ALIVE: u64 = 7200;
/// What kube-proxy sets.
const USUAL: u64 = 86_400;

/// Where the connection is translated, if the server reset it for want of a socket.
pub fn translator<'j, 'a>(journey: &'j Journey<'a>) -> Option<&'j Hop<'a>> {
    let first = &journey.hops[0];
    let is_servers = journey
        .recording
        .owner(first.packet.flow.source.ip())
        .is_some_and(|owner| owner.netns.id == first.netns);
    let has_no_socket = is_servers && packets::lacks_ack(&first.sighting?.capture) == Some(true);
    // No hook shows a reply being translated back for a node's own client.
    let is_for_a_service =
        journey.recording.setup.as_ref().is_some_and(|setup| setup.subject.service.is_some());
    let for_nodes_own = journey.hops.last().filter(|hop| is_for_a_service && journey.is_in_host_netns(hop));
    journey
        .hops
        .iter()
        .rfind(|hop| matches!(hop.kind, HopKind::Translate(..)))
        .or(for_nodes_own)
        .filter(|_| has_no_socket)
}

fn describe(case: &Case, journey: &Journey, hop: &Hop, seconds: u64) -> Hypothesis {
    let flow = journey.hops[0].packet.flow;
    let what = format!(
        "conntrack forgets a connection after {seconds} s without a packet. The next packet is translated \
         as if it were new, so {} does not recognise the connection and resets it.",
        case.named(flow.source)
    );
    Hypothesis::on(hop.node, Cause::ConntrackExpired, what)
        .evidence([
            format!("on {}, nf_conntrack_tcp_timeout_established is {seconds}", hop.node),
            format!(
                "the server had no socket for {}, and {} translates that connection",
                flow.destination, hop.node
            ),
        ])
        .inferred()
        .advice(
            "Raise the time-out, here and in whatever sets it, such as kube-proxy's \
             conntrack.tcpEstablishedTimeout. Or have the clients send keep-alives more often.",
        )
        .run(case, [sysctl(TIMEOUT, USUAL).inside(case, hop.node, hop.netns)])
}
