//! Counts alike failures, and keeps one example of each.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    net::{IpAddr, SocketAddr},
};

use itertools::Itertools as _;

use super::{backends::Backends, dns_failures::DnsFailures, housekeeping, second_looks::History};
use crate::{
    model::{DropInfo, Leg, NetnsId, Period, Poll, Protocol, Symptom},
    recording::{Count, Counts, Observation},
};

const MAX_FAILURES: usize = 512;
/// So that a port scan leaves room for other causes.
const MAX_FAILURES_AT_ONE_SITE: usize = 24;
const MAX_OPENED_AT_ONCE: usize = 32;
/// Fewer missing packets, or a smaller share, can be a slip of the sampling.
const FEWEST_LOST: u64 = 3;
const SMALLEST_LOST_SHARE: u64 = 1000;
const CLASH_POLLS: usize = 24;
/// In one watch. Each adds the nodes' state to the recording.
const MAX_SECOND_LOOKS: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FailureSite {
    pub symptom: Symptom,
    pub host: String,
    pub netns: NetnsId,
    pub drop_info: Option<DropInfo>,
    /// For a loss, the node that it did not reach.
    pub toward: Option<String>,
}

/// Packets that fail in the same way.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Failure {
    pub place: FailureSite,
    pub device: Option<String>,
    pub leg: Leg,
    pub server: (Protocol, SocketAddr),
    /// Where each client's packets are diagnosed apart.
    pub client: Option<IpAddr>,
}

#[derive(Default)]
struct Account {
    packets: u64,
    samples: u64,
    example: Option<Observation>,
    /// Once it is in the recording.
    part: Option<u32>,
    period: Option<Period>,
    history: History,
}

/// What the latest sample of one of the kernel's tallies was.
#[derive(Clone)]
pub enum Meaning {
    Housekeeping,
    Failure(Failure),
}

/// The packets that were sampled on their way from one node to another.
#[derive(Default)]
pub struct Way {
    pub packets: u64,
    pub largest_arrived: u32,
}

/// A failure that is ready to be diagnosed.
pub struct ReadyFailure {
    pub example: Observation,
    pub packets: u64,
    pub clashes: u64,
    pub(crate) failure: Failure,
}

#[derive(Default)]
pub struct FailureCounts {
    pub counts: Counts,
    accounts: HashMap<Failure, Account>,
    failures_at: HashMap<FailureSite, usize>,
    /// With the drops that were counted before its first sample came.
    tallies: HashMap<(String, u32), (Option<Meaning>, u64)>,
    pub ways: HashMap<(String, String), Way>,
    /// Hosts that merge datagrams on arrival, so that one can arrive unseen.
    pub merging: HashSet<String>,
    unparsed: HashMap<(String, DropInfo), u64>,
    clashes: HashMap<String, VecDeque<u64>>,
    pub(super) dns: DnsFailures,
    pub(super) backends: Backends,
    /// The time of the latest poll, in Unix milliseconds.
    now_ms: u64,
}

impl FailureCounts {
    /// `None` past the limits.
    fn account(&mut self, failure: &Failure) -> Option<&mut Account> {
        if !self.accounts.contains_key(failure) {
            if self.accounts.len() >= MAX_FAILURES {
                return None;
            }
            let alike = self.failures_at.entry(failure.place.clone()).or_default();
            if *alike >= MAX_FAILURES_AT_ONE_SITE {
                return None;
            }
            *alike += 1;
            self.accounts.insert(failure.clone(), Account::default());
        }
        self.accounts.get_mut(failure)
    }

    pub fn add(&mut self, failure: &Failure, packets: u64, samples: u64) {
        let now_ms = self.now_ms;
        let Some(account) = self.account(failure) else { return self.counts.undiagnosed += packets };
        account.packets += packets;
        account.samples += samples;
        if packets > 0 {
            Period::extend(&mut account.period, now_ms);
            account.history.note_failure();
        }
    }

    /// Call it before each poll is taken.
    pub fn next_poll(&mut self, now_ms: u64) {
        self.now_ms = now_ms;
        self.accounts.values_mut().for_each(|account| account.history.next_poll());
    }

    /// All packets that have failed, and all DNS errors. It only ever grows.
    pub fn failures(&self) -> u64 {
        let open = self.accounts.values().map(|account| account.packets);
        let closed = self.counts.by_part.values().map(|count| count.packets);
        open.chain(closed).sum::<u64>() + self.dns.errors()
    }

    /// Closes the count of each drop that is due for another diagnosis. Its next packets then count as a new failure.
    pub fn look_again(&mut self) {
        for (failure, account) in &mut self.accounts {
            if let Some(part) = account.part
                && failure.place.symptom == Symptom::Dropped
                && account.history.is_due()
                && self.counts.by_part.len() < MAX_SECOND_LOOKS
            {
                let count = Count { packets: account.packets, period: account.period, ..Count::default() };
                self.counts.by_part.insert(part, count);
                account.history.earlier_part = Some(part);
                *account = Account { history: account.history, ..Account::default() };
            }
        }
    }

    /// At the end there is no time for another diagnosis, and those packets stay with the last.
    pub fn stop_looking_again(&mut self) {
        for account in self.accounts.values_mut().filter(|account| account.part.is_none()) {
            if let Some((part, earlier)) =
                account.history.earlier_part.and_then(|part| self.counts.by_part.remove_entry(&part))
            {
                account.part = Some(part);
                account.packets += earlier.packets;
                account.period = Period::spanning(earlier.period.into_iter().chain(account.period));
            }
        }
    }

