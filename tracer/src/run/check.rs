//! `check`: every Service, some at a time, with one set of agents.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use itertools::Itertools as _;
use nettrace_core::{
    model::{Protocol, Query, Service, ServiceSelector},
    names::Name,
    plan::{self, services::ServiceBatcher},
    protocol::Request,
    recording::{Entry, Mode, Part, Recording},
    target::{self, Target},
    words::list,
};
use tokio::time::Instant;

use super::{
    command_line,
    start_agents::{self, Started},
};
use crate::{
    collector::{self, Fleet},
    files::Recorder,
    flags::Flags,
    progress::Progress,
    resolve::target::Draft,
    signals::until_interrupted,
};

const TIMEOUT: Duration = Duration::from_mins(5);
/// With some twenty probes each, as many as one trace has serial numbers for.
const MAX_SERVICES: usize = 3000;
/// With a few probes each from every node, about as many as an agent sends in one round.
const AT_ONCE: usize = 64;

pub async fn run(flags: &Flags, recorder: Option<Recorder>) -> Result<Recording> {
    let flags = &Flags { timeout: flags.timeout.or(Some(TIMEOUT)), ..flags.clone() };
    let (mut fleet, progress) = (Fleet::new(recorder, flags.lifetime()), Progress::new(flags));
    let checked = until_interrupted(Box::pin(check(&mut fleet, flags, &progress))).await;
    drop(progress);
    let recording = fleet.dismiss().await;
    checked.map(|()| recording)
}

async fn check(fleet: &mut Fleet, flags: &Flags, progress: &Progress) -> Result<()> {
    progress.say("listing the Services");
    let namespace = flags.namespace.as_deref().map(target::namespace).transpose()?;
    let draft = Box::pin(Draft::resolve(&Target::Everything.into(), Mode::Check, flags)).await?;
    let api = draft.api.clone().with_context(|| {
        format!(
            "check needs the API's list of Services, and {}. `nettrace svc NAME` needs no API",
            list(&draft.subject.cluster.gaps)
        )
    })?;
    let hurried = api.until(draft.started + flags.lookup_time());
    let services = hurried.services(namespace.as_deref()).await?;
    let place =
        namespace.as_ref().map_or(format!("context {}", api.context), |name| format!("namespace {name}"));
    ensure!(!services.is_empty(), "{place} has no Services");
    ensure!(
        services.len() <= MAX_SERVICES,
        "{place} has {} Services, and the limit is {MAX_SERVICES}: narrow it with -n",
        services.len()
    );

    let gathering = start_agents::start(fleet, draft, Mode::Check, flags, progress);
    let (started, pods) = tokio::join!(gathering, hurried.pods(namespace.as_deref()));
    let Started { mut setup, obstacle, time_left, .. } = started?;
    obstacle.map_or(Ok(()), Err)?;
    let pods = pods.unwrap_or_else(|gap| {
        setup.subject.cluster.note_gap(gap.to_string());
        Vec::new()
    });
    let identities = services.iter().map(Service::identity).collect();
    let has_udp = services.iter().flat_map(|service| &service.ports).any(|port| {
        port.protocol == Protocol::Udp && plan::probes::style(&setup, port.protocol, port.port).is_some()
    });
    let mut batcher = ServiceBatcher::new(&fleet.recording, &setup, &pods);
    let parts = (0..).zip(services).map(|(index, mut service)| {
        let name = Name::of(&service);
        // An alias has no endpoints of its own to lack.
        service.ports.retain(|_| service.kind != "ExternalName");
        batcher.part(index, service, command_line::nettrace(Mode::Trace, &Target::Service(name, None), flags))
    });
    let parts: Vec<Part> = parts.collect();
    if flags.dry_run {
        return fleet.record(Entry::Open(parts));
    }

    fleet.send_to_all(&Request::Ask(vec![Query::ProxyRules(ServiceSelector::Many(identities))]))?;
    start_agents::arm(fleet, start_agents::arming(&setup, &fleet.recording, flags, has_udp), flags, progress)
        .await?
        .map_or(Ok(()), Err)?;
    let (total, deadline) = (parts.len(), Instant::now() + time_left);
    let batches = parts.into_iter().chunks(AT_ONCE).into_iter().map(Iterator::collect).collect_vec();
    for batch in batches {
        progress.count(fleet.recording.sealed.len(), total);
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
    fleet.finish()
}
