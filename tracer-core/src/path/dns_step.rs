//! The step that resolves a name: its queries, and what became of their packets.

use std::{collections::HashSet, time::Duration};

use itertools::Itertools as _;

use super::{TracePart, reads};
use crate::{
    case::{Case, neighbours::failed_to_resolve},
    dataplane::{NameRule, NodeView},
    dns::{
        exchange::{Exchange, Reply},
        survey::{Resolution, ServerCheck, Survey},
    },
    journey::{Ending, Journey, Outcome},
    model::{Leg, Libc, ProbeId, Rcode, SourceKind, name_in_words},
};

/// A server that was given less may only be slow.
const FAIR_WAIT: Duration = Duration::from_millis(1900);

#[derive(Clone, Copy)]
pub struct DnsStep<'a> {
    pub survey: &'a Survey<'a>,
    pub whole: &'a Case<'a>,
    /// They hold the queries' journeys.
    pub parts: &'a [TracePart<'a>],
}

impl<'a> DnsStep<'a> {
    /// That of the probe that replaces it, if one does.
    pub fn journey(&self, id: ProbeId) -> Option<(&'a Case<'a>, &'a Journey<'a>)> {
        self.parts.iter().find_map(|part| Some((&part.case, part.case.journey_or_successor(id)?)))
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
                let has_no_reply = journey.end().is_plain_request()
                    && journey.drop().is_none()
                    && reads::is_settled(journey);
                journey.outcome == Outcome::Ok || (journey.arrived() && (has_no_reply || is_late))
            })
    }

    /// The server itself has failed this query, as opposed to the way there.
    pub fn is_servers_failure(&self, exchange: &Exchange) -> bool {
        (exchange.reply.is_error() && self.refused_on_the_way(exchange).is_none())
            || self.is_ignored(exchange)
    }

    /// The query's journey, if its error came from a proxy: by a rule, or with no sign that the server would have given it too.
    pub fn refused_on_the_way(&self, exchange: &Exchange) -> Option<(&'a Case<'a>, &'a Journey<'a>)> {
        let is_proxys_own = || !self.rules_against(exchange).is_empty() || !self.is_relayed(exchange);
        self.through_proxy(exchange).filter(|_| exchange.reply.is_error() && is_proxys_own())
    }

    /// The proxy's rules that list the names which this client may look up, if all of them leave this one out.
    pub fn rules_against(&self, exchange: &Exchange) -> Vec<NameRule<'a>> {
        let rules = self.through_proxy(exchange).and_then(|(case, journey)| {
            Some(NodeView::of(case.recording, journey.answered_on_the_way()?.node).name_rules(case, journey))
        });
        let name = &exchange.query.question.name;
        rules.filter(|rules| !rules.iter().any(|rule| rule.allows(name))).unwrap_or_default()
    }

    fn through_proxy(&self, exchange: &Exchange) -> Option<(&'a Case<'a>, &'a Journey<'a>)> {
        self.journey(exchange.probe?).filter(|(_, journey)| journey.answered_on_the_way().is_some())
    }

    /// Whether the server gives that error to a client without a proxy, or has no upstream that would let it do better.
    fn is_relayed(&self, exchange: &Exchange) -> bool {
        let code = exchange.reply.code();
        let is_alike = |other: &Exchange| other.reply.code() == code && self.through_proxy(other).is_none();
        self.survey.checks.iter().filter(|check| check.question == exchange.query.question).any(|check| {
            let is_cut_off =
                !check.upstream.is_empty() && check.upstream.iter().all(|each| each.reply.has_failed());
            check.asked.iter().any(is_alike) || (is_cut_off && code == Some(Rcode::SERVFAIL))
        })
    }

    pub fn failures(&self, check: &'a ServerCheck<'a>) -> Vec<&'a Exchange<'a>> {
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
            && reads::is_settled(journey)
            && journey.destination().ip() == server
            && match journey.ending() {
                Ending::LeftCluster => has_waited && journey.end().is_plain_request(),
                Ending::NoSocket => true,
                _ => failed_to_resolve(case, journey).is_some_and(|(next, _)| next == server),
            }
    }

    /// Says whose upstream a probe's destination is.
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

    /// The queries whose packets need no diagnosis: those that are explained, those that a
    /// server got, and those that were asked ahead of time and turned out not to matter. With their repeats.
    pub fn settled_probes(&self, explained: &HashSet<ProbeId>) -> HashSet<ProbeId> {
        let open: HashSet<ProbeId> = (self.survey.exchanges())
            .filter(|each| !self.is_servers_failure(each) && !self.is_spare(each))
            .filter_map(|each| each.probe)
            .filter(|id| !explained.contains(id))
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
