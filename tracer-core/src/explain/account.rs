//! What one probe, or the state alone, shows of a fault. Accounts of one fault are merged into a finding.

use itertools::Itertools as _;

use super::Words;
use crate::{
    diagnose::{Basis, Cause, Certainty, Conclusion, Divergence, Key, Likeness, Mechanism},
    journey::Journey,
    model::ProbeId,
    path::Trace,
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
    pub probe: Option<ProbeId>,
    /// The part of the recording that it comes from.
    pub part: Option<u32>,
    /// How much of the fault that probe's path shows.
    pub weight: usize,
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
        if certainty == Certainty::Located {
            words.commands.clear();
            words.withheld.clear();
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
            probe: None,
            part: conclusion.case.recording.part.as_ref().map(|part| part.index),
            weight: 0,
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
