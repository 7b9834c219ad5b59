//! From journeys to typed conclusions. [`crate::explain`] puts them into words.
//!
//! The stages of a call are questioned in path order: the lookup, then each packet's decisions, then what follows the
//! handshake. The first that is not as expected explains a failed probe. A probe with no such stage stays
//! unexplained, since a wrong cause is worse than none.

pub(crate) mod application;
mod blame;
mod changes;
mod codes;
pub(crate) mod connections;
pub(crate) mod destination;
pub(crate) mod device;
mod divergence;
pub(crate) mod filter;
pub(crate) mod health;
mod hidden;
pub(crate) mod loss;
pub(crate) mod neighbour;
pub(crate) mod owners;
pub(crate) mod resolve;
pub(crate) mod route;
pub(crate) mod socket;
pub(crate) mod suspects;
pub(crate) mod translate;
pub(crate) mod tunnel;
pub(crate) mod wire;

use std::collections::HashSet;

use itertools::Itertools as _;

use self::{
    application::CallFault,
    connections::ConnectionFault,
    destination::DestinationFault,
    health::Gap,
    loss::LossFault,
    resolve::LookupFault,
    translate::shares::{self, UnevenShares},
};
use crate::{
    case::Case,
    journey::Journey,
    model::{Aim, ProbeId},
    path::{DnsStep, LaterSteps, Trace, TracePart, proxies, reads},
    recording::Mode,
};

pub use self::{
    blame::{Basis, Certainty, Verdict},
    codes::Cause,
    health::WayPart,
};
pub(crate) use self::{
    blame::{Blame, Key, Standing},
    divergence::{Divergence, Likeness, first_divergence, queries_for_rewrites},
};

/// What some probes, or the state alone, have shown.
pub(crate) struct Conclusion<'a> {
    pub case: &'a Case<'a>,
    pub mechanism: Mechanism<'a>,
    pub blame: Blame<'a>,
    /// The probes that it explains.
    pub probes: Vec<ProbeId>,
}

