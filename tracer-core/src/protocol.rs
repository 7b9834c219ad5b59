//! What the collector and an agent say to each other: one JSON value a line, over any byte stream.
//!
//! The agent speaks first. Each request that [`Request::is_answered`] gets exactly one answer, in
//! order; probes' sightings, rule hits and socket results arrive in between, as they happen. Real traffic waits
//! in the kernel until it is polled for, so a slow collector cannot make an agent grow.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Context as _, Result, anyhow};
use bytes::Bytes;
use futures_util::StreamExt as _;
use serde::{Deserialize, Serialize, Serializer, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::io::AsyncRead;
use tokio_util::codec::{AnyDelimiterCodec, AnyDelimiterCodecError, FramedRead};
use tracer_ebpf::identity::Tag;

use crate::{
    model::{
        Attachment, ConnectionScope, DnsAnswer, Fact, Filter, Followed, Host, HttpRequest, HttpResult,
        NetnsId, NewFlow, Poll, Private, Probe, ProbeId, Query, Question, Rates, RuleHit, Scope, Sighting,
        SocketEnd, Stream,
    },
    secret::Secret,
    words::printable,
};

pub const VERSION: u32 = 4;
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
pub const MAX_FRAME_BYTES: usize = 32 << 20;

/// Where an agent works.
#[derive(Clone, Debug)]
pub enum Station {
    /// The calling thread's namespace, and the pods behind it.
    Node,
    /// The namespace that this file names.
    Netns(PathBuf),
    /// An outside client: it opens sockets, attaches nothing and needs no privileges.
    Outside,
}

/// The agent's first line. Its shape never changes, so that any two versions can tell each other.
#[derive(Debug, Serialize, Deserialize)]
pub struct Greeting {
    pub protocol: u32,
    pub version: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// Leave this many seconds from now, or from a later `Arm` or `Poll`. A connection that is lost does not close.
    Lease(u64),
    Arm(Arming),
    /// Trace the firewall rules that probes meet in this namespace: the node's own, or a pod's.
    TraceRules(NetnsId),
    /// Where the tracepoints are missing, put TC programs on these pods' ports.
    WatchPods(Vec<NetnsId>),
    AttachKprobes,
    /// Remove what killed agents have left.
    Clean,
    Probe(Vec<Probe>),
    /// Send probes that ask for real names.
    Resolve(Vec<(Probe, Question)>),
    /// Send real requests.
    Fetch(Vec<(Probe, HttpRequest)>),
    /// From now on, give this namespace's probes the owner and the mark of the socket that listens there.
    SendAsProxy(NetnsId, SocketAddr),
    /// Report the DNS queries and connections that start in these namespaces.
    FollowNewFlows(Vec<NetnsId>),
    /// Close these probes' sockets, before the kernel sends again.
    End(Vec<ProbeId>),
    /// Close all sockets, and report everything seen so far.
    Flush,
    Ask(Vec<Query>),
    /// Follow the real traffic of these, and of no others.
    Follow(Vec<Followed>),
    /// Report the real traffic seen so far, and go on at these rates.
    Poll(Rates),
    /// Observe these connections and no others, or with an empty scope, none.
    /// The time is the collector's, in Unix milliseconds.
    Observe(ConnectionScope, u64),
    /// In the next poll, read every socket, however lately that was done.
    Sweep,
    /// In the next poll, report the counts so far, and start them afresh at this time.
    CloseInterval(u64),
    /// Take off the hooks that run for every packet, or put them back. Drops are counted all the same.
    FollowPackets(bool),
    /// In the next poll, report these packets too where they did not match the filter.
    Recall(Vec<ProbeId>),
    /// Trace the rules for some packets of these streams, and for no others.
    TraceStreams(Vec<(NetnsId, Stream)>),
    /// Clean up and exit, as when the input closes.
    Leave,
}

impl Request {
    pub fn probes(&self) -> Vec<&Probe> {
        match self {
            Self::Probe(probes) => probes.iter().collect(),
            Self::Resolve(queries) => queries.iter().map(|(probe, _)| probe).collect(),
            Self::Fetch(requests) => requests.iter().map(|(probe, _)| probe).collect(),
            _ => Vec::new(),
        }
    }

    pub const fn is_answered(&self) -> bool {
        !matches!(
            self,
            Self::Lease(_)
                | Self::Probe(_)
                | Self::Resolve(_)
                | Self::Fetch(_)
                | Self::SendAsProxy(..)
                | Self::End(_)
                | Self::Follow(_)
                | Self::Recall(_)
                | Self::Observe(..)
                | Self::Sweep
                | Self::CloseInterval(_)
                | Self::FollowPackets(_)
                | Self::Leave
        )
    }
}

/// A request on its way to an agent. Only in this form is it serialised with its secrets, and no recording can
/// hold this type. The agent reads it as a [`Request`].
pub struct ToAgent(pub Request);

impl Serialize for ToAgent {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        let Request::Fetch(requests) = &self.0 else { return self.0.serialize(output) };
        let requests: Vec<_> =
            requests.iter().map(|(probe, request)| (probe, with_secrets(request))).collect();
        json!({"fetch": requests}).serialize(output)
    }
}

