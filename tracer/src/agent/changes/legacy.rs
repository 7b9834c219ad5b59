//! Changes to the legacy tables, which send no notification.

use std::{
    collections::{BTreeMap, HashMap},
    hash::{DefaultHasher, Hash as _, Hasher as _},
    os::fd::AsRawFd as _,
    time::{Duration, Instant},
};

use itertools::Itertools as _;
use nettrace_core::{
    dataplane::routine_writer,
    model::{Chain, Changed, Table},
};
use nix::libc;
use socket2::{Domain, Socket, Type};

use super::{
    Log, Origin, Pace,
    rules::{KnownRules, is_routine},
};
use crate::agent::firewall::{listing, tables};

/// A new policy, or a rule in place of one of its size, leaves a table's outline as it was.
const LISTING_INTERVAL: Duration = Duration::from_mins(1);

/// `struct ipt_getinfo`: a table's name, where its chains begin, and its size.
type Outline = [u8; 84];

pub struct Legacy {
    known: KnownRules,
    tables: HashMap<Table, LastListing>,
    pace: Pace,
}

struct LastListing {
    time: Instant,
    outline: Option<Outline>,
    /// A hash of each one's chains.
    routine_writers: BTreeMap<&'static str, u64>,
}

impl Legacy {
    pub fn start() -> Self {
        let mut own = Self { known: KnownRules::default(), tables: HashMap::new(), pace: Pace::new(500) };
        for table in tables::legacy() {
            own.list(table, &Log::default());
        }
        own
    }

    pub fn update(&mut self, log: &Log) {
        let is_current = |table: &Table| {
            self.tables
                .get(table)
                .is_some_and(|last| last.time.elapsed() < LISTING_INTERVAL && last.outline == outline(table))
        };
        let stale = tables::legacy().into_iter().filter(|table| !is_current(table));
        // One that never holds still must not keep the others from their turn.
        for table in stale.sorted_by_key(|table| self.tables.get(table).map(|last| last.time)) {
            if self.pace.is_due() {
                let start = Instant::now();
                self.list(table, log);
                self.pace.charge(start);
            }
        }
    }

    fn list(&mut self, table: Table, log: &Log) {
        let mut now =
            LastListing { time: Instant::now(), outline: outline(&table), routine_writers: BTreeMap::new() };
        if let Ok(listing) = listing::read(&table, None) {
            now.routine_writers = hashes(&table, &listing.chains);
            let own = listing
                .chains
                .iter()
                .map(|chain| chain.name.clone())
                .filter(|name| !is_routine(&table, name));
            for name in own.chain(self.known.chains(&table)).unique() {
                for (change, _) in self.known.replace(&table, &name, listing.chain(&name)) {
                    log.add(change, Origin::unknown());
                }
            }
        }
        let former = self.tables.get(&table).map(|last| &last.routine_writers);
        for (writer, _) in now
            .routine_writers
            .iter()
            .filter(|(writer, hash)| former.and_then(|all| all.get(*writer)) != Some(hash))
        {
            log.add(Changed::RulesOf((*writer).to_owned()), Origin::unknown());
        }
        self.tables.insert(table, now);
    }
}

fn hashes(table: &Table, chains: &[Chain]) -> BTreeMap<&'static str, u64> {
    let mut hashers: BTreeMap<&str, DefaultHasher> = BTreeMap::new();
    for (writer, chain) in
        chains.iter().filter_map(|chain| Some((routine_writer(&table.name, &chain.name)?, chain)))
    {
        let hasher = hashers.entry(writer).or_default();
        chain.rules.iter().for_each(|rule| rule.text.hash(hasher));
    }
    hashers.into_iter().map(|(writer, hasher)| (writer, hasher.finish())).collect()
}

fn outline(table: &Table) -> Option<Outline> {
    const GET_INFO: libc::c_int = 64;
    const NAME_BYTES: usize = 32;
    let (domain, level) = if table.family == "ip6" {
        (Domain::IPV6, libc::IPPROTO_IPV6)
    } else {
        (Domain::IPV4, libc::IPPROTO_IP)
    };
    let socket = Socket::new(domain, Type::DGRAM, None).ok()?;
    let mut outline: Outline = [0; _];
    outline[..NAME_BYTES - 1].get_mut(..table.name.len())?.copy_from_slice(table.name.as_bytes());
    let mut length = libc::socklen_t::try_from(outline.len()).ok()?;
    // SAFETY: the kernel writes no more than `length` bytes.
    let status = unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, GET_INFO, outline.as_mut_ptr().cast(), &raw mut length)
    };
    (status == 0).then_some(outline)
}
