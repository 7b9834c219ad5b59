//! Diagnoses the recordings that a monitor has made, as `explain` does.

use std::{collections::HashMap, io::BufReader};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use flate2::bufread::GzDecoder;

use super::changes::shortened;
use crate::{
    explain::{Digest, Finding, PartResult, Verdict},
    journey::rules,
    model::{EvidenceId, NodeHistory, Table},
    recording::{Recording, format},
};

#[derive(Clone, Debug)]
pub enum Diagnosed {
    Fault(Box<Finding>, Option<DroppingRule>),
    /// With what could not be told.
    Unclear(String),
    /// As with a packet that conntrack calls invalid.
    Harmless,
}

#[derive(Clone, Debug)]
pub struct DroppingRule {
    pub table: Table,
    pub chain: String,
    /// `None` for the chain's policy.
    pub text: Option<String>,
}

/// A recording that cannot be read is as good as none.
pub fn of_node(history: &NodeHistory) -> HashMap<EvidenceId, Diagnosed> {
    let read = |(number, text): &(u64, String)| {
        let bytes = BASE64_STANDARD.decode(text).ok()?;
        Some(of_recording(*number, &format::read(BufReader::new(GzDecoder::new(&bytes[..]))).ok()?))
    };
    history.evidence.iter().filter_map(read).flatten().collect()
}

pub fn of_recording(number: u64, recording: &Recording) -> Vec<(EvidenceId, Diagnosed)> {
    let Ok(digest) = Digest::of(recording) else { return Vec::new() };
    let id = |part: Option<u32>| EvidenceId { recording: number, part };
    let of_sockets = digest.findings.iter().find(|finding| finding.parts.is_empty());
    let of_sockets = of_sockets.map(|finding| (id(None), Diagnosed::Fault(Box::new(finding.clone()), None)));
    digest.parts.iter().map(|(&index, part)| (id(Some(index)), of_part(part))).chain(of_sockets).collect()
}

fn of_part(part: &PartResult) -> Diagnosed {
    match (part.findings.first(), part.verdict) {
        (Some(finding), _) => Diagnosed::Fault(Box::new(finding.clone()), dropping_rule(part)),
        (None, Verdict::Healthy) => Diagnosed::Harmless,
        (None, _) => {
            Diagnosed::Unclear(part.doubts.first().map(|doubt| doubt.summary.clone()).unwrap_or_default())
        }
    }
}

fn dropping_rule(part: &PartResult) -> Option<DroppingRule> {
    part.with_diagnosis(|diagnosis| {
        let journey = diagnosis.case().journeys.first()?;
        let named = rules::rule_behind(journey.recording, journey.end())?;
        Some(DroppingRule {
            table: named.hit.table.clone(),
            chain: named.hit.chain.clone(),
            text: named.rule().map(|(_, rule)| shortened(&rule.text)),
        })
    })
}
