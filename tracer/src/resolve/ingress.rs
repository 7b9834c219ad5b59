//! The Ingress or HTTPRoute that a call may meet, with its backends and its controller. It is looked up before
//! the agents start, so that their nodes get one.

use anyhow::{Result, bail};
use futures_util::future::{OptionFuture, join_all};
use itertools::Itertools as _;
use nettrace_core::{
    ingress,
    model::{BackendState, IngressKind, IngressName, IngressRule, Pod, RoutedBackend, Routing, Service},
    names::Name,
    plan::{Route, Routes},
    target::TypedUrl,
};

use super::target::in_words;
use crate::cluster::Api;

const MAX_CONTROLLERS: usize = 3;
const MAX_BACKENDS: usize = 16;

/// Without a request, all of that host's.
pub async fn for_call(api: &Api, host: &str, request: Option<&TypedUrl>) -> Routes {
    let (rules, unread) = api.ingress_rules().await;
    let by_controller = rules
        .iter()
        .into_group_map_by(|rule| &rule.addresses)
        .into_iter()
        .sorted_by_key(|(addresses, _)| *addresses);
    let matches =
        by_controller.map(|(_, own)| ingress::matching(&own, host, request)).filter(|own| !own.is_empty());
    // Those that name the host come first, and of them those that are served.
    let matches = matches
        .sorted_by_key(|own| (own[0].hosts.is_empty(), own[0].addresses.is_empty()))
        .take(MAX_CONTROLLERS);
    let matching = join_all(matches.map(|own| route(api, own))).await;
    Routes {
        matching,
        addresses: rules.iter().flat_map(|rule| rule.addresses.iter().cloned()).unique().collect(),
        unread: (!unread.is_empty()).then(|| in_words(&unread)),
        is_looked_up: true,
    }
}

pub async fn named(api: &Api, kind: Option<IngressKind>, name: &Name) -> Result<(IngressName, Routes)> {
    let (rules, unread) = api.ingress_rules().await;
    let objects = || {
        rules
            .iter()
            .map(|rule| &rule.object)
            .unique()
            .filter(|object| kind.is_none_or(|kind| kind == object.kind))
    };
    let spelt =
        |object: &IngressName| format!("{}/{}/{}", object.kind.resource(), object.namespace, object.name);
    let object = match objects().filter(|object| name.matches(&object.namespace, &object.name)).collect_vec()
        [..]
    {
        [only] => only.clone(),
        [] if let Some(gap) = unread.first() => {
            bail!("{gap}. `nettrace manifest` prints a role that may")
        }
        [] => {
            let known = objects().map(|object| format!("{}/{}", object.namespace, object.name)).collect_vec();
            return Err(name.not_found("Ingress or HTTPRoute", &format!("context {}", api.context), &known));
        }
        ref several => bail!(
            "several have that name. Say which: {}",
            several.iter().map(|object| spelt(object)).join(", ")
        ),
    };
    let route = route(api, rules.iter().filter(|rule| rule.object == object).collect()).await;
    Ok((object, Routes { matching: vec![route], ..Routes::default() }))
}

async fn route(api: &Api, rules: Vec<&IngressRule>) -> Route {
    let named = rules.iter().flat_map(|rule| rule.backends.iter().map(|backend| (&rule.object, backend)));
    let named =
        named.unique_by(|(_, backend)| (&backend.namespace, &backend.service, &backend.port)).collect_vec();
    let (found, (service, pods)) = tokio::join!(
        join_all(named.iter().take(MAX_BACKENDS).map(|(_, backend)| api.backend(backend))),
        controller(api, rules.first().copied())
    );
    let past_limit = std::iter::repeat_with(|| {
        Err(BackendState::Untested(format!("only {MAX_BACKENDS} backends are followed")))
    });
    let mut routing = Routing { rules: rules.iter().copied().cloned().collect(), ..Routing::default() };
    let mut backends = Vec::new();
    for ((object, backend), found) in named.into_iter().zip(found.into_iter().chain(past_limit)) {
        let state = found
            .map(|service| backends.push((object.clone(), service)))
            .err()
            .unwrap_or(BackendState::Found);
        routing.backends.push(RoutedBackend { object: object.clone(), backend: backend.clone(), state });
    }
    Route { routing, backends, service, pods }
}

async fn controller(api: &Api, rule: Option<&IngressRule>) -> (Option<Service>, Vec<Pod>) {
    let Some(rule) = rule else { return Default::default() };
    let has_address = |service: Service| {
        let mut own = service
            .outer_ips()
            .chain(&service.cluster_ips)
            .map(ToString::to_string)
            .chain(service.proxying_balancers.clone());
        // Balancers may share an address, or have their nodes' own, and differ only by port.
        let is_found = own.any(|address| rule.addresses.contains(&address))
            && service.ports.iter().any(|port| [80, 443].contains(&port.port));
        drop(own);
        is_found.then_some(service)
    };
    let found =
        OptionFuture::from((!rule.addresses.is_empty()).then(|| api.find_services([&has_address]))).await;
    let service = found.and_then(Result::ok).and_then(|[service]| service);
    let pods = match (&service, &rule.controller) {
        (Some(service), _) => service.serving_pods(api.pods_behind_all(std::slice::from_ref(service)).await),
        (None, Some(selector)) => api.pods_labelled(selector).await,
        (None, None) => Vec::new(),
    };
    (service, pods.into_iter().filter(|pod| pod.unready.is_none()).collect())
}
