//! Sends repeats at a steady pace, without waiting for one to end before the next.

use std::time::Duration;

use anyhow::Result;
use itertools::Itertools as _;
use nettrace_core::{
    model::ProbeId,
    plan::{
        repeats::{self, PlannedRepeat},
        rule_traces,
    },
    protocol::Request,
    recording::Entry,
};
use tokio::time::Instant;

use super::{Fleet, SILENT};

/// 2,000 a second in all.
const BETWEEN_PROBES: Duration = Duration::from_micros(500);
/// 100 a second on one path.
const BETWEEN_ROUNDS: Duration = Duration::from_millis(10);
/// Timers count whole milliseconds, so the repeats of this much time go out together.
const LONGEST_BURST: Duration = Duration::from_millis(4);
const BAR_WIDTH: usize = 30;

/// The repeats that are out, each with when to give it up.
struct Sender<'a> {
    fleet: &'a mut Fleet,
    open: Vec<(ProbeId, Instant)>,
}

/// No repeat is sent that could not be waited for before `probing_ends`.
pub async fn run(
    fleet: &mut Fleet,
    (probing_ends, deadline): (Instant, Instant),
    wait_timeout: Duration,
    progress: impl Fn(String),
) -> Result<()> {
    let earlier = fleet.recording.repeats.originals.len();
    loop {
        let before = fleet.recording.repeats.originals.len();
        let rounds = repeats::next(&fleet.recording);
        Sender { fleet, open: Vec::new() }.send(rounds, probing_ends, &progress).await?;
        if fleet.recording.repeats.originals.len() == before {
            break;
        }
        fleet.send_to_all(&Request::Flush)?;
        fleet.await_stragglers(wait_timeout, deadline, SILENT).await?;
    }
    if fleet.recording.repeats.originals.len() > earlier {
        fleet.ask(repeats::queries(&fleet.recording))?;
        fleet.await_stragglers(wait_timeout, deadline, SILENT).await?;
    }
    Ok(())
}

impl Sender<'_> {
    async fn send(
        mut self,
        rounds: Vec<Vec<PlannedRepeat>>,
        ends: Instant,
        progress: impl Fn(String),
    ) -> Result<()> {
        let (total, mut done) = (rounds.iter().map(Vec::len).sum::<usize>(), 0);
        'rounds: for round in rounds {
            progress(format!("[{:BAR_WIDTH$}] {done}/{total} repeats", "#".repeat(BAR_WIDTH * done / total)));
            let (start, mut next) = (Instant::now(), Instant::now());
            for PlannedRepeat { probe, original, wait_timeout } in round {
                // None is skipped, since serial numbers are given out in order.
                if Instant::now() + wait_timeout > ends || !self.fleet.reaches(&probe.source.host) {
                    break 'rounds;
                }
                self.fleet.record(Entry::Repeat { id: probe.id, of: original })?;
                self.open.push((probe.id, Instant::now() + wait_timeout));

                self.fleet.send(&probe.source.host.clone(), Request::Probe(vec![probe]))?;
                (done, next) = (done + 1, next + BETWEEN_PROBES);
                if next > Instant::now() + LONGEST_BURST {
                    self.receive_until(next).await?;
                }
            }
            self.receive_until(next.max(start + BETWEEN_ROUNDS)).await?;
        }
        while let Some(wake) = self.open.iter().map(|&(_, at)| at).min() {
            self.fleet.receive(wake).await?;
            self.close_overdue()?;
        }
        Ok(())
    }

    async fn receive_until(&mut self, time: Instant) -> Result<()> {
        loop {
            let moved = self.fleet.receive(time).await?;
            self.fleet.send_round(rule_traces::where_dropped(&self.fleet.recording, moved))?;
            if Instant::now() >= time {
                return self.close_overdue();
            }
        }
    }

    fn close_overdue(&mut self) -> Result<()> {
        let (probes, now) = (&self.fleet.recording.probes, Instant::now());
        self.open.retain(|(id, _)| probes.get(id).is_some_and(|record| record.closed.is_none()));
        let overdue = self.open.extract_if(.., |(_, at)| *at <= now).map(|(id, _)| id);
        let by_host = overdue.into_group_map_by(|id| probes[id].probe.source.host.clone());
        self.fleet.send_round(rule_traces::where_stalled(
            &self.fleet.recording,
            by_host.values().flatten().copied(),
        ))?;
        by_host.into_iter().try_for_each(|(host, ids)| self.fleet.send(&host, Request::End(ids)))
    }
}
