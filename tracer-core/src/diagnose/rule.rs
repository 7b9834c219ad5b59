//! What a cause's file declares: when its rule applies, and what must be read for it.

use super::{
    Case,
    dns_step::{Conclusion, DnsStep},
    hypothesis::{Explanation, Hypothesis},
    later_steps::LaterSteps,
    roots::Mechanism,
};
use crate::{
    journey::{Ending, Journey, Origin, needs::Need},
    model::Symptom,
};

pub struct CauseRule {
    pub mechanism: Mechanism,
    pub origins: &'static [Origin],
    pub endings: Endings,
    pub needs: &'static [Need],
    pub check: Check,
}

#[derive(Clone, Copy)]
pub enum Check {
    /// Explains one failed journey, if it shows this rule's mechanism.
    Journey(for<'a> fn(&Case<'a>, &Journey<'a>) -> Option<Explanation>),
    /// Faults that may lie behind another rule's explanation. One counts only if other journeys prove it.
    Unproven(for<'a> fn(&Case<'a>, &Journey<'a>) -> Vec<Hypothesis>),
    /// Faults that no single journey shows: those in the API alone, and those that take many probes.
    Whole(fn(&Case) -> Vec<Hypothesis>),
    /// Faults that show in the answers to queries, or in a client's resolver.
    Names(fn(&DnsStep) -> Vec<Conclusion>),
    /// Faults that show after the handshake: in a route, a real request or the API server's own call.
    Steps(fn(&LaterSteps) -> Vec<Conclusion>),
}

#[derive(Clone, Copy)]
pub enum Endings {
    Only(&'static [Ending]),
    Except(&'static [Ending]),
}

impl Endings {
    /// For a fault that lies before the place where the packet ends.
    pub const ANY: Self = Self::Except(&[]);
    pub const NETFILTER: Self = Self::Only(&[Ending::Netfilter]);
    pub const ON_A_HOST: Self = Self::Except(&[Ending::BetweenNodes, Ending::LeftCluster]);

    fn contains(self, ending: Ending) -> bool {
        match self {
            Self::Only(endings) => endings.contains(&ending),
            Self::Except(endings) => !endings.contains(&ending),
        }
    }
}

/// Real packets that were seen not to get through.
pub const SEEN_FAILURES: &[Origin] =
    &[Origin::Seen(Symptom::Dropped), Origin::Seen(Symptom::Lost), Origin::Seen(Symptom::Unanswered)];
/// Those, and probes. A rule applies to these unless it says otherwise.
const FAILURES: &[Origin] = &[Origin::Sent, SEEN_FAILURES[0], SEEN_FAILURES[1], SEEN_FAILURES[2]];
/// A stray packet was not seen to die, so only a rule about where it was sent can explain it.
pub const FAILURES_AND_STRAYS: &[Origin] =
    &[FAILURES[0], FAILURES[1], FAILURES[2], FAILURES[3], Origin::Seen(Symptom::Strayed)];

impl CauseRule {
    pub const fn new(
        mechanism: Mechanism,
        endings: Endings,
        explain: for<'a> fn(&Case<'a>, &Journey<'a>) -> Option<Explanation>,
    ) -> Self {
        Self { mechanism, origins: FAILURES, endings, needs: &[], check: Check::Journey(explain) }
    }

    pub const fn unproven(
        mechanism: Mechanism,
        endings: Endings,
        suggest: for<'a> fn(&Case<'a>, &Journey<'a>) -> Vec<Hypothesis>,
    ) -> Self {
        Self { mechanism, origins: FAILURES, endings, needs: &[], check: Check::Unproven(suggest) }
    }

    pub const fn of_the_whole(mechanism: Mechanism, find: fn(&Case) -> Vec<Hypothesis>) -> Self {
        Self { mechanism, origins: &[], endings: Endings::ANY, needs: &[], check: Check::Whole(find) }
    }

    pub const fn of_names(mechanism: Mechanism, conclude: fn(&DnsStep) -> Vec<Conclusion>) -> Self {
        Self { mechanism, origins: &[], endings: Endings::ANY, needs: &[], check: Check::Names(conclude) }
    }

    pub const fn of_steps(mechanism: Mechanism, conclude: fn(&LaterSteps) -> Vec<Conclusion>) -> Self {
        Self { mechanism, origins: &[], endings: Endings::ANY, needs: &[], check: Check::Steps(conclude) }
    }

    pub const fn needs(self, needs: &'static [Need]) -> Self {
        Self { needs, ..self }
    }

    pub const fn origins(self, origins: &'static [Origin]) -> Self {
        Self { origins, ..self }
    }

    pub fn applies_to(&self, origin: Origin, ending: Ending) -> bool {
        self.origins.contains(&origin) && self.endings.contains(ending)
    }
}
