//! Looks again at what a failure would be blamed on, since the cluster goes on changing during a trace.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use itertools::Itertools as _;
use nettrace_core::{
    explain::Diagnosis,
    journey::{self, Journey},
    model::{Change, Goal, Query, Service, Subject},
    names::Name,
    protocol::Request,
    recording::{Entry, Mode, Recording},
};
use tokio::time::{Instant, sleep_until};

use super::Fleet;
use crate::cluster::{Api, Unavailable};

/// kube-proxy writes its rules at most once a second, by default.
const CATCHING_UP: Duration = Duration::from_millis(1200);
const MAX_NODES: usize = 16;

fn has_failure(case: &Recording) -> bool {
    let service = case.setup.as_ref().and_then(|setup| setup.subject.service.as_ref());
    service.is_some_and(Service::lacks_endpoints) || journey::all(case).iter().any(Journey::has_failed)
}

/// An answer that does not come in time costs only this check.
pub async fn proxy_rules(fleet: &mut Fleet, start: Instant, deadline: Instant) -> Result<()> {
    let recording = &fleet.recording;
    if recording.mode() != Mode::Trace
        || recording.has_open_parts()
        || start + CATCHING_UP >= deadline
        || !has_failure(recording)
    {
        return Ok(());
    }
    let question = |node: &String| match recording.hosts.get(node)?.proxy_rules()?.0 {
        Query::ProxyRules(selector) => Some((node.clone(), Query::ProxyRulesAgain(selector.clone()))),
        _ => None,
    };
    let findings = Diagnosis::of(recording)?.findings;
    let blamed =
        findings.iter().filter(|finding| finding.cause.is_kube_proxys()).flat_map(|finding| &finding.nodes);
    for (node, query) in blamed.unique().filter_map(question).take(MAX_NODES).collect_vec() {
        sleep_until(start + CATCHING_UP).await;
        fleet.send(&node, Request::Ask(vec![query]))?;
    }
    while fleet.answers_due() > 0 && Instant::now() < deadline {
        fleet.receive(deadline).await?;
    }
    Ok(())
}

pub async fn targets(fleet: &mut Fleet, api: &Api) -> Result<()> {
    let parts = fleet.recording.open_parts();
    let cases = if parts.is_empty() { vec![&fleet.recording] } else { parts.iter().collect() };
    let failing = cases.into_iter().filter(|case| has_failure(case)).filter_map(|case| case.setup.as_ref());
    let changes =
        join_all(failing.map(|setup| changes_to(&setup.subject, api))).await.into_iter().flatten().concat();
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
