//! The answer as one JSON document. Scripts depend on these names: add to them, never change them.

mod digest;
pub mod follow;
mod measurement;
mod requests;

use std::{fmt::Write as _, io};

use itertools::Itertools as _;
use serde::Serialize;
use serde_json::{Value, json};

pub(super) use self::digest::Document;
use super::hop;
use crate::{
    case::Case,
    dns::exchange::Reply,
    explain::{Diagnosis, Digest, Finding, Note, Verdict},
    journey::{Hop, HopKind, Journey, Origin, rules, timing::Lapse},
    model::{Aim, Probe, SocketEnd, Style, Symptom},
    recording::{Counts, Mode, Recording},
    words::{instant, is_unprintable},
};

pub const SCHEMA: u32 = 1;

pub fn answer(diagnosis: &Diagnosis) -> Value {
    let notes = diagnosis.doubts.iter().chain(&diagnosis.notes);
    let findings = diagnosis.findings.iter().map(finding).collect();
    let journeys =
        diagnosis.parts().flat_map(|part| part.case.journeys.iter().map(move |each| (&part.case, each)));
    let probes = journeys.map(|(case, each)| journey(diagnosis, case, each, true)).collect();
    let mut fields = outline(diagnosis.case(), diagnosis.verdict, findings, notes, probes);
    fields["tested"] = json!(diagnosis.tested());
    measurement::add(&mut fields, diagnosis.repeats().map(|(_, repeat)| repeat));
    fields["requests"] = requests::all(diagnosis, 0).into();
    fields
}

pub fn digest(digest: &Digest, verbose: bool) -> Value {
    json!(Document { digest, verbose })
}

pub fn digest_finding(digest: &Digest, each: &Finding) -> Value {
    let mut fields = finding(each);
    fields["services"] = json!(digest.services(&each.parts));
    if digest.whole.setup.mode == Mode::Watch {
        let count = digest.count(&each.parts);
        (fields["packets"], fields["estimated"], fields["out_of"]) =
            (json!(count.packets), json!(count.is_estimate), json!(count.out_of));
    }
    fields
}

pub fn traffic(counts: &Counts) -> Value {
    json!({
        "seconds": counts.seconds,
        "resting_seconds": counts.resting_seconds,
        "packets": counts.packets,
        "followed": counts.followed,
        "arrived": counts.arrived,
        "housekeeping": counts.housekeeping,
        "undiagnosed": counts.undiagnosed,
        "other_protocols": counts.unparsed.iter().map(|(.., number)| number).sum::<u64>(),
        "resets_by_clients": counts.resets_by_clients,
        "backends": counts.backends.iter().map(|(address, count)| {
            json!({"address": address, "connections": count.connections, "packets_in": count.packets_in, "packets_out": count.packets_out, "dropped": count.dropped, "estimated": count.is_estimate})
        }).collect_vec(),
        "dns_failures": counts.dns_failures.iter().map(|(failure, count)| {
            json!({"name": failure.name, "code": failure.code.to_string(), "count": count.packets, "estimated": count.is_estimate})
        }).collect_vec(),
    })
}

fn outline<'a>(
    case: &Case,
    verdict: Verdict,
    findings: Value,
    notes: impl Iterator<Item = &'a Note>,
    probes: Value,
) -> Value {
    let title = super::text::title_of(case.recording, case.setup);
    let mut fields = common_fields(case.recording, (&title, verdict), findings, notes);
    (fields["context"], fields["probes"]) = (json!(case.cluster().context), probes);
    fields
}

