//! Antrea's own policies. Everything here follows its source, and has not been run against it.

use serde_json::Value;

use super::{Agent, DataPlane, Job, NodeView, PolicyKinds};
use crate::{
    model::{CniObject, ObjectKind},
    policy::{
        question::{Match, Party, Question, all, any, any_or_empty, block_holds, items},
        tiers::{Action, Applied, DEFAULT_TIER, RuleMatch},
    },
};

const AGENT: Agent = Agent::new("antrea-agent", &[("component", "antrea-agent")], &["antrea-agent"]);
const API: (&str, &str) = ("crd.antrea.io", "v1beta1");
pub const CLUSTER: ObjectKind = ObjectKind::new(API, "clusternetworkpolicies", "Antrea ClusterNetworkPolicy");
const NAMESPACED: ObjectKind = ObjectKind::new(API, "networkpolicies", "Antrea NetworkPolicy");
const TIERS: ObjectKind = ObjectKind::new(API, "tiers", "Tier");
const GATEWAY_DEVICE: &str = "antrea-gw0";

pub struct Antrea;

impl DataPlane for Antrea {
    fn name(&self) -> &'static str {
        "Antrea"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        node.runs(&AGENT) || node.host().is_some_and(|host| host.netns.link(GATEWAY_DEVICE).is_some())
    }

    fn agent(&self) -> Option<&'static Agent> {
        Some(&AGENT)
    }

    fn does(&self, _: &NodeView, _: Job) -> bool {
        true
    }

    fn policy_kinds(&self) -> PolicyKinds {
        PolicyKinds { required: &[&CLUSTER, &NAMESPACED, &TIERS], optional: &[], has_admin: true }
    }

    fn policies<'a>(&self, question: &Question<'a>) -> Vec<Applied<'a>> {
        let of_kind = |kind: &'static ObjectKind| {
            question.cni.all(kind).iter().map(move |object| policy(question, kind, object))
        };
        [&CLUSTER, &NAMESPACED].into_iter().flat_map(of_kind).collect()
    }
}

fn policy<'a>(question: &Question<'a>, kind: &'static ObjectKind, object: &'a CniObject) -> Applied<'a> {
    let (spec, list) = (&object.spec, question.direction.field());
    let name = spec["tier"].as_str().unwrap_or("application");
    let tier = question.cni.all(&TIERS).iter().find(|tier| tier.name.eq_ignore_ascii_case(name));
    // A Pass skips all tiers before the NetworkPolicies, so they count as one, ordered by both priorities.
    let order = tier.and_then(|tier| tier.spec["priority"].as_f64()).unwrap_or(250.0) * 100_000.0;
    let is_subject = |list: &Value| any_or_empty(list, |each| is_selected(question.subject(), object, each));
    let rule = |(index, rule): (usize, &Value)| RuleMatch {
        index,
        action: match rule["action"].as_str() {
            Some("Allow") => Action::Allow,
            Some("Pass") => Action::Pass,
            _ => Action::Deny,
        },
        peer: all([
            is_subject(&rule["appliedTo"]),
            rule.get("toServices").is_none().then_some(true),
            any_or_empty(&rule[question.peer_field()], |peer| match peer.get("ipBlock") {
                Some(block) => Some(block_holds(block, question.peer_address())),
                None => is_selected(question.peer(), object, peer),
            }),
        ]),
        port: is_port(question, rule),
    };
    Applied {
        kind,
        object,
        selects: is_subject(&spec["appliedTo"]),
        tier: if name.eq_ignore_ascii_case("baseline") {
            (DEFAULT_TIER.0 + 1.0, "baseline")
        } else {
            (0.0, "antrea")
        },
        order: order + spec["priority"].as_f64().unwrap_or_default(),
        isolates: false,
        list,
        rules: items(&spec[list]).enumerate().map(rule).collect(),
        admitter: None,
    }
}

/// Groups, accounts and the other ways to name pods are not read.
fn is_selected(party: Party, policy: &CniObject, entry: &Value) -> Match {
    let mut keys = entry.as_object()?.keys();
    if entry.get("fqdn").is_some() {
        return party.may_be_outside();
    } else if entry.get("nodeSelector").is_some() {
        return party.may_be_node();
    } else if !keys.all(|key| key == "podSelector" || key == "namespaceSelector") {
        return None;
    }
    let scope = policy.namespace.as_ref().filter(|_| entry.get("namespaceSelector").is_none());
    let is_in_scope = !matches!((party, scope), (Party::Pod(pod, _), Some(own)) if *own != pod.namespace);
    all([Some(is_in_scope), party.is_pod_of(&entry["namespaceSelector"], &entry["podSelector"])])
}

fn is_port(question: &Question, rule: &Value) -> Match {
    let is_listed = |entry: &Value| {
        all([
            Some(question.has_protocol(entry.get("protocol").unwrap_or(&"TCP".into()))),
            entry.get("port").map_or(Some(true), |port| question.has_port(port, &entry["endPort"])),
            entry.get("sourcePort").is_none().then_some(true),
        ])
    };
    // The list `protocols` is for ICMP and IGMP.
    if rule.get("protocols").is_some() {
        any(items(&rule["ports"]).map(is_listed))
    } else {
        any_or_empty(&rule["ports"], is_listed)
    }
}
