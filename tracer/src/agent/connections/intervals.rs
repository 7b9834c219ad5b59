//! What an observer that never ends has counted since its last interval was closed.

use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use nettrace_core::{
    connections::Ledger,
    history::counts::{self, FlowCounts, MOST_FAILURES, MOST_TRAFFIC},
    model::{
        Backlog, Calls, Connections, Ends, Flow, FlowCount, FlowEvent, Host, Netns, Period, Protocol,
        TrackedFlow,
    },
};

use crate::agent::facts::conntrack;

/// In one interval. Each takes a request to conntrack.
const MAX_FAILING_CALLS: usize = 64;
/// Conntrack keeps a flow of datagrams for 30 s.
const DATAGRAMS_INTERVAL: Duration = Duration::from_secs(25);
/// With a large table, reading it takes no more than one part in so many of a processor.
const CONNTRACK_SHARE: u32 = 2000;

pub struct Intervals {
    traffic: FlowCounts,
    failures: FlowCounts,
    /// Kept apart, since nearly all are alike.
    accepted: HashMap<Ends, u64>,
    failing: Vec<Calls>,
    backlogs: Vec<Backlog>,
    /// How many connections each server had left unaccepted at the last sweep.
    waiting: HashMap<SocketAddr, u32>,
    /// The observer's count of those that it had no room for, as of the last interval.
    uncounted: u64,
    /// The same for the node's own calls that had no route.
    unroutable: u64,
    next_datagrams: Instant,
    next_unreplied: Instant,
    is_closing: bool,
}

impl Intervals {
    pub fn new() -> Self {
        Self {
            traffic: FlowCounts::up_to(MOST_TRAFFIC),
            failures: FlowCounts::up_to(MOST_FAILURES),
            accepted: HashMap::new(),
            failing: Vec::new(),
            backlogs: Vec::new(),
            waiting: HashMap::new(),
            uncounted: 0,
            unroutable: 0,
            next_datagrams: Instant::now(),
            next_unreplied: Instant::now(),
            is_closing: false,
        }
    }

    pub fn add_accepted(&mut self, client: SocketAddr, server: SocketAddr) {
        self.accepted_count(client, server).into_iter().for_each(|times| *times += 1);
    }

    /// All that stay open between the same ends count as one.
    pub fn add_open(&mut self, client: SocketAddr, server: SocketAddr) {
        self.accepted_count(client, server).into_iter().for_each(|times| *times = (*times).max(1));
    }

    fn accepted_count(&mut self, client: SocketAddr, server: SocketAddr) -> Option<&mut u64> {
        if self.accepted.len() >= MOST_TRAFFIC {
            self.take_accepted();
        }
        let ends = Ends::between(client.ip(), server, Protocol::Tcp);
        (!server.ip().is_loopback()).then(|| self.accepted.entry(ends).or_default())
    }

    fn take_accepted(&mut self) {
        self.traffic.extend(
            self.accepted.drain().map(|(ends, times)| FlowCount::new(ends, FlowEvent::Accepted, times)),
        );
    }

    /// Takes over the ledger's sums before it has to leave any out.
    pub fn make_room(&mut self, ledger: &mut Ledger) {
        if ledger.is_half_full() {
            self.take_calls(ledger);
        }
    }

    fn take_calls(&mut self, ledger: &mut Ledger) {
        for calls in ledger.take() {
            let is_kept = calls.failed() > 0 && self.failing.len() < MAX_FAILING_CALLS;
            let backend = is_kept.then(|| backend_of(&calls)).flatten();
            for count in counts::of_calls(&calls) {
                if count.event.is_failure() {
                    self.failures.extend([FlowCount { backend, ..count }]);
                } else {
                    self.traffic.extend([count]);
                }
            }
            self.failing.extend(is_kept.then_some(calls));
        }
    }

