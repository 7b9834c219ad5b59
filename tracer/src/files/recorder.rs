//! Writes a recording as the trace goes.

use std::path::Path;

use anyhow::{Context as _, Result};
use nettrace_core::{
    protocol::frame,
    recording::{Entry, format},
};

use super::output_file::OutputFile;

pub struct Recorder {
    file: OutputFile,
    unwritten: Vec<u8>,
    written_bytes: u64,
    /// Not until the target is resolved: a mistyped one must not cost an older file.
    has_begun: bool,
    has_failed: bool,
}

impl Recorder {
    pub fn open(path: &Path) -> Result<Self> {
        let file = OutputFile::open(path).with_context(|| complaint(path))?;
        Ok(Self { file, unwritten: format::header(), written_bytes: 0, has_begun: false, has_failed: false })
    }

    pub fn add(&mut self, entry: &Entry) -> Result<()> {
        self.unwritten.extend(frame(entry));
        if matches!(entry, Entry::Setup(_) | Entry::Question(_)) {
            let emptied = self.file.make_private().and_then(|()| self.file.replace(&[]));
            self.has_begun = true;
            emptied.with_context(|| complaint(&self.file.path))?;
        }
        // These come in bursts, and the caller flushes after each.
        if !matches!(entry, Entry::Report { .. }) {
            self.flush();
        }
        Ok(())
    }

    /// A disk that fills up costs the rest of the recording, and not the verdict.
    pub fn flush(&mut self) {
        if !self.has_begun {
            return;
        }
        let bytes = std::mem::take(&mut self.unwritten);
        if !self.has_failed
            && let Err(error) = self.append(&bytes)
        {
            self.has_failed = true;
            log::warn!("{}: {error}. It is cut short, and the trace goes on", complaint(&self.file.path));
        }
    }

    /// A file past the limit could not be opened.
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.written_bytes += bytes.len() as u64;
        format::require_size(self.written_bytes)?;
        Ok(self.file.append(bytes)?)
    }
}

fn complaint(path: &Path) -> String {
    format!("cannot write the recording {}", path.display())
}
