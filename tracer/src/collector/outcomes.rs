//! Waits for each probe only until its outcome is known.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;
use itertools::Itertools as _;
use nettrace_core::{
    journey::Journey,
    model::{Aim, ProbeId},
    plan::{
        self, controls,
        stalls::{self, Stall},
    },
    protocol::Request,
    recording::{HostRecord, Recording},
    words::count,
};
use tokio::time::Instant;

use super::{Fleet, SILENT};

/// Probes that stall within this time of each other are planned for at once.
const TOGETHER: Duration = Duration::from_millis(5);

/// What we know of a probe that is still out.
struct Pending {
    hops: usize,
    moved_at: Option<Instant>,
    /// Those that it has yet to reach where it is now.
    stalls: &'static [Stall],
    give_up_at: Instant,
    /// It was sent in case another fails.
    is_ahead: bool,
}

impl Pending {
    fn next_stall(&self) -> Option<(Stall, Instant)> {
        let &stall = self.stalls.first().filter(|_| !self.is_ahead)?;
        Some((stall, self.moved_at? + stall.duration()))
    }
}

struct OpenProbes<'a> {
    fleet: &'a mut Fleet,
    open: BTreeMap<ProbeId, Pending>,
    deadline: Instant,
}

/// An agent that has shown no sign of its probes after `wait_timeout` is given up.
pub async fn await_outcomes(
    fleet: &mut Fleet,
    probes: Vec<ProbeId>,
    wait_timeout: Duration,
    deadline: Instant,
    progress: impl Fn(String),
) -> Result<()> {
    let mut silent: BTreeSet<String> =
        probes.iter().map(|id| source(&fleet.recording, *id).clone()).collect();
    let mut must_speak_by = Instant::now() + wait_timeout;
    let mut waiting = OpenProbes { fleet, open: BTreeMap::new(), deadline };
    waiting.add(probes, false);
    while let Some(wake) = waiting.next_wake() {
        progress(format!("waiting for {}", count(waiting.open.len(), "probe")));
        let moved =
            waiting.fleet.receive(if silent.is_empty() { wake } else { wake.min(must_speak_by) }).await?;
        for id in moved.iter().filter(|id| waiting.open.contains_key(id)) {
            if silent.remove(source(&waiting.fleet.recording, *id)) {
                must_speak_by = Instant::now() + wait_timeout;
            }
        }
        for host in silent.extract_if(.., |_| must_speak_by <= Instant::now()) {
            waiting.fleet.lose(&host, SILENT.to_owned())?;
        }
        waiting.note_moves(&moved);
        waiting.send_for_stalls()?;
        waiting.shorten_waits(&moved);
        let had_own = waiting.has_own();
        waiting.end_overdue()?;
        // A resolver asks its next name as soon as it has an answer, whatever other queries are still out.
        if Instant::now() + wait_timeout < deadline {
            let queries = waiting.fleet.send_round(plan::names::next(&waiting.fleet.recording))?;
            waiting.add(queries, false);
        }
        if had_own && !waiting.has_own() && !waiting.open.is_empty() {
            let needless = stalls::needless(&waiting.fleet.recording, &waiting.ids());
            waiting.give_up(needless.into_iter().map(|id| (id, Duration::ZERO)));
        }
    }
    Ok(())
}

impl OpenProbes<'_> {
    fn add(&mut self, probes: Vec<ProbeId>, is_ahead: bool) {
        let pending =
            || Pending { hops: 0, moved_at: None, stalls: &[], give_up_at: self.deadline, is_ahead };
        self.open.extend(probes.into_iter().map(|id| (id, pending())));
    }

    fn ids(&self) -> Vec<ProbeId> {
        self.open.keys().copied().collect()
    }

    fn has_own(&self) -> bool {
        self.open.values().any(|pending| !pending.is_ahead)
    }

    /// `None` once no probe is open.
    fn next_wake(&self) -> Option<Instant> {
        let stalls = self.open.values().filter_map(Pending::next_stall).map(|(_, at)| at + TOGETHER);
        self.open.values().map(|pending| pending.give_up_at).chain(stalls).min()
    }

    fn note_moves(&mut self, moved: &BTreeSet<ProbeId>) {
        let (recording, now) = (&self.fleet.recording, Instant::now());
        // On a reduced node a rule's verdict can end a probe, and it does not say which.
        let is_reduced = recording.hosts.values().any(HostRecord::is_reduced);
        for (id, pending) in self.open.iter_mut().filter(|(id, _)| is_reduced || moved.contains(id)) {
            let journey = Journey::of(recording, &recording.probes[id]);
            // A retransmission adds no hop, and earns no more time.
            if journey.hops.len() != pending.hops || journey.wait_timeout().is_zero() {
                pending.hops = journey.hops.len();
                pending.moved_at = Some(now);
                pending.stalls = if journey.has_failed() { &Stall::ALL } else { &[] };
                pending.give_up_at = self.deadline.min(now + journey.wait_timeout());
            }
        }
    }

    /// For the probes that an answered control shows not to be late.
    fn shorten_waits(&mut self, moved: &BTreeSet<ProbeId>) {
        let recording = &self.fleet.recording;
        let mut records = moved.iter().filter_map(|id| recording.probes.get(id));
        if records.any(|record| record.probe.aim == Aim::Control && record.closed.is_some()) {
            self.give_up(controls::overtaken(recording, &self.ids()));
        }
    }

    /// Each after that much more time, at the latest.
    fn give_up(&mut self, waits: impl IntoIterator<Item = (ProbeId, Duration)>) {
        let now = Instant::now();
        for (id, wait) in waits {
            self.open.entry(id).and_modify(|pending| pending.give_up_at = pending.give_up_at.min(now + wait));
        }
    }

    fn end_overdue(&mut self) -> Result<()> {
        let (recording, now) = (&self.fleet.recording, Instant::now());
        let over = self.open.extract_if(.., |id, pending| {
            pending.give_up_at <= now || !recording.is_live(source(recording, *id))
        });
        let unclosed = over.map(|(id, _)| id).filter(|id| recording.probes[id].closed.is_none());
        let by_host = unclosed.into_group_map_by(|id| source(recording, *id).clone());
        by_host.into_iter().try_for_each(|(host, ids)| self.fleet.send(&host, Request::End(ids)))
    }

    fn send_for_stalls(&mut self) -> Result<()> {
        let now = Instant::now();
        if !self.open.values().filter_map(Pending::next_stall).any(|(_, at)| at + TOGETHER <= now) {
            return Ok(());
        }
        let mut stalled: BTreeMap<Stall, Vec<ProbeId>> = BTreeMap::new();
        for (&id, pending) in &mut self.open {
            if let Some((stall, _)) = pending.next_stall().filter(|&(_, at)| at <= now) {
                pending.stalls = &pending.stalls[1..];
                stalled.entry(stall).or_default().push(id);
            }
        }
        for (stall, ids) in stalled {
            let round = stall.round(&self.fleet.recording, &ids);

            let ahead = self.fleet.send_round(round)?;
            self.add(ahead, true);
        }
        Ok(())
    }
}

fn source(recording: &Recording, probe: ProbeId) -> &String {
    &recording.probes[&probe].probe.source.host
}
