//! The process behind a change. A number alone may be that of another pid namespace, so each is checked.

use std::path::{Path, PathBuf};

use nettrace_core::model::Actor;

use crate::agent::process_files::{self, status};

/// They only pass a command on.
const WRAPPERS: [&str; 12] =
    ["ash", "bash", "busybox", "dash", "env", "fish", "nsenter", "sh", "su", "sudo", "timeout", "zsh"];
const MOST_ANCESTORS: usize = 8;

/// For the process that nftables names.
pub fn named(pid: u32, name: String) -> Actor {
    let process = directory(pid);
    let started_by = (status(&process, "comm") == name).then(|| started_by(&process)).flatten();
    Actor { pid, name, started_by }
}

/// The kernel gives a process's first netlink socket that process's id as its port. `None` if it has been closed.
pub fn of_port(port: u32) -> Option<Actor> {
    let process = Some(directory(port)).filter(|process| port != 0 && process.exists())?;
    // Its columns: address, protocol, port, and last the inode.
    let sockets = std::fs::read_to_string("/proc/thread-self/net/netlink").ok()?;
    let mut rows = sockets.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let inode: u32 =
        rows.find(|row| row.get(1..3) == Some(&["0", &port.to_string()]))?.last()?.parse().ok()?;
    process_files::sockets(&process).find(|&own| own == inode)?;
    Some(named(port, status(&process, "comm"))).filter(|actor| !actor.name.is_empty())
}

fn directory(pid: u32) -> PathBuf {
    Path::new("/proc").join(pid.to_string())
}

fn started_by(process: &Path) -> Option<String> {
    let parent = |process: &Path| {
        let pid = status(process, "status")
            .lines()
            .find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())?;
        (pid > 1).then(|| directory(pid))
    };
    let ancestors = std::iter::successors(parent(process), |each| parent(each)).take(MOST_ANCESTORS);
    ancestors
        .map(|each| status(&each, "comm"))
        .find(|name| !WRAPPERS.contains(&name.as_str()))
        .filter(|name| !name.is_empty())
}
