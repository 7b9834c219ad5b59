//! What the rules about names may look at, and how their conclusions meet those about packets.

use std::{collections::HashSet, time::Duration};

use itertools::Itertools as _;

use super::{
    Case, Note, causes,
    hypothesis::{Explanation, Hypothesis},
    is_settled,
    roots::{self, Mechanism},
};
use crate::{
    case::neighbours::failed_to_resolve,
    dns::{
        exchange::{Exchange, Reply},
        survey::{Resolution, ServerCheck, Survey},
    },
    journey::{Ending, Journey, Outcome},
    model::{Leg, Libc, ProbeId, SourceKind, name_in_words},
};

/// A server that was given less may only be slow.
const FAIR_WAIT: Duration = Duration::from_millis(1900);

pub struct DnsStep<'s, 'a> {
    pub survey: &'s Survey<'a>,
    pub whole: &'s Case<'a>,
    /// Those of the parts, which hold the queries' journeys.
    pub cases: &'s [Case<'a>],
}

/// What a rule makes of some queries.
pub struct Conclusion {
    pub probes: Vec<ProbeId>,
    pub kind: ConclusionKind,
}

pub enum ConclusionKind {
    Fault(Box<Hypothesis>),
    Unclear(Note),
    NoFault(Note),
}

impl Conclusion {
    pub fn new<'e, 'a: 'e>(
        kind: ConclusionKind,
        exchanges: impl IntoIterator<Item = &'e Exchange<'a>>,
    ) -> Self {
        Self { probes: exchanges.into_iter().filter_map(|each| each.probe).unique().collect(), kind }
    }
}

impl From<Hypothesis> for ConclusionKind {
    fn from(hypothesis: Hypothesis) -> Self {
        Self::Fault(Box::new(hypothesis))
    }
}

impl<'s, 'a> DnsStep<'s, 'a> {
    /// That of the probe that replaces it, if one does.
    pub fn journey(&self, id: ProbeId) -> Option<(&'s Case<'a>, &'s Journey<'a>)> {
        self.cases.iter().find_map(|case| Some((case, case.journey_or_successor(id)?)))
    }

    pub fn describe_end(&self, exchange: &Exchange) -> Option<String> {
        self.journey(exchange.probe?).map(|(case, journey)| case.describe_end(journey))
    }

    /// The query got to the server, which kept silent for as long as it was waited for.
    pub fn is_ignored(&self, exchange: &Exchange) -> bool {
        matches!(exchange.reply, Reply::None(waited) if waited >= FAIR_WAIT)
            && exchange.probe.and_then(|id| self.journey(id)).is_some_and(|(_, journey)| {
                let (last, reply) = (journey.last_of_request(), journey.leg(Leg::Reply).next());
                let is_late = reply.is_some_and(|reply| {
                    reply.is_beside(last)
                        && Duration::from_nanos(reply.at_ns.saturating_sub(last.at_ns)) >= FAIR_WAIT
                });
                let has_no_reply =
                    journey.end().is_plain_request() && journey.drop().is_none() && is_settled(journey);
                journey.outcome == Outcome::Ok || (journey.arrived() && (has_no_reply || is_late))
            })
    }

    /// The server itself has failed this query, as opposed to the way there.
    pub fn is_servers_failure(&self, exchange: &Exchange) -> bool {
        exchange.reply.is_error() || self.is_ignored(exchange)
    }

