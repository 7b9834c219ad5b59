//! A UDP client that keeps its port keeps its conntrack entry, and so a translation that no rule makes any more.

use super::{Case, Cause, Explanation, Hypothesis};
use crate::{
    diagnose::Note,
    journey::Journey,
    model::{Leg, Protocol},
    words::list,
};

pub fn explain<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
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
    let frontends = &case.recording.proxy_rules(node)?.frontends;
    let backends = || {
        frontends
            .iter()
            .filter(|each| each.serves(flow.protocol, entry.frontend))
            .flat_map(|each| &each.backends)
    };
    if backends().next().is_none() || backends().any(|&backend| backend == entry.backend) {
        return None;
    }

    let (name, frontend, backend) = (service.full_name(), entry.frontend, entry.backend);
    let what = if backend == frontend {
        format!("an old conntrack entry keeps a client's packets for {name} from being translated at all.")
    } else {
        format!(
            "an old conntrack entry still sends a client's packets for {name} to {backend}, which is no longer its endpoint."
        )
    };
    let family = if frontend.is_ipv6() { " -f ipv6" } else { "" };
    Hypothesis::on(node, Cause::StaleConntrack, format!("{what} New clients get through, so a probe would too."))
        .key(format!("{name} {backend}"))
        .evidence([
            format!("{node} has the entry UDP {} -> {frontend}, with replies from {backend}", case.named(entry.client)),
            format!("its rules now send to {}", list(backends().map(|&backend| case.named(backend)))),
        ])
        .evidence(journey.drop().map(|_| case.ending(journey)))
        .advice("The entry lasts for as long as the client keeps sending from that port. kube-proxy should have removed it when the endpoint went. Remove it:")
        .run([format!(
            "conntrack -D{family} -p udp --orig-dst {} --orig-port-dst {} --reply-src {}",
            frontend.ip(),
            frontend.port(),
            backend.ip()
        )])
        .found()
}

/// Neither a rule nor an entry sends packets there, so these were under way or were sent to it directly.
pub fn to_a_former_endpoint<'a>(case: &Case<'a>, journey: &Journey<'a>) -> Option<Explanation> {
    let ((service, port), to) = (case.port(journey)?, journey.destination());
    let is_translated = journey.dnat().is_some() || !journey.probe.aim.is_frontend();
    let is_former = journey.end().packet.leg == Leg::Request && is_translated && !port.may_use(to);
    (journey.probe.symptom().is_some() && is_former && !service.from_rules).then(|| {
        let summary = format!(
            "Packets for {} were lost, and that is not a ready endpoint of {}. Some always are while a pod starts or stops.",
            case.named(to),
            service.full_name()
        );
        Explanation::ByDesign(Note::new("former-endpoint", summary))
    })
}
