//! `svc`, `pod`, `node` and `addr`: from the target to the answer.

use std::process::ExitCode;

use anyhow::{Result, anyhow};
use itertools::Itertools as _;
use tokio::time::Instant;

use super::{
    args::Flags,
    hosts, offer,
    output::{self, LINE_BREAK, Progress},
    reach::Reach,
    sources::{self, Start},
    subject::Draft,
    target::Target,
    until_interrupted,
};
use crate::{
    collector::{self, Fleet},
    diagnose::Diagnosis,
    model::{Goal, Link, Protocol, Source, SourceKind, Subject},
    plan,
    protocol::{Arming, Request},
    recording::{AgentPods, Entry, Options, Recording, Setup, Writer},
    words::{count, program, quote},
};

pub const SLOW_START: &str = "its agent was not ready within --setup-timeout";

pub async fn run(target: &Target, flags: &Flags) -> Result<ExitCode> {
    let mut fleet = Fleet::new(flags.record.as_deref().map(Writer::open).transpose()?);
    let progress = Progress::new(flags);
    let traced = until_interrupted(Box::pin(trace(&mut fleet, target, flags, &progress))).await;
    drop(progress);
    // Before printing: a pager that is left open must not keep the agents attached.
    let recording = fleet.dismiss().await;
    traced?;
    if flags.dry_run {
        return output::plan(&recording, flags);
    }
    let status = output::answer(&recording, flags)?;
    if until_interrupted(offer::launch(&recording, flags)).await.unwrap_or(false) {
        return Box::pin(run(target, &Flags { launch: true, nodes: Vec::new(), ..flags.clone() })).await;
    }
    Ok(status)
}

async fn trace(fleet: &mut Fleet, target: &Target, flags: &Flags, progress: &Progress) -> Result<()> {
    progress.say("looking up the target");
    let mut draft = Draft::resolve(target, flags).await?;
    let mut starts = Vec::new();
    for origin in &flags.from {
        starts.push(
            Start::resolve(origin, draft.api.as_ref(), &mut draft.subject.cluster, flags.namespace.as_ref())
                .await?,
        );
    }
    let reach = Reach::find(flags, draft.api.as_ref(), &draft.subject.cluster).await?;
    let (nodes, mut obstacle) = hosts::choose_nodes(&draft.subject, &starts, &reach, flags)?
        .map_or_else(|why| (Vec::new(), Some(why)), |nodes| (nodes, None));

    progress.say(format!("starting {}", count(nodes.len(), "agent")));
    let deadline = Instant::now() + flags.setup_timeout;
    reach.start(fleet, &nodes, &draft.subject.cluster)?;
    if flags.via.is_none() {
        progress.keep_turning();
    }
    fleet.send_to_all(&Request::Ask(draft.questions(target)))?;
    let surroundings = async {
        if let Some(api) = draft.api.as_ref().filter(|_| !matches!(target, Target::Node(_))) {
            api.add_surroundings(&mut draft.subject.cluster, draft.subject.service.as_ref(), &nodes).await;
        }
    };
    let (started, (), agent_pods) =
        tokio::join!(fleet.await_answers(deadline, SLOW_START), surroundings, reach.agent_pods());
    started?;
    let requested = if obstacle.is_none() { sources::start(fleet, &starts)? } else { Vec::new() };

    if let Some(question) = draft.second_question(&fleet.recording) {
        fleet.send_to_all(&Request::Ask(vec![question]))?;
    }
    // One node that never answered has used up the first deadline, and the others still need theirs.
    let deadline = Instant::now() + flags.setup_timeout;
    fleet.await_answers(deadline, SLOW_START).await?;
    obstacle = obstacle.or_else(|| no_agents(&fleet.recording));
    let subject =
        draft.complete(target, &fleet.recording).map_err(|error| obstacle.take().unwrap_or(error))?;
    let sources =
        if starts.is_empty() { plan::sources::defaults(&fleet.recording, &subject) } else { requested };
    let setup = setup(subject, sources, agent_pods, target, flags);
    let arming = arming(&setup, &fleet.recording, flags);
    fleet.record(Entry::Setup(Box::new(setup)))?;

    if !flags.dry_run && obstacle.is_none() {
        progress.say("attaching to the kernel");
        progress.keep_turning();
        fleet.send_to_all(&Request::Arm(arming))?;
        fleet.await_answers(deadline, SLOW_START).await?;
        for (host, request) in plan::pods_to_watch(&fleet.recording) {
            fleet.send(&host, request)?;
        }
        fleet.await_answers(deadline, SLOW_START).await?;
        obstacle = no_agents(&fleet.recording);
        collector::trace(fleet, flags.timeout, |step| progress.say(step)).await?;
    }
    fleet.record(Entry::Finished)?;
    obstacle.map_or(Ok(()), |obstacle| unless_the_api_shows_a_fault(&obstacle, &fleet.recording, flags))
}

