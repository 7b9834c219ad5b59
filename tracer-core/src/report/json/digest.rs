//! The document of a check or a watch. Its long lists are made part by part as they are written.

use itertools::Itertools as _;
use serde::{
    Serialize, Serializer,
    ser::{SerializeMap as _, SerializeSeq as _},
};
use serde_json::{Value, json};

use super::{digest_finding, journey, measurement, outline, requests, traffic};
use crate::{
    case::dependencies::{self, Dependency},
    explain::{Diagnosis, Digest, PairState, PartResult},
    model::{Service, TransferLimit},
    recording::Mode,
    report::text,
};

pub struct Document<'d, 'a> {
    pub digest: &'d Digest<'a>,
    pub verbose: bool,
}

impl Serialize for Document<'_, '_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let digest = self.digest;
        let mut document = serializer.serialize_map(None)?;
        for (name, value) in short_fields(digest).as_object().into_iter().flatten() {
            match name.as_str() {
                "probes" => {
                    let items = |part: &Diagnosis, _| probes(part, self.verbose);
                    document.serialize_entry(name, &ByPart { digest, items })?;
                }
                "requests" => document.serialize_entry(name, &ByPart { digest, items: requests::all })?,
                _ => document.serialize_entry(name, value)?,
            }
        }
        document.end()
    }
}

/// A list to which each part adds its `items`. They get the position of the part's first probe in the document.
struct ByPart<'d, 'a, F> {
    digest: &'d Digest<'a>,
    items: F,
}

impl<F: Fn(&Diagnosis, usize) -> Vec<Value>> Serialize for ByPart<'_, '_, F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut list = serializer.serialize_seq(None)?;
        let mut first_probe = 0;
        for part in self.digest.parts.values() {
            part.with_diagnosis(|diagnosis| {
                (self.items)(diagnosis, first_probe)
                    .iter()
                    .try_for_each(|item| list.serialize_element(item))?;
                first_probe += diagnosis.parts().map(|step| step.case.journeys.len()).sum::<usize>();
                Ok(())
            })?;
        }
        list.end()
    }
}

fn probes(part: &Diagnosis, verbose: bool) -> Vec<Value> {
    let mut probes = Vec::new();
    for case in part.parts().map(|step| &step.case) {
        for each in &case.journeys {
            let mut fields = journey(part, case, each, verbose || !each.outcome.is_success());
            fields["service"] = json!(case.service().map(Service::full_name));
            probes.push(fields);
        }
    }
    probes
}

/// `probes` and `requests` are null, and only hold their places.
fn short_fields(digest: &Digest) -> Value {
    let (whole, notes) = (&digest.whole, digest.doubts.iter().chain(&digest.notes));
    let findings = digest.findings.iter().map(|each| digest_finding(digest, each)).collect();
    let mut fields = outline(whole, digest.verdict, findings, notes, Value::Null);
    fields["tested"] = json!(digest.tested());
    measurement::add(&mut fields, digest.repeats().map(|(_, repeat)| repeat));
    fields["requests"] = Value::Null;
    if whole.setup.mode == Mode::Watch {
        fields["traffic"] = traffic(&whole.recording.counts);
        fields["lost_events"] = json!(whole.recording.counts.lost_events);
    }
    if whole.setup.mode.observes() {
        fields["dependencies"] = dependencies::all(whole).iter().map(dependency).collect();
    } else {
        fields["services"] = digest.service_parts().map(service).collect();
        let pair =
            |((from, to), state): (_, PairState)| json!({"from": from, "to": to, "state": state.word()});
        fields["pairs"] = digest.pairs().into_iter().map(pair).collect();
    }
    fields
}

fn service(part: &PartResult) -> Value {
    json!({
        "name": part.service().map(Service::full_name),
        "verdict": (!part.is_untested()).then_some(part.verdict),
        "causes": part.findings.iter().map(|finding| finding.cause).unique().collect_vec(),
    })
}

fn dependency(dependency: &Dependency) -> Value {
    let limited_by = dependency.limit().map(|limit| match limit {
        TransferLimit::ClientWindow(_) => "client-window",
        TransferLimit::ServerWindow => "server-window",
        TransferLimit::SendBuffer => "send-buffer",
        TransferLimit::Network => "network",
    });
    json!({
        "to": dependency.to,
        "state": text::dependencies::word(dependency.state()).replace(' ', "-"),
        "connections": dependency.attempts(),
        "failed": dependency.failed(),
        "retransmits": dependency.sum(|calls| calls.retransmits),
        "round_trip_ms": dependency.round_trip().map(|time| time.as_secs_f64() * 1000.0),
        "addresses": dependency.servers().unique().collect_vec(),
        "processes": dependency.processes(),
        "limited_by": limited_by,
    })
}
