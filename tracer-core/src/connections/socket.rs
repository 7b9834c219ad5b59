//! What one client socket's numbers say of its connection.

use std::{net::SocketAddr, time::Duration};

use crate::model::{CallFailure, CallKey, TransferLimit};

/// A client that gives a handshake up sooner has changed its mind, as one does that races two addresses.
const SHORTEST_CONNECT_TIMEOUT: Duration = Duration::from_millis(400);
/// A client that closes sooner after its last write has not waited for an answer.
const SHORTEST_READ_TIMEOUT: Duration = Duration::from_millis(400);
/// An open connection counts as waiting from then on.
const LONG_WAIT: Duration = Duration::from_secs(2);
/// What is sent this soon after data has come may only acknowledge it, as HTTP/2 does.
const REFLEX: Duration = Duration::from_millis(50);
/// More segments with never an answer are a one-way stream.
const MOST_REQUEST_SEGMENTS: u32 = 3;
/// Ordinary loss does not hit one segment as often in a row.
const STALL_TIMEOUTS: u8 = 3;
const MAX_TIMEOUT: Duration = Duration::from_mins(2);
/// In segments.
const LONG_TRANSFER: u32 = 100;
/// Linux starts with four times as much.
const SMALL_WINDOW: u32 = 16 << 10;

