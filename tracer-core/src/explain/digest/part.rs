//! What a digest keeps of one part's diagnosis. A check has too many parts to keep their journeys.

use std::collections::HashMap;

use anyhow::{Context as _, Result};

use super::PairState;
use crate::{
    explain::{Account, Diagnosis, Finding, Note, Tested, Verdict},
    model::{Aim, DialEnd, Probe, ProbeId, Service},
    recording::{Recording, Role, Setup},
};

pub struct PartResult<'a> {
    /// It may be packed, and then lacks its sightings and its cluster.
    pub(crate) recording: &'a Recording,
    pub(crate) setup: &'a Setup,
    pub verdict: Verdict,
    pub findings: Vec<Finding>,
    pub doubts: Vec<Note>,
    pub notes: Vec<Note>,
    /// One for each journey, those of its steps included.
    pub(crate) probes: Vec<ProbeResult<'a>>,
    pub(super) tested: Vec<Tested>,
    /// `None` for a packed part.
    pub(crate) diagnosis: Option<Box<Diagnosis<'a>>>,
}

pub(crate) struct ProbeResult<'a> {
    pub probe: &'a Probe,
    pub is_padded: bool,
    pub has_failed: bool,
    pub is_by_design: bool,
    /// For a probe between two nodes.
    pub pair_state: Option<PairState>,
}

impl<'a> PartResult<'a> {
    /// With what its findings were merged from.
    pub(super) fn of(recording: &'a Recording) -> Result<(Self, Vec<Account>)> {
        if recording.is_packed() {
            let unpacked = recording.unpacked();
            let diagnosis = Diagnosis::of(&unpacked)?;
            return Ok((Self::summing_up(recording, &diagnosis)?, diagnosis.accounts));
        }
        let diagnosis = Diagnosis::of(recording)?;
        let result = Self::summing_up(recording, &diagnosis)?;
        let accounts = diagnosis.accounts.clone();
        Ok((Self { diagnosis: Some(Box::new(diagnosis)), ..result }, accounts))
    }

    fn summing_up(recording: &'a Recording, diagnosis: &Diagnosis) -> Result<Self> {
        let real = recording.cases().flat_map(Recording::observations).map(|each| &each.record().probe);
        let stored: HashMap<ProbeId, &Probe> =
            real.chain(recording.probes_sent()).map(|probe| (probe.id, probe)).collect();
        let journeys = diagnosis.parts().flat_map(|step| &step.case.journeys);
        let probes = journeys.filter_map(|journey| {
            Some(ProbeResult {
                probe: stored.get(&journey.probe.id)?,
                is_padded: journey.is_padded(),
                has_failed: journey.has_failed(),
                is_by_design: diagnosis.by_design.contains(&journey.probe.id),
                pair_state: PairState::of(diagnosis, journey),
            })
        });
        Ok(Self {
            recording,
            setup: recording.setup.as_ref().context("a part has no target")?,
            verdict: diagnosis.verdict,
            findings: diagnosis.findings.clone(),
            doubts: diagnosis.doubts.clone(),
            notes: diagnosis.notes.clone(),
            probes: probes.collect(),
            tested: diagnosis.tested(),
            diagnosis: None,
        })
    }

    /// Lends the whole diagnosis. A packed part is diagnosed again for that.
    pub(crate) fn with_diagnosis<T>(&self, read: impl FnOnce(&Diagnosis) -> T) -> T {
        match &self.diagnosis {
            Some(diagnosis) => read(diagnosis),
            None => read(&Diagnosis::of(&self.recording.unpacked()).expect("it has been diagnosed before")),
        }
    }

    pub(crate) const fn service(&self) -> Option<&'a Service> {
        self.setup.subject.service.as_ref()
    }

    /// In a check: its Service, or what else it tests.
    pub(crate) fn name(&self) -> String {
        match self.recording.role() {
            _ if let Some(title) = &self.recording.title => title.clone(),
            Some(Role::Pair(node)) => format!("the pod network to {node}"),
            Some(Role::Egress(host)) => format!("egress to {host}"),
            _ => self.service().map(Service::full_name).unwrap_or_default(),
        }
    }

    /// In a check: policies stopped all that it sent to another node.
    pub(crate) fn is_isolated(&self) -> bool {
        let mut probes =
            self.probes.iter().filter(|each| !each.is_padded && each.probe.aim == Aim::Pair).peekable();
        probes.peek().is_some() && probes.all(|each| each.is_by_design)
    }

    /// In a check: nothing was sent to it, and the API shows no fault.
    pub(crate) fn is_untested(&self) -> bool {
        self.probes.is_empty()
            && self.findings.is_empty()
            && self.recording.steps.dials.iter().all(|dial| matches!(dial.end, DialEnd::NotMade(_)))
    }
}
