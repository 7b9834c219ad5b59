//! The capabilities that tracing needs.

use std::path::Path;

use anyhow::{Context as _, Result, ensure};
use nettrace_core::words::list;

/// `CAP_SYS_ADMIN` covers `CAP_BPF` and `CAP_PERFMON`, and entering a pod needs it anyway.
const NEEDED: [(&str, u32); 3] = [("CAP_SYS_ADMIN", 21), ("CAP_NET_ADMIN", 12), ("CAP_NET_RAW", 13)];

/// `process` is a directory of `/proc`.
pub fn missing_from(process: &Path) -> Result<Vec<&'static str>> {
    let status = std::fs::read_to_string(process.join("status")).context("cannot read /proc")?;
    let held =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    let held = held.context("/proc lists no capabilities")?;
    Ok(NEEDED.iter().filter(|(_, bit)| held & (1 << bit) == 0).map(|(name, _)| *name).collect())
}

pub fn require() -> Result<()> {
    let missing = missing_from(Path::new("/proc/self"))?;
    ensure!(missing.is_empty(), "tracing needs root, and this process lacks {}", list(missing));
    Ok(())
}
