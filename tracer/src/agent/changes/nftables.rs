//! Changes to nftables, which covers iptables-nft too.
//!
//! A notification says which process has added or removed the rule with which handle. The rule's text comes from
//! listing its chain, so that it reads as it does in a finding.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::fd::{AsFd, BorrowedFd},
    time::Instant,
};

use anyhow::Result;
use itertools::Itertools as _;
use netlink_packet_core::{parse_u32_be, parse_u64_be};
use netlink_sys::protocols::NETLINK_NETFILTER;
use nettrace_core::{
    dataplane::routine_writer,
    model::{Area, Chain, Changed, Table},
};
use nix::libc;

use super::{
    Log, Origin, Pace, actors,
    rules::{KnownRules, is_routine},
};
use crate::agent::{
    firewall::{
        listing, tables,
        untyped::{Message, attribute, message, nested},
    },
    netlink::Netlink,
};

/// A table with more is listed chain by chain, since nearly all of them are kube-proxy's.
const FEW_CHAINS: u32 = 200;
const MAX_CHAINS_SINGLY: usize = 64;
const MAX_EDITS: usize = 10_000;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Edit {
    table: Table,
    chain: String,
    /// Its handle, and whether it was added. `None` for the chain itself.
    rule: Option<(u64, bool)>,
}

/// What one commit has touched so far. Its author comes last.
#[derive(Default)]
struct Commit {
    edits: Vec<Edit>,
    sets: BTreeSet<(Table, String)>,
    routine_writers: BTreeSet<&'static str>,
}

pub struct Nftables {
    socket: Netlink,
    known: KnownRules,
    commit: Commit,
    /// Those that no listing has shown yet.
    edits: BTreeMap<Edit, Origin>,
    /// Some notifications were lost.
    must_read_all: bool,
    pace: Pace,
}

impl Nftables {
    pub fn start() -> Result<Self> {
        let socket = Netlink::open(NETLINK_NETFILTER)?;
        socket.subscribe(Some(libc::NFNLGRP_NFTABLES.cast_unsigned()))?;
        let (known, commit, edits) = Default::default();
        let mut own = Self { socket, known, commit, edits, must_read_all: true, pace: Pace::new(100) };
        own.read_chains(&Log::default());
        Ok(own)
    }

    pub fn update(&mut self, log: &Log) {
        self.drain(log);
        if (self.must_read_all || !self.edits.is_empty()) && self.pace.is_due() {
            let start = Instant::now();
            self.read_chains(log);
            self.pace.charge(start);
        }
    }

    fn drain(&mut self, log: &Log) {
        let lost = self.socket.for_each_pending(|_, message: Message| {
            if message.kind & 0xff != message::NEW_GENERATION {
                self.commit.add(&message);
                return;
            }
            let Commit { edits, sets, routine_writers } = std::mem::take(&mut self.commit);
            let pid =
                nested(message.body(), &[attribute::PROCESS_ID]).and_then(|bytes| parse_u32_be(bytes).ok());
            let origin = Origin::now(
                pid.zip(message.text(attribute::PROCESS_NAME)).map(|(pid, name)| actors::named(pid, name)),
            );
            let of_sets = sets.into_iter().map(|(table, name)| Changed::InTable { table, name });
            for change in
                routine_writers.into_iter().map(|writer| Changed::RulesOf(writer.to_owned())).chain(of_sets)
            {
                log.add(change, origin.clone());
            }
            let room = MAX_EDITS.saturating_sub(self.edits.len());
            self.must_read_all |= edits.len() >= room;
            self.edits.extend(edits.into_iter().take(room).map(|edit| (edit, origin.clone())));
        });
        if lost > 0 {
            log.add(Changed::Many(Area::Firewall), Origin::unknown());
            self.must_read_all = true;
        }
    }