/// What every answer has. `context` and `probes` only hold their places.
pub(super) fn common_fields<'a>(
    recording: &Recording,
    (target, verdict): (&str, Verdict),
    findings: Value,
    notes: impl Iterator<Item = &'a Note>,
) -> Value {
    let run = recording.run.as_ref();
    let mut fields = json!({
        "schema": SCHEMA,
        "version": run.map(|run| &run.version),
        "started": run.map(|run| &run.started),
        "seconds": run.map(|run| run.seconds),
        "verdict": verdict,
        "target": target,
        "context": null,
    });
    fields["findings"] = findings;
    let notes = notes.collect_vec();
    fields["notes"] = json!(notes);
    fields["untested"] = json!(notes.iter().flat_map(|note| &note.untested).collect_vec());
    fields["agents"] = agents(recording);
    fields["probes"] = json!([]);
    fields["lost_events"] = json!(recording.lost_events());
    fields
}

fn journey(diagnosis: &Diagnosis, case: &Case, journey: &Journey, with_hops: bool) -> Value {
    let finding = diagnosis.findings.iter().find(|finding| finding.probes.contains(&journey.probe.id));
    let mut fields = probe(journey.probe);
    fields["outcome"] = json!(match journey.origin() {
        Origin::Seen(Symptom::Reset) => "reset",
        Origin::Seen(Symptom::Strayed) => "strayed",
        Origin::Seen(Symptom::Ignored) => "unanswered",
        _ if journey.is_padded() && journey.was_told_too_big() => "too-big",
        _ if journey.dns_reply().is_some_and(Reply::is_error) => "dns-error",
        _ => journey.outcome.word(),
    });
    if let Some(dns) = requests::of_probe(journey) {
        fields["dns"] = dns;
    }
    fields["cause"] = json!(finding.map(|finding| finding.cause));
    fields["by_design"] = json!(diagnosis.by_design.contains(&journey.probe.id));
    fields["round_trip_ms"] = json!(journey.round_trip().map(|time| time.as_secs_f64() * 1000.0));
    if let Some(SocketEnd::Failed(error) | SocketEnd::NotSent(error)) = journey.socket_end() {
        fields["error"] = json!(error);
    }
    let timed = |(index, each): (usize, &Hop)| {
        let mut fields = hop(case, journey, each);
        if let Some(lapse) = index.checked_sub(1).and_then(|previous| journey.lapse(previous, index)) {
            let name = if matches!(lapse, Lapse::OnOneNode(_)) { "elapsed_us" } else { "wire_round_trip_us" };
            fields[name] = json!(lapse.duration().as_micros());
        }
        fields
    };
    fields["hops"] = journey.hops.iter().enumerate().filter(|_| with_hops).map(timed).collect();
    fields
}

pub fn plan(recording: &Recording, probes: &[Probe]) -> String {
    document(
        &json!({"schema": SCHEMA, "dry_run": true, "agents": agents(recording), "probes": probes.iter().map(probe).collect_vec()}),
    )
}

pub fn document(value: &impl Serialize) -> String {
    harmless(&serde_json::to_string_pretty(value).expect("all keys are strings")) + "\n"
}

/// Writes what [`document`] returns, piece by piece.
pub(super) fn write_document(value: &impl Serialize, mut out: impl io::Write) -> io::Result<()> {
    serde_json::to_writer_pretty(Harmless(&mut out), value)?;
    out.write_all(b"\n")
}

pub fn line(value: &Value) -> String {
    harmless(&value.to_string()) + "\n"
}

