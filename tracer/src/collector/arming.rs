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
    take_turns(fleet, timeout).await
}

/// Only one trace at a time can read a node's legacy rules. All nodes let go before they try again, or
/// two traces could each hold what the other waits for.
async fn take_turns(fleet: &mut Fleet, timeout: Duration) -> Result<()> {
    let give_up_at = Instant::now() + timeout / 2;
    let is_waiting = |fleet: &Fleet| {
        let live = fleet.recording.hosts.values().filter(|host| host.blind.is_none());
        live.flat_map(|host| &host.attachments).any(Attachment::awaits_its_turn)
    };
    while is_waiting(fleet) && Instant::now() < give_up_at {
        log::debug!("waiting for another trace");
        let tracing = fleet
            .recording
            .known_hosts()
            .filter(|(name, _)| !fleet.recording.hosts[*name].attachments.is_empty());
        let host_namespaces = tracing.map(|(name, host)| (name.to_owned(), host.netns.id)).collect_vec();
        host_namespaces
            .iter()
            .try_for_each(|(host, _)| fleet.send(host, Request::TraceStreams(Vec::new())))?;
        fleet.await_answers(Instant::now() + timeout, SLOW_START).await?;
        sleep(Duration::from_millis(fastrand::u64(100..600))).await;
        host_namespaces
            .iter()
            .try_for_each(|(host, host_netns)| fleet.send(host, Request::TraceRules(*host_netns)))?;
        fleet.await_answers(Instant::now() + timeout, SLOW_START).await?;
    }
    Ok(())
}

/// Gives reduced nodes programs on the ports of the pods that the first probes touch.
pub async fn watch_pods(fleet: &mut Fleet, timeout: Duration) -> Result<()> {
    for (host, request) in plan::pods_to_watch(&fleet.recording) {
        fleet.send(&host, request)?;
    }
    fleet.await_answers(Instant::now() + timeout, SLOW_START).await
}
