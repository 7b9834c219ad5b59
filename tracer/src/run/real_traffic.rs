//! Makes real connections, or has the API server make them, while the agents follow their packets.

use std::{cell::Cell, collections::HashSet, time::Duration};

use anyhow::Result;
use futures_util::future::join_all;
use itertools::Itertools as _;
use nettrace_core::{
    model::{Dial, Followed, ProbeId},
    plan::{Caller, PlannedDial, Round, rule_traces},
    protocol::Request,
    recording::{Recording, StepEntry},
};
use tokio::time::Instant;

use crate::{
    cluster::Api,
    collector::{Fleet, SILENT},
};

const LOOK_INTERVAL: Duration = Duration::from_millis(100);

/// Returns once the agents have taken the targets up.
pub async fn follow(fleet: &mut Fleet, targets: Vec<Followed>, time: Duration) -> Result<()> {
    fleet.send_to_all(&Request::Follow(targets))?;
    flush(fleet, time).await
}

pub async fn fetch(fleet: &mut Fleet, round: Round, time: Duration) -> Result<()> {
    let sent = fleet.send_round(round)?;
    let is_open = |recording: &Recording, id: &ProbeId| {
        !recording.steps.results.contains_key(id)
            && recording.probes.get(id).is_some_and(|record| recording.is_live(&record.probe.source.host))
    };
    receive(fleet, time, Caller::Proxies, |recording| !sent.iter().any(|id| is_open(recording, id))).await?;
    flush(fleet, time).await
}

pub async fn dial(fleet: &mut Fleet, api: &Api, dials: Vec<PlannedDial>, time: Duration) -> Result<()> {
    let is_done = Cell::new(false);
    let dialling = async {
        let calls =
            dials.iter().map(|each| api.dial(each.resource, each.namespace.as_deref(), &each.target, time));
        let ends = join_all(calls).await;
        is_done.set(true);
        ends
    };
    // The API server is first asked whether it may dial.
    let (ends, received) =
        tokio::join!(dialling, receive(fleet, 3 * time, Caller::ApiServer, |_| is_done.get()));
    received?;
    flush(fleet, time).await?;
    for (PlannedDial { to, service_port, .. }, end) in dials.into_iter().zip(ends) {
        fleet.record_step(StepEntry::Dial(Dial { to, service_port, end }))?;
    }
    Ok(())
}

async fn flush(fleet: &mut Fleet, time: Duration) -> Result<()> {
    fleet.send_to_all(&Request::Flush)?;
    fleet.await_answers(Instant::now() + time, SILENT).await
}

/// Takes the agents' reports until `is_done`. Where a firewall drops a real packet, it has the rules traced for the next.
async fn receive(
    fleet: &mut Fleet,
    time: Duration,
    caller: Caller,
    is_done: impl Fn(&Recording) -> bool,
) -> Result<()> {
    let traces_rules = fleet.recording.setup.as_ref().is_some_and(|setup| setup.options.rule_trace);
    let deadline = Instant::now() + time;
    let mut next_look = Instant::now() + LOOK_INTERVAL;
    let mut traced = HashSet::new();
    while !is_done(&fleet.recording) && Instant::now() < deadline {
        fleet.receive(deadline.min(Instant::now() + LOOK_INTERVAL / 10)).await?;
        if !traces_rules || Instant::now() < next_look {
            continue;
        }
        next_look = Instant::now() + LOOK_INTERVAL;
        if traced.is_empty() {
            let requests = fleet.recording.steps.requests.keys().copied();
            fleet.send_round(rule_traces::where_dropped(&fleet.recording, requests))?;
        }
        let new =
            caller.unnamed_drops(&fleet.recording).into_iter().filter(|each| traced.insert(each.clone()));
        for node in new.map(|(node, _)| node).unique().collect_vec() {
            let streams = traced.iter().filter(|(own, _)| *own == node).map(|(_, stream)| *stream).collect();
            fleet.send(&node, Request::TraceStreams(streams))?;
        }
    }
    Ok(())
}
