//! A DNS server gets the query and fails it, through no fault of its upstream.

use itertools::Itertools as _;

use super::{Cause, CauseRule, Hypothesis, Of};
use crate::{
    diagnose::dns_step::{Conclusion, DnsStep},
    dns::{
        exchange::{Exchange, Reply},
        servers::{Forwarding, ServerKind},
        survey::ServerCheck,
    },
    model::name_in_words,
    model::{DnsAnswer, Rcode, RecordType},
    words::{list, quote},
};

pub const RULE: CauseRule = CauseRule::of_names(Of(Cause::DnsServer), |step| {
    let conclude = |check: &ServerCheck| {
        let fault = detect(step, check)?;
        let failed = check.asked.iter().filter(|each| !each.reply.is_missing() || step.is_ignored(each));
        let upstream = check.upstream.iter().filter(|each| each.reply.is_error());
        Some(Conclusion::new(fault.describe(step, check).into(), failed.chain(upstream)))
    };
    step.survey.checks.iter().filter_map(conclude).collect()
});

struct ServerFault<'c, 'a> {
    exchange: &'c Exchange<'a>,
    proof: Proof<'c, 'a>,
}

/// Why it is the server's own doing.
enum Proof<'c, 'a> {
    /// The name is the cluster's.
    OwnName,
    DeniesService,
    Malformed(&'a str),
    UpstreamAnswers(&'c Exchange<'a>),
    /// It is all that can be seen of that client's DNS.
    Outside,
}

fn detect<'c, 'a>(step: &DnsStep<'_, 'a>, check: &'c ServerCheck<'a>) -> Option<ServerFault<'c, 'a>> {
    let is_replica = check.server.kind == ServerKind::Replica;
    let denial = check.asked.iter().find(|each| each.reply.code() == Some(Rcode::NXDOMAIN));
    let is_for_address = check.question.record == RecordType::A;
    if let Some(exchange) =
        denial.filter(|_| is_replica && is_for_address && step.survey.is_service_name(&check.question.name))
    {
        return Some(ServerFault { exchange, proof: Proof::DeniesService });
    }
    let exchange = *step.failures(check).first()?;
    let working = check.upstream.iter().find(|each| each.reply.is_sound());
    // It may still be waiting for the other.
    let has_dead_upstream = check.upstream.iter().any(|each| !each.reply.is_sound());
    let (exchange, proof) = match (exchange.reply, &check.control, working) {
        (Reply::Answer(DnsAnswer::Malformed(why)), ..) => (exchange, Proof::Malformed(why)),
        _ if check.forwarding == Forwarding::Authoritative => (exchange, Proof::OwnName),
        (_, Some(control), _) if step.fails_control(check) => (control, Proof::OwnName),
        (.., Some(upstream)) if !has_dead_upstream && upstream.reply != Reply::Connected => {
            (exchange, Proof::UpstreamAnswers(upstream))
        }
        _ if check.server.kind == ServerKind::Other
            && check.upstream.is_empty()
            && !check.is_upstream_test =>
        {
            (exchange, Proof::Outside)
        }
        _ => return None,
    };
    Some(ServerFault { exchange, proof })
}

impl ServerFault<'_, '_> {
    fn describe(&self, step: &DnsStep, check: &ServerCheck) -> Hypothesis {
        let (server, question, reply) = (&check.server, &self.exchange.query.question, self.exchange.reply);
        let does = if reply.is_missing() {
            "gets queries and does not answer them".to_owned()
        } else {
            format!("answers {reply}")
        };
        let (what, why) = match self.proof {
            Proof::OwnName => (
                format!("{does}, even for the cluster's own names"),
                "It may not be able to read the API server, or its configuration may not serve the \
                 cluster's domain.",
            ),
            Proof::DeniesService => (
                format!("answers NXDOMAIN for {}, though that Service exists", name_in_words(&question.name)),
                "It has that answer cached from before the Service was made, has stopped following the API \
                 server, or its configuration leaves that namespace out.",
            ),
            Proof::Malformed(why) => (
                format!("sends a malformed answer for {}: {why}", name_in_words(&question.name)),
                "Something on the way may also be rewriting its answers.",
            ),
            Proof::UpstreamAnswers(_) if reply.code() == Some(Rcode::REFUSED) => (
                format!("{does} for {}, though its upstream answers that", name_in_words(&question.name)),
                "A server refuses the clients that its access list leaves out, and pods on its own node \
                 reach it with their own addresses: admit the pod range.",
            ),
            Proof::UpstreamAnswers(_) => (
                format!("{does} for {}, though its upstream answers that", name_in_words(&question.name)),
                "It may be overloaded, or still have the failure cached from a few seconds ago.",
            ),
            Proof::Outside => (
                format!("{does} for {}", name_in_words(&question.name)),
                "The fault is with that server or behind it.",
            ),
        };
        let alike = step.survey.checks.iter().filter(|other| {
            other.server.kind == server.kind
                && detect(step, other).is_some_and(|fault| fault.exchange.reply.code() == reply.code())
        });
        let who = match server.kind {
            ServerKind::Replica => format!(
                "the cluster's DNS in {}",
                list(alike.map(|each| each.server.to_string()).sorted().dedup())
            ),
            ServerKind::Local | ServerKind::Other => server.to_string(),
        };
        let hypothesis = match &server.node {
            Some(node) => Hypothesis::on(node, Cause::DnsServer, format!("{who} {what}.")),
            None => Hypothesis::elsewhere(
                Cause::DnsServer,
                format!("The DNS server {} {what}.", server.address.ip()),
            ),
        };
        let logs = server.pod.as_ref().and_then(|pod| pod.split_once('/')).map(|(namespace, name)| {
            format!(" with `{}`", step.whole.kubectl(namespace, &format!("logs {}", quote(name))))
        });
        let said = |exchange: &Exchange| {
            let query = &exchange.query;
            format!(
                "{} asked {} for {} {}: {}",
                query.source.label(),
                step.whole.named(query.server),
                query.question.record,
                name_in_words(&query.question.name),
                exchange.reply
            )
        };
        let upstream =
            if let Proof::UpstreamAnswers(upstream) = self.proof { Some(said(upstream)) } else { None };
        let sibling = step.survey.checks.iter().filter(|other| {
            other.server.kind == ServerKind::Replica && other.server != *server && other.question == *question
        });
        let sibling = sibling
            .flat_map(|other| &other.asked)
            .find(|each| each.reply.is_sound() && each.reply.code() != reply.code());
        hypothesis
            .key((server.kind as u8, reply.code(), server.node.is_none().then_some(server.address)))
            .evidence([said(self.exchange)])
            .evidence(upstream.into_iter().chain(sibling.map(said)))
            .advice(format!(
                "The network is not at fault. Read that server's log{}, and restart it once the error is \
                 fixed. {why}",
                logs.unwrap_or_default()
            ))
    }
}
