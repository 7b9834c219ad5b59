//! `svc`, `pod`, `node`, `addr`, `dns`, `ingress` and `request`: from the target to the recording.

use anyhow::{Result, anyhow};
use itertools::Itertools as _;
use nettrace_core::{
    explain::Diagnosis,
    model::{DnsSetup, Goal, Protocol, UrlCall},
    plan,
    protocol::{Arming, Kprobes},
    recording::{Mode, Recording, StepEntry},
    target::Call,
    words::quote,
};
use tokio::time::Instant;

use super::{
    api_server, forward_proxy,
    request::RequestOptions,
    start_agents::{self, Started},
    steps::Steps,
};
use crate::{
    LINE_BREAK,
    collector::{self, Fleet},
    files::Recorder,
    flags::Flags,
    progress::Progress,
    resolve::target::Draft,
    signals::until_interrupted,
};

/// It holds 3,400 events, and a probe leaves up to 20 on a node.
const SMALL_BUFFER_KIB: u32 = 1024;
const FEW_PROBES: usize = 160;

/// `request` is `None` for a trace that stops at the handshake. `answer` runs while the agents leave, on a thread
/// of its own: it need not wait for them, and a pager that stays open does not keep them attached.
pub async fn run<T: Send + 'static>(
    call: &Call,
    request: Option<&RequestOptions>,
    flags: &Flags,
    recorder: Option<Recorder>,
    answer: impl FnOnce(Recording) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (mut fleet, progress) = (Fleet::new(recorder, flags.lifetime()), Progress::new(flags));
    let traced = until_interrupted(Box::pin(trace(&mut fleet, call, request, flags, &progress))).await;
    drop(progress);
    let (recording, leaving) = fleet.into_recording();
    let answering = tokio::task::spawn_blocking(|| traced.and_then(|()| answer(recording)));
    leaving.await;
    answering.await?
}

async fn trace(
    fleet: &mut Fleet,
    call: &Call,
    request: Option<&RequestOptions>,
    flags: &Flags,
    progress: &Progress,
) -> Result<()> {
    progress.say("looking up the target");
    let mut draft = Box::pin(Draft::resolve(call, Mode::Trace, flags)).await?;
    draft.words = call.url.as_ref().map(|typed| {
        format!("{} {}", if request.is_some() { "request" } else { "addr" }, quote(&typed.url.to_string()))
    });
    let mut started = start_agents::start(fleet, draft, Mode::Trace, flags, progress).await?;
    if let Some(typed) = &call.url {
        let proxy = if started.obstacle.is_none() {
            forward_proxy::adopt(fleet, &mut started, &typed.url).await?
        } else {
            None
        };
        let expected = request.map(|request| request.expected.clone());
        fleet.record_step(StepEntry::Url(UrlCall { url: typed.url.clone(), expected, proxy }))?;
    }

    let Started { setup, dns, api, routes, mut obstacle, time_left } = started;
    let steps = Steps { setup: &setup, api: api.as_ref(), flags, progress };
    let (dns, is_name) =
        (dns.filter(|_| obstacle.is_none()), matches!(setup.subject.goal, Goal::Name { .. }));
    dns.iter().try_for_each(|dns| steps.ask_for_resolvers(fleet, dns))?;
    let halfway = || Instant::now() + time_left / 2;

    if flags.dry_run {
        if let Some(dns) = dns.filter(|_| is_name) {
            steps.open_dns(fleet, dns, Instant::now() + time_left).await?;
        }
    } else if obstacle.is_none() {
        let dials = api_server::plan(&fleet.recording, &setup)?;
        let names = dns.iter().flat_map(DnsSetup::all_names).map(|each| each.name.clone()).collect();
        let probes = plan::first_probes(&fleet.recording);
        let udp = dns.is_some() || probes.iter().any(|probe| probe.protocol == Protocol::Udp);
        let follows = request.is_some() || !dials.is_empty();
        let mut arming =
            Arming { names, follows, ..start_agents::arming(&setup, &fleet.recording, flags, udp) };
        let is_plain = !(follows || is_name || flags.payload || arming.kprobes == Kprobes::Always);
        if is_plain && flags.buffer.is_none() && probes.len() <= FEW_PROBES {
            arming.buffer_kib = SMALL_BUFFER_KIB;
        }
        obstacle = start_agents::arm(fleet, arming, flags, progress).await?;
        let deadline = Instant::now() + time_left;
        if !is_name {
            collector::watch_pods(fleet, flags.setup_timeout).await?;
            collector::trace(fleet, api.as_ref(), time_left, |step| progress.say(step)).await?;
        }
        if obstacle.is_none() {
            if let Some(dns) = dns {
                steps.open_dns(fleet, dns, halfway()).await?;
                steps.trace(fleet, deadline).await?;
            }
            steps.open_connect(fleet, halfway()).await?;
            steps.open_balancer(fleet, halfway()).await?;
            steps.trace(fleet, deadline).await?;
            steps.open_behind(fleet, &routes, halfway()).await?;
            steps.trace(fleet, deadline).await?;
            if let Some((typed, request)) = call.url.as_ref().zip(request) {
                steps.request(fleet, typed, request).await?;
            }
            steps.dial(fleet, dials).await?;
        }
    } else if let (Goal::Ingress(_), [route]) = (&setup.subject.goal, &routes.matching[..]) {
        fleet.record_step(StepEntry::Routing(route.routing.clone()))?;
    }
    fleet.finish()?;
    obstacle.map_or(Ok(()), |obstacle| unless_the_api_shows_a_fault(&obstacle, &fleet.recording, flags))
}

/// Some faults need neither root nor agents to be seen.
fn unless_the_api_shows_a_fault(
    obstacle: &anyhow::Error,
    recording: &Recording,
    flags: &Flags,
) -> Result<()> {
    let diagnosis = Diagnosis::of(recording)?;
    if !diagnosis.findings.is_empty() && !flags.dry_run {
        return Ok(());
    }
    let notes = diagnosis.notes.iter().filter(|note| note.code == "wrong-node-address");
    Err(anyhow!("{obstacle:#}{}", notes.map(|note| format!("{LINE_BREAK}note: {}", note.summary)).join("")))
}
