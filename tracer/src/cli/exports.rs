//! The files of `--pcap` and `--html`.

use std::{
    fs::File,
    io::Write as _,
    os::unix::fs::{MetadataExt as _, OpenOptionsExt as _, fchown},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};
use itertools::Itertools as _;

use super::args::Flags;
use crate::report::{Answer, html, pcap};

/// Opened before the trace, so that a bad path costs nothing. One that exists is kept until there is an answer.
pub struct Exports {
    pcap: Option<Export>,
    html: Option<Export>,
}

struct Export {
    path: PathBuf,
    file: File,
    is_unused: bool,
}

impl Exports {
    /// `recording` is the one that is read or written besides.
    pub fn open(flags: &Flags, recording: Option<&Path>) -> Result<Self> {
        let open = |path: &Option<PathBuf>| path.as_deref().map(Export::open).transpose();
        let exports = Self { pcap: open(&flags.pcap)?, html: open(&flags.html)? };
        let paths = [flags.pcap.as_deref(), flags.html.as_deref(), recording].into_iter().flatten();
        let files = paths.filter_map(|path| path.metadata().ok()).filter(std::fs::Metadata::is_file);
        ensure!(
            files.map(|file| (file.dev(), file.ino())).all_unique(),
            "--pcap, --html and the recording each need a file of their own"
        );
        Ok(exports)
    }

    pub fn write(self, answer: &Answer, verbose: bool) -> Result<()> {
        self.html
            .map_or(Ok(()), |file| file.write(|| Ok(html::render(&answer.page(verbose)).into_bytes())))?;
        self.pcap.map_or(Ok(()), |file| file.write(|| pcap::write(answer)))
    }
}

impl Export {
    fn open(path: &Path) -> Result<Self> {
        let is_new = path.symlink_metadata().is_err();
        let file = File::options().write(true).create_new(is_new).mode(0o600).open(path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        // The browser or Wireshark that opens it does not run under sudo.
        let id = |name: &str| std::env::var(name).ok()?.parse().ok();
        if is_new {
            let _ = fchown(&file, id("SUDO_UID"), id("SUDO_GID"));
        }
        Ok(Self { path: path.to_owned(), file, is_unused: is_new })
    }

    fn write(mut self, contents: impl FnOnce() -> Result<Vec<u8>>) -> Result<()> {
        let written = contents().and_then(|contents| {
            if self.file.metadata()?.is_file() {
                self.file.set_len(0)?;
            }
            Ok(self.file.write_all(&contents)?)
        });
        self.is_unused &= written.is_err();
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        if self.is_unused {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}
