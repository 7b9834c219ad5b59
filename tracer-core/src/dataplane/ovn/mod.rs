//! OVN, with the names that OVN-Kubernetes gives its ACLs.

pub mod tables;

use serde_json::Value;

use super::{
    Agent, DataPlane, Enforced, Job, Meaning, NodeView, PolicyKinds, Problem, Remedy, open_vswitch::verdict,
};
use crate::{
    case::Case,
    journey::Journey,
    model::{Acl, CniObject, ObjectKind, ProxiedFrontend, Query},
    policy::{
        Direction,
        question::{Party, Question, all, any_or_empty, holds, items},
        tiers::{Action, Applied, RuleMatch},
    },
};

pub const CONTROLLER: &str = "ovn-controller";
const AGENT: Agent =
    Agent::new("OVN's node agent", &[("app", "ovnkube-node"), ("app", "kube-ovn-cni")], &[CONTROLLER]);
const EGRESS_FIREWALLS: ObjectKind =
    ObjectKind::new(("k8s.ovn.org", "v1"), "egressfirewalls", "EgressFirewall");
const OWNER: &str = "k8s.ovn.org/owner-type";
const POLICY_OWNERS: [&str; 5] = [
    "NetworkPolicy",
    "NetpolNamespace",
    "AdminNetworkPolicy",
    "BaselineAdminNetworkPolicy",
    "EgressFirewall",
];

pub(super) struct Ovn;

impl DataPlane for Ovn {
    fn name(&self) -> &'static str {
        "OVN"
    }

    fn is_on(&self, node: &NodeView) -> bool {
        node.runs(&AGENT) || node.is_stopped_by(self)
    }

    fn agent(&self) -> Option<&'static Agent> {
        Some(&AGENT)
    }

    fn does(&self, _: &NodeView, _: Job) -> bool {
        true
    }

    fn writes(&self, table: &str, chain: &str) -> bool {
        chain.starts_with("OVN-") || table == "ovn-kubernetes"
    }

    fn owns_device(&self, name: &str) -> bool {
        name.starts_with("ovn-k8s-")
    }

    fn queries<'a>(&self, node: &NodeView<'a>, journey: &Journey<'a>) -> Vec<(&'a str, Query)> {
        let is_balanced = journey.probe.aim.is_frontend() && journey.ended_in_switch().is_some();
        is_balanced.then(|| (node.name, Query::OvnBalancers(node.service_frontends()))).into_iter().collect()
    }

    fn frontends<'a>(&self, node: &NodeView<'a>) -> Option<&'a [ProxiedFrontend]> {
        node.balancers(&Query::OvnBalancers(node.service_frontends()))
    }

    fn meaning(&self, node: &NodeView, journey: &Journey) -> Option<Meaning> {
        Some(if is_for_a_policy(acl(node, journey)?) { Meaning::Policy } else { Meaning::Filter })
    }

    fn evidence(&self, node: &NodeView, journey: &Journey) -> Vec<String> {
        let of_acl = |acl: &Acl| {
            format!(
                "that is OVN's {}: {} {} ({}) {}",
                title(acl),
                acl.direction,
                acl.priority,
                acl.condition,
                acl.action
            )
        };
        let of_flow =
            || Some(format!("that is OVN's logical flow {}", verdict(node, journey)?.logical_flow.as_ref()?));
        acl(node, journey).map(of_acl).or_else(of_flow).into_iter().collect()
    }

    fn policy_kinds(&self) -> PolicyKinds {
        PolicyKinds { required: &[], optional: &[&EGRESS_FIREWALLS], has_admin: true }
    }

    fn policies<'a>(&self, question: &Question<'a>) -> Vec<Applied<'a>> {
        let Party::Pod(pod, _) = question.subject() else { return Vec::new() };
        let applies =
            question.direction == Direction::Egress && matches!(question.to, Party::Outside | Party::Node(_));
        let own = question
            .cni
            .all(&EGRESS_FIREWALLS)
            .iter()
            .filter(|each| applies && each.namespace.as_ref() == Some(&pod.namespace));
        own.map(|object| egress_firewall(question, object)).collect()
    }

    /// The ACL that isolates a namespace's pods does not say for which policies.
    fn enforced(&self, node: &NodeView, journey: &Journey) -> Vec<Enforced> {
        let denying = acl(node, journey)
            .filter(|acl| is_for_a_policy(acl) && !acl.external_ids[OWNER].starts_with("Net"));
        let name = denying.and_then(|acl| acl.name.clone());
        name.map(|name| Enforced { name, network_policy_in: None, has_denied: true }).into_iter().collect()
    }

    fn remedy(&self, _: &Case, node: &NodeView, problem: &Problem) -> Option<Remedy> {
        let Problem::SwitchDrop(journey) = problem else { return None };
        let acl = acl(node, journey)?;
        Some(Remedy {
            detail: format!("OVN's {}", title(acl)),
            ..Remedy::advice(format!(
                "No policy object is known to own that ACL. Remove it, or allow this traffic at a higher \
                 priority, through whatever made it. `ovn-nbctl list ACL {}` shows it.",
                crate::words::quote(&acl.uuid)
            ))
        })
    }
}

fn acl<'a>(node: &NodeView<'a>, journey: &Journey) -> Option<&'a Acl> {
    verdict(node, journey)?.acl.as_ref()
}

fn is_for_a_policy(acl: &Acl) -> bool {
    acl.external_ids.get(OWNER).is_some_and(|owner| POLICY_OWNERS.contains(&owner.as_str()))
}

fn title(acl: &Acl) -> String {
    format!("ACL {}", acl.name.as_ref().unwrap_or(&acl.uuid))
}

/// What it allows must still pass the NetworkPolicies.
fn egress_firewall<'a>(question: &Question, object: &'a CniObject) -> Applied<'a> {
    let is_port = |entry: &Value| {
        let by_number = entry.get("port").map_or(Some(true), |port| question.has_port(port, &Value::Null));
        all([Some(question.has_protocol(&entry["protocol"])), by_number])
    };
    let rule = |(index, rule): (usize, &Value)| RuleMatch {
        index,
        action: if rule["type"] == "Allow" { Action::Pass } else { Action::Deny },
        peer: rule["to"].get("cidrSelector").map(|range| holds(range, question.connection.to)),
        port: any_or_empty(&rule["ports"], is_port),
    };
    Applied {
        kind: &EGRESS_FIREWALLS,
        object,
        selects: Some(true),
        tier: (0.0, "egress-firewall"),
        order: 0.0,
        isolates: false,
        list: "egress",
        rules: items(&object.spec["egress"]).enumerate().map(rule).collect(),
        admitter: None,
    }
}
