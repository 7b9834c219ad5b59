//! What an agent keeps up with while it follows real traffic: pods come and go, and counters grow.

use std::time::{Duration, Instant};

use anyhow::Result;
use netlink_packet_route::RouteNetlinkMessage;
use netlink_sys::protocols::NETLINK_ROUTE;
use nettrace_core::model::{Poll, Rates};
use nix::libc;

use super::{
    changes::ChangeLog, facts::conntrack, firewall::tables, inventory::Inventory, kernel::Tracer,
    netlink::Netlink,
};

/// A pod gets its address a moment after its device, and a busy node's devices never stop changing.
const SETTLING_TIME: Duration = Duration::from_secs(1);

const ABANDONED_INTERVAL: Duration = Duration::from_secs(2);

pub struct Watch {
    /// Only for a monitor.
    changes: Option<ChangeLog>,
    next_look_for_abandoned: Instant,
    link_changes: Netlink,
    next_inventory: Option<Instant>,
    clashes: u64,
    /// That of nftables, once a firewall's drop has been traced.
    generation: Option<u32>,
    has_new_rules: bool,
}

impl Watch {
    pub fn start(is_monitor: bool) -> Result<Self> {
        let link_changes = Netlink::open(NETLINK_ROUTE)?;
        link_changes.subscribe(Some(libc::RTNLGRP_LINK))?;
        Ok(Self {
            changes: is_monitor.then(ChangeLog::start).transpose()?,
            next_look_for_abandoned: Instant::now(),
            link_changes,
            next_inventory: None,
            clashes: conntrack::clashes(),
            generation: None,
            has_new_rules: false,
        })
    }

    pub fn expect_new_pods(&mut self) {
        self.next_inventory = Some(Instant::now());
    }

    /// Runs what changes the rules, without taking that for someone else's change.
    pub fn with_own_change<T>(&mut self, change: impl FnOnce() -> T) -> T {
        self.look_for_new_rules();
        let result = change();
        self.generation = tables::generation();
        result
    }

    fn look_for_new_rules(&mut self) {
        if let Some(known) = self.generation {
            self.generation = tables::generation();
            self.has_new_rules |= self.generation != Some(known);
        }
    }

    pub fn poll(&mut self, tracer: &mut Tracer, inventory: &mut Inventory, rates: Rates) -> Result<Poll> {
        let mut poll = tracer.poll(rates)?;
        let is_monitor = self.changes.is_some();
        if !is_monitor {
            let clashes = conntrack::clashes();
            poll.clashes = clashes.saturating_sub(std::mem::replace(&mut self.clashes, clashes));
        }

        self.look_for_new_rules();
        poll.has_new_rules = std::mem::take(&mut self.has_new_rules);
        poll.changes = self.changes.iter().flat_map(ChangeLog::take).collect();
        poll.refusals = self.changes.iter().flat_map(ChangeLog::refusals).collect();
        let mut has_changed = false;
        if Instant::now() >= self.next_look_for_abandoned {
            self.next_look_for_abandoned = Instant::now() + ABANDONED_INTERVAL;
            has_changed = inventory.holds_abandoned_namespace();
        }
        if self.next_inventory.take_if(|due| *due <= Instant::now()).is_some() {
            match Inventory::take(true) {
                Ok(new)
                    if (&new.host.netns, &new.host.pods) == (&inventory.host.netns, &inventory.host.pods) => {
                }
                Ok(new) => {
                    *inventory = new;
                    tracer.admit(&inventory.host)?;
                    poll.host = Some(Box::new(inventory.host.clone()));
                }
                // Something went away while it was being read.
                Err(_) => has_changed = true,
            }
        }
        let (changes, lost) = self.link_changes.pending::<RouteNetlinkMessage>();
        if has_changed || !changes.is_empty() || lost > 0 {
            self.next_inventory.get_or_insert(Instant::now() + SETTLING_TIME);
        }
        Ok(poll)
    }
}
