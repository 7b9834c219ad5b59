//! Stands where the agent would on a system other than Linux, which runs only the collector.

use std::path::Path;

use anyhow::{Result, bail};
use nettrace_core::{model::NetnsId, protocol::Station};
use tokio::io::{AsyncRead, AsyncWrite};

const NEEDS_LINUX: &str =
    "probes and agents run only on Linux, so from here use --launch or --via, without --from here";

pub struct Namespace {
    pub id: NetnsId,
}

impl Namespace {
    pub fn open(_: &Path) -> Result<Self> {
        bail!(NEEDS_LINUX)
    }

    pub fn current() -> Result<Self> {
        bail!(NEEDS_LINUX)
    }
}

pub const fn boot_id() -> String {
    String::new()
}

pub const fn uptime_ms() -> u64 {
    0
}

pub fn history_directory(_: Option<&str>) -> std::path::PathBuf {
    std::path::PathBuf::new()
}

pub fn serve(_: Station, _: impl AsyncRead, _: impl AsyncWrite) -> impl Future<Output = Result<()>> {
    std::future::ready(privileges::require())
}

pub mod privileges {
    pub fn require() -> anyhow::Result<()> {
        anyhow::bail!(super::NEEDS_LINUX)
    }
}

pub mod containers {
    pub fn pid_of(_: &str) -> anyhow::Result<u32> {
        anyhow::bail!(super::NEEDS_LINUX)
    }
}
