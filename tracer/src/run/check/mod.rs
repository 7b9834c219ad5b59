//! `check`: every pair of nodes and every Service, some at a time, with one set of agents.

mod scope;

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use futures_util::future::OptionFuture;
use nettrace_core::{
    model::{ControlPlane, Service},
    names::Name,
    plan::{
        Task,
        check::{self, Inventory, Settings},
    },
    recording::{Mode, Recording, StepEntry},
    target::{self, Target},
    words::list,
};

pub use self::scope::Scope;
use super::{
    command_line,
    probe::Runner,
    start_agents::{self, Started},
};
use crate::{
    cluster::Api,
    collector::Fleet,
    files::Recorder,
    flags::Flags,
    progress::Progress,
    resolve::{names, target::Draft},
    signals::until_interrupted,
};

const TIMEOUT: Duration = Duration::from_mins(5);
/// With some twenty probes each, as many as one trace has serial numbers for.
const MAX_SERVICES: usize = 3000;

pub async fn run(scope: &Scope, flags: &Flags, recorder: Option<Recorder>) -> Result<Recording> {
    let trace_timeout = Flags { count: None, max_loss: None, max_rtt: None, ..flags.clone() }.timeout();
    let flags = &Flags { timeout: flags.timeout.or(Some(TIMEOUT)), ..flags.clone() };
    let (mut fleet, progress) = (Fleet::new(recorder, flags.lifetime()), Progress::new(flags));
    let checked =
        until_interrupted(Box::pin(check(&mut fleet, scope, flags, trace_timeout, &progress))).await;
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
    flags: &Flags,
    trace_timeout: Duration,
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
        names::for_check(&hurried, &outside)
    );
    callers.retain(|(name, _)| services.iter().any(|service| Name::of(service) == *name));
    remarks
        .extend((!unread.is_empty()).then(|| format!("Webhooks may have gone untested: {}.", list(unread))));
    let control_plane = if callers.is_empty() {
        ControlPlane::default()
    } else {
        api.control_plane(callers.iter().map(|(_, caller)| caller.clone()).collect()).await
    };
    let Started { mut setup, obstacle, time_left, .. } = started?;
    obstacle.map_or(Ok(()), Err)?;
    let pods = pods.unwrap_or_else(|gap| {
        setup.subject.cluster.note_gap(gap.to_string());
        Vec::new()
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
    let settings = Settings {
        command: &|target| command_line::nettrace(Mode::Trace, target, flags),
        has_named_sources: !flags.from.is_empty(),
        timeout: flags.timeout(),
        trace_timeout,
        is_dry_run: flags.dry_run,
    };
    let (task, entries) = check::cut(&fleet.recording, &setup, inventory, &settings);
    entries.into_iter().try_for_each(|entry| fleet.record(entry))?;
    remarks.into_iter().try_for_each(|remark| fleet.record_step(StepEntry::Unchecked(remark)))?;
    let obstacle =
        Runner { fleet, api: Some(&api), flags, progress }.run(&Task::Check(task), time_left).await?;
    obstacle.map_or(Ok(()), Err)
}
