//! Real requests, and how each ended. A body is never kept, and a query or a header's value is a [`Secret`].

use std::{fmt, net::SocketAddr, ops::RangeInclusive, str::FromStr, time::Duration};

use anyhow::{Context as _, Result};
use itertools::Itertools as _;
use serde::{Deserialize, Serialize};

use super::FilesOf;
use crate::secret::Secret;

/// How much of a body is read.
pub const MAX_BODY_BYTES: u64 = 1 << 20;

/// Without its user, password and query.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Url {
    pub is_tls: bool,
    /// A name, or an address without brackets.
    pub host: String,
    pub port: u16,
    pub path: String,
}

impl Url {
    pub const fn scheme(&self) -> &'static str {
        if self.is_tls { "https" } else { "http" }
    }

    pub fn host_and_port(&self) -> String {
        self.host
            .parse()
            .map_or(format!("{}:{}", self.host, self.port), |ip| SocketAddr::new(ip, self.port).to_string())
    }

    /// As in a Host header, which leaves out the scheme's own port.
    pub fn authority(&self) -> String {
        let whole = self.host_and_port();
        whole.strip_suffix(if self.is_tls { ":443" } else { ":80" }).unwrap_or(&whole).to_owned()
    }
}

impl fmt::Display for Url {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}://{}{}", self.scheme(), self.authority(), self.path)
    }
}

/// The status codes that count as success. Without any, those below 500.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Expected(Vec<RangeInclusive<u16>>);

impl Expected {
    pub fn admits(&self, status: u16) -> bool {
        if self.is_default() { status < 500 } else { self.0.iter().any(|range| range.contains(&status)) }
    }

    pub const fn is_default(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromStr for Expected {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let range = |word: &str| {
            let range = match word.strip_suffix("xx") {
                Some(class) => {
                    class.parse::<u8>().map(|class| u16::from(class) * 100).map(|first| first..=first + 99)
                }
                None => word.parse().map(|code| code..=code),
            };
            let range = range.ok().filter(|range| (100..600).contains(range.start()));
            range.context("that is not a status code such as 200, or a class such as 3xx")
        };
        text.to_lowercase().split(',').map(str::trim).map(range).try_collect().map(Self)
    }
}

impl fmt::Display for Expected {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let word = |range: &RangeInclusive<u16>| match *range.start() {
            code if code == *range.end() => code.to_string(),
            first => format!("{}xx", first / 100),
        };
        out.write_str(&self.0.iter().map(word).join(","))
    }
}

/// The URL that a trace is about.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UrlCall {
    pub url: Url,
    /// `None` if the trace stops at the handshake.
    pub expected: Option<Expected>,
    /// The one that the sources' own variables send it through.
    pub proxy: Option<HttpProxy>,
}

/// A forward proxy, without its credentials.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HttpProxy {
    pub variable: String,
    pub host: String,
    pub port: u16,
    /// The name of the process that has the variable.
    pub process: String,
}

impl fmt::Display for HttpProxy {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = Url { is_tls: false, host: self.host.clone(), port: self.port, path: String::new() };
        out.write_str(&address.host_and_port())
    }
}

/// What goes to the agent and to the server, and nowhere else. It cannot be serialised, so no recording has it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Private {
    /// What follows the path, from its `?` or `;` on.
    pub query: Option<Secret>,
    /// Their names are in lower case.
    pub headers: Vec<(String, Secret)>,
    /// In PEM, from `--cacert`.
    pub authorities: Option<String>,
}

impl Private {
    /// The value of the `Host` header, which chooses the route.
    pub fn host(&self) -> Option<&str> {
        self.headers.iter().rfind(|(name, _)| name == "host").map(|(_, value)| value.expose())
    }

    /// Whether it has a query, or any header but `Host`.
    pub fn has_secrets(&self) -> bool {
        self.query.is_some() || self.headers.iter().any(|(name, _)| name != "host")
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(clippy::struct_excessive_bools, reason = "independent switches")]
pub struct HttpRequest {
    pub url: Url,
    pub purpose: Purpose,
    pub is_head: bool,
    pub checks_certificate: bool,
    /// The probe's address is that of the source's forward proxy.
    pub is_proxied: bool,
    /// Whose certificate authorities and proxy variables apply.
    pub files: FilesOf,
    pub wait: Duration,
    #[serde(default, skip_serializing)]
    pub private: Private,
    /// The user gave a query or headers, and this request goes without them.
    #[serde(default)]
    pub lacks_secrets: bool,
}

impl HttpRequest {
    /// With nothing of the user's.
    pub fn bare(url: Url, purpose: Purpose, wait: Duration) -> Self {
        Self {
            checks_certificate: url.is_tls,
            url,
            purpose,
            is_head: false,
            is_proxied: false,
            files: FilesOf::Node,
            wait,
            private: Private::default(),
            lacks_secrets: false,
        }
    }

