//! The sums for each client and destination.

use std::{
    collections::{BTreeMap, HashSet},
    net::SocketAddr,
    time::Duration,
};

use super::{Phase, Socket};
use crate::model::{CallFailure, CallKey, Calls, NetnsId, Period, Protocol};

/// Twice as many once they fail.
const MAX_KEYS: usize = 1024;
const MAX_PROCESSES: usize = 4;
const MAX_FAILING_SOCKETS: usize = 16_384;

type SocketId = (NetnsId, SocketAddr, SocketAddr);

pub struct Ledger {
    started_ms: u64,
    accounts: BTreeMap<CallKey, Account>,
    /// The stalled sockets that have been counted, and so are not counted again by a later sweep or when they end.
    counted: HashSet<SocketId>,
    /// Those of them that the sweep under way has met.
    still_there: HashSet<SocketId>,
    is_first_sweep: bool,
    pub uncounted: u64,
}

struct Account {
    /// With every failure, and the other counts of the connections that have ended.
    calls: Calls,
    open: OpenConnections,
    /// Some that were open at an earlier sweep have moved data.
    has_worked: bool,
}

/// As of the last sweep.
#[derive(Default)]
struct OpenConnections {
    count: u64,
    working: u64,
    waiting: u64,
    segments: u64,
    retransmits: u64,
}

impl Ledger {
    pub fn new(started_ms: u64) -> Self {
        Self {
            started_ms,
            accounts: BTreeMap::new(),
            counted: HashSet::new(),
            still_there: HashSet::new(),
            is_first_sweep: true,
            uncounted: 0,
        }
    }

    /// Runs `sweep`, which adds every socket that is open now.
    pub fn sweep(&mut self, sweep: impl FnOnce(&mut Self)) {
        for account in self.accounts.values_mut() {
            account.has_worked |= std::mem::take(&mut account.open).working > 0;
        }
        sweep(self);
        self.counted = std::mem::take(&mut self.still_there);
        self.is_first_sweep = false;
    }

    /// Returns its failure, if that is news.
    pub fn add(&mut self, socket: &Socket, now_ms: u64) -> Option<CallFailure> {
        let failure = socket.failure();
        let new_failure = failure.filter(|&failure| self.is_news(socket, failure));
        let observed_for = Duration::from_millis(now_ms.saturating_sub(self.started_ms));
        let key = if socket.phase == Phase::Orphaned { self.owner_of(socket.key) } else { socket.key };
        if socket.phase == Phase::Orphaned && new_failure.is_none() {
            return None;
        }
        let Some(account) = self.account(key, failure.is_some()) else {
            self.uncounted += u64::from(matches!(socket.phase, Phase::Ended(_) | Phase::NeverOpened { .. }));
            return None;
        };
        account.count(socket, observed_for, failure.is_none());
        account.measure(socket, now_ms, failure.is_none());
        account.calls.client = account.calls.client.filter(|_| new_failure.is_none()).or(Some(socket.client));
        let failure = new_failure?;
        account.fail(failure, now_ms);
        if failure == CallFailure::Stalled {
            let known = account.calls.idle_before_stall;
            account.calls.idle_before_stall = known.into_iter().chain(socket.info.idle_before_stall()).min();
        }
        Some(failure)
    }

    /// A UDP socket that is connected to this server.
    pub fn add_datagram_socket(&mut self, key: CallKey) {
        if let Some(account) = self.account(key, false) {
            account.open.count += 1;
        }
    }

    /// An ICMP error for a datagram. It does not say which user sent that.
    pub fn add_datagram_error(
        &mut self,
        netns: NetnsId,
        server: SocketAddr,
        failure: CallFailure,
        now_ms: u64,
    ) {
        let key = self.owner_of(CallKey { netns, protocol: Protocol::Udp, server, uid: 0 });
        if let Some(account) = self.account(key, true) {
            account.fail(failure, now_ms);
        }
    }

    /// Makes sure that there are sums for these calls, though none may be open.
    pub fn add_client(&mut self, netns: NetnsId, server: SocketAddr) {
        self.account(self.owner_of(CallKey { netns, protocol: Protocol::Tcp, server, uid: 0 }), true);
    }

    pub fn get_mut(&mut self, key: CallKey) -> Option<&mut Calls> {
        self.accounts.get_mut(&key).map(|account| &mut account.calls)
    }

    /// The calls that one namespace makes.
    pub fn of_client(&mut self, netns: NetnsId) -> impl Iterator<Item = &mut Calls> {
        self.accounts
            .values_mut()
            .map(|account| &mut account.calls)
            .filter(move |calls| calls.key.netns == netns)
    }

    pub fn name_process(&mut self, key: CallKey, name: &str) {
        if let Some(calls) = self.get_mut(key)
            && calls.processes.len() < MAX_PROCESSES
            && !calls.processes.contains(name)
        {
            calls.processes.insert(name.to_owned());
        }
    }

