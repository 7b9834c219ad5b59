//! DNS questions and answers.

use std::{fmt, net::IpAddr};

use serde::{Deserialize, Serialize};

use super::{Flow, NetnsId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum RecordType {
    A,
    Aaaa,
    Cname,
    Mx,
    Ns,
    Ptr,
    Soa,
    Srv,
    Txt,
}

impl RecordType {
    pub const ALL: [Self; 9] =
        [Self::A, Self::Aaaa, Self::Cname, Self::Mx, Self::Ns, Self::Ptr, Self::Soa, Self::Srv, Self::Txt];
}

impl fmt::Display for RecordType {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&format!("{self:?}").to_uppercase())
    }
}

/// The name of the root zone.
pub const ROOT: &str = ".";

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Question {
    /// In full, without a last dot, or [`ROOT`].
    pub name: String,
    pub record: RecordType,
    /// It offers to take a larger datagram than 512 bytes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_edns: bool,
}

impl Question {
    pub fn new(name: impl Into<String>, record: RecordType) -> Self {
        Self { name: name.into(), record, has_edns: false }
    }
}

/// A full name as a sentence can hold it.
pub fn name_in_words(name: &str) -> &str {
    if name == ROOT { "the root zone" } else { name }
}

/// A response code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Rcode(pub u8);

impl Rcode {
    pub const NOERROR: Self = Self(0);
    pub const SERVFAIL: Self = Self(2);
    pub const NXDOMAIN: Self = Self(3);
    pub const REFUSED: Self = Self(5);

    /// Whether the server says nothing about the name, not even that there is none.
    pub const fn is_error(self) -> bool {
        !matches!(self, Self::NOERROR | Self::NXDOMAIN)
    }
}

impl fmt::Display for Rcode {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match ["NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED"].get(usize::from(self.0)) {
            Some(name) => out.write_str(name),
            None => write!(out, "RCODE{}", self.0),
        }
    }
}

/// What came back to a query's socket.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum DnsAnswer {
    Complete {
        code: Rcode,
        /// Those of the type that was asked for.
        records: Vec<Record>,
        /// Where the CNAME records lead.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        alias: Option<String>,
    },
    Truncated,
    /// With what is wrong with it.
    Malformed(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Record {
    Address(IpAddr),
    Other(String),
}

impl Record {
    pub const fn address(&self) -> Option<IpAddr> {
        if let Self::Address(address) = self { Some(*address) } else { None }
    }
}

impl fmt::Display for Record {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(out),
            Self::Other(text) => text.fmt(out),
        }
    }
}

/// A real query or connection, seen as it left a DNS server's socket.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NewFlow {
    pub netns: NetnsId,
    pub flow: Flow,
    /// A SYN shows none.
    pub name: Option<String>,
}

/// A real answer with another code than NOERROR.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DnsFailure {
    pub name: String,
    pub code: Rcode,
}
