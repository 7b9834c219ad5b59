//! A client whose variables name an HTTP proxy for a URL calls that proxy, and never resolves the URL's host.

use std::net::IpAddr;

use itertools::Itertools as _;

use super::{Planned, Planner};
use crate::{
    dns::clients::files_of,
    model::{DnsSetup, Fact, Goal, HostName, HttpProxy, Protocol, Query, Source, UrlCall},
    plan::Action,
    recording::{Entry, Inquiry, StepEntry},
    words::list,
};

impl Planner<'_> {
    /// Records the URL, and turns the trace to the proxy of the first source that `--from` named, if that has one.
    pub(super) fn turn_to_forward_proxy(&self) -> Planned {
        let Some(typed) = &self.task.url else { return Ok(Vec::new()) };
        let query = |source: &Source| Query::HttpProxy {
            of: Some((source.netns, files_of(&self.setup.subject.cluster, source))),
            url: typed.url.clone(),
        };
        let named = self.setup.sources.iter().filter(|source| source.requested);
        self.require_facts(named.clone().map(|source| (source.host.clone(), query(source))))?;

        let mut proxies = Vec::new();
        for source in named {
            match self.recording.fact(&source.host, &query(source)) {
                Some(Fact::HttpProxy(proxy)) => proxies.push((source, proxy.as_ref())),
                Some(Fact::Unknown(why)) => {
                    return Ok(vec![Action::Refuse(format!(
                        "--from {}: {why}. `nettrace addr HOST:PORT` traces the way to a proxy, or past it",
                        source.label()
                    ))]);
                }
                _ => {}
            }
        }
        let proxy = proxies.iter().find_map(|&(_, proxy)| proxy);
        let mut actions = proxy.map_or(Ok(Vec::new()), |proxy| self.call_instead(proxy, &proxies))?;
        let expected = self.task.request.as_ref().map(|request| request.expected.clone());
        actions.push(Action::note(StepEntry::Url(UrlCall {
            url: typed.url.clone(),
            expected,
            proxy: proxy.cloned(),
        })));
        Ok(actions)
    }

    /// Makes the proxy the target, for those of the sources that use it.
    fn call_instead(&self, proxy: &HttpProxy, sources: &[(&Source, Option<&HttpProxy>)]) -> Planned {
        let (users, others): (Vec<_>, Vec<_>) = sources
            .iter()
            .partition(|(_, own)| own.is_some_and(|own| (&own.host, own.port) == (&proxy.host, proxy.port)));
        let mut setup = self.setup.clone();
        if let Some(name) = name_of(proxy)
            && setup.subject.cluster.context.is_some()
            && let Some(failure) = &self.found(Inquiry::DnsServices(name))?.failure
        {
            setup.subject.cluster.note_gap(failure.clone());
        }
        let name = HostName { name: proxy.host.clone(), record: None };
        setup.subject.goal = Goal::Name { name, port: Some((Protocol::Tcp, proxy.port)) };
        setup.subject.service = None;
        setup.sources = users.into_iter().map(|&(source, _)| source.clone()).collect_vec();

        let left_out = (!others.is_empty()).then(|| {
            let who = list(others.iter().map(|(source, _)| source.label()));
            StepEntry::Untested(format!(
                "The sources' proxy variables differ, so {who} was left out. Trace it by itself."
            ))
        });
        Ok(left_out
            .map(Action::note)
            .into_iter()
            .chain([Action::Record(Entry::Setup(Box::new(setup)))])
            .collect())
    }

    pub(super) fn forward_proxy(&self) -> Option<&HttpProxy> {
        self.recording.steps.call.as_ref()?.proxy.as_ref()
    }

    /// The task's, or in their place the forward proxy's.
    pub(super) fn names_to_resolve(&self) -> Planned<Option<DnsSetup>> {
        let Some(proxy) = self.forward_proxy() else { return Ok(self.task.dns.clone()) };
        let Some(name) = name_of(proxy) else { return Ok(None) };
        let found = self.found(Inquiry::DnsServices(name.clone()))?;
        Ok(Some(DnsSetup {
            names: vec![name],
            has_cluster_dns: !found.services.is_empty(),
            services: found.services.clone(),
            namesakes: found.namesakes.clone(),
            ..DnsSetup::default()
        }))
    }
}

/// `None` if it is given by its address.
fn name_of(proxy: &HttpProxy) -> Option<HostName> {
    proxy.host.parse::<IpAddr>().is_err().then(|| HostName { name: proxy.host.clone(), record: None })
}