    fn read_chains(&mut self, log: &Log) {
        let notified = self.edits.keys().cloned().collect_vec();
        let mut wanted: BTreeSet<(Table, String)> =
            notified.iter().map(|edit| (edit.table.clone(), edit.chain.clone())).collect();
        let Ok(existing) = tables::chains(|table, chain| !is_routine(table, chain)) else { return };
        if std::mem::take(&mut self.must_read_all) {
            let known = self
                .known
                .tables()
                .flat_map(|table| self.known.chains(table).into_iter().map(|chain| (table.clone(), chain)));
            wanted.extend(known.chain(existing.iter().cloned()));
        }
        let mut explained = BTreeSet::new();
        for (table, names) in wanted.into_iter().into_group_map() {
            let (present, gone): (Vec<String>, Vec<String>) =
                names.into_iter().partition(|name| existing.contains(&(table.clone(), name.clone())));
            let listed = list(&table, &present);
            // A commit during the listing may already show in it.
            self.drain(log);
            for (name, chain) in listed
                .iter()
                .map(|chain| (&chain.name, Some(chain)))
                .chain(gone.iter().map(|name| (name, None)))
            {
                for (change, handle) in self.known.replace(&table, name, chain) {
                    let rule =
                        handle.map(|handle| (handle, matches!(change, Changed::Rule { is_added: true, .. })));
                    let is_named = handle.is_some() || matches!(change, Changed::ChainPolicy { .. });
                    let origin = self
                        .edits
                        .remove(&Edit { table: table.clone(), chain: name.clone(), rule })
                        .filter(|_| is_named);
                    log.add(change, origin.unwrap_or_else(Origin::unknown));
                    explained.insert((table.clone(), name.clone()));
                }
            }
        }
        // Such as a rule that came and went before its chain was listed.
        for edit in notified {
            let origin = self.edits.remove(&edit).filter(|_| edit.rule.is_some());
            if let Some(origin) =
                origin.filter(|_| explained.insert((edit.table.clone(), edit.chain.clone())))
            {
                log.add(Changed::InTable { table: edit.table, name: edit.chain }, origin);
            }
        }
    }
}

/// Without those that cannot be read.
fn list(table: &Table, names: &[String]) -> Vec<Chain> {
    let read =
        |chain: Option<&str>| listing::read(table, chain).map(|listing| listing.chains).unwrap_or_default();
    let mut chains = if names.len() > 1 && tables::chain_count(table).is_some_and(|count| count <= FEW_CHAINS)
    {
        read(None)
    } else {
        names.iter().take(MAX_CHAINS_SINGLY).flat_map(|name| read(Some(name))).collect()
    };
    chains.retain(|chain| names.contains(&chain.name));
    chains
}

impl Commit {
    fn add(&mut self, notification: &Message) -> Option<()> {
        let (table, kind) = (tables::of_message(notification)?, notification.kind & 0xff);
        // Each kind of object has three messages: new, get and delete.
        let (object, is_added) = (kind - kind % 3, kind % 3 == 0);
        let name = match object {
            message::NEW_CHAIN => notification.text(attribute::CHAIN_NAME),
            message::NEW_RULE | message::NEW_ELEMENTS => notification.text(attribute::NAME),
            _ => None,
        }?;
        if let Some(writer) = routine_writer(&table.name, &name) {
            self.routine_writers.insert(writer);
        } else if object == message::NEW_ELEMENTS {
            // A set without a name is part of a rule.
            self.sets
                .extend((!name.starts_with("__") && self.sets.len() < MAX_EDITS).then_some((table, name)));
        } else if self.edits.len() < MAX_EDITS {
            let handle = || parse_u64_be(nested(notification.body(), &[attribute::RULE_HANDLE])?).ok();
            let rule = if object == message::NEW_RULE { Some((handle()?, is_added)) } else { None };
            self.edits.push(Edit { table, chain: name, rule });
        }
        Some(())
    }
}

impl AsFd for Nftables {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
