//! Calico's own policies, with their tiers, network sets and host endpoints.

use std::net::IpAddr;

use itertools::Itertools as _;
use serde_json::{Value, json};

use super::{
    API,
    chains::{HostChain, Stage},
    selector::{Subject, selects},
};
use crate::{
    dataplane::{Decision, NodeView, PolicyKinds},
    model::{Cni, CniObject, Labels, ObjectKind, Pod, Protocol},
    policy::{
        Direction,
        question::{Match, Party, Question, all, any, any_or_empty, holds, items, not, workload_labels},
        tiers::{self, Action, Applied, DEFAULT_TIER, RuleMatch, Ruling},
    },
};

pub const GLOBAL: ObjectKind = ObjectKind::new(API, "globalnetworkpolicies", "GlobalNetworkPolicy");
pub const NAMESPACED: ObjectKind = ObjectKind::new(API, "networkpolicies", "Calico NetworkPolicy");
pub const TIERS: ObjectKind = ObjectKind::new(API, "tiers", "Tier");
const HOST_ENDPOINTS: ObjectKind = ObjectKind::new(API, "hostendpoints", "HostEndpoint");
pub const GLOBAL_SETS: ObjectKind = ObjectKind::new(API, "globalnetworksets", "GlobalNetworkSet");
const SETS: ObjectKind = ObjectKind::new(API, "networksets", "NetworkSet");
pub const KINDS: PolicyKinds = PolicyKinds {
    required: &[&GLOBAL, &NAMESPACED],
    optional: &[&TIERS, &HOST_ENDPOINTS, &GLOBAL_SETS, &SETS],
    has_admin: true,
};
const NAMESPACE_NAME: &str = "projectcalico.org/name";

/// What selectors can select: a pod, a host endpoint or a network set.
struct Endpoint<'a> {
    labels: Labels,
    namespace: Option<&'a str>,
    /// `None` if they were not read.
    namespace_labels: Option<&'a Labels>,
    account: Option<&'a str>,
}

impl<'a> Endpoint<'a> {
    fn of_pod(pod: &'a Pod, namespace_labels: Option<&'a Labels>) -> Self {
        let account = pod.service_account.as_deref();
        let added = [
            ("namespace", Some(&*pod.namespace)),
            ("orchestrator", Some("k8s")),
            ("serviceaccount", account),
        ];
        let added = added
            .into_iter()
            .filter_map(|(key, value)| Some((format!("projectcalico.org/{key}"), value?.to_owned())));
        let labels = pod.labels.clone().into_iter().chain(added).collect();
        Self { labels, namespace: Some(&pod.namespace), namespace_labels, account }
    }

    fn of_object(cni: &'a Cni, object: &'a CniObject) -> Self {
        let namespace = object.namespace.as_deref();
        let namespace_labels = namespace.and_then(|name| cni.namespace_labels.get(name));
        Self { labels: object.labels.clone(), namespace, namespace_labels, account: None }
    }

    fn is(&self, selector: &Value) -> Match {
        selects(text(selector), Subject { labels: &self.labels, is_global: false })
    }

    /// With no selector, a namespaced policy means its own.
    fn is_in(&self, selector: &Value, own: Option<&str>) -> Match {
        match (text(selector), self.namespace) {
            ("", namespace) => Some(own.is_none() || own == namespace),
            (selector, None) => selects(selector, Subject { labels: &Labels::new(), is_global: true }),
            (selector, Some(name)) => {
                let mut labels = self.namespace_labels?.clone();
                labels.insert(NAMESPACE_NAME.to_owned(), name.to_owned());
                selects(selector, Subject { labels: &labels, is_global: false })
            }
        }
    }

    /// ServiceAccounts' labels are not read.
    fn has_account(&self, names: &Value, selector: &Value) -> Match {
        let by_label =
            if text(selector).is_empty() { Some(true) } else { self.namespace.is_none().then_some(false) };
        all([any_or_empty(names, |name| Some(name.as_str() == self.account)), by_label])
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn for_pod<'a>(question: &Question<'a>) -> Vec<Applied<'a>> {
    let Party::Pod(pod, namespace) = question.subject() else { return Vec::new() };
    applied(question, &Endpoint::of_pod(pod, namespace), Stage::Local)
}

