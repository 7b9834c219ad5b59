//! Cilium's own policies. Any rule that denies beats all that allow, and those share the NetworkPolicies' tier.

use serde_json::{Value, json};

use crate::{
    dataplane::{NameRule, PolicyKinds},
    model::{CniObject, Labels, ObjectKind, Pod},
    policy::{
        Direction,
        question::{Match, Party, Question, all, any, any_or_empty, block_holds, holds, items, selects},
        tiers::{Action, Applied, DEFAULT_TIER, RuleMatch},
    },
};

const API: (&str, &str) = ("cilium.io", "v2");
pub const NAMESPACED: ObjectKind = ObjectKind::new(API, "ciliumnetworkpolicies", "CiliumNetworkPolicy");
pub const CLUSTERWIDE: ObjectKind =
    ObjectKind::new(API, "ciliumclusterwidenetworkpolicies", "CiliumClusterwideNetworkPolicy");
pub const SETTINGS: ObjectKind = ObjectKind {
    only: Some(("cilium-config", &["enable-policy", "policy-cidr-match-mode"])),
    ..ObjectKind::new(("", "v1"), "configmaps", "enable-policy=always in ConfigMap")
};
pub const KINDS: PolicyKinds =
    PolicyKinds { required: &[&NAMESPACED, &CLUSTERWIDE, &SETTINGS], optional: &[], has_admin: false };

const DENY_TIER: (f64, &str) = (DEFAULT_TIER.0 - 1.0, "deny");
const NAMESPACE: &str = "io.kubernetes.pod.namespace";
const NAMESPACE_LABELS: &str = "io.cilium.k8s.namespace.labels.";
const CLUSTER_NAME: &str = "io.cilium.k8s.policy.cluster";

pub fn ignores_blocks(question: &Question) -> bool {
    let modes =
        question.cni.all(&SETTINGS).iter().filter_map(|each| each.spec["policy-cidr-match-mode"].as_str());
    let is_off = |mode: &str| !modes.clone().any(|own| own.contains(mode));
    match question.peer() {
        Party::Pod(..) | Party::UnknownPod => is_off("pods"),
        Party::Node(_) => is_off("nodes"),
        Party::Outside => false,
    }
}

pub fn applied<'a>(question: &Question<'a>) -> Vec<Applied<'a>> {
    let (allowing, denying) = if question.direction == Direction::Ingress {
        ("ingress", "ingressDeny")
    } else {
        ("egress", "egressDeny")
    };
    let empty = |kind: &'static ObjectKind, object: &'a CniObject, selects: Match| Applied {
        kind,
        object,
        selects,
        tier: DEFAULT_TIER,
        order: 0.0,
        isolates: true,
        list: allowing,
        rules: Vec::new(),
        admitter: None,
    };
    let mut found = Vec::new();
    for kind in [&NAMESPACED, &CLUSTERWIDE] {
        for object in question.cni.all(kind) {
            for spec in [&object.spec].into_iter().chain(&object.specs) {
                let Some(selector) = spec.get("endpointSelector") else { continue };
                let policy = empty(kind, object, is_subject(question, object, selector));
                let rules = |list: &str, action: Action| -> Vec<RuleMatch> {
                    let rule = |(index, rule): (usize, &Value)| RuleMatch {
                        index,
                        action,
                        peer: is_peer(question, object, rule),
                        port: is_port(question, rule),
                    };
                    items(&spec[list]).enumerate().map(rule).collect()
                };
                let (allowed, denied) = (rules(allowing, Action::Allow), rules(denying, Action::Deny));
                let isolates = !(allowed.is_empty() && denied.is_empty())
                    && spec["enableDefaultDeny"][allowing] != false;
                found.push(Applied {
                    tier: DENY_TIER,
                    isolates: false,
                    list: denying,
                    rules: denied,
                    ..policy.clone()
                });
                found.push(Applied { isolates, rules: allowed, ..policy });
            }
        }
    }
    let always = question.cni.all(&SETTINGS).iter().filter(|each| each.spec["enable-policy"] == "always");
    found
        .extend(always.map(|settings| Applied { order: f64::MAX, ..empty(&SETTINGS, settings, Some(true)) }));
    found
}

pub fn name_rules<'a>(question: &Question<'a>) -> Vec<NameRule<'a>> {
    let mut found = Vec::new();
    let objects = [&NAMESPACED, &CLUSTERWIDE]
        .into_iter()
        .flat_map(|kind| question.cni.all(kind).iter().map(move |object| (kind, object)));
    for (kind, object) in objects {
        let further = object.specs.iter().enumerate().map(|(index, spec)| (format!("/specs/{index}"), spec));
        for (place, spec) in [("/spec".to_owned(), &object.spec)].into_iter().chain(further) {
            let may_apply = |rule: &Value| {
                let selected =
                    spec.get("endpointSelector").map_or(Some(false), |own| is_subject(question, object, own));
                all([selected, is_peer(question, object, rule)]) != Some(false)
            };
            for (index, rule) in items(&spec["egress"]).enumerate().filter(|(_, rule)| may_apply(rule)) {
                for (position, ports) in items(&rule["toPorts"]).enumerate() {
                    let names = items(&ports["rules"]["dns"]);
                    let patterns: Vec<&str> = names
                        .filter_map(|each| each["matchName"].as_str().or(each["matchPattern"].as_str()))
                        .collect();
                    let pointer = format!("{place}/egress/{index}/toPorts/{position}/rules/dns");
                    found.extend((!patterns.is_empty()).then_some(NameRule {
                        kind,
                        object,
                        pointer,
                        patterns,
                    }));
                }
            }
        }
    }
    found
}

