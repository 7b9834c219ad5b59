//! The answer, in each form that it is printed in.

pub mod cleanup;
pub mod doctor;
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
    diagnose::{Case, Diagnosis, Digest, Verdict},
    model::Goal,
    recording::{Mode, Recording},
};

pub const BAD: Style = AnsiColor::Red.on_default().bold();
const GOOD: Style = AnsiColor::Green.on_default();
const UNSURE: Style = AnsiColor::Yellow.on_default().bold();
const STRONG: Style = Style::new().bold();
const FAINT: Style = Style::new().dimmed();
const PLAIN: Style = Style::new();

/// A recording's diagnosis, whichever command made it.
pub enum Answer<'a> {
    Single(Diagnosis<'a>),
    Digest(Digest<'a>),
}

impl<'a> Answer<'a> {
    pub fn of(recording: &'a Recording) -> Result<Self> {
        match recording.mode() {
            Mode::Trace => Diagnosis::of(recording).map(Self::Single),
            Mode::Check | Mode::Watch => Digest::of(recording).map(Self::Digest),
        }
    }

    pub const fn verdict(&self) -> Verdict {
        match self {
            Self::Single(diagnosis) => diagnosis.verdict,
            Self::Digest(digest) => digest.verdict,
        }
    }

    pub fn findings(&self) -> &[crate::diagnose::Finding] {
        match self {
            Self::Single(diagnosis) => &diagnosis.findings,
            Self::Digest(digest) => &digest.findings,
        }
    }

    fn cases(&self) -> Vec<&Case<'a>> {
        match self {
            Self::Single(diagnosis) => diagnosis.parts().map(|part| &part.case).collect(),
            Self::Digest(digest) => {
                digest.parts.values().flat_map(Diagnosis::parts).map(|part| &part.case).collect()
            }
        }
    }

    /// What a CI server or a metric has a result for: the target, or each part of a check.
    fn results(&self) -> Vec<(String, &Diagnosis<'a>)> {
        match self {
            Self::Single(diagnosis) => {
                vec![(text::title_of(diagnosis.case.recording, diagnosis.case.setup), diagnosis)]
            }
            Self::Digest(digest) => {
                let named = digest.parts.values().map(|part| match part.case.setup.subject.goal {
                    // A node has a part for each address family.
                    Goal::Address { to, .. } if to.is_ipv6() => {
                        (format!("{} (IPv6)", Digest::name(part)), part)
                    }
                    _ => (Digest::name(part), part),
                });
                named.collect()
            }
        }
    }

    fn is_untested(&self, part: &Diagnosis) -> bool {
        matches!(self, Self::Digest(_)) && (Digest::is_untested(part) || Digest::is_isolated(part))
    }

    const fn recording(&self) -> &'a Recording {
        match self {
            Self::Single(diagnosis) => diagnosis.case.recording,
            Self::Digest(digest) => digest.whole.recording,
        }
    }

    pub fn page(&self, verbose: bool) -> page::Page {
        match self {
            Self::Single(diagnosis) => text::answer(diagnosis, verbose),
            Self::Digest(digest) => text::digest::answer(digest, verbose),
        }
    }

    pub fn json(&self, verbose: bool) -> serde_json::Value {
        match self {
            Self::Single(diagnosis) => json::answer(diagnosis),
            Self::Digest(digest) => json::digest(digest, verbose),
        }
    }
}