/// JSON escapes only the lowest controls, and it is printed to terminals too.
fn harmless(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len() + 1);
    for c in json.chars() {
        if c > '~' && is_unprintable(c) {
            let _ = write!(escaped, "\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// Applies [`harmless`] to what `serde_json` writes, which is whole characters each time.
struct Harmless<W>(W);

impl<W: io::Write> io::Write for Harmless<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.is_ascii() && !bytes.contains(&0x7f) {
            self.0.write_all(bytes)?;
        } else {
            self.0.write_all(harmless(&String::from_utf8_lossy(bytes)).as_bytes())?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

fn agents(recording: &Recording) -> Value {
    let agents = recording.hosts.iter().map(|(name, record)| {
        let hooks = record
            .attachments
            .iter()
            .filter(|each| each.failure.is_none())
            .map(|each| each.hook)
            .sorted()
            .dedup();
        json!({
            "node": name,
            "kernel": record.host.as_ref().map(|host| &host.kernel),
            "hooks": hooks.collect_vec(),
            "reduced": record.is_reduced(),
            "blind": record.blind,
            "lost_events": record.lost_events,
        })
    });
    agents.collect()
}

pub(super) fn finding(finding: &Finding) -> Value {
    json!({
        "cause": finding.cause,
        "node": finding.node,
        "nodes": finding.nodes,
        "summary": finding.summary,
        "evidence": finding.evidence,
        "certainty": finding.certainty,
        "candidates": finding.candidates,
        "fix": finding.fix(),
        "commands": finding.commands,
        "basis": finding.basis,
        "first_seen": finding.period.map(|period| instant(period.first_ms)),
        "last_seen": finding.period.map(|period| instant(period.last_ms)),
    })
}

fn probe(probe: &Probe) -> Value {
    let aim = match probe.aim {
        Aim::ClusterIp => "cluster-ip",
        Aim::NodePort(_) => "node-port",
        Aim::External => "external",
        Aim::Endpoint => "endpoint",
        Aim::Unlisted => "unlisted-endpoint",
        Aim::HostPort => "host-port",
        Aim::Kubelet(_) => "kubelet",
        Aim::Address => "address",
        Aim::WayBack | Aim::Reply(_) => "way-back",
        Aim::Tunnel => "tunnel",
        Aim::Comparison => "comparison",
        Aim::Traceroute => "traceroute",
        Aim::Control => "control",
        Aim::Pair => "pair",
        Aim::Mesh { .. } => "mesh-tunnel",
    };
    let mut fields =
        json!({"from": probe.source.label(), "to": probe.to, "protocol": probe.protocol, "aim": aim});
    if let Style::Padded(size) = probe.style {
        fields["size"] = json!(size);
    }
    if let Style::Ttl(ttl) = probe.style {
        fields["ttl"] = json!(ttl);
    }
    fields
}

fn hop(case: &Case, journey: &Journey, hop: &Hop) -> Value {
    let mut fields = json!({
        "node": hop.node,
        "kind": hop::names(journey, hop).0,
        "device": hop.device,
        "leg": hop.packet.leg,
        "source": hop.packet.flow.source,
        "destination": hop.packet.flow.destination,
        "seen_by": hop.seen_by,
    });
    let drop_info = if let HopKind::Drop(drop_info) = hop.kind { Some(drop_info) } else { None };
    let rule = rules::printed(journey, hop);
    let place = case.pod_at(hop.node, hop.netns);
    let place = place.as_ref().and_then(|place| place.split_once(' '));
    let optional = [
        // Scripts know the first field, which has always held a container's address too.
        ("pod", json!(place.map(|(_, name)| name))),
        ("container", json!(place.filter(|(kind, _)| *kind == "container").map(|(_, name)| name))),
        ("detail", json!(Some(hop::detail(case, journey, hop)).filter(|detail| !detail.is_empty()))),
        ("tunnel", json!(hop.packet.tunnel.map(|tunnel| json!({"kind": tunnel.kind, "source": tunnel.flow.source, "destination": tunnel.flow.destination, "vni": tunnel.vni})))),
        ("ipvs", json!(journey.virtual_server(hop).map(|server| json!({"virtual_server": server.address, "scheduler": server.scheduler, "real_server": hop.packet.flow.destination})))),
        ("mark", json!(hop.mark())),
        ("in_device", json!(journey.in_device(hop))),
        ("reason", json!(drop_info.and_then(|drop_info| drop_info.reason.as_ref()))),
        ("function", json!(drop_info.and_then(|drop_info| drop_info.function.as_ref()))),
        ("rule", json!(rule)),
    ];
    for (name, value) in optional.into_iter().filter(|(_, value)| !value.is_null()) {
        fields[name] = value;
    }
    fields
}

fn named_rule(rule: &rules::NamedRule) -> Value {
    json!(rule.printed())
}
