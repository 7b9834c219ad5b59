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
    /// Not until the target is resolved: a mistyped one must not cost an older file.
    has_begun: bool,
}

impl Recorder {
    pub fn open(path: &Path) -> Result<Self> {
        let file = OutputFile::open(path).with_context(|| complaint(path))?;
        Ok(Self { file, unwritten: format::header(), has_begun: false })
    }

    pub fn add(&mut self, entry: &Entry) -> Result<()> {
        self.unwritten.extend(frame(entry));
        match entry {
            Entry::Setup(_) => {
                let emptied = self.file.make_private().and_then(|()| self.file.replace(&[]));
                self.has_begun = true;
                emptied.with_context(|| complaint(&self.file.path))?;
                self.flush()
            }
            // These come in bursts, and the caller flushes after each.
            Entry::Report { .. } => Ok(()),
            _ => self.flush(),
        }
    }

    pub fn flush(&mut self) -> Result<()> {
        if self.has_begun {
            self.file
                .append(&std::mem::take(&mut self.unwritten))
                .with_context(|| complaint(&self.file.path))?;
        }
        Ok(())
    }
}

fn complaint(path: &Path) -> String {
    format!("cannot write the recording {}", path.display())
}
