//! `history` and `policy`: they read what the nodes have kept, and what the API has to add.

use std::{
    collections::{BTreeMap, HashSet},
    net::IpAddr,
    time::Duration,
};

use anyhow::{Context as _, Result, anyhow};
use itertools::Itertools as _;
use nettrace_core::{
    history::{Timeline, parties::PodName, reading::LEAD_MS},
    model::{Focus, HistoryQuestion, HistoryRequest, Period, Query, Service, Wanted},
    policy,
    protocol::Request,
    recording::{Entry, Recording},
    target::PastTarget,
    words::quote,
};
use serde_json::Value;
use tokio::time::Instant;

use super::{
    observe, start_agents,
    survey::{self, Survey},
};
use crate::{
    cluster::Api,
    collector::{Fleet, SLOW_START},
    files::Recorder,
    flags::Flags,
    progress::Progress,
    signals::until_interrupted,
};

/// Which time to read, and from where.
pub struct Past<'a> {
    pub window: Period,
    pub directory: Option<&'a str>,
}

pub async fn timeline(
    target: &PastTarget,
    past: &Past<'_>,
    flags: &Flags,
    recorder: Option<Recorder>,
) -> Result<Recording> {
    let mut fleet = Fleet::new(recorder, flags.lifetime());
    let read = until_interrupted(Box::pin(async {
        let (survey, _) = read_nodes(&mut fleet, past, Wanted::Failures, flags).await?;
        let api = survey
            .api
            .as_ref()
            .map(|api| api.until(Instant::now() + flags.lookup_time()))
            .ok_or_else(|| survey.cluster.describe_gaps());
        let mut question = question(past, focus(target, api.as_ref()).await?, flags);
        match &api {
            Ok(api) => add_from_api(&mut question, &fleet.recording, api).await?,
            Err(why) => question.unread.push(why.clone()),
        }
        fleet.record(Entry::Question(Box::new(question)))?;
        fleet.finish()
    }))
    .await;
    let recording = fleet.dismiss().await;
    read.map(|()| recording)
}

/// `documents` are those of the file. Nodes that have no monitor are observed for `duration`.
pub async fn preview(
    documents: &[Value],
    past: &Past<'_>,
    duration: Duration,
    flags: &Flags,
    recorder: Option<Recorder>,
) -> Result<Recording> {
    // Launched pods must last as long as the observation.
    let flags = &Flags { timeout: Some(flags.timeout() + duration), ..flags.clone() };
    let mut fleet = Fleet::new(recorder, flags.lifetime());
    let read = Box::pin(async {
        let (survey, request) =
            until_interrupted(Box::pin(read_nodes(&mut fleet, past, Wanted::Traffic, flags))).await?;
        let api = survey.api.with_context(|| {
            format!("only the API knows the pods' labels, and {}", survey.cluster.describe_gaps())
        })?;
        let mut proposal = policy::file::read(documents, api.default_namespace())?;
        proposal.cluster = survey.cluster;
        until_interrupted(Box::pin(api.until(Instant::now() + flags.setup_timeout).complete(&mut proposal)))
            .await?;
        let recording = &fleet.recording;
        let has_record = |node: &String| {
            recording.histories().any(|(own, history)| own == node && !history.covered.is_empty())
        };
        let unmonitored = recording
            .hosts
            .keys()
            .filter(|node| recording.is_live(node) && !has_record(node))
            .cloned()
            .collect_vec();
        if !unmonitored.is_empty() {
            let progress = Progress::new(flags);
            progress.say(format!(
                "observing for {}, where no monitor has a record",
                humantime::format_duration(duration)
            ));
            progress.keep_turning();
            observe::traffic::run(&mut fleet, unmonitored, &request, duration, flags).await?;
        }
        let question =
            HistoryQuestion { proposal: Some(proposal), ..question(past, Focus::Everything, flags) };
        fleet.record(Entry::Question(Box::new(question)))?;
        fleet.finish()
    })
    .await;
    let recording = fleet.dismiss().await;
    read.map(|()| recording)
}