fn with_secrets(request: &HttpRequest) -> Value {
    let Private { query, headers, authorities } = &request.private;
    let headers: Vec<_> = headers.iter().map(|(name, value)| (name, value.expose())).collect();
    let mut whole = json!(request);
    whole["private"] =
        json!({"query": query.as_ref().map(Secret::expose), "headers": headers, "authorities": authorities});
    whole
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[expect(clippy::struct_excessive_bools, reason = "independent switches")]
pub struct Arming {
    pub tag: u16,
    pub udp: bool,
    pub outside_clients: bool,
    /// The node's rules are traced from the start, and not only on [`Request::TraceRules`].
    pub rule_trace: bool,
    pub debug: bool,
    pub buffer_kib: u32,
    /// A file on the node, for a kernel that has no BTF of its own.
    #[serde(default)]
    pub btf: Option<String>,
    /// Real traffic is reported in place of probes.
    #[serde(default)]
    pub watch: Option<Scope>,
    #[serde(default)]
    pub payload: bool,
    /// Those that probes will ask for, without any search domain.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
    /// Beside the probes, the new connections and the drops of what [`Request::Follow`] names are reported as they happen.
    #[serde(default)]
    pub follows: bool,
    /// For a watch: what matches is reported, in place of its targets' traffic.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub filter: Option<Filter>,
    /// With a filter: patterns for the kernel functions to probe.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub functions: Vec<String>,
    #[serde(default)]
    pub kprobes: Kprobes,
    /// For a watch that never ends: it reports changes to the node, and forgets the drops that have stopped.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_monitor: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kprobes {
    /// On [`Request::AttachKprobes`].
    #[default]
    Auto,
    Always,
    Never,
}

impl Arming {
    pub const fn tag(&self) -> Tag {
        let tag = Tag::new(self.tag);
        if self.outside_clients { tag.with_outside_clients() } else { tag }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Report {
    Hello(Box<Host>),
    /// The agent gives up, for this reason.
    Failed(String),
    /// Answers `Arm`, `TraceRules`, `TraceStreams`, `FollowNewFlows`, `AttachKprobes` and `WatchPods`.
    Attached(Vec<Attachment>),
    Sent {
        probe: ProbeId,
        from: Option<SocketAddr>,
        at_ns: u64,
    },
    Closed {
        probe: ProbeId,
        end: SocketEnd,
        at_ns: u64,
    },
    /// Comes before the socket closes.
    Resolved {
        probe: ProbeId,
        answer: DnsAnswer,
    },
    Fetched {
        probe: ProbeId,
        result: Box<HttpResult>,
    },
    NewFlow(NewFlow),
    Seen(Box<Sighting>),
    Matched(Box<RuleHit>),
    /// Answers `Flush`, with the number of events lost since the start.
    Flushed {
        lost: u64,
    },
    Facts(Vec<(Query, Fact)>),
    Polled(Box<Poll>),
    /// Answers `Clean`, with what was removed.
    Cleaned(Vec<String>),
    /// A line from the kernel programs' log.
    Log(String),
}

impl Report {
    pub fn probe(&self) -> Option<ProbeId> {
        match self {
            Self::Sent { probe, .. } | Self::Closed { probe, .. } => Some(*probe),
            Self::Seen(sighting) => Some(sighting.probe),
            _ => None,
        }
    }

    pub const fn is_answer(&self) -> bool {
        matches!(
            self,
            Self::Hello(_)
                | Self::Attached(_)
                | Self::Flushed { .. }
                | Self::Facts(_)
                | Self::Polled(_)
                | Self::Cleaned(_)
        )
    }
}

pub struct Reader<R>(FramedRead<R, AnyDelimiterCodec>);

impl<R: AsyncRead + Unpin> Reader<R> {
    pub fn new(input: R) -> Self {
        let codec = AnyDelimiterCodec::new_with_max_length(b"\n".to_vec(), Vec::new(), MAX_FRAME_BYTES);
        Self(FramedRead::new(input, codec))
    }

    /// `None` once the other side has closed the stream.
    pub async fn line(&mut self) -> Result<Option<Bytes>> {
        self.0.next().await.transpose().map_err(|error| match error {
            AnyDelimiterCodecError::Io(error) => error.into(),
            AnyDelimiterCodecError::MaxChunkLengthExceeded => {
                anyhow!("a message is longer than the limit of {} MiB", MAX_FRAME_BYTES >> 20)
            }
        })
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let Some(line) = self.line().await? else { return Ok(None) };
        let complaint = || format!("{} is not part of nettrace's protocol", excerpt(&line));
        serde_json::from_slice(&line).map(Some).with_context(complaint)
    }
}

pub fn excerpt(line: &[u8]) -> String {
    format!("\"{}\"", printable(&String::from_utf8_lossy(&line[..line.len().min(80)])))
}

pub fn frame(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).expect("messages have string keys only");
    line.push(b'\n');
    line
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt as _;

    use super::*;

    fn complaint(input: &[u8]) -> String {
        Reader::new(input).next::<Report>().now_or_never().unwrap().unwrap_err().to_string()
    }

    #[test]
    fn rubbish_is_quoted_in_the_error() {
        let error = complaint(b"Welcome to \x1b[1mUbuntu\n");
        assert!(error.starts_with(r#""Welcome to \u{1b}[1mUbuntu" is not"#), "{error}");
    }

    #[test]
    fn an_endless_line_is_refused_at_the_limit() {
        let error = complaint(&vec![b'x'; MAX_FRAME_BYTES + 1]);
        assert!(error.contains("32 MiB"), "{error}");
    }
}
