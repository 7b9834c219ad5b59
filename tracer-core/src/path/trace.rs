//! One question's journeys: those of the target, and those of each step that the trace went on to.

use anyhow::Result;

use super::{DnsStep, LaterSteps};
use crate::{
    case::Case,
    dns::survey::Survey,
    journey::{Journey, measurement::Measurement},
    model::{Goal, ProbeId},
    recording::{Mode, Recording},
};

pub struct Trace<'a> {
    pub whole: TracePart<'a>,
    /// One for each DNS Service, address, backend or real request that followed.
    pub steps: Vec<TracePart<'a>>,
    /// The clients' lookups and the servers behind them, if a name was resolved.
    pub survey: Option<Box<Survey<'a>>>,
    has_steps: bool,
}

pub struct TracePart<'a> {
    pub case: Case<'a>,
    pub(crate) measurement: Measurement<'a>,
}

impl<'a> Trace<'a> {
    pub fn of(recording: &'a Recording) -> Result<Self> {
        let is_whole = recording.part.is_none();
        let survey = Survey::of(recording).filter(|_| is_whole).map(Box::new);
        let went_on = recording.steps.is_used() || !recording.sealed.is_empty();
        let has_steps = survey.is_some() || (is_whole && recording.mode() == Mode::Trace && went_on);
        let steps =
            recording.sealed.iter().filter(|_| has_steps).map(TracePart::of).collect::<Result<_>>()?;
        Ok(Self { whole: TracePart::of(recording)?, steps, survey, has_steps })
    }

    /// The target's first.
    pub fn parts(&self) -> impl Iterator<Item = &TracePart<'a>> + Clone {
        std::iter::once(&self.whole).chain(&self.steps)
    }

    /// That of the probe that replaces it, if one does.
    pub fn journey(&self, id: ProbeId) -> Option<(&Case<'a>, &Journey<'a>)> {
        self.parts().find_map(|part| Some((&part.case, part.case.journey_or_successor(id)?)))
    }

    pub fn dns_step(&self) -> Option<DnsStep<'_>> {
        Some(DnsStep { survey: self.survey.as_ref()?, whole: &self.whole.case, parts: &self.steps })
    }

    /// `has_cause` says whether the packets have shown a fault already.
    pub fn later_steps(&self, has_cause: bool) -> Option<LaterSteps<'_>> {
        self.has_steps.then_some(LaterSteps { whole: &self.whole.case, parts: &self.steps, has_cause })
    }
}

impl<'a> TracePart<'a> {
    fn of(recording: &'a Recording) -> Result<Self> {
        let mut case = Case::of(recording)?;
        // A step that is still open has a Service of its own, without which its probes would be misread.
        case.journeys.retain(|journey| journey.probe.part.is_none_or(|part| !recording.is_open(part)));
        Ok(Self { measurement: Measurement::of(recording, &case.journeys), case })
    }

    /// Whether it holds the queries, as opposed to the calls that follow them.
    pub const fn is_dns_step(&self) -> bool {
        matches!(self.case.setup.subject.goal, Goal::Name { .. })
    }
}