    /// A connection that was waiting at the last sweep too is not counted again.
    pub fn note_backlogs(&mut self, backlogs: &[Backlog], now_ms: u64) {
        self.failures.extend(backlogs.iter().map(|backlog| {
            let ends = Ends { client: None, server: Some(backlog.server), protocol: Protocol::Tcp };
            let more =
                backlog.waiting.saturating_sub(self.waiting.get(&backlog.server).copied().unwrap_or(0));
            FlowCount {
                period: Some(Period::at(now_ms)),
                ..FlowCount::new(ends, FlowEvent::Unaccepted, more.into())
            }
        }));
        self.waiting = backlogs.iter().map(|backlog| (backlog.server, backlog.waiting)).collect();
        self.backlogs = backlogs.to_vec();
    }

    pub fn read_conntrack_soon(&mut self) {
        (self.next_datagrams, self.next_unreplied) = (Instant::now(), Instant::now());
    }

    pub const fn close_soon(&mut self) {
        self.is_closing = true;
    }

    pub const fn is_closing(&self) -> bool {
        self.is_closing
    }

    /// Returns whether it has read them. XDP takes packets before conntrack has them.
    pub fn count_unreplied(&mut self, host: &Host, now_ms: u64) -> bool {
        let start = Instant::now();
        if start < self.next_unreplied || host.netns.links.iter().any(|link| link.xdp_program.is_some()) {
            return false;
        }
        let own: HashSet<IpAddr> =
            host.namespaces().flat_map(Netns::addresses).map(|own| own.addr()).collect();
        let read = conntrack::for_each_unreplied(|client, server| {
            let count =
                FlowCount::new(Ends::between(client.ip(), server, Protocol::Tcp), FlowEvent::Unreplied, 1);
            self.failures.extend(
                own.contains(&server.ip()).then_some(FlowCount { period: Some(Period::at(now_ms)), ..count }),
            );
        });
        self.next_unreplied = start + CONNTRACK_SHARE * start.elapsed();
        read.is_ok()
    }

    /// Returns all counts, and leaves in `sums` only what is this interval's and has failed.
    pub fn close(&mut self, ledger: &mut Ledger, sums: &mut Connections, now_ms: u64) -> Vec<FlowCount> {
        self.take_calls(ledger);
        self.take_accepted();
        if Instant::now() >= self.next_datagrams {
            let start = Instant::now();
            conntrack::for_each_udp_flow(|TrackedFlow { client, frontend: server, backend, .. }| {
                let count =
                    FlowCount::new(Ends::between(client.ip(), server, Protocol::Udp), FlowEvent::Called, 1);
                let count = FlowCount { backend: Some(backend).filter(|&own| own != server), ..count };
                self.traffic
                    .extend((!server.ip().is_loopback() && !server.ip().is_multicast()).then_some(count));
            });
            self.next_datagrams = start + DATAGRAMS_INTERVAL.max(CONNTRACK_SHARE * start.elapsed());
        }
        let times = sums.unroutable.saturating_sub(std::mem::replace(&mut self.unroutable, sums.unroutable));
        let ends = Ends { client: None, server: None, protocol: Protocol::Tcp };
        let unroutable = FlowCount::new(ends, FlowEvent::Unroutable, times);
        self.failures
            .extend((times > 0).then_some(FlowCount { period: Some(Period::at(now_ms)), ..unroutable }));
        self.is_closing = false;
        (sums.calls, sums.backlogs) = (std::mem::take(&mut self.failing), std::mem::take(&mut self.backlogs));
        sums.uncounted -= std::mem::replace(&mut self.uncounted, sums.uncounted);
        [self.failures.take(), self.traffic.take()].concat()
    }
}

/// Where the node has sent the last of these calls that failed, if it has translated it.
fn backend_of(calls: &Calls) -> Option<SocketAddr> {
    let flow = Flow { protocol: Protocol::Tcp, source: calls.client?, destination: calls.key.server };
    Some(conntrack::translated(flow).ok()?.destination).filter(|&backend| backend != flow.destination)
}
