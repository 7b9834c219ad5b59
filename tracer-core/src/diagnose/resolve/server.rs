//! A DNS server's own failures.

use itertools::Itertools as _;

use crate::{
    diagnose::{Blame, Cause},
    dns::{
        exchange::{Exchange, Reply},
        interception::{self, Answered, Interception},
        servers::{Forwarding, ServerKind},
        survey::ServerCheck,
    },
    model::{DnsAnswer, ProbeId, Rcode, Record, RecordType, Service},
    path::DnsStep,
};

pub struct ServerFault<'a> {
    pub exchange: &'a Exchange<'a>,
    pub proof: Proof<'a>,
    /// The part of its configuration that gives this answer.
    pub interception: Option<Interception<'a>>,
}

/// Why it is the server's own doing.
pub enum Proof<'a> {
    /// The name is the cluster's.
    OwnName,
    DeniesService,
    /// It gives other addresses for this Service's name, and these calls to them have failed.
    WrongAddress(&'a Service, Vec<ProbeId>),
    Malformed(&'a str),
    UpstreamAnswers(&'a Exchange<'a>),
    /// It is all that can be seen of that client's DNS.
    Outside,
}

pub fn check<'a>(step: &DnsStep<'a>, check: &'a ServerCheck<'a>) -> Option<ServerFault<'a>> {
    let is_replica = check.server.kind == ServerKind::Replica;
    let denial = check.asked.iter().find(|each| each.reply.code() == Some(Rcode::NXDOMAIN));
    let is_for_address = check.question.record == RecordType::A;
    if let Some(exchange) =
        denial.filter(|_| is_replica && is_for_address && step.survey.is_service_name(&check.question.name))
    {
        return Some(ServerFault::new(step, check, exchange, Proof::DeniesService));
    }
    if let Some(fault) = wrong_address(step, check).filter(|_| is_replica) {
        return Some(fault);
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
    Some(ServerFault::new(step, check, exchange, proof))
}

/// A Corefile may lead a Service's name elsewhere on purpose, so that is a fault only if the call there fails.
fn wrong_address<'a>(step: &DnsStep<'a>, check: &'a ServerCheck<'a>) -> Option<ServerFault<'a>> {
    let service = step.survey.service_named(&check.question.name)?;
    check.asked.iter().find_map(|exchange| {
        let given = exchange.reply.records().iter().filter_map(Record::address);
        let foreign = given.filter(|address| !service.cluster_ips.contains(address)).collect_vec();
        let calls = step.parts.iter().filter(|part| !part.is_dns_step()).flat_map(|part| &part.case.journeys);
        let failed = calls.filter(|call| call.has_failed() && foreign.contains(&call.probe.to.ip()));
        let failed = failed.map(|call| call.probe.id).collect_vec();
        (!failed.is_empty())
            .then(|| ServerFault::new(step, check, exchange, Proof::WrongAddress(service, failed)))
    })
}

impl<'a> ServerFault<'a> {
    fn new(step: &DnsStep<'a>, check: &ServerCheck, exchange: &'a Exchange<'a>, proof: Proof<'a>) -> Self {
        let (servers, question) = (step.survey.servers, &exchange.query.question);
        let arrival = exchange.probe.and_then(|id| step.journey(id)).filter(|(_, journey)| journey.arrived());
        let client = arrival.map(|(_, journey)| journey.last_of_request().packet.flow.source.ip());
        let interception = exchange.reply.code().and_then(|code| {
            let (zones, zone) = (servers.zones(&check.server)?, servers.zone(&check.server, &question.name)?);
            interception::find(zones, zone, Answered { question, client, code })
        });
        Self { exchange, proof, interception }
    }

    pub fn blame(&self, check: &'a ServerCheck<'a>) -> Blame<'a> {
        let server = &check.server;
        let key =
            (server.kind as u8, self.exchange.reply.code(), server.node.is_none().then_some(server.address));
        Blame { node: server.node.as_deref(), ..Blame::elsewhere(Cause::DnsServer) }
            .key(key)
            .proven_if(self.interception.is_some())
    }
}
