//! The answers of `history` and `policy`, which rest on what nodes have kept. Times are in the reader's zone.

mod preview;
pub(super) mod rows;
pub(super) mod timeline;

use anyhow::Result;
use jiff::tz::TimeZone;
use serde_json::Value;

use super::{BAD, GOOD, UNSURE, html, page::Page, text};
use crate::{
    explain::{Note, Verdict},
    history::{Timeline, preview::Preview},
    recording::Recording,
};

pub enum HistoryAnswer<'a> {
    Timeline(Timeline<'a>),
    Preview(Preview<'a>),
}

impl<'a> HistoryAnswer<'a> {
    pub fn of(recording: &'a Recording) -> Result<Self> {
        match recording.question.as_ref().and_then(|question| question.proposal.as_ref()) {
            Some(proposal) => Ok(Self::Preview(Preview::of(recording, proposal))),
            None => Timeline::of(recording).map(Self::Timeline),
        }
    }

    pub const fn verdict(&self) -> Verdict {
        match self {
            Self::Timeline(timeline) => timeline.verdict,
            Self::Preview(preview) => preview.verdict,
        }
    }

    pub fn page(&self, zone: &TimeZone, verbose: bool) -> Page {
        match self {
            Self::Timeline(own) => timeline::page(own, zone, verbose),
            Self::Preview(own) => preview::page(own, zone, verbose),
        }
    }

    pub fn html(&self, zone: &TimeZone, verbose: bool) -> String {
        match self {
            Self::Timeline(own) => html::of_timeline(own, zone, verbose),
            Self::Preview(own) => html::render(&preview::page(own, zone, true)),
        }
    }

    pub fn json(&self) -> Value {
        match self {
            Self::Timeline(own) => timeline::json(own),
            Self::Preview(own) => preview::json(own),
        }
    }
}

fn write_verdict(page: &mut Page, verdict: Verdict, summary: &str) {
    let (style, word) = match verdict {
        Verdict::Healthy => (GOOD.bold(), "Healthy"),
        Verdict::Broken => (BAD, "Broken"),
        Verdict::Inconclusive => (UNSURE, "Unclear"),
    };
    page.gap();
    page.paragraph(style, word, summary);
    page.gap();
}

pub(super) fn write_notes(page: &mut Page, doubts: &[Note], notes: &[Note]) {
    page.gap();
    for (label, note) in
        doubts.iter().map(|each| ("Unclear", each)).chain(notes.iter().map(|each| ("Note", each)))
    {
        text::note(page, label, note);
    }
}
