//! What each kind of policy says about the pod client's call to the pod web.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{NodeView, object_kinds};
use crate::{
    case::Case,
    fixture::{Fixture, WEB},
    model::{CniObject, Daemon, Fact, Listed, Policy, Query},
    policy::tiers::Ruling,
};

/// Each object is its resource, its name with any namespace, and its spec.
fn ruling(process: &str, objects: &[(&str, &str, Value)]) -> String {
    let mut fixture = Fixture::new();
    fixture.fact(
        "b",
        Query::Daemons,
        Fact::Daemons(vec![Daemon { name: process.to_owned(), ..Daemon::default() }]),
    );
    let policy = |(_, name, spec): &(&str, &str, Value)| Policy {
        manager: None,
        namespace: "default".to_owned(),
        name: (*name).to_owned(),
        spec: serde_json::from_value(spec.clone()).unwrap(),
    };
    let policies: Vec<Policy> =
        objects.iter().filter(|(kind, ..)| *kind == "kubernetes").map(policy).collect();
    fixture.setup().subject.cluster.policies.clone_from(&policies);
    let cni = Arc::make_mut(&mut fixture.recording.cni);
    cni.policies = Some(policies);
    cni.namespace_labels.insert("default".to_owned(), [("team".to_owned(), "shop".to_owned())].into());
    for kind in object_kinds() {
        let own = objects.iter().filter(|(resource, ..)| kind.resource().starts_with(resource));
        let object = |(_, name, spec): &(&str, &str, Value)| {
            let (namespace, name) = name
                .split_once('/')
                .map_or((None, *name), |(namespace, name)| (Some(namespace.to_owned()), name));
            let labels = [("name".to_owned(), name.to_owned())].into();
            CniObject { namespace, name: name.to_owned(), labels, spec: spec.clone(), ..CniObject::default() }
        };
        cni.objects.insert(kind.resource(), Listed::Objects(own.map(object).collect()));
    }
    fixture.probe("client", WEB).crosses_to_b().dropped_by("filter", "FORWARD", "-j DROP").times_out();
    let case = Case::of(&fixture.recording).unwrap();
    let journey = &case.journeys[0];
    match NodeView::at_end_of(journey).decision(&case, journey).unwrap().ruling {
        Ruling::Allowed => "allowed".to_owned(),
        Ruling::NotAdmitted(isolation) => format!("not admitted by {}", isolation.policies[0].name),
        Ruling::Denied(denial) => format!("{} {:?}", denial.policy.object.name, denial.rule),
        Ruling::Unknown(_) => "unknown".to_owned(),
    }
}

fn network_policy(from: &Value) -> (&'static str, &'static str, Value) {
    (
        "kubernetes",
        "own",
        json!({"podSelector": {}, "policyTypes": ["Ingress"], "ingress": [{"from": [from]}]}),
    )
}

#[test]
fn calico() {
    let global = |name: &'static str, settings: Value, rules: Value| {
        let mut spec = settings;
        (spec["types"], spec["ingress"]) = (json!(["Ingress"]), rules);
        ("globalnetworkpolicies", name, spec)
    };
    let deny_from = |source: Value| {
        global("p", json!({}), json!([{"action": "Deny", "source": source}, {"action": "Allow"}]))
    };
    let (deny, allow) = (json!([{"action": "Log"}, {"action": "Deny"}]), json!([{"action": "Allow"}]));
    let admits = network_policy(&json!({"podSelector": {}}));
    let early = |settings: Value| ("tiers.crd.project", "early", settings);
    let cases = [
        (vec![], "allowed"),
        (vec![global("p", json!({"selector": "app == 'db'"}), deny.clone())], "allowed"),
        (vec![global("p", json!({"namespaceSelector": "team == 'shop'"}), json!([]))], "p None"),
        (vec![global("p", json!({"order": 999}), deny.clone()), admits.clone()], "p Some(1)"),
        (vec![global("p", json!({"order": 1001}), deny.clone()), admits.clone()], "allowed"),
        (
            vec![global("p", json!({}), deny.clone()), global("q", json!({"order": 5}), allow.clone())],
            "allowed",
        ),
        (vec![global("p", json!({"preDNAT": true}), deny.clone())], "allowed"),
        (
            vec![
                early(json!({"order": 1})),
                global("p", json!({"tier": "early"}), json!([])),
                admits.clone(),
            ],
            "p None",
        ),
        (
            vec![
                early(json!({"order": 1, "defaultAction": "Pass"})),
                global("p", json!({"tier": "early"}), json!([])),
            ],
            "allowed",
        ),
        (
            vec![
                early(json!({"order": 1})),
                global("p", json!({"tier": "early"}), json!([{"action": "Pass"}])),
                global("q", json!({}), deny.clone()),
            ],
            "q Some(1)",
        ),
        (
            vec![
                network_policy(&json!({"podSelector": {"matchLabels": {"app": "x"}}})),
                global("p", json!({}), deny),
            ],
            "not admitted by own",
        ),
        (
            vec![deny_from(
                json!({"selector": "app == 'client'", "namespaceSelector": "projectcalico.org/name == 'default'"}),
            )],
            "p Some(0)",
        ),
        (vec![deny_from(json!({"namespaceSelector": "global()"}))], "allowed"),
        (vec![deny_from(json!({"nets": ["10.1.0.0/16"], "notNets": ["10.1.1.0/24"]}))], "allowed"),
        (vec![deny_from(json!({"notSelector": "app == 'client'"}))], "allowed"),
        (
            vec![
                deny_from(json!({"selector": "name == 'bad'"})),
                ("globalnetworksets", "bad", json!({"nets": ["10.1.1.2"]})),
            ],
            "p Some(0)",
        ),
        (vec![deny_from(json!({"serviceAccounts": {"selector": "role == 'x'"}}))], "unknown"),
        (vec![("networkpolicies.crd.project", "other/p", json!({"types": ["Ingress"]}))], "allowed"),
        (
            vec![global(
                "p",
                json!({}),
                json!([{"action": "Allow", "protocol": 6, "destination": {"ports": ["8000:8080"]}}]),
            )],
            "allowed",
        ),
        (vec![global("p", json!({}), json!([{"action": "Allow", "protocol": "UDP"}]))], "p None"),
    ];
    for (objects, expected) in cases {
        assert_eq!(ruling("calico-node", &objects), expected, "{objects:?}");
    }
}

