//! Addresses that something other than the Service proxy has changed.

use std::net::SocketAddr;

use crate::{
    case::Case,
    diagnose::{
        suspects::Suspect,
        translate::diverted::{self, Author, Diversion},
    },
    explain::{Words, stages::suspects},
    journey::{Hop, HopKind, Journey, Translation, rules},
};

impl Diversion<'_> {
    pub(super) fn describe(&self, case: &Case, journey: &Journey) -> Words {
        let after = self.hop.packet.flow;
        let backend = case.named(after.destination);
        let does = match self.hop.kind {
            HopKind::Translate(Translation::Dnat, before) => {
                format!("sends packets for {} to {backend}", case.named(before.destination))
            }
            _ => format!(
                "gives packets for {backend} the source {}, which that node does not have, so no reply comes back",
                after.source.ip()
            ),
        };
        let rule = match &self.author {
            Author::Rule(rule) => rule,
            Author::Unnamed(setters) => {
                let words =
                    Words::on(self.hop.node, format!("something that is not the Service proxy {does}."))
                        .could_be("A program on one of its devices.", "`bpftool net` lists it.");
                return suspects::as_candidates(case, setters, words);
            }
        };
        let words = Words::on(
            self.hop.node,
            format!("a rule{} that is not the Service proxy's {does}.", case.inside(self.hop)),
        )
        .evidence([rule.to_string()]);
        match self.claimant {
            Some(pod) => words.advice(format!(
                "That is the rule for the hostPort of pod {}, and it should match only the node's own addresses. Upgrade \
                 the CNI's portmap plugin and recreate the pod, or give the hostPort a hostIP.",
                pod.full_name()
            )),
            None if diverted::leads_nowhere(case, journey) && journey.is_redirected_to_node(self.hop) => words.advice(format!(
                "Nothing listens on {backend}. If a proxy is meant to, start it. Otherwise remove that rule, in whatever writes it."
            )),
            None => words.advice("Remove that rule, or make it leave this traffic alone, in whatever writes it."),
        }
    }
}

pub fn untracked_reply(case: &Case, journey: &Journey, hop: &Hop, exemptions: &[Suspect]) -> Words {
    let what = format!(
        "conntrack{} does not match the replies from {} to their requests, so they are neither accepted nor translated back.",
        case.inside(hop),
        case.named(journey.destination())
    );
    let words = Words::on(hop.node, what)
        .evidence(rules::rule_behind(case.recording, journey.end()).map(|rule| rule.to_string()))
        .could_be(
            "Something on the way alters the replies, or the entries are flushed.",
            "`conntrack -E` there shows whether an entry lasts until its reply.",
        );
    suspects::as_candidates(case, exemptions, words)
}

pub fn other_reply_source(journey: &Journey, node: &str, from: SocketAddr) -> Words {
    let called = journey.destination();
    let what = format!(
        "the server on {called} answers from {}, the address of the device that its reply leaves by. The client does not \
         know that address, and discards the reply.",
        from.ip()
    );
    Words::on(node, what).advice(format!(
        "Bind the server to {}, and not to every address. Or have it answer from the address that was called, with \
         IP_PKTINFO.",
        called.ip()
    ))
}
