//! Walks a search list as glibc or musl does.
//!
//! glibc asks one nameserver after the other, and goes on to the next search domain after any answer
//! without records and after SERVFAIL. musl asks all nameservers at once, goes on only after NXDOMAIN, and
//! searches only for names with fewer dots than `ndots`.

use std::net::{IpAddr, SocketAddr};

use itertools::Itertools as _;

use super::{
    exchange::{DnsQuery, Exchange, Reply},
    is_valid,
};
use crate::model::{
    DNS_PORT, DnsAnswer, HostName, Libc, Question, ROOT, Rcode, Record, RecordType, Resolver, ResolverOption,
    Source, Transport,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LookupOutcome {
    /// It needs an answer that has not come.
    Unfinished,
    Resolved,
    /// Every server said that there is no such name, or no such record.
    NotFound,
    /// A server gave an error, or no answer.
    Failed,
}

/// One full name, as it was put to the nameservers.
#[derive(Clone, Debug)]
pub struct Try<'a> {
    pub name: String,
    /// The search domain that was added.
    pub domain: Option<String>,
    pub exchanges: Vec<Exchange<'a>>,
    /// For each record type, the reply that the resolver goes by.
    pub replies: Vec<Reply<'a>>,
}

impl<'a> Try<'a> {
    pub fn records(&self) -> impl Iterator<Item = &'a Record> {
        self.replies.iter().flat_map(|reply| reply.records())
    }

    pub fn is_pending(&self) -> bool {
        self.replies.iter().any(|reply| matches!(reply, Reply::Pending | Reply::NotSent))
    }

    pub fn failure(&self) -> Option<Reply<'a>> {
        self.replies.iter().copied().find(|reply| reply.has_failed())
    }

    pub fn is_nxdomain(&self) -> bool {
        self.replies.iter().any(|reply| reply.code() == Some(Rcode::NXDOMAIN))
    }

    pub fn alias(&self) -> Option<&'a str> {
        self.replies.iter().find_map(|reply| match reply {
            Reply::Answer(DnsAnswer::Complete { alias, .. }) => alias.as_deref(),
            _ => None,
        })
    }
}

#[derive(Clone, Debug)]
pub struct Lookup<'a> {
    /// Empty if the hosts file has the name.
    pub tries: Vec<Try<'a>>,
    pub outcome: LookupOutcome,
    pub records: Vec<Record>,
}

impl<'a> Lookup<'a> {
    /// `ask` gives what has become of a query.
    pub fn of(
        name: &HostName,
        source: &Source,
        resolver: &Resolver,
        ask: &impl Fn(DnsQuery) -> Exchange<'a>,
    ) -> Self {
        let types: Vec<RecordType> = match name.record {
            Some(record) => vec![record],
            None if resolver.options.contains(&ResolverOption::NoAaaa) => vec![RecordType::A],
            None => vec![RecordType::A, RecordType::Aaaa],
        };
        let is_wanted = |address: &IpAddr| {
            types.contains(if address.is_ipv6() { &RecordType::Aaaa } else { &RecordType::A })
        };
        let listed =
            resolver.hosts.iter().filter(|(listed, address)| *listed == name.name && is_wanted(address));
        let records: Vec<Record> = listed.map(|(_, address)| Record::Address(*address)).collect();
        if !records.is_empty() {
            return Self { tries: Vec::new(), outcome: LookupOutcome::Resolved, records };
        }

        let (mut tries, mut is_searching): (Vec<Try>, bool) = (Vec::new(), true);
        for (full, domain) in candidates(&name.name, resolver) {
            if domain.is_some() && !is_searching {
                continue;
            }
            let mut attempt = Try { name: full, domain, exchanges: Vec::new(), replies: Vec::new() };
            put_to_nameservers(&mut attempt, &types, source, resolver, ask);
            let next = next_step(&attempt, resolver.libc);
            is_searching &= next != Next::LeaveSearchList;
            let records: Vec<Record> = attempt.records().cloned().unique().collect();
            tries.push(attempt);
            match next {
                Next::Wait => return Self { tries, outcome: LookupOutcome::Unfinished, records: Vec::new() },
                Next::Done => return Self { tries, outcome: LookupOutcome::Resolved, records },
                Next::GiveUp => break,
                Next::GoOn | Next::LeaveSearchList => {}
            }
        }
        let has_failed = tries.iter().any(|each| each.failure().is_some());
        let outcome = if has_failed { LookupOutcome::Failed } else { LookupOutcome::NotFound };
        Self { tries, outcome, records: Vec::new() }
    }