#[test]
fn cilium() {
    let policy = |mut spec: Value| {
        spec["endpointSelector"] = json!({"matchLabels": {"any:app": "web"}});
        ("ciliumnetworkpolicies", "default/p", spec)
    };
    let from = |labels: Value| policy(json!({"ingress": [{"fromEndpoints": [{"matchLabels": labels}]}]}));
    let by_block = network_policy(&json!({"ipBlock": {"cidr": "10.0.0.0/8"}}));
    let setting = |key: &str, value: &str| ("configmaps", "kube-system/cilium-config", json!({key: value}));
    let cases = [
        (vec![], "allowed"),
        (vec![policy(json!({"ingress": [{}]}))], "p None"),
        (vec![policy(json!({"ingress": [{}], "enableDefaultDeny": {"ingress": false}}))], "allowed"),
        (vec![policy(json!({"egress": [{}]}))], "allowed"),
        (
            vec![policy(json!({"ingress": [{"toPorts": [{"ports": [{"port": "8000", "endPort": 9000}]}]}]}))],
            "allowed",
        ),
        (vec![policy(json!({"ingress": [{"fromEntities": ["world", "host"]}]}))], "p None"),
        (
            vec![policy(
                json!({"ingress": [{"fromEntities": ["all"]}], "ingressDeny": [{"fromEntities": ["cluster"]}]}),
            )],
            "p Some(0)",
        ),
        (vec![from(json!({"k8s:app": "client"}))], "allowed"),
        (vec![from(json!({"k8s:io.kubernetes.pod.namespace": "other"}))], "p None"),
        (vec![from(json!({"io.cilium.k8s.namespace.labels.team": "shop"}))], "allowed"),
        (vec![by_block.clone()], "not admitted by own"),
        (vec![by_block, setting("policy-cidr-match-mode", "pods")], "allowed"),
        (vec![setting("enable-policy", "always")], "cilium-config None"),
    ];
    for (objects, expected) in cases {
        assert_eq!(ruling("cilium-agent", &objects), expected, "{objects:?}");
    }
}

#[test]
fn antrea_and_the_cluster_wide_kinds() {
    let antrea = |name: &'static str, tier: &str, action: &str| {
        let rule = json!({"action": action, "from": [{"podSelector": {"matchLabels": {"app": "client"}}}], "ports": [{"port": 8080}]});
        (
            "clusternetworkpolicies.crd",
            name,
            json!({"tier": tier, "priority": 1, "appliedTo": [{"podSelector": {}}], "ingress": [rule]}),
        )
    };
    let wide = |resource: &'static str, rule: Value| {
        (resource, "wide", json!({"tier": "Admin", "subject": {"namespaces": {}}, "ingress": [rule]}))
    };
    let deny = |ports: &str, port: Value| json!({"action": "Deny", "from": [{"namespaces": {"matchLabels": {"team": "shop"}}}], ports: [port]});
    let (emergency, admits) = (
        ("tiers.crd.antrea", "emergency", json!({"priority": 50})),
        network_policy(&json!({"podSelector": {}})),
    );
    let cases = [
        (vec![antrea("p", "application", "Reject"), admits.clone()], "p Some(0)"),
        (vec![antrea("p", "application", "Drop"), antrea("q", "emergency", "Pass"), emergency], "allowed"),
        (vec![antrea("p", "baseline", "Drop"), admits.clone()], "allowed"),
        (
            vec![
                wide(
                    "adminnetworkpolicies",
                    deny("ports", json!({"portRange": {"start": 8000, "end": 9000}})),
                ),
                admits.clone(),
            ],
            "wide Some(0)",
        ),
        (
            vec![wide("baselineadmin", deny("ports", json!({"portNumber": {"port": 8080}}))), admits],
            "allowed",
        ),
        (
            vec![wide(
                "clusternetworkpolicies.policy",
                deny("protocols", json!({"tcp": {"destinationPort": {"number": 8080}}})),
            )],
            "wide Some(0)",
        ),
        (vec![wide("clusternetworkpolicies.policy", deny("protocols", json!({"udp": {}})))], "allowed"),
    ];
    for (objects, expected) in cases {
        assert_eq!(ruling("antrea-agent", &objects), expected, "{objects:?}");
    }
}
