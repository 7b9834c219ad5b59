//! Reads Ingresses and HTTPRoutes as one list of rules, and finds the Services and the controller behind a rule.

use anyhow::Result;
use itertools::Itertools as _;
use k8s_openapi::api::{
    core::v1 as core,
    networking::v1::{Ingress, IngressBackend, IngressClass},
};
use kube::{ResourceExt as _, api::ListParams};
use nettrace_core::{
    dataplane::ingress_controllers::{Dialect, NAME_LABEL, PROXIES},
    model::{
        BackendRef, BackendState, IngressKind, IngressName, IngressRule, PathMatch, Pod, Protocol, Service,
        ServicePort,
    },
    names::Name,
};

use super::{
    Api, Unavailable, convert,
    gateways::{self, Gateway, HttpRoute},
};

const MAX_LISTED_SERVICES: u32 = 200;

impl Api {
    /// With why some could not be read.
    pub async fn ingress_rules(&self) -> (Vec<IngressRule>, Vec<Unavailable>) {
        let all = ListParams::default;
        let ((ingresses, ingress_gap), classes, (routes, route_gap), parents) = tokio::join!(
            Box::pin(self.list_visible::<Ingress>(all())),
            self.list::<IngressClass>(all()),
            Box::pin(self.list_visible::<HttpRoute>(all())),
            self.list::<Gateway>(all())
        );
        let of_ingresses =
            ingresses.iter().flat_map(|each| rules(each, classes.as_deref().unwrap_or_default()));
        let of_routes = routes.iter().flat_map(|each| gateways::rules(each, parents.as_deref().ok()));
        let rules = of_ingresses.chain(of_routes).collect();
        (rules, [ingress_gap, route_gap].into_iter().flatten().collect())
    }

    /// A Service that does not exist, if a route or a webhook names it and nothing else is named so.
    pub async fn missed_service(&self, name: &Name) -> Option<Service> {
        let ((rules, _), (callers, _)) = tokio::join!(self.ingress_rules(), self.api_callers());
        let of_routes = rules.iter().flat_map(|rule| {
            rule.backends
                .iter()
                .map(|each| (each.namespace.clone(), each.service.clone(), rule.object.to_string()))
        });
        let of_callers = callers
            .into_iter()
            .map(|(own, caller)| (own.namespace.unwrap_or_default(), own.name, caller.to_string()));
        let referrers =
            of_routes.chain(of_callers).filter(|(namespace, own, _)| name.matches(namespace, own));
        let by_namespace =
            referrers.map(|(namespace, _, referrer)| (namespace, referrer)).unique().into_group_map();
        let (namespace, missed_by) = by_namespace.into_iter().exactly_one().ok()?;
        let full_name = Name { namespace: Some(namespace.clone()), ..name.clone() };
        let is_missing = self.service_if_any(&full_name).await.ok()?.is_none();
        is_missing.then(|| Service { namespace, name: name.name.clone(), missed_by, ..Service::default() })
    }

    /// With only the port that the rule names.
    pub async fn backend(&self, backend: &BackendRef) -> Result<Service, BackendState> {
        let name = Name { namespace: Some(backend.namespace.clone()), name: backend.service.clone() };
        let untested = |gap: Unavailable| BackendState::Untested(gap.to_string());
        let Some(mut service) = self.service_if_any(&name).await.map_err(untested)? else {
            let some = ListParams::default().limit(MAX_LISTED_SERVICES);
            let others =
                self.list_in::<core::Service>(name.namespace.as_deref(), some).await.map_err(untested)?;
            return Err(BackendState::NoService(others.iter().map(kube::ResourceExt::name_any).collect()));
        };
        if service.kind == "ExternalName" {
            return Err(BackendState::Untested(format!(
                "it is a DNS alias for {}",
                service.external_name.unwrap_or_default()
            )));
        }
        service.ports.retain(|port| port.protocol == Protocol::Tcp);
        let all = service.ports.iter().map(|port| (port.port, port.target.clone())).collect_vec();
        let is_named =
            |port: &ServicePort| port.name == backend.port || port.port.to_string() == backend.port;
        if backend.may_name_target && !service.ports.iter().any(is_named) {
            service.ports.retain(|port| port.target.as_ref() == Some(&backend.port));
        } else {
            service.ports.retain(is_named);
        }
        if service.ports.is_empty() { Err(BackendState::NoPort(all)) } else { Ok(service) }
    }

    pub async fn pods_labelled(&self, selector: &str) -> Vec<Pod> {
        let pods = self.list::<core::Pod>(super::api::cached().labels(selector)).await;
        pods.into_iter().flatten().map(convert::pod).collect()
    }
}

