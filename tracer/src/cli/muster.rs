//! Starts the agents for a target, and attaches them. A trace, a check and a watch all begin so.

use anyhow::{Error, Result, anyhow};
use itertools::Itertools as _;
use tokio::time::Instant;

use super::{
    args::Flags,
    hosts,
    output::{LINE_BREAK, Progress},
    reach::Reach,
    sources::{self, Start},
    subject::Draft,
};
use crate::{
    cluster::Api,
    collector::{self, Fleet},
    files::{Exports, Recorder},
    model::{Link, Source, SourceKind, Subject},
    plan, program,
    protocol::{Arming, Request},
    recording::{AgentPods, Entry, Mode, Options, Recording, Setup},
    target::Target,
    words::{count, quote},
};

pub const SLOW_START: &str = "its agent was not ready within --setup-timeout";

pub struct Muster {
    pub setup: Setup,
    pub api: Option<Api>,
    /// Why there are no agents.
    pub obstacle: Option<Error>,
}

/// The outputs are opened first, so that a bad path costs no trace.
pub fn prepare(flags: &Flags) -> Result<(Fleet, Exports)> {
    let recorder = flags.record.as_deref().map(Recorder::open).transpose()?;
    Ok((Fleet::new(recorder), flags.exports(flags.record.as_deref())?))
}

pub async fn gather(
    fleet: &mut Fleet,
    mut draft: Draft,
    (mode, target): (Mode, &Target),
    flags: &Flags,
    progress: &Progress,
) -> Result<Muster> {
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
    let api = draft.api.clone();
    let subject =
        draft.complete(target, &fleet.recording).map_err(|error| obstacle.take().unwrap_or(error))?;
    let sources = if starts.is_empty() && mode == Mode::Trace {
        plan::sources::defaults(&fleet.recording, &subject)
    } else {
        requested
    };
    let setup = setup(subject, sources, agent_pods, (mode, target), flags);
    fleet.record(Entry::Setup(Box::new(setup.clone())))?;
    Ok(Muster { setup, api, obstacle })
}

/// Returns why no agent is left, if none is.
pub async fn arm(
    fleet: &mut Fleet,
    arming: Arming,
    flags: &Flags,
    progress: &Progress,
) -> Result<Option<Error>> {
    progress.say("attaching to the kernel");
    progress.keep_turning();
    fleet.send_to_all(&Request::Arm(arming))?;
    fleet.await_answers(Instant::now() + flags.setup_timeout, SLOW_START).await?;
    Ok(no_agents(&fleet.recording))
}

pub fn no_agents(recording: &Recording) -> Option<Error> {
    let reasons: Option<Vec<String>> = recording
        .hosts
        .iter()
        .map(|(name, host)| Some(format!("{LINE_BREAK}  {name}: {}", host.blind.as_ref()?)))
        .collect();
    reasons.map(|reasons| anyhow!("no agent could be started{}", reasons.concat()))
}

/// The flags that pick the cluster, each after a space.
fn cluster_flags(flags: &Flags) -> String {
    let path = flags.kubeconfig.as_ref().map(|path| path.to_string_lossy().into_owned());
    let given = [("--kubeconfig", &path), ("--context", &flags.context)];
    given.iter().filter_map(|(flag, value)| Some(format!(" {flag} {}", quote(value.as_ref()?)))).join("")
}

/// What to type for this target, with the flags that still apply. Those that reach the nodes are left to the caller.
pub fn command(mode: Mode, target: &Target, flags: &Flags) -> String {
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
    let words = match mode {
        Mode::Trace => target.to_string(),
        Mode::Check => "check".to_owned(),
        Mode::Watch => format!("watch {target}"),
    };
    format!(
        "{} {}{}{}",
        program(),
        words.trim_end(),
        cluster_flags(flags),
        probe_flags.chain(agent_flags).format("")
    )
}

fn setup(
    subject: Subject,
    sources: Vec<Source>,
    agent_pods: AgentPods,
    (mode, target): (Mode, &Target),
    flags: &Flags,
) -> Setup {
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
        command: command(mode, target, flags),
        kubectl: format!("kubectl{}", cluster_flags(flags)),
        via: flags.via.as_ref().map(|via| via.text.clone()),
        agent_pods,
        mode,
    }
}

/// `udp` says whether any probe will be a datagram.
pub fn arming(setup: &Setup, recording: &Recording, flags: &Flags, udp: bool) -> Arming {
    // A broken WireGuard tunnel is tested with datagrams.
    let has_wireguard =
        recording.known_hosts().any(|(_, host)| host.home.links.iter().any(Link::is_wireguard));
    Arming {
        tag: setup.options.tag,
        udp: udp || has_wireguard,
        outside_clients: setup.sources.iter().any(|source| source.kind == SourceKind::Here),
        rule_trace: setup.options.rule_trace,
        debug: flags.debug,
        buffer_kib: flags.buffer_kib(),
        lifetime_seconds: flags.lifetime().as_secs(),
        btf: flags.btf.clone(),
        watch: None,
        payload: flags.payload,
    }
}
