//! Has the agents attach their hooks.

use std::time::Duration;

use anyhow::Result;
use itertools::Itertools as _;
use nettrace_core::{
    model::Attachment,
    plan,
    protocol::{Arming, Kprobes, Request},
};
use tokio::time::{Instant, sleep};

use super::{Fleet, SLOW_START};

pub async fn arm(fleet: &mut Fleet, arming: Arming, timeout: Duration) -> Result<()> {
    fleet.may_add_kprobes = arming.kprobes == Kprobes::Auto;
    fleet.send_to_all(&Request::Arm(arming))?;
    fleet.await_answers(Instant::now() + timeout, SLOW_START).await?;
    fleet.time_for_turns = timeout / 2;
    take_turns(fleet, timeout).await.map(drop)
}

/// Only one trace at a time can read a node's legacy rules. All nodes let go before they try again, or
/// two traces could each hold what the other waits for. Returns how long it has waited.
pub(super) async fn take_turns(fleet: &mut Fleet, timeout: Duration) -> Result<Duration> {
    let start = Instant::now();
    let give_up_at = start + fleet.time_for_turns;
    let is_waiting = |fleet: &Fleet| {
        let live = fleet.recording.hosts.values().filter(|host| host.blind.is_none());
        live.flat_map(|host| &host.attachments).any(Attachment::awaits_its_turn)
    };
    while is_waiting(fleet) && Instant::now() < give_up_at {
        log::debug!("waiting for another trace");
        let traced = fleet.recording.rules_traced_in.clone();
        for host in traced.iter().map(|(host, _)| host).dedup() {
            fleet.send(host, Request::TraceStreams(Vec::new()))?;
        }
        fleet.await_answers(Instant::now() + timeout, SLOW_START).await?;
        sleep(Duration::from_millis(fastrand::u64(100..600))).await;
        for (host, netns) in traced.iter() {
            fleet.send(host, Request::TraceRules(*netns))?;
        }
        fleet.await_answers(Instant::now() + timeout, SLOW_START).await?;
    }
    let waited = start.elapsed();
    fleet.time_for_turns = fleet.time_for_turns.saturating_sub(waited);
    Ok(waited)
}

/// Gives reduced nodes programs on the ports of the pods that the first probes touch.
pub async fn watch_pods(fleet: &mut Fleet, timeout: Duration) -> Result<()> {
    for (host, request) in plan::rounds::pods_to_watch(&fleet.recording) {
        fleet.send(&host, request)?;
    }
    fleet.await_answers(Instant::now() + timeout, SLOW_START).await
}
