//! The answer as one JSON document. Scripts depend on these names: add to them, never change them.

use itertools::Itertools as _;
use serde::Serialize;
use serde_json::{Value, json};

use super::hop;
use crate::{
    diagnose::{Case, Diagnosis, Finding},
    journey::{Hop, HopKind, Journey, rules},
    model::{Aim, Probe, SocketEnd, Style},
    recording::Recording,
};

const SCHEMA: u32 = 1;

pub fn answer(diagnosis: &Diagnosis) -> String {
    let (case, recording) = (&diagnosis.case, diagnosis.case.recording);
    let probe = |journey: &Journey| {
        let finding = diagnosis.findings.iter().find(|finding| finding.probes.contains(&journey.probe.id));
        let mut fields = probe(journey.probe);
        fields["outcome"] = json!(if journey.is_padded() && journey.was_told_too_big() {
            "too-big"
        } else {
            journey.outcome.word()
        });
        fields["cause"] = json!(finding.map(|finding| finding.cause));
        fields["by_design"] = json!(diagnosis.by_design.contains(&journey.probe.id));
        fields["round_trip_ms"] = json!(journey.round_trip().map(|time| time.as_secs_f64() * 1000.0));
        if let Some(SocketEnd::Failed(error) | SocketEnd::NotSent(error)) = journey.socket_end() {
            fields["error"] = json!(error);
        }
        fields["hops"] = journey.hops.iter().map(|each| hop(case, journey, each)).collect();
        fields
    };
    document(&json!({
        "schema": SCHEMA,
        "verdict": diagnosis.verdict,
        "target": super::text::title(case.setup),
        "context": case.cluster().context,
        "findings": diagnosis.findings.iter().map(finding).collect_vec(),
        "notes": diagnosis.doubts.iter().chain(&diagnosis.notes).collect_vec(),
        "agents": agents(recording),
        "probes": case.journeys.iter().map(probe).collect_vec(),
        "lost_events": recording.lost_events(),
    }))
}

pub fn plan(recording: &Recording, probes: &[Probe]) -> String {
    document(
        &json!({"schema": SCHEMA, "dry_run": true, "agents": agents(recording), "probes": probes.iter().map(probe).collect_vec()}),
    )
}

pub fn document(value: &impl Serialize) -> String {
    serde_json::to_string_pretty(value).expect("all keys are strings") + "\n"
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

fn finding(finding: &Finding) -> Value {
    let commands = finding.command_groups().into_iter().flat_map(|(heading, runs)| {
        heading.into_iter().chain(runs.into_iter().map(|run| format!("  {run}")))
    });
    json!({
        "cause": finding.cause,
        "node": finding.node,
        "nodes": finding.nodes,
        "summary": finding.summary,
        "evidence": finding.evidence,
        "fix": std::iter::once(finding.advice.clone()).chain(commands).join("\n"),
        "commands": finding.commands,
        "basis": finding.basis,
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
        Aim::WayBack => "way-back",
        Aim::Tunnel => "tunnel",
    };
    let mut fields =
        json!({"from": probe.source.label(), "to": probe.to, "protocol": probe.protocol, "aim": aim});
    if let Style::Padded(size) = probe.style {
        fields["size"] = json!(size);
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
    let freed = if let HopKind::Drop(freed) = hop.kind { Some(freed) } else { None };
    let rule = rules::rule_behind(case.recording, hop);
    let optional = [
        ("pod", json!(case.pod_at(hop.node, hop.netns).as_ref().and_then(|pod| pod.strip_prefix("pod ")))),
        ("detail", json!(Some(hop::detail(case, journey, hop)).filter(|detail| !detail.is_empty()))),
        ("tunnel", json!(hop.packet.tunnel.map(|tunnel| json!({"kind": tunnel.kind, "source": tunnel.flow.source, "destination": tunnel.flow.destination, "vni": tunnel.vni})))),
        ("ipvs", json!(journey.virtual_server(hop).map(|server| json!({"virtual_server": server.address, "scheduler": server.scheduler, "real_server": hop.packet.flow.destination})))),
        ("reason", json!(freed.and_then(|freed| freed.reason.as_ref()))),
        ("function", json!(freed.and_then(|freed| freed.function.as_ref()))),
        ("rule", json!(rule.map(|rule| json!({"backend": rule.backend(), "table": rule.table(), "chain": rule.hit.chain, "text": rule.text()})))),
    ];
    for (name, value) in optional.into_iter().filter(|(_, value)| !value.is_null()) {
        fields[name] = value;
    }
    fields
}
