//! The answer, in each form that it is printed in.

pub mod cleanup;
pub mod doctor;
pub mod history;
mod hop;
pub mod html;
pub mod json;
pub mod junit;
pub mod manual;
pub mod page;
pub mod pcap;
pub mod prometheus;
pub mod terminal;
#[cfg(test)]
mod tests;
pub mod text;

use anstyle::{AnsiColor, Style};
use anyhow::Result;

use crate::{
    case::Case,
    explain::{Diagnosis, Digest, Finding, Note, PartResult, Verdict},
    journey::{Journey, measurement::Repeat},
    model::{Goal, ProbeId},
    recording::{Mode, Recording},
};

pub const BAD: Style = AnsiColor::Red.on_default().bold();
const GOOD: Style = AnsiColor::Green.on_default();
const UNSURE: Style = AnsiColor::Yellow.on_default().bold();
const STRONG: Style = Style::new().bold();
const FAINT: Style = Style::new().dimmed();
const PLAIN: Style = Style::new();

/// What a CI server or a metric has a result for: the target, or a part of a check.
struct TargetResult<'r> {
    name: String,
    /// `None` if it was not tested.
    verdict: Option<Verdict>,
    findings: &'r [Finding],
    doubts: &'r [Note],
}

impl<'r> TargetResult<'r> {
    fn of_part(part: &'r PartResult) -> Self {
        let name = match part.setup.subject.goal {
            // A node has a part for each address family.
            Goal::Address { to, .. } if to.is_ipv6() => format!("{} (IPv6)", part.name()),
            _ => part.name(),
        };
        let verdict = (!part.is_untested() && !part.is_isolated()).then_some(part.verdict);
        Self { name, verdict, findings: &part.findings, doubts: &part.doubts }
    }
}

/// A recording's diagnosis, whichever command made it.
pub enum Answer<'a> {
    Single(Box<Diagnosis<'a>>),
    Digest(Digest<'a>),
}

impl<'a> Answer<'a> {
    pub fn of(recording: &'a Recording) -> Result<Self> {
        match recording.mode() {
            Mode::Trace => Diagnosis::of(recording).map(Box::new).map(Self::Single),
            Mode::Check | Mode::Watch | Mode::App => Digest::of(recording).map(Self::Digest),
        }
    }

    pub const fn verdict(&self) -> Verdict {
        match self {
            Self::Single(diagnosis) => diagnosis.verdict,
            Self::Digest(digest) => digest.verdict,
        }
    }

    pub fn findings(&self) -> &[Finding] {
        match self {
            Self::Single(diagnosis) => &diagnosis.findings,
            Self::Digest(digest) => &digest.findings,
        }
    }

    /// Lends each case in turn, up to the first error.
    fn try_for_each_case(&self, mut read: impl FnMut(&Case) -> Result<()>) -> Result<()> {
        let mut read_steps = |diagnosis: &Diagnosis| diagnosis.parts().try_for_each(|step| read(&step.case));
        match self {
            Self::Single(diagnosis) => read_steps(diagnosis),
            Self::Digest(digest) => {
                digest.parts.values().try_for_each(|part| part.with_diagnosis(&mut read_steps))
            }
        }
    }

    fn with_journey(&self, id: ProbeId, read: impl FnOnce(&Case, &Journey)) {
        match self {
            Self::Single(diagnosis) => {
                if let Some((case, journey)) = diagnosis.trace.journey(id) {
                    read(case, journey);
                }
            }
            Self::Digest(digest) => digest.with_journey(id, read),
        }
    }

    fn repeats(&self) -> Vec<&Repeat<'a>> {
        match self {
            Self::Single(diagnosis) => diagnosis.repeats().map(|(_, repeat)| repeat).collect(),
            Self::Digest(digest) => digest.repeats().map(|(_, repeat)| repeat).collect(),
        }
    }

    fn results(&self) -> Vec<TargetResult<'_>> {
        match self {
            Self::Single(diagnosis) => vec![TargetResult {
                name: text::title_of(diagnosis.case().recording, diagnosis.case().setup),
                verdict: Some(diagnosis.verdict),
                findings: &diagnosis.findings,
                doubts: &diagnosis.doubts,
            }],
            Self::Digest(digest) => digest.parts.values().map(TargetResult::of_part).collect(),
        }
    }

    const fn recording(&self) -> &'a Recording {
        match self {
            Self::Single(diagnosis) => diagnosis.case().recording,
            Self::Digest(digest) => digest.whole.recording,
        }
    }

    pub fn page(&self, verbose: bool) -> page::Page {
        match self {
            Self::Single(diagnosis) => text::answer(diagnosis, verbose),
            Self::Digest(digest) => text::digest::answer(digest, verbose),
        }
    }

    /// The same as [`Self::json`], as a document that is never whole in memory.
    pub fn write_json(&self, verbose: bool, out: impl std::io::Write) -> std::io::Result<()> {
        match self {
            Self::Single(diagnosis) => json::write_document(&json::answer(diagnosis), out),
            Self::Digest(digest) => json::write_document(&json::Document { digest, verbose }, out),
        }
    }

    pub fn json(&self, verbose: bool) -> serde_json::Value {
        match self {
            Self::Single(diagnosis) => json::answer(diagnosis),
            Self::Digest(digest) => json::digest(digest, verbose),
        }
    }
}
