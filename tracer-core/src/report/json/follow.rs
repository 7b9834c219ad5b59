//! One followed packet, as one line.

use serde_json::{Value, json};

use super::{SCHEMA, finding, hop, named_rule};
use crate::{
    case::Case,
    follow::Explained,
    journey::HopKind,
    model::{Point, Sighting},
};

pub fn journey(case: &Case, explained: &Explained, group: Option<usize>) -> Value {
    let Explained { packet, journey, .. } = explained;
    let (first, end, rule) =
        (&journey.hops[0], packet.end(journey), explained.rule().as_ref().map(named_rule));
    let call = |(node, call): &(String, Sighting)| {
        let function = if let Point::Function(name) = &call.point { Some(name) } else { None };
        let flow = call.packet.flow;
        json!({"node": node, "kind": "call", "device": call.device, "source": flow.source, "destination": flow.destination, "function": function})
    };
    let mut hops = Vec::new();
    for (index, each) in journey.hops.iter().enumerate() {
        hops.extend(packet.calls_before(journey, Some(index)).map(call));
        let mut fields = hop(case, journey, each);
        fields["matched"] = json!(
            each.sighting.and_then(|sighting| sighting.frame.as_ref()).is_some_and(|frame| frame.is_match)
        );
        if let (HopKind::Drop(_), Some(rule)) = (each.kind, &rule) {
            fields["rule"] = rule.clone();
        }
        hops.push(fields);
    }
    hops.extend(packet.calls_before(journey, None).map(call));
    let epoch_ns = case.recording.host(first.node).map_or(0, |host| host.epoch_ns);
    json!({
        "schema": SCHEMA,
        "event": "journey",
        "time": std::time::Duration::from_nanos(epoch_ns.saturating_add(first.at_ns)).as_secs_f64(),
        "protocol": first.packet.flow.protocol,
        "kind": packet.frame.kind,
        "source": first.packet.flow.source,
        "destination": first.packet.flow.destination,
        "outcome": packet.fate.word(),
        "node": end.node,
        "summary": explained.outcome(case),
        "cause": explained.finding.map(|each| each.cause),
        "rule": rule,
        "finding": explained.finding.map(finding),
        "note": explained.note,
        "group": group,
        "stands_for": packet.weight,
        "hops": hops,
    })
}
