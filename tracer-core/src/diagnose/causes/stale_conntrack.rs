//! A UDP client that keeps its port keeps its conntrack entry, and so a translation that no rule makes any more.

use std::net::SocketAddr;

use super::{Case, Cause, CauseRule, Endings, FAILURES_AND_STRAYS, Hypothesis, Of};
use crate::{
    case::proposal::{Edits, Proposal},
    dataplane::NodeView,
    journey::Journey,
    model::{Leg, Protocol, Service, TrackedFlow},
    words::list,
};

pub const RULE: CauseRule = CauseRule::new(Of(Cause::StaleConntrack), Endings::ANY, |case, journey| {
    Some(detect(case, journey)?.describe(case, journey).into())
})
.origins(FAILURES_AND_STRAYS);

struct StaleEntry<'a> {
    service: &'a Service,
    node: &'a str,
    entry: &'a TrackedFlow,
    /// Where the node's rules lead now.
    backends: Vec<SocketAddr>,
}

fn detect<'a>(case: &Case<'a>, journey: &Journey) -> Option<StaleEntry<'a>> {
    let ((service, port), flow) = (case.port(journey)?, journey.end().packet.flow);
    if flow.protocol != Protocol::Udp
        || journey.end().packet.leg != Leg::Request
        || port.may_use(flow.destination)
    {
        return None;
    }
    let (node, entry) = case.recording.tracked_flows().find(|(_, entry)| {
        entry.backend == flow.destination && [entry.client, entry.seen_as].contains(&flow.source)
    })?;
    // While the rules still lead there, a new entry would be as bad.
    let backends = NodeView::of(case.recording, node).backends(flow.protocol, entry.frontend)?;
    (!backends.is_empty() && !backends.contains(&entry.backend)).then_some(StaleEntry {
        service,
        node,
        entry,
        backends,
    })
}

impl StaleEntry<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Hypothesis {
        let &Self { service, node, entry, .. } = self;
        let proxy = NodeView::of(case.recording, node).service_proxy();
        let (name, frontend, backend) = (service.full_name(), entry.frontend, entry.backend);
        let what = if backend == frontend {
            format!(
                "an old conntrack entry keeps a client's packets for {name} from being translated at all."
            )
        } else {
            format!(
                "an old conntrack entry still sends a client's packets for {name} to {backend}, which is no \
                 longer its endpoint."
            )
        };
        let family = if frontend.is_ipv6() { " -f ipv6" } else { "" };
        Hypothesis::on(node, Cause::StaleConntrack, format!("{what} New clients are not affected."))
            .key((&name, backend))
            .evidence([
                format!(
                    "{node} has the entry UDP {} -> {frontend}, with replies from {backend}",
                    case.named(entry.client)
                ),
                format!(
                    "its rules now send to {}",
                    list(self.backends.iter().map(|&backend| case.named(backend)))
                ),
            ])
            .evidence(journey.drop().map(|_| case.describe_end(journey)))
            .advice(format!(
                "The entry lasts for as long as the client keeps sending from that port. {proxy} should \
                 have removed it when the endpoint went. Remove it:"
            ))
            .run(
                case,
                [Proposal::repair(
                    Edits::Cache,
                    format!(
                        "conntrack -D{family} -p udp --orig-dst {} --orig-port-dst {} --reply-src {}",
                        frontend.ip(),
                        frontend.port(),
                        backend.ip()
                    ),
                )],
            )
    }
}
