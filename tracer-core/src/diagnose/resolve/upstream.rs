//! The way from a DNS server to its upstream.

use std::net::IpAddr;

use itertools::Itertools as _;

use super::LookupFault;
use crate::{
    case::Case,
    diagnose::{Blame, Cause, Standing, wire},
    dns::{
        exchange::{Exchange, Reply},
        servers::{Forwarding, ServerKind},
        survey::ServerCheck,
    },
    journey::Journey,
    model::{DNS_PORT, Rcode},
    path::DnsStep,
};

#[derive(Clone, Copy)]
pub enum Upstream<'a> {
    Silent,
    /// It answers with an error.
    Failing,
    /// The address leads back to the server itself.
    Loop,
    /// The server has another, or got its answer all the same.
    Spare,
    /// The server's node gets an answer from it, and the server does not.
    AnswersOnlyNode,
    /// The same, and the server's query left with this address of its pod.
    Unmasqueraded(&'a Case<'a>, &'a Journey<'a>, IpAddr),
    NotConfigured,
    /// Where the server sends the name cannot be told.
    Unseen,
    /// A client's own nameserver, outside the cluster.
    SilentToClient,
}

pub fn check<'a>(step: &DnsStep<'a>, check: &'a ServerCheck<'a>) -> Vec<LookupFault<'a>> {
    let fault =
        |exchange: &'a Exchange<'a>, state: Upstream<'a>| LookupFault::Upstream(check, exchange, state);
    if check.server.kind == ServerKind::Other && check.upstream.is_empty() {
        let is_clients = check.server.source.is_none() && !check.is_upstream;
        let silent = check.asked.iter().filter(|each| is_clients && step.finds_no_server(each));
        return silent.map(|each| fault(each, Upstream::SilentToClient)).collect();
    }
    let failures = step.failures(check);
    let is_observed = match (&check.forwarding, failures.first()) {
        (Forwarding::To { is_observed, .. }, _) => *is_observed,
        (Forwarding::Authoritative, _) | (_, None) => return Vec::new(),
        (forwarding, Some(&failure)) => {
            // A server that has nowhere to send a name refuses it, and this one was not seen to send it anywhere.
            let refuses = check.server.source.is_some() && failure.reply.code() == Some(Rcode::REFUSED);
            let has_none = *forwarding == Forwarding::Nowhere || refuses;
            return vec![fault(failure, if has_none { Upstream::NotConfigured } else { Upstream::Unseen })];
        }
    };
    let failed = check.upstream.iter().filter(|each| each.reply.has_failed()).collect_vec();
    let has_got_through = is_observed && check.asked.iter().any(|each| each.reply.is_sound());
    let matters = !failures.is_empty() || (failed.len() == check.upstream.len() && !has_got_through);
    failed
        .into_iter()
        .filter_map(|each| {
            Some(fault(each, if matters { state_of(step, check, each)? } else { Upstream::Spare }))
        })
        .collect()
}

/// `None` if the query's packet, or the next server's own check, is to explain it.
fn state_of<'a>(step: &DnsStep<'a>, check: &ServerCheck, exchange: &Exchange) -> Option<Upstream<'a>> {
    let query = &exchange.query;
    let is_in_cluster = step.whole.node_of(query.server.ip()).is_some()
        || step.survey.servers.service(&query.source, query.server, query.transport.protocol()).is_some();
    let is_checked =
        step.survey.checks.iter().any(|other| other.is_upstream && other.question == check.question);
    let is_servers_failure = step.is_servers_failure(exchange);
    if (is_in_cluster && is_checked && is_servers_failure)
        || !(is_servers_failure || step.finds_no_server(exchange))
    {
        return None;
    }
    let answers_node = check.from_node.iter().any(|each| {
        each.query.server == query.server && matches!(each.reply, Reply::Answer(_) | Reply::Connected)
    });
    if answers_node && !exchange.reply.is_error() {
        let packet = exchange.probe.and_then(|id| step.journey(id));
        let unmasqueraded = packet.and_then(|(case, journey)| {
            Some(Upstream::Unmasqueraded(case, journey, wire::kept_address(journey)?))
        });
        return Some(unmasqueraded.unwrap_or(Upstream::AnswersOnlyNode));
    }
    let is_own_address = query.server.ip().is_loopback()
        || step.survey.servers.setup.cluster_dns().is_some_and(|own| own.has_address(query.server.ip()));
    Some(if check.server.kind == ServerKind::Replica && is_own_address && query.server.port() == DNS_PORT {
        Upstream::Loop
    } else if exchange.reply.is_error() {
        Upstream::Failing
    } else {
        Upstream::Silent
    })
}

/// An upstream that has the name, and one that denies it.
pub fn dispute<'a>(check: &'a ServerCheck<'a>) -> Option<(&'a Exchange<'a>, &'a Exchange<'a>)> {
    let knowing = check.upstream.iter().find(|each| !each.reply.records().is_empty());
    let denying = check.upstream.iter().find(|each| each.reply.code() == Some(Rcode::NXDOMAIN));
    knowing.zip(denying).filter(|_| {
        !check.is_upstream_test && matches!(check.forwarding, Forwarding::To { is_spread: true, .. })
    })
}

impl<'a> Upstream<'a> {
    pub fn blame(self, check: &ServerCheck, exchange: &'a Exchange<'a>) -> Blame<'a> {
        let query = &exchange.query;
        let fault = Blame::elsewhere(Cause::DnsUpstream)
            .key(query.server.ip())
            .involving([query.source.host.as_str()]);
        match self {
            // A site need not resolve public names.
            Self::Failing | Self::NotConfigured if check.is_upstream_test => {
                fault.standing(Standing::Intended)
            }
            Self::Spare => fault.standing(Standing::Intended),
            Self::Silent | Self::SilentToClient | Self::Failing => fault.located(),
            Self::Loop => fault,
            Self::NotConfigured => fault.key(&check.question.name),
            Self::Unmasqueraded(case, journey, pod) => {
                wire::WireFault::Unmasqueraded(pod).blame(case, journey)
            }
            Self::AnswersOnlyNode | Self::Unseen => fault.standing(Standing::Unclear),
        }
    }
}
