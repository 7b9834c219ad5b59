//! The processes in a network namespace, and the files that they see.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io::Read as _,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};
use itertools::Itertools as _;
use nettrace_core::model::Process;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};

const MAX_FILE_MIB: u64 = 16;

/// Their directories in `/proc`, for the calling thread's namespace, by rising id.
pub fn in_this_netns() -> Vec<PathBuf> {
    let here = fs::read_link("/proc/thread-self/ns/net").ok();
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let ids = entries.filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok()).sorted();
    let processes = ids.map(|id| Path::new("/proc").join(id.to_string()));
    processes.filter(|process| fs::read_link(process.join("ns/net")).ok() == here).collect()
}

/// One of its files in `/proc`. Empty if it has gone.
pub fn status(process: &Path, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(process.join(name)).unwrap_or_default()).trim_end().to_owned()
}

/// The inodes of those that it holds.
pub fn sockets(process: &Path) -> impl Iterator<Item = u32> + use<> {
    fs::read_dir(process.join("fd")).into_iter().flatten().flatten().filter_map(|descriptor| {
        let target = fs::read_link(descriptor.path()).ok()?;
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    })
}

/// The first process that holds each of these sockets, by inode. It looks only in the calling thread's namespace: the
/// rest of a busy node holds very many descriptors.
pub fn holders(mut wanted: HashSet<u32>) -> HashMap<u32, Process> {
    let mut holders = HashMap::new();
    let processes = if wanted.is_empty() { Vec::new() } else { in_this_netns() };
    for directory in processes {
        let Some(pid) = directory.file_name().and_then(|name| name.to_str()?.parse().ok()) else { continue };
        let process = Process { pid, name: status(&directory, "comm") };
        let most = wanted.len();
        holders.extend(
            sockets(&directory)
                .filter(|inode| wanted.remove(inode))
                .take(most)
                .map(|inode| (inode, process.clone())),
        );
    }
    holders
}

/// The value of `-NAME` or `--NAME` on its command line.
pub fn flag(process: &Path, name: &str) -> Option<String> {
    let line = status(process, "cmdline");
    line.split('\0').chain([""]).tuple_windows().find_map(|(word, next)| {
        match word.strip_prefix('-')?.trim_start_matches('-').strip_prefix(name)? {
            "" => Some(next.to_owned()),
            rest => rest.strip_prefix('=').map(str::to_owned),
        }
    })
}

/// A container may put anything at that path, so no link leads out of its root, and only a plain file is opened.
pub fn read(root: &Path, path: &str) -> Result<String> {
    let read = || {
        let how =
            OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_IN_ROOT);
        let found = File::from(openat2(File::open(root)?, path, how).map_err(std::io::Error::from)?);
        ensure!(found.metadata()?.is_file(), "it is not a plain file");
        // Some files of the kernel's never end.
        let how = OpenHow::new().flags(OFlag::O_NONBLOCK | OFlag::O_CLOEXEC).resolve(ResolveFlag::empty());
        let again = format!("/proc/thread-self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&found));
        let mut bytes = Vec::new();
        File::from(openat2(nix::fcntl::AT_FDCWD, again.as_str(), how)?)
            .take((MAX_FILE_MIB << 20) + 1)
            .read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_FILE_MIB << 20, "it is larger than {MAX_FILE_MIB} MiB");
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    };
    read().with_context(|| format!("cannot read {path}"))
}
