//! A recording as bytes: a header line, then one entry a line.

use std::io::{BufRead, Read as _, Write as _};

use anyhow::{Context as _, Result, bail, ensure};
use flate2::{Compression, write::GzEncoder};
use serde::{Deserialize, Serialize};

use super::{Entry, Recording};
use crate::protocol::{MAX_FRAME_BYTES, frame};

const FORMAT: &str = "nettrace-recording";
/// Each version has only added to the one before, so one reader serves all.
pub const VERSION: u32 = 4;
const MAX_BYTES: u64 = 1 << 30;
/// An entry is a frame and the name of its host.
const MAX_LINE_BYTES: u64 = MAX_FRAME_BYTES as u64 + 1024;

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u32,
}

pub fn header() -> Vec<u8> {
    frame(&Header { format: FORMAT.to_owned(), version: VERSION })
}

/// A whole recording, gzipped.
pub fn packed(entries: &[Entry]) -> Vec<u8> {
    gzipped(&std::iter::once(header()).chain(entries.iter().map(frame)).flatten().collect::<Vec<u8>>())
}

pub(crate) fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).expect("memory takes any write")
}

pub fn require_size(bytes: u64) -> Result<()> {
    ensure!(bytes <= MAX_BYTES, "it is larger than the limit of 1 GiB");
    Ok(())
}

/// Reads up to the cut, if it was cut short.
pub fn read(mut input: impl BufRead) -> Result<Recording> {
    let mut bytes = 0;
    let mut next_line = || -> Result<Vec<u8>> {
        let mut line = Vec::new();
        input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
        ensure!((line.len() as u64) < MAX_LINE_BYTES, "it has a line longer than the limit of 32 MiB");
        bytes += line.len() as u64;
        require_size(bytes).map(|()| line)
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
    for number in 2_u64.. {
        let line = next_line()?;
        match serde_json::from_slice(&line) {
            Ok(entry) => recording.apply(entry),
            Err(_) if !line.ends_with(b"\n") => break,
            Err(_) if line.trim_ascii().is_empty() => {}
            Err(error) => bail!("line {number} is damaged: {error}"),
        }
    }
    recording.end_trace(false);
    Ok(recording)
}

#[cfg(test)]
mod tests {
    use std::io::{BufReader, repeat};

    use super::*;

    #[test]
    fn what_cannot_be_read_is_refused_with_the_reason() {
        let newer = format!("{{\"format\":\"{FORMAT}\",\"version\":{}}}\n", VERSION + 1);
        let cases = [
            (read(&b""[..]), "not a recording"),
            (read(newer.as_bytes()), "upgrade it"),
            (read(&[&header()[..], b"{}\n"].concat()[..]), "line 2 is damaged"),
            (read(BufReader::new(repeat(b' '))), "32 MiB"),
        ];
        for (result, expected) in cases {
            let message = result.unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