pub(crate) enum Mechanism<'a> {
    Lookup(DnsStep<'a>, LookupFault<'a>),
    /// It shows without a packet.
    Destination(DestinationFault<'a>),
    Packet(&'a Journey<'a>, Divergence<'a>),
    Loss(LossFault<'a>),
    Shares(UnevenShares<'a>),
    Call(LaterSteps<'a>, CallFault<'a>),
    Connections(ConnectionFault<'a>),
}

impl<'a> Conclusion<'a> {
    fn new(case: &'a Case<'a>, mechanism: Mechanism<'a>, probes: Vec<ProbeId>) -> Self {
        let blame = match &mechanism {
            Mechanism::Lookup(step, fault) => fault.blame(step),
            Mechanism::Destination(fault) => fault.blame(case, None),
            Mechanism::Packet(journey, divergence) => divergence.blame(case, journey),
            Mechanism::Loss(fault) => fault.blame(case),
            Mechanism::Shares(shares) => shares.blame(),
            Mechanism::Call(steps, fault) => fault.blame(steps),
            Mechanism::Connections(fault) => fault.blame(),
        };
        Self { case, mechanism, blame, probes }
    }

    fn of_packet(case: &'a Case<'a>, journey: &'a Journey<'a>, divergence: Divergence<'a>) -> Self {
        Self::new(case, Mechanism::Packet(journey, divergence), vec![journey.probe.id])
    }

    /// See [`ConnectionFault::outweighs_packets`].
    pub const fn outweighs_packets(&self) -> bool {
        matches!(&self.mechanism, Mechanism::Connections(fault) if fault.outweighs_packets())
    }
}

/// What the packets of one part of a trace have shown.
pub(crate) struct PartConclusions<'a> {
    pub part: &'a TracePart<'a>,
    pub conclusions: Vec<Conclusion<'a>>,
    /// Failures that met every decision as expected, or of which too little is known.
    pub unexplained: Vec<&'a Journey<'a>>,
    pub gaps: Vec<Gap<'a>>,
}

pub(crate) struct Conclusions<'a> {
    pub lookups: Vec<Conclusion<'a>>,
    /// In the order of [`Trace::parts`].
    pub packets: Vec<PartConclusions<'a>>,
    /// What follows the handshake, and then what real sockets show.
    pub calls: Vec<Conclusion<'a>>,
    /// Of the trace as a whole. Where something is wrong or unclear already, only the steps that were left out.
    pub gaps: Vec<Gap<'a>>,
}

impl<'a> Conclusions<'a> {
    pub fn of(trace: &'a Trace<'a>) -> Self {
        let dns_step = trace.dns_step();
        let lookups = dns_step.map(resolve::conclude).unwrap_or_default();

        let explained = lookups.iter().flat_map(|each| &each.probes).copied().collect();
        let mut settled = dns_step.map(|step| step.settled_probes(&explained)).unwrap_or_default();
        settled.extend(explained.into_iter().chain(proxies::bypassed_probes(trace)));
        let (decisive, symptoms): (Vec<_>, Vec<_>) =
            connections::conclude(trace).into_iter().partition(Conclusion::outweighs_packets);
        settled.extend(decisive.iter().flat_map(|each| &each.probes));
        let packets = trace.parts().map(|part| PartConclusions::of(part, &settled)).collect_vec();

        let has_cause = packets.iter().any(PartConclusions::has_fault);
        let calls = trace.later_steps(has_cause).map(application::conclude).unwrap_or_default();
        let mut concluded = Self { lookups, packets, calls, gaps: Vec::new() };
        concluded.calls.extend(decisive);
        if concluded.verdict() == Verdict::Healthy {
            concluded.calls.extend(symptoms);
        }
        concluded.gaps = if concluded.verdict() == Verdict::Healthy {
            health::of_trace(trace, &concluded.by_design())
        } else {
            health::left_out(trace)
        };
        concluded
    }

    pub fn verdict(&self) -> Verdict {
        let is_unclear = self.iter().any(|each| each.blame.standing == Standing::Unclear)
            || self.packets.iter().any(|part| part.is_unclear() || !part.gaps.is_empty())
            || self.gaps.iter().any(|gap| gap.is_required);
        Verdict::of(self.iter().any(|each| each.blame.is_fault()), is_unclear)
    }

    /// The probes that failed because they are meant to.
    pub fn by_design(&self) -> HashSet<ProbeId> {
        let intended = self.iter().filter(|each| each.blame.standing == Standing::Intended);
        intended.flat_map(|each| &each.probes).copied().collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Conclusion<'a>> {
        let of_packets = self.packets.iter().flat_map(|part| &part.conclusions);
        self.lookups.iter().chain(of_packets).chain(&self.calls)
    }
}

impl<'a> PartConclusions<'a> {
    /// `settled` are the probes that an earlier step has dealt with.
    fn of(part: &'a TracePart<'a>, settled: &HashSet<ProbeId>) -> Self {
        let case = &part.case;
        let mut conclusions =
            if has_only_examples(case, settled) { Vec::new() } else { hidden::faults(case) };
        let losses = loss::conclude(case, &part.measurement);
        let measured: HashSet<ProbeId> = losses.iter().flat_map(|each| &each.probes).copied().collect();
        conclusions.extend(losses);
        let uneven = shares::uneven(case, &part.measurement).into_iter();
        conclusions.extend(uneven.map(|each| Conclusion::new(case, Mechanism::Shares(each), Vec::new())));

        let mut concluded = Self { part, conclusions, unexplained: Vec::new(), gaps: Vec::new() };
        // A tunnel's probes only serve to explain the ones that were lost in it.
        let disturbed = concluded.add_failures(case.journeys.iter().filter(|journey| {
            let id = journey.probe.id;
            journey.has_failed()
                && journey.probe.aim != Aim::Tunnel
                && !settled.contains(&id)
                && !measured.contains(&id)
        }));
        // Calls that a lookup has led astray leave nothing more to show.
        if case.is_about_name() || !are_all_settled(case, settled) {
            concluded.gaps = health::of_part(&concluded, disturbed);
        }
        concluded
    }

    /// State explains a packet only if it did not change. So a failure that met a change is blamed on a fault only if
    /// other probes prove that fault. Returns the rest of those, each with a clause that names its change.
    fn add_failures(
        &mut self,
        failures: impl Iterator<Item = &'a Journey<'a>>,
    ) -> Vec<(String, &'a Journey<'a>)> {
        let case = &self.part.case;
        let mut changes = changes::of(case);
        let mut met_a_change = Vec::new();
        for journey in failures {
            let divergence = settled_divergence(case, journey);
            let conclusion = divergence.map(|divergence| Conclusion::of_packet(case, journey, divergence));
            match (conclusion, changes.remove(&journey.probe.id)) {
                (Some(conclusion), change) if change.is_none() || !conclusion.blame.is_fault() => {
                    self.conclusions.push(conclusion);
                }
                (conclusion, Some(change)) => met_a_change.push((journey, change, conclusion)),
                (_, None) => self.unexplained.push(journey),
            }
        }
        let mut disturbed = Vec::new();
        for (journey, change, conclusion) in met_a_change {
            match conclusion
                .filter(|own| self.conclusions.iter().any(|other| other.blame.is_like(&own.blame)))
            {
                Some(conclusion) => self.conclusions.push(conclusion),
                None => disturbed.push((change, journey)),
            }
        }
        disturbed
    }

    /// Whether something failed, and may or may not be a fault.
    fn is_unclear(&self) -> bool {
        !self.unexplained.is_empty()
            || self.conclusions.iter().any(|each| each.blame.standing == Standing::Unclear)
    }

    pub fn has_fault(&self) -> bool {
        self.conclusions.iter().any(|each| each.blame.is_fault())
    }
}

/// Whether its journeys say nothing of the target as a whole: they are a watch's examples, queries that the lookup has
/// dealt with, or probes of an object that was replaced meanwhile.
fn has_only_examples(case: &Case, settled: &HashSet<ProbeId>) -> bool {
    let has_only_queries =
        case.is_about_name() && (case.journeys.is_empty() || are_all_settled(case, settled));
    case.setup.mode == Mode::Watch || has_only_queries || changes::is_replaced(case)
}

/// Not if it has no journey.
fn are_all_settled(case: &Case, settled: &HashSet<ProbeId>) -> bool {
    !case.journeys.is_empty() && case.journeys.iter().all(|each| settled.contains(&each.probe.id))
}

/// The first divergence, if enough is known to look for it and it names a cause.
fn settled_divergence<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> Option<Divergence<'a>> {
    reads::is_settled(journey).then(|| first_divergence(case, journey))?.filter(Divergence::is_decided)
}

/// Whether this failure has no cause, or one that is only inferred from state.
pub(crate) fn is_unobserved<'a>(case: &'a Case<'a>, journey: &'a Journey<'a>) -> bool {
    let is_inferred = |blame: Blame| blame.is_fault() && blame.basis == Basis::Inferred;
    reads::is_settled(journey)
        && settled_divergence(case, journey)
            .is_none_or(|divergence| is_inferred(divergence.blame(case, journey)))
}