fn is_subject(question: &Question, policy: &CniObject, selector: &Value) -> Match {
    let is_elsewhere = |pod: &Pod| policy.namespace.as_ref().is_some_and(|own| *own != pod.namespace);
    let is_in_scope = !matches!(question.subject(), Party::Pod(pod, _) if is_elsewhere(pod));
    all([Some(is_in_scope), is_endpoint(question.subject(), selector, None)])
}

/// Unless it names namespaces itself, the selector of a namespaced policy means that policy's own.
fn is_endpoint(party: Party, selector: &Value, scope: Option<&String>) -> Match {
    let bare = |key: &str| key.trim_start_matches("k8s:").trim_start_matches("any:").to_owned();
    let mut terms: Vec<Value> = items(&selector["matchExpressions"]).cloned().collect();
    let equalities = selector["matchLabels"].as_object().into_iter().flatten();
    terms.extend(equalities.map(|(key, value)| json!({"key": key, "operator": "In", "values": [value]})));
    let keys: Vec<String> = terms.iter().map(|term| bare(term["key"].as_str().unwrap_or_default())).collect();
    // Labels of other sources, and the cluster's name, are Cilium's alone.
    if keys.iter().any(|key| key.contains(':') || key == CLUSTER_NAME) {
        return None;
    }
    let Party::Pod(pod, namespace) = party else { return party.is_pod_of(&Value::Null, &Value::Null) };
    let mut labels: Labels = pod.labels.clone();
    labels.insert(NAMESPACE.to_owned(), pod.namespace.clone());
    labels.extend(
        pod.service_account.clone().map(|name| ("io.cilium.k8s.policy.serviceaccount".to_owned(), name)),
    );
    let by_namespace_label = keys.iter().any(|key| key.starts_with(NAMESPACE_LABELS));
    if by_namespace_label {
        labels.extend(
            namespace?.iter().map(|(key, value)| (format!("{NAMESPACE_LABELS}{key}"), value.clone())),
        );
    }
    let is_in_scope = by_namespace_label
        || keys.iter().any(|key| key == NAMESPACE)
        || scope.is_none_or(|own| *own == pod.namespace);
    terms.iter_mut().zip(keys).for_each(|(term, key)| term["key"] = key.into());
    all([Some(is_in_scope), selects(&json!({"matchExpressions": terms}), &labels)])
}

fn is_peer(question: &Question, policy: &CniObject, rule: &Value) -> Match {
    let (peer, address) = (question.peer(), question.peer_address());
    let by_address = |is_held: bool| Some(is_held && !ignores_blocks(question));
    let fields = rule.as_object().into_iter().flatten().filter(|(key, _)| *key != "toPorts");
    let fields: Vec<(&str, &Value)> =
        fields.filter_map(|(key, list)| Some((key.strip_prefix(question.peer_field())?, list))).collect();
    let entry = |field: &str, entry: &Value| match field {
        "Endpoints" => is_endpoint(peer, entry, policy.namespace.as_ref()),
        "Entities" => is_entity(question, entry.as_str()?),
        "CIDR" => by_address(holds(entry, address)),
        "CIDRSet" if entry.get("cidr").is_some() => by_address(block_holds(entry, address)),
        "Nodes" => peer.may_be_node(),
        "FQDNs" => peer.may_be_outside(),
        _ => None,
    };
    // A rule with ports alone is for every peer, and an empty one for none.
    if fields.is_empty() {
        return Some(items(&rule["toPorts"]).next().is_some());
    }
    any(fields.into_iter().flat_map(|(field, list)| items(list).map(move |each| entry(field, each))))
}

fn is_entity(question: &Question, name: &str) -> Match {
    match (name, question.peer()) {
        ("all", _) => Some(true),
        ("cluster", peer) => Some(!matches!(peer, Party::Outside)),
        ("world" | "world-ipv4" | "world-ipv6", peer) => Some(matches!(peer, Party::Outside)),
        ("host", Party::Node(node)) => Some(node == question.node),
        ("remote-node", Party::Node(node)) => Some(node != question.node),
        ("kube-apiserver" | "ingress", Party::Node(_) | Party::Outside)
        | ("init" | "unmanaged", Party::Pod(..))
        | (_, Party::UnknownPod) => None,
        _ => Some(false),
    }
}

fn is_port(question: &Question, rule: &Value) -> Match {
    let is_listed = |entry: &Value| {
        let is_protocol = entry["protocol"] == "ANY" || question.has_protocol(&entry["protocol"]);
        let is_any = entry["port"] == "0" || entry["port"].is_null();
        all([
            Some(is_protocol),
            if is_any { Some(true) } else { question.has_port(&entry["port"], &entry["endPort"]) },
        ])
    };
    let is_for_icmp = rule.get("icmps").is_some() && rule.get("toPorts").is_none();
    all([Some(!is_for_icmp), any_or_empty(&rule["toPorts"], |each| any_or_empty(&each["ports"], is_listed))])
}
