//! One client's DNS queries, put together again as the lookups that its application made.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{IpAddr, SocketAddr},
};

use etherparse::{
    Icmpv4Type, Icmpv6Type, LaxSlicedPacket, TransportSlice, icmpv4::DestUnreachableHeader,
    icmpv6::DestUnreachableCode,
};
use itertools::Itertools as _;

use crate::{
    dns::message::{self, AddressMessage},
    model::{CallFailure, DNS_PORT, LookupFailure, Lookups, NetnsId, Period, Rcode, RecordType},
};

const MAX_NAMES: usize = 1024;
const MAX_PENDING: usize = 4096;
const MAX_ADDRESSES: usize = 64;
/// A resolver asks again after this long at the earliest.
const UNANSWERED_MS: u64 = 2000;

/// What a client's tap has captured.
pub enum Datagram<'a> {
    Dns {
        source: SocketAddr,
        destination: SocketAddr,
        message: &'a [u8],
    },
    /// An ICMP error for a datagram from `client`.
    Error {
        client: IpAddr,
        server: SocketAddr,
        failure: CallFailure,
    },
}

impl<'a> Datagram<'a> {
    /// From its IP header on.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (is_refusal, quoted) = match LaxSlicedPacket::from_ip(bytes).ok()?.transport? {
            TransportSlice::Icmpv4(icmp) => match icmp.icmp_type() {
                Icmpv4Type::DestinationUnreachable(DestUnreachableHeader::FragmentationNeeded { .. }) => {
                    return None;
                }
                Icmpv4Type::DestinationUnreachable(code) => {
                    (code == DestUnreachableHeader::Port, icmp.payload())
                }
                _ => return None,
            },
            TransportSlice::Icmpv6(icmp) => match icmp.icmp_type() {
                Icmpv6Type::DestinationUnreachable(code) => {
                    (code == DestUnreachableCode::Port, icmp.payload())
                }
                _ => return None,
            },
            _ => {
                let (source, destination, message) = udp(bytes)?;
                return Some(Self::Dns { source, destination, message });
            }
        };
        let (client, server, _) = udp(quoted)?;
        let failure = if is_refusal { CallFailure::Refused } else { CallFailure::Unreachable };
        Some(Self::Error { client: client.ip(), server, failure })
    }
}

fn udp(bytes: &[u8]) -> Option<(SocketAddr, SocketAddr, &[u8])> {
    let packet = LaxSlicedPacket::from_ip(bytes).ok()?;
    let (source, destination): (IpAddr, IpAddr) = match packet.net? {
        etherparse::LaxNetSlice::Ipv4(ip) => {
            (ip.header().source_addr().into(), ip.header().destination_addr().into())
        }
        etherparse::LaxNetSlice::Ipv6(ip) => {
            (ip.header().source_addr().into(), ip.header().destination_addr().into())
        }
        etherparse::LaxNetSlice::Arp(_) => return None,
    };
    let TransportSlice::Udp(udp) = packet.transport? else { return None };
    Some(((source, udp.source_port()).into(), (destination, udp.destination_port()).into(), udp.payload()))
}

pub struct LookupLedger {
    netns: NetnsId,
    search: Vec<String>,
    /// Without the search list, a try that draws NXDOMAIN cannot be told from a lookup that fails.
    knows_search: bool,
    /// By the full name that was asked.
    names: BTreeMap<String, Answers>,
    /// By the client's port and the query's id, with the time when it was first sent.
    pending: HashMap<(u16, u16), (String, u64)>,
}

#[derive(Default)]
struct Answers {
    /// Of type A, which every lookup of an address has.
    queries: u64,
    addresses: BTreeSet<IpAddr>,
    /// The last answer had an address.
    resolves: bool,
    missing: Mishaps,
    errors: Mishaps,
    last_error: Option<Rcode>,
    unanswered: Mishaps,
}

#[derive(Clone, Copy, Default)]
struct Mishaps {
    count: u64,
    period: Option<Period>,
}

impl Mishaps {
    fn add(&mut self, now_ms: u64) {
        self.count += 1;
        Period::extend(&mut self.period, now_ms);
    }
}

impl LookupLedger {
    pub fn new(netns: NetnsId, search: Option<Vec<String>>) -> Self {
        Self {
            netns,
            knows_search: search.is_some(),
            search: search.unwrap_or_default(),
            names: BTreeMap::new(),
            pending: HashMap::new(),
        }
    }

