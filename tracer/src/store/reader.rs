//! Reads a directory, whether or not a monitor is writing to it.

use std::{fs, io::ErrorKind, ops::RangeInclusive, path::Path};

use anyhow::{Context as _, Result};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use nettrace_core::{
    history::{
        reading::{self, LEAD_MS, Part, Reading},
        segment,
    },
    model::{Boot, HistoryRequest, Interval, NodeHistory, Period, Wanted},
};

use super::Kind;

/// Enough to show that connections worked.
const TRAFFIC_WITH_FAILURES_MS: u64 = 3_600_000;
/// Keeps an answer well inside a frame.
const MAX_EVIDENCE_BYTES: usize = 12 << 20;

pub fn read(directory: &Path, request: &HistoryRequest) -> Result<NodeHistory> {
    read_at(directory, request, &super::this_boot(), crate::agent::uptime_ms())
}

pub(super) fn read_at(
    directory: &Path,
    request: &HistoryRequest,
    boot: &Boot,
    uptime_ms: u64,
) -> Result<NodeHistory> {
    let mut reader = Reader { directory, request, reading: Reading::new(request, boot, uptime_ms) };
    // First, since a journal may become part of a segment at any moment.
    reader.read_journals()?;
    let ids = match request.wanted {
        Wanted::Traffic => Some(0..=u64::MAX),
        Wanted::Failures => reader.read_segments(Kind::Events, &(0..=u64::MAX))?,
        Wanted::Counts => reader.read_segments(Kind::Events, &(0..=u64::MAX)).map(|_| None)?,
    };
    if let Some(ids) = ids {
        reader.read_segments(Kind::Traffic, &ids)?;
    }
    let mut history = reader.reading.finish();
    if request.wanted == Wanted::Failures {
        history.evidence = evidence(directory, &history);
    }
    Ok(history)
}

struct Reader<'a> {
    directory: &'a Path,
    request: &'a HistoryRequest,
    reading: Reading,
}

impl Reader<'_> {
    /// A file that has just been removed is an empty one.
    fn with_intervals<T>(
        &self,
        kind: Kind,
        number: u64,
        take: impl FnOnce(&mut dyn Iterator<Item = Interval>) -> T,
    ) -> Result<T> {
        let path = kind.path(self.directory, number);
        let bytes = fs::read(&path)
            .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(Vec::new()) } else { Err(error) });
        let read = || anyhow::Ok(take(&mut segment::read(&bytes?)?));
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    fn read_journals(&mut self) -> Result<()> {
        for number in Kind::Journal.numbers(self.directory)?.into_iter().rev() {
            let Some(sum) = self.with_intervals(Kind::Journal, number, |all| segment::added_up(all))? else {
                continue;
            };
            if self.request.wanted != Wanted::Traffic {
                self.reading.add(&sum, Part::Events);
            }
            self.reading.add(&sum, Part::Traffic);
        }
        Ok(())
    }

    /// Reads the intervals with these ids, back to the start of the time asked about. Returns the ids of its last hour.
    fn read_segments(
        &mut self,
        kind: Kind,
        ids: &RangeInclusive<u64>,
    ) -> Result<Option<RangeInclusive<u64>>> {
        let HistoryRequest { since_ms, until_ms, .. } = *self.request;
        let last_hour = Period {
            first_ms: since_ms.max(until_ms.saturating_sub(TRAFFIC_WITH_FAILURES_MS)),
            last_ms: until_ms,
        };
        let part = if kind == Kind::Events { Part::Events } else { Part::Traffic };
        let mut found: Option<RangeInclusive<u64>> = None;
        for number in kind.numbers(self.directory)?.into_iter().rev().filter(|number| number <= ids.end()) {
            let intervals = self.with_intervals(kind, number, |all| all.collect::<Vec<_>>())?;
            for interval in intervals.iter().rev().filter(|each| ids.contains(&each.id)) {
                let Some(period) = self.reading.add(interval, part) else { continue };
                if period.last_ms.saturating_add(LEAD_MS) < since_ms {
                    return Ok(found);
                } else if period.is_near(last_hour, 0) {
                    found = Some(interval.id..=found.map_or(interval.id, |later| *later.end()));
                }
            }
            if number <= *ids.start() {
                break;
            }
        }
        Ok(found)
    }
}

/// One that has expired, or was never written, is left out.
fn evidence(directory: &Path, history: &NodeHistory) -> Vec<(u64, String)> {
    let read = |number: u64| Some((number, fs::read(Kind::Evidence.path(directory, number)).ok()?));
    let mut bytes = 0;
    let fitting = reading::wanted_recordings(history).into_iter().filter_map(read).take_while(|(_, own)| {
        bytes += own.len();
        bytes <= MAX_EVIDENCE_BYTES
    });
    fitting.map(|(number, own)| (number, BASE64_STANDARD.encode(own))).collect()
}
