//! Notes each change to the node's network, on a thread of its own.
//!
//! It wakes for every notification, since the process that made a change is gone a moment later. What it must then read
//! of the node is paced by what that costs.

mod actors;
mod legacy;
mod nftables;
mod routing;
mod rules;

use std::{
    collections::BTreeMap,
    io::{PipeReader, PipeWriter},
    os::fd::AsFd as _,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::Result;
use nettrace_core::{
    history::changes::{self, MOST_IN_AN_AREA},
    model::{Actor, Changed, Netns, NodeChange},
};
use nix::poll::{PollFd, PollFlags, poll};

use self::{legacy::Legacy, nftables::Nftables, routing::Routing};
use super::{facts::settings, uptime_ms};

/// For what has no notification.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// How much unused time a [`Pace`] keeps.
const SAVED: Duration = Duration::from_secs(30);

/// The thread ends when this is dropped.
pub struct ChangeLog {
    log: Log,
    _stop: PipeWriter,
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Noted>>);

#[derive(Default)]
struct Noted {
    changes: Vec<NodeChange>,
    refusals: Vec<String>,
}

/// When a change was made, and by whom.
#[derive(Clone)]
struct Origin {
    time_ms: u64,
    by: Option<Actor>,
}

/// Keeps one kind of reading to a share of a processor.
struct Pace {
    share: u32,
    not_before: Instant,
}

struct Watcher {
    log: Log,
    routing: Routing,
    /// `None` on a kernel without it.
    nftables: Option<Nftables>,
    legacy: Legacy,
    settings: BTreeMap<String, u64>,
}

impl ChangeLog {
    /// The thread is in the caller's namespace. Returns once the node has been read for the first time.
    pub fn start() -> Result<Self> {
        let log = Log::default();
        let routing = Routing::start(&log)?;
        let nftables =
            Nftables::start().inspect_err(|error| log::debug!("cannot follow nftables: {error:#}")).ok();
        let settings = read_settings(&routing);
        let watcher = Watcher { log: log.clone(), routing, nftables, legacy: Legacy::start(), settings };
        let (stopped, stop) = std::io::pipe()?;
        std::thread::spawn(move || watcher.run(&stopped));
        Ok(Self { log, _stop: stop })
    }

    /// Their times are since the boot.
    pub fn take(&self) -> Vec<NodeChange> {
        std::mem::take(&mut self.log.noted().changes)
    }

    /// The routes and routing rules that now refuse calls.
    pub fn refusals(&self) -> Vec<String> {
        self.log.noted().refusals.clone()
    }
}

impl Watcher {
    fn run(mut self, stopped: &PipeReader) {
        let mut next_poll = Instant::now() + POLL_INTERVAL;
        while self.wait(stopped) {
            if let Some(nftables) = &mut self.nftables {
                nftables.update(&self.log);
            }
            self.routing.update(&self.log);
            if Instant::now() >= next_poll {
                self.legacy.update(&self.log);
                self.update_settings();
                next_poll = Instant::now() + POLL_INTERVAL;
            }
        }
    }

    /// Returns whether to go on.
    fn wait(&self, stopped: &PipeReader) -> bool {
        const TIMEOUT_MS: u16 = 500;
        let sockets = [stopped.as_fd(), self.routing.as_fd()]
            .into_iter()
            .chain(self.nftables.as_ref().map(Nftables::as_fd));
        let mut sockets: Vec<PollFd> = sockets.map(|socket| PollFd::new(socket, PollFlags::POLLIN)).collect();
        let _ = poll(&mut sockets, TIMEOUT_MS);
        sockets[0].any() != Some(true)
    }

    fn update_settings(&mut self) {
        let now = read_settings(&self.routing);
        let changed = now.iter().filter_map(|(name, &to)| {
            Some((name, *self.settings.get(name).filter(|&&from| from != to)?, to))
        });
        let changed: Vec<_> = changed.collect();
        // The kernel copies the general switch to every device's.
        let has_switched = changed.iter().any(|(name, ..)| name.ends_with("/ip_forward"));
        for (name, from, to) in changed {
            if !(has_switched && name.starts_with("net/ipv4/") && name.ends_with("/forwarding")) {
                self.log.add(Changed::Setting { name: name.clone(), from, to }, Origin::unknown());
            }
        }
        self.settings = now;
    }
}

fn read_settings(routing: &Routing) -> BTreeMap<String, u64> {
    let mut all =
        settings::read(&Netns { links: routing.own_links().cloned().collect(), ..Netns::default() });
    all.retain(|name, _| !name.ends_with("_count"));
    all
}

impl Log {
    fn noted(&self) -> MutexGuard<'_, Noted> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add(&self, what: Changed, Origin { time_ms, by }: Origin) {
        changes::add(&mut self.noted().changes, NodeChange::at(time_ms, what, by), MOST_IN_AN_AREA);
    }
}

impl Origin {
    fn now(by: Option<Actor>) -> Self {
        Self { time_ms: uptime_ms(), by }
    }

    fn unknown() -> Self {
        Self::now(None)
    }
}

impl Pace {
    /// One part in `share`.
    fn new(share: u32) -> Self {
        let now = Instant::now();
        Self { share, not_before: now.checked_sub(SAVED).unwrap_or(now) }
    }

    fn is_due(&self) -> bool {
        Instant::now() >= self.not_before
    }

    /// For a reading that began then. Unused time makes up for a few in a row.
    fn charge(&mut self, start: Instant) {
        const LONGEST_PAUSE: Duration = Duration::from_mins(1);
        let earliest = start.checked_sub(SAVED).unwrap_or(start);
        self.not_before =
            (self.not_before.max(earliest) + self.share * start.elapsed()).min(start + LONGEST_PAUSE);
    }
}