    pub fn calls(&self) -> Vec<Calls> {
        self.accounts.values().map(Account::sums).collect()
    }

    pub fn is_half_full(&self) -> bool {
        self.accounts.len() >= MAX_KEYS / 2
    }

    /// The sums since they were last taken. Connections that are only open count as one.
    pub fn take(&mut self) -> Vec<Calls> {
        let sums = |account: Account| Calls {
            connections: account.calls.connections.max(account.calls.failed()).max(account.open.count.min(1)),
            ..account.sums()
        };
        std::mem::take(&mut self.accounts).into_values().map(sums).collect()
    }

    /// An orphan that was failing before the observation began says nothing of the present.
    fn is_news(&mut self, socket: &Socket, failure: CallFailure) -> bool {
        if !matches!(failure, CallFailure::Stalled | CallFailure::TimedOut) {
            return true;
        }
        let id = (socket.key.netns, socket.client, socket.key.server);
        let is_polled = matches!(socket.phase, Phase::Connecting | Phase::Open | Phase::Orphaned);
        if !self.counted.contains(&id) && self.counted.len() >= MAX_FAILING_SOCKETS {
            return !is_polled;
        }
        self.still_there.extend(is_polled.then_some(id));
        self.counted.insert(id) && !(self.is_first_sweep && socket.phase == Phase::Orphaned)
    }

    /// For a socket whose user is not known: any user that calls the same server.
    fn owner_of(&self, key: CallKey) -> CallKey {
        let mut alike = self.accounts.range(CallKey { uid: 0, ..key }..=CallKey { uid: u32::MAX, ..key });
        alike.next().map_or(key, |(&own, _)| own)
    }

    fn account(&mut self, key: CallKey, is_failing: bool) -> Option<&mut Account> {
        let room = if is_failing { 2 * MAX_KEYS } else { MAX_KEYS };
        if self.accounts.len() >= room {
            return self.accounts.get_mut(&key);
        }
        let new = || Account { calls: Calls::new(key), open: OpenConnections::default(), has_worked: false };
        Some(self.accounts.entry(key).or_insert_with(new))
    }
}

impl Account {
    fn count(&mut self, socket: &Socket, observed_for: Duration, is_sound: bool) {
        let (segments, retransmits) = (socket.info.segments_sent.into(), socket.info.retransmits.into());
        match socket.phase {
            Phase::Connecting => self.open.count += 1,
            Phase::Open => {
                self.open.count += 1;
                self.open.working += u64::from(is_sound && socket.has_moved_data(observed_for));
                self.open.waiting += u64::from(socket.is_waiting(observed_for));
                self.open.segments = self.open.segments.saturating_add(segments);
                self.open.retransmits = self.open.retransmits.saturating_add(retransmits);
            }
            // It was counted when its process closed it, which may have been before any retransmission.
            Phase::Orphaned => self.calls.retransmits = self.calls.retransmits.max(retransmits),
            Phase::NeverOpened { .. } => self.calls.connections += u64::from(!is_sound),
            Phase::Ended(_) => {
                self.calls.connections += 1;
                self.calls.working += u64::from(is_sound && socket.info.unacknowledged == 0);
                self.calls.segments = self.calls.segments.saturating_add(segments);
                self.calls.retransmits = self.calls.retransmits.saturating_add(retransmits);
            }
        }
    }

    fn measure(&mut self, Socket { info, .. }: &Socket, now_ms: u64, is_sound: bool) {
        let calls = &mut self.calls;
        if info.segments_received > 0 {
            let ago_ms = u64::try_from(info.since_received.as_millis()).unwrap_or(u64::MAX);
            calls.last_answer_ms = calls.last_answer_ms.max(Some(now_ms.saturating_sub(ago_ms)));
        }
        if !info.round_trip.is_zero() {
            let smoothed = calls.round_trip.map(|earlier| (7 * earlier + info.round_trip) / 8);
            calls.round_trip = smoothed.or(Some(info.round_trip));
        }
        calls.limit = info.limit().filter(|_| is_sound).or(calls.limit);
    }

    fn fail(&mut self, failure: CallFailure, now_ms: u64) {
        *self.calls.failures.entry(failure).or_default() += 1;
        Period::extend(&mut self.calls.period, now_ms);
    }

    fn sums(&self) -> Calls {
        let (ended, open) = (&self.calls, &self.open);
        let working = (ended.working + open.working).max(self.has_worked.into());
        let connections = ended.connections + open.count;
        Calls {
            // Where sockets are only polled, none is seen to end.
            connections: match ended.key.protocol {
                Protocol::Tcp => connections.max(ended.failed()).max(working),
                _ => connections,
            },
            working,
            waiting: open.waiting,
            segments: ended.segments.saturating_add(open.segments),
            retransmits: ended.retransmits.saturating_add(open.retransmits),
            ..ended.clone()
        }
    }
}
