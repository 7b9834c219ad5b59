//! Sends rounds, and waits for each probe only until its outcome is known.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;
use itertools::Itertools as _;
use nettrace_core::{
    journey::Journey,
    model::ProbeId,
    plan::{self, Round, kprobes::SecondRound},
    protocol::Request,
    recording::{HostRecord, Recording},
    words::count,
};
use tokio::time::Instant;

use super::{Fleet, SILENT, arming};

/// A packet that has not left a node by then has stalled there. It leaves time to trace the rules before TCP sends again.
const STALLED: Duration = Duration::from_millis(500);

pub struct TimeLimits {
    pub probing_ends: Instant,
    pub deadline: Instant,
    /// For what takes an agent no time.
    pub wait_timeout: Duration,
    /// No round of probes starts with less time left.
    pub shortest_round: Duration,
}

/// Until the planner has nothing left to ask, or the time is up.
pub async fn until_done(
    fleet: &mut Fleet,
    limits: &mut TimeLimits,
    progress: &impl Fn(String),
) -> Result<()> {
    while Instant::now() < limits.deadline {
        let may_probe =
            fleet.recording.probes.is_empty() || Instant::now() + limits.shortest_round < limits.probing_ends;
        let requests = plan::rounds::next(&fleet.recording, may_probe);
        if requests.is_empty() {
            break;
        }
        run(fleet, requests, limits, progress).await?;
        // Waiting for another trace is part of the set-up, and takes none of the probes' time.
        let waited =
            arming::take_turns(fleet, limits.deadline - Instant::now() + limits.wait_timeout).await?;
        limits.probing_ends += waited;
        limits.deadline += waited;
        fleet.deadline = Some(limits.deadline);
    }
    Ok(())
}

/// Only if its probes get as long as they had the first time, since one that is cut short says less.
pub async fn again_with_kprobes(
    fleet: &mut Fleet,
    limits: &mut TimeLimits,
    progress: &impl Fn(String),
) -> Result<()> {
    let round = SecondRound::of(&fleet.recording);
    let time = round.time + limits.shortest_round;
    let has_time = || Instant::now() + time < limits.probing_ends;
    if round.nodes.is_empty() || !has_time() {
        return Ok(());
    }
    progress("attaching kprobes".to_owned());
    round.nodes.iter().try_for_each(|node| fleet.send(node, Request::AttachKprobes))?;
    // A node that is slow to attach them has still reported all that it saw.
    while fleet.answers_due() > 0 && Instant::now() < limits.deadline {
        fleet.receive(limits.deadline).await?;
    }
    let probes = round.probes(&fleet.recording);
    if probes.is_empty() || !has_time() {
        return Ok(());
    }
    run(fleet, probes, limits, progress).await?;
    until_done(fleet, limits, progress).await
}

async fn run(fleet: &mut Fleet, round: Round, limits: &TimeLimits, progress: &impl Fn(String)) -> Result<()> {
    let &TimeLimits { probing_ends, deadline, wait_timeout, .. } = limits;
    let probes = fleet.send_round(round)?;
    if probes.is_empty() {
        progress("reading the nodes' state".to_owned());
        return fleet.await_stragglers((deadline - Instant::now()) * 2 / 3, deadline, SILENT).await;
    }
    await_outcomes(fleet, probes, wait_timeout, probing_ends, progress).await?;
    fleet.send_to_all(&Request::Flush)?;
    fleet.await_stragglers(wait_timeout, deadline, SILENT).await
}

/// What we know of a probe that is still out.
struct Pending {
    hops: usize,
    give_up_at: Instant,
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
    let mut open: BTreeMap<ProbeId, Pending> =
        probes.into_iter().map(|id| (id, Pending { hops: 0, give_up_at: deadline })).collect();
    let is_reduced = fleet.recording.hosts.values().any(HostRecord::is_reduced);
    let mut stalled_at = is_reduced.then(|| Instant::now() + STALLED);
    while let Some(wake) = open.values().map(|pending| pending.give_up_at).min() {
        let wake = stalled_at.map_or(wake, |stalled_at| stalled_at.min(wake));
        progress(format!("waiting for {}", count(open.len(), "probe")));
        let moved: BTreeSet<ProbeId> =
            fleet.receive(if silent.is_empty() { wake } else { wake.min(must_speak_by) }).await?;
        for id in moved.iter().filter(|id| open.contains_key(id)) {
            if silent.remove(source(&fleet.recording, *id)) {
                must_speak_by = Instant::now() + wait_timeout;
            }
        }
        for host in silent.extract_if(.., |_| must_speak_by <= Instant::now()) {
            fleet.lose(&host, SILENT.to_owned())?;
        }
        if stalled_at.take_if(|at| *at <= Instant::now()).is_some() {
            fleet.send_round(plan::rule_traces::where_stalled(&fleet.recording, open.keys().copied()))?;
        }
        let (recording, now) = (&fleet.recording, Instant::now());
        // On a reduced node a rule's verdict can end a probe, and it does not say which.
        for (id, pending) in open.iter_mut().filter(|(id, _)| is_reduced || moved.contains(id)) {
            let journey = Journey::of(recording, &recording.probes[id]);
            // A retransmission adds no hop, and earns no more time.
            if journey.hops.len() != pending.hops || journey.wait_timeout().is_zero() {
                *pending = Pending {
                    hops: journey.hops.len(),
                    give_up_at: deadline.min(now + journey.wait_timeout()),
                };
            }
        }

        let over = open
            .extract_if(.., |id, pending| {
                pending.give_up_at <= now || !recording.is_live(source(recording, *id))
            })
            .map(|(id, _)| id);
        let to_close = over
            .filter(|id| recording.probes[id].closed.is_none())
            .into_group_map_by(|id| source(recording, *id).clone());
        for (host, ids) in to_close {
            fleet.send(&host, Request::End(ids))?;
        }
        // A resolver asks its next name as soon as it has an answer, whatever other queries are still out.
        if now + wait_timeout < deadline {
            let next = fleet.send_round(plan::names::next(&fleet.recording))?;
            open.extend(next.into_iter().map(|id| (id, Pending { hops: 0, give_up_at: deadline })));
        }
    }
    Ok(())
}

fn source(recording: &Recording, probe: ProbeId) -> &String {
    &recording.probes[&probe].probe.source.host
}