fn rules(ingress: &Ingress, classes: &[IngressClass]) -> Vec<IngressRule> {
    let (Some(spec), Some(namespace)) = (&ingress.spec, ingress.namespace()) else { return Vec::new() };
    let balancers = ingress
        .status
        .iter()
        .flat_map(|status| &status.load_balancer)
        .flat_map(|each| each.ingress.iter().flatten());
    let addresses = balancers.flat_map(|each| each.ip.iter().chain(&each.hostname)).cloned().collect_vec();
    let is_default = |class: &IngressClass| {
        class
            .annotations()
            .get("ingressclass.kubernetes.io/is-default-class")
            .is_some_and(|value| value == "true")
    };
    let wanted =
        spec.ingress_class_name.as_ref().or(ingress.annotations().get("kubernetes.io/ingress.class"));
    let class =
        classes.iter().find(|class| wanted.map_or(is_default(class), |name| *name == class.name_any()));
    let controller = class.and_then(|class| class.spec.as_ref()?.controller.as_ref());
    let names = PROXIES
        .iter()
        .filter(|(known, _)| controller.is_some_and(|own| own.starts_with(known)))
        .map(|(_, name)| name)
        .join(",");
    let dialect = Dialect::of(controller.or(wanted).map(String::as_str), ingress.annotations());
    let unknown_class = spec
        .ingress_class_name
        .as_ref()
        .filter(|_| class.is_none() && !classes.is_empty() && addresses.is_empty());
    let model = IngressRule {
        object: IngressName { kind: IngressKind::Ingress, namespace, name: ingress.name_any() },
        hosts: Vec::new(),
        path: PathMatch::Default,
        conditions: Vec::new(),
        backends: Vec::new(),
        refusal: unknown_class.map(|name| {
            format!("it names the IngressClass {name}, which does not exist, and it has no address")
        }),
        addresses,
        controller: (!names.is_empty()).then(|| format!("{NAME_LABEL} in ({names})")),
        manager: super::convert::manager(&ingress.metadata),
    };
    // An annotation can name an action in a Service's place, which this port marks.
    let backends = |backend: &IngressBackend, place: String| {
        let service = backend.service.as_ref().filter(|_| !dialect.redirects)?;
        let port = service.port.as_ref()?;
        let port = port
            .name
            .clone()
            .or(port.number.map(|number| number.to_string()))
            .filter(|port| port != "use-annotation")?;
        Some(BackendRef {
            namespace: model.object.namespace.clone(),
            service: service.name.clone(),
            port,
            pointer: format!("{place}/service"),
            may_name_target: dialect.takes_target_ports,
        })
    };
    let mut rules = Vec::new();
    for (index, rule) in spec.rules.iter().flatten().enumerate() {
        for (position, each) in rule.http.iter().flat_map(|http| &http.paths).enumerate() {
            let text = each.path.clone().unwrap_or_default();
            let path = match each.path_type.as_str() {
                "Exact" => PathMatch::Exact(text),
                "Prefix" if !dialect.has_patterns => PathMatch::Prefix(text),
                _ => PathMatch::Specific(text),
            };
            let backends =
                backends(&each.backend, format!("/spec/rules/{index}/http/paths/{position}/backend"))
                    .into_iter()
                    .collect();
            rules.push(IngressRule {
                hosts: rule
                    .host
                    .iter()
                    .flat_map(|host| [host].into_iter().chain(&dialect.aliases))
                    .cloned()
                    .collect(),
                path,
                backends,
                ..model.clone()
            });
        }
    }
    let default = spec
        .default_backend
        .as_ref()
        .and_then(|backend| backends(backend, "/spec/defaultBackend".to_owned()));
    let hosts = spec
        .rules
        .iter()
        .flatten()
        .map(|rule| rule.host.clone())
        .collect::<Option<Vec<String>>>()
        .unwrap_or_default();
    rules.extend(default.map(|backend| IngressRule { hosts, backends: vec![backend], ..model.clone() }));
    rules
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn rule_of(class: &str, annotations: &Value) -> IngressRule {
        let backend = json!({"service": {"name": "cart", "port": {"number": 8080}}});
        let paths = [json!({"path": "/cart(/|$)(.*)", "pathType": "Prefix", "backend": backend})];
        let ingress = json!({
            "metadata": {"name": "front", "namespace": "shop", "annotations": annotations},
            "spec": {"ingressClassName": class, "rules": [{"host": "a.example", "http": {"paths": paths}}]},
        });
        rules(&serde_json::from_value(ingress).unwrap(), &[]).remove(0)
    }

    #[test]
    fn only_ingress_nginx_reads_its_annotations() {
        let annotations = json!({
            "nginx.ingress.kubernetes.io/rewrite-target": "/$2",
            "nginx.ingress.kubernetes.io/server-alias": "b.example, C.example",
        });
        let (nginx, other) = (rule_of("nginx", &annotations), rule_of("traefik", &annotations));
        assert_eq!(nginx.hosts, ["a.example", "b.example", "c.example"]);
        assert!(matches!(nginx.path, PathMatch::Specific(_)) && nginx.backends[0].may_name_target);
        assert_eq!(other.hosts, ["a.example"]);
        assert!(matches!(other.path, PathMatch::Prefix(_)) && !other.backends[0].may_name_target);

        let redirect = json!({"nginx.ingress.kubernetes.io/permanent-redirect": "https://b.example"});
        assert_eq!(rule_of("nginx", &redirect).backends, []);
    }
}
