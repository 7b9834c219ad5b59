//! What one probe, or the state alone, shows of a fault. Accounts of one fault are merged into a finding.

use std::sync::Arc;

use itertools::Itertools as _;

use super::{
    Candidate, Words,
    quotes::{self, Quotes},
};
use crate::{
    diagnose::{
        Basis, Cause, Certainty, Conclusion, Divergence, Key, Likeness, Mechanism, loss::LossFault, owners,
    },
    journey::Journey,
    model::{Period, ProbeId},
    path::Trace,
    recording::Role,
};

#[derive(Clone)]
pub struct Account {
    pub cause: Cause,
    pub certainty: Certainty,
    pub basis: Basis,
    pub key: Key,
    /// Stands in for the key where several faults are to be told as one.
    pub group: Option<Key>,
    pub server: Option<Key>,
    pub node: Option<String>,
    pub involved: Vec<String>,
    pub words: Words,
    pub quotes: Arc<Quotes>,
    pub probe: Option<ProbeId>,
    /// The part of the recording that it comes from.
    pub part: Option<u32>,
    /// How much of the fault that probe's path shows.
    pub weight: usize,
    /// When real traffic failed so.
    pub period: Option<Period>,
}

impl Account {
    /// One for each probe that the conclusion explains, or one without a probe.
    pub fn all_of(
        trace: &Trace,
        conclusion: &Conclusion,
        certainty: Certainty,
        mut words: Words,
    ) -> Vec<Self> {
        let blame = &conclusion.blame;
        let mut quotes = quotes::of_owners(conclusion.case, &owners::of(conclusion));
        if certainty == Certainty::Located {
            quotes.of_objects.extend(
                lost_packet(conclusion).and_then(|lost| quotes::of_counters(&trace.whole.case, lost)),
            );
            let logged = quotes.complainer.as_ref().map(|pod| Candidate {
                cause: format!("The error that pod {pod} has logged."),
                check: "That line comes again with each failed call.".to_owned(),
            });
            words.candidates.splice(..0, logged);
            words.commands.clear();
            words.withheld.clear();
        }
        if let Some(Role::Lead(pod)) = conclusion.case.recording.role() {
            words.evidence.push(format!("this call was traced because it is reported to fail for pod {pod}"));
            // Whoever can write to that log has chosen the address.
            if words.commands.extract_if(.., |command| !command.opens().is_empty()).count() > 0 {
                words.withheld.push("For a command that admits this call, trace it with --from.".to_owned());
            }
        }
        let account = Self {
            cause: blame.cause,
            certainty,
            basis: blame.basis,
            key: blame.key,
            group: None,
            server: blame.server,
            node: blame.node.map(str::to_owned),
            involved: blame.involved.iter().map(|&node| node.to_owned()).collect(),
            words,
            quotes: Arc::new(quotes),
            probe: None,
            part: conclusion.case.recording.part.as_ref().map(|part| part.index),
            weight: 0,
            period: if let Mechanism::Connections(fault) = &conclusion.mechanism {
                fault.period()
            } else {
                None
            },
        };
        let journeys = conclusion.probes.iter().filter_map(|&id| trace.journey(id));
        let of_probes = journeys
            .map(|(_, journey)| Self {
                probe: Some(journey.probe.id),
                weight: weight(conclusion, journey),
                ..account.clone()
            })
            .collect_vec();
        if of_probes.is_empty() { vec![account] } else { of_probes }
    }

    /// Equal for the accounts that are told as one.
    pub fn fault(&self) -> (Cause, Key) {
        (self.cause, self.group.unwrap_or(self.key))
    }
}

fn lost_packet<'a>(conclusion: &Conclusion<'a>) -> Option<&'a Journey<'a>> {
    match conclusion.mechanism {
        Mechanism::Packet(journey, _) => Some(journey),
        Mechanism::Loss(LossFault::OnLinks { example, .. } | LossFault::At(example, _)) => {
            Some(example.example)
        }
        _ => None,
    }
}

fn weight(conclusion: &Conclusion, journey: &Journey) -> usize {
    match conclusion.mechanism {
        // A query that died on its way shows more than one that was answered.
        Mechanism::Lookup(..) | Mechanism::Call(..) => journey.has_failed().into(),
        Mechanism::Packet(_, Divergence::Witnessed { likeness: Likeness::OnTheWayOfArp, .. }) => 0,
        // A translated probe shows more of the fault, and a longer path more again.
        _ => {
            let nodes = journey.hops.iter().map(|hop| hop.node).unique().count();
            4 * usize::from(journey.dnat().is_some())
                + 4 * usize::from(journey.probe.aim.is_frontend())
                + nodes.min(3)
        }
    }
}