    pub fn failures<'c>(&self, check: &'c ServerCheck<'a>) -> Vec<&'c Exchange<'a>> {
        check.asked.iter().filter(|each| self.is_servers_failure(each)).collect()
    }

    /// It fails even a name that it knows by itself.
    pub fn fails_control(&self, check: &ServerCheck) -> bool {
        check.control.as_ref().is_some_and(|control| self.is_servers_failure(control))
    }

    /// No node stopped the query: it left for the server, or nothing is at the server's address.
    pub fn finds_no_server(&self, exchange: &Exchange) -> bool {
        let Some((case, journey)) = exchange.probe.and_then(|id| self.journey(id)) else { return false };
        let server = exchange.query.server.ip();
        let has_waited = !matches!(exchange.reply, Reply::None(waited) if waited < FAIR_WAIT);
        exchange.reply.is_missing()
            && is_settled(journey)
            && journey.destination().ip() == server
            && match journey.ending() {
                Ending::LeftCluster => has_waited && journey.end().is_plain_request(),
                Ending::NoSocket => true,
                _ => failed_to_resolve(case, journey).is_some_and(|(next, _)| next == server),
            }
    }

    /// Says whose upstream a probe's destination is. The rules about packets do not know.
    pub fn describe_upstream(&self, id: ProbeId) -> Option<String> {
        let (_, journey) = self.journey(id)?;
        self.survey.checks.iter().find_map(|check| {
            let is_it = |each: &&Exchange| {
                (&each.query.source, each.query.server) == (&journey.probe.source, journey.probe.to)
            };
            let address = check.upstream.iter().find(is_it)?.query.server;
            let name = name_in_words(&check.question.name);
            Some(format!("{address} is the upstream that the DNS server asks for {name}"))
        })
    }

    /// Whether a client like this one gets the name. What a node gets says nothing for pods.
    pub fn resolves_elsewhere(&self, resolution: &Resolution) -> bool {
        let is_pods = |each: &Resolution| each.client.source.kind == SourceKind::Pod;
        let mut others = self.survey.resolutions.iter().filter(|other| other.name == resolution.name);
        others.any(|other| other.lookup.is_resolved() && (is_pods(other) || !is_pods(resolution)))
    }

    /// The rules' conclusions, roots first. One falls away if all its queries have a cause that it is not the root of.
    pub fn conclusions(&self) -> Vec<Conclusion> {
        let (mut claimed, mut conclusions) = (HashSet::<ProbeId>::new(), Vec::new());
        for (mechanism, found) in causes::of_names(self) {
            let earlier = claimed.clone();
            for mut conclusion in found {
                let is_fault = matches!(conclusion.kind, ConclusionKind::Fault(_));
                let had_probes = !conclusion.probes.is_empty();
                conclusion
                    .probes
                    .retain(|&id| !earlier.contains(&id) && (!is_fault || self.may_claim(mechanism, id)));
                if !(had_probes && conclusion.probes.is_empty()) {
                    claimed.extend(&conclusion.probes);
                    conclusions.push(conclusion);
                }
            }
        }
        conclusions
    }

    fn may_claim(&self, mechanism: Mechanism, id: ProbeId) -> bool {
        let failed = self.journey(id).filter(|(_, journey)| journey.has_failed() && is_settled(journey));
        match failed.and_then(|(case, journey)| causes::explain(case, journey)) {
            Some(Explanation::Fault(hypothesis)) => {
                roots::is_root_of(mechanism, Mechanism::Of(hypothesis.cause))
            }
            Some(Explanation::ByDesign(reason)) => roots::is_root_of(mechanism, Mechanism::Of(reason.cause)),
            Some(Explanation::Undecided) | None => true,
        }
    }

    /// The queries that the rules about packets are to leave alone: those that are explained, those that a
    /// server got, and those that were asked ahead of time and turned out not to matter. With their repeats.
    pub fn settled_probes(&self, conclusions: &[Conclusion]) -> HashSet<ProbeId> {
        let open: HashSet<ProbeId> = (self.survey.exchanges())
            .filter(|each| !self.is_servers_failure(each) && !self.is_spare(each))
            .filter_map(|each| each.probe)
            .filter(|id| !conclusions.iter().any(|each| each.probes.contains(id)))
            .collect();
        let recording = self.whole.recording;
        let mut settled: HashSet<ProbeId> =
            recording.dns.questions.keys().copied().filter(|id| !open.contains(id)).collect();
        // A repeat can have repeats of its own, which come later.
        let repeats =
            recording.probes_sent().filter_map(|each| Some((each.id, each.replaces.or(each.confirms)?)));
        for (id, earlier) in repeats.sorted() {
            if settled.contains(&earlier) {
                settled.insert(id);
            }
        }
        settled
    }

    /// A query whose failure costs no client anything: one for comparison, or to a nameserver that musl did not wait for.
    fn is_spare(&self, exchange: &Exchange) -> bool {
        let checks = || self.survey.checks.iter();
        let is_needed = |resolution: &Resolution| {
            let is_waited_for =
                resolution.client.resolver.libc == Libc::Glibc || !resolution.lookup.is_resolved();
            is_waited_for
                && !resolution.is_unknown
                && resolution.lookup.exchanges().any(|each| each == exchange)
        };
        !self.survey.resolutions.iter().any(is_needed)
            && !checks().any(|check| check.asked.contains(exchange) || check.upstream.contains(exchange))
    }
}