    pub fn wants_example(&self, failure: &Failure) -> bool {
        self.accounts.get(failure).is_some_and(|account| account.part.is_none())
    }

    /// The one with the most sightings tells the most.
    pub fn offer(&mut self, failure: &Failure, example: Observation) {
        if let Some(account) = self.accounts.get_mut(failure).filter(|account| account.part.is_none())
            && account.example.as_ref().is_none_or(|kept| kept.sightings().len() < example.sightings().len())
        {
            account.example = Some(example);
        }
    }

    pub fn explain_tally(&mut self, host: &str, id: u32, meaning: Meaning) {
        self.tallies.entry((host.to_owned(), id)).or_default().0 = Some(meaning);
        self.add_to_tally(host, id, 0);
    }

    fn add_to_tally(&mut self, host: &str, id: u32, added: u64) {
        let (meaning, waiting) = self.tallies.entry((host.to_owned(), id)).or_default();
        *waiting += added;
        match meaning.clone().map(|meaning| (meaning, std::mem::take(waiting))) {
            Some((Meaning::Housekeeping, packets)) => self.counts.housekeeping += packets,
            Some((Meaning::Failure(failure), packets)) => self.add(&failure, packets, 0),
            None => {}
        }
    }

    pub fn take_counts(&mut self, host: &str, poll: &Poll) {
        for tally in &poll.tallies {
            match &tally.unparsed {
                None => self.add_to_tally(host, tally.id, tally.added),
                // Without the packet, only a firewall's word is clear.
                Some(drop_info)
                    if !drop_info.by_netfilter()
                        && (drop_info.reason.is_none()
                            || drop_info.for_want_of_a_socket()
                            || housekeeping::is_ordinary(drop_info)) =>
                {
                    self.counts.housekeeping += tally.added;
                }
                Some(drop_info) => {
                    *self.unparsed.entry((host.to_owned(), drop_info.clone())).or_default() += tally.added;
                }
            }
        }
        let own =
            self.accounts.iter_mut().filter(|(failure, _)| poll.has_new_rules && failure.place.host == host);
        own.for_each(|(_, account)| account.history.note_new_rules());
        self.counts.undiagnosed += poll.untallied;
        self.counts.lost_events += poll.lost;
        let clashes = self.clashes.entry(host.to_owned()).or_default();
        clashes.push_front(poll.clashes);
        clashes.truncate(CLASH_POLLS);
    }

    fn way_of(&self, place: &FailureSite) -> Option<&Way> {
        self.ways.get(&(place.host.clone(), place.toward.clone()?))
    }

    pub(crate) fn part_of(&self, failure: &Failure) -> Option<u32> {
        self.accounts.get(failure)?.part
    }

    /// Whether it is to be diagnosed next.
    pub(crate) fn is_ready(&self, failure: &Failure) -> bool {
        let Some(account) = self.accounts.get(failure) else { return false };
        let is_unseen = failure.server.0 == Protocol::Udp
            && failure.place.toward.as_ref().is_some_and(|host| self.merging.contains(host));
        let is_significant = |way: &Way| {
            account.samples >= FEWEST_LOST
                && account.packets * SMALLEST_LOST_SHARE >= way.packets
                && !is_unseen
        };
        account.part.is_none()
            && account.packets > 0
            && self.way_of(&failure.place).is_none_or(is_significant)
    }

    /// The largest first.
    pub fn ready(&self) -> Vec<ReadyFailure> {
        let with_example = |(failure, account): (&Failure, &Account)| {
            Some(ReadyFailure {
                example: account.example.clone()?,
                packets: account.packets,
                clashes: self.clashes.get(&failure.place.host).map_or(0, |polls| polls.iter().sum()),
                failure: failure.clone(),
            })
        };
        let ready =
            self.accounts.iter().filter(|(failure, _)| self.is_ready(failure)).filter_map(with_example);
        ready.k_largest_by_key(MAX_OPENED_AT_ONCE, |each| each.packets).collect()
    }

    pub fn mark_recorded(&mut self, ready: &ReadyFailure, part: u32) {
        if let Some(account) = self.accounts.get_mut(&ready.failure) {
            (account.part, account.example) = (Some(part), None);
            account.history.note_diagnosis();
        }
    }

    pub fn counts(&self, seconds: f64) -> Counts {
        let mut counts = Counts {
            seconds,
            dns_failures: self.dns.sorted(),
            backends: self.backends.counts(),
            ..self.counts.clone()
        };
        for (failure, account) in &self.accounts {
            let is_estimate = failure.place.symptom != Symptom::Dropped && account.packets != account.samples;
            let count = Count {
                packets: account.packets,
                is_estimate,
                out_of: self.way_of(&failure.place).map(|way| way.packets),
                period: account.period,
            };
            match account.part {
                Some(part) => drop(counts.by_part.insert(part, count)),
                None if failure.place.symptom == Symptom::Strayed => {}
                None => counts.undiagnosed += account.packets,
            }
        }
        counts.undiagnosed += self.tallies.values().map(|(_, waiting)| waiting).sum::<u64>();
        let unparsed = self
            .unparsed
            .iter()
            .map(|((host, drop_info), &number)| (host.clone(), drop_info.clone(), number));
        counts.unparsed =
            unparsed.sorted_by_key(|(host, _, number)| (std::cmp::Reverse(*number), host.clone())).collect();
        counts
    }
}