fn no_agents(recording: &Recording) -> Option<anyhow::Error> {
    let reasons: Option<Vec<String>> = recording
        .hosts
        .iter()
        .map(|(name, host)| Some(format!("{LINE_BREAK}  {name}: {}", host.blind.as_ref()?)))
        .collect();
    reasons.map(|reasons| anyhow!("no agent could be started{}", reasons.concat()))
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

fn setup(
    subject: Subject,
    sources: Vec<Source>,
    agent_pods: AgentPods,
    target: &Target,
    flags: &Flags,
) -> Setup {
    let path = flags.kubeconfig.as_ref().map(|path| path.to_string_lossy().into_owned());
    let cluster_flags = [("--kubeconfig", &path), ("--context", &flags.context)];
    let cluster_flags = cluster_flags
        .iter()
        .filter_map(|(flag, value)| Some(format!(" {flag} {}", quote(value.as_ref()?))))
        .join("");
    let probe_flags = flags
        .from
        .iter()
        .map(|origin| format!(" --from {}", quote(&origin.to_string())))
        .chain(flags.udp.then(|| " --udp".to_owned()));
    let image = Some(&flags.image).filter(|image| *image != collector::spec::STOCK_IMAGE).cloned();
    let binaries =
        flags.agent_binary.iter().map(|path| ("--agent-binary", Some(path.to_string_lossy().into_owned())));
    let agent_flags = [
        ("--image", image),
        ("--agent-namespace", flags.agent_namespace.clone()),
        ("--btf", flags.btf.clone()),
    ]
    .into_iter()
    .chain(binaries);
    let agent_flags = agent_flags.filter_map(|(flag, value)| Some(format!(" {flag} {}", quote(&value?))));
    let names_port =
        matches!(target, Target::Service(_, Some(_)) | Target::Pod(_, Some(_)) | Target::Address { .. });
    Setup {
        subject,
        sources,
        options: Options {
            tag: fastrand::u16(1..u16::MAX),
            connect: flags.connect,
            udp: flags.udp || names_port,
            rule_trace: !flags.no_rule_trace,
            full_size: !flags.no_full_size,
        },
        command: format!(
            "{} {target}{cluster_flags}{}",
            program(),
            probe_flags.chain(agent_flags).format("")
        ),
        kubectl: format!("kubectl{cluster_flags}"),
        via: flags.via.as_ref().map(|via| via.text.clone()),
        agent_pods,
    }
}

fn arming(setup: &Setup, recording: &Recording, flags: &Flags) -> Arming {
    let subject = &setup.subject;
    let ports = match &subject.goal {
        Goal::Pod { ports, .. } => ports.iter().map(|port| (port.protocol, port.port)).collect_vec(),
        Goal::Address { to, protocol } => vec![(*protocol, to.port())],
        _ => subject
            .service
            .iter()
            .flat_map(|service| &service.ports)
            .map(|port| (port.protocol, port.port))
            .collect(),
    };
    // A broken WireGuard tunnel is tested with datagrams.
    let has_wireguard =
        recording.known_hosts().any(|(_, host)| host.home.links.iter().any(Link::is_wireguard));
    Arming {
        tag: setup.options.tag,
        udp: has_wireguard
            || ports.into_iter().any(|(protocol, port)| {
                protocol == Protocol::Udp && plan::probes::style(setup, protocol, port).is_some()
            }),
        outside_clients: setup.sources.iter().any(|source| source.kind == SourceKind::Here),
        rule_trace: setup.options.rule_trace,
        debug: flags.debug,
        buffer_kib: flags.buffer,
        lifetime_seconds: flags.lifetime().as_secs(),
        btf: flags.btf.clone(),
    }
}