async fn read_nodes(
    fleet: &mut Fleet,
    past: &Past<'_>,
    wanted: Wanted,
    flags: &Flags,
) -> Result<(Survey, HistoryRequest)> {
    let progress = Progress::new(flags);
    progress.say("reading the nodes' records");
    let survey = survey::start(fleet, flags).await?;
    fleet.await_answers(Instant::now() + flags.setup_timeout, SLOW_START).await?;
    if flags.via.is_some() {
        start_agents::refuse_strangers(fleet, &survey.cluster)?;
    }
    start_agents::no_agents(&fleet.recording).map_or(Ok(()), Err)?;
    // Each agent holds this time against its own clock, so it is sent only once they all listen.
    let request = HistoryRequest {
        directory: past.directory.map(str::to_owned),
        now_ms: fleet.now_ms(),
        since_ms: past.window.first_ms,
        until_ms: past.window.last_ms,
        wanted,
    };
    fleet.send_to_all(&Request::Ask(vec![Query::History(request.clone())]))?;
    fleet.await_answers(Instant::now() + flags.setup_timeout, SLOW_START).await?;
    for node in survey.cluster.nodes.iter().filter(|_| flags.nodes.is_empty()) {
        if !fleet.recording.hosts.contains_key(&node.name) {
            fleet.record(Entry::Blind {
                host: node.name.clone(),
                reason: "only --launch or --via reaches other nodes".to_owned(),
            })?;
        }
    }
    Ok((survey, request))
}

fn question(past: &Past, focus: Focus, flags: &Flags) -> HistoryQuestion {
    let via = flags.via.as_ref().map(|via| format!(" --via {}", quote(&via.to_string())));
    HistoryQuestion {
        window: past.window,
        focus,
        services: BTreeMap::new(),
        cluster_changes: Vec::new(),
        unread: Vec::new(),
        reach: via.or_else(|| flags.launch.then(|| " --launch".to_owned())).unwrap_or_default(),
        proposal: None,
    }
}

async fn focus(target: &PastTarget, api: Result<&Api, &String>) -> Result<Focus> {
    match target {
        PastTarget::Known(focus) => Ok(focus.clone()),
        PastTarget::Service(name) => {
            let hint = "`nettrace history ADDRESS` and `nettrace history deploy/NAME` need no API";
            let api =
                api.map_err(|why| anyhow!("only the API knows a Service's addresses, and {why}. {hint}"))?;
            Ok(of_service(&api.service(name).await?))
        }
    }
}

fn of_service(service: &Service) -> Focus {
    let pods = service.endpoints().filter_map(|endpoint| endpoint.pod.as_deref());
    let workloads = pods.map(|name| PodName { namespace: &service.namespace, name }.workload().to_owned());
    let endpoints = service.endpoints().map(|endpoint| endpoint.address.ip());
    Focus::Service {
        namespace: service.namespace.clone(),
        name: service.name.clone(),
        addresses: service
            .cluster_ips
            .iter()
            .chain(service.outer_ips())
            .copied()
            .chain(endpoints)
            .unique()
            .collect(),
        workloads: workloads.unique().collect(),
    }
}

/// Only what bears on a failure is kept, since a recording may be handed on.
async fn add_from_api(question: &mut HistoryQuestion, recording: &Recording, api: &Api) -> Result<()> {
    let failures = recording.histories().flat_map(|(_, history)| &history.failures);
    let called: HashSet<IpAddr> = failures.filter_map(|count| Some(count.ends.server?.ip())).collect();
    if called.is_empty() {
        return Ok(());
    }
    let with_lead = Period { first_ms: question.window.first_ms.saturating_sub(LEAD_MS), ..question.window };
    let past = api.past(with_lead).await;
    question.services = past.services.into_iter().filter(|(address, _)| called.contains(address)).collect();
    question.unread = past.unread;
    let mut asked = recording.clone();
    asked.question = Some(question.clone().into());
    let timeline = Timeline::of(&asked)?;
    question.cluster_changes =
        past.changes.into_iter().filter(|change| timeline.is_related(change)).collect();
    Ok(())
}
