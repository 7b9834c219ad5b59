//! The configuration of a CoreDNS, or of a cache that is built on it.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result};
use nettrace_core::{
    dns::corefile::{self, Files},
    model::{Protocol, Zone},
};

use super::listeners;
use crate::agent::process_files::{self, flag, status};

struct ServerFiles {
    root: PathBuf,
    corefile: PathBuf,
}

impl Files for ServerFiles {
    fn read(&self, path: &str) -> Option<String> {
        process_files::read(&self.root, path).ok()
    }

    /// Any file in the pattern's directory counts.
    fn has_any(&self, pattern: &str) -> bool {
        let pattern = self.corefile.with_file_name(pattern);
        let directory =
            pattern.parent().and_then(|parent| parent.strip_prefix("/").ok()).unwrap_or(Path::new(""));
        let mut entries = fs::read_dir(self.root.join(directory)).into_iter().flatten().flatten();
        // A mounted ConfigMap keeps directories whose names begin so, even when it is empty.
        entries.any(|entry| !entry.file_name().to_string_lossy().starts_with(".."))
    }
}

pub fn read(address: SocketAddr) -> Result<Vec<Zone>> {
    let listener = listeners::read()?.into_iter().find(|each| each.takes(Protocol::Udp, address));
    let process = listener.and_then(|each| each.process).context("no process listens there")?;
    let process = Path::new("/proc").join(process.pid.to_string());
    let path = flag(&process, "conf")
        .or_else(|| (status(&process, "comm") == "coredns").then(|| "Corefile".to_owned()));
    let path = fs::read_link(process.join("cwd"))?.join(path.context("the server is no CoreDNS")?);
    let root = process.join("root");
    let text = process_files::read(&root, &path.to_string_lossy())?;
    Ok(corefile::zones(&text, &ServerFiles { root, corefile: path }))
}
