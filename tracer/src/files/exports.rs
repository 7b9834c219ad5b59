//! The files of `--pcap` and `--html`.

use std::{os::unix::fs::MetadataExt as _, path::Path};

use anyhow::{Context as _, Result, ensure};
use itertools::Itertools as _;
use nettrace_core::report::{Answer, html, pcap};

use super::output_file::OutputFile;

pub struct Exports {
    pcap: Option<OutputFile>,
    html: Option<OutputFile>,
    has_packets: bool,
}

impl Exports {
    /// `recording` is the one that is read or written besides.
    pub fn open(pcap: Option<&Path>, html: Option<&Path>, recording: Option<&Path>) -> Result<Self> {
        let open = |path: &Path| {
            let files = [pcap, html, recording].into_iter().flatten().filter_map(|path| path.metadata().ok());
            ensure!(
                files.filter(std::fs::Metadata::is_file).map(|file| (file.dev(), file.ino())).all_unique(),
                "--pcap, --html and the recording each need a file of their own"
            );
            OutputFile::open(path).with_context(|| complaint(path))
        };
        Ok(Self { pcap: pcap.map(open).transpose()?, html: html.map(open).transpose()?, has_packets: false })
    }

    /// For a file that is written as the packets come. The first call empties it.
    pub fn add_packets(&mut self, bytes: &[u8]) -> Result<()> {
        let Some(path) = self.pcap.as_ref().map(|file| file.path.clone()) else { return Ok(()) };
        self.write_packets(bytes).with_context(|| complaint(&path))
    }

    fn write_packets(&mut self, bytes: &[u8]) -> std::io::Result<()> {
        let Some(file) = &mut self.pcap else { return Ok(()) };
        if std::mem::replace(&mut self.has_packets, true) { file.append(bytes) } else { file.replace(bytes) }
    }

    pub fn write_page(&mut self, page: impl FnOnce() -> String) -> Result<()> {
        let Some(mut file) = self.html.take() else { return Ok(()) };
        file.replace(page().as_bytes()).with_context(|| complaint(&file.path))
    }

    pub fn write(mut self, answer: &Answer, verbose: bool) -> Result<()> {
        self.write_page(|| html::of_answer(answer, verbose))?;
        let Some(path) = self.pcap.as_ref().map(|file| file.path.clone()) else { return Ok(()) };
        pcap::write(answer, |bytes| Ok(self.write_packets(bytes)?)).with_context(|| complaint(&path))
    }
}

fn complaint(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
