//! Counts alike failures, and keeps one example of each.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    net::SocketAddr,
};

use itertools::Itertools as _;

use super::housekeeping;
use crate::{
    model::{Freed, Leg, NetnsId, Poll, Protocol, Symptom},
    recording::{Count, Counts, ProbeRecord},
};

const MAX_TROUBLES: usize = 512;
/// So that a port scan leaves room for other causes.
const MAX_TROUBLES_AT_ONE_PLACE: usize = 24;
const MAX_OPENED_AT_ONCE: usize = 32;
/// Fewer missing packets, or a smaller share, can be a slip of the sampling.
const FEWEST_LOST: u64 = 3;
const SMALLEST_LOST_SHARE: u64 = 1000;
const CLASH_POLLS: usize = 24;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub symptom: Symptom,
    pub host: String,
    pub netns: NetnsId,
    pub freed: Option<Freed>,
    /// For a loss, the node that it did not reach.
    pub toward: Option<String>,
}

/// Packets that fail in the same way.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Trouble {
    pub place: Place,
    pub device: Option<String>,
    pub leg: Leg,
    pub server: (Protocol, SocketAddr),
}

#[derive(Default)]
struct Account {
    packets: u64,
    samples: u64,
    example: Option<ProbeRecord>,
    /// Once it is in the recording.
    part: Option<u32>,
}

/// What the latest sample of one of the kernel's tallies was.
#[derive(Clone)]
pub enum Meaning {
    Housekeeping,
    Trouble(Trouble),
}

/// The packets that were sampled on their way from one node to another.
#[derive(Default)]
pub struct Way {
    pub packets: u64,
    pub largest_arrived: u32,
}

/// A trouble that is ready to be diagnosed.
pub struct Case {
    pub example: ProbeRecord,
    pub packets: u64,
    pub clashes: u64,
    trouble: Trouble,
}

#[derive(Default)]
pub struct Ledger {
    pub counts: Counts,
    accounts: HashMap<Trouble, Account>,
    troubles_at: HashMap<Place, usize>,
    /// With the drops that were counted before its first sample came.
    tallies: HashMap<(String, u32), (Option<Meaning>, u64)>,
    pub ways: HashMap<(String, String), Way>,
    /// Hosts that merge datagrams on arrival, so that one can arrive unseen.
    pub merging: HashSet<String>,
    unparsed: HashMap<(String, Freed), u64>,
    clashes: HashMap<String, VecDeque<u64>>,
}

impl Ledger {
    /// `None` past the limits.
    fn account(&mut self, trouble: &Trouble) -> Option<&mut Account> {
        if !self.accounts.contains_key(trouble) {
            if self.accounts.len() >= MAX_TROUBLES {
                return None;
            }
            let alike = self.troubles_at.entry(trouble.place.clone()).or_default();
            if *alike >= MAX_TROUBLES_AT_ONE_PLACE {
                return None;
            }
            *alike += 1;
            self.accounts.insert(trouble.clone(), Account::default());
        }
        self.accounts.get_mut(trouble)
    }

    pub fn add(&mut self, trouble: &Trouble, packets: u64, samples: u64) {
        match self.account(trouble) {
            Some(account) => {
                (account.packets, account.samples) = (account.packets + packets, account.samples + samples);
            }
            None => self.counts.undiagnosed += packets,
        }
    }

    pub fn wants_example(&self, trouble: &Trouble) -> bool {
        self.accounts.get(trouble).is_some_and(|account| account.part.is_none())
    }

    /// The one with the most sightings tells the most.
    pub fn offer(&mut self, trouble: &Trouble, example: ProbeRecord) {
        if let Some(account) = self.accounts.get_mut(trouble).filter(|account| account.part.is_none())
            && account.example.as_ref().is_none_or(|kept| kept.sightings.len() < example.sightings.len())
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
            Some((Meaning::Trouble(trouble), packets)) => self.add(&trouble, packets, 0),
            None => {}
        }
    }

    pub fn take_counts(&mut self, host: &str, poll: &Poll) {
        for tally in &poll.tallies {
            match &tally.unparsed {
                None => self.add_to_tally(host, tally.id, tally.added),
                // Without the packet, only a firewall's word is clear.
                Some(freed)
                    if !freed.by_netfilter()
                        && (freed.reason.is_none()
                            || freed.for_want_of_a_socket()
                            || housekeeping::is_ordinary(freed)) =>
                {
                    self.counts.housekeeping += tally.added;
                }
                Some(freed) => {
                    *self.unparsed.entry((host.to_owned(), freed.clone())).or_default() += tally.added;
                }
            }
        }
        self.counts.undiagnosed += poll.untallied;
        self.counts.lost_events += poll.lost;
        let clashes = self.clashes.entry(host.to_owned()).or_default();
        clashes.push_front(poll.clashes);
        clashes.truncate(CLASH_POLLS);
    }

    fn way_of(&self, place: &Place) -> Option<&Way> {
        self.ways.get(&(place.host.clone(), place.toward.clone()?))
    }

    /// The largest first.
    pub fn ripe(&self) -> Vec<Case> {
        let is_ripe = |(trouble, account): &(&Trouble, &Account)| {
            let is_unseen = trouble.server.0 == Protocol::Udp
                && trouble.place.toward.as_ref().is_some_and(|host| self.merging.contains(host));
            let is_telling = |way: &Way| {
                account.samples >= FEWEST_LOST
                    && account.packets * SMALLEST_LOST_SHARE >= way.packets
                    && !is_unseen
            };
            account.part.is_none()
                && account.packets > 0
                && self.way_of(&trouble.place).is_none_or(is_telling)
        };
        let case = |(trouble, account): (&Trouble, &Account)| {
            Some(Case {
                example: account.example.clone()?,
                packets: account.packets,
                clashes: self.clashes.get(&trouble.place.host).map_or(0, |polls| polls.iter().sum()),
                trouble: trouble.clone(),
            })
        };
        let ripe = self.accounts.iter().filter(is_ripe).filter_map(case);
        ripe.k_largest_by_key(MAX_OPENED_AT_ONCE, |case| case.packets).collect()
    }

    pub fn mark_recorded(&mut self, case: &Case, part: u32) {
        if let Some(account) = self.accounts.get_mut(&case.trouble) {
            (account.part, account.example) = (Some(part), None);
        }
    }

    pub fn counts(&self, seconds: f64) -> Counts {
        let mut counts = Counts { seconds, ..self.counts.clone() };
        for (trouble, account) in &self.accounts {
            let is_estimate = trouble.place.symptom != Symptom::Dropped && account.packets != account.samples;
            let count = Count {
                packets: account.packets,
                is_estimate,
                out_of: self.way_of(&trouble.place).map(|way| way.packets),
            };
            match account.part {
                Some(part) => drop(counts.by_part.insert(part, count)),
                None if trouble.place.symptom == Symptom::Strayed => {}
                None => counts.undiagnosed += account.packets,
            }
        }
        counts.undiagnosed += self.tallies.values().map(|(_, waiting)| waiting).sum::<u64>();
        let unparsed =
            self.unparsed.iter().map(|((host, freed), &number)| (host.clone(), freed.clone(), number));
        counts.unparsed =
            unparsed.sorted_by_key(|(host, _, number)| (std::cmp::Reverse(*number), host.clone())).collect();
        counts
    }
}