pub fn for_host<'a>(node: &NodeView<'a>, chain: &HostChain, question: Question<'a>) -> Decision<'a> {
    let question = Question { direction: chain.direction, ..question };
    let own = question.cni.all(&HOST_ENDPOINTS).iter().filter(|each| each.spec["node"] == *node.name);
    let found = own
        .min_by_key(|each| (each.spec["interfaceName"] != *chain.device, each.spec["interfaceName"] != "*"));
    let ruling = found.map_or(Ruling::Allowed, |object| {
        let mut policies = applied(&question, &Endpoint::of_object(question.cni, object), chain.stage);
        let profiles = items(&object.spec["profiles"]).collect_vec();
        // With no profile that allows it, an endpoint drops what no policy has decided.
        policies.push(Applied {
            kind: &HOST_ENDPOINTS,
            object,
            selects: Some(
                chain.stage == Stage::Local && !profiles.contains(&&json!("projectcalico-default-allow")),
            ),
            tier: (f64::INFINITY, "profiles"),
            order: 0.0,
            isolates: true,
            list: "profiles",
            rules: Vec::new(),
            admitter: None,
        });
        tiers::decide(policies, None)
    });
    let ruling = match (ruling, node.unread_kind()) {
        (Ruling::Allowed, Some(why)) => Ruling::Unknown(why),
        (ruling, _) => ruling,
    };
    Decision { question, ruling, is_for_host: true, overrides: false }
}

fn applied<'a>(question: &Question<'a>, endpoint: &Endpoint, stage: Stage) -> Vec<Applied<'a>> {
    let policy = |kind: &'static ObjectKind, object: &'a CniObject| {
        let (spec, list, namespace) = (&object.spec, question.direction.field(), object.namespace.as_deref());
        let tier_name = Some(text(&spec["tier"])).filter(|name| !name.is_empty()).unwrap_or(DEFAULT_TIER.1);
        let tier = question.cni.all(&TIERS).iter().find(|tier| tier.name == tier_name).map(|tier| &tier.spec);
        let unordered = if tier_name == DEFAULT_TIER.1 { DEFAULT_TIER.0 } else { f64::MAX };
        let rule = |(index, rule): (usize, &Value)| rule_match(question, namespace, index, rule);
        Applied {
            kind,
            object,
            selects: all([
                Some(has_type(spec, question.direction) && is_for(spec, stage)),
                endpoint.is(&spec["selector"]),
                endpoint.is_in(&spec["namespaceSelector"], namespace),
                endpoint.has_account(&Value::Null, &spec["serviceAccountSelector"]),
            ]),
            tier: (tier.and_then(|tier| tier["order"].as_f64()).unwrap_or(unordered), tier_name),
            order: spec["order"].as_f64().unwrap_or(f64::MAX),
            isolates: matches!(stage, Stage::Local | Stage::Forward)
                && tier.is_none_or(|tier| tier["defaultAction"] != "Pass"),
            list,
            rules: items(&spec[list]).enumerate().filter_map(rule).collect(),
            admitter: Some(admitting),
        }
    };
    let of_kind = |kind: &'static ObjectKind| question.cni.all(kind).iter().map(move |object| (kind, object));
    [&GLOBAL, &NAMESPACED].into_iter().flat_map(of_kind).map(|(kind, object)| policy(kind, object)).collect()
}

/// Calico's own API fills the list in. An object that was written past it, and has none, is for both directions.
fn has_type(spec: &Value, direction: Direction) -> bool {
    any_or_empty(&spec["types"], |each| Some(text(each).eq_ignore_ascii_case(direction.field())))
        == Some(true)
}

fn is_for(spec: &Value, stage: Stage) -> bool {
    match (spec["doNotTrack"] == true, spec["preDNAT"] == true) {
        (true, _) => stage == Stage::Untracked,
        (_, true) => stage == Stage::BeforeDnat,
        _ => stage == Stage::Local || (stage == Stage::Forward && spec["applyOnForward"] == true),
    }
}