    pub fn exchanges(&self) -> impl Iterator<Item = &Exchange<'a>> {
        self.tries.iter().flat_map(|each| &each.exchanges)
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.records.iter().filter_map(Record::address)
    }

    pub fn is_resolved(&self) -> bool {
        self.outcome == LookupOutcome::Resolved
    }

    /// The try that gave the records.
    pub fn hit(&self) -> Option<&Try<'a>> {
        self.tries.last().filter(|_| self.is_resolved())
    }
}

/// The full names in the order in which they are tried, each with its search domain.
fn candidates(typed: &str, resolver: &Resolver) -> Vec<(String, Option<String>)> {
    if typed == ROOT {
        return vec![(ROOT.to_owned(), None)];
    }
    let name = typed.trim_end_matches('.');
    let dots = name.matches('.').count();
    let as_typed = (name.to_owned(), None);
    let searched = resolver.search.iter().map(|domain| match domain.as_str() {
        "" => as_typed.clone(),
        domain => (format!("{name}.{domain}"), Some(domain.to_owned())),
    });
    let has_enough_dots = dots >= resolver.ndots as usize;
    let all: Vec<(String, Option<String>)> = match resolver.libc {
        _ if typed.ends_with('.') => vec![as_typed.clone()],
        Libc::Musl if has_enough_dots => vec![as_typed.clone()],
        Libc::Glibc if has_enough_dots => [as_typed.clone()].into_iter().chain(searched).collect(),
        _ if dots == 0
            && !resolver.search.is_empty()
            && resolver.options.contains(&ResolverOption::NoTldQuery) =>
        {
            searched.collect()
        }
        _ => searched.chain([as_typed.clone()]).collect(),
    };
    all.into_iter().filter(|(name, _)| is_valid(name)).unique().collect()
}

fn put_to_nameservers<'a>(
    attempt: &mut Try<'a>,
    types: &[RecordType],
    source: &Source,
    resolver: &Resolver,
    ask: &impl Fn(DnsQuery) -> Exchange<'a>,
) {
    let first =
        if resolver.options.contains(&ResolverOption::UseVc) { Transport::Tcp } else { Transport::Udp };
    for &record in types {
        let mut replies: Vec<Reply> = Vec::new();
        for &address in &resolver.nameservers {
            let mut send = |transport: Transport| {
                let has_edns = resolver.options.contains(&ResolverOption::Edns0);
                let question = Question { name: attempt.name.clone(), record, has_edns };
                let server = SocketAddr::new(address, DNS_PORT);
                let exchange = ask(DnsQuery { source: source.clone(), server, transport, question });
                attempt.exchanges.push(exchange.clone());
                exchange.reply
            };
            let reply = match send(first) {
                Reply::Answer(DnsAnswer::Truncated) => send(Transport::Tcp),
                reply => reply,
            };
            replies.push(reply);
            if resolver.libc == Libc::Glibc && !reply.has_failed() {
                break;
            }
        }
        // A sound answer ends the wait. An error says more than silence.
        let rank = |reply: &Reply| (!reply.is_sound(), reply.has_failed(), !reply.is_error());
        attempt.replies.extend(replies.into_iter().min_by_key(rank));
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    Wait,
    Done,
    GoOn,
    /// Only the name as it was typed is still tried.
    LeaveSearchList,
    GiveUp,
}

fn next_step(attempt: &Try, libc: Libc) -> Next {
    let has_records = attempt.records().next().is_some();
    match (libc, attempt.failure()) {
        _ if attempt.is_pending() => Next::Wait,
        (Libc::Glibc, _) if has_records => Next::Done,
        (Libc::Glibc, None) => Next::GoOn,
        // glibc would still try the name as it was typed, after time-outs that no application waits for.
        (Libc::Glibc, Some(reply)) if reply.is_missing() => Next::GiveUp,
        (Libc::Glibc, Some(reply)) if reply.code() == Some(Rcode::SERVFAIL) || attempt.domain.is_none() => {
            Next::GoOn
        }
        (Libc::Glibc, Some(_)) => Next::LeaveSearchList,
        // The first record type that has no NOERROR decides, whatever the other has.
        (Libc::Musl, _) => {
            match attempt.replies.iter().map(|reply| reply.code()).find(|&code| code != Some(Rcode::NOERROR))
            {
                Some(Some(Rcode::NXDOMAIN)) => Next::GoOn,
                None if has_records => Next::Done,
                _ => Next::GiveUp,
            }
        }
    }
}

#[cfg(test)]
mod tests;
