//! A monitor's directory.
//!
//! Every few seconds an interval is appended to the journal. Every few minutes the journal is added up into one interval,
//! whose failures and changes go to an events file, and whose traffic goes to a traffic file. Each recording is an evidence
//! file. Each kind of file has its own share of the room, so none can push out another.
//!
//! Files are numbered by the milliseconds for which monitors have run in the directory. No step of the clock
//! expires them or disturbs their order.

mod lane;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use nettrace_core::model::Boot;

pub use self::{
    reader::read,
    writer::{CLOCK_STEP_MS, Limits, Store},
};
use crate::agent;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Journal,
    Events,
    Traffic,
    Evidence,
}

impl Kind {
    /// What its files' names begin and end with.
    const fn affixes(self) -> (&'static str, &'static str) {
        match self {
            Self::Journal => ("journal-", ".jsonl.gz"),
            Self::Events => ("events-", ".jsonl.gz"),
            Self::Traffic => ("traffic-", ".jsonl.gz"),
            Self::Evidence => ("evidence-", ".ntr.gz"),
        }
    }

    fn path(self, directory: &Path, number: u64) -> PathBuf {
        let (prefix, suffix) = self.affixes();
        directory.join(format!("{prefix}{number:013}{suffix}"))
    }

    /// Of its files, the oldest first.
    fn numbers(self, directory: &Path) -> io::Result<Vec<u64>> {
        let (prefix, suffix) = self.affixes();
        let names =
            fs::read_dir(directory)?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
        let number = |name: String| name.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok();
        let mut numbers: Vec<u64> =
            names.filter_map(number).filter(|&number| self.path(directory, number).is_file()).collect();
        numbers.sort_unstable();
        Ok(numbers)
    }
}

const LOCK: &str = "monitor.lock";

pub fn has_files(directory: &Path) -> bool {
    directory.join(LOCK).exists()
}

pub fn unix_ms() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_millis().try_into().unwrap_or(u64::MAX)
}

/// By the clock as it stands now.
pub fn this_boot() -> Boot {
    Boot { id: agent::boot_id(), epoch_ms: unix_ms().saturating_sub(agent::uptime_ms()) }
}
