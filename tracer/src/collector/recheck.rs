//! Looks again at what a failure would be blamed on, since the cluster goes on changing during a trace.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use nettrace_core::{
    model::{Change, Goal, Subject},
    names::Name,
    plan::rechecks,
    recording::Entry,
};
use tokio::time::{Instant, sleep_until};

use super::Fleet;
use crate::cluster::{Api, Unavailable};

/// kube-proxy writes its rules at most once a second, by default.
const CATCHING_UP: Duration = Duration::from_millis(1200);

/// An answer that does not come in time costs only this check.
pub async fn proxy_rules(fleet: &mut Fleet, start: Instant, deadline: Instant) -> Result<()> {
    let round = rechecks::proxy_rules(&fleet.recording);
    if round.is_empty() || start + CATCHING_UP >= deadline {
        return Ok(());
    }
    sleep_until(start + CATCHING_UP).await;
    fleet.send_round(round)?;
    while fleet.answers_due() > 0 && Instant::now() < deadline {
        fleet.receive(deadline).await?;
    }
    Ok(())
}

pub async fn targets(fleet: &mut Fleet, api: &Api) -> Result<()> {
    let subjects = rechecks::subjects(&fleet.recording);
    let changes = join_all(subjects.iter().map(|subject| changes_to(subject, api))).await;
    let changes: Vec<Change> = changes.into_iter().flatten().flatten().collect();
    if changes.is_empty() { Ok(()) } else { fleet.record(Entry::Changed(changes)) }
}

/// `None` where the API cannot tell.
async fn changes_to(subject: &Subject, api: &Api) -> Option<Vec<Change>> {
    if let Goal::Pod { pod, .. } = &subject.goal {
        let name = Name { namespace: Some(pod.namespace.clone()), name: pod.name.clone() };
        let now = answered(api.pod(&name).await).ok()?;
        return Some(Change::of_pod(pod, now.as_ref()).into_iter().collect());
    }
    let service =
        subject.service.as_ref().filter(|service| !service.from_rules && service.external_name.is_none())?;
    let now = answered(api.service(&Name::of(service)).await).ok()?;
    Some(Change::of_service(service, now.as_ref()))
}

/// Any other error of a lookup says that the object is gone.
fn answered<T>(lookup: Result<T>) -> Result<Option<T>, Unavailable> {
    lookup.map(Some).or_else(|error| error.downcast().map_or(Ok(None), Err))
}
