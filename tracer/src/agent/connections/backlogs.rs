//! The connections that a server has long left unaccepted, and the state of its process.

use std::{collections::BTreeMap, fs, net::SocketAddr, path::Path, time::Duration};

use anyhow::Result;
use itertools::Itertools as _;
use nettrace_core::model::{Backlog, NetnsId, Process, Protocol, ServerProcess};

use crate::agent::{facts::listeners, process_files::status};

/// A server that is only busy gets to its queue sooner.
const LONG_WAIT: Duration = Duration::from_secs(2);
const MAX_SERVERS: usize = 64;

/// By the address that was called: how many wait, and the longest wait.
#[derive(Default)]
pub struct Backlogs(BTreeMap<SocketAddr, (u32, Duration)>);

impl Backlogs {
    pub fn add(&mut self, server: SocketAddr, wait: Duration) {
        if self.0.len() < MAX_SERVERS || self.0.contains_key(&server) {
            let (waiting, longest) = self.0.entry(server).or_default();
            *waiting += 1;
            *longest = wait.max(*longest);
        }
    }

    /// Call it inside that namespace.
    pub fn of(mut self, netns: NetnsId) -> Result<Vec<Backlog>> {
        self.0.retain(|_, (_, longest)| *longest >= LONG_WAIT);
        if self.0.is_empty() {
            return Ok(Vec::new());
        }
        let listeners = listeners::read()?;
        // The kernel's own servers, such as NFS's, have sockets without an inode too, and an empty queue.
        let backlogs = self.0.into_iter().filter_map(|(server, (waiting, longest_wait))| {
            let listener =
                listeners.iter().find(|each| each.takes(Protocol::Tcp, server) && each.queued > 0)?;
            let holder = listener.process.clone().and_then(state_of);
            Some(Backlog { netns, server, waiting, longest_wait, holder })
        });
        Ok(backlogs.collect())
    }
}

fn state_of(process: Process) -> Option<ServerProcess> {
    let directory = Path::new("/proc").join(process.pid.to_string());
    let limits = status(&directory, "limits");
    let files = limits.lines().find_map(|line| line.strip_prefix("Max open files"))?;
    let (file_limit, hard_file_limit) =
        files.split_whitespace().map_while(|word| word.parse().ok()).collect_tuple()?;
    let is_stopped = |line: &str| line.starts_with("State:") && line.contains("stop");
    // The limit is on a new descriptor's number, so those above it take no room.
    let descriptors = fs::read_dir(directory.join("fd")).ok()?.flatten();
    let numbers = descriptors.filter_map(|entry| entry.file_name().to_str()?.parse::<u64>().ok());
    Some(ServerProcess {
        process,
        is_stopped: status(&directory, "status").lines().any(is_stopped),
        open_files: numbers.filter(|&number| number < file_limit).count() as u64,
        file_limit,
        hard_file_limit,
    })
}
