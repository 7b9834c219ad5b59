//! `check`: every pair of nodes and every Service, some at a time, with one set of agents.

mod parts;
mod scope;
mod traces;

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use futures_util::future::OptionFuture;
use itertools::Itertools as _;
use nettrace_core::{
    model::{ControlPlane, Protocol, Query, Service, ServiceSelector},
    names::Name,
    plan,
    protocol::{Arming, Request},
    recording::{Entry, Mode, Recording, StepEntry},
    target::{self, Target},
    words::list,
};
use tokio::time::Instant;

pub use self::scope::Scope;
use self::{
    parts::{Inventory, Parts},
    traces::Trace,
};
use super::start_agents::{self, Started};
use crate::{
    cluster::Api,
    collector::{self, Fleet},
    files::Recorder,
    flags::Flags,
    progress::Progress,
    resolve::{control_plane, target::Draft},
    signals::until_interrupted,
};

const TIMEOUT: Duration = Duration::from_mins(5);
/// With some twenty probes each, as many as one trace has serial numbers for.
const MAX_SERVICES: usize = 3000;
/// With a few probes each from every node, about as many as an agent sends in one round.
const AT_ONCE: usize = 64;

pub async fn run(scope: &Scope, flags: &Flags, recorder: Option<Recorder>) -> Result<Recording> {
    let of_one_trace = &Flags { count: None, max_loss: None, max_rtt: None, ..flags.clone() };
    let flags = &Flags { timeout: flags.timeout.or(Some(TIMEOUT)), ..flags.clone() };
    let (mut fleet, progress) = (Fleet::new(recorder, flags.lifetime()), Progress::new(flags));
    let checked =
        until_interrupted(Box::pin(check(&mut fleet, scope, (flags, of_one_trace), &progress))).await;
    drop(progress);
    let recording = fleet.dismiss().await;
    checked.map(|()| recording)
}

/// With a sentence about exclusions that matched nothing.
async fn list_services(
    api: &Api,
    namespace: Option<&str>,
    scope: &Scope,
) -> Result<(Vec<Service>, Vec<String>)> {
    let mut services = api.services(namespace, scope.selector.as_deref()).await?;
    let place = namespace.map_or(format!("context {}", api.context), |name| format!("namespace {name}"));
    let unused = scope.unused_exclusions(&services);
    let remarks = (!unused.is_empty())
        .then(|| format!("--exclude {} matches no Service that was to be checked.", list(unused)));
    let labelled =
        scope.selector.as_ref().map_or(String::new(), |selector| format!(" with the labels {selector}"));
    ensure!(!services.is_empty(), "{place} has no Services{labelled}");
    services.retain(|service| !scope.excludes(&Name::of(service)));
    ensure!(
        services.len() <= MAX_SERVICES,
        "{place} has {} Services, and the limit is {MAX_SERVICES}: narrow it with -n or -l",
        services.len()
    );
    Ok((services, remarks.into_iter().collect()))
}

async fn check(
    fleet: &mut Fleet,
    scope: &Scope,
    (flags, of_one_trace): (&Flags, &Flags),
    progress: &Progress,
) -> Result<()> {
    progress.say("listing the Services");
    let namespace = flags.namespace.as_deref().map(target::namespace).transpose()?;
    let outside = scope.outside_hosts(flags).await?;
    let draft = Box::pin(Draft::resolve(&Target::Everything.into(), Mode::Check, flags)).await?;
    let api = draft.api.clone().with_context(|| {
        format!(
            "check needs the API's list of Services, and {}. `nettrace svc NAME` needs no API",
            list(&draft.subject.cluster.gaps)
        )
    })?;
    let hurried = api.until(draft.started + flags.lookup_time());
    let (services, mut remarks) = list_services(&hurried, namespace.as_deref(), scope).await?;
    let gathering = start_agents::start(fleet, draft, Mode::Check, flags, progress);
    let workloads =
        services.iter().any(Service::lacks_endpoints).then(|| hurried.scalable(namespace.as_deref()));
    let (started, pods, workloads, (mut callers, unread), dns) = tokio::join!(
        gathering,
        hurried.pods(namespace.as_deref()),
        OptionFuture::from(workloads),
        hurried.api_callers(),
        traces::names_to_resolve(&hurried, &outside)
    );
    callers.retain(|(name, _)| services.iter().any(|service| Name::of(service) == *name));
    remarks
        .extend((!unread.is_empty()).then(|| format!("Webhooks may have gone untested: {}.", list(unread))));
    let control_plane = if callers.is_empty() {
        ControlPlane::default()
    } else {
        control_plane::find(&api, callers.iter().map(|(_, caller)| caller.clone()).collect()).await
    };
    let Started { mut setup, obstacle, time_left, .. } = started?;
    obstacle.map_or(Ok(()), Err)?;
    let pods = pods.unwrap_or_else(|gap| {
        setup.subject.cluster.note_gap(gap.to_string());
        Vec::new()
    });
    let identities = services.iter().map(Service::identity).collect();
    let has_udp = outside.iter().any(|host| host.to.1 == Protocol::Udp)
        || services.iter().flat_map(|service| &service.ports).any(|port| {
            port.protocol == Protocol::Udp && plan::probes::style(&setup, port.protocol, port.port).is_some()
        });
    let inventory = Inventory {
        services,
        pods,
        workloads: workloads.unwrap_or_default(),
        callers,
        control_plane,
        outside,
        dns,
    };
    let Parts { of_services, others, traces, entries, pods } =
        parts::cut(&fleet.recording, &setup, inventory, flags);
    for entry in entries.into_iter().chain(remarks.into_iter().map(StepEntry::Unchecked)) {
        fleet.record_step(entry)?;
    }
    pods.entries().try_for_each(|entry| fleet.record(entry))?;
    drop(pods);
    let total = of_services.len();
    let parts = others.into_iter().chain(of_services).collect_vec();
    if flags.dry_run {
        return fleet.record(Entry::Open(parts));
    }
    fleet.send_to_all(&Request::Ask(vec![Query::ProxyRules(ServiceSelector::Many(identities))]))?;
    let names = traces.iter().flat_map(Trace::names).collect_vec();
    let arming = start_agents::arming(&setup, &fleet.recording, flags, has_udp || !names.is_empty());
    let arming = Arming { names, follows: traces.iter().any(Trace::follows_real_traffic), ..arming };
    start_agents::arm(fleet, arming, flags, progress).await?.map_or(Ok(()), Err)?;

    let deadline = Instant::now() + time_left;
    let batches = parts.into_iter().chunks(AT_ONCE).into_iter().map(Iterator::collect).collect_vec();
    for batch in batches {
        let sealed = fleet.recording.sealed.iter().filter_map(|part| part.part.as_ref());
        progress.count(sealed.filter(|part| part.subject.service.is_some()).count(), total);
        let left = deadline.saturating_duration_since(Instant::now());
        // Too little to wait for a silent probe would blame the network for our hurry.
        if left < flags.timeout() / 10 || start_agents::no_agents(&fleet.recording).is_some() {
            return Ok(());
        }
        fleet.record(Entry::Open(batch))?;
        collector::trace(fleet, Some(&api), left, |step| progress.say(step)).await?;
        // Or Services that got no probe would pass for ones that need none.
        if plan::is_exhausted(&fleet.recording) {
            return Ok(());
        }
        fleet.record(Entry::Seal)?;
    }
    for trace in traces {
        if Instant::now() >= deadline {
            return Ok(());
        }
        trace.run(fleet, &api, of_one_trace, progress).await?;
    }
    fleet.finish()
}
