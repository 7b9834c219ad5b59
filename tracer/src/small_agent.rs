//! Finds `nettrace-agent`, which a release and `cargo install` put beside nettrace. Without it, nettrace is its own agent.

use std::{
    fs::{self, File},
    os::unix::{fs::MetadataExt as _, process::CommandExt as _},
    path::PathBuf,
    process::Command,
};

use nettrace_core::protocol::RELEASE;
use object::{Object as _, ObjectSection as _, ReadCache};

/// The one that was built and installed with the running program, and so needs the same libraries.
pub fn own() -> Option<PathBuf> {
    beside_us("nettrace-agent")
}

/// The static one among a release's files, for a processor as `uname -m` has it.
pub fn released(machine: &str) -> Option<PathBuf> {
    beside_us(&format!("nettrace-agent-linux-{machine}"))
}

/// It runs as root, so one that another user has put into a shared directory is passed over. So is another release's.
fn beside_us(name: &str) -> Option<PathBuf> {
    let running = std::env::current_exe().ok()?;
    let path = running.with_file_name(name);
    let (ours, its) = (fs::metadata(&running).ok()?, fs::symlink_metadata(&path).ok()?);
    if !its.is_file() || its.uid() != ours.uid() {
        return None;
    }
    let data = ReadCache::new(File::open(&path).ok()?);
    let release = object::File::parse(&data).ok()?.section_by_name(".nettrace")?.data().ok()?;
    (release == RELEASE.as_bytes()).then_some(path)
}

/// Returns only if there is none that runs here.
pub fn hand_over() {
    if let Some(path) = own() {
        let _ = Command::new(path).arg("agent").exec();
    }
}