    /// The same request with no query, and no header but `Host`.
    pub fn without_secrets(mut self) -> Self {
        self.lacks_secrets |= self.private.has_secrets();
        self.private.query = None;
        self.private.headers.retain(|(name, _)| name == "host");
        self
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Purpose {
    /// To the address that the client calls.
    Front,
    /// Straight to one of the servers behind it.
    Backend,
    /// An earlier request that stalled, again, with this maximum segment size or with the usual one.
    Repeat { of: super::ProbeId, mss: Option<u32> },
    /// It ends with the TLS handshake, which it makes for this one of the control plane's callers.
    Certificate { caller: usize },
    /// It sends nothing, and ends with the server's first bytes. A direct one passes no proxy.
    Greeting { server: SocketAddr, is_direct: bool },
    /// The client's request for the path `/`, after a controller has failed its own.
    OtherPath,
}

/// In the order in which a request passes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HttpStage {
    Connect,
    /// A forward proxy's answer to CONNECT.
    Tunnel,
    Tls,
    /// The wait for a server that speaks first.
    Greeting,
    Response,
    Body,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HttpResult {
    /// How long each stage took. That includes one that failed.
    pub times: Vec<(HttpStage, Duration)>,
    pub tls_version: Option<String>,
    /// Where the trusted authorities came from.
    pub trust: Option<String>,
    pub http_version: Option<String>,
    pub status: Option<u16>,
    pub bytes: u64,
    /// The response said how long its body is, so it is no stream.
    pub has_length: bool,
    /// The body was still arriving when the time was up, which is no failure.
    #[serde(default)]
    pub is_cut_short: bool,
    /// The other end's kernel has acknowledged all that was sent.
    pub is_acknowledged: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limit: Option<super::TransferLimit>,
    pub failure: Option<(HttpStage, HttpFailure)>,
}

impl HttpResult {
    pub fn time(&self, stages: &[HttpStage]) -> Option<Duration> {
        let own = self.times.iter().filter(|(stage, _)| stages.contains(stage));
        own.map(|(_, time)| *time).reduce(Duration::saturating_add)
    }

    /// It was connected, and then nothing more came.
    pub fn has_stalled(&self) -> bool {
        matches!(self.failure, Some((stage, HttpFailure::TimedOut)) if stage > HttpStage::Tunnel && stage != HttpStage::Greeting)
    }

    /// A body of no stated length, which was still open when the time was up.
    pub const fn is_stream(&self) -> bool {
        matches!(self.failure, Some((HttpStage::Body, HttpFailure::TimedOut))) && !self.has_length
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HttpFailure {
    TimedOut,
    Error(String),
    /// A forward proxy's status.
    Refused(u16),
    /// With the names that the certificate has.
    WrongName(Vec<String>),
    /// With the date, in RFC 3339.
    Expired(String),
    NotYetValid(String),
    Untrusted,
    /// The agent's own failure, which says nothing of the server.
    NotSent(String),
}

impl HttpFailure {
    pub const fn is_bad_certificate(&self) -> bool {
        matches!(self, Self::WrongName(_) | Self::Expired(_) | Self::NotYetValid(_) | Self::Untrusted)
    }
}

impl fmt::Display for HttpFailure {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TimedOut => out.write_str("no answer in time"),
            Self::Error(error) => out.write_str(error),
            Self::Refused(status) => write!(out, "the proxy answers {status} to CONNECT"),
            Self::WrongName(names) if names.is_empty() => out.write_str("the certificate names no host"),
            Self::WrongName(names) => write!(out, "the certificate is for {}", crate::words::list(names)),
            Self::Expired(date) => write!(out, "the certificate expired at {date}"),
            Self::NotYetValid(date) => write!(out, "the certificate is not valid before {date}"),
            Self::Untrusted => out.write_str("no trusted authority signed the certificate"),
            Self::NotSent(why) => write!(out, "not sent: {why}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expected_codes_are_read_as_people_type_them() {
        let expected: Expected = "200, 3XX".parse().unwrap();
        assert_eq!([200, 204, 301, 500].map(|status| expected.admits(status)), [true, false, true, false]);
        assert_eq!(expected.to_string(), "200,3xx");
        assert_eq!([404, 500].map(|status| Expected::default().admits(status)), [true, false]);
        for wrong in ["", "ok", "99", "7xx", "200,", "255xx"] {
            assert!(
                wrong.parse::<Expected>().unwrap_err().to_string().contains("not a status code"),
                "{wrong}"
            );
        }
    }
}
