//! A recording on disk: a header line, then one entry a line.

use std::{
    fs::{File, Permissions, TryLockError},
    io::{BufRead as _, BufReader, BufWriter, Read as _, Write as _},
    os::unix::fs::{OpenOptionsExt as _, PermissionsExt as _},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::{Entry, Recording};
use crate::protocol::{MAX_FRAME_BYTES, frame};

const FORMAT: &str = "nettrace-recording";
const VERSION: u32 = 1;
const MAX_FILE_BYTES: u64 = 1 << 30;
/// An entry is a frame and the name of its host.
const MAX_LINE_BYTES: u64 = MAX_FRAME_BYTES as u64 + 1024;

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u32,
}

pub struct Writer {
    path: PathBuf,
    file: BufWriter<File>,
    /// Entries from before the target was resolved. A mistyped target must not cost an older file.
    held: Option<Vec<u8>>,
    created: bool,
}

impl Writer {
    /// Proves that the file can be written, without changing one that exists.
    pub fn open(path: &Path) -> Result<Self> {
        let created = !path.exists();
        let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(path);
        let file = file.with_context(|| Self::complaint(path))?;
        let is_taken = file.metadata()?.is_file() && matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        ensure!(!is_taken, "{}: another trace is writing it", Self::complaint(path));
        let file = BufWriter::new(file);
        let header = frame(&Header { format: FORMAT.to_owned(), version: VERSION });
        Ok(Self { path: path.to_owned(), file, held: Some(header), created })
    }

    pub fn write(&mut self, entry: &Entry) -> Result<()> {
        self.try_write(entry).with_context(|| Self::complaint(&self.path))
    }

    fn try_write(&mut self, entry: &Entry) -> std::io::Result<()> {
        if let Some(held) = self.held.take_if(|_| matches!(entry, Entry::Setup(_))) {
            let file = self.file.get_ref();
            if file.metadata()?.is_file() {
                file.set_permissions(Permissions::from_mode(0o600))?;
                file.set_len(0)?;
            }
            self.file.write_all(&held)?;
        }
        if let Some(held) = &mut self.held {
            held.extend(frame(entry));
            return Ok(());
        }
        self.file.write_all(&frame(entry))?;
        // Sightings come in bursts, and each burst ends with an answer.
        match entry {
            Entry::Report { report, .. } if !report.is_answer() => Ok(()),
            _ => self.file.flush(),
        }
    }

    fn complaint(path: &Path) -> String {
        format!("cannot write the recording {}", path.display())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if self.created && self.held.is_some() {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

/// Reads a recording, up to the cut if it was cut short.
pub fn read(path: &Path) -> Result<Recording> {
    parse(path).with_context(|| format!("cannot read {}", path.display()))
}

fn parse(path: &Path) -> Result<Recording> {
    let file = File::open(path)?;
    ensure!(file.metadata()?.len() <= MAX_FILE_BYTES, "it is larger than the limit of 1 GiB");
    let mut input = BufReader::new(file);
    let mut next_line = || -> Result<Vec<u8>> {
        let mut line = Vec::new();
        input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
        ensure!((line.len() as u64) < MAX_LINE_BYTES, "it has a line longer than the limit of 32 MiB");
        Ok(line)
    };

    let first = next_line()?;
    let first = first.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&first);
    let header = serde_json::from_slice::<Header>(first).ok().filter(|header| header.format == FORMAT);
    let Header { version, .. } =
        header.context("it is not a recording: those are written by --record FILE")?;
    ensure!(
        version <= VERSION,
        "its format version is {version}, and this nettrace reads up to {VERSION}: upgrade it"
    );

    let mut recording = Recording::default();
    for number in 2.. {
        let line = next_line()?;
        match serde_json::from_slice(&line) {
            Ok(entry) => recording.apply(entry),
            Err(_) if !line.ends_with(b"\n") => break,
            Err(_) if line.trim_ascii().is_empty() => {}
            Err(error) => bail!("line {number} is damaged: {error}"),
        }
    }
    Ok(recording)
}

#[cfg(test)]
mod tests {
    use super::Writer;

    #[test]
    fn two_traces_cannot_write_one_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let first = Writer::open(file.path()).unwrap();
        let refusal = Writer::open(file.path()).err().unwrap().to_string();
        assert!(refusal.contains("another trace is writing it"), "{refusal}");
        drop(first);
        Writer::open(file.path()).unwrap();
    }
}
