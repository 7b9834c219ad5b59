//! The collector's side of the observers: it keeps each node's latest sums, and records them with their peers' names.

use std::collections::BTreeMap;

use anyhow::Result;
use nettrace_core::{
    model::{Connections, Followed, Poll, total},
    plan::connections,
    recording::Entry,
};
use tokio::time::Instant;

use crate::{
    cluster::Api,
    collector::{Fleet, SILENT},
    flags::Flags,
};

#[derive(Default)]
pub struct LatestSums {
    by_host: BTreeMap<String, Connections>,
    /// [`Self::failure_level`] when they were last recorded.
    recorded_level: usize,
}

pub fn observe(fleet: &mut Fleet, servers: &[Followed]) -> Result<()> {
    fleet.send_round(connections::observe(&fleet.recording, servers, fleet.now_ms())).map(drop)
}

impl LatestSums {
    pub fn take(&mut self, polls: &mut [(String, Poll)]) {
        for (host, poll) in polls {
            self.by_host.extend(poll.connections.take().map(|sums| (host.clone(), *sums)));
        }
    }

    pub fn failures(&self) -> u64 {
        total(self.by_host.values().map(|sums| sums.failed() + sums.backlogs.len() as u64))
    }

    /// Of the calls that send one segment in a thousand again, or more. Nothing else at their nodes shows a loss on the way.
    pub fn retransmissions(&self) -> u64 {
        let calls = self.by_host.values().flat_map(|sums| &sums.calls);
        total(
            calls
                .filter(|each| each.retransmits.saturating_mul(1000) >= each.segments)
                .map(|each| each.retransmits),
        )
    }

    /// More of the same would only make the recording grow.
    pub fn has_news(&self) -> bool {
        self.failure_level() != self.recorded_level
    }

    /// It rises with each new kind of failure, and each time that the count of one doubles.
    fn failure_level(&self) -> usize {
        let of_host = |sums: &Connections| {
            let of_calls = sums.calls.iter().flat_map(|calls| calls.failures.values().copied());
            let counts = of_calls.chain(sums.lookups.iter().map(|each| each.failed));
            counts.filter_map(u64::checked_ilog2).map(|doublings| 1 + doublings as usize).sum::<usize>()
                + sums.backlogs.len()
        };
        self.by_host.values().map(of_host).sum()
    }

    pub async fn record(&mut self, fleet: &mut Fleet, api: Option<&Api>, flags: &Flags) -> Result<()> {
        self.recorded_level = self.failure_level();
        for (host, sums) in &self.by_host {
            fleet.record(Entry::Connections(host.clone(), Box::new(sums.clone())))?;
        }
        let unnamed = connections::unnamed_peers(&fleet.recording);
        if let Some(api) = api.filter(|_| !unnamed.is_empty()) {
            let peers = api.until(Instant::now() + flags.lookup_time() / 2).peers(&unnamed).await;
            fleet.record(Entry::Peers(peers))?;
        }
        Ok(())
    }
}

/// Reads what the diagnosis must know of the clients. Sealing a part would forget it.
pub async fn read_clients(fleet: &mut Fleet, flags: &Flags) -> Result<()> {
    fleet.ask(connections::queries(&fleet.recording))?;
    fleet.await_answers(Instant::now() + flags.timeout(), SILENT).await
}
