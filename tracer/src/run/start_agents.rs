//! Starts the agents for a target, and attaches them. Every command that has a target begins so.

use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use futures_util::future::OptionFuture;
use itertools::Itertools as _;
use nettrace_core::{
    model::{Cluster, DnsSetup, Pod, Query, Source, Subject},
    plan::{self, Hooks, Routes},
    protocol::{Arming, Kprobes, Request},
    recording::{AgentPods, Entry, Mode, Options, Recording, Setup, StepEntry},
    target::{Origin, Target},
    words::{count, printable},
};
use tokio::time::Instant;

use super::command_line;
use crate::{
    LINE_BREAK,
    cluster::Api,
    collector::{self, Fleet, SLOW_START},
    flags::Flags,
    progress::Progress,
    resolve::{
        nodes,
        obstacle::Obstacle,
        sources::{self, Start},
        target::Draft,
        transports::Reach,
    },
};

/// It holds 3,400 events.
const SMALL_BUFFER_KIB: u32 = 1024;

pub struct Started {
    pub setup: Setup,
    /// The names to resolve, if any.
    pub dns: Option<DnsSetup>,
    pub api: Option<Api>,
    pub routes: Routes,
    /// Why there are no agents, unless the API is read in their place.
    pub obstacle: Option<Error>,
    /// What the API has left of `--timeout`.
    pub time_left: Duration,
}

pub async fn start(
    fleet: &mut Fleet,
    mut draft: Draft,
    mode: Mode,
    flags: &Flags,
    progress: &Progress,
) -> Result<Started> {
    let (target, api, started) = (&draft.target.clone(), draft.api.clone(), draft.started);
    let hurried = api.as_ref().map(|api| api.until(started + flags.lookup_time()));
    anyhow::ensure!(
        mode == Mode::Trace || !flags.from.contains(&Origin::ApiServer),
        "--from apiserver goes with one target, as in `svc NAME`"
    );
    let mut by_origin = Vec::new();
    for origin in &flags.from {
        by_origin
            .push(Start::resolve(origin, mode, hurried.as_ref(), &mut draft.subject.cluster, flags).await?);
    }
    let reach = Reach::find(flags, hurried.as_ref(), &mut draft.subject.cluster).await?;
    let cluster = &mut draft.subject.cluster;
    let all_starts = by_origin.iter().map(Vec::len).sum::<usize>();
    let chosen =
        |starts: Vec<Start>| if mode == Mode::App { starts } else { sources::one_on_each_node(starts) };
    let starts = by_origin
        .into_iter()
        .flat_map(|starts| sources::within_reach(chosen(starts), &reach, cluster, flags))
        .collect_vec();
    cluster.pods.extend(starts.iter().filter_map(Start::pod).cloned());
    cluster.add_pods(draft.routes.pods().cloned());
    let related = draft.related_services();
    let (nodes, mut obstacle) =
        nodes::choose_nodes(&draft.subject, (&related, &draft.related_nodes()), &starts, &reach, flags)?
            .map_or_else(|why| (Vec::new(), Some(why)), |nodes| (nodes, None));

    progress.say(format!("starting {}", count(nodes.len(), "agent")));
    let deadline = Instant::now() + flags.setup_timeout;
    reach.start(fleet, &nodes, &draft.subject.cluster)?;
    if flags.via.is_none() {
        progress.keep_turning();
    }
    let limits = (mode != Mode::Watch).then_some(Query::RateLimits);
    fleet.send_to_all(&Request::Ask(draft.questions().into_iter().chain(limits).collect()))?;

    let is_blind = |node: &String| fleet.recording.hosts.get(node).is_some_and(|host| host.blind.is_some());
    let nodes = nodes.into_iter().filter(|node| !is_blind(node)).collect_vec();
    let lookups = async {
        let api = hurried.as_ref().filter(|_| !matches!(target, Target::Node(_)));
        let surroundings = api.map(|api| Box::pin(draft.add_surroundings(api, &nodes)));
        let (_, agent_pods) = tokio::join!(OptionFuture::from(surroundings), reach.agent_pods());
        (agent_pods, flags.timeout().saturating_sub(started.elapsed()).max(flags.timeout() / 2))
    };
    let (greeted, (agent_pods, time_left)) = tokio::join!(fleet.await_answers(deadline, SLOW_START), lookups);
    greeted?;
    if flags.via.is_some() {
        refuse_strangers(fleet, &draft.subject.cluster)?;
    }
    let requested = if obstacle.is_none() { sources::start(fleet, &starts)? } else { Vec::new() };

    if let Some(question) = draft.second_question(&fleet.recording) {
        fleet.send_to_all(&Request::Ask(vec![question]))?;
    }
    // One node that never answered has used up the first deadline, and the others still need theirs.
    let deadline = Instant::now() + flags.setup_timeout;
    fleet.await_answers(deadline, SLOW_START).await?;
    obstacle = obstacle.or_else(|| no_agents(&fleet.recording));
    let (routes, plane) = (std::mem::take(&mut draft.routes), draft.control_plane.take());
    let (mut unchecked, words, is_proxy_url) =
        (std::mem::take(&mut draft.unchecked), draft.words.take(), draft.is_proxy_url);
    let (subject, dns) =
        draft.complete(&fleet.recording).map_err(|error| obstacle.take().unwrap_or(error))?;
    let mut sources = if starts.is_empty() && mode == Mode::Trace {
        plan::sources::of_trace(&fleet.recording, &subject, dns.as_ref(), flags.namespace.as_deref())
    } else {
        requested
    };
    sources.extend(plane.iter().flat_map(|plane| plan::sources::api_servers(&fleet.recording, plane)));
    if mode == Mode::App && sources.len() < all_starts {
        let advice = if reach.goes_beyond_this_node() {
            "--all-nodes takes all"
        } else {
            "--launch or --via reaches the other nodes"
        };
        unchecked.push(format!("Only {} of its {all_starts} pods were observed. {advice}.", sources.len()));
    }
    let mut setup = setup(subject, sources, agent_pods, (mode, target), flags);
    setup.options.is_proxy_url = is_proxy_url;
    // `app` names its client as its target.
    let own_flags =
        &Flags { from: if mode == Mode::App { Vec::new() } else { flags.from.clone() }, ..flags.clone() };
    setup.command = words.map_or(setup.command, |words| command_line::with_flags(&words, own_flags));
    fleet.record(Entry::Setup(Box::new(setup.clone())))?;
    flags.limits().into_iter().try_for_each(|limits| fleet.record(Entry::Limits(limits)))?;
    let clients = starts.iter().filter_map(Start::pod).map(Pod::full_name).collect();
    let known = obstacle.as_ref().and_then(Error::downcast_ref::<Obstacle>).filter(|_| !flags.dry_run);
    let no_agents = known.and_then(|known| known.reading_alone(&setup, clients));
    if let Some(no_agents) = no_agents {
        fleet.record_step(StepEntry::NoAgents(no_agents))?;
        obstacle = None;
    }
    let entries =
        plane.map(StepEntry::ControlPlane).into_iter().chain(unchecked.into_iter().map(StepEntry::Unchecked));
    for entry in entries {
        fleet.record_step(entry)?;
    }
    Ok(Started { setup, dns, api, routes, obstacle, time_left })
}

