//! A client whose variables name an HTTP proxy for a URL calls that proxy, and never resolves the URL's host.

use anyhow::Result;
use itertools::Itertools as _;
use nettrace_core::{
    dns::clients::files_of,
    model::{Fact, Goal, HostName, HttpProxy, Protocol, Query, Source, Url},
    recording::{Entry, StepEntry},
    words::list,
};
use tokio::time::Instant;

use super::start_agents::Started;
use crate::{
    collector::{Fleet, SILENT},
    resolve::{ingress::Routes, names},
};

/// Turns the trace to the proxy of the first source that `--from` named, if it has one.
pub async fn adopt(fleet: &mut Fleet, started: &mut Started, url: &Url) -> Result<Option<HttpProxy>> {
    let (setup, deadline) = (&mut started.setup, Instant::now() + started.time_left / 2);
    let query = |source: &Source| Query::HttpProxy {
        of: Some((source.netns, files_of(&setup.subject.cluster, source))),
        url: url.clone(),
    };
    let named = setup
        .sources
        .iter()
        .filter(|source| source.requested)
        .map(|source| (source.clone(), query(source)))
        .collect_vec();
    fleet.ask(named.iter().map(|(source, query)| (source.host.clone(), query.clone())))?;
    fleet.await_answers(deadline, SILENT).await?;

    let mut proxies = Vec::new();
    for (source, query) in named {
        match fleet.recording.fact(&source.host, &query) {
            Some(Fact::HttpProxy(proxy)) => proxies.push((source, proxy.clone())),
            Some(Fact::Unknown(why)) => anyhow::bail!(
                "--from {}: {why}. `nettrace addr HOST:PORT` traces the way to a proxy, or past it",
                source.label()
            ),
            _ => {}
        }
    }
    let Some(proxy) = proxies.iter().find_map(|(_, proxy)| proxy.clone()) else { return Ok(None) };
    let is_same = |own: &HttpProxy| (&own.host, own.port) == (&proxy.host, proxy.port);
    let (same, others): (Vec<_>, Vec<_>) =
        proxies.into_iter().partition(|(_, own)| own.as_ref().is_some_and(is_same));
    if !others.is_empty() {
        let who = list(others.iter().map(|(source, _)| source.label()));
        fleet.record_step(StepEntry::Untested(format!(
            "The sources' proxy variables differ, so {who} was left out. Trace it by itself."
        )))?;
    }

    let name = HostName { name: proxy.host.clone(), record: None };
    started.dns = proxy.host.parse::<std::net::IpAddr>().is_err().then(|| names::for_name(name.clone()));
    if let (Some(api), Some(dns)) = (&started.api, &mut started.dns)
        && let Err(gap) = names::look_up(&api.until(deadline), dns).await
    {
        setup.subject.cluster.note_gap(gap.to_string());
    }
    setup.sources = same.into_iter().map(|(source, _)| source).collect();
    (setup.subject.goal, setup.subject.service) =
        (Goal::Name { name, port: Some((Protocol::Tcp, proxy.port)) }, None);
    started.routes = Routes::default();
    fleet.record(Entry::Setup(Box::new(setup.clone())))?;
    Ok(Some(proxy))
}
