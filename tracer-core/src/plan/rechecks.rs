//! What to look at again before a failure is blamed on it, since the cluster goes on changing during a trace.

use itertools::Itertools as _;

use super::Round;
use crate::{
    diagnose::Conclusions,
    journey::{self, Journey},
    model::{Query, Service, Subject},
    path::Trace,
    protocol::Request,
    recording::{Mode, Recording},
};

const MAX_NODES: usize = 16;

/// It is much quicker than a diagnosis, and a check has thousands of parts.
pub(super) fn has_failure(case: &Recording) -> bool {
    let service = case.setup.as_ref().and_then(|setup| setup.subject.service.as_ref());
    service.is_some_and(Service::lacks_endpoints) || journey::all(case).iter().any(Journey::has_failed)
}

/// The Service rules of the nodes whose proxy would be blamed.
pub fn proxy_rules(recording: &Recording) -> Round {
    let is_wanted = recording.mode() == Mode::Trace && !recording.has_open_parts() && has_failure(recording);
    let Some(trace) = is_wanted.then(|| Trace::of(recording).ok()).flatten() else { return Vec::new() };
    let conclusions = Conclusions::of(&trace);
    let blames = conclusions
        .iter()
        .map(|each| &each.blame)
        .filter(|blame| blame.is_fault() && blame.cause.is_kube_proxys());
    let nodes = blames.flat_map(|blame| blame.node.iter().chain(&blame.involved)).unique();
    let requests = nodes.filter_map(|&node| match recording.hosts.get(node)?.proxy_rules()?.0 {
        Query::ProxyRules(selector) => {
            Some((node.to_owned(), Request::Ask(vec![Query::ProxyRulesAgain(selector.clone())])))
        }
        _ => None,
    });
    requests.take(MAX_NODES).collect()
}

/// The targets that have failed.
pub fn subjects(recording: &Recording) -> Vec<Subject> {
    let parts = recording.open_parts();
    let cases = if parts.is_empty() { vec![recording] } else { parts.iter().collect() };
    let failing = cases.into_iter().filter(|case| has_failure(case));
    failing.filter_map(|case| Some(case.setup.as_ref()?.subject.clone())).collect()
}