pub struct Socket {
    pub key: CallKey,
    pub client: SocketAddr,
    pub phase: Phase,
    pub info: TcpInfo,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Connecting,
    Open,
    /// Its process has closed it, and the kernel still tries to deliver its data.
    Orphaned,
    /// The handshake has ended without a connection. The age is unknown if it is older than the observer.
    NeverOpened {
        by: Closer,
        age: Option<Duration>,
    },
    Ended(Closer),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closer {
    Client,
    Server,
    Reset,
    /// An ICMP error, or unanswered ARP.
    Unreachable,
    /// The kernel's own.
    Timeout,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct TcpInfo {
    /// How often in a row the retransmission timer has fired, and how long it runs now.
    pub timeouts: u8,
    pub timeout: Duration,
    pub unacknowledged: u32,
    pub retransmits: u32,
    /// Those with data.
    pub segments_sent: u32,
    pub segments_received: u32,
    pub bytes_received: u64,
    /// A retransmission counts as sending.
    pub since_sent: Duration,
    pub since_received: Duration,
    pub since_acknowledged: Duration,
    pub round_trip: Duration,
    /// The largest that it would offer now.
    pub window: u32,
    /// For how long it has had data to send, and the parts of that time in which it could send none.
    pub busy: Duration,
    pub window_limited: Duration,
    pub buffer_limited: Duration,
    pub out_of_order: u32,
    /// Data has come that the application cannot have, since some before it has not.
    pub has_gap: bool,
}

impl TcpInfo {
    /// From the kernel's `struct tcp_info`, which only ever grows at its end.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let word = |at: usize| Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
        let long = |at: usize| Some(u64::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
        let millis = |at: usize| word(at).map(u64::from).map(Duration::from_millis);
        Some(Self {
            timeouts: *bytes.get(2)?,
            timeout: Duration::from_micros(word(8)?.into()),
            unacknowledged: word(24)?,
            since_sent: millis(44)?,
            since_received: millis(52)?,
            since_acknowledged: millis(56)?,
            window: word(64)?,
            round_trip: Duration::from_micros(word(68)?.into()),
            retransmits: word(100)?,
            bytes_received: long(128)?,
            segments_received: word(152)?,
            segments_sent: word(156)?,
            busy: Duration::from_micros(long(168)?),
            window_limited: Duration::from_micros(long(176)?),
            buffer_limited: Duration::from_micros(long(184)?),
            out_of_order: word(224).unwrap_or(0),
            // It tells only of a gap at the very start.
            has_gap: word(152)? > 0 && long(128)? == 0,
        })
    }

    /// Whether the last thing on the connection is something of the client's that looks like a request.
    fn has_open_request(&self) -> bool {
        if self.segments_received == 0 {
            return (1..=MOST_REQUEST_SEGMENTS).contains(&self.segments_sent);
        }
        self.since_received >= self.since_sent + REFLEX
    }

    /// Each wait for a retransmission is twice the one before, so together they are about as long as the next.
    pub fn idle_before_stall(&self) -> Option<Duration> {
        let stalled_for = self.since_sent + self.timeout;
        (self.timeout < MAX_TIMEOUT && self.unacknowledged > 0)
            .then(|| self.since_acknowledged.saturating_sub(stalled_for))
    }

    /// `None` where the applications set the pace.
    pub fn limit(&self) -> Option<TransferLimit> {
        if self.window < SMALL_WINDOW && self.bytes_received > 2 * u64::from(self.window) {
            return Some(TransferLimit::ClientWindow(self.window));
        }
        if self.segments_received >= LONG_TRANSFER && self.out_of_order > self.segments_received / 100 {
            return Some(TransferLimit::Network);
        }
        match self.busy {
            busy if busy < LONG_WAIT => None,
            busy if self.window_limited > busy / 2 => Some(TransferLimit::ServerWindow),
            busy if self.buffer_limited > busy / 2 => Some(TransferLimit::SendBuffer),
            _ => (self.retransmits > self.segments_sent / 100).then_some(TransferLimit::Network),
        }
    }
}

impl Socket {
    pub fn failure(&self) -> Option<CallFailure> {
        let info = &self.info;
        match self.phase {
            Phase::Connecting => (info.timeouts >= STALL_TIMEOUTS - 1).then_some(CallFailure::TimedOut),
            Phase::Open | Phase::Orphaned => (info.timeouts >= STALL_TIMEOUTS
                || (info.has_gap && info.since_received >= LONG_WAIT))
                .then_some(CallFailure::Stalled),
            Phase::NeverOpened { .. } if self.client.port() == 0 => Some(CallFailure::NoPort),
            Phase::NeverOpened { by: Closer::Reset, .. } => Some(CallFailure::Refused),
            Phase::NeverOpened { by: Closer::Unreachable, .. } => Some(CallFailure::Unreachable),
            Phase::NeverOpened { age, .. } => {
                age.is_none_or(|age| age >= SHORTEST_CONNECT_TIMEOUT).then_some(CallFailure::TimedOut)
            }
            Phase::Ended(Closer::Timeout | Closer::Unreachable) => {
                (info.unacknowledged > 0).then_some(CallFailure::Stalled)
            }
            Phase::Ended(Closer::Client) if info.unacknowledged > 0 => {
                (info.timeouts > 0).then_some(CallFailure::Stalled)
            }
            Phase::Ended(Closer::Client) if info.has_gap && info.since_received >= SHORTEST_READ_TIMEOUT => {
                Some(CallFailure::Stalled)
            }
            Phase::Ended(_) if !info.has_open_request() => None,
            Phase::Ended(Closer::Client) => {
                (info.since_sent >= SHORTEST_READ_TIMEOUT).then_some(CallFailure::Unanswered)
            }
            Phase::Ended(Closer::Reset) => Some(CallFailure::Reset),
            Phase::Ended(Closer::Server) => (info.segments_received == 0).then_some(CallFailure::Closed),
        }
    }

    /// A request from before the observation counts only if the connection has never had an answer.
    pub(super) fn is_waiting(&self, observed_for: Duration) -> bool {
        let info = &self.info;
        self.phase == Phase::Open
            && info.unacknowledged == 0
            && info.has_open_request()
            && info.since_sent >= LONG_WAIT
            && (info.segments_received == 0 || info.since_sent < observed_for)
    }

    /// Whether data has come, or a one-way stream has been acknowledged, in that time.
    pub(super) fn has_moved_data(&self, observed_for: Duration) -> bool {
        let info = &self.info;
        if info.segments_received > 0 {
            return info.since_received < observed_for;
        }
        info.segments_sent > MOST_REQUEST_SEGMENTS
            && info.since_sent.max(info.since_acknowledged) < observed_for
    }
}