/// An agent on the wrong machine would lend its evidence to a node that it has not seen.
pub fn refuse_strangers(fleet: &mut Fleet, cluster: &Cluster) -> Result<()> {
    let strangers = fleet
        .recording
        .known_hosts()
        .filter_map(|(name, host)| Some((name.to_owned(), nodes::why_another_machine(cluster, name, host)?)));
    strangers.collect_vec().into_iter().try_for_each(|(name, reason)| fleet.refuse(name, reason))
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
    collector::arm(fleet, arming, flags.setup_timeout).await?;
    Ok(no_agents(&fleet.recording))
}

pub fn no_agents(recording: &Recording) -> Option<Error> {
    let reasons: Option<Vec<String>> = recording
        .hosts
        .iter()
        .map(|(name, host)| Some(format!("{LINE_BREAK}  {name}: {}", printable(host.blind.as_ref()?))))
        .collect();
    reasons.map(|reasons| anyhow!("no agent could be started{}", reasons.concat()))
}

pub fn setup(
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
            is_proxy_url: false,
        },
        command: command_line::nettrace(mode, target, flags),
        kubectl: command_line::kubectl(flags),
        via: flags.via.as_ref().map(ToString::to_string),
        agent_pods,
        mode,
        workload: flags.from.first().filter(|_| mode == Mode::App).map(ToString::to_string),
    }
}

/// The planner's hooks, with what the flags add.
pub fn arming(recording: &Recording, hooks: Hooks, flags: &Flags) -> Arming {
    let options = recording.setup.as_ref().map(|setup| setup.options).unwrap_or_default();
    let needs_little = hooks.has_few_events && !flags.payload && flags.kprobes() != Kprobes::Always;
    Arming {
        tag: options.tag,
        udp: hooks.has_datagrams,
        outside_clients: hooks.has_outside_clients,
        rule_trace: options.rule_trace && flags.verbose,
        debug: flags.debug,
        buffer_kib: flags.buffer.or(needs_little.then_some(SMALL_BUFFER_KIB)).unwrap_or(flags.buffer_kib()),
        btf: flags.btf.clone(),
        payload: flags.payload,
        names: hooks.names,
        follows: hooks.follows_real_traffic,
        kprobes: flags.kprobes(),
        ..Arming::default()
    }
}
