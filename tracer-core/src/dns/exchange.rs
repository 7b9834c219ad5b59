//! One query to one server, and what became of it.

use std::{collections::HashMap, fmt, net::SocketAddr, time::Duration};

use crate::{
    model::{DnsAnswer, ProbeId, Protocol, Question, Rcode, Record, SocketEnd, Source, Style, Transport},
    recording::{ProbeRecord, Recording},
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DnsQuery {
    pub source: Source,
    pub server: SocketAddr,
    pub transport: Transport,
    pub question: Question,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reply<'a> {
    /// It is not sent yet, or still out.
    Pending,
    /// The agent's own failure, which says nothing of the network.
    NotSent,
    /// After this long.
    None(Duration),
    /// The socket got an error.
    Unreachable,
    /// All that is asked of a TLS server.
    Connected,
    Answer(&'a DnsAnswer),
}

impl<'a> Reply<'a> {
    pub const fn code(self) -> Option<Rcode> {
        if let Self::Answer(DnsAnswer::Complete { code, .. }) = self { Some(*code) } else { None }
    }

    pub fn records(self) -> &'a [Record] {
        if let Self::Answer(DnsAnswer::Complete { records, .. }) = self { records } else { &[] }
    }

    /// The server did its job, whether or not the name exists.
    pub fn is_sound(self) -> bool {
        matches!(self, Self::Connected | Self::Answer(DnsAnswer::Truncated))
            || self.code().is_some_and(|code| !code.is_error())
    }

    /// An error code, or an answer that cannot be read.
    pub fn is_error(self) -> bool {
        matches!(self, Self::Answer(_)) && !self.is_sound()
    }

    pub const fn is_missing(self) -> bool {
        matches!(self, Self::None(_) | Self::Unreachable)
    }

    pub fn has_failed(self) -> bool {
        self.is_error() || self.is_missing()
    }
}

/// In a word or two.
impl fmt::Display for Reply<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Pending | Self::NotSent => "not sent",
            Self::None(_) => "no answer",
            Self::Unreachable => "unreachable",
            Self::Connected => "connected",
            Self::Answer(DnsAnswer::Truncated) => "truncated",
            Self::Answer(DnsAnswer::Malformed(_)) => "malformed answer",
            Self::Answer(DnsAnswer::Complete { code, .. }) => return code.fmt(out),
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Exchange<'a> {
    pub query: DnsQuery,
    /// `None` until it is sent.
    pub probe: Option<ProbeId>,
    pub reply: Reply<'a>,
}

/// All queries for real names that a recording holds.
pub struct Exchanges<'a>(HashMap<DnsQuery, (ProbeId, Reply<'a>)>);

impl<'a> Exchanges<'a> {
    pub fn of(recording: &'a Recording) -> Self {
        let exchange = |record: &ProbeRecord| {
            let probe = &record.probe;
            let transport = match (probe.protocol, probe.style) {
                (Protocol::Udp, _) => Transport::Udp,
                (_, Style::DnsQuery) => Transport::Tcp,
                _ => Transport::Tls,
            };
            let reply = match (recording.dns.answers.get(&probe.id), &record.closed) {
                (Some(answer), _) => Reply::Answer(answer),
                (None, None) => Reply::Pending,
                (None, Some((SocketEnd::NotSent(_), _))) => Reply::NotSent,
                (None, Some((SocketEnd::Refused | SocketEnd::Failed(_), _))) => Reply::Unreachable,
                (None, Some((SocketEnd::Answered { .. }, _))) if transport == Transport::Tls => {
                    Reply::Connected
                }
                (None, Some((_, at_ns))) => {
                    Reply::None(Duration::from_nanos(at_ns.saturating_sub(record.sent_ns)))
                }
            };
            let question = recording.dns.questions.get(&probe.id)?.clone();
            let query = DnsQuery { source: probe.source.clone(), server: probe.to, transport, question };
            Some((query, (probe.id, reply)))
        };
        Self(recording.probe_records().filter_map(exchange).collect())
    }

    pub fn get(&self, query: DnsQuery) -> Exchange<'a> {
        let (probe, reply) =
            self.0.get(&query).map_or((None, Reply::Pending), |&(id, reply)| (Some(id), reply));
        Exchange { query, probe, reply }
    }
}