    /// `is_own` tells the client's addresses, so that what it answers as a server is left out.
    pub fn add(
        &mut self,
        (source, destination): (SocketAddr, SocketAddr),
        bytes: &[u8],
        is_own: impl Fn(IpAddr) -> bool,
        now_ms: u64,
    ) {
        let Some(message) = message::about_addresses(bytes) else { return };
        let client = if message.answer.is_some() { destination } else { source };
        if !is_own(client.ip()) || client.port() == DNS_PORT {
            return;
        }
        let query = (client.port(), message.id);
        let has_room = self.names.len() < MAX_NAMES || self.names.contains_key(&message.name);
        if !has_room {
            return;
        }
        let AddressMessage { name, record, answer, .. } = message;
        let is_counted = record == RecordType::A;
        let answers = self.names.entry(name.clone()).or_default();
        let Some((code, addresses)) = answer else {
            if self.pending.len() < MAX_PENDING && !self.pending.contains_key(&query) {
                self.pending.insert(query, (name, now_ms));
                answers.queries += u64::from(is_counted);
            }
            return;
        };
        // On loopback, each packet is seen twice.
        if self.pending.remove(&query).is_some() {
            answers.add(code, addresses, is_counted, now_ms);
        }
    }

    pub fn expire(&mut self, now_ms: u64) {
        for (_, (name, _)) in self.pending.extract_if(|_, (_, sent_ms)| now_ms >= *sent_ms + UNANSWERED_MS) {
            self.names.entry(name).or_default().unanswered.add(now_ms);
        }
    }

    /// Forgets the queries whose answers may have been missed.
    pub fn forget_pending(&mut self) {
        self.pending.clear();
    }

    pub fn lookups(&self) -> Vec<Lookups> {
        let by_name = self.names.iter().into_group_map_by(|(asked, _)| self.as_spelt(asked));
        by_name
            .into_iter()
            .sorted_by_key(|(name, _)| *name)
            .map(|(name, tries)| self.sum(name, &tries))
            .collect()
    }

    /// Without the search domain that the resolver added. A stem counts only if it was tried with the first domain, or
    /// with none. The longest wins, since `db.prod` is tried with `svc.cluster.local` as `db` is with the domain before.
    fn as_spelt<'n>(&self, asked: &'n str) -> &'n str {
        let was_searched = |stem: &str| {
            self.search.first().is_some_and(|first| self.names.contains_key(&format!("{stem}.{first}")))
        };
        if was_searched(asked) {
            return asked;
        }
        let stems =
            self.search.iter().filter_map(|domain| asked.strip_suffix(domain.as_str())?.strip_suffix('.'));
        let tried = stems.filter(|stem| was_searched(stem) || self.names.contains_key(*stem));
        tried.max_by_key(|stem| stem.len()).unwrap_or(asked)
    }

    /// A search list draws NXDOMAIN and errors on its way to the answer, and those cost the lookup nothing.
    fn sum(&self, name: &str, tries: &[(&String, &Answers)]) -> Lookups {
        let all = || tries.iter().map(|&(_, answers)| answers);
        let resolves = all().any(|each| each.resolves);
        let errors = all().filter(|each| each.resolves || !resolves);
        let errors = errors.filter_map(|each| Some((LookupFailure::Error(each.last_error?), each.errors)));
        let unanswered = all().map(|each| (LookupFailure::Unanswered, each.unanswered));
        let bare = self.names.get(name).filter(|_| !resolves && self.knows_search);
        let missing = bare.map(|each| (LookupFailure::Unknown, each.missing));
        let failures = missing.into_iter().chain(errors).chain(unanswered).filter(|(_, each)| each.count > 0);
        // An error or a silence may hide the answer, so either outweighs NXDOMAIN.
        let worst = failures.max_by_key(|(failure, each)| (*failure != LookupFailure::Unknown, each.count));
        let count = all().map(|each| each.queries).max().unwrap_or(0).max(1);
        Lookups {
            netns: self.netns,
            name: name.to_owned(),
            addresses: all().flat_map(|each| &each.addresses).copied().collect(),
            count,
            failed: worst.map_or(0, |(_, each)| each.count.min(count)),
            failure: worst.map(|(failure, _)| failure),
            period: worst.and_then(|(_, each)| each.period),
        }
    }
}

impl Answers {
    fn add(&mut self, code: Rcode, addresses: Vec<IpAddr>, is_counted: bool, now_ms: u64) {
        if code.is_error() {
            self.last_error = Some(code);
            self.errors.add(now_ms);
        } else if code == Rcode::NXDOMAIN && is_counted {
            self.resolves = false;
            self.missing.add(now_ms);
        }
        self.resolves |= !addresses.is_empty();
        let room = MAX_ADDRESSES.saturating_sub(self.addresses.len());
        self.addresses.extend(addresses.into_iter().take(room));
    }
}
