//! Kubernetes' cluster-wide policies, which several CNIs enforce: AdminNetworkPolicy, its baseline, and their successor.

use serde_json::{Value, json};

use super::{
    Direction,
    question::{Match, Party, Question, any, any_or_empty, holds, items, workload_labels},
    tiers::{Action, Applied, RuleMatch},
};
use crate::model::{CniObject, ObjectKind};

const GROUP: &str = "policy.networking.k8s.io";
const ADMIN: ObjectKind = ObjectKind::new((GROUP, "v1alpha1"), "adminnetworkpolicies", "AdminNetworkPolicy");
const BASELINE: ObjectKind =
    ObjectKind::new((GROUP, "v1alpha1"), "baselineadminnetworkpolicies", "BaselineAdminNetworkPolicy");
const CLUSTER: ObjectKind =
    ObjectKind::new((GROUP, "v1alpha2"), "clusternetworkpolicies", "ClusterNetworkPolicy");
pub const KINDS: [&ObjectKind; 3] = [&ADMIN, &BASELINE, &CLUSTER];

/// The numbers are Calico's.
pub const ADMIN_TIER: (f64, &str) = (1000.0, "admin");
pub const BASELINE_TIER: (f64, &str) = (10_000_000.0, "baseline");

pub fn applied<'a>(question: &Question<'a>) -> Vec<Applied<'a>> {
    let of_kind = |kind: &'static ObjectKind| {
        question.cni.all(kind).iter().map(move |object| policy(question, kind, object))
    };
    KINDS.into_iter().flat_map(of_kind).collect()
}

fn policy<'a>(question: &Question<'a>, kind: &'static ObjectKind, object: &'a CniObject) -> Applied<'a> {
    let (spec, list) = (&object.spec, question.direction.field());
    let rule = |(index, rule): (usize, &Value)| RuleMatch {
        index,
        action: match rule["action"].as_str() {
            Some("Allow" | "Accept") => Action::Allow,
            Some("Pass") => Action::Pass,
            _ => Action::Deny,
        },
        peer: any(items(&rule[question.peer_field()]).map(|peer| is_peer(question, peer))),
        port: any_or_empty(rule.get("ports").unwrap_or(&rule["protocols"]), |port| is_port(question, port)),
    };
    Applied {
        kind,
        object,
        selects: is_pod(question.subject(), &spec["subject"]),
        tier: if *kind == BASELINE || spec["tier"] == "Baseline" { BASELINE_TIER } else { ADMIN_TIER },
        order: spec["priority"].as_f64().unwrap_or_default(),
        isolates: false,
        list,
        rules: items(&spec[list]).enumerate().map(rule).collect(),
        admitter: (*kind != CLUSTER).then_some(admitting),
    }
}

fn is_pod(party: Party, selector: &Value) -> Match {
    match selector.get("pods") {
        Some(pods) => party.is_pod_of(&pods["namespaceSelector"], &pods["podSelector"]),
        None => party.is_pod_of(selector.get("namespaces")?, &Value::Null),
    }
}

fn is_peer(question: &Question, peer: &Value) -> Match {
    if let Some(networks) = peer.get("networks") {
        Some(items(networks).any(|range| holds(range, question.peer_address())))
    } else if peer.get("nodes").is_some() {
        question.peer().may_be_node()
    } else if peer.get("domainNames").is_some() {
        question.peer().may_be_outside()
    } else {
        is_pod(question.peer(), peer)
    }
}

fn is_port(question: &Question, port: &Value) -> Match {
    let (key, entry) = port.as_object()?.iter().next()?;
    let is_protocol = |name: &str| name.eq_ignore_ascii_case(question.connection.protocol.keyword());
    let in_entry = is_protocol(entry["protocol"].as_str().unwrap_or("TCP"));
    let own = &entry["destinationPort"];
    match key.as_str() {
        "namedPort" | "destinationNamedPort" => question.has_port(entry, &Value::Null),
        "portNumber" if in_entry => question.has_port(&entry["port"], &Value::Null),
        "portRange" if in_entry => question.has_port(&entry["start"], &entry["end"]),
        name if !is_protocol(name) => Some(false),
        _ if own.is_null() => Some(true),
        _ => question.has_port(own.get("number").unwrap_or(&own["range"]["start"]), &own["range"]["end"]),
    }
}

/// Whether the policy's subject asks for all the labels of the workload in question, and so means no other.
pub fn is_only_for(question: &Question, policy: &CniObject) -> bool {
    let Party::Pod(pod, _) = question.subject() else { return false };
    let selected = &policy.spec["subject"]["pods"]["podSelector"]["matchLabels"];
    workload_labels(question.cni, pod).iter().all(|(key, value)| selected[key] == **value)
}

fn admitting(question: &Question) -> Option<Value> {
    let peer = match question.peer() {
        Party::Pod(pod, _) => json!({"pods": {
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": pod.namespace}},
            "podSelector": {"matchLabels": workload_labels(question.cni, pod)},
        }}),
        _ if question.direction == Direction::Egress => {
            json!({"networks": [ipnet::IpNet::from(question.connection.to)]})
        }
        _ => return None,
    };
    let port =
        json!({"protocol": question.connection.protocol.to_string(), "port": question.connection.port});
    Some(json!({"action": "Allow", question.peer_field(): [peer], "ports": [{"portNumber": port}]}))
}
