//! The Ingress or HTTPRoute that a call may meet, with its backends and its controller. It is looked up before
//! the agents start, so that their nodes get one.

use anyhow::{Result, bail};
use futures_util::future::{OptionFuture, join_all};
use itertools::Itertools as _;
use nettrace_core::{
    ingress,
    model::{BackendState, IngressKind, IngressName, IngressRule, Pod, RoutedBackend, Routing, Service},
    names::Name,
    target::TypedUrl,
};

use crate::cluster::{Api, Unavailable};

const MAX_CONTROLLERS: usize = 3;
const MAX_BACKENDS: usize = 16;

/// One controller's rules for the call.
#[derive(Clone)]
pub struct Route {
    /// Its `controller` is filled in once the call has shown which pods answer.
    pub routing: Routing,
    pub backends: Vec<(IngressName, Service)>,
    /// The controller's, by the addresses in the objects' status.
    pub service: Option<Service>,
    pub pods: Vec<Pod>,
}

#[derive(Clone, Default)]
pub struct Routes {
    pub matching: Vec<Route>,
    /// Every address that some controller serves.
    pub addresses: Vec<String>,
    pub unread: Vec<Unavailable>,
    pub is_looked_up: bool,
}

impl Routes {
    /// Without a request, all of that host's.
    pub async fn for_call(api: &Api, host: &str, request: Option<&TypedUrl>) -> Self {
        let (rules, unread) = api.ingress_rules().await;
        let by_controller = rules
            .iter()
            .into_group_map_by(|rule| &rule.addresses)
            .into_iter()
            .sorted_by_key(|(addresses, _)| *addresses);
        let matches = by_controller
            .map(|(_, own)| ingress::matching(&own, host, request))
            .filter(|own| !own.is_empty());
        // Those that name the host come first, and of them those that are served.
        let matches = matches
            .sorted_by_key(|own| (own[0].hosts.is_empty(), own[0].addresses.is_empty()))
            .take(MAX_CONTROLLERS);
        let matching = join_all(matches.map(|own| Route::of(api, own))).await;
        Self {
            matching,
            addresses: rules.iter().flat_map(|rule| rule.addresses.iter().cloned()).unique().collect(),
            unread,
            is_looked_up: true,
        }
    }

    pub async fn named(api: &Api, kind: Option<IngressKind>, name: &Name) -> Result<(IngressName, Self)> {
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
        let object = match objects()
            .filter(|object| name.matches(&object.namespace, &object.name))
            .collect_vec()[..]
        {
            [only] => only.clone(),
            [] if let Some(gap) = unread.first() => {
                bail!("{gap}. `nettrace manifest` prints a role that may")
            }
            [] => {
                let known =
                    objects().map(|object| format!("{}/{}", object.namespace, object.name)).collect_vec();
                return Err(name.not_found(
                    "Ingress or HTTPRoute",
                    &format!("context {}", api.context),
                    &known,
                ));
            }
            ref several => bail!(
                "several have that name. Say which: {}",
                several.iter().map(|object| spelt(object)).join(", ")
            ),
        };
        let route = Route::of(api, rules.iter().filter(|rule| rule.object == object).collect()).await;
        Ok((object, Self { matching: vec![route], ..Self::default() }))
    }

    /// Those whose nodes are worth an agent.
    pub fn services(&self) -> impl Iterator<Item = &Service> {
        self.matching
            .iter()
            .flat_map(|route| route.service.iter().chain(route.backends.iter().map(|(_, service)| service)))
    }

    pub fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.matching.iter().flat_map(|route| &route.pods)
    }
}

impl Route {
    async fn of(api: &Api, rules: Vec<&IngressRule>) -> Self {
        let named = rules.iter().flat_map(|rule| rule.backends.iter().map(|backend| (&rule.object, backend)));
        let named = named
            .unique_by(|(_, backend)| (&backend.namespace, &backend.service, &backend.port))
            .collect_vec();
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
        Self { routing, backends, service, pods }
    }

    /// The addresses and host names at which its controller serves it.
    pub fn addresses(&self) -> impl Iterator<Item = &String> {
        self.routing.rules.iter().flat_map(|rule| &rule.addresses).unique()
    }

    pub fn serves(&self, address: &str) -> bool {
        self.addresses().any(|own| own == address)
    }

    pub fn names_host(&self) -> bool {
        self.routing.rules.iter().any(|rule| !rule.hosts.is_empty())
    }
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
        (Some(service), _) => serving(service, api.pods_behind_all(std::slice::from_ref(service)).await),
        (None, Some(selector)) => api.pods_labelled(selector).await,
        (None, None) => Vec::new(),
    };
    (service, pods.into_iter().filter(|pod| pod.unready.is_none()).collect())
}

/// Those of the pods that the Service sends to.
pub fn serving(service: &Service, mut pods: Vec<Pod>) -> Vec<Pod> {
    let endpoints = || service.ports.iter().flat_map(nettrace_core::model::ServicePort::serving);
    pods.retain(|pod| {
        pod.namespace == service.namespace && endpoints().any(|each| each.pod.as_ref() == Some(&pod.name))
    });
    pods
}
