//! The Gateway API's routes, as far as they say where a request goes.

use itertools::Itertools as _;
use k8s_openapi::{NamespaceResourceScope, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::ResourceExt as _;
use nettrace_core::model::{
    BackendRef, IngressKind, IngressName, IngressRule, NamedValue, PathMatch, RouteCondition,
};
use serde::Deserialize;
use serde_json::Value;

pub const GROUP: &str = "gateway.networking.k8s.io";
/// The Gateway API asks controllers to put it on the pods that they make for a Gateway.
const GATEWAY_LABEL: &str = "gateway.networking.k8s.io/gateway-name";

macro_rules! kind {
    ($name:ident, $kind:literal, $plural:literal) => {
        #[derive(Clone, Debug, Deserialize)]
        pub struct $name {
            metadata: ObjectMeta,
            #[serde(default)]
            spec: Value,
            #[serde(default)]
            status: Value,
        }

        impl k8s_openapi::Resource for $name {
            const API_VERSION: &'static str = "gateway.networking.k8s.io/v1";
            const GROUP: &'static str = GROUP;
            const KIND: &'static str = $kind;
            const VERSION: &'static str = "v1";
            const URL_PATH_SEGMENT: &'static str = $plural;
            type Scope = NamespaceResourceScope;
        }

        impl k8s_openapi::Metadata for $name {
            type Ty = ObjectMeta;

            fn metadata(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}

kind!(HttpRoute, "HTTPRoute", "httproutes");
kind!(Gateway, "Gateway", "gateways");

fn items(list: &Value) -> impl Iterator<Item = &Value> + Clone {
    list.as_array().into_iter().flatten()
}

fn texts<'v>(values: impl Iterator<Item = &'v Value>) -> Vec<String> {
    values.filter_map(Value::as_str).map(str::to_lowercase).collect()
}

/// For each Gateway that it attaches to. `gateways` is `None` if they could not be listed.
pub fn rules(route: &HttpRoute, gateways: Option<&[Gateway]>) -> Vec<IngressRule> {
    let namespace = route.namespace().unwrap_or_default();
    let object =
        IngressName { kind: IngressKind::HttpRoute, namespace: namespace.clone(), name: route.name_any() };
    // A route whose parent is a Service is a mesh's.
    let parents = items(&route.spec["parentRefs"])
        .filter(|parent| parent["kind"].as_str().is_none_or(|kind| kind == "Gateway"));
    let of_parent = |parent: &Value| {
        let (name, within) =
            (parent["name"].as_str().unwrap_or_default(), parent["namespace"].as_str().unwrap_or(&namespace));
        let gateway = gateways.map(|all| {
            all.iter().find(|each| each.name_any() == name && each.namespace().as_deref() == Some(within))
        });
        let missing = matches!(gateway, Some(None))
            .then(|| format!("its parent, Gateway {within}/{name}, does not exist"));
        let listeners = gateway.flatten().into_iter().flat_map(|gateway| items(&gateway.spec["listeners"]));
        let listeners =
            listeners.filter(|each| parent["sectionName"].is_null() || each["name"] == parent["sectionName"]);
        let of_listeners: Option<Vec<String>> =
            listeners.map(|each| Some(each["hostname"].as_str()?.to_owned())).collect();
        let hosts =
            Some(texts(items(&route.spec["hostnames"]))).filter(|own| !own.is_empty()).or(of_listeners);
        let model = IngressRule {
            object: object.clone(),
            manager: super::convert::manager(&route.metadata),
            hosts: hosts.unwrap_or_default(),
            path: PathMatch::Prefix("/".to_owned()),
            conditions: Vec::new(),
            backends: Vec::new(),
            addresses: texts(
                gateway
                    .flatten()
                    .into_iter()
                    .flat_map(|gateway| items(&gateway.status["addresses"]))
                    .map(|each| &each["value"]),
            ),
            refusal: missing.or_else(|| Some(said(name, rejection(route, name)?))),
            controller: Some(format!("{GATEWAY_LABEL}={name}")),
        };
        let mut rules = items(&route.spec["rules"])
            .enumerate()
            .flat_map(|(index, rule)| of_rule(&model, index, rule))
            .collect_vec();
        if let Some(condition) = conditions_for(route, name)
            .find(|each| each["status"] == "False" && each["reason"] == "RefNotPermitted")
        {
            refuse_references(&mut rules, &said(name, condition));
        }
        rules
    };
    parents.flat_map(of_parent).collect()
}

/// What a Gateway's controller has said of this generation of the route.
fn conditions_for<'r>(route: &'r HttpRoute, gateway: &'r str) -> impl Iterator<Item = &'r Value> + Clone {
    let parents = items(&route.status["parents"]).filter(move |each| each["parentRef"]["name"] == gateway);
    parents.flat_map(|each| items(&each["conditions"])).filter(|each| {
        each["observedGeneration"].as_i64().is_none_or(|seen| Some(seen) == route.metadata.generation)
    })
}

/// One listener that accepts it is enough.
fn rejection<'r>(route: &'r HttpRoute, gateway: &'r str) -> Option<&'r Value> {
    let mut accepted = conditions_for(route, gateway).filter(|each| each["type"] == "Accepted");
    accepted.clone().all(|each| each["status"] == "False").then(|| accepted.next())?
}

fn said(gateway: &str, condition: &Value) -> String {
    let texts = [&condition["reason"], &condition["message"]].into_iter().filter_map(Value::as_str);
    format!("its status for Gateway {gateway} says {}", texts.filter(|text| !text.is_empty()).format(": "))
}

/// The route's other rules go on serving. Of several backends in other namespaces, only the message tells which is meant.
fn refuse_references(rules: &mut [IngressRule], refusal: &str) {
    let foreign = |rule: &IngressRule| {
        let others = rule.backends.iter().filter(|each| each.namespace != rule.object.namespace);
        others.map(|each| each.service.clone()).collect_vec()
    };
    let is_only_one = rules.iter().flat_map(foreign).all_equal();
    let words = refusal.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').collect_vec();
    for rule in rules {
        if foreign(rule).iter().any(|service| is_only_one || words.contains(&service.as_str())) {
            rule.refusal.get_or_insert_with(|| refusal.to_owned());
        }
    }
}

fn of_rule(model: &IngressRule, index: usize, rule: &Value) -> Vec<IngressRule> {
    let backends = items(&rule["backendRefs"]).enumerate().filter_map(|(position, each)| {
        let is_used = each["kind"].as_str().is_none_or(|kind| kind == "Service") && each["weight"] != 0;
        is_used.then_some(BackendRef {
            namespace: each["namespace"].as_str().unwrap_or(&model.object.namespace).to_owned(),
            service: each["name"].as_str()?.to_owned(),
            port: each["port"].as_u64()?.to_string(),
            pointer: format!("/spec/rules/{index}/backendRefs/{position}"),
            may_name_target: false,
        })
    });
    let backends = backends.collect_vec();
    let of_match = |each: &Value| {
        let value = each["path"]["value"].as_str().unwrap_or("/").to_owned();
        let path = match each["path"]["type"].as_str() {
            Some("Exact") => PathMatch::Exact(value),
            Some("RegularExpression") => PathMatch::Specific(value),
            _ => PathMatch::Prefix(value),
        };
        IngressRule { path, conditions: conditions(each), backends: backends.clone(), ..model.clone() }
    };
    items(&rule["matches"]).pad_using(1, |_| &Value::Null).map(of_match).collect()
}

/// What one of a rule's `matches` asks for besides a path.
fn conditions(asked: &Value) -> Vec<RouteCondition> {
    let named = |each: &Value| NamedValue {
        name: each["name"].as_str().unwrap_or_default().to_owned(),
        value: each["value"].as_str().unwrap_or_default().into(),
        is_pattern: each["type"] == "RegularExpression",
    };
    let method = asked["method"].as_str().map(|method| RouteCondition::Method(method.to_owned()));
    let headers = items(&asked["headers"]).map(named).map(RouteCondition::Header);
    let query = items(&asked["queryParams"]).map(named).map(RouteCondition::Query);
    method.into_iter().chain(headers).chain(query).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_refused_reference_condemns_only_its_own_rule() {
        let rules_to = [("shop", "cart"), ("bank", "pay"), ("bank", "refund")].map(
            |(namespace, name)| json!({"backendRefs": [{"namespace": namespace, "name": name, "port": 80}]}),
        );
        let conditions = json!([
            {"type": "Accepted", "status": "True"},
            {"type": "ResolvedRefs", "status": "False", "reason": "RefNotPermitted", "message": "no grant for bank/pay"},
        ]);
        let route = json!({
            "metadata": {"name": "front", "namespace": "shop"},
            "spec": {"parentRefs": [{"name": "edge"}], "rules": rules_to},
            "status": {"parents": [{"parentRef": {"name": "edge"}, "conditions": conditions}]},
        });
        let rules = rules(&serde_json::from_value(route).unwrap(), None);
        assert_eq!(rules.iter().map(|rule| rule.refusal.is_some()).collect_vec(), [false, true, false]);
    }
}
