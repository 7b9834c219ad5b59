//! A Service's address that is translated wrongly, or not at all.

mod diverted;
mod refused;
mod stale;

use crate::{
    case::{Case, pod_ranges},
    dataplane::{NodeView, Problem},
    diagnose::{
        suspects::Suspect,
        translate::{
            TranslationFault, WrongRange,
            missing::{Reason, Untranslated},
            shares::UnevenShares,
        },
    },
    explain::{Words, inconclusive},
    journey::{Hop, Journey, Origin},
    words::list,
};

pub fn describe(case: &Case, journey: &Journey, fault: &TranslationFault) -> Words {
    match *fault {
        TranslationFault::Diverted(ref diversion) => diversion.describe(case, journey),
        TranslationFault::UntrackedReply(hop, ref exemptions) => {
            diverted::untracked_reply(case, journey, hop, exemptions)
        }
        TranslationFault::OtherReplySource { node, from } => {
            diverted::other_reply_source(journey, node, from)
        }
        TranslationFault::NoLocalPod(ref no_pod) => refused::no_local_pod(case, journey, no_pod),
        TranslationFault::OutsideSourceRanges { service, client } => {
            refused::source_ranges(case, journey, service, client)
        }
        TranslationFault::NoSuchPort => refused::no_such_port(journey),
        TranslationFault::LoopbackNodePort(node) => refused::loopback_node_port(case, journey, node),
        TranslationFault::StaleConntrack(ref stale) => stale.describe(case),
        TranslationFault::StaleRules(ref stale) => stale.describe(case, journey),
        TranslationFault::StaleHostPort { hop, pod } => stale::stale_host_port(case, journey, hop, pod),
        TranslationFault::Untranslated(ref untranslated) => untranslated.describe(case, journey),
        TranslationFault::FormerEndpoint(service) => {
            let summary = format!(
                "Packets for {} were lost, and that is not a ready endpoint of {}. A few such losses are normal while a pod \
                 starts or stops.",
                case.named(journey.destination()),
                service.full_name()
            );
            Words::note("former-endpoint", summary)
        }
        TranslationFault::Unmasqueraded(hop, ref markers) => unmasqueraded(case, journey, hop, markers),
        TranslationFault::WrongPodRange(ref range) => range.describe(case, journey),
    }
}

impl Untranslated<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Words {
        let (node, to, name) = (self.node, journey.probe.to, self.service.full_name());
        let what = format!("nothing translates the addresses of Service {name} to a pod's.");
        let words = Words::on(node, what);
        let remedy = |problem| NodeView::of(case.recording, node).remedy(case, &problem);
        match &self.reason {
            Reason::LeftToProxy(proxy) => words.remedy(case, remedy(Problem::LeftToProxy(proxy))),
            Reason::UnregisteredAddress => words
                .evidence([format!("{} is not the address that {node} has registered", to.ip())])
                .remedy(case, remedy(Problem::UnregisteredNodePort)),
            Reason::Opaque { balancers, programs } => {
                let programs = programs.iter().map(|program| format!("the TC program {program}"));
                let handler = list(balancers.iter().cloned().chain(programs));
                words
                    .evidence([format!(
                        "Services on {node} are left to {handler}, whose tables cannot be read"
                    )])
                    .advice("That data path does not know the Service. Restart the CNI's agent there.")
            }
            Reason::PerhapsExempt(exemptions) => {
                let proxy = NodeView::of(case.recording, node).service_proxy();
                let words = words
                    .evidence([format!(
                        "{node} has a rule for it, which a packet skips if it is not tracked, or is accepted earlier"
                    )])
                    .could_be(
                        format!("The jump to the chains of {proxy} is gone."),
                        format!("Restarting {proxy} there mends it."),
                    );
                super::suspects::as_candidates(case, exemptions, words)
            }
            &Reason::NotProgrammed { found, ref in_place_on, is_proxy_running } => {
                words.remedy(case, remedy(Problem::MissingServiceRules { found, is_proxy_running })).evidence(
                    (!in_place_on.is_empty())
                        .then(|| format!("the rules are in place on {}", list(in_place_on))),
                )
            }
        }
    }
}

impl WrongRange<'_> {
    fn describe(&self, case: &Case, journey: &Journey) -> Words {
        let &Self { node, configured, client, is_pod } = self;
        let (far, backend) = (journey.last_of_request(), journey.destination());
        let actual = pod_ranges::actual_range(case, backend.ip());
        let mistake = if is_pod {
            "masquerades pods as if they were outsiders"
        } else {
            "treats the node as a pod and does not masquerade it"
        };
        let remedy =
            NodeView::of(case.recording, node).remedy(case, &Problem::WrongPodRange { configured, actual });
        let what = format!(
            "{}, but the pods are in {actual}. It {mistake}, and the reply cannot get back.",
            remedy.detail
        );
        Words::on(node, what)
            .evidence([format!(
                "the request from {client} reached {} with the source {}",
                far.node,
                far.packet.flow.source.ip()
            )])
            .evidence(
                (journey.origin() == Origin::Sent)
                    .then(|| format!("the same client reaches {} directly", case.named(backend))),
            )
            .remedy(case, remedy)
    }
}

fn unmasqueraded(case: &Case, journey: &Journey, hop: &Hop, markers: &[Suspect]) -> Words {
    let to = journey.probe.to;
    let what = if journey.last_of_request().node == hop.node {
        format!(
            "a pod's calls to {to} are sent back to it without being masqueraded, so it discards them as its own."
        )
    } else {
        format!(
            "calls to {to} are sent on to another node's pod without being masqueraded, so their replies do not come back that way."
        )
    };
    let proxy = NodeView::of(case.recording, hop.node).service_proxy();
    let words = Words::on(hop.node, what).evidence(case.translation(journey)).could_be(
                format!("The masquerading rule of {proxy} is gone, or something else has cleared the mark that it goes by."),
                "The rule's counter in the nat table does not grow with a try.",
            );
    super::suspects::as_candidates(case, markers, words)
}

pub fn uneven_shares(case: &Case, shares: &UnevenShares) -> Words {
    let UnevenShares { frontend, favoured, calls, is_steady } = shares;
    let total: u32 = calls.values().sum();
    let what = format!(
        "{} of {total} calls to {} go to {}, where each of {} backends should get an equal share.",
        calls[favoured],
        frontend.address,
        case.named(*favoured),
        calls.len()
    );
    if !is_steady {
        return Words::new(format!(
            "On {}, {what} A backend may have come or gone meanwhile.",
            frontend.node
        ))
        .next(inconclusive::again(case, "-v"));
    }
    Words::on(frontend.node, what)
        .evidence(calls.iter().map(|(&backend, count)| format!("{} got {count}", case.named(backend))))
        .could_be(
            "Another NAT rule takes some calls before the Service proxy's rules do.",
            "With `-v`, the dnat hop of a probe to that backend names a rule that is not the proxy's.",
        )
        .could_be("The proxy's own rules have the wrong odds.", "That hop names the proxy's rule.")
}
