//! Requests and their steps, and what the probes asked of DNS.

use std::collections::HashMap;

use itertools::Itertools as _;
use serde_json::{Value, json};

use crate::{
    dns::exchange::Reply,
    explain::{Diagnosis, RequestStep, StepKind},
    journey::{Journey, Recipient},
    model::{DnsAnswer, ProbeId},
};

/// The steps point into the document's `probes`, where this diagnosis's journeys start at `first_probe`.
pub fn all(diagnosis: &Diagnosis, first_probe: usize) -> Vec<Value> {
    let mut positions: HashMap<ProbeId, usize> = HashMap::new();
    for (position, journey) in (first_probe..).zip(diagnosis.parts().flat_map(|step| &step.case.journeys)) {
        positions
            .extend(journey.probe.replaces.into_iter().chain([journey.probe.id]).map(|id| (id, position)));
    }
    let requests = diagnosis.requests().into_iter().map(|request| {
        let steps = request.steps.iter().map(|each| step(each, &positions)).collect_vec();
        json!({"from": request.source.label(), "to": request.to, "steps": steps})
    });
    requests.collect()
}

fn step(step: &RequestStep, positions: &HashMap<ProbeId, usize>) -> Value {
    let probes = step.probes.iter().filter_map(|id| positions.get(id)).collect_vec();
    let mut fields =
        json!({"kind": step.kind.word(), "outcome": step.outcome, "detail": step.detail, "probes": probes});
    fields["seconds"] = json!(step.time.map(|time| time.as_secs_f64()));
    match step.kind {
        StepKind::Resolve(resolution) => {
            let tries = resolution.lookup.exchanges().map(|each| {
                let query = &each.query;
                let mut fields = reply(each.reply);
                (fields["name"], fields["type"]) = (json!(query.question.name), json!(query.question.record));
                (fields["server"], fields["protocol"]) =
                    (json!(query.server), json!(query.transport.protocol()));
                fields
            });
            let resolver = &resolution.client.resolver;
            fields["addresses"] = json!(resolution.lookup.addresses().collect_vec());
            fields["tries"] = tries.collect();
            fields["resolver"] = json!({
                "nameservers": resolver.nameservers,
                "search": resolver.search,
                "ndots": resolver.ndots,
                "libc": resolver.libc,
                "assumed": resolution.client.assumed.is_some(),
            });
        }
        StepKind::Tls(result) => {
            fields["version"] = json!(result.and_then(|result| result.tls_version.as_ref()));
        }
        StepKind::Http(result) => {
            fields["version"] = json!(result.and_then(|result| result.http_version.as_ref()));
            fields["status"] = json!(result.and_then(|result| result.status));
            fields["bytes"] = json!(result.map(|result| result.bytes));
        }
        StepKind::Proxy => {}
        StepKind::Connect(recipient) => {
            fields["answered_by"] = json!(recipient.map(|recipient| match recipient {
                Recipient::Application => "application",
                Recipient::Proxy => "proxy",
                Recipient::Unknown => "unknown",
            }));
        }
    }
    fields
}

fn reply(reply: Reply) -> Value {
    let records = reply.records().iter().map(ToString::to_string).collect_vec();
    let mut fields = json!({"code": reply.code().map(|code| code.to_string()), "records": records});
    match reply {
        Reply::Answer(DnsAnswer::Malformed(why)) => fields["error"] = json!(format!("{reply}: {why}")),
        _ if reply.code().is_none() => fields["error"] = json!(reply.to_string()),
        _ => {}
    }
    fields
}

/// `None` for a probe that asked no name and got no answer.
pub fn of_probe(journey: &Journey) -> Option<Value> {
    let (dns, id) = (&journey.recording.dns, &journey.probe.id);
    let (question, answer) = (dns.questions.get(id), dns.answers.get(id));
    let mut fields =
        answer.map(|answer| reply(Reply::Answer(answer))).or(question.map(|_| json!({"code": null})))?;
    if let Some(question) = question {
        (fields["name"], fields["type"]) = (json!(question.name), json!(question.record));
    }
    Some(fields)
}
