//! The one writer of a directory.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    os::unix::fs::{DirBuilderExt as _, OpenOptionsExt as _},
    path::Path,
    time::Duration,
};

use anyhow::{Context as _, Result, bail};
use nettrace_core::{
    history::{parties::Holders, segment},
    model::{Boot, Holder, Interval, Period},
};

use super::{Kind, LOCK, lane::Lane};

const JOURNAL_TIME_MS: u64 = 300_000;
/// A whole file is in memory when it is read.
const MAX_JOURNAL_BYTES: u64 = 2 << 20;
const MAX_SEGMENT_BYTES: u64 = 256 << 10;
/// A file expires as a whole, so it covers no more than this part of the time to keep.
const SEGMENTS_IN_KEEP: u64 = 24;
/// Past any number that an earlier monitor has given out after its last write.
const RESTART_STEP_MS: u64 = 10_000;
/// Less is how long it takes to read two clocks, or NTP's slewing.
pub const CLOCK_STEP_MS: u64 = 1000;

#[derive(Clone, Copy)]
pub struct Limits {
    pub keep: Duration,
    pub max_bytes: u64,
}

pub struct Store {
    journal: Lane,
    events: Lane,
    traffic: Lane,
    evidence: Lane,
    keep_ms: u64,
    /// The store's own time when the node's uptime was that.
    origin: (u64, u64),
    last_number: u64,
    /// What the current journal says so far.
    written: Option<(Boot, Holders)>,
    _lock: File,
}

impl Store {
    pub fn open(directory: &Path, Limits { keep, max_bytes }: Limits, uptime_ms: u64) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let lock = File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(nix::libc::O_NOFOLLOW)
            .open(directory.join(LOCK))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("another monitor is writing there"),
            locked => locked?,
        }
        // The rest is for the directory itself.
        let eighth = (max_bytes - max_bytes / 32) / 8;
        let lane = |kind: Kind, eighths: u64| Lane::open(directory, kind, eighths * eighth);
        let mut store = Self {
            journal: lane(Kind::Journal, 1)?,
            events: lane(Kind::Events, 2)?,
            traffic: lane(Kind::Traffic, 2)?,
            evidence: lane(Kind::Evidence, 3)?,
            keep_ms: keep.as_millis().try_into()?,
            origin: (0, uptime_ms),
            last_number: 0,
            written: None,
            _lock: lock,
        };
        let lanes = [&store.journal, &store.events, &store.traffic, &store.evidence];
        let newest = lanes.iter().flat_map(|lane| lane.numbers()).max().unwrap_or(0);
        let mut unfinished_ms = 0;
        for number in store.journal.numbers() {
            let covered = store.read_journal(number)?.and_then(|sum| Period::spanning(sum.covered));
            unfinished_ms += covered.map_or(0, |period| period.last_ms.saturating_sub(period.first_ms));
        }
        store.origin.0 = newest + unfinished_ms + RESTART_STEP_MS;
        // The limit may be lower than the last monitor's.
        [&mut store.events, &mut store.traffic, &mut store.evidence]
            .into_iter()
            .try_for_each(|lane| lane.make_room(0))?;
        Ok(store)
    }

    const fn time_ms(&self, uptime_ms: u64) -> u64 {
        self.origin.0 + uptime_ms.saturating_sub(self.origin.1)
    }

    fn new_number(&mut self, uptime_ms: u64) -> u64 {
        self.last_number = self.time_ms(uptime_ms).max(self.last_number + 1);
        self.last_number
    }

    /// `None` while recordings have used up their allowance.
    pub fn new_recording(&mut self, uptime_ms: u64) -> Option<u64> {
        const USUAL_BYTES: u64 = 16 << 10;
        (self.evidence.allowance() >= USUAL_BYTES).then(|| self.new_number(uptime_ms))
    }

    pub fn add_recording(&mut self, number: u64, bytes: &[u8]) -> Result<()> {
        Ok(self.evidence.create(number, bytes)?)
    }

    /// It has all of its holders, of which the journal gets those that are new.
    pub fn append(&mut self, mut interval: Interval, uptime_ms: u64) -> Result<()> {
        let now_ms = self.time_ms(uptime_ms);
        let kept_ms = self.keep_ms + self.keep_ms / SEGMENTS_IN_KEEP;
        [&mut self.events, &mut self.traffic, &mut self.evidence]
            .into_iter()
            .try_for_each(|lane| lane.age(now_ms, kept_ms))?;
        if !self.journal_takes(&interval, now_ms) {
            self.written = None;
            self.empty_journal()?;
        }
        let most_bytes = self.journal_bytes() / 4;
        if let (Some((_, written)), Some((number, _))) = (&mut self.written, self.journal.current()) {
            interval.holders.retain(|address, holder| written.get(address) != Some(holder));
            let new = interval.holders.clone();
            self.journal.append(&segment::member_within(Interval { id: number, ..interval }, most_bytes))?;
            written.extend(new);
        } else {
            let (id, written) =
                (self.new_number(uptime_ms), (interval.boot.clone(), interval.holders.clone()));
            self.journal.create(
                id,
                &[segment::header(), segment::member_within(Interval { id, ..interval }, most_bytes)]
                    .concat(),
            )?;
            self.written = Some(written);
        }
        Ok(())
    }

    fn journal_bytes(&self) -> u64 {
        self.journal.capacity.min(MAX_JOURNAL_BYTES)
    }

    /// Within one journal the clock does not step, and no address changes hands.
    fn journal_takes(&self, interval: &Interval, now_ms: u64) -> bool {
        let (Some((boot, holders)), Some((number, size))) = (&self.written, self.journal.current()) else {
            return false;
        };
        let has_changed_hands = interval.holders.iter().any(|(address, new)| {
            holders.get(address).is_some_and(|old| old != new && *old != Holder::Unnamed)
        });
        now_ms < number + JOURNAL_TIME_MS
            && size < self.journal_bytes() / 2
            && boot.epoch_ms.abs_diff(interval.boot.epoch_ms) < CLOCK_STEP_MS
            && !has_changed_hands
    }

    fn read_journal(&self, number: u64) -> Result<Option<Interval>> {
        let path = self.journal.path(number);
        let read = || anyhow::Ok(segment::added_up(segment::read(&fs::read(&path)?)?));
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// A journal is removed only once both of its halves are written.
    fn empty_journal(&mut self) -> Result<()> {
        for number in self.journal.numbers() {
            if let Some(sum) = self.read_journal(number)? {
                let traffic = Interval { failures: Vec::new(), changes: Vec::new(), ..sum.clone() };
                add_to_segment(&mut self.events, Interval { traffic: Vec::new(), ..sum }, self.keep_ms)?;
                add_to_segment(&mut self.traffic, traffic, self.keep_ms)?;
            }
            self.journal.remove(number)?;
        }
        Ok(())
    }
}

/// It may take a part of the allowance, so that a flood grows coarser the longer it lasts.
fn add_to_segment(lane: &mut Lane, interval: Interval, keep_ms: u64) -> std::io::Result<()> {
    let id = interval.id;
    let member = segment::member_within(interval, lane.allowance() / 4);
    let has_room = |(number, size): (u64, u64)| {
        id < number + keep_ms / SEGMENTS_IN_KEEP && size < MAX_SEGMENT_BYTES.min(lane.capacity / 16)
    };
    if lane.current().is_some_and(has_room) {
        lane.append(&member)
    } else {
        lane.create(id, &[segment::header(), member].concat())
    }
}