/// `None` for a rule that only logs.
fn rule_match(question: &Question, namespace: Option<&str>, index: usize, rule: &Value) -> Option<RuleMatch> {
    let action = match text(&rule["action"]) {
        "Allow" => Action::Allow,
        "Deny" => Action::Deny,
        "Pass" => Action::Pass,
        _ => return None,
    };
    let (connection, source, destination) = (question.connection, &rule["source"], &rule["destination"]);
    let number = match connection.protocol {
        Protocol::Tcp => 6,
        Protocol::Udp => 17,
        Protocol::Ipip => 4,
        Protocol::Icmp | Protocol::Arp | Protocol::Other => return None,
    };
    let is_protocol = |name: &Value| *name == number || (name.is_string() && question.has_protocol(name));
    let is_port = |entry: &Value| match text(entry).split_once(':') {
        Some((first, last)) => question.has_port(&first.into(), &last.into()),
        None => question.has_port(entry, &Value::Null),
    };
    let port = all([
        Some(rule.get("protocol").is_none_or(is_protocol) && !is_protocol(&rule["notProtocol"])),
        Some(rule.get("ipVersion").is_none_or(|version| (*version == 6) == connection.to.is_ipv6())),
        any_or_empty(&destination["ports"], is_port),
        not(any(items(&destination["notPorts"]).map(is_port))),
    ]);
    let by_source_port =
        items(&source["ports"]).chain(items(&source["notPorts"])).next().is_none().then_some(true);
    let peer = all([
        by_source_port,
        is_entity(question.cni, source, namespace, question.from, connection.from),
        is_entity(question.cni, destination, namespace, question.to, connection.to),
    ]);
    Some(RuleMatch { index, action, peer, port })
}

fn is_entity(cni: &Cni, entity: &Value, namespace: Option<&str>, party: Party, address: IpAddr) -> Match {
    let in_list = |list: &Value| items(list).any(|range| holds(range, address));
    let by_address = all([
        any_or_empty(&entity["nets"], |range| Some(holds(range, address))),
        Some(!in_list(&entity["notNets"])),
    ]);
    let by_service = (entity.get("services").or(entity.get("domains")).is_none()).then_some(true);
    let has = |field: &str| entity.get(field).is_some_and(|value| *value != "");
    let pod = if let Party::Pod(pod, labels) = party { Some(Endpoint::of_pod(pod, labels)) } else { None };
    let holders = [&GLOBAL_SETS, &SETS, &HOST_ENDPOINTS].into_iter().flat_map(|kind| cni.all(kind));
    let holders = holders.filter(|each| in_list(&each.spec["nets"]) || in_list(&each.spec["expectedIPs"]));
    let endpoints =
        pod.into_iter().chain(holders.map(|object| Endpoint::of_object(cni, object))).collect_vec();
    let some = |test: &dyn Fn(&Endpoint) -> Match| {
        any(endpoints.iter().map(test).chain(matches!(party, Party::UnknownPod).then_some(None)))
    };
    let accounts = &entity["serviceAccounts"];
    let is_selective = has("selector")
        || has("namespaceSelector")
        || has("serviceAccounts")
        || (has("notSelector") && namespace.is_some());
    let selected = is_selective.then(|| {
        some(&|each| {
            all([
                each.is(&entity["selector"]),
                each.is_in(&entity["namespaceSelector"], namespace),
                each.has_account(&accounts["names"], &accounts["selector"]),
            ])
        })
    });
    let not_excluded = has("notSelector").then(|| not(some(&|each| each.is(&entity["notSelector"]))));
    all([by_address, by_service].into_iter().chain(selected).chain(not_excluded))
}

/// It names both ends, since one policy may select many pods.
fn admitting(question: &Question) -> Option<Value> {
    let entity = |party: Party, address: IpAddr| match party {
        Party::Pod(pod, _) => {
            let terms = workload_labels(question.cni, pod)
                .iter()
                .map(|(key, value)| format!("{key} == '{value}'"))
                .join(" && ");
            json!({"namespaceSelector": format!("{NAMESPACE_NAME} == '{}'", pod.namespace), "selector": terms})
        }
        _ => json!({"nets": [ipnet::IpNet::from(address)]}),
    };
    let connection = question.connection;
    let mut destination = entity(question.to, connection.to);
    destination["ports"] = json!([connection.port]);
    (connection.protocol != Protocol::Ipip).then(|| {
        json!({
            "action": "Allow",
            "protocol": connection.protocol.to_string(),
            "source": entity(question.from, connection.from),
            "destination": destination,
        })
    })
}
