//! Holds a lookup against what each party should make of it: the client's resolver, the server, and its upstream.

pub mod on_the_way;
pub mod resolver;
pub mod server;
pub mod unknown_name;
pub mod upstream;

use std::collections::HashSet;

use itertools::Itertools as _;

use self::{
    resolver::Mistake,
    server::{Proof, ServerFault},
    unknown_name::Unknown,
    upstream::Upstream,
};
use super::{Blame, Cause, Conclusion, Mechanism, Standing, translate};
use crate::{
    dns::{
        exchange::Exchange,
        survey::{Resolution, ServerCheck, Survey},
    },
    model::ProbeId,
    path::DnsStep,
};

pub enum LookupFault<'a> {
    /// The client's own settings lead it astray: with the usual ones, the same client gets its answer.
    Resolver(&'a Resolution<'a>, Mistake<'a>),
    /// A proxy on the client's node answers with an error in the server's name.
    OnTheWay(&'a Resolution<'a>, on_the_way::Refusal<'a>),
    /// A server gets the query and fails it, through no fault of its upstream.
    Server(&'a ServerCheck<'a>, ServerFault<'a>),
    /// DNS works, and has no record under any name that the client tries.
    UnknownName(&'a Resolution<'a>, Unknown<'a>),
    /// A server cannot get an answer from its upstream, though no node stops this query.
    Upstream(&'a ServerCheck<'a>, &'a Exchange<'a>, Upstream<'a>),
    /// A server picks among upstreams at random, and only some of them know the name.
    UpstreamsDiffer { check: &'a ServerCheck<'a>, knowing: &'a Exchange<'a>, denying: &'a Exchange<'a> },
}

/// In the order in which a query meets them. A fault falls away if all its queries have an earlier cause.
pub fn conclude(step: DnsStep<'_>) -> Vec<Conclusion<'_>> {
    let Survey { resolutions, checks, .. } = step.survey;
    let of_resolvers = resolutions
        .iter()
        .filter_map(|each| Some(LookupFault::Resolver(each, resolver::check(&step, each)?)));
    let of_proxies = resolutions
        .iter()
        .filter_map(|each| Some(LookupFault::OnTheWay(each, on_the_way::check(&step, each)?)));
    let of_servers =
        checks.iter().filter_map(|each| Some(LookupFault::Server(each, server::check(&step, each)?)));
    let of_names = resolutions
        .iter()
        .filter_map(|each| Some(LookupFault::UnknownName(each, unknown_name::check(&step, each)?)));
    let of_upstreams = checks.iter().flat_map(|each| upstream::check(&step, each));
    let disputed = checks.iter().filter_map(|check| {
        upstream::dispute(check).map(|(knowing, denying)| LookupFault::UpstreamsDiffer {
            check,
            knowing,
            denying,
        })
    });
    let by_party = [
        of_proxies.collect_vec(),
        of_resolvers.collect(),
        of_servers.collect(),
        of_names.collect(),
        of_upstreams.collect(),
        disputed.collect(),
    ];

    let mut conclusions: Vec<Conclusion> = Vec::new();
    for faults in by_party {
        let claimed: HashSet<ProbeId> = conclusions.iter().flat_map(|each| &each.probes).copied().collect();
        for fault in faults {
            let is_fault = fault.blame(&step).is_fault();
            let queries =
                fault.queries(&step).into_iter().filter_map(|each| each.probe).unique().collect_vec();
            let own = queries
                .iter()
                .copied()
                .filter(|id| !claimed.contains(id) && (!is_fault || fault.precedes_packet(&step, *id)));
            let own = own.chain(fault.misled_calls().iter().copied()).collect_vec();
            if queries.is_empty() || !own.is_empty() {
                conclusions.push(Conclusion::new(step.whole, Mechanism::Lookup(step, fault), own));
            }
        }
    }
    conclusions
}

impl<'a> LookupFault<'a> {
    /// Those that it explains, the one whose path is shown first.
    fn queries(&self, step: &DnsStep<'a>) -> Vec<&'a Exchange<'a>> {
        match *self {
            Self::Resolver(resolution, ref mistake) => mistake.queries(step, resolution),
            Self::Server(check, _) => {
                let failed =
                    check.asked.iter().filter(|each| !each.reply.is_missing() || step.is_ignored(each));
                failed.chain(check.upstream.iter().filter(|each| each.reply.is_error())).collect()
            }
            Self::OnTheWay(resolution, _) | Self::UnknownName(resolution, _) => {
                resolution.lookup.exchanges().collect()
            }
            Self::Upstream(check, exchange, _) => {
                let passed_on = step.failures(check).into_iter().filter(|_| exchange.reply.is_error());
                [exchange].into_iter().chain(passed_on).collect()
            }
            Self::UpstreamsDiffer { denying, .. } => vec![denying],
        }
    }

    /// The calls that went to the address which it gave.
    fn misled_calls(&self) -> &[ProbeId] {
        match self {
            Self::Server(_, ServerFault { proof: Proof::WrongAddress(_, calls), .. }) => calls,
            _ => &[],
        }
    }

    /// Whether it comes before whatever stopped or diverted this query's packet.
    fn precedes_packet(&self, step: &DnsStep, id: ProbeId) -> bool {
        let cause = step.journey(id).and_then(|(case, journey)| {
            if !journey.has_failed() {
                return Some(translate::check_answered(case, journey)?.blame(journey).cause);
            }
            Some(super::settled_divergence(case, journey)?.blame(case, journey).cause)
        });
        match (self, cause) {
            // A query that is put to the wrong nameserver may fail in any way.
            (_, None) | (Self::Resolver(..), _) => true,
            // These say only that nothing is at the upstream's address.
            (Self::Upstream(..), Some(cause)) => {
                matches!(cause, Cause::BlockedOutside | Cause::NeighbourUnreachable | Cause::NotListening)
            }
            _ => false,
        }
    }

    pub fn blame(&self, step: &DnsStep<'a>) -> Blame<'a> {
        match self {
            Self::Resolver(resolution, mistake) => mistake.blame(step, resolution),
            Self::OnTheWay(resolution, refusal) => refusal.blame(resolution),
            Self::Server(check, fault) => fault.blame(check),
            Self::UnknownName(_, Unknown::NotForIt | Unknown::NeedsNamespace(_)) => {
                Blame::intended(Cause::DnsNameUnknown)
            }
            Self::UnknownName(_, Unknown::PodsUntested) => {
                Blame::elsewhere(Cause::DnsNameUnknown).standing(Standing::Unclear)
            }
            Self::UnknownName(resolution, _) => {
                Blame::elsewhere(Cause::DnsNameUnknown).key(&resolution.name.name)
            }
            Self::Upstream(check, exchange, state) => state.blame(check, exchange),
            Self::UpstreamsDiffer { check, .. } => {
                Blame::elsewhere(Cause::DnsUpstream).key(("differ", &check.question.name))
            }
        }
    }
}
