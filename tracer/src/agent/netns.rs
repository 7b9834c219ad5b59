//! Handles on network namespaces.

use std::{
    fs::File,
    os::{
        fd::{AsRawFd as _, RawFd},
        unix::fs::MetadataExt as _,
    },
    path::Path,
    sync::Arc,
};

use anyhow::{Context as _, Result};
use nettrace_core::model::NetnsId;
use nix::sched::{CloneFlags, setns};

const CURRENT: &str = "/proc/thread-self/ns/net";

#[derive(Clone)]
pub struct Namespace {
    pub id: NetnsId,
    file: Arc<File>,
}

impl Namespace {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)
            .with_context(|| format!("cannot open the network namespace {}", path.display()))?;
        Ok(Self { id: NetnsId(file.metadata()?.ino().try_into()?), file: Arc::new(file) })
    }

    /// The calling thread's.
    pub fn current() -> Result<Self> {
        Self::open(Path::new(CURRENT))
    }

    pub fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    /// Moves the calling thread in for good.
    pub fn enter(&self) -> Result<()> {
        // Even entering one's own takes privileges, which an outside client lacks.
        if std::fs::metadata(CURRENT)?.ino() == u64::from(self.id.0) {
            return Ok(());
        }
        setns(&*self.file, CloneFlags::CLONE_NEWNET).context("cannot enter the network namespace")
    }

    /// Runs `work` inside, on a thread of its own. Sockets that it opens stay in the namespace.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        std::thread::scope(|scope| scope.spawn(|| self.enter().and_then(|()| work())).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
