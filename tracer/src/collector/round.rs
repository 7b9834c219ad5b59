//! Waits for one round of probes, each only until its outcome is known.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::Result;
use itertools::Itertools as _;
use nettrace_core::{
    journey::Journey,
    model::ProbeId,
    plan,
    protocol::Request,
    recording::{HostRecord, Recording},
    words::count,
};
use tokio::time::Instant;

use super::Fleet;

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
    while let Some(wake) = open.values().map(|pending| pending.give_up_at).min() {
        progress(format!("waiting for {}", count(open.len(), "probe")));
        let moved: BTreeSet<ProbeId> =
            fleet.receive(if silent.is_empty() { wake } else { wake.min(must_speak_by) }).await?;
        for id in moved.iter().filter(|id| open.contains_key(id)) {
            if silent.remove(source(&fleet.recording, *id)) {
                must_speak_by = Instant::now() + wait_timeout;
            }
        }
        for host in silent.extract_if(.., |_| must_speak_by <= Instant::now()) {
            fleet.lose(&host, super::SILENT.to_owned())?;
        }
        let (recording, now) = (&fleet.recording, Instant::now());
        // There a rule's verdict can end a probe, and it does not say which.
        let is_reduced = recording.hosts.values().any(HostRecord::is_reduced);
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
