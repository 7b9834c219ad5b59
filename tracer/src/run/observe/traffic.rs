//! Counts the connections of nodes that have no monitor, for a while, and records them as a monitor's would be.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use nettrace_core::{
    history::{
        counts,
        parties::{self, Holders},
    },
    model::{ConnectionScope, Fact, FlowCount, HistoryRequest, NodeHistory, Period, Query, Tenancy},
    protocol::{Report, Request},
    recording::Entry,
};
use tokio::time::Instant;

use super::{NO_SAMPLES, Observation};
use crate::{collector::Fleet, flags::Flags, signals::Signals};

/// So that a flow of datagrams, which conntrack forgets, is read in time.
const INTERVAL: Duration = Duration::from_secs(4);
const MOST_COUNTS: usize = 20_000;

struct Counter<'a> {
    fleet: &'a mut Fleet,
    flags: &'a Flags,
    histories: BTreeMap<String, NodeHistory>,
    closes_at: Instant,
    is_time_up: bool,
}

/// Each node's answer takes the place of its answer to `request`.
pub async fn run(
    fleet: &mut Fleet,
    nodes: Vec<String>,
    request: &HistoryRequest,
    duration: Duration,
    flags: &Flags,
) -> Result<()> {
    let (signals, first_ms) = (Signals::listen()?, fleet.now_ms());
    for node in &nodes {
        fleet.send(node, Request::Observe(ConnectionScope::by_intervals(), first_ms))?;
    }
    let histories = nodes.into_iter().map(|node| (node, NodeHistory::default())).collect();
    let mut counter = Counter { fleet, flags, histories, closes_at: Instant::now(), is_time_up: false };
    Box::pin(super::run(&mut counter, signals, Some(duration))).await?;
    let period = Period { first_ms, last_ms: counter.fleet.now_ms() };
    for (node, mut history) in counter.histories {
        let Some(host) = fleet.recording.host(&node).filter(|_| fleet.recording.is_live(&node)) else {
            continue;
        };
        let holders = parties::holders(host, &[], &Holders::new());
        history.tenancies =
            holders.into_iter().map(|(address, holder)| Tenancy { address, holder, period }).collect();
        history.traffic =
            history.traffic.into_iter().map(|count| FlowCount { period: Some(period), ..count }).collect();
        history.covered = vec![period];
        let answer = (Query::History(request.clone()), Fact::History(history.into()));
        fleet.record(Entry::Report { host: node, report: Report::Facts(vec![answer]) })?;
    }
    Ok(())
}

impl Counter<'_> {
    async fn poll(&mut self, is_closing: bool) -> Result<()> {
        if is_closing {
            self.closes_at = Instant::now() + INTERVAL;
            self.fleet.send_to_all(&Request::CloseInterval(self.fleet.now_ms()))?;
        }
        for (node, poll) in self.fleet.poll(NO_SAMPLES, Instant::now() + self.flags.timeout()).await? {
            let (Some(history), Some(sums)) = (self.histories.get_mut(&node), poll.connections) else {
                continue;
            };
            history.traffic.extend(poll.counts.into_iter().filter(|count| !count.event.is_failure()));
            history.traffic = counts::bounded(std::mem::take(&mut history.traffic), MOST_COUNTS);
            history.uncounted += sums.uncounted;
            history.reduced_because = sums.polled_because;
        }
        Ok(())
    }
}

impl Observation for Counter<'_> {
    fn fleet(&mut self) -> &mut Fleet {
        self.fleet
    }

    fn is_over(&self) -> bool {
        self.is_time_up
    }

    async fn step(&mut self, is_time_up: bool) -> Result<()> {
        self.is_time_up = is_time_up;
        self.poll(Instant::now() >= self.closes_at).await
    }

    async fn finish(&mut self) -> Result<()> {
        self.fleet.send_to_all(&Request::Sweep)?;
        self.poll(true).await
    }
}
