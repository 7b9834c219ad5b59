//! The observer of real connections.
//!
//! A kernel program reports each client socket when it stops being open, a sweep reads those that still are, and a tap
//! in each client's namespace sees its lookups. Where the program cannot load, the sweeps go on alone.

mod backlogs;
mod intervals;
mod source_addresses;
mod sweep;
mod tap;

use std::{
    collections::{HashMap, hash_map::Entry},
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::Result;
use nettrace_core::{
    connections::Ledger,
    model::{Backlog, ConnectionScope, Connections, Followed, NetnsId, Poll, Protocol},
};

use self::{intervals::Intervals, source_addresses::SourceAddresses, sweep::Sweep, tap::Tap};
use super::{
    facts::counters,
    inventory::Inventory,
    kernel::{Ended, Endings},
};

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// With many namespaces or sockets, the sweeps take no more than one part in so many of a processor.
const SWEEP_SHARE: u32 = 50;
/// The same for an observer that never ends.
const MONITOR_SWEEP_INTERVAL: Duration = Duration::from_secs(4);
const MONITOR_SWEEP_SHARE: u32 = 1000;
/// Another trace's probes are nobody's calls.
const OWN_PROCESSES: [&str; 2] = ["nettrace", "nettrace-agent"];

pub struct Observer {
    scope: ConnectionScope,
    /// The collector's time when this agent's clock read that.
    origin: (u64, Instant),
    endings: Result<Endings>,
    taps: HashMap<NetnsId, Tap>,
    ledger: Ledger,
    source_addresses: SourceAddresses,
    backlogs: Vec<Backlog>,
    /// Each client's count of packets without a route: at its first sweep, and at its last.
    unroutable: HashMap<NetnsId, (u64, u64)>,
    next_sweep: Instant,
    /// Only if the scope is by intervals.
    intervals: Option<Intervals>,
}

impl Observer {
    pub fn start(inventory: &Inventory, scope: ConnectionScope, now_ms: u64) -> Result<Self> {
        let mut observer = Self {
            scope: ConnectionScope::default(),
            origin: (now_ms, Instant::now()),
            endings: Endings::attach(scope.is_by_intervals),
            intervals: scope.is_by_intervals.then(Intervals::new),
            taps: HashMap::new(),
            ledger: Ledger::new(now_ms),
            source_addresses: SourceAddresses::default(),
            backlogs: Vec::new(),
            unroutable: HashMap::new(),
            next_sweep: Instant::now(),
        };
        observer.observe(inventory, scope).map(|()| observer)
    }

    pub fn observe(&mut self, inventory: &Inventory, scope: ConnectionScope) -> Result<()> {
        for &client in &scope.clients {
            if let Entry::Vacant(tap) = self.taps.entry(client) {
                tap.insert(Tap::open(inventory, client)?);
            }
        }
        self.scope = scope;
        self.admit(inventory)
    }

    /// Call it when the node's namespaces have changed.
    pub fn admit(&mut self, inventory: &Inventory) -> Result<()> {
        let namespaces = self.namespaces(inventory);
        self.endings.iter_mut().try_for_each(|endings| endings.admit(&namespaces))
    }

    pub fn sweep_soon(&mut self) {
        self.next_sweep = Instant::now();
        self.intervals.iter_mut().for_each(Intervals::read_conntrack_soon);
    }

    pub fn close_interval(&mut self, now_ms: u64) {
        self.origin = (now_ms, Instant::now());
        self.intervals.iter_mut().for_each(Intervals::close_soon);
    }

    /// Adds the sums if a sweep was due or something has failed, or else the counts of an interval that is to close.
    pub fn poll(&mut self, inventory: &Inventory, poll: &mut Poll) -> Result<()> {
        let now_ms = self.origin.0 + u64::try_from(self.origin.1.elapsed().as_millis())?;
        let mut has_news = self.take_endings(now_ms);
        for tap in self.taps.values_mut() {
            tap.drain(&mut self.ledger, now_ms);
        }
        if Instant::now() >= self.next_sweep {
            let start = Instant::now();
            self.sweep(inventory, now_ms);
            let (interval, share) = if self.intervals.is_some() {
                (MONITOR_SWEEP_INTERVAL, MONITOR_SWEEP_SHARE)
            } else {
                (SWEEP_INTERVAL, SWEEP_SHARE)
            };
            self.next_sweep = start + interval.max(share * start.elapsed());
            has_news = true;
        }
        if !self.intervals.as_ref().map_or(has_news, Intervals::is_closing) {
            return Ok(());
        }
        let mut sums = Connections {
            lookups: self.taps.values().flat_map(Tap::lookups).collect(),
            unroutable: self.unroutable.values().map(|(first, last)| last.saturating_sub(*first)).sum(),
            uncounted: self.ledger.uncounted + self.endings.as_ref().map_or(Ok(0), Endings::lost)?,
            polled_because: self.endings.as_ref().err().map(|error| format!("{error:#}")),
            ..Connections::default()
        };
        if let Some(intervals) = &mut self.intervals {
            poll.has_unreplied = intervals.count_unreplied(&inventory.host, now_ms);
            poll.counts = intervals.close(&mut self.ledger, &mut sums, now_ms);
        } else {
            (sums.calls, sums.backlogs) = (self.ledger.calls(), self.backlogs.clone());
        }
        poll.connections = Some(Box::new(sums));
        Ok(())
    }

    fn namespaces(&self, inventory: &Inventory) -> Vec<NetnsId> {
        if self.scope.servers.is_empty() && !self.scope.is_everything {
            return self.scope.clients.clone();
        }
        inventory.namespaces.keys().copied().collect()
    }

    /// Returns whether any has failed.
    fn take_endings(&mut self, now_ms: u64) -> bool {
        let Ok(endings) = &mut self.endings else { return false };
        let mut has_failure = false;
        endings.drain(|ended| {
            let (socket, process) = match ended {
                Ended::Client(socket, process) => (socket, process),
                Ended::Accepted { client, server } => {
                    return self.intervals.iter_mut().for_each(|own| own.add_accepted(client, server));
                }
            };
            let is_probe = process.is_some_and(|name| OWN_PROCESSES.contains(&name));
            if is_probe || !self.scope.has_call(socket.key.netns, socket.key.server) {
                return;
            }
            let failure = self.ledger.add(socket, now_ms);
            if let Some(failure) = failure {
                self.source_addresses.note_failure(socket, failure);
                has_failure = true;
            }
            // A monitor keeps only the counts of what works.
            if let Some(name) = process.filter(|_| failure.is_some() || self.intervals.is_none()) {
                self.ledger.name_process(socket.key, name);
            }
            if let Some(intervals) = &mut self.intervals {
                intervals.make_room(&mut self.ledger);
            }
        });
        has_failure
    }

    /// A namespace that cannot be read has gone.
    fn sweep(&mut self, inventory: &Inventory, now_ms: u64) {
        let namespaces = self.namespaces(inventory);
        let Self { scope, source_addresses, backlogs, intervals, .. } = self;
        backlogs.clear();
        self.ledger.sweep(|ledger| {
            for namespace in namespaces.iter().filter_map(|id| inventory.namespaces.get(id)) {
                let sweep = Sweep {
                    netns: namespace.id,
                    scope,
                    ledger,
                    source_addresses,
                    intervals: intervals.as_mut(),
                    now_ms,
                };
                backlogs.extend(namespace.run(|| sweep.run()).into_iter().flatten());
            }
        });
        if let Some(intervals) = intervals {
            intervals.note_backlogs(backlogs, now_ms);
        }
        source_addresses.settle(&inventory.host, &mut self.ledger);
        let own = scope.is_by_intervals.then_some(&inventory.host.netns.id);
        for namespace in scope.clients.iter().chain(own).filter_map(|id| inventory.namespaces.get(id)) {
            if let Ok(counters) = namespace.run(|| Ok(counters::read())) {
                let count = counters.get("IpOutNoRoutes").copied().unwrap_or(0);
                self.unroutable.entry(namespace.id).or_insert((count, count)).1 = count;
            }
        }
    }
}

/// For a trace: one sweep of the calling thread's namespace.
pub fn read_once(netns: NetnsId, servers: &[SocketAddr]) -> Result<Connections> {
    let servers = servers.iter().map(|&server| Followed::Port(Protocol::Tcp, server)).collect();
    let scope = &ConnectionScope { servers, ..ConnectionScope::default() };
    let (mut ledger, mut backlogs) = (Ledger::new(0), Ok(Vec::new()));
    ledger.sweep(|ledger| {
        let source_addresses = &mut SourceAddresses::default();
        backlogs = Sweep { netns, scope, ledger, source_addresses, intervals: None, now_ms: 0 }.run();
    });
    // One look shows no times.
    let mut calls = ledger.calls();
    for each in &mut calls {
        each.period = None;
        each.last_answer_ms = None;
    }
    Ok(Connections { calls, backlogs: backlogs?, ..Connections::default() })
}
